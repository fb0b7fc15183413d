"""Requests for the steady suite. Each is a list of block ids, and an id stands for its whole prefix."""

import json
import random
from itertools import count, islice

Trace = list[list[int]]

_TOKENS_PER_ID = 512
_SYSTEM_PROMPTS, _SYSTEM_BLOCKS, _OPEN_CHATS, _END_CHANCE = 4, 2, 300, 0.25


def read(path: str) -> Trace:
    """Return the whole blocks of each prompt in a file of Mooncake's JSON Lines."""
    requests = []
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                ids = [int(block) for block in record["hash_ids"][: record["input_length"] // _TOKENS_PER_ID]]
            except (ValueError, KeyError, TypeError):
                raise ValueError(f"Line {number} of {path} is not JSON with input_length and hash_ids.") from None
            if len(set(ids)) < len(ids):
                raise ValueError(f"Line {number} of {path} has an id twice. Each must stand for its whole prefix.")
            requests += [ids] if ids else []
    if not requests:
        raise ValueError(f"{path} has no prompt of {_TOKENS_PER_ID} tokens or more.")
    return requests


def chat(requests: int) -> Trace:
    """Conversations that open with a system prompt and a document, grow by turns, and end by chance."""
    chance, ids = random.Random(0), count()
    systems = [list(islice(ids, _SYSTEM_BLOCKS)) for _ in range(_SYSTEM_PROMPTS)]
    chats, trace = {}, []
    for _ in range(requests):
        seat = chance.randrange(_OPEN_CHATS)
        if seat not in chats or chance.random() < _END_CHANCE:
            chats[seat] = [*chance.choice(systems), *islice(ids, int(chance.expovariate(1 / 24)))]
        chats[seat] = [*chats[seat], *islice(ids, chance.randint(1, 6))]
        trace.append(chats[seat])
    return trace

"""A trace as endless traffic: when it runs out, it starts again under new keys."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from kvtier.errors import KVTierError
from kvtier.keys import Chain
from kvtier.tools.traces.trace import Trace, keys_of

_WRAPS = 3
_BRIEF_REQUESTS, _BRIEF_USES, _BRIEF_BLOCKS = 17_000, 4_000_000, 250_000
_MAX_REQUESTS, _MAX_BLOCKS = 20_000_000, 100_000_000


class LoadRequest(NamedTuple):
    prompt: Chain
    answered: Chain | None
    """The prompt and its decode blocks, if there are any."""
    prompt_id: int


class Load:
    """The first `warm_up` requests write the drive over three times. The `laps` traces after them are measured."""

    def __init__(self, trace: Trace, drive_blocks: int) -> None:
        if not trace.unique_blocks:
            raise KVTierError(
                f"No request of {trace.name} fills a block of {trace.block_tokens} tokens, so nothing would be written."
            )
        whole_laps, rest = divmod(_WRAPS * drive_blocks, trace.unique_blocks)
        new_so_far = np.cumsum(trace.lengths - trace.reusable())
        self.warm_up = whole_laps * len(trace) + (int(np.searchsorted(new_so_far, rest)) + 1 if rest else 0)
        self.laps = whole_laps + bool(rest)
        self._trace, self._prompt_ids = trace, conversations(trace)
        self._prompt_blocks = np.minimum(trace.lengths, trace.input_tokens // trace.block_tokens)
        recorded = (trace.lengths > self._prompt_blocks).any()
        tokens = (trace.input_tokens % trace.block_tokens + trace.output_tokens) * (not recorded)
        self._decode_blocks = np.minimum(tokens // trace.block_tokens, drive_blocks)
        self._lap_blocks = trace.unique_blocks + int(self._decode_blocks.sum())
        if len(self) > _MAX_REQUESTS or 2 * self.laps * self._lap_blocks > _MAX_BLOCKS:
            raise KVTierError(
                f"Writing this drive over takes {len(self):,} requests and {2 * self.laps * self._lap_blocks:,} blocks "
                f"of {trace.name}, which is too much to replay. Choose a smaller --drive, and scale its life up."
            )

    def __len__(self) -> int:
        return self.warm_up + self.laps * len(self._trace)

    def requests(self, *, decode: bool) -> Iterator[LoadRequest]:
        return islice((request for lap in count() for request in self._lap(lap, decode)), len(self))

    def _lap(self, lap: int, decode: bool) -> Iterator[LoadRequest]:
        """Only a recording says which later prompts have an answer's tokens. Other decode blocks are made up."""
        trace, first = self._trace, np.uint32(lap * self._lap_blocks)
        starts, unused = trace.starts.tolist(), int(first) + trace.unique_blocks + 1
        for number, made_up in enumerate(self._decode_blocks.tolist()):
            keys = keys_of(trace.blocks[starts[number] : starts[number + 1]] + first)
            prompt = keys[: self._prompt_blocks[number]]
            if decode and made_up:
                keys += keys_of(np.arange(unused, unused + made_up, dtype=np.uint32))
                unused += made_up
            answered = Chain(keys, b"", b"") if decode and len(keys) > len(prompt) else None
            yield LoadRequest(Chain(prompt, b"", b""), answered, self._prompt_ids[number])


def abridged(trace: Trace) -> Trace:
    """Return as much of the start of a trace as replays in a few seconds."""
    by_uses = np.searchsorted(trace.starts[1:], _BRIEF_USES, "right")
    by_blocks = np.searchsorted(np.cumsum(trace.lengths - trace.reusable()), _BRIEF_BLOCKS, "right")
    kept = max(min(len(trace), _BRIEF_REQUESTS, int(by_uses), int(by_blocks)), 1)
    return replace(
        trace,
        arrival_s=trace.arrival_s[:kept],
        input_tokens=trace.input_tokens[:kept],
        output_tokens=trace.output_tokens[:kept],
        starts=trace.starts[: kept + 1],
        blocks=trace.blocks[: trace.starts[kept]],
    )


def conversations(trace: Trace) -> list[int]:
    """Number each request's conversation. It carries on the one that wrote its last known block.

    But no more than half of that request is only a head that many share, such as a system prompt.
    """
    lengths, known = trace.lengths, trace.reusable()
    writers = np.repeat(np.arange(len(trace)), lengths - known)  # by block, as their numbers count up
    found: list[int] = []
    begun = count()
    for start, reused in zip(trace.starts.tolist(), known.tolist(), strict=False):
        writer = writers[trace.blocks[start + reused - 1] - 1] if reused else None
        found.append(found[writer] if writer is not None and 2 * reused > lengths[writer] else next(begun))
    return found

"""The prompt id modulo the streams. Without an id, the chain's root stands for the prompt."""

from kvtier.keys import Origin
from kvtier.placement.base import Streams


def by_prompt(origin: Origin, streams: Streams) -> int:
    prompt_id = origin.prompt_id
    if prompt_id is None:
        prompt_id = int.from_bytes(origin.chain.root(origin.first), "little")
    return prompt_id % streams.count

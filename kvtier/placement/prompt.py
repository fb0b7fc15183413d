"""The prompt id modulo the streams. Without an id, the chain's root stands for the prompt."""

from kvtier.placement.base import PlacementInfo, Streams


def by_prompt(info: PlacementInfo, streams: Streams) -> int:
    origin, group = info.origin, streams.group
    prompt_id = origin.prompt_id
    if prompt_id is None:
        prompt_id = int.from_bytes(origin.chain.root(origin.first), "little")
    return group[prompt_id % len(group)]

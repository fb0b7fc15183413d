"""Decode blocks, which are seldom reused, apart from prefill blocks."""

from kvtier.placement.base import PlacementInfo, Streams


def by_phase(info: PlacementInfo, streams: Streams) -> int:
    return streams.by_life(0 if info.origin.phase == "decode" else 1)

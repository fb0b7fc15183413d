"""Decode blocks, which are seldom reused, apart from prefill blocks."""

from kvtier.placement.base import Outlook, Streams


def by_phase(outlook: Outlook, streams: Streams) -> int:
    return streams.by_life(0 if outlook.origin.phase == "decode" else 1)

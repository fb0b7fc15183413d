"""Decode blocks, which are seldom reused, apart from prefill blocks."""

from kvtier.keys import Origin
from kvtier.placement.base import Streams


def by_phase(origin: Origin, streams: Streams) -> int:
    return (origin.phase == "decode") % streams.count

"""A stream for each rank, so that a rank never carries on in a segment that another began."""

from kvtier.keys import Origin
from kvtier.placement.base import Streams


def by_worker(origin: Origin, streams: Streams) -> int:
    return streams.rank % streams.count

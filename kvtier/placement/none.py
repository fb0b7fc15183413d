"""One stream for all workers, and no hints to the drive: blocks lie in the order in which they came."""

from kvtier.placement.base import PlacementInfo, Streams


def together(info: PlacementInfo, streams: Streams) -> int:
    return 0

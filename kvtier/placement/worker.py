"""Each rank apart from the others, and nothing more. One stream of its group is enough for that."""

from kvtier.placement.base import PlacementInfo, Streams


def by_worker(info: PlacementInfo, streams: Streams) -> int:
    return streams.group[0]

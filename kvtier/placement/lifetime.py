"""Keeps blocks apart by how long they are likely to stay in the tier."""

from kvtier.placement.base import PlacementInfo, Streams

_SHORT, _MEDIUM, _LONG = range(3)


def by_lifetime(info: PlacementInfo, streams: Streams) -> int:
    if info.reused:
        # Reuse does not renew a time to live, so with one these die with the new blocks around them.
        return streams.by_life(_MEDIUM if info.expiring else _LONG)
    return streams.by_life(_SHORT if info.origin.phase == "decode" else _MEDIUM)

"""Blocks apart by how long they are likely to be wanted."""

from kvtier.placement.base import Outlook, Streams

_SHORT, _MEDIUM, _LONG = range(3)


def by_lifetime(outlook: Outlook, streams: Streams) -> int:
    if outlook.reused:
        # Reuse does not renew a time to live, so then these die with the new blocks around them.
        return streams.by_life(_MEDIUM if outlook.expiring else _LONG)
    return streams.by_life(_SHORT if outlook.origin.phase == "decode" else _MEDIUM)

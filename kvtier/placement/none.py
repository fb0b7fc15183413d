"""One stream: blocks lie in the order in which they came."""

from kvtier.keys import Origin
from kvtier.placement.base import Streams


def together(origin: Origin, streams: Streams) -> int:
    return 0

"""What the SSD log asks of a placement strategy."""

from dataclasses import dataclass
from typing import Protocol

from kvtier.keys import Origin


@dataclass(frozen=True, slots=True)
class Streams:
    """How many streams the store offers, and which worker is asking."""

    count: int
    rank: int


class Placement(Protocol):
    """Picks a batch's stream. Each stream fills segments of its own, which are reclaimed whole."""

    def __call__(self, origin: Origin, streams: Streams) -> int: ...

"""What the SSD log asks of a placement strategy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kvtier.keys import Origin


class PlacementInfo(NamedTuple):
    """What is known of some blocks as they are written."""

    origin: Origin
    reused: bool = False
    """The eviction policy has seen them used by more than one request."""
    expiring: bool = False
    """They have a time to live, which reuse does not renew."""


@dataclass(frozen=True, slots=True)
class Streams:
    """How many streams the store offers, and which of how many workers is asking."""

    count: int
    rank: int = 0
    workers: int = 1

    @property
    def group(self) -> range:
        """This worker's streams. Workers get equal shares, and share single streams if there are too few."""
        size = max(self.count // self.workers, 1)
        first = self.rank * size % self.count
        return range(first, first + size)

    def by_life(self, life: int) -> int:
        """Return the group's stream for a class, 0 being the shortest-lived. The last takes those left over."""
        group = self.group
        return group[min(life, len(group) - 1)]


class Placement(Protocol):
    """Picks a stream. Each stream fills segments of its own, which are reclaimed whole."""

    def __call__(self, info: PlacementInfo, streams: Streams) -> int: ...


def sort_into_streams(
    place: Placement, streams: Streams, origin: Origin, reused: Sequence[bool], *, expiring: bool = False
) -> dict[int, Sequence[int]]:
    """Return the positions of a batch's blocks, by stream. A chain's head may be reused where its tail is new."""
    chosen = {flag: place(PlacementInfo(origin, flag, expiring), streams) for flag in dict.fromkeys(reused)}
    if len(set(chosen.values())) == 1:
        return {chosen[reused[0]]: range(len(reused))}
    return {stream: [at for at, own in enumerate(reused) if own == flag] for flag, stream in chosen.items()}

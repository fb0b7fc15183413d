"""Which of a store's drives gets which blocks of a batch.

A batch is cut into *stripes* of neighbouring blocks, about one for each drive. So a prefix can be read from all drives
at once, and still in large commands. The drives take turns in proportion to their capacities.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

D = TypeVar("D", bound=Hashable)

_MIN_STRIPE_BYTES = 256 << 10
# Eviction frees room on whichever drives its victims lie. Without some leeway, new stripes could only go to those.
_MAX_FILL = 1.02


class DriveLoad(NamedTuple):
    """What the choice of a drive depends on."""

    capacity_bytes: int
    used_bytes: int
    """Its live blocks, and those on their way to it."""
    is_stalled: bool = False
    """Whether it has had writes for a while, and finished none."""


class Striper(Generic[D]):
    """Keeps each drive's turn from one batch to the next."""

    def __init__(self) -> None:
        self._owed_bytes: dict[D, float] = {}

    def stripes(self, sizes: Sequence[int], loads: Mapping[D, DriveLoad]) -> list[tuple[D, slice]]:
        """Return the drive and the positions of each stripe."""
        used_bytes, stripes = {drive: load.used_bytes for drive, load in loads.items()}, list[tuple[D, slice]]()
        owed_bytes = self._owed_bytes = {drive: self._owed_bytes.get(drive, 0.0) for drive in loads}
        for start, stop in _cut(sizes, max(sum(sizes) // len(loads), _MIN_STRIPE_BYTES)):
            fill = {drive: used_bytes[drive] / load.capacity_bytes for drive, load in loads.items()}
            moving = [drive for drive, load in loads.items() if not load.is_stalled] or list(loads)
            able = [drive for drive in moving if fill[drive] < _MAX_FILL] or [min(moving, key=fill.__getitem__)]
            size_bytes, total_bytes = sum(sizes[start:stop]), sum(loads[drive].capacity_bytes for drive in able)
            for drive in able:
                owed_bytes[drive] += size_bytes * loads[drive].capacity_bytes / total_bytes
            chosen = max(able, key=lambda drive: (owed_bytes[drive], -fill[drive]))
            owed_bytes[chosen] -= size_bytes
            used_bytes[chosen] += size_bytes
            is_continued = bool(stripes) and stripes[-1][0] == chosen
            stripes.append((chosen, slice(stripes.pop()[1].start if is_continued else start, stop)))
        return stripes


def _cut(sizes: Sequence[int], stripe_bytes: int) -> Iterator[tuple[int, int]]:
    start = size_bytes = 0
    for stop, own_bytes in enumerate(sizes, 1):
        size_bytes += own_bytes
        if stop == len(sizes) or size_bytes + sizes[stop] // 2 > stripe_bytes:
            yield start, stop
            start, size_bytes = stop, 0

"""A model of a drive's flash translation layer, which measures device write amplification.

Pages are appended to reclaim units, and only whole units can be erased. When free units run out, a greedy garbage
collector picks the closed unit with the fewest valid pages, copies those pages out, and erases it.
"""

import numpy as np
from numpy.typing import NDArray

from kvtier.errors import KVTierError

PageNumbers = NDArray[np.int64]

_COLLECTOR = -1  # the handle for pages that garbage collection copies, whichever handle first wrote them
_NOWHERE = -1


class Flash:
    """The flash of one drive. Each placement handle fills its own reclaim unit. The caller decides a page's size."""

    def __init__(self, logical_pages: int, unit_pages: int, units: int) -> None:
        self.written_pages = self.copied_pages = 0
        self.stalls = 0
        """How many times a write had to wait for garbage collection to copy pages."""
        self._unit_pages = unit_pages
        self._places = np.full(logical_pages, _NOWHERE)
        self._owners = np.full(units * unit_pages, _NOWHERE)
        self._valid = np.zeros(units, np.int64)
        # Added to a unit's cost of collection: 0 once it is closed, and prohibitive while it is open or free.
        self._exempt = np.full(units, unit_pages + 1)
        self._free = list(range(units))
        self._next: dict[int, int] = {}  # the physical page that each handle writes next

    @property
    def amplification(self) -> float:
        return 1 + self.copied_pages / max(self.written_pages, 1)

    def write(self, pages: PageNumbers, handle: int = 0) -> None:
        """Write these logical pages, which must be distinct, through a placement handle."""
        self.deallocate(pages)
        self.written_pages += len(pages)
        self._program(pages, handle)

    def deallocate(self, pages: PageNumbers) -> None:
        places = self._places[pages]
        if (places := places[places != _NOWHERE]).size:
            self._owners[places] = self._places[pages] = _NOWHERE
            np.subtract.at(self._valid, places // self._unit_pages, 1)

    def close_unit(self, handle: int) -> None:
        """Close the handle's current unit, even if it is not full. The handle's next write opens a new one."""
        if (place := self._next.pop(handle, None)) is not None:
            self._exempt[place // self._unit_pages] = 0

    def _program(self, pages: PageNumbers, handle: int) -> None:
        """Append pages to the handle's unit, opening new units as needed."""
        while len(pages):
            if handle not in self._next:
                if handle != _COLLECTOR:
                    self._make_room()
                self._next[handle] = self._free.pop() * self._unit_pages
            start = self._next[handle]
            unit, used = divmod(start, self._unit_pages)
            count = min(len(pages), self._unit_pages - used)
            self._owners[start : start + count] = pages[:count]
            self._places[pages[:count]] = np.arange(start, start + count)
            self._valid[unit] += count
            if used + count == self._unit_pages:
                self.close_unit(handle)
            else:
                self._next[handle] += count
            pages = pages[count:]

    def _make_room(self) -> None:
        """Collect garbage until two units are free: one for the writer, and one reserved for the collector."""
        copied_before = self.copied_pages
        while len(self._free) < 2:
            costs = self._valid + self._exempt
            victim = int(costs.argmin())
            if costs[victim] >= self._unit_pages:
                raise KVTierError(
                    "The drive has no room for the units that its handles keep open. "
                    "Give it more spare flash, smaller units or fewer handles."
                )
            owners = self._owners[victim * self._unit_pages : (victim + 1) * self._unit_pages]
            live = owners[owners != _NOWHERE]
            owners[:] = _NOWHERE
            self._valid[victim], self._exempt[victim] = 0, self._unit_pages + 1
            self.copied_pages += len(live)
            self._program(live, _COLLECTOR)
            self._free.append(victim)
        self.stalls += self.copied_pages > copied_before


class FlashMedium:
    """Lets the simulated log write to a `Flash` by byte offset. A page counts as written when its first byte is."""

    def __init__(self, flash: Flash, unit_bytes: int, unit_pages: int) -> None:
        self._flash, self._unit_bytes, self._unit_pages = flash, unit_bytes, unit_pages

    def write(self, offset_bytes: int, size_bytes: int, handle: int) -> None:
        self._flash.write(self._pages(offset_bytes, size_bytes), handle)

    def renew(self, offset_bytes: int, size_bytes: int, handle: int) -> None:
        self._flash.deallocate(self._pages(offset_bytes, size_bytes))
        if handle:
            self._flash.close_unit(handle)

    def _pages(self, offset_bytes: int, size_bytes: int) -> PageNumbers:
        first = -(-offset_bytes * self._unit_pages // self._unit_bytes)
        return np.arange(first, -(-(offset_bytes + size_bytes) * self._unit_pages // self._unit_bytes))

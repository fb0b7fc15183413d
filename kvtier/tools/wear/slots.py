"""A baseline for `kvtier wear`: a store that overwrites evicted blocks in place. kvtier's own store is a log."""

from collections.abc import Mapping, Sequence

import numpy as np

from kvtier.columns import Column
from kvtier.eviction.base import Policy
from kvtier.keys import Origin
from kvtier.placement import STRATEGIES
from kvtier.placement.base import Streams, sort_into_streams
from kvtier.tools.sim.replay import SimMemory, SimTier
from kvtier.tools.wear.flash import Flash

_NO_PAGE = -1


class SlotTier(SimMemory):
    """A simulated store of fixed slots, all of which the eviction policy may fill.

    Placement does not change which blocks such a store holds. One replay can therefore feed several drives, one for
    each placement strategy in `drives`. A block that is smaller than a page takes a whole page or none, in turns that
    come to its size on average.
    """

    traits = SimTier.traits

    def __init__(self, capacity_pages: int, page_bytes: int, policy: Policy, drives: Mapping[str, Flash]) -> None:
        self.streams = Streams(1)
        """The streams of the worker that writes next. A stream's number is its placement handle."""
        self._drives = drives
        self._free = list(range(capacity_pages))[::-1]
        self._page: dict[int, int] = {}
        self._page_bytes, self._owed_bytes = page_bytes, 0
        super().__init__(capacity_pages, policy, page_bytes)

    def write(self, slots: list[int], origin: Origin) -> None:
        if self._drives:
            pages = np.array([self._page.get(slot, _NO_PAGE) for slot in slots])
            reused = self.blocks.policy.reused(slots)
            for placement, flash in self._drives.items():
                by_stream = sort_into_streams(STRATEGIES[placement], self.streams, origin, reused)
                for stream, positions in by_stream.items():
                    own = pages if len(by_stream) == 1 else pages[list(positions)]
                    flash.write(own[own != _NO_PAGE], stream)
        self.blocks.commit(slots)

    def mark_live(self, slots: Sequence[int], sizes: Column) -> None:
        for slot in slots:
            self._owed_bytes += sizes[slot]
            if self._owed_bytes >= self._page_bytes:
                self._owed_bytes -= self._page_bytes
                if self._free:
                    self._page[slot] = self._free.pop()

    def mark_evicted(self, slots: Sequence[int], sizes: Column) -> None:
        """Free the blocks' pages. They are overwritten at once, so deallocating them would tell the drive nothing."""
        self._free += [self._page.pop(slot) for slot in slots if slot in self._page]

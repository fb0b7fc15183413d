"""A baseline for `kvtier wear`: a store that overwrites evicted blocks in place. kvtier's own store is a log."""

from collections.abc import Mapping, Sequence

import numpy as np

from kvtier.columns import Column, column, extend, pick, scatter
from kvtier.eviction.base import Policy
from kvtier.keys import Origin
from kvtier.placement import STRATEGIES
from kvtier.placement.base import Streams, sort_into_streams
from kvtier.tools.sim.replay import SimMemory, SimTier
from kvtier.tools.wear.flash import Flash


class SlotTier(SimMemory):
    """A simulated store of fixed slots, all of which the eviction policy may fill.

    Placement does not change which blocks such a store holds. One replay can therefore feed several drives, one for
    each placement strategy in `drives`.
    """

    traits = SimTier.traits

    def __init__(self, capacity_blocks: int, block_bytes: int, policy: Policy, drives: Mapping[str, Flash]) -> None:
        self.streams = Streams(1)
        """The streams of the worker that writes next. A stream's number is its placement handle."""
        self._drives = drives
        self._free = list(range(capacity_blocks))[::-1]
        self._page = column("I")
        super().__init__(capacity_blocks, policy, block_bytes)

    def write(self, slots: list[int], origin: Origin) -> None:
        if self._drives:
            pages, reused = np.array(pick(self._page, slots)), self.blocks.policy.reused(slots)
            for placement, flash in self._drives.items():
                by_stream = sort_into_streams(STRATEGIES[placement], self.streams, origin, reused)
                for stream, positions in by_stream.items():
                    flash.write(pages if len(by_stream) == 1 else pages[list(positions)], stream)
        self.blocks.commit(slots)

    def grow(self, extra: int) -> None:
        extend(extra, self._page)

    def mark_live(self, slots: Sequence[int], sizes: Column) -> None:
        scatter(self._page, slots, [self._free.pop() for _ in slots])

    def mark_evicted(self, slots: Sequence[int], sizes: Column) -> None:
        """Free the blocks' pages. They are overwritten at once, so deallocating them would tell the drive nothing."""
        self._free += pick(self._page, slots)

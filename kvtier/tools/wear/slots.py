"""A store that writes each block over an evicted one. It is for comparison: kvtier has none."""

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
    """Its policy has every slot. Hints do not change what it holds, so one replay serves a drive for each strategy."""

    traits = SimTier.traits

    def __init__(self, capacity_blocks: int, block_bytes: int, policy: Policy, drives: Mapping[str, Flash]) -> None:
        self.streams = Streams(1)
        """Those of the worker that writes next. Each is a handle."""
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
        """A slot is evicted only to be written at once, so deallocating it would tell the drive nothing."""
        self._free += pick(self._page, slots)

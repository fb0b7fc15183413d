"""The one index of a store's blocks, over all of its drives. A block lies on one drive, and its parent on any."""

import asyncio
from collections.abc import Sequence

from kvtier.columns import Column, having
from kvtier.eviction import POLICIES
from kvtier.index.block_index import Space
from kvtier.memory.buffers import PAGE_BYTES
from kvtier.policy.aging import LogBlockIndex
from kvtier.policy.reclaim import live_capacity_bytes
from kvtier.policy.shards import incomplete
from kvtier.tiers.ssd.format.superblock import Superblock
from kvtier.tiers.ssd.index.extents import ExtentMap
from kvtier.tiers.ssd.index.shared_uses import SharedUses

_SLICE = 256  # how many blocks are dropped before the event loop gets a turn


class StoreIndex(Space):
    """A `BlockIndex`, and for each drive an `ExtentMap` with the places of the blocks that lie there."""

    keeps_evicted = True

    def __init__(self, layouts: Sequence[Superblock], eviction: str, drives: int = 1) -> None:
        """`layouts` are those that are known. Eviction is sized as if all `drives` were like them."""
        self.maps: list[ExtentMap] = []
        self._drives = drives
        self._min_cost = max((layout.cost_bytes(0) for layout in layouts), default=PAGE_BYTES)
        known = len(layouts) or 1
        capacity_bytes = sum(live_capacity_bytes(own.segments, own.segment_bytes) for own in layouts) * drives // known
        log_bytes = sum(own.segments * own.segment_bytes for own in layouts) * drives // known
        self.planned_bytes = capacity_bytes
        self.blocks = LogBlockIndex(capacity_bytes, log_bytes, POLICIES[eviction], self)
        self.uses = SharedUses(self.blocks)

    def add(self, layout: Superblock) -> ExtentMap:
        self.maps.append(extents := ExtentMap(layout, self.blocks, self.maps))
        return extents

    async def order_by_age(self) -> None:
        """Drives are loaded side by side, each at its own pace. Afterwards, put their blocks in one order of age."""
        segments = [(own, extents) for extents in self.maps for own in extents.segments if own.live_bytes]
        newer_bytes = sum(segment.live_bytes for segment, _ in segments)
        for segment, extents in sorted(segments, key=lambda pair: pair[0].lease) if self.maps[1:] else ():
            newer_bytes -= segment.live_bytes
            self.blocks.renew(having(self.blocks.live, extents.within(segment.number, segment.members)), newer_bytes)
            await asyncio.sleep(0)

    async def drop_broken_chunks(self) -> None:
        """Call it once the drives are loaded. While one is missing, every chunk may only seem to lack shards."""
        slots = incomplete(self.blocks) if len(self.maps) == self._drives else []
        for start in range(0, len(slots), _SLICE):
            self.maps[0].drop_orphans(slots[start : start + _SLICE])
            await asyncio.sleep(0)

    def cost(self, size_bytes: int) -> int:
        return size_bytes + -size_bytes % PAGE_BYTES if size_bytes > self._min_cost else self._min_cost

    def grow(self, extra: int) -> None:
        for extents in self.maps:
            extents.grow(extra)

    def mark_live(self, slots: Sequence[int], sizes: Column) -> None:
        for extents in self.maps:
            extents.mark_live(slots, sizes)

    def mark_evicted(self, slots: Sequence[int], sizes: Column) -> None:
        for extents in self.maps:
            extents.mark_evicted(slots, sizes)

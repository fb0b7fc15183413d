"""Making spare segments ahead of need, by moving a segment's live blocks elsewhere.

- A flushed block stays durable: its new copy is synced before the old segment is unlocked.
- The old segment is not erased, so its reclaimable blocks can still hit until a writer leases it.
- Each process empties one segment at a time.
"""

import asyncio

from kvtier.index.history import MissCause
from kvtier.keys import Key
from kvtier.policy.reclaim import MAX_RECLAIMS, next_to_reclaim, spares
from kvtier.runtime.waiting import Tasks
from kvtier.tiers.ssd.format.records import Records
from kvtier.tiers.ssd.index.extents import ExtentMap, Segment
from kvtier.tiers.ssd.index.pages import IndexPages
from kvtier.tiers.ssd.index.tailer import LogTailer
from kvtier.tiers.ssd.log.mover import BlockMover
from kvtier.tiers.ssd.log.pool import SegmentPool
from kvtier.tiers.ssd.sharing.retention import Retention

_SPARES_TO_VACATE = 2  # one to move into, and one with which to make the next


class Reclaimer:
    """Chooses and locks a segment, and has its live blocks moved."""

    def __init__(
        self,
        extents: ExtentMap,
        pool: SegmentPool,
        tailer: LogTailer,
        pages: IndexPages,
        retention: Retention,
        mover: BlockMover,
        tasks: Tasks,
    ) -> None:
        self._extents, self._pool, self._tailer, self._pages = extents, pool, tailer, pages
        self._retention, self._mover, self._tasks = retention, mover, tasks
        self._running: asyncio.Task[bool] | None = None

    def reclaim(self) -> asyncio.Future[bool]:
        """Start on one segment, unless that is under way. The result tells whether it was emptied."""
        if self._running is None or self._running.done():
            self._running = self._tasks.spawn(self._reclaim_one())
        return asyncio.shield(self._running)

    async def _reclaim_one(self) -> bool:
        extents, pool = self._extents, self._pool
        await pool.wait_for_releases()  # those segments are about to be candidates
        async with self._tailer.lock:
            await self._tailer.follow()
            extents.drop_disowned()
            if extents.evict_idle(pool.candidates):
                return True
            number = next_to_reclaim(pool.candidates(), extents.layout.segment_bytes)
            if number is None or not pool.lock(number):
                return False
        try:
            return await self._move_out(extents.segments[number])
        finally:
            pool.unlock(number)

    async def vacate_from(self, first: int) -> None:
        """Move the live blocks of the segments from `first` on to the others, which must have room for them.

        No other process may have the store open. Blocks that cannot be moved are dropped.
        """
        extents = self._extents
        await self._make_spares_before(first)  # these may be moved into the later segments first
        later = [segment for segment in extents.segments[first:] if self._pool.lock(segment.number)]
        for segment in sorted(later, key=lambda segment: segment.lease):
            live_bytes = None
            while segment.live_bytes and live_bytes != (live_bytes := segment.live_bytes):
                await self._make_spares_before(first)
                await self._move_out(segment)
            extents.drop(extents.residents(segment, segment.members), MissCause.OVERWRITTEN)

    async def _make_spares_before(self, stop: int) -> None:
        extents, pool = self._extents, self._pool
        for _ in range(MAX_RECLAIMS):
            await pool.wait_for_releases()
            in_order = [facts for facts in pool.candidates() if facts.number < stop]
            spare_count, number = len(list(spares(in_order))), next_to_reclaim(in_order, extents.layout.segment_bytes)
            if spare_count >= _SPARES_TO_VACATE or number is None or not pool.lock(number):
                return
            try:
                if not await self._move_out(victim := extents.segments[number]) and not spare_count:
                    extents.drop(extents.residents(victim, victim.members), MissCause.OVERWRITTEN)
            finally:
                pool.unlock(number)

    async def _move_out(self, victim: Segment) -> bool:
        """Move a locked segment's live blocks for good. Return whether none is left."""
        scanned, moved, counters = list[Records](), list[Key](), self._extents.blocks.counters
        io_errors = counters.io_errors
        try:
            return await self._empty(victim, scanned, moved)
        finally:
            try:
                await self._mover.log.sync()
                if counters.io_errors > io_errors:
                    self._restore_lost(victim, scanned, moved)
            finally:
                self._mover.log.pause()  # so that other processes' reclaim can fill the same segment

    async def _empty(self, victim: Segment, scanned: list[Records], moved: list[Key]) -> bool:
        retention = self._retention
        async for found in self._pages.scan(victim.number, victim.lease):
            scanned.append(found)
            dead = retention.dead(found, retention.namespaces, self._extents.lineage())
            if not await self._mover.move(victim, found.pick(~dead), retention.rule_store.rules.epoch, moved):
                return False
        # Blocks that are still live may have been erased by a process with a shorter time to live.
        if victim.live_bytes and retention.rule_store.pages.shortest_cs:
            await self._tailer.recheck(victim, MissCause.EXPIRED)
        return not victim.live_bytes

    def _restore_lost(self, victim: Segment, scanned: list[Records], moved: list[Key]) -> None:
        """Index the old copy of each moved block whose new record the drive has refused."""
        blocks = self._extents.blocks
        lost = {key for key in moved if not blocks.state[blocks.table.find(key)]}
        copies = (
            found.pick([row for row, key in enumerate(found["key"].tolist()) if key in lost]) for found in scanned
        )
        self._tailer.restore((victim, found) for found in copies if found)

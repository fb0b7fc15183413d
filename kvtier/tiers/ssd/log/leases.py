"""Getting a stream a segment to write to. `policy.reclaim` makes the choices, and this module does the waiting.

- A stream carries on in its unfinished segment before it takes a new one, so a close, a kill or a pause wastes no room.
- A segment is written over only under its lock, and only if this process has read all of its records.
- Reclaim never waits for a stream, since streams wait for reclaim.
"""

import asyncio
from collections.abc import Callable

from kvtier.policy.reclaim import MAX_RECLAIMS, plan_lease, should_evict
from kvtier.tiers.ssd.format.superblock import RECLAIM_STREAM
from kvtier.tiers.ssd.index.board_view import BoardView
from kvtier.tiers.ssd.index.extents import ExtentMap, Segment
from kvtier.tiers.ssd.index.tailer import LogTailer
from kvtier.tiers.ssd.log.handles import HandleAllocator, HandleLease
from kvtier.tiers.ssd.log.opener import SegmentOpener
from kvtier.tiers.ssd.log.pool import SegmentPool
from kvtier.tiers.ssd.log.segment import OpenSegment

POLL_S = 0.02
_TIMEOUT_S, _RETRY_S = 3.0, 0.1

Reclaim = Callable[[], asyncio.Future[bool]]
"""Starts to empty one segment. The result tells whether that worked."""


class Leases:
    """Finds and opens segments for streams. A result of None means that the log has no room."""

    def __init__(
        self,
        extents: ExtentMap,
        pool: SegmentPool,
        tailer: LogTailer,
        board: BoardView,
        handles: HandleAllocator,
        opener: SegmentOpener,
    ) -> None:
        self._extents, self._pool, self._tailer, self._board = extents, pool, tailer, board
        self._handles, self._opener = handles, opener

    async def acquire(self, stream: int, reclaim: Reclaim) -> OpenSegment | None:
        """Resume the stream's segment, else take a spare, else have `reclaim` make one, else share or evict."""
        await self._pool.wait_for_releases()  # the stream's own segment may be among them
        reclaims_left, reclaiming = MAX_RECLAIMS, None
        while reclaims_left:
            async with self._tailer.lock:
                if opened := await self._open_on(self._handles.take(stream), reclaim):
                    return opened
            reclaiming = reclaiming or reclaim()
            await asyncio.wait([reclaiming], timeout=_RETRY_S)  # another process may empty a segment sooner
            if reclaiming.done():
                reclaims_left, reclaiming = reclaims_left - 1 if reclaiming.result() else 0, None
        with self._pool.waiting():
            return await self._share_or_evict(stream, reclaim)

    async def acquire_for_reclaim(self, stream: int) -> OpenSegment | None:
        """Open a segment to rewrite blocks into. Wait for a process that has reclaim's handle while it progresses."""
        await self._pool.wait_for_releases()
        now_s, seen, deadline_s = asyncio.get_running_loop().time, None, 0.0
        while True:
            async with self._tailer.lock:
                if handle := self._handles.take(stream):
                    return await self._open_on(handle, None)
                await self._tailer.follow()
            progress = max(((s.lease, s.records) for s in self._extents.segments if s.stream == stream), default=())
            if progress != seen:
                seen, deadline_s = progress, now_s() + _TIMEOUT_S
            elif now_s() > deadline_s:
                return None
            await asyncio.sleep(POLL_S)

    async def _share_or_evict(self, stream: int, reclaim: Reclaim) -> OpenSegment | None:
        """Carry on in any stream's segment. Evict live blocks only if little room is open, or none comes free."""
        now_s, layout = asyncio.get_running_loop().time, self._extents.layout
        deadline_s = now_s() + _TIMEOUT_S
        while True:
            is_late = now_s() > deadline_s
            async with self._tailer.lock:
                await self._tailer.follow()
                roomy = [segment for segment in self._extents.unfinished() if segment.stream != RECLAIM_STREAM]
                room_bytes = (layout.segment_bytes - segment.used_bytes for segment in roomy)
                may_evict = is_late or should_evict(room_bytes, layout.segments * layout.segment_bytes)
                if opened := await self._open_on(self._handles.take(stream), reclaim, may_evict=may_evict):
                    return opened
                for segment in roomy:
                    if (handle := self._handles.borrow(segment)) and (opened := await self._open_on(handle, reclaim)):
                        return opened
            if is_late:
                return None
            await asyncio.sleep(POLL_S)

    async def _open_on(
        self, handle: HandleLease | None, reclaim: Reclaim | None, *, may_evict: bool = False
    ) -> OpenSegment | None:
        """Open a segment on a handle, and release the caller's hold on the handle. Reclaim itself passes None."""
        assert handle is not None
        try:
            if handle.latest is not None and handle.latest.has_room:
                handle.latest.hold()
                return handle.latest
            return await self._resume_or_begin(handle, reclaim, may_evict)
        finally:
            handle.release()

    async def _resume_or_begin(
        self, handle: HandleLease, reclaim: Reclaim | None, may_evict: bool
    ) -> OpenSegment | None:
        segments, for_reclaim = self._extents.segments, handle.stream == RECLAIM_STREAM
        while True:
            self._board.check_before_lease()
            await self._tailer.follow()
            if resumed := await self._resume(handle):
                return resumed
            spare, start_reclaim = plan_lease(self._pool.candidates(), len(segments), for_reclaim=for_reclaim)
            if start_reclaim and reclaim is not None:
                reclaim()
            if spare is None:
                victim = self._pool.lock_victim() if may_evict else None
                return await self._begin(victim, handle) if victim else None
            if self._pool.lock(spare) and (opened := await self._begin(segments[spare], handle)):
                return opened
            await asyncio.sleep(0)

    async def _resume(self, handle: HandleLease) -> OpenSegment | None:
        """Carry on in an unfinished segment of this handle or, on the default handle, of this stream."""

        def is_ours(segment: Segment) -> bool:
            return segment.handle == handle.number and (handle.number > 0 or segment.stream == handle.stream)

        for number in [segment.number for segment in self._extents.unfinished() if is_ours(segment)]:
            if not self._pool.lock_to_resume(number):
                continue
            await self._tailer.catch_up([number])  # a killed writer may not have announced its last records
            segment = self._extents.segments[number]
            if handle.number and is_ours(segment) and segment.records != 1:
                await self._handles.catch_up(segment)
            is_usable = is_ours(segment) and self._extents.has_room(segment)
            if is_usable and (opened := await self._opener.resume(segment, handle)):
                return opened
            self._pool.unlock(number)
        return None

    async def _begin(self, old: Segment, handle: HandleLease) -> OpenSegment | None:
        """Lease a locked segment. Unlock it and return None if it turns out to have records that were missed."""
        known_records = old.records
        if self._board.check_before_lease():
            await self._tailer.catch_up([old.number])
            if not self._extents.is_current(old) or old.records != known_records:
                self._pool.unlock(old.number)
                return None
        segment = await self._tailer.start_lease(old, handle.stream, handle.number)
        return self._opener.begin(old, segment, handle)

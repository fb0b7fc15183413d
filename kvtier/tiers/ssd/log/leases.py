"""Taking a segment from the pool that all processes share."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator

from kvtier.io.drive import Command
from kvtier.memory.buffers import PAGE_BYTES
from kvtier.policy.reclaim import MAX_RECLAIMS, SegmentFacts, plan_lease, reclaim_order, should_evict, victims
from kvtier.runtime import clock
from kvtier.tiers.ssd.format.records import Lease
from kvtier.tiers.ssd.format.superblock import RECLAIM_STREAM, WAITING_LOCK
from kvtier.tiers.ssd.index.extents import Segment
from kvtier.tiers.ssd.log.handles import HandleAllocator, HandleLease
from kvtier.tiers.ssd.log.segment import OpenSegment, Store

_TIMEOUT_S, POLL_S, _LOOK_AGAIN_S = 3.0, 0.02, 0.1

Discard = Callable[[Command], Awaitable[None]]


def candidates(store: Store) -> Iterator[SegmentFacts]:
    """Yield the segments that nobody is using, the cheapest to reclaim first."""
    is_free, is_stalled = store.locks.is_free, store.erase_lock.is_stalled
    for facts in reclaim_order(store.index.facts()):
        if is_free(facts.number) and not is_stalled(facts.number) and facts.number not in store.index.stand_ins:
            yield facts


def lock(store: Store, segment: Segment) -> bool:
    """Lock a segment, provided that what is known of it is still true. Hold `tailer.busy`."""
    if not store.locks.try_lock(segment.number):
        return False
    if not store.tailer.is_current(segment.number):
        store.locks.unlock(segment.number)
        return False
    return True


class Leases:
    def __init__(
        self, store: Store, handles: HandleAllocator, discard: Discard | None, clean: Callable[[], asyncio.Future[bool]]
    ) -> None:
        """`clean` starts to empty one more segment, and tells whether it could."""
        self._store, self._handles, self._discard, self._clean = store, handles, discard, clean
        self._waiting = 0

    @property
    def is_contended(self) -> bool:
        """Whether some writer, here or in another process, waits for a segment that another has open."""
        return self._waiting > 0 or not self._store.locks.is_free(WAITING_LOCK)

    async def acquire(self, stream: int) -> OpenSegment | None:
        """Carry on in the stream's unfinished segment, else take a spare one, else make one, else take turns."""
        if self._store.releasing:  # the stream's own segment may be among them
            await asyncio.wait(self._store.releasing)
        if stream == RECLAIM_STREAM:
            return await self._acquire_for_reclaim()
        cleanings_left, cleaning = MAX_RECLAIMS, None
        while cleanings_left:
            async with self._store.tailer.busy:
                if opened := await self._open_on(self._handles.take(stream), may_evict=False):
                    return opened
            cleaning = cleaning or self._clean()
            await asyncio.wait([cleaning], timeout=_LOOK_AGAIN_S)  # another process may empty one sooner
            if cleaning.done():
                cleanings_left, cleaning = cleanings_left - 1 if cleaning.result() else 0, None
        self._waiting += 1
        self._store.locks.share(WAITING_LOCK, True)
        try:
            return await self._take_turns(stream)
        finally:
            self._waiting -= 1
            self._store.locks.share(WAITING_LOCK, self._waiting > 0)

    async def _take_turns(self, stream: int) -> OpenSegment | None:
        """Carry on in any stream's segment. Wanted blocks are evicted only if little is open, or none comes free."""
        now_s, layout = asyncio.get_running_loop().time, self._store.layout
        deadline_s = now_s() + _TIMEOUT_S
        while True:
            late = now_s() > deadline_s
            async with self._store.tailer.busy:
                await self._store.tailer.follow()
                roomy = [segment for segment in self._store.index.unfinished() if segment.stream != RECLAIM_STREAM]
                room_bytes = (layout.segment_bytes - segment.used_bytes for segment in roomy)
                may_evict = late or should_evict(room_bytes, layout.segments * layout.segment_bytes)
                if opened := await self._open_on(self._handles.take(stream), may_evict=may_evict):
                    return opened
                for segment in roomy:
                    if (handle_lease := self._handles.borrow(segment)) and (
                        opened := await self._open_on(handle_lease, may_evict=False)
                    ):
                        return opened
            if late:
                return None
            await asyncio.sleep(POLL_S)

    async def _acquire_for_reclaim(self) -> OpenSegment | None:
        """Another process may have reclaim's handle. That is worth waiting for, for as long as it gets on."""
        store, now_s = self._store, asyncio.get_running_loop().time
        seen, deadline_s = None, 0.0
        while True:
            async with store.tailer.busy:
                if handle_lease := self._handles.take(RECLAIM_STREAM):
                    return await self._open_on(handle_lease, may_evict=False)
                await store.tailer.follow()
            progress = max(
                ((s.lease, s.records) for s in store.index.segments if s.stream == RECLAIM_STREAM), default=()
            )
            if progress != seen:
                seen, deadline_s = progress, now_s() + _TIMEOUT_S
            elif now_s() > deadline_s:
                return None
            await asyncio.sleep(POLL_S)

    async def _open_on(self, handle_lease: HandleLease | None, *, may_evict: bool) -> OpenSegment | None:
        assert handle_lease is not None
        try:
            return await self._open(handle_lease, may_evict=may_evict)
        finally:
            handle_lease.release()

    async def _open(self, handle_lease: HandleLease, *, may_evict: bool) -> OpenSegment | None:
        store, for_reclaim = self._store, handle_lease.stream == RECLAIM_STREAM
        if handle_lease.latest is not None and handle_lease.latest.has_room:
            handle_lease.latest.hold()
            return handle_lease.latest
        while True:
            self._doubt_board()
            await store.tailer.follow()
            if resumed := await self._resume(handle_lease):
                return resumed
            spare, start_reclaim = plan_lease(candidates(store), store.layout.segments, for_reclaim=for_reclaim)
            if start_reclaim:
                self._clean()
            if spare is None:
                victim = self._lock_victim() if may_evict else None
                return await self._begin(victim, handle_lease) if victim else None
            if lock(store, old := store.index.segments[spare]) and (opened := await self._begin(old, handle_lease)):
                return opened
            await asyncio.sleep(0)

    async def _resume(self, handle_lease: HandleLease) -> OpenSegment | None:
        """A close, a kill or a pause must not cost the unused part of a segment."""
        store, index = self._store, self._store.index

        def is_ours(segment: Segment) -> bool:
            return segment.handle == handle_lease.handle and (
                handle_lease.handle > 0 or segment.stream == handle_lease.stream
            )

        for number in [segment.number for segment in index.unfinished() if is_ours(segment)]:
            if store.erase_lock.is_stalled(number) or not store.locks.try_lock(number):
                continue
            await store.tailer.catch_up([number])  # a killed writer may not have announced its last records
            segment = index.segments[number]
            is_new = segment.records == 1
            if handle_lease.handle and is_ours(segment) and not is_new:
                await self._handles.catch_up(segment)
            usable = is_ours(segment) and index.has_room(segment)
            if usable and (tail := await store.pages.tail(number, segment.records)) is not None:
                # The writer of a new one may have left before the drive was ready for it.
                if is_new:
                    return self._started(segment, handle_lease, tail, was_written=True)
                (opened := self._opened(segment, handle_lease, tail)).resume()
                return opened
            store.locks.unlock(number)
        return None

    def _lock_victim(self) -> Segment | None:
        """Lock the cheapest segment whose loss strands no block that is being moved."""
        index = self._store.index

        def residents(number: int) -> list[int]:
            return index.residents(segment := index.segments[number], segment.members)

        for number, lost in victims(candidates(self._store), index.blocks, residents):
            if lock(self._store, segment := index.segments[number]):
                index.blocks.counters.evictions["reclaim"] += lost
                return segment
        return None

    def _doubt_board(self) -> bool:
        """After the board's file was removed, users are on different boards for a while. Return whether that is so."""
        if in_doubt := self._store.paths is not None and self._store.paths.may_have_missed_posts():
            self._store.tailer.invalidate()
        return in_doubt

    async def _begin(self, old: Segment, handle_lease: HandleLease) -> OpenSegment | None:
        """Lease a segment that is locked. Return None, and unlock it, if it turns out to have been written since."""
        index, known_records = self._store.index, old.records
        if self._doubt_board():
            await self._store.tailer.catch_up([old.number])
            if index.segments[old.number] is not old or old.records != known_records:
                self._store.locks.unlock(old.number)
                return None
        await self._store.tailer.evict(old)
        # The clock keeps a number from coming back after a power cut, and the maximum survives a clock step.
        # A number that no clock could have given is not followed, or the next might not fit in a record.
        number = max([clock.wall_ns(), *(known.lease + 1 for known in index.segments if known.lease < 1 << 63)])
        index.renew(old, Lease(number, handle_lease.stream, handle_lease.handle))
        was_written = bool(old.lease) or old.number in self._store.pages.doubtful
        return self._started(index.segments[old.number], handle_lease, [], was_written=was_written)

    def _started(
        self, segment: Segment, handle_lease: HandleLease, tail: list[bytes], *, was_written: bool
    ) -> OpenSegment:
        layout, before = self._store.layout, handle_lease.latest

        async def prepare() -> None:
            if self._discard is not None and was_written:
                # All but the page that has the new lease. A drive that refuses is only written over.
                offset = layout.index_offset(segment.number) + PAGE_BYTES
                await self._discard(Command(offset, [], layout.stride_bytes - PAGE_BYTES))
            if handle_lease.handle:
                if before is not None:
                    await before.all_landed()
                await self._handles.start_unit(segment)

        opened = self._opened(segment, handle_lease, tail)
        opened.begin(prepare, was_written=was_written)
        return opened

    def _opened(self, segment: Segment, handle_lease: HandleLease, tail: list[bytes]) -> OpenSegment:
        handle_lease.users += 1
        handle_lease.latest = OpenSegment(self._store, segment, tail, self._handles.hint(segment), handle_lease.release)
        return handle_lease.latest

"""The pool of segments that all processes on a store share. A process has a segment while it holds its lock."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from kvtier.memory.buffers import PAGE_BYTES
from kvtier.policy.reclaim import SegmentFacts, reclaim_order, victims
from kvtier.runtime.waiting import Tasks
from kvtier.tiers.ssd.format.superblock import WAITING_LOCK
from kvtier.tiers.ssd.index.board_view import BoardView
from kvtier.tiers.ssd.index.extents import ExtentMap, Segment
from kvtier.tiers.ssd.sharing.clean import CleanTracker, SegmentState
from kvtier.tiers.ssd.sharing.erase_lock import SegmentEraseLock
from kvtier.tiers.ssd.sharing.locks import Locks


class SegmentPool:
    """Tells which segments are free, and locks and releases them. Whoever locks one holds the tailer's lock."""

    def __init__(
        self,
        extents: ExtentMap,
        board: BoardView,
        clean: CleanTracker,
        erase_lock: SegmentEraseLock,
        locks: Locks,
        tasks: Tasks,
    ) -> None:
        self.releasing: set[asyncio.Task[bool]] = set()
        """Each of these tasks marks a segment as clean, and then unlocks it."""
        self._extents, self._board, self._clean, self._erase_lock = extents, board, clean, erase_lock
        self._locks, self._tasks = locks, tasks

    @property
    def locked_count(self) -> int:
        """How many segments this process has locked. Any thread may ask."""
        return sum(byte < self._extents.layout.segments for byte in self._locks.held.copy())

    @property
    def is_contended(self) -> bool:
        """Whether a writer in any process is waiting for a segment that another has open."""
        return self._locks.is_shared_anywhere(WAITING_LOCK)

    def waiting(self) -> AbstractContextManager[None]:
        """Show all writers that this one is waiting for a segment, so that they take turns."""
        return self._locks.shared(WAITING_LOCK)

    def candidates(self) -> Iterator[SegmentFacts]:
        """Yield the segments that nobody is using, the cheapest to reclaim first."""
        is_free, is_stalled, extents = self._locks.is_free, self._erase_lock.is_stalled, self._extents
        for facts in reclaim_order(extents.facts()):
            if is_free(number := facts.number) and not is_stalled(number) and number not in extents.fallback_segments:
                yield facts

    def lock(self, number: int) -> bool:
        """Lock a segment, provided that it has not changed since this process read it."""
        if not self._locks.try_lock(number):
            return False
        if not (is_current := self._board.is_current(number)):
            self._locks.unlock(number)
        return is_current

    def lock_to_resume(self, number: int) -> bool:
        """Lock an unfinished segment. The caller then reads the records that are new in it."""
        return not self._erase_lock.is_stalled(number) and self._locks.try_lock(number)

    def lock_victim(self) -> Segment | None:
        """Lock the cheapest segment whose live blocks may be evicted, and count them as evicted."""
        extents = self._extents

        def residents(number: int) -> list[int]:
            return extents.residents(segment := extents.segments[number], segment.members)

        for number, lost in victims(self.candidates(), extents.blocks, residents):
            if self.lock(number):
                extents.blocks.counters.evictions["reclaim"] += lost
                return extents.segments[number]
        return None

    def unlock(self, number: int) -> None:
        """Unlock a segment that was not written to."""
        self._locks.unlock(number)

    def release(self, segment: Segment, then: Callable[[], None]) -> None:
        """Unlock a segment that was written to, and `then` call back. Clean free pages are announced first."""

        def unlock(_: object = None) -> None:
            self._clean.unlock_writer(segment.number)
            self._locks.unlock(segment.number)
            then()

        has_free_pages = segment.covered_pages * PAGE_BYTES < self._extents.layout.segment_bytes
        if has_free_pages and self._clean.is_writer(segment.number) and self._board.state(segment) is SegmentState.OPEN:
            self.releasing.add(task := self._tasks.spawn(self._board.announce(segment, SegmentState.CLEAN)))
            task.add_done_callback(unlock)
            task.add_done_callback(self.releasing.discard)
        else:
            unlock()

    async def wait_for_releases(self) -> None:
        if self.releasing:
            await asyncio.wait(self.releasing)

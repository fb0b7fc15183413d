"""Writing records to the index pages of the open segments. A block survives a kill once its record is there.

- A new lease's first record invalidates the old lease's records, and is durable before any payload is written. So a
  power cut never leaves new payloads under old records, where no purge would look for them.
- Before payloads go to a segment, the board stops calling its free pages clean.
- A segment has one write of records in flight. The records that queue meanwhile go out together in the next.
- If records cannot be written, their blocks are dropped, the segment is closed, and the next flush fails.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from kvtier.index.history import MissCause
from kvtier.memory.buffers import PAGE_BYTES
from kvtier.runtime.waiting import Tasks, log_failure
from kvtier.tiers.ssd.format.records import RECORDS_PER_PAGE
from kvtier.tiers.ssd.index.board_view import BoardView
from kvtier.tiers.ssd.index.extents import ExtentMap, Segment
from kvtier.tiers.ssd.index.pages import IndexPages
from kvtier.tiers.ssd.log.segment import OpenSegment, RecordQueue
from kvtier.tiers.ssd.sharing.clean import CleanTracker, SegmentState
from kvtier.tiers.ssd.sharing.erase_lock import SegmentEraseLock
from kvtier.tiers.ssd.sharing.rule_store import RuleStore

Prepare = Callable[[OpenSegment], Awaitable[None]]


class RecordCommitter:
    """Starts the open segments, and writes and announces their records in the background."""

    def __init__(
        self,
        extents: ExtentMap,
        pages: IndexPages,
        board: BoardView,
        clean: CleanTracker,
        erase_lock: SegmentEraseLock,
        rule_store: RuleStore,
        tasks: Tasks,
    ) -> None:
        self.failures = 0
        """How many writes of records have failed."""
        self._extents, self._pages, self._board, self._clean = extents, pages, board, clean
        self._erase_lock, self._rule_store, self._tasks = erase_lock, rule_store, tasks
        self._commits: dict[int, asyncio.Task[None]] = {}

    def open(
        self,
        segment: Segment,
        hint: int,
        on_release: Callable[[], None],
        tail: list[bytes],
        prepare: Prepare | None,
        *,
        is_blank: bool,
    ) -> OpenSegment:
        """Open a locked segment. In the background, its lease is recorded or announced, and then `prepare` runs.

        `tail` is what its unfinished index page holds. A segment `is_blank` if nothing was ever written to it.
        """
        queue = RecordQueue(tail, self._rule_store.rules.erased, SegmentState.OPEN if is_blank else SegmentState.DIRTY)
        opened = OpenSegment(self._extents.layout, segment, hint, queue, on_release)
        opened.hold()
        opened.starting = self._tasks.spawn(self._start(opened, prepare))
        return opened

    def append(self, opened: OpenSegment, slots: Sequence[int], records: list[bytes], size_bytes: int) -> None:
        """Queue the records of extents of this total size. The caller holds the segment's lock for writers."""
        queue, number = opened.queue, opened.segment.number
        queue.records += records
        queue.covered_pages += size_bytes // PAGE_BYTES
        self._extents.unrecorded.setdefault(number, []).extend(slots)
        if number not in self._commits:
            opened.hold()
            self._erase_lock.join(number)
            self._commits[number] = self._tasks.spawn(self._commit(opened))

    def note_unrecorded_payload(self, opened: OpenSegment) -> None:
        """Note that a payload may lie in the segment without a record, so that purges erase its free pages."""
        self._clean.unlock_writer(opened.segment.number)

    async def drain(self) -> None:
        """Wait until the records that are queued now have been written, or have failed."""
        for _ in range(2):  # the write in flight, then the one that was queued behind it
            if self._commits:
                await asyncio.wait(list(self._commits.values()))

    async def _start(self, opened: OpenSegment, prepare: Prepare | None) -> None:
        segment, number = opened.segment, opened.segment.number
        try:
            await self._erase_lock.enter(number)
            try:
                if not segment.records:
                    self.append(opened, [], opened.records.lease(), 0)
                else:
                    is_clean = self._board.state(segment) is SegmentState.CLEAN
                    state = SegmentState.OPEN if is_clean else SegmentState.DIRTY
                    opened.broken = not await self._board.announce(segment, state)
                if number in self._commits:
                    await asyncio.shield(self._commits[number])
                if not opened.broken:
                    self._clean.lock_writer(number)
                if prepare is not None:
                    await prepare(opened)
            finally:
                self._erase_lock.leave(number)
        except Exception as error:  # the segment's writers then fail, as they do when the drive has failed
            opened.broken = True
            log_failure(error)
        finally:
            opened.release()

    async def _commit(self, opened: OpenSegment) -> None:
        """Write what is queued now. Later records get a new task, so that a flush has a task to wait for that ends."""
        extents, queue, segment, number = self._extents, opened.queue, opened.segment, opened.segment.number
        unrecorded = extents.unrecorded[number]
        records, pages, slots = queue.records, queue.covered_pages, unrecorded.copy()
        queue.records, queue.covered_pages = [], 0
        try:
            written = await self._write(opened, records, pages)
        except Exception as error:
            written = False
            log_failure(error)
        if not written:
            opened.broken = True
            self.note_unrecorded_payload(opened)
            segment.used_bytes = extents.layout.segment_bytes
            extents.lose(extents.by_segment(slots).get(number, []), MissCause.IO_ERROR)
            extents.blocks.counters.io_errors += 1
            self.failures += 1
        del unrecorded[: len(slots)]
        if queue.records:
            self._commits[number] = self._tasks.spawn(self._commit(opened))
        else:
            del extents.unrecorded[number], self._commits[number]
            self._erase_lock.leave(number)
            opened.release()

    async def _write(self, opened: OpenSegment, records: list[bytes], pages: int) -> bool:
        segment, queue = opened.segment, opened.queue
        if queue.tail and queue.erased_epoch != (rules := self._rule_store.rules).epoch:
            queue.erased_epoch = rules.erased  # a purge may have put tombstones in the unfinished page
            queue.tail = await self._pages.tail(segment.number, segment.records) or queue.tail
        # The unfinished page is written again with its old records unchanged, so a torn write cannot hurt them.
        encoded = queue.tail + records
        if opened.broken:
            return False
        if not await self._pages.write(segment.number, segment.records // RECORDS_PER_PAGE, encoded):
            if segment.records:  # some records may have landed anyway, and another process may come to rely on them
                await self._board.ask_all_to_reread(segment)
            return False
        state = self._board.state(segment) if segment.records else queue.first_state
        segment.unread = segment.records = segment.records + len(records)
        segment.covered_pages += pages
        queue.tail = encoded[len(encoded) - len(encoded) % RECORDS_PER_PAGE :]
        if not await self._board.announce(segment, state):
            self.note_unrecorded_payload(opened)
        return True

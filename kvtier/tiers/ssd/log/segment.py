"""A segment that this process has leased and is filling."""

import asyncio
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from kvtier.index.history import MissCause
from kvtier.io.drive import Drive
from kvtier.memory.buffers import PAGE_BYTES
from kvtier.policy.packing import BatchPacker
from kvtier.runtime.waiting import Tasks, log_failure, wait_uninterrupted
from kvtier.tiers.ssd.format.records import RECORDS_PER_PAGE, Entry, Lease, RecordWriter
from kvtier.tiers.ssd.format.superblock import Superblock
from kvtier.tiers.ssd.index.extents import ExtentMap, Segment
from kvtier.tiers.ssd.index.pages import IndexPages
from kvtier.tiers.ssd.index.tailer import LogTailer
from kvtier.tiers.ssd.sharing.clean import CleanTracker, SegmentState
from kvtier.tiers.ssd.sharing.erase_lock import SegmentEraseLock
from kvtier.tiers.ssd.sharing.ledger import BudgetLedger
from kvtier.tiers.ssd.sharing.locks import Locks
from kvtier.tiers.ssd.sharing.path_watch import PathWatch
from kvtier.tiers.ssd.sharing.retention import Retention


@dataclass(frozen=True, slots=True)
class Store:
    """The parts of an open store that its writers work with."""

    layout: Superblock
    drive: Drive
    retention: Retention
    erase_lock: SegmentEraseLock
    tidiness: CleanTracker
    index: ExtentMap
    pages: IndexPages
    locks: Locks
    paths: PathWatch | None
    tailer: LogTailer
    tasks: Tasks
    ledger: BudgetLedger | None
    on_lost_records: Callable[[], None]
    releasing: set[asyncio.Task[bool]] = field(default_factory=set)
    """Each marks a segment as clean, and then gives it back."""


class OpenSegment:
    """Hands out extents and appends their records. It keeps its lock until its last user has let go."""

    def __init__(
        self, store: Store, segment: Segment, tail: list[bytes], hint: int, on_release: Callable[[], None]
    ) -> None:
        """`tail` is what the index's last, unfinished page holds. `hint` goes with its payloads."""
        self.segment, self.hint = segment, hint
        self.broken = False
        self.committing: asyncio.Task[None] | None = None
        self._store, self._on_release = store, on_release
        self._data_offset = store.layout.data_offset(segment.number)
        lease = Lease(segment.lease, segment.stream, segment.handle)
        self.records = RecordWriter(store.layout.record_seed(segment.number), self._data_offset, lease)
        self._tail, self._erased = tail, store.retention.rule_store.rules.erased
        self._queue: list[bytes] = []
        self._queued_pages = 0
        self._first_state = SegmentState.DIRTY
        self._promised_records = segment.records
        self._users = 1
        self._begun: Awaitable[None] | None = None
        self._writers: set[object] = set()
        self._landed = asyncio.Event()

    @property
    def has_room(self) -> bool:
        layout = self._store.layout
        return (
            self._users > 0
            and not self.broken
            and self.segment.used_bytes < layout.segment_bytes
            and self._promised_records < layout.records_per_segment
        )

    def begin(self, prepare: Callable[[], Awaitable[None]], *, was_written: bool) -> None:
        """Start a new lease: void the old one's records, then `prepare` the drive for payloads."""
        self._promised_records, self._first_state = 1, SegmentState.DIRTY if was_written else SegmentState.OPEN
        self.hold()
        self._begun = self._store.tasks.spawn(self._begin(prepare))

    def resume(self) -> None:
        """Carry on in a lease that has payloads."""
        self.hold()
        self._begun = self._store.tasks.spawn(self._begin(None))

    def note_untidy(self) -> None:
        """Learn that a payload may lie here without a record."""
        self._store.tidiness.unlock_writer(self.segment.number)

    def holds(self, offset: int) -> bool:
        return 0 <= offset - self._data_offset < self._store.layout.segment_bytes

    def leading(self, entries: Sequence[Entry]) -> int:
        """Return how many of these extents lie here. Those that do come first."""
        return bisect_left(entries, True, key=lambda entry: not self.holds(entry[2][0]))

    def take(self, packer: BatchPacker, writer: object) -> None:
        """Give a batch as much room as it needs or the segment has, with a record for each extent."""
        self._writers.add(writer)
        self._landed.clear()
        layout, start = self._store.layout, self._data_offset + self.segment.used_bytes
        end = self._data_offset + layout.segment_bytes
        count, used_to = packer.fill(start, end, layout.records_per_segment - self._promised_records)
        self.segment.used_bytes = used_to - self._data_offset
        self._promised_records += count

    async def begun(self) -> bool:
        """Wait until the old lease's records are void, so that a crash cannot leave them over new payloads."""
        if self._begun is not None:
            await asyncio.shield(self._begun)
            self._begun = None
        return not self.broken

    def landed(self, writer: object) -> None:
        """Learn that a writer has no more payloads on their way here."""
        self._writers.discard(writer)
        if not self._writers:
            self._landed.set()

    async def all_landed(self) -> None:
        await self.begun()
        if self._writers:
            await self._landed.wait()

    def append(self, slots: Sequence[int], records: list[bytes], size_bytes: int) -> None:
        """Queue the records of extents of this total size. All that queue during one write go out in the next."""
        self._queue += records
        self._queued_pages += size_bytes // PAGE_BYTES
        self._store.index.unrecorded.setdefault(self.segment.number, []).extend(slots)
        if self.committing is None:
            self.hold()
            self._store.erase_lock.join(self.segment.number)
            self.committing = self._store.tasks.spawn(self._commit())

    def hold(self) -> None:
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if self._users:
            return
        store, segment = self._store, self.segment
        has_free_pages = segment.covered_pages * PAGE_BYTES < store.layout.segment_bytes
        if has_free_pages and store.tidiness.is_writer(segment.number) and self._state() is SegmentState.OPEN:
            store.releasing.add(task := store.tasks.spawn(store.tailer.announce(segment, SegmentState.CLEAN)))
            task.add_done_callback(lambda _: self._release())
            task.add_done_callback(store.releasing.discard)
        else:
            self._release()

    def _release(self) -> None:
        self._store.tidiness.unlock_writer(self.segment.number)
        self._store.locks.unlock(self.segment.number)
        self._on_release()

    def _state(self) -> SegmentState:
        segment = self.segment
        return self._store.tidiness.state(segment.number, segment.lease, segment.covered_pages)

    async def _begin(self, prepare: Callable[[], Awaitable[None]] | None) -> None:
        store, segment = self._store, self.segment
        try:
            await store.erase_lock.enter(segment.number)
            try:
                if not segment.records:
                    self.append([], self.records.lease(), 0)
                else:
                    # Until the board says otherwise, a purge would not look for payloads of ours without records.
                    state = SegmentState.OPEN if self._state() is SegmentState.CLEAN else SegmentState.DIRTY
                    self.broken = not await store.tailer.announce(segment, state)
                if self.committing is not None:
                    await asyncio.shield(self.committing)
                if not self.broken:
                    store.tidiness.lock_writer(segment.number)
                if prepare is not None:
                    # Or a power cut could leave new payloads under the old lease's records, where no purge would look.
                    self.broken = self.broken or await wait_uninterrupted(store.drive.sync()) != 0
                    await prepare()
            finally:
                store.erase_lock.leave(segment.number)
        except Exception as error:  # its writers then fail as they do when the drive has
            self.broken = True
            log_failure(error)
        finally:
            self.release()

    async def _commit(self) -> None:
        """Write what is queued now, and leave the rest to a new task, so that a flush has an end to wait for."""
        store, segment = self._store, self.segment
        unrecorded = store.index.unrecorded[segment.number]
        records, slots, self._queue = self._queue, unrecorded.copy(), []
        pages, self._queued_pages = self._queued_pages, 0
        try:
            written = await self._write_records(records, pages)
        except Exception as error:  # the next flush is False
            written = False
            log_failure(error)
        if not written:
            self.broken = True
            self.note_untidy()
            segment.used_bytes = store.layout.segment_bytes
            store.index.drop(store.index.residents(segment, slots), MissCause.IO_ERROR)
            store.on_lost_records()
        del unrecorded[: len(slots)]
        if self._queue:
            self.committing = store.tasks.spawn(self._commit())
        else:
            del store.index.unrecorded[segment.number]
            self.committing = None
            store.erase_lock.leave(segment.number)
            self.release()

    async def _write_records(self, records: list[bytes], pages: int) -> bool:
        store, segment = self._store, self.segment
        if self._tail and self._erased != (rules := store.retention.rule_store.rules).epoch:
            self._erased = rules.erased  # a purge may have put tombstones in the unfinished page
            self._tail = await store.pages.tail(segment.number, segment.records) or self._tail
        # The unfinished page is written again with its old records unchanged, so a torn write cannot hurt them.
        encoded = self._tail + records
        if self.broken:
            return False
        if not await store.pages.write(segment.number, segment.records // RECORDS_PER_PAGE, encoded):
            if segment.records:  # some may have landed all the same, and another process may come to count on them
                await store.tailer.ask_all_to_reread(segment)
            return False
        state = self._state() if segment.records else self._first_state
        segment.unread = segment.records = segment.records + len(records)
        segment.covered_pages += pages
        self._tail = encoded[len(encoded) - len(encoded) % RECORDS_PER_PAGE :]
        if not await store.tailer.announce(segment, state):
            self.note_untidy()
        return True

"""Opening and closing a store: the one place where its parts are built and joined.

Each part is handed the few others that it uses. No part refers to `OpenStore`, which only the tier holds.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from kvtier.errors import StoreUnavailable
from kvtier.index.history import MissCause
from kvtier.io.health import MonitoredDrive
from kvtier.memory.copier import Copier
from kvtier.placement import STRATEGIES
from kvtier.placement.base import sort_into_streams
from kvtier.policy.admission import WriteBudget
from kvtier.policy.compression import Compression
from kvtier.runtime.clock import AgeClock
from kvtier.runtime.waiting import Tasks, log_task_failure
from kvtier.runtime.workers import run_alone
from kvtier.settings import DriveSettings, Settings
from kvtier.tiers.base import Links
from kvtier.tiers.catalog import ServedNames
from kvtier.tiers.codec.batches import Codec
from kvtier.tiers.context import life_cs
from kvtier.tiers.ssd.erase.eraser import SegmentEraser
from kvtier.tiers.ssd.erase.scheduler import EraseScheduler
from kvtier.tiers.ssd.erase.wiper import Wiper
from kvtier.tiers.ssd.format.superblock import FIRST_CLAIM_LOCK, PROBE_OFFSET, RESET_ADVICE
from kvtier.tiers.ssd.index.board_view import BoardView
from kvtier.tiers.ssd.index.indexer import RecordIndexer
from kvtier.tiers.ssd.index.pages import IndexPages
from kvtier.tiers.ssd.index.store_index import StoreIndex
from kvtier.tiers.ssd.index.tailer import LogTailer
from kvtier.tiers.ssd.log.committer import RecordCommitter
from kvtier.tiers.ssd.log.io_path import IoPath
from kvtier.tiers.ssd.log.leases import Leases
from kvtier.tiers.ssd.log.mover import BlockMover
from kvtier.tiers.ssd.log.opener import SegmentOpener
from kvtier.tiers.ssd.log.payloads import SsdPayloads
from kvtier.tiers.ssd.log.pool import SegmentPool
from kvtier.tiers.ssd.log.puts import PutWriter
from kvtier.tiers.ssd.log.reader import LogReader
from kvtier.tiers.ssd.log.reclaim import Reclaimer
from kvtier.tiers.ssd.log.segment import OpenSegment
from kvtier.tiers.ssd.log.streams import StreamAllocator
from kvtier.tiers.ssd.log.writer import LogWriter
from kvtier.tiers.ssd.sharing.catalog_store import CatalogStore
from kvtier.tiers.ssd.sharing.clean import CleanTracker
from kvtier.tiers.ssd.sharing.erase_lock import SegmentEraseLock
from kvtier.tiers.ssd.sharing.ledger import BudgetLedger
from kvtier.tiers.ssd.sharing.marks import Marks
from kvtier.tiers.ssd.sharing.notes_store import NotesStore
from kvtier.tiers.ssd.sharing.path_watch import PathWatch
from kvtier.tiers.ssd.sharing.retention import Retention
from kvtier.tiers.ssd.sharing.rule_store import RuleStore
from kvtier.tiers.ssd.sharing.use_ring import UseRing
from kvtier.tiers.ssd.sharing.verdicts import Verdicts
from kvtier.tiers.ssd.store.files import StoreFiles
from kvtier.tiers.ssd.store.meter import WriteMeter

T = TypeVar("T")

_BURSTS_PER_DAY = 10
_STOP_TIMEOUT_S = 1.0


class StoreContext(NamedTuple):
    """What the drives of a store use of their cache."""

    settings: Settings
    copier: Copier
    compression: Compression
    ages: AgeClock
    on_service_change: Callable[[], None]
    apply_up_to: Callable[[int], Awaitable[None]]
    """Applies the drive's purges up to an epoch. `load` does not call it."""
    names: ServedNames


class OpenStore:
    """Owns the parts of one drive of a store that this process has open, until its files are closed."""

    def __init__(
        self,
        ssd: DriveSettings,
        files: StoreFiles,
        index: StoreIndex,
        links: Links,
        context: StoreContext,
        budget_share: float = 1,
    ) -> None:
        settings, apply_up_to, names = context.settings, context.apply_up_to, context.names
        layout, timeout_s = files.layout, settings.transfer.timeout
        self.path, self.layout, self.timeout_s, self._files = ssd.path, layout, timeout_s, files
        self._index, self._on_service_change = index, context.on_service_change
        self.is_closed = False
        self._locks, self._tasks = locks, tasks = files.locks(), Tasks()

        # The drive.
        self._io = io = IoPath(ssd, settings.worker, files, locks)
        self.drive = drive = MonitoredDrive(
            io.drive, PROBE_OFFSET, timeout_s, tasks, self._note_service_change, ssd.path
        )
        can_discard = bool(files.device and files.device.block.discard_bytes)

        # What the store's processes share.
        self.paths = PathWatch(*files.paths, files.store.fileno(), files.board.fileno(), locks) if files.paths else None
        self.rule_store = rule_store = RuleStore(drive, layout, locks, files.board, tasks, context.ages)
        self._retention = retention = Retention(rule_store, locks, context.ages, life_cs(settings))
        self._clean = clean = CleanTracker(layout, files.board, locks)
        erase_lock = SegmentEraseLock(locks, timeout_s)
        self.use_ring, self.verdicts = UseRing(files.board), Verdicts(files.board.file)
        self.claims = Marks(files.board.file, FIRST_CLAIM_LOCK)
        self.ledger = None
        if per_day_bytes := ssd.write_budget_per_day:
            burst_bytes = ssd.write_burst or per_day_bytes // _BURSTS_PER_DAY
            budget = WriteBudget(round(per_day_bytes * budget_share), round(burst_bytes * budget_share))
            self.ledger = BudgetLedger(budget, drive, layout, locks, tasks)
        self._meter = meter = WriteMeter(io.handles.roles.index_handle, links.write.link, self.ledger)

        self.notes = NotesStore(
            drive, layout, locks, meter.count_index, self.ledger, on_device=files.device is not None
        )

        rule_store.is_behind = True

        # The index.
        self.extents = extents = index.add(layout)
        self.pages = pages = IndexPages(drive, layout, meter, io.handles.index_hint)
        self._board = board = BoardView(files.board, clean, locks, self.paths)
        self.indexer = indexer = RecordIndexer(extents, retention)
        self.tailer = tailer = LogTailer(extents, indexer, pages, board, index.uses, tasks, apply_up_to)
        index.uses.rings.append(self.use_ring)

        self.catalog = CatalogStore(
            drive, layout, files.key, locks, tasks, retention, names, extents.blocks, self.ledger
        )

        # The log. Reclaim has a writer of its own, since the writer of the puts waits for reclaim.
        key = files.key.derive(b"payloads", layout.store_id) if files.key else None
        codec = Codec(context.copier, context.compression, key)
        self._payloads = payloads = SsdPayloads(drive, extents, codec, links, meter, io.access.command_bytes)
        self.reader = LogReader(payloads, extents, tailer, retention)
        self._pool = pool = SegmentPool(extents, board, clean, erase_lock, locks, tasks)
        self.committer = committer = RecordCommitter(extents, pages, board, clean, erase_lock, rule_store, tasks)
        opener = SegmentOpener(layout, pool, committer, io.handles, pages, payloads, discards=can_discard)
        leases = Leases(extents, pool, tailer, board, io.handles, opener)

        def writer(acquire: Callable[[int], Awaitable[OpenSegment | None]]) -> LogWriter:
            streams = StreamAllocator(acquire, pool, erase_lock, tasks)
            return LogWriter(streams, payloads, committer, extents, rule_store, self.paths)

        self._mover = BlockMover(extents, self.reader, writer(leases.acquire_for_reclaim), self.ledger)
        self.reclaimer = Reclaimer(extents, pool, tailer, pages, retention, self._mover, tasks)
        self._log = writer(partial(leases.acquire, reclaim=self.reclaimer.reclaim))
        sort = partial(sort_into_streams, STRATEGIES[ssd.placement], io.streams, expiring=retention.ttl_cs > 0)
        self.puts = PutWriter(self._log, payloads, extents, sort)

        # Erasing.
        discards = ssd.erase == "deallocate" and (can_discard or not files.device)
        self._wiper = Wiper(payloads, layout.segment_bytes, discards=discards, is_file=not files.device)
        eraser = SegmentEraser(extents, pages, retention, clean, erase_lock, self._wiper, context.copier.cpu)
        self.erase_scheduler = EraseScheduler(eraser, retention, extents, tailer, board, locks, tasks, self.use_ring)

    @property
    def in_service(self) -> bool:
        """False during an outage of the drive, and while the latest purge rules cannot be read."""
        return self.drive.in_service and self.rule_store.is_known

    @property
    def has_company(self) -> bool:
        """Whether another process has the drive open."""
        return self._locks.has_company

    @property
    def losses(self) -> int:
        """Failed syncs count, since the kernel reports a failed write-back only once, to whoever syncs first."""
        return self.committer.failures + self.drive.failed_syncs

    async def refresh(self) -> bool:
        """Index what other processes have written, unless the drive hangs."""
        if not self.tailer.has_news:
            return False
        await self.unless_hung(self.tailer.refresh())
        return True

    async def read_rules(self) -> None:
        if device := self._files.device:
            self._tasks.spawn(device.lock.watch())
            if device.namespace and device.namespace.hints:
                self._tasks.spawn(self._meter.watch_wear(device.namespace, device.file))
        await self.rule_store.follow()
        if not self.rule_store.is_readable:
            raise StoreUnavailable(
                f"Both copies of the purge rules of {self.path} are damaged or cannot be read, so it might serve what "
                f"was purged. {RESET_ADVICE}"
            )
        self._io.warn_of_fallbacks()

    async def load(self, namespaces: Iterable[bytes]) -> None:
        """Read the index and the ledger. The drive must no longer be behind."""
        for namespace in set(namespaces) - self._retention.namespaces:
            self._retention.add_namespace(namespace)
        await self.tailer.load()
        await self.erase_scheduler.store_time()  # if this fails, a later tick tries again
        if self.ledger is not None:
            await self.ledger.open()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start work that a close of this drive cancels."""
        return self._tasks.spawn(work, logged=False)

    async def unless_hung(self, work: Coroutine[Any, Any, T], timeout_s: float | None = None) -> T | None:
        """Return the work's result, or None if the drive goes out of service first. The work then goes on alone."""
        task = self.spawn(work)
        try:
            await self.drive.unless_hung(task, timeout_s)
        finally:
            if not task.done():
                task.add_done_callback(log_task_failure)
        return task.result() if task.done() and not task.cancelled() else None

    async def flush(self) -> bool:
        """A flush fails if the store's file has been removed, since no later open would find what was written."""
        await self.catalog.record()
        synced = await self._log.sync()
        return synced and not (self.paths and self.paths.has_changed(now=True) and self.paths.store_has_changed)

    async def recheck(self) -> bool:
        """Drop the blocks that purges have erased, without knowing their rules. Return False if the drive failed."""

        async def recheck_all() -> None:
            for segment in self.extents.segments:
                await self.tailer.recheck(segment, MissCause.PURGED)

        await self.drive.unless_hung(work := self._tasks.spawn(recheck_all()))
        return not work.cancel() and not work.cancelled() and self.in_service

    async def reopen_board(self) -> bool:
        """Follow the board to a new file. Return False if none can be opened."""
        assert self.paths is not None
        try:
            await self._files.board.reopen(self.paths.board_path, self._files.store)
        except OSError:
            return False
        self.paths.expect_board(self._files.board.fileno())
        return True

    async def close(self, *, idle: bool) -> None:
        if self.is_closed:
            return
        self.is_closed, tasks = True, self._tasks
        idle = await tasks.stop(_STOP_TIMEOUT_S) and idle
        if idle:
            last = [
                self.erase_scheduler.close(),
                *([self.ledger.settle()] if self.ledger and self.ledger.unsettled else []),
            ]
            self._pause_writers()
            await asyncio.wait([*map(tasks.spawn, last), *self._pool.releasing], timeout=_STOP_TIMEOUT_S)
            idle = await tasks.stop(_STOP_TIMEOUT_S)
        if self.ledger is not None:
            self.ledger.close()
        self._clean.close()
        self._index.uses.rings.remove(self.use_ring)
        self.use_ring.close(idle=idle)
        self.claims.close()
        self.verdicts.marks.close()
        self._pause_writers()
        self.drive.close()
        self._locks.abandon()
        if idle:  # otherwise a stuck transfer may yet look its blocks up
            self._index.maps.remove(self.extents)
        close = partial(self._files.close, idle=idle, in_use=not idle and self._io.access.io == "threads")
        if self._files.device:
            await asyncio.wait([run_alone(close)], timeout=_STOP_TIMEOUT_S)
        else:
            close()

    def stats(self) -> dict[str, Any]:
        layout, why_not_packed = self.layout, self._payloads.codec.compression.why_not_packed
        return {
            **self._io.stats(),
            "encrypted": self._files.key is not None,
            "why_not_packed": why_not_packed if layout.version > 1 else "the store is in format 1",
            "in_service": self.in_service,
            "outages": self.drive.outages,
            "erased_bytes": self._wiper.erased_bytes,
            "failed_erasures": self.erase_scheduler.failures,
            "store_bytes": layout.capacity_bytes,
            "segment_bytes": layout.segment_bytes,
            "segments": layout.segments,
            "leased_segments": self._pool.locked_count,
            "commands": self._payloads.commands,
            "rewritten_bytes": self._mover.rewritten_bytes,
            **self._meter.stats(),
            "write_budget": self.ledger.stats() if self.ledger else None,
        }

    def _note_service_change(self) -> None:
        self.rule_store.note_service_change()
        self._board.invalidate()  # while the drive was failing, changes may have gone unread
        self._on_service_change()

    def _pause_writers(self) -> None:
        self._log.pause()
        self._mover.log.pause()

"""Opening and closing a store: the one place where its parts are built and joined.

Each part is handed the few others that it uses. No part refers to `OpenStore`, which only the tier holds.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from kvtier.errors import KVTierError
from kvtier.index.history import MissCause
from kvtier.io.health import MonitoredDrive
from kvtier.placement import STRATEGIES
from kvtier.placement.base import sort_into_streams
from kvtier.policy.admission import WriteBudget
from kvtier.runtime.waiting import Tasks
from kvtier.runtime.workers import run_alone
from kvtier.settings import Settings
from kvtier.tiers.context import TierContext, life_cs, shares
from kvtier.tiers.ssd.erase.eraser import SegmentEraser
from kvtier.tiers.ssd.erase.scheduler import EraseScheduler
from kvtier.tiers.ssd.erase.wiper import Wiper
from kvtier.tiers.ssd.format.superblock import PROBE_OFFSET, RESET_ADVICE
from kvtier.tiers.ssd.index.board_view import BoardView
from kvtier.tiers.ssd.index.extents import ExtentMap
from kvtier.tiers.ssd.index.indexer import RecordIndexer
from kvtier.tiers.ssd.index.pages import IndexPages
from kvtier.tiers.ssd.index.tailer import LogTailer
from kvtier.tiers.ssd.log.committer import RecordCommitter
from kvtier.tiers.ssd.log.io_path import IoPath
from kvtier.tiers.ssd.log.leases import Leases
from kvtier.tiers.ssd.log.mover import BlockMover
from kvtier.tiers.ssd.log.opener import SegmentOpener
from kvtier.tiers.ssd.log.payloads import SsdPayloads, drive_links
from kvtier.tiers.ssd.log.pool import SegmentPool
from kvtier.tiers.ssd.log.puts import PutWriter
from kvtier.tiers.ssd.log.reader import LogReader
from kvtier.tiers.ssd.log.reclaim import Reclaimer
from kvtier.tiers.ssd.log.segment import OpenSegment
from kvtier.tiers.ssd.log.streams import StreamAllocator
from kvtier.tiers.ssd.log.writer import LogWriter
from kvtier.tiers.ssd.sharing.clean import CleanTracker
from kvtier.tiers.ssd.sharing.erase_lock import SegmentEraseLock
from kvtier.tiers.ssd.sharing.ledger import BudgetLedger
from kvtier.tiers.ssd.sharing.path_watch import PathWatch
from kvtier.tiers.ssd.sharing.retention import Retention
from kvtier.tiers.ssd.sharing.rule_store import RuleStore
from kvtier.tiers.ssd.store.files import StoreFiles
from kvtier.tiers.ssd.store.meter import WriteMeter

if TYPE_CHECKING:
    from kvtier.tiers.cipher import Cipher

_BURSTS_PER_DAY = 10
_STOP_TIMEOUT_S = 1.0


class OpenStore:
    """Owns the parts of a store that this process has open, from loading its index to closing its files."""

    def __init__(
        self, settings: Settings, files: StoreFiles, context: TierContext, apply_up_to: Callable[[int], Awaitable[None]]
    ) -> None:
        assert settings.ssd is not None
        ssd, layout, cpu, timeout_s = settings.ssd, files.layout, context.copier.cpu, settings.transfer.timeout
        self.layout, self._files, self._on_service_change = layout, files, context.on_service_change
        self._closed = False
        self._locks, self._tasks = locks, tasks = files.locks(), Tasks()

        # The drive.
        self._io = io = IoPath(ssd, settings.worker, files, locks)
        self.drive = drive = MonitoredDrive(io.drive, PROBE_OFFSET, timeout_s, tasks, self._note_service_change)
        self.links = links = drive_links(settings.transfer)
        can_discard = bool(files.device and files.device.block.discard_bytes)

        # What the store's processes share.
        self.paths = PathWatch(*files.paths, files.store.fileno(), files.board.fileno(), locks) if files.paths else None
        self.rule_store = rule_store = RuleStore(drive, layout, locks, files.board, tasks, context.ages)
        self._retention = retention = Retention(rule_store, locks, context.ages, life_cs(settings))
        self._clean = clean = CleanTracker(layout, files.board, locks)
        erase_lock = SegmentEraseLock(locks, timeout_s)
        self.ledger = None
        if per_day_bytes := ssd.write_budget_per_day:
            budget = WriteBudget(per_day_bytes, ssd.write_burst or per_day_bytes // _BURSTS_PER_DAY)
            self.ledger = BudgetLedger(budget, drive, layout, locks, tasks)
        self._meter = meter = WriteMeter(io.handles.roles.index_handle, links.write.link, self.ledger)

        # The index.
        self.extents = extents = ExtentMap(layout, settings.eviction)
        extents.blocks.set_quotas(shares(settings))
        self._pages = pages = IndexPages(drive, layout, meter, io.handles.index_hint)
        self._board = board = BoardView(files.board, clean, locks, self.paths)
        self.tailer = tailer = LogTailer(extents, RecordIndexer(extents, retention), pages, board, tasks, apply_up_to)

        # The log. Reclaim has a writer of its own, since the writer of the puts waits for reclaim.
        cipher = _cipher(files)
        self._payloads = payloads = SsdPayloads(drive, extents, cpu, links, meter, io.access.command_bytes)
        self.reader = LogReader(payloads, extents, tailer, retention, cipher)
        self._pool = pool = SegmentPool(extents, board, clean, erase_lock, locks, tasks)
        self.committer = committer = RecordCommitter(extents, pages, board, clean, erase_lock, rule_store, tasks)
        opener = SegmentOpener(layout, pool, committer, io.handles, pages, payloads, discards=can_discard)
        leases = Leases(extents, pool, tailer, board, io.handles, opener)

        def writer(acquire: Callable[[int], Awaitable[OpenSegment | None]]) -> LogWriter:
            streams = StreamAllocator(acquire, pool, erase_lock, tasks)
            return LogWriter(streams, payloads, committer, extents, rule_store, self.paths)

        self._mover = BlockMover(extents, self.reader, writer(leases.acquire_for_reclaim), self.ledger)
        self._reclaimer = Reclaimer(extents, pool, tailer, pages, retention, self._mover, tasks)
        self._log = writer(partial(leases.acquire, reclaim=self._reclaimer.reclaim))
        sort = partial(sort_into_streams, STRATEGIES[ssd.placement], io.streams, expiring=retention.ttl_cs > 0)
        self.puts = PutWriter(self._log, payloads, extents, sort, cipher)

        # Erasing.
        discards = ssd.erase == "deallocate" and (can_discard or not files.device)
        self._wiper = Wiper(payloads, layout.segment_bytes, discards=discards, is_file=not files.device)
        eraser = SegmentEraser(extents, pages, retention, clean, erase_lock, self._wiper, cpu)
        self.erase_scheduler = EraseScheduler(eraser, retention, extents, tailer, board, locks, tasks)

    @classmethod
    async def open(
        cls, settings: Settings, context: TierContext, apply_up_to: Callable[[int], Awaitable[None]]
    ) -> Self:
        """`apply_up_to` applies the store's purges up to an epoch. It is not called while the store opens."""
        namespaces = list(context.namespaces)
        assert settings.ssd is not None
        files = await run_alone(StoreFiles.open, settings.ssd)
        try:
            store = cls(settings, files, context, apply_up_to)
        except BaseException:
            files.close(idle=True)
            raise
        try:
            await store._load(settings.ssd.path, namespaces)
        except BaseException:
            await store.close(idle=False)
            raise
        store._io.warn_of_fallbacks()
        return store

    @property
    def in_service(self) -> bool:
        """False during an outage of the drive, and while the latest purge rules cannot be read."""
        return self.drive.in_service and self.rule_store.is_known

    async def flush(self) -> bool:
        """A flush fails if the store's file has been removed, since no later open would find what was written."""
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
        if self._closed:
            return
        self._closed, tasks = True, self._tasks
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
        self._pause_writers()
        self.drive.close()
        if idle and self.puts.ciphertext is not None:
            self.puts.ciphertext.arena.close()
        self._locks.abandon()
        close = partial(self._files.close, idle=idle, in_use=not idle and self._io.access.io == "threads")
        if self._files.device:
            await asyncio.wait([run_alone(close)], timeout=_STOP_TIMEOUT_S)
        else:
            close()

    def stats(self) -> dict[str, Any]:
        layout = self.layout
        return {
            **self._io.stats(),
            "encrypted": self._files.key is not None,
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

    async def _load(self, path: Path, namespaces: list[bytes]) -> None:
        """Read the store's rules, index and ledger."""
        if device := self._files.device:
            self._tasks.spawn(device.lock.watch())
            if device.namespace and device.namespace.hints:
                self._tasks.spawn(self._meter.watch_wear(device.namespace, device.file))
        await self.rule_store.follow()
        if not self.rule_store.is_known:
            raise KVTierError(
                f"Both copies of the purge rules of {path} are damaged or cannot be read, so it might serve what was "
                f"purged. {RESET_ADVICE}"
            )
        self.rule_store.note_applied(self.rule_store.rules.epoch)
        for namespace in namespaces:
            self._retention.add_namespace(namespace)
        await self.tailer.load()
        await self.erase_scheduler.store_time()  # if this fails, a later tick tries again
        if self.ledger is not None:
            await self.ledger.open()
        if self.puts.ciphertext is not None:  # fault its pages in now, so that the first puts need not
            await run_alone(self.puts.ciphertext.arena.touch, self.extents.blocks.capacity_bytes // 8)
        # A hung drive may have delayed a cancel. It must be raised here, where the store still gets closed.
        await asyncio.sleep(0)

    def _note_service_change(self) -> None:
        self.rule_store.note_service_change()
        self._board.invalidate()  # while the drive was failing, changes may have gone unread
        self._on_service_change()

    def _pause_writers(self) -> None:
        self._log.pause()
        self._mover.log.pause()


def _cipher(files: StoreFiles) -> "Cipher | None":
    if files.key is None:
        return None
    from kvtier.tiers.cipher import Cipher

    return Cipher(files.key.derive(b"payloads", files.layout.store_id))

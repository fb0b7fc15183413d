"""The SSD tier: puts the parts of a store together behind the Tier protocol."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Self

from kvtier.columns import fill, having, pick
from kvtier.errors import Faults, KVTierError, Reason
from kvtier.index.history import MissCause
from kvtier.index.tags import CENTISECOND_NS
from kvtier.io.drive import Command
from kvtier.io.health import MonitoredDrive
from kvtier.keys import Origin
from kvtier.memory.buffers import Buffers, HostBuffers
from kvtier.memory.staging import SHARES, Staging
from kvtier.placement import STRATEGIES
from kvtier.placement.base import sort_into_streams
from kvtier.policy.admission import WriteBudget
from kvtier.policy.tiering import Traits
from kvtier.runtime import clock
from kvtier.runtime.link_queue import LinkQueue
from kvtier.runtime.waiting import Tasks, wait_uninterrupted
from kvtier.runtime.workers import run_alone
from kvtier.settings import Settings
from kvtier.tiers.admission import Admission, PutInfo
from kvtier.tiers.base import Links, Tier
from kvtier.tiers.context import TierContext, life_cs, shares
from kvtier.tiers.purge_log import PurgeLog
from kvtier.tiers.ssd.admission import BudgetAdmission
from kvtier.tiers.ssd.erase.eraser import SegmentEraser
from kvtier.tiers.ssd.erase.scheduler import EraseScheduler
from kvtier.tiers.ssd.format.records import SEAL_BYTES, describe
from kvtier.tiers.ssd.format.superblock import PROBE_OFFSET, RESET_ADVICE
from kvtier.tiers.ssd.index.extents import ExtentMap
from kvtier.tiers.ssd.index.pages import IndexPages
from kvtier.tiers.ssd.index.tailer import LogTailer
from kvtier.tiers.ssd.log.io_path import IoPath
from kvtier.tiers.ssd.log.leases import Leases
from kvtier.tiers.ssd.log.payloads import WIDEST_BYTES, SsdPayloads
from kvtier.tiers.ssd.log.reclaim import Reclaimer
from kvtier.tiers.ssd.log.segment import Store
from kvtier.tiers.ssd.log.writer import AppendBatch, LogWriter
from kvtier.tiers.ssd.sharing.clean import CleanTracker
from kvtier.tiers.ssd.sharing.erase_lock import SegmentEraseLock
from kvtier.tiers.ssd.sharing.ledger import BudgetLedger
from kvtier.tiers.ssd.sharing.path_watch import PathWatch
from kvtier.tiers.ssd.sharing.retention import Retention
from kvtier.tiers.ssd.sharing.rule_store import RuleStore
from kvtier.tiers.ssd.store.files import StoreFiles
from kvtier.tiers.ssd.store.meter import WriteMeter
from kvtier.transfer.flow import Flow

_BATCH_BYTES = 16 << 20
_BATCH_S = 0.25
_BURSTS_PER_DAY = 10
_STOP_TIMEOUT_S = 1.0


class SsdTier(Tier):
    """One open store. If its files are replaced, a new tier takes its place, with the same staging and purge log."""

    name = "ssd"
    traits = Traits(persistent=True)

    def __init__(
        self, settings: Settings, files: StoreFiles, context: TierContext, staging: Staging, purge_log: PurgeLog
    ) -> None:
        self.staging, self.purge_log, cpu, ages = staging, purge_log, context.copier.cpu, context.ages
        assert settings.ssd is not None
        self._files, layout, locks, tasks = files, files.layout, files.locks(), Tasks()
        self._route = route = IoPath(settings.ssd, settings.worker, files, locks)
        self.access, handles = route.access, route.handles
        self._place = STRATEGIES[settings.ssd.placement]

        self.drive = drive = MonitoredDrive(route.drive, PROBE_OFFSET, settings.transfer.timeout, tasks)
        self.rule_store = RuleStore(drive, layout, locks, files.board, tasks, ages)
        retention = Retention(self.rule_store, locks, ages, life_cs(settings))
        index = ExtentMap(layout, settings.eviction, retention)
        index.blocks.set_quotas(shares(settings))
        self._meter = WriteMeter(handles.roles.index_handle)
        self._payloads = SsdPayloads(drive, index, cpu, settings.transfer, self._meter, self.access.command_bytes)
        self._meter.on_index_write = lambda size_bytes: self._payloads.writes.link.charge(size_bytes, clock.now_s())
        self.ledger: BudgetLedger | None = None
        if per_day_bytes := settings.ssd.write_budget_per_day:
            budget = WriteBudget(per_day_bytes, settings.ssd.write_burst or per_day_bytes // _BURSTS_PER_DAY)
            self.ledger = BudgetLedger(budget, drive, layout, locks, tasks)
            self._meter.on_write = self.ledger.charge

        pages = IndexPages(drive, layout, self._meter, handles.index_hint)
        tidiness = CleanTracker(layout, files.board, locks)
        self.tailer = tailer = LogTailer(index, pages, files.board, tidiness, locks, tasks)
        self.paths = PathWatch(*files.paths, files.store.fileno(), files.board.fileno(), locks) if files.paths else None
        self._store = Store(
            layout,
            drive,
            retention,
            SegmentEraseLock(locks),
            tidiness,
            index,
            pages,
            locks,
            self.paths,
            tailer,
            tasks,
            self.ledger,
            self._note_lost_records,
        )
        discard = self._discard if files.device and files.device.block.discard_bytes else None
        leases = Leases(self._store, handles, discard, lambda: self._reclaimer.clean())
        self._log = LogWriter(self._store, drive, self._payloads, leases)
        self._reclaimer: Reclaimer = Reclaimer(self._store, self._payloads, self._log)
        self._lost_records = 0
        drive.on_change += tailer.invalidate, context.on_service_change

        self._eraser = SegmentEraser(self._store, self._payloads, cpu, settings.transfer.timeout)
        self._eraser.discards = settings.ssd.erase == "deallocate" and (discard is not None or not files.device)
        self._eraser.discards_to_zeros = not files.device
        self.erase_scheduler = EraseScheduler(self._store, self._eraser)
        self.store_id = layout.store_id
        self.is_removed = self._closed = False
        self._cipher, self._hidden = None, None
        if files.key is not None:
            from kvtier.tiers.cipher import Cipher

            self._cipher = Cipher(files.key.derive(b"payloads", layout.store_id))
            self._hidden = Staging({"write": SHARES["write"]})

        self.blocks = index.blocks
        self.links = Links(self._payloads.reads, self._payloads.writes)
        # Under a low rate, batches are small, so that a call that times out has something to show.
        rates = [rate for queue in self.links if (rate := queue.link.rate)]
        self.batch_bytes = min(_BATCH_BYTES, layout.capacity_bytes // 32, *(int(rate * _BATCH_S) for rate in rates))
        # Blocks that have a place and are not written yet keep their segments from everyone else.
        self._unwritten = LinkQueue.of(
            min(4 * WIDEST_BYTES, layout.capacity_bytes // 8, settings.transfer.ssd_write_rate or layout.capacity_bytes)
        )

    @classmethod
    async def open(
        cls,
        settings: Settings,
        context: TierContext,
        staging: Staging,
        purge_log: PurgeLog,
        apply_up_to: Callable[[int], Awaitable[None]],
    ) -> Self:
        """`apply_up_to` applies the store's purges up to an epoch. It is not called while the store opens."""
        namespaces = list(context.namespaces)
        assert settings.ssd is not None
        files = await run_alone(StoreFiles.open, settings.ssd)
        try:
            tier = cls(settings, files, context, staging, purge_log)
        except BaseException:
            files.close(idle=True)
            raise
        try:
            if device := files.device:
                tier._store.tasks.spawn(device.lock.watch())
                if device.namespace and device.namespace.hints:
                    tier._store.tasks.spawn(tier._meter.watch_wear(device.namespace, device.file))
            await tier.rule_store.follow()
            if not tier.rule_store.is_known:
                raise KVTierError(
                    f"Both copies of the purge rules of {settings.ssd.path} are damaged or cannot be read, so it "
                    f"might serve what was purged. {RESET_ADVICE}"
                )
            tier.rule_store.note_applied(tier.rule_store.rules.epoch)
            for namespace in namespaces:
                tier.erase_scheduler.add_namespace(namespace)
            await tier.tailer.load()
            tier._store.retention.opening = False
            await tier.erase_scheduler.open()  # which is tried again if it fails
            if tier.ledger is not None:
                await tier.ledger.open()
            if tier._hidden is not None:  # or the first puts would fault these pages in
                await run_alone(tier._hidden.arena.touch, tier.blocks.capacity_bytes // 8)
            await asyncio.sleep(0)  # a cancel that a hung drive has held up must land while this can still close it
        except BaseException:
            await tier.close(idle=False)
            raise
        tier.tailer.apply_up_to = apply_up_to
        tier._route.warn_of_fallbacks()
        return tier

    @property
    def in_service(self) -> bool:
        """Without the latest purge rules, no block can be trusted."""
        return self.drive.in_service and self.rule_store.is_known

    @property
    def losses(self) -> int:
        """The kernel tells of a failed write-back only once, and whoever syncs first hears of it."""
        return super().losses + self._lost_records + self.drive.failed_syncs

    async def start(self) -> None:
        """Fault the staging pages in now. The first reads would do it as they are submitted, and stall the loop."""
        assert self.staging is not None
        touching = run_alone(self.staging.arena.touch, self.blocks.capacity_bytes // 8)
        await wait_uninterrupted(asyncio.ensure_future(touching))

    def admission(self, put: PutInfo) -> Admission:
        return BudgetAdmission(self, self.name, put, self.ledger) if self.ledger else Admission(self, self.name, put)

    def add_namespace(self, namespace: bytes) -> None:
        if not self.is_removed:
            self.erase_scheduler.add_namespace(namespace)

    async def write(self, slots: list[int], source: Buffers, origin: Origin, flow: Flow) -> Faults:
        assert isinstance(source, HostBuffers)
        keys, tags = origin.chain.keys[origin.first : origin.first + len(slots)], self.blocks.tags
        descriptions = describe(origin, source.sizes, pick(tags.born_ns, slots), pick(tags.ttl_cs, slots))
        batch = AppendBatch(slots, keys, descriptions, origin.epoch)
        async with self._unwritten.turn(sum(source.sizes), flow):
            faults = await (self._append_encrypted if self._cipher else self._append)(batch, source, origin, flow)
        self.blocks.counters.io_errors += sum(reason is Reason.IO_ERROR for reason in faults.values())
        return faults

    async def read(self, slots: list[int], dest: Buffers, flow: Flow) -> Faults:
        assert isinstance(dest, HostBuffers)
        if faults := await self._payloads.read(slots, dest, flow, self._cipher):
            # Reclaim, here or in another process, may have moved or dropped the block under the read.
            await self.refresh()
            await self._drop_expired_elsewhere([slots[position] for position in faults])
            faults = await self._payloads.read_again(slots, dest, flow, self._cipher, faults)
            if hidden := await self._drop_failed(slots, faults):
                again = await self._payloads.read_again(slots, dest, flow, self._cipher, hidden)
                self._store.index.drop_failed(slots, again)
                faults = {position: reason for position, reason in faults.items() if position not in hidden} | again
        fill(self._store.index.unchecked, [s for p, s in enumerate(slots) if p not in faults] if faults else slots, 0)
        return faults

    def remove(self, slots: list[int], cause: MissCause) -> None:
        self._store.index.remove(slots, cause)

    async def recheck(self) -> bool:
        """Drop the blocks that purges have erased, without knowing their rules. Return False if the drive failed."""

        async def recheck_all() -> None:
            for segment in self._store.index.segments:
                await self.tailer.recheck(segment, MissCause.PURGED)

        await self.drive.unless_hung(work := self._store.tasks.spawn(recheck_all()))
        return not work.cancel() and not work.cancelled() and self.in_service

    async def refresh(self) -> bool:
        return self.in_service and await self.tailer.refresh()

    async def flush(self) -> bool:
        """What was written to a file that has been removed will not be found again."""
        synced = await self._log.sync()
        return synced and not (self.paths and self.paths.has_changed(now=True) and self.paths.store_has_changed)

    def unchecked(self, slots: list[int]) -> list[int]:
        return having(self._store.index.unchecked, slots)

    def tick(self) -> None:
        if not self.is_removed:
            self.erase_scheduler.tick()

    async def reopen_board(self) -> bool:
        """Follow the board to a new file. Return False if none can be opened."""
        assert self.paths is not None
        try:
            await self._files.board.reopen(self.paths.board_path, self._files.store)
        except OSError:
            return False
        self.paths.expect_board(self._files.board.fileno())
        return True

    def note_removed(self) -> None:
        """Learn that the store's file is no longer at its path. All that it held is lost."""
        self.is_removed, self._lost_records = True, self._lost_records + 1
        self.drive.retire("its files were removed or replaced, and it is used again once a store is there")

    def take_over_counters(self, old: "SsdTier") -> None:
        """Carry on from a tier whose store was removed, so that the next flush knows what that one lost."""
        self.blocks.counters, self._lost_records = old.blocks.counters, old._lost_records
        self.drive.outages, self.drive.failed_syncs = old.drive.outages, old.drive.failed_syncs

    async def close(self, *, idle: bool) -> None:
        if self._closed:
            return
        self._closed, tasks = True, self._store.tasks
        idle = await tasks.stop(_STOP_TIMEOUT_S) and idle
        if idle:
            last = [
                self.erase_scheduler.close(),
                *([self.ledger.settle()] if self.ledger and self.ledger.unsettled else []),
            ]
            self._log.close()
            await asyncio.wait([*map(tasks.spawn, last), *self._store.releasing], timeout=_STOP_TIMEOUT_S)
            idle = await tasks.stop(_STOP_TIMEOUT_S)
        if self.ledger is not None:
            self.ledger.close()
        self._store.tidiness.close()
        self._log.close()
        self.drive.close()
        if idle and self._hidden is not None:
            self._hidden.arena.close()
        self._store.locks.abandon()
        close = partial(self._files.close, idle=idle, in_use=not idle and self.access.io == "threads")
        if self._files.device:
            await asyncio.wait([run_alone(close)], timeout=_STOP_TIMEOUT_S)
        else:
            close()

    def stats(self) -> dict[str, Any]:
        layout = self._store.layout
        return {
            **self._route.stats(),
            "encrypted": self._cipher is not None,
            "in_service": self.in_service,
            "outages": self.drive.outages,
            "erased_bytes": self._eraser.erased_bytes,
            "failed_erasures": self.erase_scheduler.failures,
            "store_bytes": layout.capacity_bytes,
            "segment_bytes": layout.segment_bytes,
            "segments": layout.segments,
            "leased_segments": sum(byte < layout.segments for byte in self._store.locks.held.copy()),
            "commands": self._payloads.commands,
            "rewritten_bytes": self._reclaimer.rewritten_bytes,
            **self._meter.stats(),
            "write_budget": self.ledger.stats() if self.ledger else None,
        }

    async def _append_encrypted(self, batch: AppendBatch, source: HostBuffers, origin: Origin, flow: Flow) -> Faults:
        assert self._cipher is not None and self._hidden is not None
        if (staged := await self._hidden.take(source.sizes, flow, read=False)) is None:
            return dict.fromkeys(range(len(batch.slots)), Reason.FULL)
        try:
            hidden, encrypt = staged.buffers, self._cipher.encrypt
            seals = await self._payloads.compute(encrypt, batch.keys, source.runs, hidden.runs, over=hidden, flow=flow)
            sealed = [bare[:-SEAL_BYTES] + seal for bare, seal in zip(batch.descriptions, seals, strict=True)]
            return await self._append(batch._replace(descriptions=sealed), hidden, origin, flow)
        finally:
            self._hidden.give(staged)

    async def _append(self, batch: AppendBatch, source: HostBuffers, origin: Origin, flow: Flow) -> Faults:
        reused, expiring = self.blocks.policy.reused(batch.slots), self._store.retention.ttl_cs > 0
        by_stream = sort_into_streams(self._place, self._route.streams, origin, reused, expiring=expiring)
        if len(by_stream) == 1:
            return await self._log.append(next(iter(by_stream)), batch, source, flow)
        faults: Faults = {}
        try:
            for stream, positions in by_stream.items():
                failed = await self._log.append(stream, batch.pick(positions), source.pick(positions), flow)
                faults |= {positions[position]: reason for position, reason in failed.items()}
        except BaseException:
            self._store.index.unplace(batch.slots)
            raise
        return faults

    async def _drop_failed(self, slots: list[int], faults: Faults) -> Faults:
        """Drop the blocks that a read could not deliver. Return those for which an earlier copy now counts.

        A power cut can leave a record without its payload, and that record hides another process's flushed copy.
        """
        index = self._store.index
        torn = self.unchecked([slots[position] for position, reason in faults.items() if reason is Reason.DAMAGED])
        copies = await self.tailer.other_copies(torn) if torn else []
        index.drop_failed(slots, faults)
        for segment, found in copies:
            if index.segments[segment.number] is segment:
                index.adopt(segment, found)
        index.adopt_undecided()
        fill(index.unchecked, back := having(self.blocks.state, torn), 1)
        return {position: reason for position, reason in faults.items() if slots[position] in back}

    async def _drop_expired_elsewhere(self, slots: list[int]) -> None:
        """Blocks that a process with a shorter time to live has erased are not damaged."""
        index, shortest_ns = self._store.index, self.rule_store.pages.shortest_cs * CENTISECOND_NS
        latest_ns = self._store.retention.ages.now_ns() - shortest_ns
        old = [slot for slot in slots if shortest_ns and self.blocks.tags.born_ns[slot] <= latest_ns]
        for segment in index.segments_of(old):
            await self.tailer.recheck(segment, MissCause.EXPIRED)

    async def _discard(self, command: Command) -> None:
        await wait_uninterrupted(self.drive.discard([command]))
        self._meter.note_errors([command])

    def _note_lost_records(self) -> None:
        self._lost_records += 1
        self.blocks.counters.io_errors += 1

"""The SSD tier: puts the parts of a store together behind the Tier protocol."""

import asyncio
import logging
from functools import partial
from typing import Any, Self

from kvtier.devices import clock
from kvtier.devices.drive import Command
from kvtier.devices.gate import Gate
from kvtier.devices.memory import Buffers, HostBuffers
from kvtier.devices.waiting import Tasks, outlast
from kvtier.devices.workers import Workers, run_alone
from kvtier.errors import Faults, KVTierError, Reason
from kvtier.keys import Origin
from kvtier.placement import STRATEGIES
from kvtier.placement.base import Streams, sort_into_streams
from kvtier.policy.admission import WriteBudget
from kvtier.policy.claims import Claims
from kvtier.policy.history import Fate
from kvtier.policy.purge import disown
from kvtier.policy.residency import Residency
from kvtier.settings import Settings, SsdSettings
from kvtier.tiers.ssd import access, hints
from kvtier.tiers.ssd.claim import Guarded
from kvtier.tiers.ssd.files import Files
from kvtier.tiers.ssd.format import RECLAIM_STREAM
from kvtier.tiers.ssd.handles import Handles, Placer, Unplaced
from kvtier.tiers.ssd.index import Index
from kvtier.tiers.ssd.index_pages import IndexPages
from kvtier.tiers.ssd.leases import Leases
from kvtier.tiers.ssd.ledger import Ledger
from kvtier.tiers.ssd.log import Batch, Log
from kvtier.tiers.ssd.meter import Meter
from kvtier.tiers.ssd.payloads import WIDEST_BYTES, Payloads
from kvtier.tiers.ssd.reclaim import Cleaner
from kvtier.tiers.ssd.records import describe
from kvtier.tiers.ssd.recovery import Follower
from kvtier.tiers.ssd.rulebook import Rulebook
from kvtier.tiers.ssd.segment import Store
from kvtier.tiers.ssd.sharing import Locks
from kvtier.transfer.flow import Flow

_BATCH_BYTES = 16 << 20
_BATCH_S = 0.25
_BURSTS_PER_DAY = 10
_STOP_PATIENCE_S = 1.0

log = logging.getLogger("kvtier")


class SsdTier:
    name = "ssd"
    durable = True
    claims: Claims | None = None

    def __init__(self, settings: Settings, files: Files, cpu: Workers) -> None:
        assert settings.ssd is not None
        self._files, layout, locks, tasks = files, files.layout, files.locks(), Tasks()
        self._drive, self.access = access.open_drive(files.store, files.why_buffered, settings.ssd.io, files.device)
        if files.device:
            self._drive = Guarded(self._drive, files.device.claim)
            self._hints = hints.on_device(settings.ssd, self.access.io, layout, files.device)
        else:
            self._hints = hints.on_file(settings.ssd)
        handles = self._take_hints(settings.ssd, locks)
        self._place = STRATEGIES[settings.ssd.placement]
        self._streams = Streams(handles.streams, settings.worker.rank, settings.worker.count)

        self.rulebook = Rulebook(self._drive, layout, locks, files.board)
        index = Index(layout, settings.eviction, self.rulebook.in_force)
        self._meter = Meter(handles.roles.index_handle)
        self._payloads = Payloads(self._drive, index, cpu, settings.transfer, self._meter, self.access.command_bytes)
        self._meter.on_index_write = lambda size_bytes: self._payloads.writes.link.charge(size_bytes, clock.now_s())
        self.ledger: Ledger | None = None
        if per_day_bytes := settings.ssd.write_budget_per_day:
            budget = WriteBudget(per_day_bytes, settings.ssd.write_burst or per_day_bytes // _BURSTS_PER_DAY)
            self.ledger = Ledger(budget, self._drive, layout, locks, tasks)
            self._meter.on_write = self.ledger.charge

        pages = IndexPages(self._drive, layout, self._meter, handles.index_hint)
        follower = Follower(index, pages, files.board, locks, tasks)
        self._store = Store(layout, index, pages, locks, follower, tasks, self.ledger, self._note_lost_records)
        discard = self._discard if files.device and files.device.block.discard_bytes else None
        leases = Leases(self._store, handles, discard, lambda: self._cleaner.clean())
        self._log = Log(self._store, self._drive, self._payloads, leases)
        self._cleaner: Cleaner = Cleaner(self._store, self._payloads, self._log)
        self._lost_records = False

        self.blocks: Residency = index.blocks
        self.gates = {"ssd_read": self._payloads.reads, "ssd_write": self._payloads.writes}
        # Under a low rate, batches are small, so that a call that times out has something to show.
        rates = [rate for gate in self.gates.values() if (rate := gate.link.rate)]
        self.batch_bytes = min(_BATCH_BYTES, layout.capacity_bytes // 32, *(int(rate * _BATCH_S) for rate in rates))
        # Blocks that have a place and are not written yet keep their segments from everyone else.
        self._unwritten = Gate.of(
            min(4 * WIDEST_BYTES, layout.capacity_bytes // 8, settings.transfer.ssd_write_rate or layout.capacity_bytes)
        )

    @classmethod
    async def open(cls, settings: Settings, cpu: Workers) -> Self:
        assert settings.ssd is not None
        files = await run_alone(Files.open, settings.ssd)
        try:
            tier = cls(settings, files, cpu)
        except BaseException:
            files.close(idle=True)
            raise
        try:
            if device := files.device:
                tier._store.tasks.spawn(device.claim.watch())
                if device.namespace and device.namespace.hints:
                    tier._store.tasks.spawn(tier._meter.watch_wear(device.namespace, device.file))
            if not await tier.rulebook.load():
                raise KVTierError(
                    f"Both copies of the purge rules of {settings.ssd.path} are damaged or cannot be read, so it "
                    "might serve what was purged. `kvtier store init --erase` starts afresh."
                )
            await tier._store.follower.load()
            if tier.ledger is not None:
                await tier.ledger.open()
        except BaseException:
            await tier.close(idle=False)
            raise
        tier._warn_of_fallbacks(settings.ssd)
        return tier

    def memory(self, slots: list[int]) -> None:
        """Flash is not memory."""

    async def write(self, slots: list[int], source: Buffers, origin: Origin, flow: Flow) -> Faults:
        assert isinstance(source, HostBuffers)
        keys, now_ns = origin.chain.keys[origin.first : origin.first + len(slots)], clock.wall_ns()
        batch = Batch(slots, keys, [now_ns] * len(slots), describe(origin, source.sizes, now_ns))
        async with self._unwritten.turn(sum(source.sizes), flow):
            faults = await self._append(batch, source, origin, flow)
        self.blocks.counters.io_errors += sum(reason is Reason.IO_ERROR for reason in faults.values())
        return faults

    async def read(self, slots: list[int], dest: Buffers, flow: Flow) -> Faults:
        assert isinstance(dest, HostBuffers)
        if faults := await self._payloads.read(slots, dest, flow):
            # Reclaim, here or in another process, may have moved or dropped the block under the read.
            await self.refresh()
            faults = await self._payloads.read_again(slots, dest, flow, faults)
            self._store.index.drop_failed(slots, faults)
        return faults

    def purge(self, slots: list[int]) -> None:
        self._store.index.drop(slots, Fate.PURGED)
        disown(self.blocks, [slot for slot in slots if self.blocks.state[slot]])

    async def refresh(self) -> bool:
        return await self._store.follower.refresh()

    async def flush(self) -> bool:
        durable = await self._log.sync() and not self._lost_records
        self._lost_records = False
        return durable

    async def close(self, *, idle: bool) -> None:
        tasks = self._store.tasks
        idle = await tasks.stop(_STOP_PATIENCE_S) and idle
        if idle and self.ledger is not None and self.ledger.unsettled:
            await asyncio.wait([tasks.spawn(self.ledger.settle())], timeout=_STOP_PATIENCE_S)
            idle = await tasks.stop(_STOP_PATIENCE_S)
        if self.ledger is not None:
            self.ledger.close()
        self._log.close()
        self._drive.close()
        self._store.locks.abandon()
        close = partial(self._files.close, idle=idle, in_use=not idle and self.access.io == "threads")
        if self._files.device:
            await asyncio.wait([run_alone(close)], timeout=_STOP_PATIENCE_S)
        else:
            close()

    def stats(self) -> dict[str, Any]:
        layout = self._store.layout
        return {
            "io": self.access.io,
            "direct": self.access.direct,
            "fallback": self.access.fallback,
            "hints": self._hints.kind,
            "why_no_hints": self._hints.why_none,
            "streams": self._streams.count,
            "store_bytes": layout.capacity_bytes,
            "segment_bytes": layout.segment_bytes,
            "segments": layout.segments,
            "leased_segments": sum(byte < layout.segments for byte in self._store.locks.held.copy()),
            "commands": self._payloads.commands,
            "rewritten_bytes": self._cleaner.rewritten_bytes,
            **self._meter.stats(),
            "write_budget": self.ledger.stats() if self.ledger else None,
        }

    async def _append(self, batch: Batch, source: HostBuffers, origin: Origin, flow: Flow) -> Faults:
        by_stream = sort_into_streams(self._place, self._streams, origin, self.blocks.policy.reused(batch.slots))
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

    async def _discard(self, command: Command) -> None:
        await outlast(self._drive.discard([command]))
        self._meter.note_errors([command])

    def _take_hints(self, settings: SsdSettings, locks: Locks) -> Placer:
        layout, store, device = self._files.layout, self._files.store, self._files.device
        if self._hints.names_handles:
            assert device and device.namespace
            return Handles(layout, device.namespace, store, locks)
        if device or settings.placement == "none":
            return Unplaced(layout, None)
        # Even where they stop short of the drive, since some filesystems place by them.
        self._drive = hints.LifeHinted(self._drive, store)
        return Unplaced(layout, self._life_of)

    def _life_of(self, stream: int) -> int:
        group = self._streams.group
        if stream == RECLAIM_STREAM:
            return hints.EXTREME_LIFE
        return min(hints.SHORT_LIFE + stream - group.start, hints.LONG_LIFE) if len(group) > 1 else hints.MEDIUM_LIFE

    def _warn_of_fallbacks(self, settings: SsdSettings) -> None:
        if self.access.fallback:
            how, way = "direct" if self.access.direct else "buffered", self.access.io.replace("uring", "io_uring")
            log.warning("The store at %s uses %s I/O on %s: %s.", settings.path, how, way, self.access.fallback)
        has_fdp = self._files.layout.unit_bytes or (self._files.device and not self._files.device.why_no_fdp)
        if has_fdp and self._hints.why_none and settings.placement != "none":
            log.warning("No placement hints reach %s: %s.", settings.path, self._hints.why_none)

    def _note_lost_records(self) -> None:
        self._lost_records = True
        self.blocks.counters.io_errors += 1

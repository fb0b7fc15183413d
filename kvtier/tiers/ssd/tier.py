"""The SSD tier: puts the parts of a store together behind the Tier protocol."""

import asyncio
import io
import logging
from dataclasses import asdict
from typing import Any, NamedTuple, Self

from kvtier.devices import clock
from kvtier.devices.gate import Gate
from kvtier.devices.memory import Buffers, HostBuffers
from kvtier.devices.waiting import Tasks
from kvtier.devices.workers import Workers, run_alone
from kvtier.errors import Faults, Reason
from kvtier.keys import Origin
from kvtier.placement import STRATEGIES
from kvtier.placement.base import Streams
from kvtier.policy.admission import WriteBudget
from kvtier.policy.claims import Claims
from kvtier.settings import Settings, SsdSettings
from kvtier.tiers.ssd import access, directory
from kvtier.tiers.ssd.format import Superblock, describe
from kvtier.tiers.ssd.index import Index
from kvtier.tiers.ssd.ledger import Ledger
from kvtier.tiers.ssd.log import Batch, Log
from kvtier.tiers.ssd.payloads import WIDEST_BYTES, Payloads
from kvtier.tiers.ssd.reclaim import Cleaner
from kvtier.tiers.ssd.records import IndexPages
from kvtier.tiers.ssd.recovery import Follower
from kvtier.tiers.ssd.segment import Store
from kvtier.tiers.ssd.sharing import Board, SegmentLocks
from kvtier.transfer.flow import Flow

_BATCH_BYTES = 8 << 20
_BATCH_S = 0.25
_STREAMS = 4
_BURSTS_PER_DAY = 10
_STOP_PATIENCE_S = 1.0

log = logging.getLogger("kvtier")


class _Files(NamedTuple):
    layout: Superblock
    store: io.FileIO
    why_buffered: str | None
    board: Board


def _open_files(settings: SsdSettings) -> _Files:
    layout = directory.prepare(settings)
    with directory.explained(settings.path):
        file, why_buffered = access.open_file(settings.path / directory.STORE_NAME)
        board = Board(directory.board_path(settings.path, layout), file, layout.segments)
    return _Files(layout, file, why_buffered, board)


class SsdTier:
    name = "ssd"
    durable = True
    claims: Claims | None = None

    def __init__(self, settings: Settings, files: _Files, cpu: Workers) -> None:
        assert settings.ssd is not None
        layout, self._file, why_buffered, self._board = files
        self._drive, self.access = access.open_drive(self._file, why_buffered, settings.ssd.io)
        index, tasks = Index(layout, settings.eviction), Tasks()
        pages, locks = IndexPages(self._drive, layout, self._count_index_write), SegmentLocks(self._file)
        self.ledger: Ledger | None = None
        if per_day_bytes := settings.ssd.write_budget_per_day:
            budget = WriteBudget(per_day_bytes, settings.ssd.write_burst or per_day_bytes // _BURSTS_PER_DAY)
            self.ledger = Ledger(budget, self._drive, layout, locks, tasks)
        follower = Follower(index, pages, self._board, locks, tasks)
        self._store = Store(layout, index, pages, locks, follower, tasks, self.ledger, self._note_lost_records)
        self._payloads = Payloads(self._drive, index, cpu, settings.transfer, self._count_write)
        self.gates = {"ssd_read": self._payloads.reads, "ssd_write": self._payloads.writes}
        self._flash_bytes = 0
        self._log: Log = Log(self._store, self._drive, self._payloads, lambda: self._cleaner.clean())
        self._cleaner: Cleaner = Cleaner(self._store, self._payloads, self._log)
        self._place = STRATEGIES[settings.ssd.placement]
        self._streams = Streams(_STREAMS, settings.worker.rank)
        self._lost_records = False
        self.blocks = index.blocks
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
        files = await run_alone(_open_files, settings.ssd)
        try:
            tier = cls(settings, files, cpu)
        except BaseException:
            files.store.close()
            files.board.close(idle=True)
            raise
        try:
            await tier._store.follower.load()
            if tier.ledger is not None:
                await tier.ledger.open()
        except BaseException:
            await tier.close(idle=False)
            raise
        if tier.access.fallback:
            how = "direct" if tier.access.direct else "buffered"
            log.warning("The store at %s uses %s I/O on threads: %s.", settings.ssd.path, how, tier.access.fallback)
        return tier

    def memory(self, slots: list[int]) -> None:
        """Flash is not memory."""

    async def write(self, slots: list[int], source: Buffers, origin: Origin, flow: Flow) -> Faults:
        assert isinstance(source, HostBuffers)
        keys, now_ns = origin.chain.keys[origin.first : origin.first + len(slots)], clock.wall_ns()
        batch = Batch(slots, keys, [now_ns] * len(slots), describe(origin, source.sizes, now_ns))
        async with self._unwritten.turn(sum(source.sizes), flow):
            faults = await self._log.append(self._place(origin, self._streams), batch, source, flow)
        self.blocks.counters.io_errors += sum(reason is Reason.IO_ERROR for reason in faults.values())
        return faults

    async def read(self, slots: list[int], dest: Buffers, flow: Flow) -> Faults:
        assert isinstance(dest, HostBuffers)
        faults = await self._payloads.read(slots, dest, flow)
        if not faults:
            return faults
        # Reclaim, here or in another process, may have moved or dropped the block under the read.
        await self.refresh()
        failed = list(faults)
        again = await self._payloads.read([slots[p] for p in failed], dest.pick(failed), flow)
        faults = {failed[position]: reason for position, reason in again.items()}
        self._store.index.drop_failed(slots, faults)
        return faults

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
        self._board.close(idle=idle)
        # A thread that is stuck in a call keeps the file, and with it the locks, until it returns.
        if idle or self.access.io == "uring":
            self._file.close()

    def stats(self) -> dict[str, Any]:
        layout = self._store.layout
        return asdict(self.access) | {
            "store_bytes": layout.capacity_bytes,
            "segment_bytes": layout.segment_bytes,
            "segments": layout.segments,
            "leased_segments": len(self._store.locks.held),
            "commands": self._payloads.commands,
            "rewritten_bytes": self._cleaner.rewritten_bytes,
            "flash_bytes": self._flash_bytes,
            "write_budget": self.ledger.stats() if self.ledger else None,
        }

    def _count_index_write(self, size_bytes: int) -> None:
        self._payloads.writes.link.charge(size_bytes, clock.now_s())
        self._count_write(size_bytes)

    def _count_write(self, size_bytes: int) -> None:
        self._flash_bytes += size_bytes
        if self.ledger is not None:
            self.ledger.charge(size_bytes)

    def _note_lost_records(self) -> None:
        self._lost_records = True
        self.blocks.counters.io_errors += 1

"""The SSD tier: an open store behind the `Tier` protocol.

A store is a log of segments that any number of processes share, with no daemon. From the bottom up, `format` has its
bytes, `sharing` its locks and purge rules, `store` its files, `index` what this process knows of it, `log` the writing,
reading and reclaiming, and `erase` the removal of purged bytes. `OpenStore` joins them. They ensure that:

- A read returns the bytes that were put, or a fault. Damage to the store can only cause misses.
- A block survives a kill once its record is written, and a power cut once `flush` has returned True.
- No block is served while the drive is out of service, or while the purge rules cannot be read.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from kvtier.columns import having
from kvtier.errors import Faults
from kvtier.index.history import MissCause
from kvtier.keys import Key, Origin
from kvtier.memory.buffers import Buffers, HostBuffers
from kvtier.memory.staging import Staging
from kvtier.policy.purge.lineage import Place
from kvtier.policy.tiering import Traits
from kvtier.runtime.waiting import wait_uninterrupted
from kvtier.runtime.workers import run_alone
from kvtier.tiers.admission import Admission, PutInfo
from kvtier.tiers.base import Tier
from kvtier.tiers.purge_log import PurgeLog
from kvtier.tiers.ssd.admission import BudgetAdmission
from kvtier.tiers.ssd.open_store import OpenStore
from kvtier.transfer.flow import Flow, Priority

_BATCH_BYTES = 16 << 20
_BATCH_S = 0.25


class SsdTier(Tier):
    """The tier of one open store. If its files are replaced, a new tier takes over the staging and the purge log."""

    name = "ssd"
    traits = Traits(persistent=True)

    def __init__(self, store: OpenStore, staging: Staging, purge_log: PurgeLog) -> None:
        self.store, self.staging, self.purge_log = store, staging, purge_log
        self.blocks, self.links = store.extents.blocks, store.links
        self.is_removed = False
        self._earlier_losses = 0
        # Under a low rate, batches are small, so that a call that times out has moved at least some blocks.
        limits = [int(rate * _BATCH_S) for queue in store.links if (rate := queue.link.rate)]
        self.batch_bytes = min(_BATCH_BYTES, store.layout.capacity_bytes // 32, *limits)

    @property
    def in_service(self) -> bool:
        return self.store.in_service

    @property
    def losses(self) -> int:
        """Failed syncs count, since the kernel reports a failed write-back only once, to whoever syncs first."""
        return super().losses + self._earlier_losses + self.store.committer.failures + self.store.drive.failed_syncs

    async def start(self) -> None:
        """Fault the staging pages in now. The first reads would do it as they are submitted, and stall the loop."""
        assert self.staging is not None
        touching = run_alone(self.staging.arena.touch, self.blocks.capacity_bytes // 8)
        await wait_uninterrupted(asyncio.ensure_future(touching))

    def admission(self, put: PutInfo) -> Admission:
        ledger = self.store.ledger
        return BudgetAdmission(self, self.name, put, ledger) if ledger else Admission(self, self.name, put)

    def add_namespace(self, namespace: bytes) -> None:
        if not self.is_removed:
            self.store.erase_scheduler.add_namespace(namespace)

    async def write(self, slots: list[int], source: Buffers, origin: Origin, flow: Flow) -> Faults:
        assert isinstance(source, HostBuffers)
        return await self.store.puts.write(slots, source, origin, flow)

    async def read(self, slots: list[int], dest: Buffers, flow: Flow) -> Faults:
        assert isinstance(dest, HostBuffers)
        return await self.store.reader.read(slots, dest, flow)

    async def read_headers(self, keys: Sequence[Key], size_bytes: int) -> dict[Key, bytes]:
        assert self.staging is not None
        flow = Flow(Priority.BACKGROUND, size_bytes * len(keys))
        if (staged := await self.staging.take([size_bytes] * len(keys), flow, read=True)) is None:
            return {}
        try:
            return await self.store.reader.read_headers(keys, staged.buffers, flow)
        finally:
            self.staging.give(staged)

    def remove(self, slots: list[int], cause: MissCause) -> None:
        self.store.extents.remove(slots, cause)

    def discarded(self, keys: set[Key]) -> list[Place]:
        return self.store.extents.discarded(keys) + self.store.extents.removed_while_pending(keys)

    async def refresh(self) -> bool:
        return self.in_service and await self.store.tailer.refresh()

    async def flush(self) -> bool:
        return await self.store.flush()

    def unchecked(self, slots: list[int]) -> list[int]:
        return having(self.store.extents.unchecked, slots)

    def tick(self) -> None:
        if not self.is_removed:
            self.store.extents.drop_disowned()
            self.store.erase_scheduler.tick()

    def note_removed(self) -> None:
        """Note that the store's file is no longer at its path. All that it held is lost."""
        self.is_removed, self._earlier_losses = True, self._earlier_losses + 1
        self.store.drive.retire("its files were removed or replaced, and it is used again once a store is there")

    def take_over_counters(self, old: "SsdTier") -> None:
        """Continue the counts of a tier whose store was removed, so that the next flush reports its losses."""
        self.blocks.counters = old.blocks.counters
        self._earlier_losses = old._earlier_losses + old.store.committer.failures
        self.store.drive.outages, self.store.drive.failed_syncs = old.store.drive.outages, old.store.drive.failed_syncs

    async def close(self, *, idle: bool) -> None:
        await self.store.close(idle=idle)

    def stats(self) -> dict[str, Any]:
        return self.store.stats()

"""The SSD tier: an open store behind the `Tier` protocol.

A store is a log of segments that any number of processes share, with no daemon. From the bottom up, `format` has its
bytes, `sharing` its locks and purge rules, `store` its files, `index` what this process knows of it, `log` the writing,
reading and reclaiming, and `erase` the removal of purged bytes. `OpenStore` joins them for one drive. They ensure that:

- A read returns the bytes that were put, or a fault. Damage to the store can only cause misses.
- A block survives a kill once its record is written, and a power cut once `flush` has returned True.
- No block is served from a drive that is out of service, or whose purge rules cannot be read or lack another drive's.

Each drive has a whole log of its own. What they share is the index, so that one eviction order covers them all.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvtier.errors import Faults, Reason
from kvtier.index.history import MissCause
from kvtier.keys import Chain, Key, Origin
from kvtier.memory.buffers import Buffers, HostBuffers
from kvtier.memory.relay import StagingBuffers
from kvtier.memory.staging import Staging
from kvtier.policy.purge.coverage import disown
from kvtier.policy.purge.lineage import Place
from kvtier.policy.striping import Striper
from kvtier.policy.tiering import Traits
from kvtier.policy.uses import uses_of
from kvtier.runtime.shutdown import start_task
from kvtier.runtime.waiting import log_task_failure, wait_uninterrupted
from kvtier.runtime.workers import run_alone
from kvtier.tiers.admission import Admission, PutInfo
from kvtier.tiers.base import IssuedRead, Links, Tier
from kvtier.tiers.purge_log import PurgeLog
from kvtier.tiers.ssd import spread
from kvtier.tiers.ssd.admission import BudgetAdmission, ShardAdmission
from kvtier.tiers.ssd.index.store_index import StoreIndex
from kvtier.tiers.ssd.member import Member
from kvtier.tiers.ssd.note_keeper import NoteKeeper
from kvtier.tiers.ssd.open_store import OpenStore
from kvtier.tiers.ssd.sharing.catalog_store import record_at_open
from kvtier.tiers.ssd.stats import store_stats
from kvtier.tiers.ssd.write_once import WriteOnce
from kvtier.transfer.flow import Flow, Priority

_BATCH_BYTES = 16 << 20
_BATCH_S = 0.25


class SsdTier(Tier):
    """The tier over one index. If all its drives have gone, a new tier takes over when one is back."""

    name = "ssd"
    traits = Traits(persistent=True)
    fills_staging = True

    def __init__(
        self,
        members: Sequence[Member],
        index: StoreIndex,
        staging: Staging,
        purge_log: PurgeLog,
        upkeep: Callable[[], None],
    ) -> None:
        """`upkeep` is called every second, to look after the drives that are absent or behind."""
        self._upkeep = upkeep
        self.members, self.index, self.staging, self.purge_log = members, index, staging, purge_log
        self.blocks, self.links = index.blocks, members[0].links
        self._link_sets = {f"ssd{at}" if members[1:] else "ssd": own.links for at, own in enumerate(members)}
        self._striper = Striper[Member]()
        self._once = WriteOnce(self._write, self.refresh, lambda: self.stores)
        self._notes = NoteKeeper(index.blocks)
        self._following: asyncio.Task[None] | None = None
        self.stores: list[OpenStore] = []
        """Those of the members that are in step, the oldest first."""
        self.note_members()

    @property
    def link_sets(self) -> Mapping[str, Links]:
        return self._link_sets

    @property
    def store(self) -> OpenStore | None:
        """The drive on which a purge is recorded first."""
        return next((store for store in self.stores if store.in_service), self.stores[0] if self.stores else None)

    @property
    def in_service(self) -> bool:
        for store in self.stores:  # noqa: SIM110 - every batch asks, and `any` is slower
            if store.in_service:
                return True
        return False

    @property
    def losses(self) -> int:
        return super().losses + sum(
            own.earlier["losses"] + (own.store.losses if own.store else 0) for own in self.members
        )

    def note_members(self) -> None:
        """Learn that a drive has come into step, or has fallen behind or gone."""
        in_step = [
            own.store
            for own in self.members
            if own.store and own.is_in_step and own.store.extents.blocks is self.blocks
        ]
        self.stores = stores = sorted(in_step, key=lambda store: (store.layout.created_ns, store.layout.store_id))
        if stores:
            self.blocks.limit(sum(store.extents.capacity_bytes for store in stores))
            # Under a low rate, batches are small, so that a call that times out has moved at least some blocks.
            limits = [int(rate * _BATCH_S) for queue in self.members[0].links if (rate := queue.link.rate)]
            each_bytes = min(*(store.layout.capacity_bytes // 32 for store in stores), *limits, _BATCH_BYTES)
            self.batch_bytes = min(each_bytes * len(stores), _BATCH_BYTES)

    async def start(self) -> None:
        """Fault the staging pages in now. The first reads would do it as they are submitted, and stall the loop."""
        assert self.staging is not None
        touching = run_alone(self.staging.arena.touch, self.blocks.capacity_bytes // 8)
        await wait_uninterrupted(asyncio.ensure_future(touching))
        await record_at_open([store.catalog for store in self._ready_stores()], self.blocks)
        await self._notes.recall(self._ready_stores())

    def admission(self, put: PutInfo) -> Admission:
        ledgers = [store.ledger for store in self.stores if store.ledger and (store.in_service or store is self.store)]
        may_refuse = ledgers or put.settings.transfer.when_busy == "drop"
        if may_refuse and put.chain and put.chain.shard and (store := self.store) and store.has_company:
            return ShardAdmission(self, self.name, put, ledgers, store.verdicts)
        return BudgetAdmission(self, self.name, put, ledgers) if ledgers else Admission(self, self.name, put)

    def add_namespace(self, namespace: bytes) -> None:
        for store in self.stores:
            store.erase_scheduler.add_namespace(namespace)

    async def write(self, slots: list[int], source: Buffers, origin: Origin, flow: Flow) -> Faults:
        assert isinstance(source, HostBuffers) and self.staging is not None
        if not isinstance(source, StagingBuffers) and any(
            own.puts.changes(origin.chain.contents) for own in self.stores
        ):
            if (staged := await self.staging.take(source.sizes, flow, read=False)) is None:
                return dict.fromkeys(range(len(slots)), Reason.FULL)
            try:
                return await self.write(
                    slots, replace(staged.buffers, source=source.runs, source_owner=source), origin, flow
                )
            finally:
                self.staging.give(staged)
        if (store := self.store) and store.has_company:
            return await self._once.write(store, slots, source, origin, flow)
        return await self._write(slots, source, origin, flow)

    async def _write(self, slots: list[int], source: HostBuffers, origin: Origin, flow: Flow) -> Faults:
        if self.members[1:]:
            return await spread.write(self._own_members(), self._striper, slots, source, origin, flow)
        if not self.stores or (epoch := self.members[0].epoch_at(origin.epoch)) is None:
            return dict.fromkeys(range(len(slots)), Reason.IO_ERROR)
        return await self.stores[0].puts.write(slots, source, replace(origin, epoch=epoch), flow)

    async def read(self, slots: list[int], dest: Buffers, flow: Flow) -> Faults:
        assert isinstance(dest, HostBuffers)
        if self.members[1:] or not self.stores:
            return await spread.read(self._own_members(), slots, dest, flow)
        return await self.stores[0].reader.read(slots, dest, flow)

    def issue_read(self, slots: list[int], room: HostBuffers, flow: Flow) -> IssuedRead | None:
        for store in self.stores:
            if store.extents.offset_of(slots[0]):
                return store.reader.issue(slots, room, flow)
        return None

    async def read_headers(self, keys: Sequence[Key], size_bytes: int) -> dict[Key, bytes]:
        staging, flow, headers = self.staging, Flow(Priority.BACKGROUND, size_bytes * len(keys)), dict[Key, bytes]()
        assert staging is not None
        if (staged := await staging.take([size_bytes] * len(keys), flow, read=True)) is None:
            return {}
        try:
            for store in self.stores:
                headers |= await store.reader.read_headers(keys, staged.buffers, flow)
            return headers
        finally:
            staging.give(staged)

    def remove(self, slots: list[int], cause: MissCause) -> None:
        """Any drive's map removes blocks from all drives."""
        if self.index.maps:
            self.index.maps[0].remove(slots, cause)
        else:
            disown(self.blocks, slots, cause)

    def discarded(self, keys: set[Key]) -> list[Place]:
        return [place for own in self.index.maps[:1] for place in own.discarded(keys) + own.removed_while_pending(keys)]

    async def refresh(self) -> bool:
        news = [await own.store.refresh() for own in self._own_members() if own.store and own.is_ready]
        return any(news)

    def share_use(self, chain: Chain, start: int, stop: int, *, is_hit: bool) -> None:
        for store in self.stores:
            if store.has_company and store.in_service:
                return store.use_ring.post(uses_of(chain, start, stop, is_hit=is_hit))
        return None

    async def flush(self) -> bool:
        """A drive that is behind has nothing in the index. What it had not made durable counts among the `losses`."""
        flushes = [start_task(store.flush()) for store in self.stores]
        try:
            return all(await asyncio.gather(*flushes)) and bool(flushes)
        finally:
            for flush in flushes:
                flush.cancel()

    def unchecked(self, slots: list[int]) -> list[int]:
        found = [own.unchecked_here(slots) for own in self.index.maps]
        return found[0] if len(found) == 1 else list(filter(set().union(*found).__contains__, slots))

    def tick(self) -> None:
        for member in self._own_members():
            if member.store is not None and member.is_loaded:
                member.store.extents.drop_disowned()
                member.store.erase_scheduler.tick()
                member.store.catalog.tick()
                member.store.claims.expire()
                member.store.verdicts.marks.expire()
        is_following = self._following is not None and not self._following.done()
        if (store := self.store) and not is_following and (self.index.uses.has_news or self.blocks.chunks):
            self._following = store.spawn(self._keep_up())
            self._following.add_done_callback(log_task_failure)
        self._notes.tick(self._ready_stores())
        self._upkeep()

    async def close(self, *, idle: bool) -> None:
        if idle:
            await wait_uninterrupted(start_task(self._notes.close(self._ready_stores())))
        stores = [store for member in self.members for store in (member.store, *member.leaving) if store]
        closing = [start_task(store.close(idle=idle)) for store in dict.fromkeys(stores)]
        await wait_uninterrupted(asyncio.gather(*closing))

    def stats(self) -> dict[str, Any]:
        return store_stats(self.members)

    async def _keep_up(self) -> None:
        """An idle process follows the others too. Later, their uses and their shards might be gone unseen."""
        await self.index.uses.follow()
        if self.index.uses.has_unknown or self.blocks.chunks:
            await self.refresh()
            self.index.uses.retry(is_last=True)

    def _ready_stores(self) -> list[OpenStore]:
        return [member.store for member in self._own_members() if member.store and member.is_ready]

    def _own_members(self) -> list[Member]:
        return [member for member in self.members if member.store in self.stores]

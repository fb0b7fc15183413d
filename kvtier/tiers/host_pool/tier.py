"""The host tier on a pool, behind the `Tier` protocol."""

import asyncio
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from kvtier.errors import Faults
from kvtier.eviction import POLICIES
from kvtier.index.reservations import Reservations
from kvtier.index.tags import centiseconds
from kvtier.keys import Key, Origin
from kvtier.memory.arena import Arena
from kvtier.memory.buffers import Buffers
from kvtier.policy.purge.lineage import Lineage
from kvtier.policy.purge.rules import Target, TargetIndex
from kvtier.policy.states import Home
from kvtier.policy.tiering import Traits
from kvtier.runtime import clock
from kvtier.runtime.waiting import wait_uninterrupted
from kvtier.runtime.workers import run_alone
from kvtier.tiers.base import Tier
from kvtier.tiers.context import TierContext, life_cs, shares
from kvtier.tiers.host_pool.entries import PoolEntries
from kvtier.tiers.host_pool.file import PoolFile
from kvtier.tiers.host_pool.index import PoolIndex
from kvtier.tiers.host_pool.purge_log import PoolPurgeLog
from kvtier.tiers.host_pool.seat import GRACE_NS, Seat
from kvtier.tiers.host_pool.tables import Word
from kvtier.transfer.flow import Flow

# How often the other processes are looked at: usually, and while a call waits for one of them.
_POLL_S, _HURRIED_POLL_S = 0.05, 0.001
_ERASE_EXPIRED_EVERY_S = 60
_SLICE = 4096  # entries that are loaded between two turns of the event loop

_abandoned: list[PoolFile] = []


class HostPoolTier(Tier):
    """Blocks in RAM that the processes of a node share, and that outlives them."""

    name = "host"
    traits = Traits(addressable=True, home=Home.HOST)
    blocks: PoolIndex
    purge_log: PoolPurgeLog

    def __init__(self, file: PoolFile, context: TierContext) -> None:
        assert context.settings.host is not None
        self._file, self._context = file, context
        self._seat = Seat(file)
        self._entries = PoolEntries(file, self._seat)
        self.blocks = PoolIndex(self._entries, self._seat, POLICIES[context.settings.eviction], context.ages, self)
        self.blocks.set_quotas(shares(context.settings))
        self.blocks.tags.stay_cs = centiseconds(context.settings.host.ttl)
        self.blocks.lives.set_limit(life_cs(context.settings), context.namespaces)
        self.reservations = Reservations(self.blocks)
        self.purge_log = PoolPurgeLog(file, self._entries, self.blocks, context)
        self._polling: asyncio.TimerHandle | None = None
        self._is_hurried = False
        self._processes = 0
        self._erased_count, self._erased_s = 0, -math.inf  # how many blocks had expired at the last erasing, and when

    @classmethod
    async def open(cls, context: TierContext) -> Self:
        host = context.settings.host
        assert host is not None and host.path is not None
        opening = run_alone(PoolFile, host.path.absolute(), host.capacity, context.check_ram)
        try:
            return cls(await asyncio.shield(opening), context)
        except asyncio.CancelledError:
            opening.add_done_callback(_close_late)
            raise

    async def start(self) -> None:
        self._follow_clock()
        deadline_s = clock.now_s() + 2 * GRACE_NS / 1e9
        self._free_the_dead()
        while not self._seat.take():
            if clock.now_s() > deadline_s:
                raise self._seat.no_seat()
            await asyncio.sleep(_POLL_S)
            self._free_the_dead()
        populating = asyncio.ensure_future(run_alone(self.arena.populate))
        try:
            entries = self.blocks.changed_entries()
            for start in range(0, len(entries), _SLICE):
                self.blocks.compare(entries[start : start + _SLICE])
                await asyncio.sleep(0)
        finally:
            await wait_uninterrupted(populating)
        self._poll()
        self._erase_expired()

    @property
    def arena(self) -> Arena:
        return self._file.arena

    @property
    def in_service(self) -> bool:
        return not (self.purge_log.is_cut_off or self.purge_log.unrecorded)

    @property
    def may_add_blocks(self) -> bool:
        return self.purge_log.allows_new_blocks

    def hurry(self) -> None:
        if not self._is_hurried and not self.purge_log.is_closed:
            self._is_hurried = True
            self._poll_in(_HURRIED_POLL_S)

    def accepts(self, source: Buffers) -> bool:
        return True

    def route(self, last_link: str) -> Sequence[str]:
        return (last_link,)

    def memory(self, slots: list[int]) -> Buffers:
        sizes = self.blocks.sizes(slots)
        return self._file.arena.buffers(self.blocks.runs(slots, sizes), sizes)

    async def write(self, slots: list[int], source: Buffers, origin: Origin, flow: Flow) -> Faults:
        await self._context.copier.copy(source, self.memory(slots), flow)
        return {}

    async def read(self, slots: list[int], dest: Buffers, flow: Flow) -> Faults:
        await self._context.copier.copy(self.memory(slots), dest, flow)
        return {}

    async def read_headers(self, keys: Sequence[Key], size_bytes: int) -> dict[Key, bytes]:
        return await super().read_headers(list(map(self.blocks.table.key, self.blocks.held(keys))), size_bytes)

    async def refresh(self) -> bool:
        return self.blocks.follow()

    async def prepare_purge(self, targets: Collection[Target], stamps: Mapping[Target, int]) -> None:
        await self.purge_log.take_in(targets, stamps)

    def covered(self, targets: TargetIndex, lineage: Lineage) -> list[int]:
        return self.purge_log.covered(lineage)

    async def scrub(self) -> bool:
        """Zero the free pages. A removed block that a transfer in any process still uses has to wait.

        A dead process's blocks are waited for, since there may be no process left to erase them later.
        """
        deadline_s = clock.now_s() + 2 * GRACE_NS / 1e9
        self._free_the_dead()
        while True:
            await asyncio.sleep(0)  # blocks that were only looked up are let go at the end of a turn
            if not self._entries.try_lock():
                if self._entries.is_stuck:
                    return False
                await asyncio.sleep(_HURRIED_POLL_S)
                continue
            with self._entries.locked():
                self.blocks.follow()
                is_all_free = self.blocks.free_dead()
                self.blocks.announce()
                if self._entries.clear_some():
                    continue
                if is_all_free or not self._seat.has_dead_others or clock.now_s() > deadline_s:
                    self._entries.clear_names()
                    return is_all_free
            await asyncio.sleep(_POLL_S)

    def add_namespace(self, namespace: bytes) -> None:
        self.blocks.lives.add_namespace(namespace)

    def tick(self) -> None:
        self._follow_clock()
        self.purge_log.tick()
        half_timeout_ns = int(self._context.settings.transfer.timeout / 2 * 1e9)
        self.blocks.abandon_stale_writes(self._context.ages.now_ns() - half_timeout_ns)
        self._erase_expired()

    async def close(self, *, idle: bool) -> None:
        """If a stuck drive may still write to the pool, the seat stays taken for as long as this process lives."""
        if self._polling is not None:
            self._polling.cancel()
        self.purge_log.is_closed = True
        self.blocks.close()
        if not idle:
            _abandoned.append(self._file)
            return
        if self._seat.number >= 0:
            self._seat.leave()
        await run_alone(self._file.close)

    def stats(self) -> dict[str, Any]:
        arena = self.arena
        own = {"pinning": arena.pinning, "pinned_bytes": arena.pinned_bytes, "numa_node": arena.numa_node}
        return own | {"path": str(self._file.directory), "processes": self._processes, "in_service": self.in_service}

    def _poll(self) -> None:
        """Keep the index, the purges and the waiting calls up with the other processes."""
        was_hurried, self._is_hurried = self._is_hurried, False
        self._poll_in(_POLL_S)
        self._free_the_dead()
        if self.blocks.follow() or was_hurried:
            self._context.released.pulse()
        if self.purge_log.table.has_news or was_hurried:
            self._context.purger.tick()
        self._processes = len(self._seat.others()) + 1

    def _poll_in(self, delay_s: float) -> None:
        if self._polling is not None:
            self._polling.cancel()
        self._polling = asyncio.get_running_loop().call_later(delay_s, self._poll)

    def _erase_expired(self) -> None:
        """A pool outlives its processes, and so would these bytes. In a busy one, puts overwrite most of them first."""
        count, now_s = self.blocks.counters.evictions["expired"], clock.now_s()
        if count != self._erased_count and now_s - self._erased_s >= _ERASE_EXPIRED_EVERY_S:
            self._erased_count, self._erased_s = count, now_s
            self._context.tasks.spawn(self.scrub())

    def _free_the_dead(self) -> None:
        self._seat.free_the_dead(self._context.ages.now_ns(), self._entries.kill_orphans)

    def _follow_clock(self) -> None:
        """A step back of the wall clock must not make the blocks younger to a process that starts afterwards."""
        words, ages = self._file.tables.words, self._context.ages
        if words[Word.BOOT] == int.from_bytes(clock.boot_id()[:8]):
            monotonic_ns = int(clock.now_s() * 1e9)
            now_ns = max(ages.now_ns(), ages.reach(words[Word.AGE_OFFSET_NS] + monotonic_ns))
            words[Word.AGE_OFFSET_NS] = max(now_ns - int(clock.now_s() * 1e9), 0)


def _close_late(opening: asyncio.Future[PoolFile]) -> None:
    if not (opening.cancelled() or opening.exception()):
        opening.result().close()

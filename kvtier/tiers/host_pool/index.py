"""The host tier's `BlockIndex` when the tier is a pool. This part makes room, which alone needs the pool's lock.

This process's own policy chooses the victims, and passes over the blocks that other processes claim.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from operator import itemgetter

from kvtier.columns import Column, bump, fill, having, lacking, pick, scatter
from kvtier.eviction.base import Policy
from kvtier.index.history import MissCause
from kvtier.index.sides import SPARE
from kvtier.index.tags import NEVER, NO_SCOPE, BlockTags, Scope
from kvtier.keys import Key
from kvtier.runtime.clock import AgeClock
from kvtier.tiers.host_pool.entries import DEAD, Described, PoolEntries
from kvtier.tiers.host_pool.holds import Driver, HoldingReplica
from kvtier.tiers.host_pool.replica import Use
from kvtier.tiers.host_pool.seat import RESERVED, Seat
from kvtier.tiers.host_pool.tables import SEATS


class PoolIndex(HoldingReplica):
    """A process's copy of the pool's index, which can also add blocks and evict for them."""

    def __init__(self, entries: PoolEntries, seat: Seat, policy: Policy, ages: AgeClock, driver: Driver) -> None:
        self._stranded: list[tuple[int, int, str, MissCause]] = []  # slot and serial, and why their chunk lost a shard
        super().__init__(entries, seat, policy, ages, driver)

    def allocate(
        self,
        keys: Sequence[Key],
        sizes: Sequence[int],
        parent_key: Key,
        linked: bool,
        *,
        block_tags: BlockTags | None = None,
        preempt: Callable[[], bool] | None = None,
    ) -> list[int]:
        allocate = super().allocate
        return self._with_lock(
            lambda own: allocate(keys, sizes, parent_key, linked, block_tags=block_tags, preempt=own), preempt
        )

    def allocate_sides(
        self,
        keys: Sequence[Key],
        sizes: Sequence[int],
        parent_keys: Sequence[Key],
        block_tags: BlockTags,
        *,
        spare: bool = False,
        preempt: Callable[[], bool] | None = None,
    ) -> list[int]:
        allocate = super().allocate_sides
        return self._with_lock(
            lambda own: allocate(keys, sizes, parent_keys, block_tags, spare=spare, preempt=own), preempt
        )

    def has_room(self, parent_key: Key, size_bytes: int, scope: Scope = NO_SCOPE) -> bool:
        return not self._entries.is_stuck and super().has_room(parent_key, size_bytes, scope)

    def note_shards(self, slots: Sequence[int], chunk_ids: Iterable[int], ranks: int) -> None:
        scatter(self._tables.chunk_id, entries := pick(self._entry, slots), chunk_ids := list(chunk_ids))
        fill(self._tables.ranks, entries, ranks := min(ranks, SEATS))
        self._shards.join(slots, chunk_ids, ranks, self._ages.now_ns())

    def free_dead(self) -> bool:
        """For the holder of the lock: free the dead entries that nobody holds. Return whether that was all.

        They must be announced before the lock is released.
        """
        if self._dead:
            in_use = [entry for entry in having(self._slot, self._dead) if self._serial[self._slot[entry]] & DEAD]
            freed, held = self._entries.free(lacking(self._slot, self._dead))
            self._dead = {*held, *in_use}
            self._unannounced += freed
        return not self._dead

    def mark_live(self, slots: Sequence[int], sizes: Column) -> None:
        """Give this process's new blocks their entries."""
        if not slots:
            return
        keys, parent_keys = self.table.packed_keys(slots), self.table.packed_keys(pick(self.tree.parent, slots))
        tags, until_ns = self.tags.read(slots, 0), pick(self.tags.until_ns, slots)
        entries, serials = self._entries.add(
            Described(keys, parent_keys, self.sizes(slots), tags, until_ns), sum(self.costs(slots))
        )
        self._bind(slots, entries, serials)
        fill(self._held, slots, True)
        is_spare = self.sides is not None and self.sides.marks[slots[0]] & SPARE
        self._note_use(slots, Use.SPARE if is_spare else Use.PUT)

    @property
    def free_bytes(self) -> int:
        """Dead blocks keep their room until nobody holds them."""
        return self._entries.free_bytes

    def _evict(self, down_to_bytes: int) -> bool:
        need_bytes, before_bytes = self.capacity_bytes - down_to_bytes, -1
        while True:
            self._evict_stranded()
            self.free_dead()
            if (short_bytes := need_bytes - self.free_bytes) <= 0:
                return True
            if before_bytes == self.used_bytes and not self._shards.end_waits():
                return False
            self._count_foreign_claims()
            super()._evict((before_bytes := self.used_bytes) - short_bytes)

    def _admit(self, slots: Sequence[int], preempt: Callable[[], bool] | None = None) -> int:
        if self._shards and slots and not self.quotas:
            self._shards.wait(self._shards.others(self._parents(slots[:1])), self._ages.now_ns())
        return super()._admit(slots, preempt)

    def _note_evicted(self, victims: list[int], reason: str, cause: MissCause) -> None:
        if self._shards:
            self._stranded += [(slot, self._serial[slot], reason, cause) for slot in self._shards.others(victims)]
        super()._note_evicted(victims, reason, cause)

    def _evict_stranded(self) -> None:
        """Evict the other shards of the chunks that have lost one, unless they are in use. They come tail first."""
        stranded, self._stranded = self._stranded, []
        for (reason, cause), group in groupby(stranded, itemgetter(2, 3)):
            going, freed_refs = list[int](), Counter[int]()
            for slot, serial, _, _ in group:
                if self._serial[slot] == serial and self._refs[slot] == freed_refs[slot]:
                    going.append(slot)
                    freed_refs[slot] = -1
                    freed_refs[self.tree.parent[slot]] += 1
            self._retire(going)
            super()._note_evicted(going, reason, cause)

    def _with_lock(
        self, allocate: Callable[[Callable[[], bool] | None], list[int]], preempt: Callable[[], bool] | None
    ) -> list[int]:
        taken: list[int] = []
        self.follow()  # so that little is left to do with the lock
        if not self._is_closed and self._entries.try_lock():
            with self._entries.locked():
                try:
                    self.follow()
                    if self._shards:  # a quota's own evictions come first, and could not end the waits
                        self._shards.end_waits(NEVER if self.quotas else self._ages.now_ns())
                    if self.quotas is not None:
                        self._count_foreign_claims()
                    if self._driver.may_add_blocks:
                        self._has_lock = True
                        taken = allocate(preempt and (lambda: preempt() or self._preempt_foreign()))
                finally:
                    self._has_lock = False
                    self.announce()
        if not taken:
            self._driver.hurry()
        return taken

    def _count_foreign_claims(self) -> None:
        """Give each block that another process claims a reference, so that the policy passes over it."""
        if not self._reclaimed:
            return
        entries, self._reclaimed = having(self._slot, self._reclaimed), set()
        claims = self._entries.claims_of_others(entries)
        slots = pick(self._slot, entries)
        released = [slot for slot in having(self._foreign, slots) if self._entry[slot] not in claims]
        claimed = pick(self._slot, claims)
        bump(self._refs, lacking(self._foreign, claimed), 1)
        scatter(self._foreign, claimed, claims.values())
        fill(self._foreign, released, 0)
        self._unref(released)

    def _preempt_foreign(self) -> bool:
        """Disregard the other processes' reservations, until they are next announced."""
        reserved, at, claims = list[int](), 0, bytes(self._foreign)
        while (at := claims.find(RESERVED, at + 1)) > 0:
            reserved.append(at)
        fill(self._foreign, reserved, 0)
        self._unref(reserved)
        return bool(reserved)

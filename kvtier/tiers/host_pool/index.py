"""The host tier's `BlockIndex` when the tier is a pool: what this process does to it is done to the pool too.

The engine expects a block that it has looked up to stay until the next turn of the loop, and a pinned one for as long
as its pin. So `run` holds the entries that it finds, and each turn that has had such work ends by letting go of those
that nothing pins.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, groupby
from operator import itemgetter
from typing import Protocol

from kvtier.columns import Column, bump, column, extend, fill, having, lacking, pick, scatter
from kvtier.eviction.base import Policy
from kvtier.index.block_index import PENDING, STORED
from kvtier.index.history import MissCause
from kvtier.index.sides import SPARE
from kvtier.index.tags import NEVER, NO_SCOPE, BlockTags, Scope
from kvtier.keys import Key
from kvtier.memory.buffers import Runs
from kvtier.runtime.clock import AgeClock
from kvtier.tiers.host_pool.entries import DEAD, Described, PoolEntries
from kvtier.tiers.host_pool.replica import Replica, Use
from kvtier.tiers.host_pool.seat import RESERVED, Seat
from kvtier.tiers.host_pool.tables import SEATS


class Driver(Protocol):
    """What the index needs of its tier."""

    @property
    def may_add_blocks(self) -> bool:
        """False until this process has applied every purge that the pool has recorded."""

    def hurry(self) -> None:
        """Learn that a call may be waiting for another process."""


class PoolIndex(Replica):
    """The writing half of a process's copy of the pool's index."""

    def __init__(self, entries: PoolEntries, seat: Seat, policy: Policy, ages: AgeClock, driver: Driver) -> None:
        self._reservations = column("I")
        self._driver, self._loop = driver, asyncio.get_running_loop()
        self._unsettled: list[int] = []  # slots whose claims may have to change
        self._unannounced: list[int] = []  # entries
        self._stranded: list[tuple[int, int, str, MissCause]] = []  # slot and serial, and why their chunk lost a shard
        self._settling: asyncio.Handle | None = None
        self._is_closed = self._has_lock = False
        super().__init__(entries, seat, policy, ages)

    def grow(self, extra: int) -> None:
        super().grow(extra)
        extend(extra, self._reservations)

    def close(self) -> None:
        """From now on the pool is left alone."""
        self._settle()
        self._is_closed = True

    def follow(self) -> bool:
        """Learn what the other processes have done. Return whether there was anything."""
        if self._is_closed or not self._seat.has_news:
            return False
        self.compare(self.changed_entries())
        return True

    def run(self, keys: Sequence[Key]) -> tuple[int, list[int]]:
        self.follow()
        while True:
            state, slots = super().run(keys)
            if state == PENDING and slots[0] in self._foreign_pending:
                self._driver.hurry()
            if state != STORED or not (lost := self._hold(slots)):
                return state, slots
            self.compare(pick(self._entry, lost))

    def held(self, keys: Sequence[Key]) -> list[int]:
        """Return the slots of those keys that are stored. Their memory can be used until the next turn."""
        self._hold(slots := self.stored(keys))
        return having(self._held, slots)

    def runs(self, slots: Sequence[int], sizes: Sequence[int]) -> list[Runs]:
        assert not lacking(self._held, slots), "only blocks that were looked up in this turn, or are pinned, stay put"
        return self._entries.runs(pick(self._entry, slots), sizes)

    def serials(self, slots: Sequence[int]) -> list[int]:
        return pick(self._serial, slots)

    def unpin(self, slots: Sequence[int]) -> None:
        super().unpin(slots)
        self._settle_soon(slots)

    def reserve(self, slots: Sequence[int], change: int) -> None:
        bump(self._reservations, slots, change)
        super().reserve(slots, change)
        self._settle_soon(slots)
        if change > 0:
            self.follow()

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

    def commit(self, slots: Sequence[int]) -> None:
        super().commit(slots)
        if not self._is_closed:
            self._entries.commit(entries := pick(self._entry, slots))
            self._seat.announce(entries)

    def hide(self, slots: Sequence[int]) -> None:
        super().hide(slots)
        self._kill(slots)
        self.announce()
        self._settle_soon(slots)

    def touch(self, slots: Sequence[int]) -> None:
        super().touch(slots)
        self._note_use(slots, Use.HIT)

    def finish(self, slots: Iterable[int]) -> None:
        super().finish(slots := list(slots))
        self._note_use(having(self._entry, slots), Use.FINISHED)

    def keep(self, slots: Sequence[int], *, reused: bool) -> None:
        super().keep(slots, reused=reused)
        self._note_use(having(self._entry, slots), Use.KEPT_AS_REUSED if reused else Use.KEPT)

    def demote(self, slots: Sequence[int]) -> None:
        super().demote(slots)
        self._note_use(having(self._entry, slots), Use.SPARE)

    def abandon_stale_writes(self, before_ns: int) -> None:
        """Remove the blocks that another process has been writing since before then, so that others can put them."""
        if stale := [slot for slot, began_ns in self._foreign_pending.items() if began_ns < before_ns]:
            self.drop(stale, MissCause.BUSY)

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

    def _hold(self, slots: Sequence[int], *, settles: bool = True) -> list[int]:
        """Hold these slots' entries. Return the slots whose blocks turn out to have gone."""
        if self._is_closed or not (wanted := lacking(self._held, slots)):
            return []
        if settles:
            self._settle_soon(wanted)
        if (held := self._entries.hold(pick(self._entry, wanted), pick(self._serial, wanted))) is None:
            fill(self._held, wanted, True)
            return []
        fill(self._held, compress(wanted, held), True)
        return lacking(self._held, wanted)

    def _kill(self, slots: Sequence[int]) -> None:
        """Remove these slots' blocks from the pool, unless they have gone already."""
        if self._is_closed:
            return
        self._hold(slots, settles=False)
        held = having(self._held, slots)
        scatter(self._serial, held, serials := list(map(DEAD.__or__, pick(self._serial, held))))
        scatter(self._tables.serial, entries := pick(self._entry, held), serials)
        self._dead.update(pick(self._entry, slots))
        self._unannounced += entries

    def _clear(self, slots: Sequence[int]) -> None:
        if bound := having(self._entry, slots):
            self._kill(bound)
            self._unbind(bound)
            if not self._has_lock:
                self.announce()
        super()._clear(slots)

    def _bind(self, slots: Sequence[int], entries: Sequence[int], serials: Sequence[int]) -> None:
        super()._bind(slots, entries, serials)
        if reserved := having(self._reservations, slots):
            self._settle_soon(reserved)

    def _unbind(self, slots: Sequence[int]) -> None:
        if not self._is_closed:
            fill(self._seat.claims, pick(self._entry, slots), 0)
        super()._unbind(slots)

    def _note_use(self, slots: Sequence[int], use: Use) -> None:
        if slots and not self._is_closed:
            entries, now_ns = pick(self._entry, slots), self._ages.now_ns()
            fill(self._tables.use, entries, use)
            fill(self._tables.used_ns, entries, now_ns)
            fill(self._used_ns, slots, now_ns)
            self._unannounced += entries
            self._settle_soon(())

    def announce(self) -> None:
        if self._unannounced and not self._is_closed:
            entries, self._unannounced = self._unannounced, []
            self._seat.announce(entries)

    def _settle_soon(self, slots: Sequence[int]) -> None:
        self._unsettled += slots
        if self._settling is None and not self._is_closed:
            self._settling = self._loop.call_soon(self._settle)

    def _settle(self) -> None:
        """Make this seat's claims what the pins call for, and announce all that has changed."""
        slots, self._unsettled, self._settling = having(self._entry, self._unsettled), [], None
        if self._is_closed:
            return
        free, reserved = lacking(self._pins, slots), having(self._reservations, slots)
        reserved = [slot for slot in reserved if self._pins[slot] == self._reservations[slot]]
        if idle := free + reserved:
            if dead := lacking(self.tags.scope, idle):
                self.drop(list(set(dead)))
                idle, reserved = having(self._entry, idle), having(self._entry, reserved)
            fill(self._held, idle, False)
            fill(self._seat.claims, entries := pick(self._entry, idle), 0)
            fill(self._seat.claims, pick(self._entry, reserved), RESERVED)
            self._unannounced += entries
        self.announce()

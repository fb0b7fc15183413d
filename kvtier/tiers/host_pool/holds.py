"""Holding a pool's blocks while this process uses them, and passing its uses and removals on to the pool.

The engine expects a block that it has looked up to stay until the next turn of the loop, and a pinned one for as long
as its pin. So `run` holds the entries that it finds, and each turn that has had such work ends by letting go of those
that nothing pins.
"""

import asyncio
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Protocol

from kvtier.columns import bump, column, extend, fill, having, lacking, pick, scatter
from kvtier.eviction.base import Policy
from kvtier.index.block_index import PENDING, STORED
from kvtier.index.history import MissCause
from kvtier.keys import Key
from kvtier.memory.buffers import Runs
from kvtier.runtime.clock import AgeClock
from kvtier.tiers.host_pool.entries import DEAD, PoolEntries
from kvtier.tiers.host_pool.replica import Replica, Use
from kvtier.tiers.host_pool.seat import RESERVED, Seat


class Driver(Protocol):
    """What the index needs of its tier."""

    @property
    def may_add_blocks(self) -> bool:
        """False until this process has applied every purge that the pool has recorded."""

    def hurry(self) -> None:
        """Learn that a call may be waiting for another process."""


class HoldingReplica(Replica):
    """A process's copy of the pool's index, with all that it does to the pool without the lock."""

    def __init__(self, entries: PoolEntries, seat: Seat, policy: Policy, ages: AgeClock, driver: Driver) -> None:
        self._reservations = column("I")
        self._driver, self._loop = driver, asyncio.get_running_loop()
        self._unsettled: list[int] = []  # slots whose claims may have to change
        self._unannounced: list[int] = []  # entries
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
            entries = pick(self._entry, lost)
            self._lose(lost)  # by slot, so that this loop ends whatever the shared tables say
            self.compare(entries)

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

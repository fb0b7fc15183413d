"""Requests' reservations of blocks in a tier in memory.

They order eviction before the tier's policy does. Blocks of finished conversations go first, and then unreserved ones.
Only when none of those is left is a reservation preempted: the newest waiting request's first, and running requests'
last. A `PINNED` reservation is never preempted.

A reservation is on keys, so it also covers a block that arrives later.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from kvtier.columns import having
from kvtier.index.block_index import BlockIndex
from kvtier.keys import Key


class ReservationLevel(IntEnum):
    """How firm a reservation is. The lowest level is preempted first."""

    QUEUED = 0
    RUNNING = 1
    PINNED = 2


@dataclass(eq=False, slots=True)
class Reservation:
    """One request's pins on some keys' slots."""

    slots: list[int]
    level: ReservationLevel


class Reservations:
    """All the reservations in one tier."""

    def __init__(self, blocks: BlockIndex) -> None:
        self._blocks = blocks
        self._by_level: list[dict[Reservation, None]] = [{} for _ in ReservationLevel]

    def take(self, keys: Sequence[Key], level: ReservationLevel) -> Reservation:
        reservation = Reservation(self._blocks.table.intern(keys), level)
        self._blocks.reserve(reservation.slots, 1)
        self._blocks.finished.difference_update(reservation.slots)
        self._by_level[level][reservation] = None
        self._count(reservation, 1)
        return reservation

    def release(self, reservation: Reservation) -> None:
        """End a reservation, unless it was preempted. Its blocks count as recent, but not as used again."""
        if reservation in self._by_level[reservation.level]:
            try:
                self._blocks.policy.renew(having(self._blocks.live, reservation.slots))
            finally:
                self._end(reservation)

    def preempt_one(self) -> bool:
        """End the weakest, newest reservation that has a block here. Return False if none may be ended."""
        live = self._blocks.live
        for reservations in self._by_level[: ReservationLevel.PINNED]:
            for reservation in reversed(reservations):
                if live[reservation.slots[0]] or having(live, reservation.slots):
                    self._end(reservation)
                    return True
        return False

    def _end(self, reservation: Reservation) -> None:
        del self._by_level[reservation.level][reservation]
        self._count(reservation, -1)
        self._blocks.reserve(reservation.slots, -1)

    def _count(self, reservation: Reservation, change: int) -> None:
        blocks = self._blocks
        if blocks.quotas is not None:
            blocks.quotas.reserve(reservation.slots, change)
        for slot in reservation.slots if reservation.level is ReservationLevel.PINNED else ():
            before = blocks.hard_pins.pop(slot, 0)
            if before + change:
                blocks.hard_pins[slot] = before + change
            if blocks.live[slot] and not (before and before + change):
                blocks.hard_pinned_bytes += change * blocks.costs([slot])[0]

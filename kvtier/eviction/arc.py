"""Adaptive replacement (Megiddo and Modha, FAST 2003), counted in bytes and applied to batches.

T1 holds blocks that one request used and T2 blocks that several did. B1 and B2 remember the keys that
left them. A block that comes back from B1 shows that T1 was too small, and one from B2 that T2 was. With
equal sizes and one block at a time, this is the published algorithm exactly.
"""

import math
import struct
from collections.abc import Sequence
from itertools import compress

from kvtier.columns import pick
from kvtier.eviction.base import EvictionView
from kvtier.eviction.queues import OUT, SAME, Queues, route

_T1, _T2, _B1, _B2 = 1, 2, 3, 4
_INSERTED, _USED, _EVICTED = route({0: _T1}, _T2), route({}, _T2), route({_T1: _B1, _T2: _B2})
_LESSONS = struct.Struct("<d")  # T1's target, as a share of the capacity


class Arc:
    """The `arc` policy."""

    def __init__(self, capacity_bytes: int, view: EvictionView) -> None:
        self._capacity = capacity_bytes
        self._queues, self._view = Queues(), view
        self.remembered = self._queues.where
        self._target = 0.0  # the bytes that T1 should hold
        self._keep_bytes = 0  # what T1 should keep while room is made for the coming batch

    def grow(self, extra: int) -> None:
        self._queues.grow(extra)

    def expect(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        homes, total = pick(self._queues.where, slots), self._queues.total
        for queue, cost in compress(zip(homes, costs, strict=True), homes) if any(homes) else ():
            if queue == _B1:
                self._target = min(self._target + cost * max(total[_B2] / total[_B1], 1), self._capacity)
            else:
                self._target = max(self._target - cost * max(total[_B1] / total[_B2], 1), 0)
        # What T1 would hold of this batch already, had it come block by block.
        arriving_bytes = sum(costs) - sum(compress(costs, homes)) - (0 if homes[-1] else costs[-1])
        # A block from B2 breaks a tie against T1.
        self._keep_bytes = (math.ceil(self._target) - 1 if homes[-1] == _B2 else int(self._target)) - arriving_bytes

    def evict(self, need_bytes: int) -> list[int]:
        return self._queues.evict(need_bytes, (_T1, _T2), self._keep_bytes, _EVICTED, *self._view)

    def insert(self, slots: Sequence[int], costs: Sequence[int]) -> list[int]:
        queues, total = self._queues, self._queues.total
        queues.push(slots, _INSERTED, costs)
        forgotten = queues.forget(_B1, total[_T1] + total[_B1] - self._capacity)
        return forgotten + queues.forget(_B2, sum(total) - 2 * self._capacity)

    def insert_sides(self, slots: Sequence[int], costs: Sequence[int], *, reused: bool) -> None:
        """The rows that lead to reused side blocks go to T2 with them. In T1 they would only take others' share."""
        queues, parents, rows = self._queues, self._view.parents, []
        queues.push(slots, _USED if reused else _INSERTED, costs)
        slot = parents[slots[-1]]
        while reused and queues.where[slot] == _T1:
            rows.append(slot)
            slot = parents[slot]
        queues.push(rows[::-1], _USED, None)

    def resize(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        self._queues.resize(slots, costs)

    def touch(self, slots: Sequence[int]) -> None:
        self._queues.push(slots, _USED, None)

    def renew(self, slots: Sequence[int]) -> None:
        self._queues.push(slots, SAME, None)

    def wake(self, slots: Sequence[int]) -> None:
        self._queues.wake(slots)

    def remove(self, slots: Sequence[int]) -> None:
        self._queues.push(slots, OUT, None)

    def retire(self, slots: Sequence[int]) -> None:
        self._queues.push(slots, _EVICTED, None)

    def reused(self, slots: Sequence[int]) -> list[bool]:
        return [queue == _T2 for queue in pick(self._queues.where, slots)]

    def lessons(self) -> bytes:
        return _LESSONS.pack(self._target / max(self._capacity, 1))

    def recall(self, lessons: bytes) -> None:
        if len(lessons) == _LESSONS.size and 0 <= (share := _LESSONS.unpack(lessons)[0]) <= 1:
            self._target = share * self._capacity

    def stats(self) -> dict[str, int]:
        total = self._queues.total
        return {
            "t1_bytes": total[_T1],
            "t2_bytes": total[_T2],
            "b1_bytes": total[_B1],
            "b2_bytes": total[_B2],
            "t1_target_bytes": round(self._target),
        }

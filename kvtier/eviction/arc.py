"""Adaptive replacement (Megiddo and Modha, FAST 2003), counted in bytes and applied to batches.

T1 holds blocks that one request used and T2 blocks that several did. B1 and B2 remember the keys that
left them. A block that comes back from B1 shows that T1 was too small, and one from B2 that T2 was. With
equal sizes and one block at a time, this is the published algorithm exactly.
"""

from collections.abc import Sequence

from kvtier.eviction.queues import Queues

_T1, _T2, _B1, _B2 = 1, 2, 3, 4
_GHOST_OF = {_T1: _B1, _T2: _B2}


class Arc:
    def __init__(self, capacity_bytes: int) -> None:
        self._capacity = capacity_bytes
        self._queues = Queues()
        self._target = 0.0  # the bytes that T1 should hold
        self._arriving = 0  # bytes of this batch that T1 would hold already, had it come block by block
        self._from_b2 = False

    def grow(self, extra: int) -> None:
        self._queues.grow(extra)

    def expect(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        where, total = self._queues.where, self._queues.total
        fresh = 0
        for slot, cost in zip(slots, costs, strict=True):
            queue = where[slot]
            if queue == _B1:
                self._target = min(self._target + cost * max(total[_B2] / total[_B1], 1), self._capacity)
            elif queue == _B2:
                self._target = max(self._target - cost * max(total[_B1] / total[_B2], 1), 0)
            else:
                fresh += cost
        last = where[slots[-1]]
        self._arriving = fresh if last else fresh - costs[-1]
        self._from_b2 = last == _B2

    def evict(self, holds: Sequence[int]) -> int:
        queues = self._queues
        recent = queues.total[_T1] + self._arriving
        over = recent > self._target or (recent == self._target and self._from_b2)
        for queue in (_T1, _T2) if over else (_T2, _T1):
            if victim := queues.oldest_free(queue, holds):
                queues.add(_GHOST_OF[queue], victim, queues.cost[victim])
                return victim
        return 0

    def insert(self, slots: Sequence[int], costs: Sequence[int]) -> list[int]:
        queues = self._queues
        where, total = queues.where, queues.total
        for slot, cost in zip(reversed(slots), reversed(costs), strict=True):
            queues.add(_T2 if where[slot] else _T1, slot, cost)
        forgotten = self._forget(_B1, total[_T1] + total[_B1] - self._capacity)
        return forgotten + self._forget(_B2, sum(total) - 2 * self._capacity)

    def touch(self, slots: Sequence[int]) -> None:
        self._queues.refresh(_T2, reversed(slots))

    def renew(self, slots: Sequence[int]) -> None:
        queues = self._queues
        for slot in reversed(slots):
            queues.add(queues.where[slot], slot, queues.cost[slot])

    def wake(self, slot: int) -> None:
        self._queues.wake(slot)

    def remove(self, slot: int) -> None:
        self._queues.remove(slot)

    def remembers(self, slot: int) -> bool:
        return self._queues.where[slot] != 0

    def reused(self, slots: Sequence[int]) -> list[bool]:
        where = self._queues.where
        return [where[slot] == _T2 for slot in slots]

    def stats(self) -> dict[str, int]:
        total = self._queues.total
        return {
            "t1_bytes": total[_T1],
            "t2_bytes": total[_T2],
            "b1_bytes": total[_B1],
            "b2_bytes": total[_B2],
            "t1_target_bytes": round(self._target),
        }

    def _forget(self, ghosts: int, excess_bytes: int) -> list[int]:
        queues = self._queues
        forgotten = []
        while excess_bytes > 0 and (slot := queues.oldest(ghosts)):
            excess_bytes -= queues.cost[slot]
            queues.remove(slot)
            forgotten.append(slot)
        return forgotten

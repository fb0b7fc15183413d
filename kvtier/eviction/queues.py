"""Recency queues, threaded through flat arrays so that a million blocks cost no Python objects."""

from array import array
from collections.abc import Iterable, Sequence

from kvtier.eviction.base import FIRST_SLOT


class Queues:
    """Circular lists, numbered from 1. Node `q` is the sentinel of queue `q`.

    A held block that reaches the old end is *parked*: unlinked, but still counted in its queue. It comes
    back at the old end when woken. So no search passes a block twice, and a head that waits for its tail
    goes right after it.
    """

    def __init__(self) -> None:
        self.where = array("B", bytes(FIRST_SLOT))
        self.cost = array("I", [0] * FIRST_SLOT)
        self.total = [0] * FIRST_SLOT
        self._newer = array("I", range(FIRST_SLOT))  # 0 for a slot that is not linked
        self._older = array("I", range(FIRST_SLOT))

    def grow(self, extra: int) -> None:
        for column in (self.where, self.cost, self._newer, self._older):
            column.frombytes(bytes(extra * column.itemsize))

    def add(self, queue: int, slot: int, cost: int) -> None:
        """Put a slot at the young end of `queue`, taking it from wherever it was."""
        if self.where[slot]:
            self.remove(slot)
        newer, older = self._newer, self._older
        youngest = older[queue]
        newer[youngest] = older[queue] = slot
        newer[slot] = queue
        older[slot] = youngest
        self.where[slot] = queue
        self.cost[slot] = cost
        self.total[queue] += cost

    def refresh(self, queue: int, slots: Iterable[int]) -> None:
        """Move slots to the young end of `queue`, the last one youngest."""
        for slot in slots:
            self.add(queue, slot, self.cost[slot])

    def remove(self, slot: int) -> None:
        self.total[self.where[slot]] -= self.cost[slot]
        self.where[slot] = 0
        newer, older = self._newer, self._older
        after = newer[slot]
        if after:
            before = older[after] = older[slot]
            newer[before] = after
            newer[slot] = 0

    def oldest(self, queue: int) -> int:
        slot = self._newer[queue]
        return 0 if slot == queue else slot

    def oldest_free(self, queue: int, holds: Sequence[int]) -> int:
        """Return the oldest slot without a hold, or 0, and park those before it."""
        newer = self._newer
        slot = newer[queue]
        while slot != queue and holds[slot]:
            after = newer[slot]
            newer[slot] = 0
            slot = after
        newer[queue] = slot
        self._older[slot] = queue
        return 0 if slot == queue else slot

    def wake(self, slot: int) -> None:
        newer, older = self._newer, self._older
        if not newer[slot] and (queue := self.where[slot]):
            after = newer[queue]
            newer[queue] = older[after] = slot
            newer[slot] = after
            older[slot] = queue

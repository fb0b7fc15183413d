"""Recency queues, threaded through flat arrays so that a million blocks cost no Python objects."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import compress

from kvtier.columns import FIRST_SLOT, Column, column, extend, pick, scatter
from kvtier.native import with_c_version

Route = bytes
"""For a slot in each queue, the queue that it goes to. Queue 0 is none."""


def route(to: Mapping[int, int], otherwise: int = 0) -> Route:
    return bytes(to.get(queue, otherwise) for queue in range(FIRST_SLOT))


OUT, SAME = route({}), bytes(range(FIRST_SLOT))


class Queues:
    """Circular lists, numbered from 1. Node `q` is the sentinel of queue `q`.

    A referenced block that reaches the old end is *parked*: unlinked, but still counted in its queue. It comes
    back at the old end when woken. So no search passes a block twice, and a head that waits for its tail
    goes right after it.
    """

    def __init__(self) -> None:
        self.where, self.cost = column("B"), column("I")
        self.total = column("Q")
        """The sum of the costs in each queue."""
        self._newer = array("I", range(FIRST_SLOT))  # 0 for a slot that is not linked
        self._older = array("I", range(FIRST_SLOT))

    def grow(self, extra: int) -> None:
        extend(extra, self.where, self.cost, self._newer, self._older)

    @with_c_version
    def push(self, slots: Sequence[int], route: Route, costs: Sequence[int] | None, /) -> None:
        """Move each slot to the young end of its next queue, the first one youngest. `costs` replace the old ones."""
        where, move = self.where, self._move
        for slot, cost in zip(slots[::-1], (costs or [self.cost[slot] for slot in slots])[::-1], strict=True):
            move(slot, route[where[slot]], cost)

    @with_c_version
    def wake(self, slots: Sequence[int], /) -> None:
        for slot in slots:
            self._wake(slot)

    @with_c_version
    def evict(
        self, need_bytes: int, order: tuple[int, int], keep_bytes: int, route: Route, refs: Column, parents: Column, /
    ) -> list[int]:
        """Send the oldest free slots on their route, as `Eviction.evict` says.

        They come from the first queue while that has more than `keep_bytes`, and then from the second. If that
        queue has no free slot, the other gives one.
        """
        victims = []
        while need_bytes > 0:
            chosen, other = order if self.total[order[0]] > keep_bytes else order[::-1]
            if not (victim := self._oldest_free(chosen, refs) or self._oldest_free(other, refs)):
                break
            victims.append(victim)
            need_bytes -= (cost := self.cost[victim])
            self._move(victim, route[self.where[victim]], cost)
            if parent := parents[victim]:
                refs[parent] -= 1
                if not refs[parent]:
                    self._wake(parent)
        return victims

    @with_c_version
    def forget(self, queue: int, excess_bytes: int, /) -> list[int]:
        """Take so much off the old end of a queue."""
        forgotten = []
        while excess_bytes > 0 and (slot := self._newer[queue]) != queue:
            excess_bytes -= self.cost[slot]
            self._move(slot, 0, 0)
            forgotten.append(slot)
        return forgotten

    def resize(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        """Replace the costs of some slots, which keep their places."""
        queues, old = pick(self.where, slots), pick(self.cost, slots)
        for queue in filter(None, set(queues)):
            is_here = list(map(queue.__eq__, queues))
            self.total[queue] += sum(compress(costs, is_here)) - sum(compress(old, is_here))
        scatter(self.cost, slots, costs)

    def _move(self, slot: int, queue: int, cost: int) -> None:
        newer, older = self._newer, self._older
        if left := self.where[slot]:
            self.total[left] -= self.cost[slot]
        if after := newer[slot]:
            before = older[after] = older[slot]
            newer[before] = after
            newer[slot] = 0
        self.where[slot] = queue
        if queue:
            youngest = older[queue]
            newer[youngest] = older[queue] = slot
            newer[slot], older[slot], self.cost[slot] = queue, youngest, cost
            self.total[queue] += cost

    def _oldest_free(self, queue: int, refs: Column) -> int:
        """Return the oldest slot without a reference, or 0, and park those before it."""
        newer = self._newer
        slot = newer[queue]
        while slot != queue and refs[slot]:
            after = newer[slot]
            newer[slot] = 0
            slot = after
        newer[queue] = slot
        self._older[slot] = queue
        return 0 if slot == queue else slot

    def _wake(self, slot: int) -> None:
        newer, older = self._newer, self._older
        if not newer[slot] and (queue := self.where[slot]):
            after = newer[queue]
            newer[queue] = older[after] = slot
            newer[slot], older[slot] = after, queue

"""A baseline policy for `kvtier simulate`: ARC's two queues with a fixed split, to show what ARC's adapting gains."""

from collections.abc import Sequence

from kvtier.columns import pick
from kvtier.eviction.base import EvictionView
from kvtier.eviction.lru import Lru
from kvtier.eviction.queues import OUT, SAME, route

_ONCE, _AGAIN = 1, 2
_INSERTED, _USED = route({}, _ONCE), route({}, _AGAIN)


class Dbl(Lru):
    """Two LRU queues: one for blocks that were used once, and one for blocks that were used again.

    The first queue is evicted from while it holds over half of the capacity. Unlike ARC, this policy does not remember
    evicted keys.
    """

    def __init__(self, capacity_bytes: int, view: EvictionView) -> None:
        super().__init__(capacity_bytes, view)
        self._half_bytes = capacity_bytes // 2
        self._arriving_bytes = 0

    def expect(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        self._arriving_bytes = sum(costs)

    def evict(self, need_bytes: int) -> list[int]:
        keep_bytes = self._half_bytes - self._arriving_bytes
        return self._queues.evict(need_bytes, (_ONCE, _AGAIN), keep_bytes, OUT, *self._view)

    def insert(self, slots: Sequence[int], costs: Sequence[int]) -> list[int]:
        self._queues.push(slots, _INSERTED, costs)
        return []

    def touch(self, slots: Sequence[int]) -> None:
        self._queues.push(slots, _USED, None)

    def renew(self, slots: Sequence[int]) -> None:
        self._queues.push(slots, SAME, None)

    def reused(self, slots: Sequence[int]) -> list[bool]:
        return [queue == _AGAIN for queue in pick(self._queues.where, slots)]

"""Least recently used, tail first."""

from collections.abc import Sequence

from kvtier.eviction.queues import Queues

_RESIDENT = 1


class Lru:
    def __init__(self, capacity_bytes: int) -> None:
        self._queues = Queues()

    def grow(self, extra: int) -> None:
        self._queues.grow(extra)

    def expect(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        """LRU's choice does not depend on what is coming."""

    def evict(self, holds: Sequence[int]) -> int:
        victim = self._queues.oldest_free(_RESIDENT, holds)
        if victim:
            self._queues.remove(victim)
        return victim

    def insert(self, slots: Sequence[int], costs: Sequence[int]) -> list[int]:
        for slot, cost in zip(reversed(slots), reversed(costs), strict=True):
            self._queues.add(_RESIDENT, slot, cost)
        return []

    def touch(self, slots: Sequence[int]) -> None:
        self._queues.refresh(_RESIDENT, reversed(slots))

    renew = touch

    def wake(self, slot: int) -> None:
        self._queues.wake(slot)

    def remove(self, slot: int) -> None:
        self._queues.remove(slot)

    def remembers(self, slot: int) -> bool:
        return self._queues.where[slot] != 0

    def reused(self, slots: Sequence[int]) -> list[bool]:
        """LRU keeps no count."""
        return [False] * len(slots)

    def stats(self) -> dict[str, int]:
        return {}

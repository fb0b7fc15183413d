"""Least recently used, tail first."""

from collections.abc import Sequence

from kvtier.eviction.base import EvictionView
from kvtier.eviction.queues import OUT, Queues, route

_RESIDENT = 1
_IN = route({}, _RESIDENT)


class Lru:
    """The `lru` policy."""

    def __init__(self, capacity_bytes: int, view: EvictionView) -> None:
        self._queues, self._view = Queues(), view
        self.remembered = self._queues.where

    def grow(self, extra: int) -> None:
        self._queues.grow(extra)

    def expect(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        """LRU's choice does not depend on what is coming."""

    def evict(self, need_bytes: int) -> list[int]:
        return self._queues.evict(need_bytes, (_RESIDENT, _RESIDENT), 0, OUT, *self._view)

    def insert(self, slots: Sequence[int], costs: Sequence[int]) -> list[int]:
        self._queues.push(slots, _IN, costs)
        return []

    def insert_sides(self, slots: Sequence[int], costs: Sequence[int], *, reused: bool) -> None:
        self.insert(slots, costs)

    def resize(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        self._queues.resize(slots, costs)

    def touch(self, slots: Sequence[int]) -> None:
        self._queues.push(slots, _IN, None)

    renew = touch

    def wake(self, slots: Sequence[int]) -> None:
        self._queues.wake(slots)

    def remove(self, slots: Sequence[int]) -> None:
        self._queues.push(slots, OUT, None)

    retire = remove

    def reused(self, slots: Sequence[int]) -> list[bool]:
        """LRU keeps no count."""
        return [False] * len(slots)

    def lessons(self) -> bytes:
        return b""

    def recall(self, lessons: bytes) -> None:
        """LRU learns nothing."""

    def stats(self) -> dict[str, int]:
        return {}

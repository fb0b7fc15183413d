"""One link's queue: priorities, and a bound on the bytes in flight."""

from collections import OrderedDict
from dataclasses import dataclass
from enum import IntEnum
from typing import Generic, TypeVar

T = TypeVar("T")

_MOST_PASSES = 8  # how many more urgent moves may overtake a waiting one


class Priority(IntEnum):
    WAITED = 0
    """A caller is waiting for it."""
    BACKGROUND = 1
    RECLAIM = 2


@dataclass(eq=False, slots=True)
class Move(Generic[T]):
    size_bytes: int
    priority: Priority
    ticket: T
    """The driver's own handle on the move."""


class Link(Generic[T]):
    """Moves start by priority, then in order. One that exceeds the bound by itself runs alone."""

    def __init__(self, bound_bytes: int) -> None:
        self.bound_bytes = bound_bytes
        self.in_flight_bytes = 0
        self.queued_bytes = 0
        self._queues: list[OrderedDict[Move[T], None]] = [OrderedDict() for _ in Priority]
        self._passed = [0] * len(Priority)

    def try_start(self, size_bytes: int) -> bool:
        """Start a move without queueing it, if none waits and there is room."""
        if self.queued_bytes or not self._fits(size_bytes):
            return False
        self.in_flight_bytes += size_bytes
        return True

    def submit(self, move: Move[T]) -> None:
        self._queues[move.priority][move] = None
        self.queued_bytes += move.size_bytes

    def withdraw(self, move: Move[T]) -> None:
        """Take back a move, whether it is still queued or was started."""
        if move in self._queues[move.priority]:
            self._dequeue(move)
        else:
            self.finish(move.size_bytes)

    def finish(self, size_bytes: int) -> None:
        self.in_flight_bytes -= size_bytes

    def next_batch(self) -> list[Move[T]]:
        """Return the moves that may start now, most urgent first."""
        batch = []
        while self.queued_bytes:
            waiting = [priority for priority in Priority if self._queues[priority]]
            chosen = next((p for p in waiting if self._passed[p] >= _MOST_PASSES), waiting[0])
            move = next(iter(self._queues[chosen]))
            if not self._fits(move.size_bytes):
                break
            for priority in waiting:
                self._passed[priority] += priority > chosen
            self._passed[chosen] = 0
            self._dequeue(move)
            self.in_flight_bytes += move.size_bytes
            batch.append(move)
        return batch

    def _dequeue(self, move: Move[T]) -> None:
        del self._queues[move.priority][move]
        self.queued_bytes -= move.size_bytes

    def _fits(self, size_bytes: int) -> bool:
        return not self.in_flight_bytes or self.in_flight_bytes + size_bytes <= self.bound_bytes

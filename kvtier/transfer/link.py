"""One link's queue: priorities, fair shares, a byte rate and a bound on the bytes in flight."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from kvtier.transfer.fair import FairQueue
from kvtier.transfer.flow import Flow, Move, Priority
from kvtier.transfer.meter import LinkMeter
from kvtier.transfer.window import InFlightWindow

T = TypeVar("T")

SLICE_S = 0.05
"""Under a rate, a move should take no longer than this. It is also how far a link may catch up after a pause."""

_MAX_OVERTAKES = 8  # how many more urgent moves may overtake a waiting one
_MAX_THROTTLED_OVERTAKES = 64


class Link(Generic[T]):
    """Decides when each move on one path may start. A move that is larger than the window runs alone."""

    def __init__(
        self, window: InFlightWindow, rate: int | None = None, *, yields_to: "Link[Any] | None" = None
    ) -> None:
        """`rate` is in bytes a second. While the link that this one `yields_to` is busy, its window is narrow."""
        self.window, self.rate = window, rate
        self.throttled = False
        """Set under overload. Moves that no caller waits for then get less."""
        self.meter = LinkMeter()
        self.in_flight_bytes = self.queued_bytes = 0
        self.paid_until_s = -math.inf
        """When the rate lets the next move start."""
        self._yields_to = yields_to
        self._queues: list[FairQueue[T]] = [FairQueue() for _ in Priority]
        self._overtaken = [0] * len(Priority)
        self._only_flow: Flow | None = None  # unless another has come since the link was last idle

    def slice_bytes(self, max_bytes: int) -> int:
        return max_bytes if self.rate is None else min(max_bytes, int(self.rate * SLICE_S))

    def try_start(self, move: Move[T], now_s: float) -> bool:
        """Start a move without queueing it, if none waits and there is room."""
        if self.queued_bytes or not self._may_start(move, now_s):
            return False
        self._arrive(move, now_s)
        self._start(move, now_s)
        return True

    def submit(self, move: Move[T], now_s: float) -> None:
        self._arrive(move, now_s)
        self._queues[move.priority].push(move)
        self._count_queued(move, 1, now_s)

    def next_batch(self, now_s: float) -> list[Move[T]]:
        """Return the moves that may start now, most urgent first, within the link's budget."""
        batch, overtaken = [], self._overtaken
        max_overtakes = _MAX_THROTTLED_OVERTAKES if self.throttled else _MAX_OVERTAKES
        while self.queued_bytes:
            waiting = [priority for priority, queue in enumerate(self._queues) if queue]
            chosen = next((priority for priority in waiting if overtaken[priority] >= max_overtakes), waiting[0])
            move = self._queues[chosen].peek()
            if not self._may_start(move, now_s):
                break
            for priority in waiting:
                overtaken[priority] += priority > chosen
            overtaken[chosen] = 0
            self._queues[chosen].pop()
            self._count_queued(move, -1, now_s)
            self._start(move, now_s)
            batch.append(move)
        return batch

    def finish(self, move: Move[T], now_s: float) -> None:
        """End a move, whether it was started or is still queued."""
        if move.started:
            self.in_flight_bytes -= move.size_bytes
            self.window.in_flight_bytes -= move.size_bytes
            self.meter.finished(move, now_s)
        else:
            self._queues[move.priority].withdraw(move)
            self._count_queued(move, -1, now_s)

    def charge(self, size_bytes: int, now_s: float) -> None:
        """Count bytes against the rate."""
        if self.rate is not None:
            self.paid_until_s = max(self.paid_until_s, now_s - SLICE_S) + size_bytes / self.rate

    def recall(self, flow: Flow, now_s: float) -> list[Move[T]]:
        """Take a flow's moves out of the queue, to submit them again when its priority has changed."""
        moves = self._queues[flow.priority].extract(flow)
        for move in moves:
            self._count_queued(move, -1, now_s)
        return moves

    def estimate_s(self, size_bytes: int, tenant: bytes, announced: Mapping[Flow, int], now_s: float) -> float:
        """Return how long a new waited flow would take, with its fair share.

        It competes with the flows in the queue, and with those that have `announced` their bytes for this link.
        """
        rivals = {flow: flow.size_bytes for flow in self._queues[Priority.WAITED].flows()} | dict(announced)
        own_bytes, others = size_bytes, Counter[bytes]()
        for flow, rival_bytes in rivals.items():
            if flow.tenant == tenant:
                own_bytes += min(rival_bytes, size_bytes)
            else:
                others[flow.tenant] += rival_bytes
        ahead_bytes = self.in_flight_bytes + sum(min(total, own_bytes) for total in others.values())
        pace_s = max(self.meter.seconds_per_byte(size_bytes, now_s), 1 / self.rate if self.rate else 0.0)
        return (own_bytes + ahead_bytes) * pace_s

    def _arrive(self, move: Move[T], now_s: float) -> None:
        move.priority, move.queued_s = move.flow.priority, now_s
        if not (self.in_flight_bytes or self.queued_bytes):
            self._only_flow = move.flow
        elif move.flow is not self._only_flow:
            self._only_flow = None
        if self.window.in_flight_bytes and self._yields_to is None and move.priority is Priority.WAITED:
            self.window.notice(move.flow, now_s)

    def _may_start(self, move: Move[T], now_s: float) -> bool:
        if now_s < self.paid_until_s:
            return False
        if not self.in_flight_bytes:
            return True
        limit_bytes = self.window.limit_bytes(move.flow, now_s)
        if self._yields_to is not None and self._yields_to.in_flight_bytes:
            limit_bytes = 0 if self.throttled else self.window.narrowest_bytes
        total_bytes = self.in_flight_bytes + move.size_bytes
        return total_bytes <= limit_bytes and (total_bytes <= move.window_bytes or move.flow is not self._only_flow)

    def _start(self, move: Move[T], now_s: float) -> None:
        move.started = True
        self.meter.started(move, now_s, was_idle=not self.in_flight_bytes)
        self.in_flight_bytes += move.size_bytes
        self.window.in_flight_bytes += move.size_bytes
        if self.rate is not None:
            self.charge(move.size_bytes, now_s)

    def _count_queued(self, move: Move[T], sign: int, now_s: float) -> None:
        self.queued_bytes += sign * move.size_bytes
        if move.priority is Priority.WAITED:
            self.meter.count_waiters(sign, now_s)

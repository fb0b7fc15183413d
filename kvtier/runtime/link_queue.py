"""Driving a `Link` on the event loop."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import groupby
from operator import attrgetter
from types import TracebackType
from typing import Any, Self

from kvtier.runtime import clock
from kvtier.transfer.flow import Flow, Move
from kvtier.transfer.link import Link
from kvtier.transfer.window import InFlightWindow

Start = Callable[[int], None]
"""Called with how many more of its owner's moves may start."""
Permit = Move[Start]

_TIMER_RESOLUTION_S = 0.001


class LinkQueue:
    """Where moves wait for a link. Put `async with queue.turn(...)` around a move, or `submit` it with a callback."""

    def __init__(self, link: Link[Start]) -> None:
        self.link = link
        self._timer: asyncio.TimerHandle | None = None

    @classmethod
    def of(cls, bound_bytes: int) -> Self:
        """Return a queue that lets at most so many bytes in at a time."""
        return cls(Link(InFlightWindow(bound_bytes)))

    def turn(self, size_bytes: int, flow: Flow) -> "_Entered":
        return _Entered(self, size_bytes, flow)

    def try_enter(self, size_bytes: int, flow: Flow) -> Permit | None:
        turn: Permit = Move(size_bytes, flow, _nobody)
        return turn if self.link.try_start(turn, clock.now_s()) else None

    async def enter(self, size_bytes: int, flow: Flow) -> Permit:
        if turn := self.try_enter(size_bytes, flow):
            return turn
        started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        turn = Move(size_bytes, flow, lambda _: None if started.done() else started.set_result(None))
        self.submit([turn])
        try:
            await started
        except BaseException:
            self.leave([turn])
            raise
        return turn

    def submit(self, turns: Sequence[Permit]) -> None:
        now_s = clock.now_s()
        for turn in turns:
            self.link.submit(turn, now_s)
        self.start_next()

    def leave(self, turns: Sequence[Permit]) -> None:
        now_s = clock.now_s()
        for turn in turns:
            self.link.finish(turn, now_s)
        if self.link.queued_bytes:
            self.start_next()

    def start_next(self) -> None:
        link = self.link
        if not link.queued_bytes:
            return
        now_s = clock.now_s()
        for start, turns in groupby(link.next_batch(now_s), attrgetter("ticket")):
            start(len(list(turns)))
        if link.queued_bytes and link.paid_until_s > now_s and self._timer is None:
            delay_s = max(link.paid_until_s - now_s, _TIMER_RESOLUTION_S)
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._on_time)

    @contextmanager
    def awaited(self) -> Iterator[None]:
        """Surround a caller's wait for this link's background moves, so that it counts as saturation."""
        self.link.meter.count_waiters(1, clock.now_s())
        try:
            yield
        finally:
            self.link.meter.count_waiters(-1, clock.now_s())

    def stats(self) -> dict[str, Any]:
        link, now_s = self.link, clock.now_s()
        return {
            "in_flight_bytes": link.in_flight_bytes,
            "queued_bytes": link.queued_bytes,
            "window_bytes": link.window.width_bytes(now_s),
            "rate_bytes_per_s": link.rate,
            "moved_bytes": link.meter.moved_bytes,
            "saturated_s": link.meter.waited_s(now_s),
            "classes": [label._asdict() | asdict(traffic) for label, traffic in link.meter.traffic.copy().items()],
        }

    def _on_time(self) -> None:
        self._timer = None
        self.start_next()


class _Entered:
    """The context manager of `LinkQueue.turn`."""

    __slots__ = ("_flow", "_queue", "_size_bytes", "_turn")

    def __init__(self, queue: LinkQueue, size_bytes: int, flow: Flow) -> None:
        self._queue, self._size_bytes, self._flow = queue, size_bytes, flow

    async def __aenter__(self) -> None:
        self._turn = await self._queue.enter(self._size_bytes, self._flow)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._queue.leave([self._turn])


def _nobody(count: int) -> None:
    """A move that starts at once has nobody to tell."""

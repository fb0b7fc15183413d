"""Requests to a server or a cluster, behind a circuit breaker.

- A failed connection, or a request that is unanswered for `shared.timeout`, takes the server out of service. Requests
  then fail at once, and a new client is tried at growing intervals. `Cluster` does the same for each primary.
- Each kind of request has a *lane* of its own, so that a lookup never queues behind payloads.
- Waiting is measured in ticks of a timer, and not by the clock, so a stalled event loop is not blamed on the server.
- A request is a task of its own. It is cancelled only when its client is dropped, since a cancel costs a connection.
"""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar

from kvtier.errors import KVTierError
from kvtier.runtime import clock
from kvtier.runtime.shutdown import start_task
from kvtier.runtime.waiting import Tasks
from kvtier.settings.url import Address
from kvtier.tiers.shared.valkey.client import ValkeyClient
from kvtier.tiers.shared.valkey.replies import Command, Refusal, Unavailable, probe_delays_s

T = TypeVar("T")
Lane = Literal["lookup", "log", "read", "write", "erase"]

_LANE_WIDTH = 8  # the requests at once in each lane, and so its connections to each primary
_QUERY_LANES = ("lookup", "log")
_TICKS, _STALLED_TICKS, _LAGGING_TICKS = 30, 12, 3  # `shared.timeout` is 30 ticks
_SLOW_ANSWERS = 2  # so many slow answers in a row make the server slow, so that a single pause does not
_LATE_TICK = 1 / 8  # what a tick counts for if it fires late, since the event loop may then be at fault
_MIN_CONNECT_S = 2.0
_STABLE_S = 10.0  # after so long in service, the next outage starts again with the shortest interval
_CLOSE_TIMEOUT_S = 1.0

log = logging.getLogger("kvtier")


class Server:
    """The shared tier's server or cluster: its present client, its health, and the requests in flight."""

    def __init__(
        self,
        address: Address,
        timeout_s: float,
        on_connect: Callable[[], Awaitable[None]],
        on_change: Callable[[], None],
    ) -> None:
        """`on_connect` makes each new client's first requests. `on_change` is called when `in_service` has changed."""
        self.address, self.tasks = address, Tasks()
        self.client: ValkeyClient | None = None
        self.in_service = False
        self.outages = self.requests = 0
        self.primaries_down: dict[str, str] = {}
        """The primaries that are down while their cluster is in service, each with the cause."""
        self.out_since_s, self.has_hung = 0.0, False
        """When the latest outage began, and whether requests had been waiting for long by then."""
        self._timeout_s, self._on_connect, self._on_change = timeout_s, on_connect, on_change
        self._loop = asyncio.get_running_loop()
        self._seeds = deque(address.seeds)
        self._lanes: dict[Lane, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_LANE_WIDTH))
        self._running: dict[asyncio.Task[Any], float] = {}  # each with the tick at which it was sent
        self._queries: dict[asyncio.Task[Any], float] = {}  # each with the tick at which it was queued
        self._ticks, self._slow_answers = 0.0, 0
        self._lag: asyncio.Future[None] = self._loop.create_future()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._probe_delays_s, self._back_s = probe_delays_s(), 0.0
        self._warned: set[object] = set()
        self._closed = False

    async def open(self) -> None:
        """Connect. An unreachable server is an outage and not an error, so that a fleet can start while it is down."""
        why = ""
        for _ in self.address.seeds:
            try:
                return await self._connect()
            except Unavailable as error:
                why = str(error)
        return self._report_outage(why)

    @property
    def lag(self) -> asyncio.Future[None]:
        """A future that is done while a query has waited a tenth of `shared.timeout`, or the latest ones all did."""
        return self._lag

    @property
    def is_slow(self) -> bool:
        """Whether the server's delay is more than a short pause."""
        return self._slow_answers >= _SLOW_ANSWERS or self._longest_ticks(self._running) >= _STALLED_TICKS

    def send(self, lane: Lane, work: Callable[[ValkeyClient], Awaitable[T]]) -> asyncio.Task[T | None]:
        """Start a request. Await it behind a shield. Its result is None if the server is out of service."""
        task = self.tasks.spawn(self._send(lane, work))
        if lane in _QUERY_LANES:
            self._queries[task] = self._ticks
            task.add_done_callback(self._answered)
        return task

    async def call(self, lane: Lane, work: Callable[[ValkeyClient], Awaitable[T]]) -> T:
        task = self.send(lane, work)
        try:
            result = await asyncio.shield(task)
        except asyncio.CancelledError:
            if task not in self._running:  # a request that is still queued can be cancelled for free
                task.cancel()
            raise
        if result is None:
            raise Unavailable("it does not answer")
        return result

    async def run(self, lane: Lane, commands: Sequence[Command]) -> list[Any]:
        """Run commands on the purge log."""
        return await self.call(lane, lambda client: client.run(commands)) if commands else []

    async def unlink(self, names: Sequence[bytes]) -> int | Refusal:
        return await self.call("erase", lambda client: client.unlink(names)) if names else 0

    def warn_once(self, refusal: Refusal) -> None:
        # A primary that is down has a warning of its own.
        if refusal not in self._warned and refusal is not Refusal.DOWN:
            self._warned.add(refusal)
            log.warning("The shared tier at %s refuses blocks: %s. %s", self.address, refusal.cause, refusal.advice)

    def trip(self, why: str) -> None:
        """Take the server out of service, and drop its client."""
        was_in_service, self.in_service = self.in_service, False
        if was_in_service:
            self.out_since_s, self.has_hung = clock.now_s(), self._longest_ticks(self._running) >= _TICKS
        self._drop_client()
        if was_in_service and not self._closed:
            if clock.now_s() - self._back_s > _STABLE_S:
                self._probe_delays_s = probe_delays_s()
            self._report_outage(why)
            self._on_change()

    async def close(self) -> None:
        self._closed, self.in_service = True, False
        for timer in self._timers.values():
            timer.cancel()
        client, self.client = self.client, None
        await self.tasks.stop(_CLOSE_TIMEOUT_S)
        if client is not None:
            with suppress(TimeoutError):
                await asyncio.wait_for(start_task(client.close()), _CLOSE_TIMEOUT_S)

    async def _send(self, lane: Lane, work: Callable[[ValkeyClient], Awaitable[T]]) -> T | None:
        client, task = self.client, asyncio.current_task()
        assert task is not None
        async with self._lanes[lane]:
            if client is None or client is not self.client:
                return None
            self.requests += 1
            self._running[task] = self._ticks
            if "tick" not in self._timers:
                self._tick_later()
            try:
                return await work(client)
            except Unavailable as error:
                if client is self.client:
                    self.trip(str(error))
            except asyncio.CancelledError:
                if client is self.client:
                    raise
            finally:
                self._running.pop(task, None)
        return None

    def _answered(self, task: asyncio.Task[Any]) -> None:
        if self._ticks - self._queries.pop(task) >= _LAGGING_TICKS:
            self._slow_answers += 1
        elif not task.cancelled():
            self._slow_answers = 0
        self._update_lag()

    def _update_lag(self) -> None:
        lags = self._slow_answers >= _SLOW_ANSWERS or self._longest_ticks(self._queries) >= _LAGGING_TICKS
        if lags and not self._lag.done():
            self._lag.set_result(None)
        elif self._lag.done() and not lags:
            self._lag = self._loop.create_future()

    def _longest_ticks(self, since: dict[asyncio.Task[Any], float]) -> float:
        return self._ticks - next(iter(since.values()), self._ticks)

    def _tick_later(self) -> None:
        period_s = self._timeout_s / _TICKS
        self._later("tick", period_s, self._tick, clock.now_s() + 1.5 * period_s)

    def _tick(self, late_s: float) -> None:
        del self._timers["tick"]
        self._ticks += (step := 1 if clock.now_s() < late_s else _LATE_TICK)
        self._update_lag()
        if self.client is not None and self.client.cluster is not None:
            self.client.cluster.tick(step, _TICKS)
        elif self._longest_ticks(self._running) > _TICKS:
            self.trip(f"it has left a request unanswered for {self._timeout_s:g} s")
        if self._running:
            self._tick_later()

    def _drop_client(self) -> None:
        client, self.client = self.client, None
        running, self._running, self.primaries_down = self._running, {}, {}
        for task in running.keys() - {asyncio.current_task()}:
            task.cancel()
        if client is not None:
            self._seeds = deque(dict.fromkeys([*client.nodes, *self.address.seeds]))
            self.tasks.spawn(client.close())

    async def _connect(self) -> None:
        seed, timeout_s = self._seeds[0], max(self._timeout_s, _MIN_CONNECT_S)
        self._seeds.rotate(-1)
        try:
            async with asyncio.timeout(timeout_s):
                self.client = await ValkeyClient.connect(self.address, seed, timeout_s, self._report_primaries)
        except TimeoutError:
            raise Unavailable(f"it has not answered for {timeout_s:g} s") from None
        try:
            await self._on_connect()
            if self.client is None:
                raise Unavailable("it does not answer")
        except (Unavailable, KVTierError):
            self._drop_client()
            raise
        self.in_service, self._back_s = True, clock.now_s()
        self._report_primaries()

    def _report_primaries(self) -> None:
        if not self.in_service or self.client is None or self.client.cluster is None:
            return
        before, self.primaries_down = self.primaries_down, self.client.cluster.down
        for name in self.primaries_down.keys() - before:
            message = "The shared tier's primary at %s is down: %s. Its blocks miss until it is back or replaced."
            log.warning(message, name, self.primaries_down[name])
        for name in before.keys() - self.primaries_down:
            log.warning("The shared tier's primary at %s is back, or has been replaced.", name)

    async def _probe(self) -> None:
        try:
            await self._connect()
        except (Unavailable, KVTierError) as error:
            if isinstance(error, KVTierError) and str(error) not in self._warned:
                self._warned.add(str(error))
                log.warning("The shared tier stays out of service. %s", error)
            self._probe_later()
        else:
            self._warned.clear()
            log.warning("The shared tier at %s is back in service.", self.address)
            self._on_change()

    def _report_outage(self, why: str) -> None:
        self.outages += 1
        message = (
            "The shared tier at %s is out of service: %s. The other tiers go on, and it is probed until it answers."
        )
        log.warning(message, self.address, why)
        self._probe_later()

    def _probe_later(self) -> None:
        self._later("probe", next(self._probe_delays_s), lambda: self.tasks.spawn(self._probe()))

    def _later(self, name: str, delay_s: float, work: Callable[..., object], *arguments: object) -> None:
        if not self._closed:
            self._timers[name] = self._loop.call_later(delay_s, work, *arguments)

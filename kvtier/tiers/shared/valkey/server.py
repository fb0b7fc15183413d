"""Requests to a server or a cluster, which is taken out of service when it fails or hangs, and put back."""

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
Lane = Literal["ask", "log", "read", "write", "erase"]

_LANE_WIDTH = 8  # requests at once, and so connections to a primary. Questions never queue behind payloads
_QUESTIONS = ("ask", "log")
_LOOKS, _STALLED_LOOKS, _LAGGING_LOOKS = 30, 12, 3  # in `shared.timeout`
_SLOW_ANSWERS = 2  # in a row, so that one pause changes nothing
_LATE_LOOK = 1 / 8  # what a look counts for when the loop was busy, and so may be to blame itself
_MIN_CONNECT_S = 2.0
_FORGIVEN_S = 10.0
_CLOSE_TIMEOUT_S = 1.0

log = logging.getLogger("kvtier")


class Server:
    """A request is a task of its own, and is cancelled only with its client: that costs a connection."""

    def __init__(self, address: Address, timeout_s: float, greet: Callable[[], Awaitable[None]]) -> None:
        """`greet` makes the first requests of each new client, before it goes into service."""
        self.address, self.tasks = address, Tasks()
        self.client: ValkeyClient | None = None
        self.in_service = False
        self.outages = self.requests = 0
        self.primaries_down: dict[str, str] = {}
        """Of a cluster that is in service, with the cause for each."""
        self.out_since_s, self.has_hung = 0.0, False
        """When the latest outage began, and whether requests had been waiting for long by then."""
        self.on_change: list[Callable[[], None]] = []
        self._timeout_s, self._greet = timeout_s, greet
        self._loop = asyncio.get_running_loop()
        self._seeds = deque(address.seeds)
        self._lanes: dict[Lane, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_LANE_WIDTH))
        self._running: dict[asyncio.Task[Any], float] = {}  # with the look at which each began
        self._questions: dict[asyncio.Task[Any], float] = {}  # with the look at which each was asked
        self._looks, self._slow_answers = 0.0, 0
        self._lag: asyncio.Future[None] = self._loop.create_future()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._probe_delays_s, self._back_s = probe_delays_s(), 0.0
        self._told: set[object] = set()
        self._closed = False

    async def open(self) -> None:
        """A server that cannot be reached is no error, or a fleet could not start while it is down."""
        why = ""
        for _ in self.address.seeds:
            try:
                return await self._connect()
            except Unavailable as error:
                why = str(error)
        return self._report_outage(why)

    @property
    def lag(self) -> asyncio.Future[None]:
        """Done while a question has waited for a tenth of `shared.timeout`, or the latest ones did."""
        return self._lag

    @property
    def is_slow(self) -> bool:
        """Whether it is more than a pause."""
        return self._slow_answers >= _SLOW_ANSWERS or self._longest_looks(self._running) >= _STALLED_LOOKS

    def send(self, lane: Lane, work: Callable[[ValkeyClient], Awaitable[T]]) -> asyncio.Task[T | None]:
        """The result is None if the server is out of service. Wait for it behind a shield."""
        task = self.tasks.spawn(self._send(lane, work))
        if lane in _QUESTIONS:
            self._questions[task] = self._looks
            task.add_done_callback(self._answered)
        return task

    async def call(self, lane: Lane, work: Callable[[ValkeyClient], Awaitable[T]]) -> T:
        task = self.send(lane, work)
        try:
            result = await asyncio.shield(task)
        except asyncio.CancelledError:
            if task not in self._running:  # it is still in the queue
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
        if refusal not in self._told and refusal is not Refusal.DOWN:  # that has a warning of its own
            self._told.add(refusal)
            log.warning("The shared tier at %s refuses blocks: %s. %s", self.address, refusal.cause, refusal.advice)

    def trip(self, why: str) -> None:
        was_in_service, self.in_service = self.in_service, False
        if was_in_service:
            self.out_since_s, self.has_hung = clock.now_s(), self._longest_looks(self._running) >= _LOOKS
        self._let_go()
        if was_in_service and not self._closed:
            if clock.now_s() - self._back_s > _FORGIVEN_S:
                self._probe_delays_s = probe_delays_s()
            self._report_outage(why)
            self._tell()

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
            self._running[task] = self._looks
            if "look" not in self._timers:
                self._look_later()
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
        if self._looks - self._questions.pop(task) >= _LAGGING_LOOKS:
            self._slow_answers += 1
        elif not task.cancelled():
            self._slow_answers = 0
        self._judge_lag()

    def _judge_lag(self) -> None:
        lags = self._slow_answers >= _SLOW_ANSWERS or self._longest_looks(self._questions) >= _LAGGING_LOOKS
        if lags and not self._lag.done():
            self._lag.set_result(None)
        elif self._lag.done() and not lags:
            self._lag = self._loop.create_future()

    def _longest_looks(self, since: dict[asyncio.Task[Any], float]) -> float:
        return self._looks - next(iter(since.values()), self._looks)

    def _look_later(self) -> None:
        period_s = self._timeout_s / _LOOKS
        self._later("look", period_s, self._look, clock.now_s() + 1.5 * period_s)

    def _look(self, late_s: float) -> None:
        del self._timers["look"]
        self._looks += (step := 1 if clock.now_s() < late_s else _LATE_LOOK)
        self._judge_lag()
        if self.client is not None and self.client.cluster is not None:
            self.client.cluster.tick(step, _LOOKS)
        elif self._longest_looks(self._running) > _LOOKS:
            self.trip(f"it has left a request unanswered for {self._timeout_s:g} s")
        if self._running:
            self._look_later()

    def _let_go(self) -> None:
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
                self.client = await ValkeyClient.connect(self.address, seed, timeout_s)
        except TimeoutError:
            raise Unavailable(f"it has not answered for {timeout_s:g} s") from None
        try:
            await self._greet()
            if self.client is None:
                raise Unavailable("it does not answer")
        except (Unavailable, KVTierError):
            self._let_go()
            raise
        self.in_service, self._back_s = True, clock.now_s()
        if self.client.cluster is not None:
            self.client.cluster.on_change = self._report_primaries
            self._report_primaries()

    def _report_primaries(self) -> None:
        if not self.in_service or self.client is None or self.client.cluster is None:
            return
        before, self.primaries_down = self.primaries_down, self.client.cluster.down
        for name in self.primaries_down.keys() - before:
            words = "The shared tier's primary at %s is down: %s. Its blocks miss until it is back or replaced."
            log.warning(words, name, self.primaries_down[name])
        for name in before.keys() - self.primaries_down:
            log.warning("The shared tier's primary at %s is back, or has been replaced.", name)

    async def _probe(self) -> None:
        try:
            await self._connect()
        except (Unavailable, KVTierError) as error:
            if isinstance(error, KVTierError) and str(error) not in self._told:
                self._told.add(str(error))
                log.warning("The shared tier stays out of service. %s", error)
            self._probe_later()
        else:
            self._told.clear()
            log.warning("The shared tier at %s is back in service.", self.address)
            self._tell()

    def _report_outage(self, why: str) -> None:
        self.outages += 1
        words = "The shared tier at %s is out of service: %s. The other tiers go on, and it is probed until it answers."
        log.warning(words, self.address, why)
        self._probe_later()

    def _probe_later(self) -> None:
        self._later("probe", next(self._probe_delays_s), lambda: self.tasks.spawn(self._probe()))

    def _tell(self) -> None:
        for tell in self.on_change:
            tell()

    def _later(self, name: str, delay_s: float, work: Callable[..., object], *arguments: object) -> None:
        if not self._closed:
            self._timers[name] = self._loop.call_later(delay_s, work, *arguments)

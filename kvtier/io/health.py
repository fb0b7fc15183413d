"""The SSD's circuit breaker: taking a drive that hangs or keeps failing out of service, and putting it back.

- While the drive is out of service, every command fails at once with ENODEV.
- The drive is probed at growing intervals. It comes back when no command is stuck and a write, a read and a sync work.
- A hang is measured in ticks of a timer, and not by the clock, so a stalled event loop is not blamed on the drive.
"""

import asyncio
import errno
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from kvtier.io.drive import Command, Drive
from kvtier.memory.buffers import PAGE_BYTES, aligned
from kvtier.runtime import clock
from kvtier.runtime.waiting import Tasks, wait_uninterrupted

MAX_FAILURES = 8
"""So many failures in a row of one kind of command (read, write or flush) take the drive out of service."""
MIN_TIMEOUT_S = 2.0

_TICKS = 4  # in one timeout
_FIRST_PROBE_S, _LAST_PROBE_S = 1.0, 30.0
_STABLE_S = 60.0  # after so long in service, the next outage starts again with the shortest interval
_NO_FAULT = (0, errno.ENOSPC, errno.EDQUOT, errno.ECANCELED)

log = logging.getLogger("kvtier")


class MonitoredDrive:
    """A `Drive` behind a circuit breaker."""

    def __init__(
        self,
        drive: Drive,
        probe_offset: int,
        timeout_s: float,
        tasks: Tasks,
        on_change: Callable[[], None],
        where: object = "ssd.path",
    ) -> None:
        """Probes write to the page at `probe_offset`. `on_change` is called when `in_service` has changed."""
        self.in_service, self._where = True, where
        self.outages = self.failed_syncs = 0
        self._drive, self._probe_offset, self._tasks, self._on_change = drive, probe_offset, tasks, on_change
        self._timeout_s = max(timeout_s, MIN_TIMEOUT_S)
        self._loop = asyncio.get_running_loop()
        self._failures = {"read": 0, "write": 0, "flush": 0}
        self._running: dict[asyncio.Future[Any], int] = {}  # each with the tick at which it was issued
        self._ticks = 0
        self._gone: asyncio.Future[None] = self._loop.create_future()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._probe_s, self._back_s = _FIRST_PROBE_S, 0.0
        self._closed = False

    @property
    def is_idle(self) -> bool:
        return not self._running

    def read(self, commands: list[Command], keep: object) -> asyncio.Future[None]:
        return self._watch("read", commands, self._drive.read(commands, keep)) if self.in_service else _refuse(commands)

    def write(self, commands: list[Command], keep: object) -> asyncio.Future[None]:
        if not self.in_service:
            return _refuse(commands)
        return self._watch("write", commands, self._drive.write(commands, keep))

    def discard(self, commands: list[Command]) -> asyncio.Future[None]:
        """Discards are not monitored, since a healthy drive may take long over one, or refuse it."""
        return self._drive.discard(commands) if self.in_service else _refuse(commands)

    def sync(self) -> asyncio.Future[int]:
        return self._watch("flush", [], self._drive.sync()) if self.in_service else _refuse([], errno.ENODEV)

    def retire(self, why: str) -> None:
        """Go out of service for good."""
        self._trip(why, "The other tiers go on")
        self._stop_timers()

    def close(self) -> None:
        self._stop_timers()
        self._drive.close()

    async def unless_hung(self, work: asyncio.Future[Any], timeout_s: float | None = None) -> None:
        """Wait for work, but only while the drive is in service. The caller must never reuse the work's memory."""
        await asyncio.wait([work, self._gone], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)

    def _watch(self, kind: str, commands: list[Command], work: asyncio.Future[Any]) -> asyncio.Future[Any]:
        self._running[work] = self._ticks
        work.add_done_callback(partial(self._ended, kind, commands))
        if "tick" not in self._timers:
            self._later("tick", self._timeout_s / _TICKS, self._tick)
        return work

    def _ended(self, kind: str, commands: list[Command], work: asyncio.Future[Any]) -> None:
        del self._running[work]
        if work.cancelled() or work.exception():  # whoever issued it gets the exception
            return
        error = commands[0].errno if commands else work.result() or 0
        self.failed_syncs += kind == "flush" and error != 0
        if error in _NO_FAULT or any(command.complete for command in commands):
            self._failures[kind] = 0
            return
        self._failures[kind] += 1
        if self._failures[kind] >= MAX_FAILURES:
            self._trip(f"it failed {MAX_FAILURES} times in a row to {kind}, with {errno.errorcode.get(error)}")

    def _tick(self) -> None:
        del self._timers["tick"]
        self._ticks += 1
        if self._running:
            if self._ticks - next(iter(self._running.values())) > _TICKS:
                self._trip(f"it has left a command unanswered for {self._timeout_s:g} s")
            self._later("tick", self._timeout_s / _TICKS, self._tick)

    def _trip(self, why: str, then: str = "The other tiers go on, and it is probed until it answers") -> None:
        if not self.in_service or self._closed:
            return
        self.in_service, self.outages = False, self.outages + 1
        self._gone.set_result(None)
        log.warning("The SSD is out of service at %s: %s. %s.", self._where, why, then)
        if clock.now_s() - self._back_s > _STABLE_S:
            self._probe_s = _FIRST_PROBE_S
        self._probe_later()
        self._on_change()

    def _probe_later(self) -> None:
        self._later("probe", self._probe_s, lambda: self._tasks.spawn(self._probe()))
        self._probe_s = min(2 * self._probe_s, _LAST_PROBE_S)

    async def _probe(self) -> None:
        if self._running or not await self._answers():
            self._probe_later()
            return
        if self._closed:
            return
        self.in_service, self._back_s, self._gone = True, clock.now_s(), self._loop.create_future()
        self._failures = dict.fromkeys(self._failures, 0)
        log.warning("The SSD is back in service at %s.", self._where)
        self._on_change()

    async def _answers(self) -> bool:
        page = aligned(PAGE_BYTES)
        for issue in (self._drive.write, self._drive.read):
            await wait_uninterrupted(issue([command := Command.over(self._probe_offset, page)], page))
            if command.errno not in _NO_FAULT:
                return False
        return await wait_uninterrupted(self._drive.sync()) in _NO_FAULT

    def _stop_timers(self) -> None:
        self._closed = True
        for timer in self._timers.values():
            timer.cancel()

    def _later(self, name: str, delay_s: float, work: Callable[[], object]) -> None:
        if not self._closed:
            self._timers[name] = self._loop.call_later(delay_s, work)


def _refuse(commands: list[Command], result: Any = None) -> asyncio.Future[Any]:
    for command in commands:
        command.errno = errno.ENODEV
    future = asyncio.get_running_loop().create_future()
    future.set_result(result)
    return future

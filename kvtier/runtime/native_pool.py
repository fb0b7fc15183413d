"""Threads for copies and checksums that never take the GIL.

A Python thread needs the GIL to take a job and again to hand back the result. Beside a busy Python thread each of those
costs 5 ms, and beside a busy event loop the job waits until the loop has nothing more to prepare.
"""

import asyncio
import os
import weakref
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

from kvtier import native
from kvtier.runtime.forks import is_inherited
from kvtier.runtime.waiting import UncancellableFuture, wait_uninterrupted
from kvtier.runtime.workers import Workers, start_thread

T = TypeVar("T")


class NativePool(Workers):
    """Runs the C versions of `native.with_c_job` functions on threads of its own, and anything else as `Workers` do."""

    def __init__(self, name: str, count: int) -> None:
        super().__init__(name, count)
        self._line: _JobQueue | None = None

    def run_uninterrupted(
        self, function: Callable[..., T], *arguments: Any, keep: object = None
    ) -> Coroutine[Any, Any, T]:
        plan = getattr(function, "plan", None)
        if plan is not None and self._line is None and self._stop.alive:
            with suppress(OSError):  # at a limit on descriptors
                self._line = _JobQueue(self, self._name, self.count)
        if plan is None or self._line is None or not self._line.is_served:
            return super().run_uninterrupted(function, *arguments, keep=keep)
        return wait_uninterrupted(self._line.post(plan(*arguments), keep))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait)
        line, self._line = self._line, None
        if line is not None:
            line.stop()
            for thread in line.threads if wait else ():
                thread.join()
            line.collect()


class _JobQueue:
    """The C module's queue of jobs, the threads that serve it, and the eventfd by which results come back."""

    def __init__(self, owner: NativePool, name: str, count: int) -> None:
        assert native.MODULE is not None
        self._module, self._loop = native.MODULE, asyncio.get_running_loop()
        self._line, self._eventfd = self._module.open_line()
        self._posted = 0
        self.stop = weakref.finalize(owner, _stop, partial(self._module.stop, self._line), os.getpid())
        self.stop.atexit = False
        serve = partial(_serve, self._module, self._line, weakref.ref(self._loop))
        self.threads = [thread for _ in range(count) if (thread := start_thread(name, serve))]
        # A job that nobody collects would keep the owner alive. A loop lets go of its readers when it closes.
        reader = partial(self.collect)
        weakref.finalize(reader, self.stop).atexit = False
        self._loop.add_reader(self._eventfd, reader)

    @property
    def is_served(self) -> bool:
        return bool(self.threads) and self.stop.alive and not is_inherited(self._loop)

    def post(self, job: object, keep: object) -> UncancellableFuture[Any]:
        future: UncancellableFuture[Any] = UncancellableFuture()
        self._module.post(self._line, job, (future, job, keep))
        self._posted += 1
        return future

    def collect(self) -> None:
        if is_inherited(self._loop):  # the descriptor is shared, and its signals are the parent's
            return
        for (future, *_), results in reversed(self._module.collect(self._line)):
            self._posted -= 1
            if not self._loop.is_closed():
                future.set_result(results)
        if not (self._posted or self.stop.alive):
            self._loop.remove_reader(self._eventfd)


def _serve(module: ModuleType, line: object, loop: weakref.ref[asyncio.AbstractEventLoop]) -> None:
    module.serve(line)
    if (running := loop()) is not None and running.is_closed():
        module.collect(line)


def _stop(stop: Callable[[], None], pid: int) -> None:
    if os.getpid() == pid:  # a fork may have copied the line's lock while it was held
        stop()

"""Threads for what must not run on the event loop: copies, checksums and calls that block."""

import asyncio
import errno
import io
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

from kvtier.runtime.forks import copy_private
from kvtier.runtime.waiting import UncancellableFuture, wait_uninterrupted

P = ParamSpec("P")
T = TypeVar("T")

_CHEAPER_THAN_A_HOP_BYTES = 128 << 10
_SHORT_CALL_BYTES = 1 << 20

_Job = Callable[[], None]


def stays_on_the_loop(size_bytes: int, call_bytes: int) -> bool:
    """Whether to copy or checksum on the event loop. On the threads, a short call would queue behind bulk work."""
    return size_bytes <= _CHEAPER_THAN_A_HOP_BYTES or max(size_bytes, call_bytes) <= _SHORT_CALL_BYTES


class Workers(Executor):
    """Daemon threads, started when first needed.

    ThreadPoolExecutor joins its threads at exit, so one call stuck on a dead drive would hang the process.
    """

    def __init__(self, name: str, count: int) -> None:
        self._name, self.count = name, count
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._stop = weakref.finalize(self, self._jobs.put, None)
        self._stop.atexit = False  # a cache that was left open closes at exit, and needs its threads for that

    def run(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """Like `run_in_executor`, with one future in place of two."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._enqueue(partial(_run_for_loop, future, function, arguments))
        return future

    def run_uninterrupted(
        self, function: Callable[..., T], *arguments: Any, keep: object = None
    ) -> Coroutine[Any, Any, T]:
        """Run a function, and wait for it as `wait_uninterrupted` does. `keep` lives until it has returned."""
        future: UncancellableFuture[T] = UncancellableFuture()
        self._enqueue(partial(_run_for_loop, future, function, arguments, keep))
        return wait_uninterrupted(future)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        self._enqueue(partial(_run_for_executor, future, partial(fn, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._stop()
        for thread in self._threads if wait else ():
            thread.join()

    def _enqueue(self, job: _Job) -> None:
        if not self._stop.alive:
            raise RuntimeError(f"the {self._name} threads have been shut down")
        if len(self._threads) < self.count and (thread := start_thread(self._name, partial(_serve, self._jobs))):
            self._threads.append(thread)
        if self._threads:
            self._jobs.put(job)
        else:
            job()


def start_thread(name: str, serve: Callable[[], None]) -> threading.Thread | None:
    """Return None at a limit on threads, or at exit since Python 3.12."""

    def run() -> None:
        with suppress(OSError):  # so that handing over a job does not cost the event loop its own core
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        serve()

    thread = threading.Thread(target=run, name=f"kvtier-{name}", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def run_alone(function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    """Run one slow call on a thread of its own."""
    workers = Workers("alone", 1)
    try:
        return workers.run(function, *arguments)
    finally:
        workers.shutdown(wait=False)


def run_on_descriptor(function: Callable[..., T], file: io.FileIO, *arguments: Any) -> asyncio.Future[T]:
    """`run_alone` with a copy of a file's descriptor. The original's number may be reused if the file is closed."""
    if file.closed:
        raise OSError(errno.EBADF, "the store is closed")
    copy = copy_private(file)

    def run() -> T:
        with copy:
            return function(copy.fileno(), *arguments)

    return run_alone(run)


def _serve(jobs: SimpleQueue[_Job | None]) -> None:
    while (job := jobs.get()) is not None:
        job()
        del job  # the job has the caller's buffers, which must not live until the next one
    jobs.put(None)  # for the next thread


def _run_for_loop(
    future: asyncio.Future[T], function: Callable[..., T], arguments: tuple[Any, ...], *_: object
) -> None:
    settle: Callable[[], None]
    try:
        settle = partial(future.set_result, function(*arguments))
    except Exception as error:
        settle = partial(future.set_exception, error)
        if isinstance(error, StopIteration):  # a future refuses it, and would never end
            settle = partial(future.set_exception, RuntimeError(f"{function!r} raised StopIteration"))
    with suppress(RuntimeError):  # the loop has closed
        future.get_loop().call_soon_threadsafe(lambda: None if future.done() else settle())


def _run_for_executor(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

"""The uvloop thread behind a blocking cache.

A caller gets control back only once its call has ended, after a KeyboardInterrupt too, so no copy can be left running
in the caller's buffers.
"""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import uvloop

from kvtier.api.base_cache import BaseCache
from kvtier.errors import KVTierError
from kvtier.runtime.forks import REFUSAL, PrivateFuture

T = TypeVar("T")


class _Job(PrivateFuture[T]):
    """The future of one call on the cache's thread.

    `cancel` returns False, because a future that was cancelled at once would leave a copy running in the buffers.
    """

    task: asyncio.Task[T] | None = None

    def begin(self, work: Coroutine[Any, Any, T]) -> None:
        self.task = asyncio.create_task(work)
        self.task.add_done_callback(self._settle)

    def interrupt(self) -> None:
        if self.task is not None:
            self.task.cancel()
        elif not self.done():  # the caller was interrupted before it had handed the work over
            self.set_exception(concurrent.futures.CancelledError())

    def _settle(self, task: asyncio.Task[T]) -> None:
        self.task = None
        if task.cancelled():
            self.set_exception(concurrent.futures.CancelledError())
        elif error := task.exception():
            self.set_exception(error)
        else:
            self.set_result(task.result())


class Runner:
    """Runs a cache's event loop. The thread is a daemon, so that a cache which is never closed cannot hang the exit."""

    def __init__(self, cache: BaseCache) -> None:
        self._cache = cache
        self._pid = os.getpid()
        self._loop = uvloop.new_event_loop()
        self._lock = threading.RLock()
        self._stopping = False
        self._stopped = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="kvtier-loop", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> _Job[T]:
        return self._schedule(_Job(), work)

    def _schedule(self, job: _Job[T], work: Coroutine[Any, Any, T]) -> _Job[T]:
        refusal = REFUSAL
        if self._pid == os.getpid():
            refusal = "The cache is closed."
            with self._lock:
                if not self._stopping:
                    job.set_running_or_notify_cancel()
                    self._loop.call_soon_threadsafe(job.begin, work)
                    return job
        work.close()
        job.cancel()
        raise KVTierError(refusal)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        if threading.current_thread() is self._thread:
            work.close()
            raise KVTierError(
                "A subscriber or a future's callback runs on the cache's own thread, so it cannot wait for the cache. "
                "Use the call's submit_ form, or hand the work to another thread."
            )
        job: _Job[T] = _Job()
        try:
            return self._schedule(job, work).result()
        finally:
            # After a KeyboardInterrupt, the call may still be using the caller's buffers, so wait until it has ended.
            while not job.done() and self._thread.is_alive():
                with suppress(KeyboardInterrupt, RuntimeError):
                    self._loop.call_soon_threadsafe(job.interrupt)
                    concurrent.futures.wait([job])

    def call(self, function: Callable[[], T]) -> T:
        """Run a quick function on the loop, and wait for it."""

        async def work() -> T:
            return function()

        return function() if threading.current_thread() is self._thread else self.run(work())

    def stop(self, timeout_s: float | None) -> None:
        if self._pid != os.getpid():
            return
        with self._lock:
            if not self._stopping:
                self._stopping = True
                self._loop.call_soon_threadsafe(self._stopped.set)
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout_s)

    def _serve(self) -> None:
        try:
            self._loop.run_until_complete(self._run_until_stopped())
        finally:
            self._loop.close()

    async def _run_until_stopped(self) -> None:
        await self._stopped.wait()
        await self._cache.close()
        # Any task that is left now is stuck on a hung drive. A caller's future may depend on it, so wait a little.
        if stuck := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(stuck, timeout=1.0)

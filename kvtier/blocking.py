"""The same caches for synchronous loops, each on a uvloop thread of its own."""

import asyncio
import concurrent.futures
import copy
import functools
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

import uvloop

from kvtier.engine.blocks import BlockCache
from kvtier.engine.cache import Cache
from kvtier.errors import KVTierError
from kvtier.kvcache.cache import KVCache
from kvtier.kvcache.spec import KVSpec
from kvtier.settings import Settings

P = ParamSpec("P")
T = TypeVar("T")
C = TypeVar("C", bound=Cache)

_EXIT_PATIENCE_S = 5.0


class _Job(Future[T]):
    """Its `cancel` returns False: a future that gave way at once would leave a copy running in the buffers."""

    task: asyncio.Task[T] | None = None

    def begin(self, work: Coroutine[Any, Any, T]) -> None:
        self.task = asyncio.create_task(work)
        self.task.add_done_callback(self._settle)

    def interrupt(self) -> None:
        if self.task is not None:
            self.task.cancel()

    def _settle(self, task: asyncio.Task[T]) -> None:
        self.task = None
        if task.cancelled():
            self.set_exception(concurrent.futures.CancelledError())
        elif error := task.exception():
            self.set_exception(error)
        else:
            self.set_result(task.result())


class _Runner:
    """A daemon thread, so that forgetting to close cannot hang the exit."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._pid = os.getpid()
        self._loop = uvloop.new_event_loop()
        self._lock = threading.RLock()
        self._stopping = False
        self._stopped = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="kvtier-loop", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> _Job[T]:
        job: _Job[T] = _Job()
        job.set_running_or_notify_cancel()
        if self._pid != os.getpid():
            work.close()
            raise KVTierError("This cache was made before a fork. Open one in each process.")
        with self._lock:
            if self._stopping:
                work.close()
                raise KVTierError("The cache is closed.")
            self._loop.call_soon_threadsafe(job.begin, work)
        return job

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        if threading.current_thread() is self._thread:
            work.close()
            raise KVTierError("A future's callback runs on the cache's own thread, so it cannot wait for the cache.")
        job = self.submit(work)
        try:
            return job.result()
        finally:
            # After a KeyboardInterrupt, the caller's buffers are not its own until the call has wound down.
            while not job.done():
                with suppress(KeyboardInterrupt, RuntimeError):
                    self._loop.call_soon_threadsafe(job.interrupt)
                    concurrent.futures.wait([job])

    def stop(self, patience_s: float | None) -> None:
        if self._pid != os.getpid():
            return
        with self._lock:
            if not self._stopping:
                self._stopping = True
                self._loop.call_soon_threadsafe(self._stopped.set)
        if threading.current_thread() is not self._thread:
            self._thread.join(patience_s)

    def _serve(self) -> None:
        try:
            self._loop.run_until_complete(self._live())
        finally:
            self._loop.close()

    async def _live(self) -> None:
        await self._stopped.wait()
        await self._cache.close()
        # Only what a hung drive holds is left by now, and a caller's future may be waiting on that.
        if stuck := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(stuck, timeout=1.0)


class _Blocking(Generic[C]):
    def __init__(self, cache: C) -> None:
        self._cache = cache
        self._owner: _Blocking[C] | None = None  # of a view, which keeps it open
        opening = cache.open()
        self._runner = _Runner(cache)
        weakref.finalize(self, self._runner.stop, _EXIT_PATIENCE_S)
        try:
            self._runner.run(opening)
        except BaseException:
            self.close()
            raise

    @property
    def settings(self) -> Settings:
        return self._cache.settings

    def flush(self) -> bool:
        """Wait until what was put and admitted survives a crash. Return whether all of it does."""
        return self._runner.run(self._cache.flush())

    def submit_flush(self) -> Future[bool]:
        return self._runner.submit(self._cache.flush())

    def stats(self) -> dict[str, Any]:
        return self._cache.stats()

    def close(self) -> None:
        """Let running calls end, flush, and release everything. Bounded, and safe to repeat."""
        if self._owner is None:
            self._runner.stop(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _twins(
    method: Callable[Concatenate[C, P], Coroutine[Any, Any, T]],
) -> tuple[Callable[Concatenate[_Blocking[C], P], T], Callable[Concatenate[_Blocking[C], P], Future[T]]]:
    """Return a method's waiting and its submitting form. Both call it on the caller's thread and GPU stream."""

    def waiting(self: _Blocking[C], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._runner.run(method(self._cache, *args, **kwargs))

    def submitting(self: _Blocking[C], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return self._runner.submit(method(self._cache, *args, **kwargs))

    for twin, name in ((waiting, method.__name__), (submitting, f"submit_{method.__name__}")):
        twin.__name__ = twin.__qualname__ = name
        twin.__doc__, vars(twin)["__wrapped__"] = method.__doc__, method
    return waiting, submitting


def _direct(method: Callable[Concatenate[C, P], T]) -> Callable[Concatenate[_Blocking[C], P], T]:
    def direct(self: _Blocking[C], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(self._cache, *args, **kwargs)

    return functools.update_wrapper(direct, method)


class BlockingKVCache(_Blocking[KVCache]):
    """A `KVCache` that is open once made, for any thread. `submit_put` and the like return a future to poll."""

    def __init__(self, spec: KVSpec, settings: Settings | None = None) -> None:
        super().__init__(KVCache(spec, settings))
        self.spec = spec

    lookup = _direct(KVCache.lookup)
    find, submit_find = _twins(KVCache.find)
    put, submit_put = _twins(KVCache.put)
    get, submit_get = _twins(KVCache.get)


class BlockingBlockCache(_Blocking[BlockCache]):
    """A `BlockCache` that is open once made, for any thread. `submit_put` and the like return a future to poll."""

    def __init__(self, namespace: str, settings: Settings | None = None) -> None:
        super().__init__(BlockCache(namespace, settings))

    def namespace(self, name: str) -> "BlockingBlockCache":
        """Return a view of the same tiers under another namespace. Closing a view does nothing."""
        view = copy.copy(self)
        view._cache, view._owner = self._cache.namespace(name), self
        return view

    lookup = _direct(BlockCache.lookup)
    find, submit_find = _twins(BlockCache.find)
    put, submit_put = _twins(BlockCache.put)
    get, submit_get = _twins(BlockCache.get)

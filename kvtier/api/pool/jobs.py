"""The loads and saves of attached pools, which run on the cache's event loop with no caller waiting for them."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from kvtier.engine.core import Engine
from kvtier.runtime.waiting import Tasks, log_failure, running_loop

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class PoolJob(Generic[T]):
    """One such call. The event loop writes it, and the serving loop's thread reads it."""

    result: T | None = None
    """None if it failed unexpectedly, or the cache was closed first."""
    has_ended: bool = False


class Jobs:
    """The jobs of all pools that are attached to one cache."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._tasks = engine, Tasks()

    def start(self, work: Coroutine[Any, Any, T], turn: asyncio.Lock, on_end: Callable[[], None]) -> PoolJob[T]:
        """Run `work` after the earlier jobs that have the same `turn`. This never waits for the event loop."""
        job, loop = PoolJob[T](), self._engine.loop
        assert loop is not None
        if loop is running_loop():
            self._tasks.spawn(self._run(job, work, turn, on_end))
        else:
            loop.call_soon_threadsafe(self._tasks.spawn, self._run(job, work, turn, on_end))
        return job

    async def wait(self, timeout_s: float) -> bool:
        """Wait for the jobs that have been started. Return whether they ended in time."""
        if not (self._tasks.running and self._engine.is_open):
            return True
        self._engine.check_loop()
        return not (await asyncio.wait(self._tasks.running, timeout=timeout_s))[1]

    async def _run(
        self, job: PoolJob[T], work: Coroutine[Any, Any, T], turn: asyncio.Lock, on_end: Callable[[], None]
    ) -> None:
        try:
            with closing(work):
                async with turn:
                    job.result = await work
        except Exception as error:  # a serving loop goes on without the cache, and so must its other ranks
            if self._engine.is_open:
                log_failure(error)
        finally:
            job.has_ended = True
            on_end()

"""The loads and saves of attached pools, which run on the cache's event loop with no caller waiting for them."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from kvtier.engine.core import Engine
from kvtier.runtime.waiting import Tasks, log_failure, running_loop

T = TypeVar("T")

_LAST_JOBS_S = 1.0


@dataclass(eq=False, slots=True)
class PoolJob(Generic[T]):
    """One such call. The event loop writes it, and the serving loop's thread reads it."""

    result: T | None = None
    """None if it failed unexpectedly, or the cache was closed first."""
    has_ended: bool = False


class Jobs:
    """The jobs of all pools that are attached to one cache."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._saves, self._others = engine, Tasks(), Tasks()

    def start(
        self, work: Coroutine[Any, Any, T], turn: asyncio.Lock, on_end: Callable[[], None], *, is_save: bool
    ) -> PoolJob[T]:
        """Run `work` after the earlier jobs that have the same `turn`. This never waits for the event loop."""
        job, loop, tasks = PoolJob[T](), self._engine.loop, self._saves if is_save else self._others
        assert loop is not None
        if loop is running_loop():
            tasks.spawn(self._run(job, work, turn, on_end))
        else:
            loop.call_soon_threadsafe(tasks.spawn, self._run(job, work, turn, on_end))
        return job

    async def wait_for_saves(self, timeout_s: float) -> bool:
        """Wait for the saves that have been started. Return whether they ended in time."""
        if not (self._saves.running and self._engine.is_open):
            return True
        self._engine.check_loop()
        return not (await asyncio.wait(self._saves.running, timeout=timeout_s))[1]

    async def wait_after_close(self) -> None:
        """Let the jobs that a close has cut short end, so that a last poll can report them."""
        if running := [task for task in (*self._saves.running, *self._others.running) if _runs_here(task)]:
            await asyncio.wait(running, timeout=_LAST_JOBS_S)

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


def _runs_here(task: asyncio.Task[Any]) -> bool:
    """It does not in a forked child, or if the cache is closed again from another event loop."""
    return task.get_loop() is running_loop()

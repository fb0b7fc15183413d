"""The cache's own tasks, and what becomes of them when `asyncio.run` ends with a cache still open.

`asyncio.run` stops the loop, cancels every task, runs the loop until they have ended, and then closes asynchronous
generators. A cancel would lose the writes that are waiting, so the cache's tasks put it off until a flush has ended or
`EXIT_PATIENCE_S` has passed. The cache is closed in the last step.
"""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

EXIT_PATIENCE_S = 5.0
"""How long a cache that was left open may take to flush."""

_CANCEL_PATIENCE_S = 1.0

_Action = Callable[[float], Coroutine[Any, Any, object]]


class CacheTask(asyncio.Task[T]):
    """A task that outlasts the cancel at the end of `asyncio.run`.

    It is made without the loop's task factory. An eager one would run it before its maker had stored it anywhere.
    """

    __slots__ = ()

    def cancel(self, msg: Any = None) -> bool:
        loop = self.get_loop()
        if loop.is_running() or loop.is_closed() or self.done() or not (hooks := _hooks_of(loop)):
            return super().cancel(msg)
        if (wind_down := hooks[0].wind_down) is None or wind_down.task.done():
            wind_down = _WindDown(loop, hooks)
        wind_down.spared.append(self)
        return False


def start_task(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Run a coroutine from the loop's next turn on. The caller keeps a reference to the task."""
    return CacheTask(work, loop=asyncio.get_running_loop())


class ShutdownHook:
    """Flushes and closes one cache if its loop ends first. Each function is given the seconds that it may flush for."""

    def __init__(self, flush: _Action, close: _Action) -> None:
        self._flush, self._close = flush, close
        self._left_s = EXIT_PATIENCE_S
        self.wind_down: _WindDown | None = None
        self.loop: asyncio.AbstractEventLoop | None = None
        self.pid = os.getpid()
        self._generator: AsyncGenerator[None, None] | None = None

    async def install(self) -> None:
        self.loop, self._generator = asyncio.get_running_loop(), self._wait()
        _installed[self] = None
        await anext(self._generator)

    async def remove(self) -> None:
        _installed.pop(self, None)
        if self.wind_down is not None:  # the generator stays, so that the loop waits for that
            return
        generator, self._generator = self._generator, None
        if generator is not None:
            await anext(generator, None)

    async def flush(self) -> None:
        now_s = asyncio.get_running_loop().time
        deadline_s = now_s() + EXIT_PATIENCE_S
        await self._flush(EXIT_PATIENCE_S)
        self._left_s = max(deadline_s - now_s(), 0.0)

    async def close(self) -> None:
        await self._close(self._left_s)
        # The close has failed the commands of a hung drive. The tasks that waited for them need a few turns to end.
        if left := [task for task in asyncio.all_tasks() if isinstance(task, CacheTask)]:
            await asyncio.wait(left, timeout=_CANCEL_PATIENCE_S)

    async def _wait(self) -> AsyncGenerator[None, None]:
        try:
            yield
        except GeneratorExit:
            self._generator = None
            if self.wind_down is not None and self.pid == os.getpid():
                await asyncio.wait([self.wind_down.task])
            await self.close()


class _WindDown:
    """Flushes a loop's caches, and then lets through the cancels that were put off.

    The caches stay open meanwhile, because the `finally` blocks of the program's own tasks may still use them.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, hooks: list[ShutdownHook]) -> None:
        self.spared: list[asyncio.Task[Any]] = []
        self.task = asyncio.Task(self._run(hooks), loop=loop)
        for hook in hooks:
            hook.wind_down = self

    async def _run(self, hooks: list[ShutdownHook]) -> None:
        try:
            await asyncio.gather(*(hook.flush() for hook in hooks), return_exceptions=True)
        finally:
            for task in self.spared:
                task.cancel()
        _, stuck = await asyncio.wait(self.spared, timeout=_CANCEL_PATIENCE_S)
        if stuck:  # only a close ends a wait for a hung drive
            await asyncio.gather(*(hook.close() for hook in hooks), return_exceptions=True)


_installed: weakref.WeakKeyDictionary[ShutdownHook, None] = weakref.WeakKeyDictionary()


def _hooks_of(loop: asyncio.AbstractEventLoop) -> list[ShutdownHook]:
    """A forked child has none: the writes are its parent's."""
    hooks = (reference() for reference in _installed.keyrefs())
    return [hook for hook in hooks if hook is not None and hook.loop is loop and hook.pid == os.getpid()]

"""Keeps a program's shutdown from cutting off the writes of a cache that is still open.

Signal handlers and `asyncio.run` cancel every task in `asyncio.all_tasks()`, so the cache's tasks are left out of that
set while their loop has an open cache. `asyncio.run` then closes asynchronous generators, and one of those closes the
cache.
"""

import asyncio
import functools
import os
import sys
from asyncio import Task
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary, WeakSet

P = ParamSpec("P")
T = TypeVar("T")

EXIT_TIMEOUT_S = 5.0
"""How long a cache that was left open may take to flush."""

_CANCEL_TIMEOUT_S = 1.0


@dataclass
class _LoopState:
    """One event loop's open caches and their tasks."""

    open_caches: int = 0
    hidden_tasks: WeakSet[Task[Any]] = field(default_factory=WeakSet)


_loops: WeakKeyDictionary[asyncio.AbstractEventLoop, _LoopState] = WeakKeyDictionary()


def start_task(work: Coroutine[Any, Any, T]) -> Task[T]:
    """Run a coroutine from the loop's next turn on. The caller keeps a reference to the task.

    The loop's task factory is not used: an eager one would run the task before the caller had stored it.
    """
    loop = asyncio.get_running_loop()
    task = Task(work, loop=loop)
    if state := _loops.get(loop):
        asyncio._unregister_task(task)  # documented under "Extending asyncio"
        state.hidden_tasks.add(task)
    return task


def hidden_generator(function: Callable[P, AsyncIterator[T]]) -> Callable[P, AsyncIterator[T]]:
    """Hide a generator that the cache's tasks use from `asyncio.run`, which would close it during the last flush."""

    @functools.wraps(function)
    def start(*args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        return _HiddenGenerator(function(*args, **kwargs))

    return start


class _HiddenGenerator(AsyncIterator[T]):
    """An asynchronous generator that its event loop does not know of."""

    def __init__(self, generator: AsyncIterator[T]) -> None:
        self._generator = generator

    def __anext__(self) -> Any:
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(firstiter=None)  # the hook through which a loop learns of a generator
        try:
            return anext(self._generator)
        finally:
            sys.set_asyncgen_hooks(*hooks)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)


class ShutdownHook:
    """Closes one cache if its loop ends first. `close` is given the seconds that it may flush for."""

    def __init__(self, close: Callable[[float], Coroutine[Any, Any, None]]) -> None:
        self._close = close
        self._state: _LoopState | None = None
        self._generator: AsyncGenerator[None, None] | None = None

    async def install(self) -> None:
        self._state = _loops.setdefault(asyncio.get_running_loop(), _LoopState())
        self._state.open_caches += 1
        self._generator = self._close_when_loop_ends(self._state)
        await anext(self._generator)

    async def remove(self) -> None:
        if self._state is None:
            return
        self._state.open_caches -= 1
        if not self._state.open_caches:
            _reveal_tasks(asyncio.get_running_loop())
        if self._generator is not None:
            await anext(self._generator, None)

    async def _close_when_loop_ends(self, state: _LoopState) -> AsyncGenerator[None, None]:
        try:
            yield
        except GeneratorExit:
            self._generator = None
            await self._close(EXIT_TIMEOUT_S)
            # The close has failed the commands of a hung drive. The tasks that waited for them need a few turns to end.
            if not state.open_caches and (left := [task for task in state.hidden_tasks if task.cancel()]):
                await asyncio.wait(left, timeout=_CANCEL_TIMEOUT_S)


def _reveal_tasks(loop: asyncio.AbstractEventLoop) -> None:
    """Put the loop's hidden tasks back in `asyncio.all_tasks()`, since no cache is left to end them."""
    for task in _loops.pop(loop).hidden_tasks:
        if not task.done():
            asyncio._register_task(task)


def _after_fork_in_child() -> None:
    """The writes are the parent's, so the child may cancel them."""
    for loop in list(_loops):
        _reveal_tasks(loop)


os.register_at_fork(after_in_child=_after_fork_in_child)

"""Merging the work of callers who come at the same time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Generic, TypeVar

from kvtier.runtime.waiting import Tasks

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """Runs `work` on one batch at a time. All items that are submitted meanwhile make up the next batch."""

    def __init__(self, work: Callable[[list[Item]], Awaitable[Result]], tasks: Tasks) -> None:
        self._work, self._tasks = work, tasks
        self._items: dict[Item, None] = {}
        self._next: asyncio.Task[Result] | None = None
        self._turn = asyncio.Lock()

    def submit(self, items: Iterable[Item]) -> asyncio.Task[Result]:
        """Return the task that has these items. Others wait for it too, so do not cancel it."""
        self._items.update(dict.fromkeys(items))
        if self._next is None or self._next.done():
            self._next = self._tasks.spawn(self._run())
        return self._next

    async def _run(self) -> Result:
        await asyncio.sleep(0)  # for the callers that are ready to run
        async with self._turn:
            items, self._items, self._next = list(self._items), {}, None
            return await self._work(items)

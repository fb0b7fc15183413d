"""Ways to wait that respect who owns a buffer."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger("kvtier")


async def outlast(work: asyncio.Future[T], *, cancelled: bool = False) -> T:
    """Wait for work that cannot be recalled, such as an issued read or a running copy.

    A cancel that comes meanwhile takes effect at the task's next wait, so the code that follows still
    records the outcome and only then lets go of the buffers. So does one that was caught already, if
    `cancelled` says so.
    """
    while not work.done():
        try:
            await asyncio.shield(work)
        except asyncio.CancelledError:
            cancelled = True
        except Exception:
            break  # raised below
    if cancelled and (task := asyncio.current_task()):
        task.uncancel()
        task.cancel()
    return work.result()


class Signal:
    """Wakes all that wait for something to change."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def pulse(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self, at_most_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(at_most_s):
                await self._event.wait()


class Tasks:
    """Tasks that outlive the call that started them."""

    def __init__(self) -> None:
        self.running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.get_running_loop().create_task(work)
        self.running.add(task)
        task.add_done_callback(self._reap)
        return task

    async def stop(self, patience_s: float) -> bool:
        """Cancel them all. Return whether they ended in time: one that waits for a hung device cannot."""
        deadline_s = asyncio.get_running_loop().time() + patience_s
        while self.running and (left_s := deadline_s - asyncio.get_running_loop().time()) > 0:
            for task in self.running:
                task.cancel()
            await asyncio.wait(self.running, timeout=left_s)
        return not self.running

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self.running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A transfer failed.", exc_info=error)

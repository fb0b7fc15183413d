"""Opening and closing a cache exactly once, on the event loop and in the process that it belongs to."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from kvtier.errors import KVTierError
from kvtier.runtime import forks
from kvtier.runtime.shutdown import ShutdownHook, start_task
from kvtier.runtime.waiting import running_loop

T = TypeVar("T")

CallOnLoop = Callable[[Callable[[], Any]], Any]
"""Runs a function on the cache's event loop from any thread, and returns its result."""

STOP_TIMEOUT_S = 1.0

log = logging.getLogger("kvtier")


class Lifecycle(ABC):
    """A cache goes from new to open to closed, and never back. A close takes a bounded time, and is safe to repeat."""

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._pid = forks.pid
        self._call_on_loop: CallOnLoop | None = None
        self._opening: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._drain_timeout: asyncio.Timeout | None = None
        self._has_opened = False
        self._shutdown = ShutdownHook(self._close_at_exit)
        self.wait_for_queued_puts: Callable[[float], Coroutine[Any, Any, object]] | None = None
        """Set by an owner that queues puts. A close at exit first awaits it, with a timeout in seconds."""

    @abstractmethod
    async def _drain(self) -> bool:
        """Let running calls end, and flush. Return whether every write reached the persistent tiers."""

    @abstractmethod
    async def _release(self) -> None:
        """Stop all background work, and close whatever has been opened."""

    @property
    def is_open(self) -> bool:
        return self._has_opened and self._closing is None and self._pid == forks.pid

    def check_process(self) -> None:
        if self._pid != forks.pid:
            raise KVTierError(forks.REFUSAL)

    def check(self) -> None:
        """Raise unless the cache is open. Any thread may call this."""
        if self._has_opened and self._closing is None and self._pid == forks.pid:
            return
        self.check_process()
        if self._closing is not None:
            raise KVTierError("The cache is closed.")
        raise KVTierError("The cache is not open. Use it in `async with`, or `await cache.open()` first.")

    def check_loop(self) -> None:
        """Raise unless the cache is open and this is its event loop."""
        self.check()
        if self.loop is not running_loop():
            self._bind()

    def check_thread(self) -> None:
        """Raise unless the cache is open and `on_loop` would work from this thread."""
        self.check()
        if self._call_on_loop is None:
            self._bind()

    def on_loop(self, work: Callable[[], T]) -> T:
        """Run a quick function on the cache's event loop."""
        if self._call_on_loop is not None:
            result: T = self._call_on_loop(work)
            return result
        self._bind()
        return work()

    async def close(self) -> None:
        if self._pid != forks.pid or (self._closing is not None and self._closing.done()):
            return
        self._bind()
        self._closing = self._closing or start_task(self._close())
        await asyncio.shield(self._closing)

    async def _open_once(self, work: Callable[[], Coroutine[Any, Any, None]], call_on_loop: CallOnLoop | None) -> None:
        """Do the work of opening, or wait for the caller that has begun it. If it fails, close."""

        async def opening() -> None:
            await work()
            self._has_opened = True

        if self._closing is not None:
            raise KVTierError("The cache is closed, and cannot be opened again. Make a new one.")
        self._bind()
        if self._opening is None:
            self._call_on_loop = call_on_loop
            await self._shutdown.install()
            self._opening = start_task(opening())
        try:
            await self._opening
        except BaseException:
            was_closed, task = self._closing is not None, asyncio.current_task()
            await self.close()
            if was_closed and task is not None and not task.cancelling():
                raise KVTierError("The cache was closed while it was opening.") from None
            raise

    def _bind(self) -> None:
        running = running_loop()
        self.loop = self.loop or running
        if self.loop is not running:
            raise KVTierError(
                "The cache belongs to the event loop that opened it. "
                "For other threads, use BlockingKVCache or BlockingBlockCache."
            )

    async def _close_at_exit(self, flush_s: float) -> None:
        """Close, and give up on calls and writes after `flush_s`, also in a close that has begun already."""

        def give_up() -> None:
            if self._drain_timeout is not None:
                self._drain_timeout.reschedule(0)

        timer = asyncio.get_running_loop().call_later(flush_s, give_up)
        try:
            if self.wait_for_queued_puts is not None:
                await self.wait_for_queued_puts(flush_s / 2)
            await self.close()
        finally:
            timer.cancel()

    async def _close(self) -> None:
        flushed = False
        if self._opening is not None and self._opening.cancel():
            await asyncio.wait([self._opening], timeout=STOP_TIMEOUT_S)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as self._drain_timeout:
                    flushed = await self._drain()
            if not flushed:
                log.warning("The cache is closing, and some recent blocks did not reach the store.")
        finally:
            self._drain_timeout = None
            try:
                await self._release()
            finally:
                await self._shutdown.remove()

"""Ways to wait that respect who owns a buffer."""

import asyncio
import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from kvtier.runtime.forks import is_inherited
from kvtier.runtime.shutdown import start_task

T = TypeVar("T")

_WOKEN_AT_ONCE, _WOKEN_BY_TIMER = 2, 16
_RECHECK_S = 0.05

log = logging.getLogger("kvtier")


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class UncancellableFuture(asyncio.Future[T]):
    """A future for work that cannot be recalled. It needs no shield, which would cost one more turn of the loop."""

    def cancel(self, msg: Any = None) -> bool:
        return is_inherited(self.get_loop()) and super().cancel(msg)


async def wait_uninterrupted(work: asyncio.Future[T], *, cancelled: bool = False) -> T:
    """Wait for work that cannot be recalled, such as an issued read or a running copy.

    A cancel that comes meanwhile takes effect at the task's next wait, so the code that follows still
    records the outcome and only then lets go of the buffers. With `cancelled`, the same goes for a
    cancel that the caller has caught already.
    """
    if (await wait_through_cancels(work) or cancelled) and (task := asyncio.current_task()):
        task.uncancel()
        task.cancel()
    return work.result()


async def wait_through_cancels(work: asyncio.Future[Any]) -> bool:
    """Wait for work whatever happens. Return whether a cancel came, which the caller must pass on."""
    cancelled = False
    while not work.done():
        if is_inherited(work.get_loop()):  # the work is the parent's, and a forked child would wait for it for ever
            raise asyncio.CancelledError
        try:
            await (work if isinstance(work, UncancellableFuture) else asyncio.shield(work))
        except asyncio.CancelledError:
            cancelled = True
        except Exception:
            break  # the exception is the work's, and its result has it
    return cancelled


class Signal:
    """A queue of tasks that wait for something to change.

    A pulse wakes only the first few, or a thousand waiters would all try again whenever one buffer came free.
    A task that gets on pulses in its turn, and a timer covers changes that nobody announces.
    """

    def __init__(self) -> None:
        self._line: OrderedDict[asyncio.Future[None], None] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None

    def pulse(self, count: int = _WOKEN_AT_ONCE) -> None:
        while self._line and count:
            waiter, _ = self._line.popitem(last=False)
            if not waiter.done():
                waiter.set_result(None)
                count -= 1

    async def wait(self) -> None:
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._line[waiter] = None
        self._timer = self._timer or waiter.get_loop().call_later(_RECHECK_S, self._recheck)
        try:
            await waiter
        finally:
            self._line.pop(waiter, None)

    def _recheck(self) -> None:
        self.pulse(_WOKEN_BY_TIMER)
        self._timer = asyncio.get_running_loop().call_later(_RECHECK_S, self._recheck) if self._line else None


class Turnstile:
    """Lets one task through in each turn of the loop, so that a burst of them is no longer a stall than one is."""

    def __init__(self) -> None:
        self._line: deque[asyncio.Future[None]] = deque()
        self._taken = False

    async def enter(self) -> None:
        loop = asyncio.get_running_loop()
        if self._taken:
            self._line.append(waiter := loop.create_future())
            await waiter
        else:
            self._taken = True
            loop.call_soon(self._turn, loop)

    def _turn(self, loop: asyncio.AbstractEventLoop) -> None:
        while self._line:
            if not (waiter := self._line.popleft()).done():
                waiter.set_result(None)
                loop.call_soon(self._turn, loop)
                return
        self._taken = False


class Tasks:
    """Tasks that outlive the call that started them."""

    def __init__(self) -> None:
        self.running: set[asyncio.Task[Any]] = set()
        self.awaited: set[UncancellableFuture[None]] = set()
        """Work without a task, which `stop` waits for too. Its owner removes it when it is done."""
        self.was_stopped = False

    def spawn(
        self,
        work: Coroutine[Any, Any, T],
        *,
        logged: bool = True,
        on_end: Callable[[asyncio.Task[T]], None] | None = None,
    ) -> asyncio.Task[T]:
        """An exception that ends the task is logged, unless `on_end` handles it, or the caller turns `logged` off."""
        task = start_task(work)
        self.running.add(task)
        task.add_done_callback(partial(self._reap, on_end or (log_task_failure if logged else None)))
        return task

    async def stop(self, timeout_s: float) -> bool:
        """Cancel them all. Return whether they ended in time: one that waits for a hung device cannot."""
        deadline_s, self.was_stopped = asyncio.get_running_loop().time() + timeout_s, True
        while (self.running or self.awaited) and (left_s := deadline_s - asyncio.get_running_loop().time()) > 0:
            for task in self.running:
                task.cancel()
            await asyncio.wait([*self.running, *self.awaited], timeout=left_s)
        return not (self.running or self.awaited)

    def _reap(self, on_end: Callable[[asyncio.Task[Any]], None] | None, task: asyncio.Task[Any]) -> None:
        self.running.discard(task)
        if on_end is not None:
            on_end(task)


def log_task_failure(task: asyncio.Future[Any]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log_failure(error)


def log_failure(error: BaseException) -> None:
    """Report an unexpected exception that no caller is there to receive."""
    if (loop := running_loop()) is None or not is_inherited(loop):
        log.error("A transfer failed.", exc_info=error)

"""A request as the event loop knows it: its state, its slot, and its claims on the tiers."""

import asyncio
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from kvtier.engine.calls.call import RequestUsage
from kvtier.engine.recording.journal import Line
from kvtier.errors import KVTierError
from kvtier.index.reservations import Reservation, Reservations
from kvtier.keys import Chain, Key
from kvtier.policy.slots import Slots
from kvtier.policy.states import State
from kvtier.runtime.forks import PrivateFuture
from kvtier.runtime.waiting import running_loop


class Fence(Protocol):
    async def passed(self) -> None: ...


class Ready(PrivateFuture[None]):
    """Something that will have happened: await it, wait with `result()`, or poll with `done()` or `if`."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        super().__init__()
        self._loop = loop
        self.set_running_or_notify_cancel()  # so that a waiter's cancel ends only its own wait

    def __bool__(self) -> bool:
        """Raises what it has failed with, so that a loop which polls cannot wait for ever."""
        if done := self.done():
            self.result()
        return done

    def result(self, timeout: float | None = None) -> None:
        if not self.done() and self._loop is not None and self._loop is running_loop():
            raise KVTierError("result() would stop the cache's own event loop. Await this, or poll it with `if`.")
        super().result(timeout)

    def add_done_callback(self, fn: Callable[[Future[None]], object]) -> None:
        """On an event loop it runs in a later turn, so it never finds the cache half way through a change."""

        def later(future: Future[None]) -> None:
            if loop := running_loop():
                loop.call_soon(fn, future)
            else:
                fn(future)

        super().add_done_callback(later)

    def __await__(self) -> Generator[Any, None, None]:
        if not self.done():
            woken = asyncio.Event()
            loop = asyncio.get_running_loop()

            def wake(_: object) -> None:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(woken.set)

            super().add_done_callback(wake)
            yield from woken.wait().__await__()
        self.result()


@dataclass(eq=False, slots=True)
class RequestContext:
    """`Requests` changes it, on the event loop. Other threads may read `state`, `ready` and `released`."""

    chain: Chain
    keys: list[Key]
    """The chain's own list, which grows in place."""
    timeout_s: float | None
    use: RequestUsage
    ready: Ready
    released: Ready
    tokens: int
    """So far. The caller's thread keeps this up to date."""
    line: Line | None = None
    """What is recorded of it."""
    state: State = State.WAITING
    slots: "Slots[RequestContext] | None" = None
    """Where it has a slot, or queues for one."""
    asked_s: float = 0.0
    timer: asyncio.TimerHandle | None = None
    reservations: list[tuple[Reservations, Reservation]] = field(default_factory=list)
    shown: bool = False
    """Whether the caller has its pages."""
    prefetch: asyncio.Task[None] | None = None
    prefetching: bool = False
    """Whether that task is reading now, rather than waiting for room or keeping it."""
    leaving: asyncio.Task[None] | None = None
    """Lets go of the claims of an earlier state, once that is safe."""

    @property
    def long(self) -> bool:
        return self.use.label.length == "long"


def release(reservations: Sequence[tuple[Reservations, Reservation]]) -> None:
    """Tail first, so that a head stays the more recent. Each is released even if another raises."""
    with ExitStack() as stack:
        for owner, reservation in reservations:
            stack.callback(owner.release, reservation)

"""A request as the event loop knows it: its state, its slot, and its reservations in the tiers."""

import asyncio
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from kvtier.engine.calls.args import RequestUsage
from kvtier.engine.recording.journal import Line
from kvtier.errors import KVTierError
from kvtier.index.reservations import Reservation, ReservationLevel, Reservations
from kvtier.keys import Chain, Key
from kvtier.policy.hits import SideKeys
from kvtier.policy.slots import Slots
from kvtier.policy.states import RULES, State
from kvtier.runtime.forks import PrivateFuture
from kvtier.runtime.waiting import running_loop
from kvtier.tiers.base import Tier
from kvtier.tiers.stack import TierStack

TierReservation = tuple[Reservations, Reservation]
"""A reservation, and the tier's list of them that it is in."""


class Fence(Protocol):
    """A point in a caller's GPU stream."""

    async def passed(self) -> None: ...


class Ready(PrivateFuture[None]):
    """A future for a request's slot or pins. Await it, wait with `result()`, or poll it with `done()` or `if`."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        super().__init__()
        self._loop = loop
        self.set_running_or_notify_cancel()  # so that a waiter's cancel ends only its own wait

    def __bool__(self) -> bool:
        """Return `done()`, or raise its error, so that a loop which polls cannot wait for ever."""
        if done := self.done():
            self.result()
        return done

    def result(self, timeout: float | None = None) -> None:
        if not self.done() and self._loop is not None and self._loop is running_loop():
            raise KVTierError("result() would stop the cache's own event loop. Await this, or poll it with `if`.")
        super().result(timeout)

    def add_done_callback(self, fn: Callable[[Future[None]], object]) -> None:
        """On an event loop the callback runs in a later turn, so it never finds the cache half way through a change."""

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
class RunningLoad:
    """One get of a request. It is also a `Fence`, which is passed once the get has let go of the caller's memory."""

    deadline: asyncio.Timeout
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    async def passed(self) -> None:
        await self.ended.wait()


@dataclass(eq=False, slots=True)
class RequestContext:
    """One request's state. Only the event loop changes it. Other threads may read `state`, `ready` and `released`."""

    chain: Chain
    keys: list[Key]
    """The list of the chain's keys, which grows in place."""
    timeout_s: float | None
    """How long it may wait for a slot."""
    use: RequestUsage
    ready: Ready
    released: Ready
    tokens: int
    """Its length so far. The caller's thread keeps this up to date."""
    sides: Sequence[SideKeys] = ()
    """The kinds of side block that its model has."""
    checkpoint: Sequence[Key] = ()
    """The side blocks that its get is expected to load."""
    line: Line | None = None
    """Its line in the trace that is being recorded."""
    state: State = State.WAITING
    slots: "Slots[RequestContext] | None" = None
    """The slots of which it has one, or for which it queues."""
    asked_s: float = 0.0
    timer: asyncio.TimerHandle | None = None
    reservations: list[TierReservation] = field(default_factory=list)
    has_pages: bool = False
    """Whether `pages` has given the caller its blocks in place."""
    loads: set[RunningLoad] = field(default_factory=set)
    stops: int = 0
    """How often its loads have been stopped. A get that was called before the latest time never begins."""
    prefetch: asyncio.Task[None] | None = None
    is_prefetching: bool = False
    """Whether the prefetch is reading now. Before that it waits for its share, and afterwards it keeps that."""
    releasing: asyncio.Task[None] | None = None
    """Releases the reservations of an earlier state, once that is safe."""

    @property
    def long(self) -> bool:
        return self.use.label.length == "long"

    def reserve_all(self, tiers: TierStack) -> None:
        """Reserve the chain and the checkpoint. The checkpoint is never used in place, so it is never pinned."""
        self.reserve(tiers, self.chain.keys, self.checkpoint)

    def reserve(self, tiers: TierStack, keys: Sequence[Key], checkpoint: Sequence[Key] = ()) -> None:
        """Reserve keys in the tiers that are homes, as firmly as the request's state says."""
        levels = RULES[self.state].reservations
        for home, tier in tiers.roles.homes.items():
            if keys and tier.reservations is not None and home in levels:
                own = [*keys, *checkpoint] if checkpoint and levels[home] < ReservationLevel.PINNED else keys
                self.reservations.append((tier.reservations, tier.reservations.take(own, levels[home])))

    def reserve_lost(self, tiers: TierStack, tier: Tier) -> None:
        """Reserve again the keys whose blocks a tier has removed. A reservation stays with the removed block."""
        slots = {slot for owner, own in self.reservations if owner is tier.reservations for slot in own.slots}
        found = zip(self.keys, tier.blocks.table.find_all(self.keys), strict=True)
        self.reserve(tiers, [key for key, slot in found if slot not in slots])

    def stop_loads(self) -> list[Fence]:
        """End its gets as soon as their copies in flight allow, and return them, with the copies of earlier ones."""
        self.stops += 1
        for load in self.loads:
            if not load.deadline.expired():
                load.deadline.reschedule(0)
        return [*self.loads, *self.use.copies]

    def stop_prefetch(self) -> None:
        if self.prefetch is not None:
            self.prefetch.cancel()
        self.prefetch, self.is_prefetching = None, False


def release(reservations: Sequence[TierReservation]) -> None:
    """Release the last first, so that a chain's head counts as the more recently used. An error skips none."""
    with ExitStack() as stack:
        for owner, reservation in reservations:
            stack.callback(owner.release, reservation)

"""The second half of a get that loads layer by layer: the copy that goes on after the get has returned.

- The get pins the blocks that it finds in, or brings into, a tier in memory. They are verified by then. It copies all
  other blocks to the caller itself, before it returns.
- A hit that has been returned is always completed. A purge or a close only lifts the link's rate.
- The copy has a thread of its own and needs nothing from the event loop, so a model may block the loop while it waits.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from kvtier.engine.calls.transfers import Transfers
from kvtier.errors import KVTierError
from kvtier.index.block_index import STORED
from kvtier.keys import Key
from kvtier.memory.buffers import Buffers
from kvtier.memory.copier import QUEUED_COPIES, link_between
from kvtier.runtime import clock
from kvtier.runtime.forks import PrivateFuture
from kvtier.runtime.link_queue import LinkQueue, Permit
from kvtier.runtime.waiting import log_failure, wait_through_cancels
from kvtier.runtime.workers import run_alone
from kvtier.tiers.base import Pin, Tier
from kvtier.transfer.flow import Flow

GROUP_BYTES = 16 << 20
"""The first layers are copied together until they make this much, so that a model can begin soon."""
GROUP_GROWTH = 4
"""Later groups double, up to this multiple. A GPU's bus moves a small one sooner than Python prepares the next."""


class LayerDest(Protocol):
    """A caller's rows. An *event* marks the end of copies that were queued on a GPU. On the CPU there are none."""

    @property
    def layers(self) -> int:
        """How many layers the deepest part has."""

    def queue(self, layers: range, sources: Sequence[tuple[int, Buffers]]) -> Sequence[Any]:
        """Copy these layers out of whole blocks, each run of which comes with its position. Return the events."""

    def finish(self, events: Sequence[Any]) -> None:
        """Wait for events on this thread."""

    def order_after(self, events: Sequence[Any]) -> None:
        """Make this thread's later work follow events."""


@dataclass(slots=True)
class _Held:
    """Pinned blocks that follow one another in the chain, from `position` on."""

    position: int
    pin: Pin
    link: str


class _LinkUse(NamedTuple):
    """A copy's turn on one link."""

    queue: LinkQueue
    size_bytes: int
    permit: Permit | None


class LayeredCopy:
    """One such copy. The event loop fills and starts it. Any thread may call `wait`."""

    def __init__(self, transfers: Transfers, dest: LayerDest, copied: PrivateFuture[None]) -> None:
        """`copied` is set once nothing more is written to `dest`."""
        self._dest: LayerDest | None = dest
        self._layers, self.copied = dest.layers, copied
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done once the pins have been released too."""
        self.is_settled = False
        """Whether the get has its result, so that only this copy is left."""
        self.needs_wait = True
        """Whether the caller has yet to wait for the last layer."""
        self._held: list[_Held] = []
        self._changed = threading.Condition()
        self._events: list[Sequence[Any]] = []  # of each layer that has been queued
        self._has_ended = False
        self._error: BaseException | None = None
        self._hurry = threading.Event()
        self._turn_deadline: asyncio.Timeout | None = None
        self._uses: list[_LinkUse] = []
        self._transfers = transfers
        transfers.tasks.spawn(self._outlast())

    def hold(self, tiers: Sequence[Tier], position: int, keys: Sequence[Key], dest: Buffers) -> bool:
        """Pin these blocks in the first of some tiers in memory that has them all. Return False if none has."""
        for tier in tiers:
            state, slots = tier.blocks.run(keys)
            if state == STORED and len(slots) == len(keys):
                source = tier.memory(slots[:1])
                assert source is not None
                self._held.append(_Held(position, Pin(tier, slots), link_between(source, dest)))
                return True
        return False

    async def start(self, stop: int, flow: Flow, timeout_s: float | None) -> None:
        """Begin to copy the blocks before `stop`, in their turn on the link, or after `timeout_s` without one."""
        self.is_settled = True
        for held in self._held:
            held.pin.shorten(max(stop - held.position, 0))
        self._held = sorted((held for held in self._held if held.pin), key=lambda held: held.position)
        if self._held:
            begin_s = await self._take_turns(flow, timeout_s)
            # The thread starts now, since the caller may block the loop as soon as it has its hit.
            run_alone(self._copy, self._sources(), begin_s).add_done_callback(lambda _: self.end())
        else:
            self.end()

    def end(self) -> None:
        """Give everything back. Call it if the get raises, in which case no copy has been started."""
        while self._held:
            self._held.pop().pin.release()
        for use in self._uses:
            use.queue.leave([use.permit] if use.permit else [])
        self._announce_end()
        self.ended.set_result(None)
        self._transfers.released.pulse()

    def hurry(self) -> None:
        """Go on without a turn and without a rate, since a purge or a close is waiting."""
        self._hurry.set()
        if self._turn_deadline is not None and not self._turn_deadline.expired():
            self._turn_deadline.reschedule(0)

    async def passed(self) -> None:
        await asyncio.shield(self.ended)

    def wait(self, layer: int) -> None:
        """Make the calling thread's later work follow the copy of this layer and of all before it."""
        if not self.copied.done():
            layer = min(layer, self._layers - 1)
            with self._changed:  # to wait for an event that has yet to be recorded would do nothing
                self._changed.wait_for(lambda: len(self._events) > layer or self._has_ended)
                dest, events = self._dest, () if self._has_ended else self._events[layer]
            if dest is not None:
                dest.order_after(events)
        if self._error is not None:
            raise KVTierError("The copy of a hit's layers failed, so its KV is incomplete.") from self._error
        if layer >= self._layers - 1:
            self.needs_wait = False

    async def _take_turns(self, flow: Flow, timeout_s: float | None) -> float:
        """Enter each link as one move. Return when the rates let the copy begin, by `time.monotonic`."""
        delay_s = 0.0
        for name in sorted({held.link for held in self._held}):
            pins = [held.pin for held in self._held if held.link == name]
            queue = self._transfers.copier.queues[name]
            size_bytes = sum(sum(pin.tier.blocks.sizes(pin.slots)) for pin in pins)
            permit = queue.try_enter(size_bytes, flow)
            if permit is None and not self._hurry.is_set():
                with suppress(TimeoutError):
                    try:
                        async with asyncio.timeout(timeout_s) as self._turn_deadline:
                            permit = await queue.enter(size_bytes, flow)
                    finally:
                        self._turn_deadline = None
            if permit is None:
                delay_s, timeout_s = max(delay_s, queue.link.paid_until_s - clock.now_s()), 0
                queue.link.charge(size_bytes, clock.now_s())
            self._uses.append(_LinkUse(queue, size_bytes, permit))
        return time.monotonic() + delay_s

    def _sources(self) -> list[tuple[int, Buffers]]:
        runs: list[tuple[int, Tier, list[int]]] = []
        for held in self._held:
            if runs and runs[-1][1] is held.pin.tier and runs[-1][0] + len(runs[-1][2]) == held.position:
                runs[-1][2].extend(held.pin.slots)
            else:
                runs.append((held.position, held.pin.tier, list(held.pin.slots)))
        return [(position, source) for position, tier, slots in runs if (source := tier.memory(slots)) is not None]

    async def _outlast(self) -> None:
        """Be a task of the cache's until the end, so that a close does not give back the memory that is read."""
        await wait_through_cancels(self.ended)
        if self._error is not None:
            log_failure(self._error)

    def _copy(self, sources: list[tuple[int, Buffers]], begin_s: float) -> None:
        dest, layers, uses, queued = self._dest, self._layers, self._uses, deque[Sequence[Any]]()
        assert dest is not None
        size_bytes = sum(use.size_bytes for use in uses)
        rated_s = max((use.size_bytes / rate for use in uses if (rate := use.queue.link.rate)), default=0.0)
        max_bytes = min(use.queue.link.slice_bytes(GROUP_GROWTH * GROUP_BYTES) for use in uses)
        try:
            try:
                for group in layer_groups(layers, size_bytes, max_bytes):
                    self._hurry.wait(begin_s + rated_s * group.start / layers - time.monotonic())
                    if len(queued) == QUEUED_COPIES:
                        dest.finish(queued.popleft())
                    queued.append(dest.queue(group, sources))
                    with self._changed:
                        self._events += [queued[-1]] * len(group)
                        self._changed.notify_all()
            finally:
                dest.finish(queued[-1] if queued else ())
        except Exception as error:
            self._error = error
        self._announce_end()

    def _announce_end(self) -> None:
        """Let go of `dest` too, since a hit that is kept must not keep the caller's pool alive."""
        with self._changed:
            is_first, self._has_ended, self._dest, self._events = not self._has_ended, True, None, []
            self._changed.notify_all()
        if is_first:
            self.copied.set_result(None)


def layer_groups(layers: int, size_bytes: int, max_bytes: int) -> Iterator[range]:
    """Cut layers that have `size_bytes` together into the groups that are copied at once."""
    first, group_bytes = 0, min(GROUP_BYTES, max_bytes)
    while first < layers:
        yield (group := range(first, min(first + max(group_bytes * layers // size_bytes, 1), layers)))
        first, group_bytes = group.stop, min(2 * group_bytes, max_bytes)

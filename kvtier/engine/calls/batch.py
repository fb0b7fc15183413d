"""A step: a few neighbouring blocks of one call on their way, and all that they hold meanwhile."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from kvtier.engine.parts import Parts
from kvtier.errors import Faults, Reason
from kvtier.memory.buffers import HostBuffers
from kvtier.memory.staging import Staged
from kvtier.runtime.waiting import log_failure
from kvtier.tiers.base import Pin, Tier
from kvtier.transfer.flow import Flow


class Batch:
    """It runs as a task of the cache's, so a caller can leave while a drive still has the step's buffers.

    It *lands* when the caller's part is done. A put's step then goes on, down the tiers.
    """

    def __init__(self, parts: Parts, first: int, count: int) -> None:
        self.first, self.count = first, count
        self.size_bytes = 0
        self.pins: list[Pin] = []
        self.undo: list[Callable[[], None]] = []
        """Whatever else is to be done at release."""
        self._staged: Staged | None = None
        self.faults: Faults | None = None
        """None until it has landed."""
        self.landed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.task: asyncio.Task[None] | None = None
        self.on_error: Callable[[BaseException], None] = log_failure
        """Told of an unexpected exception that ends the step before it has landed. A later one is logged."""
        self._parts = parts

    def add(self, pin: Pin) -> None:
        """Take over a hold. The step shrinks to its shortest."""
        self.pins.append(pin)
        self.shorten(len(pin))

    def shorten(self, count: int) -> None:
        if count < self.count:
            self.count = count
            for pin in self.pins:
                pin.shorten(count)

    @property
    def staged_buffers(self) -> HostBuffers | None:
        return None if self._staged is None else self._staged.buffers

    async def stage(
        self, tier: Tier, sizes: Sequence[int], flow: Flow, *, read: bool, wait: bool = True
    ) -> HostBuffers | None:
        """Take buffers for blocks on their way from or to a durable tier."""
        self._staging = self._parts.stagings[tier.name]
        self._staged = await self._staging.take(sizes, flow, read=read, wait=wait)
        return self.staged_buffers

    def unstage(self) -> None:
        if (staged := self._staged) is not None:
            self._staged = None
            self._staging.give(staged)

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """`work` should end with `release`. The callback covers errors, and a cancel before it began."""
        self.task = self._parts.tasks.spawn(work, logged=False)
        self.task.add_done_callback(self._ended)
        return self.task

    def hand_over(self) -> "Batch":
        """Return a new step that has taken over this one's holds, and what is to be done at their release."""
        other = Batch(self._parts, self.first, self.count)
        other.pins, other.undo, self.pins, self.undo = self.pins, self.undo, [], []
        return other

    def land(self, faults: Faults) -> None:
        if self.faults is None:
            self.faults = faults
            if not self.landed.done():
                self.landed.set_result(None)

    def fail(self, reason: Reason) -> None:
        if self.faults is None:
            self.land(dict.fromkeys(range(self.count), reason))

    def release(self) -> None:
        try:
            while self.pins:
                self.pins.pop().release()
            self.unstage()
            while self.undo:
                self.undo.pop()()
        except Exception:
            self.release()  # the rest
            raise
        if self.task is not None:
            self._parts.released.pulse()

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            (self.on_error if self.faults is None else log_failure)(error)
        self.fail(Reason.CLOSED if task.cancelled() else Reason.IO_ERROR)
        self.release()

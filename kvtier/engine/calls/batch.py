"""A batch: some neighbouring blocks of one call on their way, and all that they occupy meanwhile."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Self

from kvtier.engine.calls.pacing import FEW_BLOCKS
from kvtier.engine.calls.transfers import Transfers
from kvtier.errors import Faults, Reason
from kvtier.memory.relay import StagingBuffers
from kvtier.memory.staging import Staged, Staging
from kvtier.runtime.turns import Budgeted
from kvtier.runtime.waiting import log_failure
from kvtier.tiers.base import Pin, Tier
from kvtier.transfer.flow import Flow


class Batch:
    """Owns the pins and the staging buffers of `count` blocks, from position `first` of a chain on.

    It runs as a task of the cache's, so a caller can leave while a hung drive still has the buffers. A batch *lands*
    when the part that the caller waits for is done. A put's batch then goes on as a write-back.
    """

    def __init__(self, transfers: Transfers, first: int, count: int) -> None:
        self.first, self.count = first, count
        self.size_bytes = 0
        self.pins: list[Pin] = []
        """The tier that the blocks come from or go to first, and then the others on their way."""
        self.cleanups: list[Callable[[], None]] = []
        """Run at `release`, last first."""
        self.faults: Faults | None = None
        """None until the batch has landed."""
        self.task: asyncio.Task[None] | None = None
        self._transfers = transfers
        self._staged: tuple[Staging, Staged] | None = None
        self._landed: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.task is None:
            self.release()

    def add(self, pin: Pin) -> None:
        """Take over a pin. The batch shrinks to the shortest of its pins."""
        self.pins.append(pin)
        self.shorten(len(pin))

    def shorten(self, count: int) -> None:
        if count < self.count:
            self.count = count
            for pin in self.pins:
                pin.shorten(count)

    @property
    def staged(self) -> StagingBuffers | None:
        return None if self._staged is None else self._staged[1].buffers

    async def stage(
        self, tier: Tier, sizes: Sequence[int], flow: Flow, *, read: bool, wait: bool = True
    ) -> StagingBuffers | None:
        """Take staging buffers of a tier behind I/O. Return None if there are none to be had."""
        assert tier.staging is not None
        if staged := await tier.staging.take(sizes, flow, read=read, wait=wait):
            self._staged = tier.staging, staged
        return self.staged

    def unstage(self) -> None:
        if self._staged is not None:
            (staging, staged), self._staged = self._staged, None
            staging.give(staged)

    def start(
        self, work: Coroutine[Any, Any, None], on_error: Callable[[BaseException], None] = log_failure
    ) -> asyncio.Task[None]:
        """Run the work, which should end with `release`. The batch is also released if it raises or is cancelled.

        `on_error` gets an exception that ends the work before the batch has landed. A later one is logged.
        """

        def ended(task: asyncio.Task[None]) -> None:
            self._transfers.on_stuck.pop(task, None)
            if not task.cancelled() and (error := task.exception()):
                (on_error if self.faults is None else log_failure)(error)
            self.fail(Reason.CLOSED if task.cancelled() else Reason.IO_ERROR)
            self.release()

        if self.count > FEW_BLOCKS:
            work = Budgeted(work, self._transfers.budget)
        self.task = self._transfers.tasks.spawn(work, on_end=ended)
        self._transfers.on_stuck[self.task] = self.step_aside
        return self.task

    def step_aside(self) -> None:
        """Give up the keys of the blocks that have yet to arrive, so that they can be stored again."""
        for pin in self.pins:
            pin.remove_pending()

    def hand_over(self) -> "Batch":
        """Return a new batch that has taken over this one's pins and cleanups."""
        other = Batch(self._transfers, self.first, self.count)
        other.pins, other.cleanups, self.pins, self.cleanups = self.pins, self.cleanups, [], []
        return other

    def land(self, faults: Faults) -> None:
        if self.faults is None:
            self.faults = faults
            if self._landed is not None and not self._landed.done():
                self._landed.set_result(None)

    async def landing(self) -> None:
        """For the batch's call: wait until it has landed."""
        if self.faults is None:
            self._landed = asyncio.get_running_loop().create_future()
            await self._landed

    def fail(self, reason: Reason) -> None:
        if self.faults is None:
            self.land(dict.fromkeys(range(self.count), reason))

    def release(self) -> None:
        """Give everything back, even if some of that raises. It is safe to repeat."""
        try:
            while self.pins:
                self.pins.pop().release()
            self.unstage()
            while self.cleanups:
                self.cleanups.pop()()
        except Exception:
            self.release()
            raise
        if self.task is not None:
            self._transfers.released.pulse()

"""A step: a few neighbouring blocks of one call on their way, and all that they hold meanwhile."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any

from kvtier.devices.memory import HostBuffers
from kvtier.engine.parts import Parts
from kvtier.errors import Faults, Reason
from kvtier.tiers.base import Hold
from kvtier.transfer.link import Priority


class Step:
    """It runs as a task of the cache's, so a caller can leave while a drive still has the step's buffers.

    It *lands* when the caller's part is done. A put's step then goes on, down the tiers.
    """

    def __init__(self, parts: Parts, first: int, count: int) -> None:
        self.first, self.count = first, count
        self.size_bytes = 0
        self.holds: list[Hold] = []
        self.staged: HostBuffers | None = None
        self.faults: Faults | None = None
        """None until it has landed."""
        self.landed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.task: asyncio.Task[None] | None = None
        self._parts = parts

    def add(self, hold: Hold) -> None:
        """Take over a hold. The step shrinks to its shortest."""
        self.holds.append(hold)
        if len(hold) < self.count:
            self.count = len(hold)
            for other in self.holds:
                other.shorten(self.count)

    async def stage(self, sizes: Sequence[int], priority: Priority, *, wait: bool = True) -> HostBuffers | None:
        self.staged = await self._parts.staging.take(sizes, priority, wait=wait)
        return self.staged

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """`work` should end with `release`. The callback covers errors, and a cancel before it began."""
        self.task = self._parts.tasks.spawn(work)
        self.task.add_done_callback(self._ended)
        return self.task

    def land(self, faults: Faults) -> None:
        if self.faults is None:
            self.faults = faults
            if not self.landed.done():
                self.landed.set_result(None)

    def fail(self, reason: Reason) -> None:
        if self.faults is None:
            self.land(dict.fromkeys(range(self.count), reason))

    def release(self) -> None:
        while self.holds:
            self.holds.pop().release()
        if self.staged is not None:
            self._parts.staging.give(self.staged)
            self.staged = None
        if self.task is not None:
            self._parts.released.pulse()

    def _ended(self, task: asyncio.Task[None]) -> None:
        self.fail(Reason.CLOSED if task.cancelled() else Reason.IO_ERROR)
        self.release()

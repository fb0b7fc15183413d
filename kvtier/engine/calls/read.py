"""One read of the drive or the server, shared by every get that wants its blocks while it lasts."""

import asyncio
from collections.abc import Sequence
from itertools import repeat

from kvtier.engine.calls.batch import Batch
from kvtier.engine.parts import Parts
from kvtier.errors import Faults, Reason
from kvtier.memory.buffers import Buffers
from kvtier.runtime import clock
from kvtier.runtime.waiting import log_failure
from kvtier.transfer.flow import Flow, Priority


class Read(Batch):
    """It belongs to no call: it goes on while any wants it, and keeps its buffers until the last has left.

    Its holds are the durable tier's blocks, and then their new place in the host tier, if it reads into that.
    """

    def __init__(self, parts: Parts, first: int, count: int, flow: Flow) -> None:
        super().__init__(parts, first, count)
        self.flow = flow
        self.slots: list[int] = []
        self.buffers: Buffers | None = None
        self.lent = False
        """Whether the buffers are the memory of the caller who began it."""
        self.placed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done once it has its buffers, or has failed."""
        self.on_error = self._pass_on
        self._error: BaseException | None = None
        self._users = 0
        self._listed: dict[int, Read] | None = None
        self._wakers: list[asyncio.Future[None]] = []

    def begin(self, sizes: Sequence[int], parent_arrives: asyncio.Future[bool] | None, linked: bool) -> None:
        """Without buffers yet, it waits for staging."""
        self.slots = self.pins[0].slots
        self.start(self._read(sizes, parent_arrives, linked))
        if (reading := self._parts.reading[self.pins[0].tier.name]).keys().isdisjoint(self.slots):
            self._listed = reading
            reading.update(zip(self.slots, repeat(self)))
        if self.buffers is not None:
            self.placed.set_result(None)

    def join(self, batch: Batch, flow: Flow) -> None:
        self._users += 1
        batch.undo.append(self._leave)
        if flow.priority is Priority.WAITED:
            raise_priority(self._parts, self.flow)

    async def arrival(self) -> Faults:
        """Wait for the read to end. An unexpected exception in it is raised in each get that has joined it."""
        if self.faults is None:
            self._wakers.append(waker := asyncio.get_running_loop().create_future())
            await waker
        if self._error is not None:
            raise self._error
        return self.faults or {}

    def land(self, faults: Faults) -> None:
        self._unlist()
        for future in (self.placed, *self._wakers):
            if not future.done():
                future.set_result(None)
        super().land(faults)

    def release(self) -> None:
        if not self._users:
            super().release()

    def _pass_on(self, error: BaseException) -> None:
        self._error = error
        if not self._users:
            log_failure(error)

    def _leave(self) -> None:
        self._users -= 1
        if self.faults is not None:
            self.release()
        elif not self._users and self.task is not None:
            self._unlist()
            self.task.cancel()

    def _unlist(self) -> None:
        if self._listed is not None:
            list(map(self._listed.pop, self.slots, repeat(None)))
            self._listed = None

    async def _read(self, sizes: Sequence[int], parent_arrives: asyncio.Future[bool] | None, linked: bool) -> None:
        source, *above = self.pins
        if self.buffers is None:
            self.buffers = await self.stage(source.tier, sizes, self.flow, read=True)
            if self.buffers is None:
                return self.fail(Reason.BUSY)
            self.placed.set_result(None)
        faults = await source.tier.read(source.slots, self.buffers, self.flow)
        # Nothing behind a failed block is promoted.
        if above and (parent_arrives is None or await asyncio.shield(parent_arrives)):
            above[0].commit(from_first(faults, self.count) if linked else faults)
        return self.land(faults)


def raise_priority(parts: Parts, flow: Flow) -> None:
    """Somebody has come to wait for a prefetch."""
    if flow.priority is not Priority.WAITED:
        queues = [parts.queues[f"{tier.name}_read"] for tier in parts.tiers if tier.durable]
        recalled = [queue.link.recall(flow, clock.now_s()) for queue in queues]
        flow.priority = Priority.WAITED
        for queue, turns in zip(queues, recalled, strict=True):
            queue.submit(turns)


def from_first(faults: Faults, count: int) -> Faults:
    """In a chain, a block that fails takes with it all that follow."""
    return dict.fromkeys(range(min(faults), count), faults[min(faults)]) if faults else faults

"""Reads of tiers behind I/O. Gets that want the same blocks at the same time share one."""

import asyncio
from collections.abc import Sequence
from itertools import repeat
from weakref import WeakKeyDictionary

from kvtier.engine.calls.batch import Batch
from kvtier.engine.calls.transfers import Transfers
from kvtier.errors import Faults, Reason
from kvtier.memory.buffers import Buffers, HostBuffers
from kvtier.memory.relay import Delivery, with_delivery
from kvtier.runtime import clock
from kvtier.runtime.link_queue import LinkQueue
from kvtier.runtime.waiting import log_failure
from kvtier.tiers.base import Tier
from kvtier.transfer.flow import Flow, Priority


class Read(Batch):
    """One read. It belongs to no call: it runs while any get has joined it, and keeps `dest` until the last has left.

    Its first pin is on the blocks that it reads. If it reads straight into host RAM, the second is on that room.
    """

    def __init__(self, transfers: Transfers, first: int, count: int, flow: Flow) -> None:
        super().__init__(transfers, first, count)
        self.flow = flow
        self.slots: list[int] = []
        self.dest: Buffers | None = None
        self.is_lent = False
        """Whether `dest` is the memory of the caller whose get began the read."""
        self.has_dest: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done once the read has its `dest`, or has failed."""
        self.delivery: Delivery | None = None
        """The offer of the get that began the read."""
        self._error: BaseException | None = None
        self._users = 0
        self._listed_in: dict[int, Read] | None = None
        self._waiters: list[asyncio.Future[None]] = []

    def begin(
        self,
        joinable: dict[int, "Read"],
        sizes: Sequence[int],
        head_is_whole: asyncio.Future[bool] | None,
        linked: bool,
    ) -> None:
        """Start, and enter the tier's `joinable` reads. Without a `dest` yet, the read first waits for staging."""
        self.slots = self.pins[0].slots
        self.start(self._read(sizes, head_is_whole, linked), self._keep_error)
        if joinable.keys().isdisjoint(self.slots):
            self._listed_in = joinable
            joinable.update(zip(self.slots, repeat(self)))
        if self.dest is not None:
            self.has_dest.set_result(None)

    def join(self, batch: Batch) -> None:
        """Keep the read and its `dest` until this batch is released."""
        self._users += 1
        batch.cleanups.append(self._leave)

    def claim(self) -> bool:
        """Return whether only one get needs the blocks, and not in `dest`. If so, no other can join from now on."""
        if is_alone := self._users == 1 and len(self.pins) == 1:
            self._unlist()
        return is_alone

    async def arrival(self) -> Faults:
        """Wait for the read to end. An unexpected exception in it is raised in each get that has joined it."""
        if self.faults is None:
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            await waiter
        if self._error is not None:
            raise self._error
        return self.faults or {}

    def land(self, faults: Faults) -> None:
        self._unlist()
        self.delivery = None  # it refers back to this
        for future in (self.has_dest, *self._waiters):
            if not future.done():
                future.set_result(None)
        super().land(faults)

    def step_aside(self) -> None:
        self._unlist()
        super().step_aside()

    def release(self) -> None:
        if not self._users:
            super().release()

    def _keep_error(self, error: BaseException) -> None:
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
        if self._listed_in is not None:
            list(map(self._listed_in.pop, self.slots, repeat(None)))
            self._listed_in = None

    async def _read(self, sizes: Sequence[int], head_is_whole: asyncio.Future[bool] | None, linked: bool) -> None:
        stored, *promoted = self.pins
        if self.dest is None:
            self.dest = await self.stage(stored.tier, sizes, self.flow, read=True)
            if self.dest is None:
                return self.fail(Reason.BUSY)
            self.has_dest.set_result(None)
        dest: Buffers = self.dest
        if self.delivery is not None and isinstance(dest, HostBuffers):
            dest = with_delivery(dest, self.delivery)
        faults = await stored.tier.read(stored.slots, dest, self.flow)
        # No block that comes after a failed one is promoted.
        if promoted and (head_is_whole is None or await asyncio.shield(head_is_whole)):
            promoted[0].commit(from_first(faults, self.count) if linked else faults)
        return self.land(faults)


JoinableReads = WeakKeyDictionary[Tier, dict[int, Read]]
"""The reads in flight, by tier and slot."""


def raise_priority(flow: Flow, queues: Sequence[LinkQueue]) -> None:
    """Move a prefetch's queued reads forward, because a caller now waits for them."""
    recalled = [queue.link.recall(flow, clock.now_s()) for queue in queues]
    flow.priority = Priority.WAITED
    for queue, permits in zip(queues, recalled, strict=True):
        queue.submit(permits)


def from_first(faults: Faults, count: int) -> Faults:
    """Extend the first fault to all later blocks, as a chain requires."""
    return dict.fromkeys(range(min(faults), count), faults[min(faults)]) if faults else faults

"""Giving each batch its room in the log. A stream fills one open segment after another.

A stream keeps its segment only while it uses it. It gives the segment back when it has been idle for `IDLE_S`, and
after a time slice if other writers are waiting. So any number of writers can share a store.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from kvtier.errors import Reason
from kvtier.policy.extents import BatchPacker
from kvtier.runtime.waiting import Tasks
from kvtier.tiers.ssd.log.leases import POLL_S
from kvtier.tiers.ssd.log.pool import SegmentPool
from kvtier.tiers.ssd.log.segment import OpenSegment
from kvtier.tiers.ssd.sharing.erase_lock import SegmentEraseLock

IDLE_S = 1.0
_TIME_SLICE_S = 0.25


@dataclass(slots=True)
class _Stream:
    """One stream's open segment, and when to give it back."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    open: OpenSegment | None = None
    leasing: asyncio.Task[None] | None = None
    idle_timer: asyncio.TimerHandle | None = None
    slice_ends_s: float = 0.0
    has_yielded: bool = False


class StreamAllocator:
    """Hands out extents in each stream's open segment, and leases the next segment when that one is full."""

    def __init__(
        self,
        acquire: Callable[[int], Awaitable[OpenSegment | None]],
        pool: SegmentPool,
        erase_lock: SegmentEraseLock,
        tasks: Tasks,
    ) -> None:
        """`acquire` opens a segment for a stream, or returns None if the log has no room."""
        self._acquire, self._pool, self._erase_lock, self._tasks = acquire, pool, erase_lock, tasks
        self._streams: dict[int, _Stream] = defaultdict(_Stream)

    async def allocate(self, number: int, batch: BatchPacker, used: dict[int, OpenSegment]) -> Reason:
        """Find room in a stream for a batch's leading blocks. Return why any others have none.

        Each segment that the batch gets room in is held, with its lock for writers, and added to `used`. The caller
        must `release` them however this ends.
        """
        stream = self._streams[number]
        async with stream.lock:
            while not batch.is_done:
                while stream.open is None or not stream.open.has_room:  # another stream may have filled a shared one
                    # The lease has a task of its own, so that a caller's cancel cannot stop it half way.
                    stream.leasing = stream.leasing or self._tasks.spawn(self._lease(number, stream))
                    await asyncio.shield(stream.leasing)
                    if stream.open is None:
                        return Reason.FULL
                    if stream.open.broken:  # to try again would evict one segment after another
                        return Reason.IO_ERROR
                if (at := stream.open.segment.number) not in used:
                    if not self._erase_lock.try_enter(at):
                        if not await self._erase_lock.wait(at):
                            self._give_back(stream)
                        continue
                    used[at] = stream.open
                    stream.open.hold()
                stream.open.take(batch)
            self._restart_idle_timer(stream)
            self._yield_if_contended(stream)
        return Reason.FULL

    def release(self, batch: BatchPacker, used: dict[int, OpenSegment]) -> None:
        for number, opened in used.items():
            self._erase_lock.leave(number)
            opened.landed(batch)
            opened.release()

    def pause(self) -> None:
        """Give back every stream's segment and handle."""
        for stream in self._streams.values():
            self._give_back(stream)

    async def _lease(self, number: int, stream: _Stream) -> None:
        try:
            self._give_back(stream)
            if stream.has_yielded:
                await asyncio.sleep(3 * POLL_S)  # long enough for a waiting writer to take the segment
            stream.open = await self._acquire(number)
            stream.has_yielded, stream.slice_ends_s = False, asyncio.get_running_loop().time() + _TIME_SLICE_S
        finally:
            stream.leasing = None
        if stream.open is not None:
            self._restart_idle_timer(stream)

    def _yield_if_contended(self, stream: _Stream) -> None:
        if (now_s := asyncio.get_running_loop().time()) > stream.slice_ends_s:
            stream.slice_ends_s, stream.has_yielded = now_s + _TIME_SLICE_S, self._pool.is_contended
            if stream.has_yielded:
                self._give_back(stream)

    def _restart_idle_timer(self, stream: _Stream) -> None:
        if stream.idle_timer is not None:
            stream.idle_timer.cancel()
        stream.idle_timer = asyncio.get_running_loop().call_later(IDLE_S, self._give_back_if_idle, stream)

    def _give_back_if_idle(self, stream: _Stream) -> None:
        """After a stall of the event loop, the timer may fire between a lease and the batch that waits for it."""
        (self._restart_idle_timer if stream.lock.locked() else self._give_back)(stream)

    def _give_back(self, stream: _Stream) -> None:
        if stream.idle_timer is not None:
            stream.idle_timer.cancel()
        if stream.open is not None:
            stream.open.release()
        stream.open = stream.idle_timer = None

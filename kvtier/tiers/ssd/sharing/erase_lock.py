"""Keeping a segment's writers and its eraser apart.

Each side takes its own lock and then checks for the other's, so they never both go ahead. A writer holds its lock only
while it has writes in flight. An idle writer keeps its lease, and the segment can be erased without its help.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from kvtier.runtime.shutdown import hidden_generator
from kvtier.tiers.ssd.format.superblock import FIRST_ERASER_LOCK
from kvtier.tiers.ssd.sharing.locks import Locks

PURGING_LOCK = FIRST_ERASER_LOCK

_POLL_S, _WRITERS_TIMEOUT_S = 0.002, 1.0


class SegmentEraseLock:
    """For each segment, a lock that any number of writers share and that an eraser takes alone."""

    def __init__(self, locks: Locks, timeout_s: float) -> None:
        """`timeout_s` is how long an eraser waits for another eraser, and then for the writers."""
        self._locks, self._timeout_s = locks, timeout_s
        self._writers: Counter[int] = Counter()
        self._slow: set[int] = set()

    def try_enter(self, number: int) -> bool:
        """Take the writers' lock, unless an eraser holds the segment or is waiting for it."""
        self.join(number)
        if not (free := self._locks.is_free(erasing_lock(number))):
            self.leave(number)
        return free

    async def wait(self, number: int) -> bool:
        """Wait a little for an eraser to leave. Return False if it has not, and the writer should go elsewhere."""
        if not (left := await _until(lambda: self._locks.is_free(erasing_lock(number)), _WRITERS_TIMEOUT_S)):
            self._slow.add(number)
        return left

    async def enter(self, number: int) -> None:
        """Take the writers' lock for work that the segment's other writers are waiting for.

        If such writers have entered already, this joins them even past a waiting eraser, or else all would deadlock.
        """
        while not self._writers[number]:
            if self.try_enter(number):
                return
            await asyncio.sleep(_POLL_S)
        self.join(number)

    def join(self, number: int) -> None:
        """Add one more holder of the writers' lock, which this process holds already."""
        if not self._writers[number]:
            self._locks.share(_writing(number), True)
        self._writers[number] += 1

    def leave(self, number: int) -> None:
        self._writers[number] -= 1
        if not self._writers[number]:
            del self._writers[number]
            self._locks.share(_writing(number), False)

    def is_active(self, number: int) -> bool:
        """Whether a writer in any process has writes in flight to the segment."""
        return bool(self._writers[number]) or not self._locks.is_free(_writing(number))

    def is_stalled(self, number: int) -> bool:
        """Whether an eraser that made a writer's `wait` time out still holds the segment."""
        if number in self._slow and self._locks.is_free(erasing_lock(number)):
            self._slow.remove(number)
        return number in self._slow

    @asynccontextmanager
    @hidden_generator
    async def exclusive(self, number: int) -> AsyncIterator[bool]:
        """Keep writers and other erasers out. Yield whether they have left in time."""
        if not await _until(lambda: self._locks.try_lock(erasing_lock(number)), self._timeout_s):
            yield False
            return
        try:
            yield await _until(lambda: not self.is_active(number), self._timeout_s)
        finally:
            self._locks.unlock(erasing_lock(number))


def erasing_lock(number: int) -> int:
    return FIRST_ERASER_LOCK + 2 * number + 1


def _writing(number: int) -> int:
    return FIRST_ERASER_LOCK + 2 * number + 2


async def _until(condition: Callable[[], bool], timeout_s: float) -> bool:
    now_s = asyncio.get_running_loop().time
    deadline_s = now_s() + timeout_s
    while not condition():
        if now_s() > deadline_s:
            return False
        await asyncio.sleep(_POLL_S)
    return True

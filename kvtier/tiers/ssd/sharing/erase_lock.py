"""Keeping a segment's writer and an eraser apart.

Each shows its own lock and then looks for the other's, so they never both go ahead. A writer shows its lock only while
it has something on its way. One that is idle keeps its segment, and need not answer for it to be erased.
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
    def __init__(self, locks: Locks) -> None:
        self._locks = locks
        self._writers: Counter[int] = Counter()
        self._slow: set[int] = set()

    def try_enter(self, number: int) -> bool:
        """Begin to write to a segment, unless an eraser wants it."""
        self.join(number)
        if not (free := self._locks.is_free(erasing_lock(number))):
            self.leave(number)
        return free

    async def wait(self, number: int) -> bool:
        """Wait a little for an eraser. Return False if it would be better to write elsewhere."""
        if not (left := await _until(lambda: self._locks.is_free(erasing_lock(number)), _WRITERS_TIMEOUT_S)):
            self._slow.add(number)
        return left

    async def enter(self, number: int) -> None:
        """For work that the segment's other writers wait for, so that it may not wait for the eraser behind them."""
        while not self._writers[number]:
            if self.try_enter(number):
                return
            await asyncio.sleep(_POLL_S)
        self.join(number)

    def join(self, number: int) -> None:
        """For more work beside some that has entered."""
        if not self._writers[number]:
            self._locks.show(_writing(number), True)
        self._writers[number] += 1

    def leave(self, number: int) -> None:
        self._writers[number] -= 1
        if not self._writers[number]:
            del self._writers[number]
            self._locks.show(_writing(number), False)

    def is_active(self, number: int) -> bool:
        """Whether a writer, in any process, has something on its way to the segment."""
        return bool(self._writers[number]) or not self._locks.is_free(_writing(number))

    def is_shunned(self, number: int) -> bool:
        """Whether an eraser that has outlasted a writer's patience is still there."""
        if number in self._slow and self._locks.is_free(erasing_lock(number)):
            self._slow.remove(number)
        return number in self._slow

    @asynccontextmanager
    @hidden_generator
    async def alone(self, number: int, timeout_s: float) -> AsyncIterator[bool]:
        """Keep writers and other erasers out. Yield whether they have left in time."""
        if not await _until(lambda: self._locks.try_lock(erasing_lock(number)), timeout_s):
            yield False
            return
        try:
            yield await _until(lambda: not self._writers[number] and self._locks.is_free(_writing(number)), timeout_s)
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

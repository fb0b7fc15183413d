"""Taking a segment from the pool that all processes share."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from itertools import islice, takewhile

from kvtier.policy.reclaim import SPARE_SEGMENTS, may_take_spare, reclaim_order
from kvtier.tiers.ssd.index import Segment
from kvtier.tiers.ssd.segment import OpenSegment, Store

RECLAIM_STREAM = 0xFFFF

_MOST_CLEANINGS = 16
_PATIENCE_S, _POLL_S = 3.0, 0.02


def candidates(store: Store) -> Iterator[Segment]:
    """Yield the segments that nobody is using, the cheapest to reclaim first."""
    segments = store.index.segments
    for facts in reclaim_order(segment.facts() for segment in segments):
        if store.locks.is_free(facts.number):
            yield segments[facts.number]


def spares(store: Store) -> list[Segment]:
    """Return the first few segments that can be written over without losing a wanted block."""
    return list(islice(takewhile(lambda s: not s.wanted_bytes, candidates(store)), SPARE_SEGMENTS + 1))


def lock(store: Store, segment: Segment) -> bool:
    """Lock a segment, provided that what is known of it is still true. Hold `follower.busy`."""
    if not store.locks.try_lock(segment.number):
        return False
    if not store.follower.is_current(segment.number):
        store.locks.unlock(segment.number)
        return False
    return True


class Leases:
    def __init__(self, store: Store, clean: Callable[[], Awaitable[bool]]) -> None:
        """`clean` starts to empty one more segment, and tells whether it could."""
        self._store, self._clean = store, clean

    async def acquire(self, stream: int) -> OpenSegment | None:
        """Carry on in an unfinished segment, else take a spare one, else make one, else evict one."""
        store, for_reclaim = self._store, stream == RECLAIM_STREAM
        cleanings_left = 0 if for_reclaim else _MOST_CLEANINGS
        deadline_s = asyncio.get_running_loop().time() + _PATIENCE_S
        while True:
            async with store.follower.busy:
                await store.follower.follow()
                if resumed := await self._resume(stream):
                    return resumed
                free = spares(store)
                if len(free) <= SPARE_SEGMENTS and not for_reclaim:
                    self._clean()
                if may_take_spare(len(free), for_reclaim=for_reclaim):
                    if lock(store, free[0]):
                        return await self._begin(free[0], stream)
                    continue
                if for_reclaim:
                    return None
                if not cleanings_left and (victim := self._lock_victim()):
                    return await self._begin(victim, stream)
            if cleanings_left:
                cleanings_left = cleanings_left - 1 if await self._clean() else 0
            elif asyncio.get_running_loop().time() < deadline_s:
                await asyncio.sleep(_POLL_S)  # every segment is leased. Idle writers give theirs back
            else:
                return None

    async def _resume(self, stream: int) -> OpenSegment | None:
        """A close, a kill or a pause must not cost the unused part of a segment."""
        store = self._store
        for number in [s.number for s in store.index.segments if self._unfinished(s, stream)]:
            if not store.locks.try_lock(number):
                continue
            await store.follower.catch_up([number])  # a killed writer may not have announced its last records
            segment = store.index.segments[number]
            if self._unfinished(segment, stream):
                return OpenSegment(store, segment, await store.pages.tail(number, segment.records))
            store.locks.unlock(number)
        return None

    def _unfinished(self, segment: Segment, stream: int) -> bool:
        layout = self._store.layout
        return (
            segment.stream == stream
            and segment.used_bytes < layout.segment_bytes
            and 0 < segment.records < layout.records_per_segment
        )

    def _lock_victim(self) -> Segment | None:
        """Lock the cheapest segment whose loss strands no block that is being moved."""
        index, blocks = self._store.index, self._store.index.blocks
        for segment in candidates(self._store):
            doomed = index.residents(segment, segment.members)
            doomed += blocks.tree.descendants(doomed, bool)
            if not any(map(blocks.pinned, doomed)) and lock(self._store, segment):
                blocks.counters.evictions["reclaim"] += sum(blocks.wanted[slot] for slot in doomed)
                return segment
        return None

    async def _begin(self, segment: Segment, stream: int) -> OpenSegment:
        index = self._store.index
        await self._store.follower.evict(segment)
        # The clock keeps a number from coming back after a power cut, and the maximum survives a clock step.
        index.renew(segment, max(time.time_ns(), *(known.lease + 1 for known in index.segments)), stream)
        return OpenSegment(self._store, index.segments[segment.number], [])

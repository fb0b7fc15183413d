"""Leasing an FDP drive's placement handles, and keeping its reclaim units aligned with segments.

A handle fills one reclaim unit at a time. So it serves one segment at a time, in one process. A segment's first payload
waits until the previous segment's have landed, and the handle is at the start of a unit. So no unit holds parts of two
segments, however the first ended: full, out of records, with failed writes or by a kill.
"""

import io
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from kvtier.io.namespace import Namespace
from kvtier.memory.buffers import round_up
from kvtier.placement.handles import DEFAULT_HANDLE, Roles
from kvtier.runtime.waiting import wait_uninterrupted
from kvtier.runtime.workers import run_on_descriptor
from kvtier.tiers.ssd.format.superblock import FIRST_HANDLE_LOCK, RECLAIM_STREAM, Superblock
from kvtier.tiers.ssd.index.extents import Segment
from kvtier.tiers.ssd.log.segment import OpenSegment
from kvtier.tiers.ssd.sharing.locks import Locks

log = logging.getLogger("kvtier")


@dataclass(eq=False, slots=True)
class HandleLease:
    """This process's hold on a placement handle. It lasts while any segment on the handle is in use."""

    number: int
    stream: int
    on_release: Callable[[], object] = lambda: None
    latest: OpenSegment | None = None
    users: int = 0

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self.on_release()


class HandleAllocator(Protocol):
    """Gives out placement handles, and the hints that steer a segment's writes on the drive."""

    roles: Roles
    streams: int

    def take(self, stream: int) -> HandleLease | None:
        """Return a handle for a stream's next segment. Only reclaim can get None, and then has to wait."""

    def borrow(self, segment: Segment) -> HandleLease | None:
        """Return the handle on which another stream began this segment, unless another process has it."""

    def hint(self, segment: Segment) -> int:
        """Return the placement hint for a segment's payloads."""

    def index_hint(self, segment: int) -> int: ...

    async def start_unit(self, segment: Segment) -> None:
        """Bring a new segment's handle to the start of a unit."""

    async def catch_up(self, segment: Segment) -> None:
        """Skip what a killed writer wrote to the unit and never recorded, so that segment and unit end together."""


class NoHandles:
    """The allocator for a drive without handles. Any number of segments may be open, even for one stream."""

    def __init__(self, layout: Superblock, life_of: Callable[[int], int] | None) -> None:
        self.roles = Roles.of(0)
        self.streams = self.roles.streams(layout.segments)
        self._life_of = life_of

    def take(self, stream: int) -> HandleLease | None:
        return HandleLease(DEFAULT_HANDLE, stream, users=1)

    def borrow(self, segment: Segment) -> HandleLease | None:
        return None if segment.handle else self.take(segment.stream)

    def hint(self, segment: Segment) -> int:
        return self._life_of(segment.stream) if self._life_of else 0

    def index_hint(self, segment: int) -> int:
        return 0

    async def start_unit(self, segment: Segment) -> None:
        """The drive has no reclaim units to align."""

    async def catch_up(self, segment: Segment) -> None:
        """Without reclaim units, the records alone tell how full a segment is."""


class FdpHandles:
    """The allocator for an FDP drive. A byte lock keeps each handle to one process."""

    def __init__(self, layout: Superblock, namespace: Namespace, file: io.FileIO, locks: Locks) -> None:
        self.roles = Roles.of(len(namespace.hints))
        self.streams = self.roles.streams(layout.segments)
        self._namespace, self._file, self._locks, self._unit_bytes = namespace, file, locks, layout.unit_bytes
        self._segment_bytes = layout.segment_bytes
        self._leases: dict[int, HandleLease] = {}
        self._warned = False

    def take(self, stream: int) -> HandleLease | None:
        if stream == RECLAIM_STREAM:
            # Reclaim never shares a stream's segment, since that stream may be waiting for reclaim.
            handle = self.roles.reclaim_handle
            return self._lease(handle, stream) if handle else HandleLease(handle, stream, users=1)
        for handle in self.roles.choices(stream, self.streams):
            if (handle not in self._leases or self._leases[handle].stream == stream) and (
                lease := self._lease(handle, stream)
            ):
                return lease
        shared = [handle for handle in self._leases if handle in self.roles.stream_handles]
        others = (*shared, *self.roles.last_resorts(self.streams))
        return next(filter(None, (self._lease(handle, stream if handle else 0) for handle in others)))

    def borrow(self, segment: Segment) -> HandleLease | None:
        if segment.handle in self.roles.stream_handles:
            return self._lease(segment.handle, segment.stream)
        return None if segment.handle else HandleLease(DEFAULT_HANDLE, segment.stream, users=1)

    def hint(self, segment: Segment) -> int:
        return self._hint(segment.handle, segment.number)

    def index_hint(self, segment: int) -> int:
        return self._hint(self.roles.index_handle, segment)

    async def start_unit(self, segment: Segment) -> None:
        if await self._filled_bytes(segment):
            try:
                await wait_uninterrupted(run_on_descriptor(self._namespace.start_unit, self._file, self.hint(segment)))
            except OSError as error:
                return self._warn(error)
            # A unit with defects is smaller than the drive says. The segment is shortened to match, since its overflow
            # would take a whole new unit.
            short_bytes = await self._filled_bytes(segment)
            segment.used_bytes = min(segment.used_bytes + short_bytes, self._segment_bytes)
        return None

    async def catch_up(self, segment: Segment) -> None:
        filled_bytes = await self._filled_bytes(segment)
        segment.used_bytes += max(filled_bytes - segment.used_bytes % self._unit_bytes, 0)

    def _lease(self, handle: int, stream: int) -> HandleLease | None:
        if handle not in self._leases:
            if handle and not self._locks.try_lock(FIRST_HANDLE_LOCK + handle):
                return None
            self._leases[handle] = HandleLease(handle, stream, lambda: self._release(handle))
        self._leases[handle].users += 1
        return self._leases[handle]

    def _release(self, handle: int) -> None:
        del self._leases[handle]
        if handle:
            self._locks.unlock(FIRST_HANDLE_LOCK + handle)

    def _hint(self, handle: int, segment: int) -> int:
        """Return a handle's hint in one reclaim group. Groups divide the flash, so each gets an equal share."""
        groups = self._namespace.hints[handle]
        return groups[segment % len(groups)] if handle else 0

    async def _filled_bytes(self, segment: Segment) -> int:
        try:
            room = await wait_uninterrupted(run_on_descriptor(self._namespace.room_bytes, self._file))
        except OSError as error:
            self._warn(error)
            return 0
        return round_up(max(self._unit_bytes - room[self.hint(segment)], 0))

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            log.warning("The drive's reclaim units cannot be steered (%s), which may cost some wear.", error)

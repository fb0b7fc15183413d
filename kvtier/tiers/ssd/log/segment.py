"""A segment that this process has leased and is filling. `RecordCommitter` does its I/O.

- Extents are handed out in order, each with room for its record, so a payload never lacks a place in the index pages.
- The segment stays locked until its last user has released it. Its users are streams, batches and record writes.
"""

import asyncio
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from kvtier.policy.extents import BatchPacker
from kvtier.tiers.ssd.format.records import Entry, Lease, RecordWriter
from kvtier.tiers.ssd.format.superblock import Superblock
from kvtier.tiers.ssd.index.extents import Segment
from kvtier.tiers.ssd.sharing.clean import SegmentState


@dataclass(slots=True)
class RecordQueue:
    """The records of one open segment that wait to be written, and the index page that they continue."""

    tail: list[bytes]
    """The records in the last, unfinished page."""
    erased_epoch: int
    """The latest purge that had been erased when `tail` was read."""
    first_state: SegmentState
    """What to announce with the lease's first record."""
    records: list[bytes] = field(default_factory=list)
    covered_pages: int = 0


class OpenSegment:
    """Hands out a leased segment's extents, and counts its users and its writes in flight."""

    def __init__(
        self, layout: Superblock, segment: Segment, hint: int, queue: RecordQueue, on_release: Callable[[], None]
    ) -> None:
        """`hint` is the placement hint for its payloads. Whoever makes the object is its first user."""
        self.segment, self.hint, self.queue = segment, hint, queue
        self.broken = False
        """Set when a write of its records has failed. It then takes no more blocks."""
        self.starting: Awaitable[None] | None = None
        self._layout, self._on_release = layout, on_release
        self._data_offset = layout.data_offset(segment.number)
        lease = Lease(segment.lease, segment.stream, segment.handle)
        self.records = RecordWriter(layout.record_seed(segment.number), self._data_offset, lease)
        self._reserved_records = max(segment.records, 1)  # the first record is the lease's own
        self._users = 1
        self._batches: set[object] = set()  # those that have extents here, and have not finished writing them
        self._landed = asyncio.Event()

    @property
    def has_room(self) -> bool:
        return (
            self._users > 0
            and not self.broken
            and self.segment.used_bytes < self._layout.segment_bytes
            and self._reserved_records < self._layout.records_per_segment
        )

    def holds(self, offset: int) -> bool:
        return 0 <= offset - self._data_offset < self._layout.segment_bytes

    def leading(self, entries: Sequence[Entry]) -> int:
        """Return how many of these extents lie here. Those that do must come first."""
        return bisect_left(entries, True, key=lambda entry: not self.holds(entry[2][0]))

    def take(self, batch: BatchPacker) -> None:
        """Give a batch as much room as it needs, or all that is left. Call `landed` when its writes here are over."""
        self._batches.add(batch)
        self._landed.clear()
        layout, start = self._layout, self._data_offset
        max_extents = layout.records_per_segment - self._reserved_records
        count, used_to = batch.fill(start + self.segment.used_bytes, start + layout.segment_bytes, max_extents)
        self.segment.used_bytes = used_to - start
        self._reserved_records += count

    async def started(self) -> bool:
        """Wait until payloads may be written here. Return False if the segment is broken."""
        if self.starting is not None:
            await asyncio.shield(self.starting)
            self.starting = None
        return not self.broken

    def landed(self, batch: BatchPacker) -> None:
        self._batches.discard(batch)
        if not self._batches:
            self._landed.set()

    async def all_landed(self) -> None:
        await self.started()
        if self._batches:
            await self._landed.wait()

    def hold(self) -> None:
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._on_release()

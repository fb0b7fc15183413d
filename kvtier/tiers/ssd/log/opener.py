"""Turning a segment that this process has locked into one that it can write to."""

from functools import partial

from kvtier.io.drive import Command
from kvtier.memory.buffers import PAGE_BYTES
from kvtier.tiers.ssd.format.superblock import Superblock
from kvtier.tiers.ssd.index.extents import Segment
from kvtier.tiers.ssd.index.pages import IndexPages
from kvtier.tiers.ssd.log.committer import RecordCommitter
from kvtier.tiers.ssd.log.handles import HandleAllocator, HandleLease
from kvtier.tiers.ssd.log.payloads import SsdPayloads
from kvtier.tiers.ssd.log.pool import SegmentPool
from kvtier.tiers.ssd.log.segment import OpenSegment


class SegmentOpener:
    """Makes `OpenSegment`s, and readies the drive for each new lease in the background."""

    def __init__(
        self,
        layout: Superblock,
        pool: SegmentPool,
        committer: RecordCommitter,
        handles: HandleAllocator,
        pages: IndexPages,
        payloads: SsdPayloads,
        *,
        discards: bool,
    ) -> None:
        """With `discards`, the drive is told that a segment's old contents are no longer needed."""
        self._layout, self._pool, self._committer, self._handles = layout, pool, committer, handles
        self._pages, self._payloads, self._discards = pages, payloads, discards

    def begin(self, old: Segment, segment: Segment, handle: HandleLease) -> OpenSegment:
        """Open a segment under a new lease. `old` is its state under the lease before."""
        is_blank = not old.lease and old.number not in self._pages.doubtful
        return self._open(segment, handle, [], is_new=True, is_blank=is_blank)

    async def resume(self, segment: Segment, handle: HandleLease) -> OpenSegment | None:
        """Carry on in an unfinished lease. Return None if its last index page cannot be read."""
        if (tail := await self._pages.tail(segment.number, segment.records)) is None:
            return None
        # If the lease has only its own record, its writer may have died before the drive was ready for payloads.
        return self._open(segment, handle, tail, is_new=segment.records == 1, is_blank=False)

    def _open(
        self, segment: Segment, handle: HandleLease, tail: list[bytes], *, is_new: bool, is_blank: bool
    ) -> OpenSegment:
        hint, release = self._handles.hint(segment), partial(self._pool.release, segment, handle.release)
        prepare = partial(self._prepare, handle.latest, is_blank) if is_new else None
        handle.users += 1
        handle.latest = self._committer.open(segment, hint, release, tail, prepare, is_blank=is_blank)
        return handle.latest

    async def _prepare(self, previous: OpenSegment | None, is_blank: bool, opened: OpenSegment) -> None:
        """Make the lease's record durable, discard the old contents, and move the handle to a new reclaim unit."""
        opened.broken = opened.broken or not await self._payloads.sync()
        if self._discards and not is_blank:
            # The first page is spared, since it has the lease's record. If the drive refuses, nothing is lost.
            offset = self._layout.index_offset(opened.segment.number) + PAGE_BYTES
            await self._payloads.discard(Command(offset, [], self._layout.stride_bytes - PAGE_BYTES))
        if opened.segment.handle:
            if previous is not None:
                await previous.all_landed()
            await self._handles.start_unit(opened.segment)

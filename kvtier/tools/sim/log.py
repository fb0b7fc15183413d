"""The SSD log with transfers that take no time.

This is only a driver. The decisions come from the code that makes them for the real log: `policy.reclaim` chooses
segments, `policy.extents` cuts batches, `policy.locations` counts live bytes and `policy.aging` evicts idle blocks.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from itertools import accumulate, count
from typing import Protocol, Self

from kvtier.columns import having, pick
from kvtier.errors import KVTierError
from kvtier.eviction.base import Policy
from kvtier.index.block_index import STORED, BlockIndex
from kvtier.keys import Origin, SideChain
from kvtier.placement import STRATEGIES
from kvtier.placement.base import Streams, sort_into_streams
from kvtier.placement.handles import DEFAULT_HANDLE, Roles
from kvtier.policy import reclaim
from kvtier.policy.extents import BatchPacker
from kvtier.settings import SsdSettings
from kvtier.settings.units import format_size
from kvtier.tiers.ssd.format.superblock import RECLAIM_STREAM, Superblock
from kvtier.tools.sim.log_view import LogView, SimSegment
from kvtier.tools.sim.replay import SimTier
from kvtier.tools.sizing.blocks import Savings

DEFAULT_PLACEMENT: str = SsdSettings.model_fields["placement"].default


class Medium(Protocol):
    """A model of the drive under the log. Its offsets count payload bytes only, with no header or index pages."""

    def write(self, offset_bytes: int, size_bytes: int, handle: int) -> None: ...

    def renew(self, offset_bytes: int, size_bytes: int, handle: int) -> None:
        """Deallocate a segment, and move its new placement handle to the start of an empty reclaim unit."""


def require_segments(layout: Superblock) -> None:
    if layout.segments < reclaim.MIN_SEGMENTS:
        raise KVTierError(
            f"A store needs {reclaim.MIN_SEGMENTS} segments, and one of {format_size(layout.capacity_bytes)} has "
            f"room for {max(layout.segments, 0)} of {format_size(layout.segment_bytes)}. Choose a larger --drive."
        )


class SimStore:
    """A store and the processes that write to it. Each sees the others' writes and hits at once."""

    def __init__(self, layout: Superblock, policy: Policy, workers: int, handles: int, medium: Medium | None) -> None:
        require_segments(layout)
        self.layout, self.rewritten_bytes = layout, 0
        self._segments = [SimSegment(number) for number in range(layout.segments)]
        self.views = [LogView(layout, self._segments, policy) for _ in range(workers)]
        self._roles = Roles.of(handles)
        self.streams = self._roles.streams(layout.segments)
        self._medium = medium
        self._leases = count(1)
        self._open: dict[tuple[LogView | None, int], SimSegment] = {}

    def write(self, view: LogView, stream: int, slots: list[int]) -> int:
        """Append blocks to a process's stream. Return how many of the leading ones found room."""
        return self._append(view, slots, partial(self._segment_for, view, stream))

    def announce(self, writer: LogView, slots: list[int]) -> None:
        """Have the other processes index the blocks that `writer` has written."""
        if len(self.views) > 1 and slots:
            writer.tell([view for view in self.views if view is not writer], slots)

    def _append(self, view: LogView, slots: list[int], next_segment: Callable[[], SimSegment | None]) -> int:
        packer = BatchPacker(costs := view.costs(slots))
        starts = list(accumulate(costs, initial=0))
        spanned: list[SimSegment] = []  # locked, because they hold parts of a block that is not placed yet
        while not packer.is_done and (segment := next_segment()):
            # Each step takes the blocks that fit whole, or else one part of a block. A writer that shares a segment
            # tries for one of its own before each step, and once more before it begins a block that must span.
            done = len(packer.blocks)
            whole = 0 if packer.partial else bisect_right(starts, starts[done] + segment.room_bytes) - done - 1
            segment = segment if whole or packer.partial else next_segment()
            if segment is None:
                break
            end = self.layout.index_offset(segment.number + 1)
            _, used_to = packer.fill(start := end - segment.room_bytes, end, whole or 1)
            self._fill(segment, used_to - start)
            if placed := packer.blocks[done:]:
                view.locate(slots[done : done + len(placed)], placed)
                _unlock(spanned)
            if packer.partial:
                segment.locks += 1
                spanned.append(segment)
        _unlock(spanned)
        return len(packer.blocks)

    def _fill(self, segment: SimSegment, size_bytes: int) -> None:
        if self._medium is not None:
            end_bytes = (segment.number + 1) * self.layout.segment_bytes
            self._medium.write(end_bytes - segment.room_bytes, size_bytes, segment.handle)
        segment.room_bytes -= size_bytes
        for view in self.views:
            view.changed.add(segment.number)

    def _segment_for(self, view: LogView, stream: int) -> SimSegment | None:
        """Return the segment that a stream writes to next, or None if the log has no room."""
        if segment := self._open.get((view, stream)):
            if segment.room_bytes:
                return segment
            self._open.pop((view, stream)).locks -= 1
        for _ in range(reclaim.MAX_RECLAIMS):
            spare, start_reclaim = reclaim.plan_lease(view.candidates(), self.layout.segments, for_reclaim=False)
            segment = None if spare is None else self._lease(view, stream, spare)
            has_reclaimed = start_reclaim and self._reclaim(view)
            if segment or not has_reclaimed:
                break
        return segment or self._share_or_evict(view, stream)

    def _share_or_evict(self, view: LogView, stream: int) -> SimSegment | None:
        roomy = [segment for (owner, _), segment in self._open.items() if owner and segment.room_bytes]
        log_bytes = self.layout.segments * self.layout.segment_bytes
        if reclaim.should_evict((segment.room_bytes for segment in roomy), log_bytes):
            for number, lost in reclaim.victims(view.candidates(), view.blocks, view.residents):
                view.blocks.counters.evictions["reclaim"] += lost
                return self._lease(view, stream, number)
        return roomy[0] if roomy else None

    def _segment_for_reclaim(self, view: LogView) -> SimSegment | None:
        """Return the segment that reclaim writes to next. All processes share it, and none keeps it locked."""
        segment = self._open.get((None, RECLAIM_STREAM))
        if segment and segment.room_bytes:
            return segment
        if (spare := reclaim.plan_lease(view.candidates(), self.layout.segments, for_reclaim=True).spare) is None:
            return None
        segment = self._open[None, RECLAIM_STREAM] = self._begin(view, spare, self._roles.reclaim_handle)
        return segment

    def _lease(self, view: LogView, stream: int, number: int) -> SimSegment:
        taken = {segment.handle for segment in self._open.values()}
        choices = self._roles.choices(stream, self.streams) + self._roles.last_resorts(self.streams)
        handle = next((handle for handle in choices if handle not in taken), DEFAULT_HANDLE)
        segment = self._open[view, stream] = self._begin(view, number, handle)
        segment.locks += 1
        return segment

    def _begin(self, writer: LogView, number: int, handle: int) -> SimSegment:
        segment, size_bytes = self._segments[number], self.layout.segment_bytes
        if self._open.get((None, RECLAIM_STREAM)) is segment:
            del self._open[None, RECLAIM_STREAM]
        for view in self.views:
            view.vacate(number, even_live=view is writer)
        segment.lease, segment.handle, segment.room_bytes = next(self._leases), handle, size_bytes
        if self._medium is not None:
            self._medium.renew(number * size_bytes, size_bytes, handle)
        return segment

    def _reclaim(self, view: LogView) -> bool:
        """Move the live blocks out of one segment. Return whether that emptied it."""
        if view.evict_idle(view.candidates):
            return True
        number = reclaim.next_to_reclaim(view.candidates(), self.layout.segment_bytes)
        if number is None:
            return False
        victim, blocks = self._segments[number], view.blocks
        live = having(blocks.live, view.residents(number))
        if any(state != STORED for state in pick(blocks.state, live)):  # the put that is under way has blocks there
            return False
        victim.locks += 1
        blocks.pin(live)
        moved = self._append(view, live, partial(self._segment_for_reclaim, view))
        blocks.unpin(live)
        victim.locks -= 1
        self.rewritten_bytes += (moved_bytes := sum(blocks.stored_sizes(live[:moved])))
        blocks.note_rewritten(moved_bytes)
        self.announce(view, live[:moved])
        return moved == len(live)


def _unlock(segments: list[SimSegment]) -> None:
    while segments:
        segments.pop().locks -= 1


class LogTier(SimTier):
    """The simulated SSD tier of one process. The store is a file if `unit_bytes` is None, and else a device."""

    def __init__(
        self,
        store_bytes: int,
        policy: Policy,
        *,
        placement: str = DEFAULT_PLACEMENT,
        workers: int = 1,
        unit_bytes: int | None = None,
        handles: int = 0,
        medium: Medium | None = None,
        savings: Savings | None = None,
    ) -> None:
        if unit_bytes is None:
            layout = Superblock.plan(b"", store_bytes, 0)
        else:
            layout = Superblock.plan_device(b"", store_bytes, 0, unit_bytes)
        self.log = SimStore(layout, policy, workers, 0 if placement == "none" else handles, medium)
        self._place, self._savings = STRATEGIES[placement], savings or {}
        self._become(0)

    @property
    def written_bytes(self) -> int:
        """The stored bytes that all workers have put, without those that reclaim has rewritten."""
        return sum(view.blocks.counters.written_bytes - view.blocks.counters.saved_bytes for view in self.log.views)

    @property
    def rewritten_bytes(self) -> int:
        return self.log.rewritten_bytes

    def worker(self, rank: int) -> Self:
        """Return the tier that another process has on this store."""
        other = copy(self)
        other._become(rank)
        return other

    def write(self, slots: list[int], origin: Origin) -> None:
        view, failed = self._view, set[int]()
        is_side = isinstance(origin.chain, SideChain)
        view.pack(slots, [self._savings.get((is_side, size), 0) for size in self.blocks.sizes(slots)])
        by_stream = sort_into_streams(self._place, self._streams, origin, self.blocks.policy.reused(slots))
        for stream, positions in by_stream.items():
            own = slots if len(by_stream) == 1 else [slots[position] for position in positions]
            failed.update(own[self.log.write(view, stream, own) :])
        if failed:
            cut = min(map(slots.index, failed))
            view.drop(slots[cut:])
            slots = slots[:cut]
        self.blocks.commit(slots)
        self.log.announce(view, slots)

    def share_use(self, slots: Sequence[int], *, is_hit: bool) -> None:
        if others := [view.blocks for view in self.log.views if view is not self._view]:
            keys = list(map(self.blocks.table.key, slots))
            for blocks in others:
                if known := having(blocks.state, blocks.table.find_all(keys)):
                    (blocks.touch if is_hit else blocks.revive)(known)

    def _become(self, rank: int) -> None:
        self._view, self._streams = self.log.views[rank], Streams(self.log.streams, rank, len(self.log.views))
        self.blocks: BlockIndex = self._view.blocks

"""The SSD log with transfers that take no time.

The steps are those of `tiers.ssd.log`, `leases` and `reclaim`, and each choice is made by the code that makes it there.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from itertools import count
from typing import Protocol, Self

from kvtier.columns import having, pick
from kvtier.errors import KVTierError
from kvtier.eviction.base import Policy
from kvtier.index.block_index import STORED, BlockIndex
from kvtier.keys import Origin
from kvtier.placement import STRATEGIES
from kvtier.placement.base import Streams, sort_into_streams
from kvtier.placement.handles import DEFAULT_HANDLE, Roles
from kvtier.policy import reclaim
from kvtier.settings import SsdSettings
from kvtier.settings.units import format_size
from kvtier.tiers.ssd.format.superblock import RECLAIM_STREAM, Superblock
from kvtier.tools.sim.log_view import SimExtentMap, SimSegment

DEFAULT_PLACEMENT: str = SsdSettings.model_fields["placement"].default


class Medium(Protocol):
    """What lies under the log. Offsets count payloads only."""

    def write(self, offset_bytes: int, size_bytes: int, handle: int) -> None: ...

    def renew(self, offset_bytes: int, size_bytes: int, handle: int) -> None:
        """Deallocate a segment, and have its new handle start an empty unit."""


def require_segments(layout: Superblock) -> None:
    if layout.segments < reclaim.MIN_SEGMENTS:
        raise KVTierError(
            f"A store needs {reclaim.MIN_SEGMENTS} segments, and one of {format_size(layout.capacity_bytes)} has "
            f"room for {max(layout.segments, 0)} of {format_size(layout.segment_bytes)}. Choose a larger --drive."
        )


class SharedLog:
    """A store, and the processes that write to it. Each sees the others' writes at once, and never their hits."""

    def __init__(
        self, layout: Superblock, block_bytes: int, policy: Policy, workers: int, handles: int, medium: Medium | None
    ) -> None:
        require_segments(layout)
        self.layout, self.block_bytes, self.rewritten_bytes = layout, block_bytes, 0
        self._segments = [SimSegment(number) for number in range(layout.segments)]
        self.views = [SimExtentMap(layout, self._segments, block_bytes, policy) for _ in range(workers)]
        self._roles = Roles.of(handles)
        self.streams = self._roles.streams(layout.segments)
        self._cost_bytes, self._medium = layout.cost_bytes(block_bytes), medium
        self._spare_target, self._leases = reclaim.spare_target(layout.segments), count(1)
        self._open: dict[tuple[SimExtentMap | None, int], SimSegment] = {}

    def write(self, view: SimExtentMap, stream: int, slots: list[int]) -> int:
        """Return how many of the leading blocks found room."""
        return self._append(view, slots, partial(self._head, view, stream))

    def announce(self, writer: SimExtentMap, slots: list[int]) -> None:
        """Have the other processes take in the records of these blocks."""
        if len(self.views) == 1 or not slots:
            return
        keys, parents = list(map(writer.blocks.table.key, slots)), list(map(writer.blocks.parent_key, slots))
        places = writer.places(slots)
        for view in self.views:
            if view is not writer:
                view.adopt(keys, parents, places)

    def _append(self, view: SimExtentMap, slots: list[int], head: Callable[[], SimSegment | None]) -> int:
        done = 0
        while done < len(slots) and (segment := head()):
            if whole := min(segment.room_bytes // self._cost_bytes, len(slots) - done):
                self._fill(segment, whole * self._cost_bytes)
                numbers = [segment.number]
            elif not (numbers := self._span(head)):
                break
            view.place(slots[done : done + (whole or 1)], numbers)
            done += whole or 1
        return done

    def _span(self, head: Callable[[], SimSegment | None]) -> list[int]:
        """Write a block that goes on in later segments. Return them all, or none if room ran out."""
        used, left_bytes = [], self._cost_bytes
        while left_bytes and (segment := head()):
            self._fill(segment, size_bytes := min(left_bytes, segment.room_bytes))
            left_bytes -= size_bytes
            segment.locks += 1
            used.append(segment)
        for segment in used:
            segment.locks -= 1
        return [] if left_bytes else [segment.number for segment in used]

    def _fill(self, segment: SimSegment, size_bytes: int) -> None:
        if self._medium is not None:
            end_bytes = (segment.number + 1) * self.layout.segment_bytes
            self._medium.write(end_bytes - segment.room_bytes, size_bytes, segment.handle)
        segment.room_bytes -= size_bytes
        for view in self.views:
            view.changed.add(segment.number)

    def _head(self, view: SimExtentMap, stream: int) -> SimSegment | None:
        """Return the segment in which a stream carries on."""
        if segment := self._open.get((view, stream)):
            if segment.room_bytes:
                return segment
            self._open.pop((view, stream)).locks -= 1
        for _ in range(reclaim.MAX_CLEANINGS):
            free = reclaim.spares(view.candidates(), self._spare_target)
            if reclaim.may_take_spare(len(free), for_reclaim=False):
                segment = self._lease(view, stream, free[0])
                if len(free) <= self._spare_target:
                    self._clean(view)
                return segment
            if not self._clean(view):
                break
        return self._take_turns(view, stream)

    def _take_turns(self, view: SimExtentMap, stream: int) -> SimSegment | None:
        roomy = [segment for (owner, _), segment in self._open.items() if owner and segment.room_bytes]
        log_bytes = self.layout.segments * self.layout.segment_bytes
        if not reclaim.worth_taking_turns(sum(segment.room_bytes for segment in roomy), log_bytes):
            for facts in view.candidates():
                if (lost := reclaim.casualties(view.blocks, view.residents(facts.number))) is not None:
                    view.blocks.counters.evictions["reclaim"] += lost
                    return self._lease(view, stream, facts.number)
        return roomy[0] if roomy else None

    def _reclaims_head(self, view: SimExtentMap) -> SimSegment | None:
        """All processes rewrite into one segment, which none keeps locked."""
        segment = self._open.get((None, RECLAIM_STREAM))
        if segment and segment.room_bytes:
            return segment
        free = reclaim.spares(view.candidates(), self._spare_target)
        if not reclaim.may_take_spare(len(free), for_reclaim=True):
            return None
        segment = self._open[None, RECLAIM_STREAM] = self._begin(view, free[0], self._roles.reclaim_handle)
        return segment

    def _lease(self, view: SimExtentMap, stream: int, number: int) -> SimSegment:
        taken = {segment.handle for segment in self._open.values()}
        choices = self._roles.choices(stream, self.streams) + self._roles.last_resorts(self.streams)
        handle = next((handle for handle in choices if handle not in taken), DEFAULT_HANDLE)
        segment = self._open[view, stream] = self._begin(view, number, handle)
        segment.locks += 1
        return segment

    def _begin(self, writer: SimExtentMap, number: int, handle: int) -> SimSegment:
        segment, size_bytes = self._segments[number], self.layout.segment_bytes
        if self._open.get((None, RECLAIM_STREAM)) is segment:
            del self._open[None, RECLAIM_STREAM]
        for view in self.views:
            view.vacate(number, even_live=view is writer)
        segment.lease, segment.handle, segment.room_bytes = next(self._leases), handle, size_bytes
        if self._medium is not None:
            self._medium.renew(number * size_bytes, size_bytes, handle)
        return segment

    def _clean(self, view: SimExtentMap) -> bool:
        """Move the wanted blocks out of one segment. Return whether that emptied it."""
        if view.blocks.shed(view.candidates, view.homes):
            return True
        number = reclaim.next_to_clean(view.candidates(), self.layout.segment_bytes)
        if number is None:
            return False
        victim, blocks = self._segments[number], view.blocks
        live = having(blocks.live, view.residents(number))
        if any(state != STORED for state in pick(blocks.state, live)):  # the put that is under way has blocks there
            return False
        victim.locks += 1
        blocks.pin(live)
        moved = self._append(view, live, partial(self._reclaims_head, view))
        blocks.unpin(live)
        victim.locks -= 1
        self.rewritten_bytes += moved * self.block_bytes
        blocks.note_rewritten(moved * self.block_bytes)
        self.announce(view, live[:moved])
        return moved == len(live)


class LogTier:
    """The SSD tier. Without `unit_bytes` the store is a file, and with it, even 0, a device."""

    def __init__(
        self,
        store_bytes: int,
        block_bytes: int,
        policy: Policy,
        *,
        placement: str = DEFAULT_PLACEMENT,
        workers: int = 1,
        unit_bytes: int | None = None,
        handles: int = 0,
        medium: Medium | None = None,
    ) -> None:
        if unit_bytes is None:
            layout = Superblock.plan(b"", store_bytes, 0)
        else:
            layout = Superblock.plan_device(b"", store_bytes, 0, unit_bytes)
        self.log = SharedLog(layout, block_bytes, policy, workers, 0 if placement == "none" else handles, medium)
        self._place = STRATEGIES[placement]
        self._become(0)

    @property
    def written_bytes(self) -> int:
        """What all workers have put. It does not include what was rewritten."""
        return sum(view.blocks.counters.written_bytes for view in self.log.views)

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

    def _become(self, rank: int) -> None:
        self._view, self._streams = self.log.views[rank], Streams(self.log.streams, rank, len(self.log.views))
        self.blocks: BlockIndex = self._view.blocks

"""Where each block lies in the SSD log, and how many live bytes that leaves in each segment.

A placed block has one valid copy, of one or more extents. While the block is live, its whole cost counts in every
segment that has one of those extents, since reclaiming any of them rewrites all of it.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import numpy as np

from kvtier.columns import Column, Numbers, column, extend, extremes, fill, having, scatter
from kvtier.policy.aging import LogBlockIndex
from kvtier.policy.extents import Extent
from kvtier.policy.reclaim import SegmentFacts, live_capacity_bytes


class Geometry(Protocol):
    """The shape of a log: a header, and then a segment every `stride_bytes`, with `segment_bytes` for payloads."""

    @property
    def header_bytes(self) -> int: ...

    @property
    def stride_bytes(self) -> int: ...

    @property
    def segment_bytes(self) -> int: ...


@dataclass(slots=True)
class SegmentUsage:
    """The blocks that lie in a segment."""

    number: int
    live_bytes: int = field(default=0, kw_only=True)
    members: Column = field(default_factory=lambda: array("I"), kw_only=True)
    """Every slot that was placed here. Some have moved or left since."""


S = TypeVar("S", bound=SegmentUsage)


class BlockLocations(Generic[S]):
    """The place of each block in one log, as one process knows it. The index's `Space` must pass its calls on."""

    def __init__(self, geometry: Geometry, segments: list[S], blocks: LogBlockIndex) -> None:
        self.segments = segments
        self._header_bytes, self._stride_bytes = geometry.header_bytes, geometry.stride_bytes
        self._offset = column("Q")  # of each slot's first extent, or 0 if it is not placed
        self._split: dict[int, Sequence[Extent]] = {}  # all extents of the blocks that have several
        self._segment_bytes = geometry.segment_bytes
        self.blocks = blocks
        self.live_bytes = 0
        """The cost of the live blocks that lie here. Unlike in a segment's figure, each counts once."""
        self.capacity_bytes = live_capacity_bytes(len(segments), geometry.segment_bytes)
        self.grow(len(blocks.state) - len(self._offset))

    def grow(self, extra: int) -> None:
        extend(extra, self._offset)

    def mark_live(self, slots: Sequence[int], sizes: Column) -> None:
        self._count(slots, 1)

    def mark_evicted(self, slots: Sequence[int], sizes: Column) -> None:
        self._count(slots, -1)

    def segment_at(self, offset: int) -> S:
        return self.segments[(offset - self._header_bytes) // self._stride_bytes]

    def offsets(self, slots: Numbers) -> Numbers:
        """Return where each block begins, or 0 if it is not placed."""
        return np.frombuffer(self._offset, np.int64)[slots]

    def within(self, number: int, slots: Iterable[int]) -> list[int]:
        """Return those of the slots that have an extent in a segment, in the same order."""
        start = self._header_bytes + number * self._stride_bytes
        stop, offsets, split = start + self._stride_bytes, self._offset, self._split
        return [
            slot
            for slot in slots
            if start <= offsets[slot] < stop or (slot in split and any(start <= at < stop for at, _ in split[slot]))
        ]

    def by_segment(self, slots: Sequence[int]) -> dict[int, list[int]]:
        """Return, by segment number, those of the slots that have an extent there."""
        lowest, highest = extremes(self._offset, slots)
        if not highest:
            return {}
        header_bytes, stride_bytes = self._header_bytes, self._stride_bytes
        spanning = self._split and self._spanning(slots)
        first, last = (lowest - header_bytes) // stride_bytes, (highest - header_bytes) // stride_bytes
        if lowest and first == last and not spanning:
            return {first: list(slots)}
        groups = defaultdict(list)
        offsets = self._offset
        for slot in slots:
            if offset := offsets[slot]:
                groups[(offset - header_bytes) // stride_bytes].append(slot)
        for slot in spanning:
            for offset, _ in self._split[slot][1:]:
                groups[(offset - header_bytes) // stride_bytes].append(slot)
        return groups

    def locate(self, slots: Sequence[int], extents: Sequence[Sequence[Extent]]) -> dict[int, list[int]]:
        """Give each block its extents, in place of any that it had. Return the slots `by_segment`."""
        split = {}
        if sum(map(len, extents)) > len(slots):
            split = {slot: own for slot, own in zip(slots, extents, strict=True) if len(own) > 1}
        return self._locate(slots, [own[0][0] for own in extents], split)

    def unplace(self, slots: Sequence[int]) -> None:
        """Forget where these blocks are."""
        if placed := having(self._offset, slots):
            if live := having(self.blocks.live, placed):
                self._count(live, -1)
            fill(self._offset, placed, 0)
            for slot in self._spanning(placed):
                del self._split[slot]

    def evict_idle(self, candidates: Callable[[], Iterable[SegmentFacts]]) -> bool:
        """Reclaim's first step: evict idle blocks if it has rewritten too much. Return whether that made a spare."""
        return self.blocks.evict_idle(len(self.segments), self._segment_bytes, candidates, self._first_segments)

    def _locate(
        self, slots: Sequence[int], offsets: Sequence[int], split: dict[int, Sequence[Extent]]
    ) -> dict[int, list[int]]:
        self.unplace(slots)
        scatter(self._offset, slots, offsets)
        self._split |= split
        for number, own in (groups := self.by_segment(slots)).items():
            self.segments[number].members.extend(own)
            self._count_in(number, having(self.blocks.live, own), 1)
        self.live_bytes += sum(self.blocks.costs(having(self.blocks.live, slots)))
        return groups

    def _spanning(self, slots: Sequence[int]) -> Iterable[int]:
        return self._split.keys() & slots if self._split else ()

    def _first_segments(self, slots: Numbers) -> Numbers:
        return (self.offsets(slots) - self._header_bytes) // self._stride_bytes

    def _count(self, slots: Sequence[int], sign: int) -> None:
        if placed := having(self._offset, slots):
            self.live_bytes += sign * sum(self.blocks.costs(placed))
            for number, own in self.by_segment(placed).items():
                self._count_in(number, own, sign)

    def _count_in(self, number: int, slots: Sequence[int], sign: int) -> None:
        self.segments[number].live_bytes += sign * sum(self.blocks.costs(slots))

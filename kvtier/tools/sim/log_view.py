"""What one process knows of a simulated log. It stands for `tiers.ssd.index`, with blocks of one size."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, groupby, islice
from operator import not_

import numpy as np

from kvtier.columns import Column, Numbers, column, extend, fill, having, pick
from kvtier.eviction.base import Policy
from kvtier.keys import Key
from kvtier.policy.aging import LogBlockIndex
from kvtier.policy.reclaim import SegmentFacts, stranded
from kvtier.tiers.ssd.format.superblock import Superblock


@dataclass(slots=True)
class SimSegment:
    """What all processes agree on."""

    number: int
    lease: int = 0
    handle: int = 0
    room_bytes: int = 0
    locks: int = 0


class SimExtentMap:
    keeps_evicted = True

    def __init__(self, layout: Superblock, segments: list[SimSegment], block_bytes: int, policy: Policy) -> None:
        self.changed: set[int] = set()
        """The segments whose place in the order may be out of date."""
        self._segments, self._block_bytes, self._cost_bytes = segments, block_bytes, layout.cost_bytes(block_bytes)
        self._home = column("I")  # 1 more than the number of a block's first segment, or 0
        self._further: dict[int, Sequence[int]] = {}  # the other segments of blocks that span
        self._members: defaultdict[int, list[int]] = defaultdict(list)
        self._live = [0] * len(segments)
        # Kept sorted, since a large store has too many segments to sort for each lease.
        self._entries = list(map(self._entry, segments))
        self._order = sorted(self._entries)
        self.blocks = LogBlockIndex(layout.segments, layout.segment_bytes, policy, self)

    def cost(self, size_bytes: int) -> int:
        return self._cost_bytes

    def grow(self, extra: int) -> None:
        extend(extra, self._home)

    def mark_live(self, slots: Sequence[int], sizes: Column) -> None:
        self._count(slots, 1)

    def mark_evicted(self, slots: Sequence[int], sizes: Column) -> None:
        self._count(slots, -1)

    def candidates(self) -> Iterator[SegmentFacts]:
        """Yield the segments that nobody is using, the cheapest to reclaim first."""
        order, entries, segments = self._order, self._entries, self._segments
        for number in self.changed:
            del order[bisect_left(order, entries[number])]
            entries[number] = self._entry(segments[number])
            insort(order, entries[number])
        self.changed.clear()
        return (facts for _, facts in order if not segments[facts.number].locks)

    def homes(self, slots: Numbers) -> Numbers:
        return np.frombuffer(self._home, np.uint32)[slots].astype(np.int64) - 1

    def residents(self, number: int) -> list[int]:
        home, further = self._home, self._further
        members = dict.fromkeys(self._members[number])
        return [slot for slot in members if home[slot] == number + 1 or number in further.get(slot, ())]

    def place(self, slots: list[int], numbers: Sequence[int]) -> None:
        """Each of these blocks now lies in all of these segments."""
        self._unplace(slots)
        fill(self._home, slots, numbers[0] + 1)
        if len(numbers) > 1:
            self._further |= dict.fromkeys(slots, numbers[1:])
        live = len(having(self.blocks.live, slots))
        for number in numbers:
            self._members[number] += slots
            self._live[number] += live
        self.changed.update(numbers)

    def places(self, slots: list[int]) -> list[tuple[list[int], int]]:
        """Return the segments in which these blocks lie, each time with how many in a row lie so."""
        each = zip(pick(self._home, slots), map(self._further.get, slots), strict=True)
        return [([home - 1, *(further or ())], len(list(run))) for (home, further), run in groupby(each)]

    def adopt(self, keys: list[Key], parent_keys: list[Key], places: list[tuple[list[int], int]]) -> None:
        """Take in blocks that another process has written or moved."""
        blocks = self.blocks
        new = list(map(not_, pick(blocks.state, blocks.table.find_all(keys))))
        blocks.adopt(list(compress(keys, new)), [self._block_bytes] * sum(new), list(compress(parent_keys, new)))
        slots = blocks.table.find_all(keys)
        waiting = iter(slots)
        for numbers, count in places:
            self.place(list(islice(waiting, count)), numbers)
        blocks.revive(slots)

    def vacate(self, number: int, *, even_live: bool) -> None:
        """Drop a segment's blocks, and with them those that nothing would lead to any more."""
        if slots := self.residents(number):
            self.drop(slots + stranded(self.blocks, slots, even_live=even_live))
        del self._members[number]
        self.changed.add(number)

    def drop(self, slots: list[int]) -> None:
        self.blocks.drop(slots)
        self._unplace(slots)

    def _unplace(self, slots: list[int]) -> None:
        if placed := having(self._home, slots):
            self._count(having(self.blocks.live, placed), -1)
            fill(self._home, placed, 0)
            for slot in self._further.keys() & placed if self._further else ():
                del self._further[slot]

    def _count(self, slots: Sequence[int], sign: int) -> None:
        homes = pick(self._home, slots)
        if not any(homes):
            return
        if self._further:
            homes += [number + 1 for slot in self._further.keys() & slots for number in self._further[slot]]
        for home, count in Counter(homes).items():
            if home:
                self._live[home - 1] += sign * count
                self.changed.add(home - 1)

    def _entry(self, segment: SimSegment) -> tuple[tuple[int, ...], SegmentFacts]:
        live_bytes = self._live[segment.number] * self._cost_bytes
        facts = SegmentFacts(live_bytes, segment.room_bytes, segment.lease, segment.number)
        return facts.rank, facts

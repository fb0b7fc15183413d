"""What one process knows of a simulated log."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from operator import not_

from kvtier.columns import pick, scatter
from kvtier.eviction.base import Policy
from kvtier.policy.aging import LogBlockIndex
from kvtier.policy.locations import BlockLocations, SegmentUsage
from kvtier.policy.reclaim import SegmentFacts, live_capacity_bytes, stranded
from kvtier.tiers.ssd.format.superblock import Superblock


@dataclass(slots=True)
class SimSegment:
    """The state of a segment that all processes agree on."""

    number: int
    lease: int = 0
    handle: int = 0
    room_bytes: int = 0
    locks: int = 0


class LogView(BlockLocations[SegmentUsage]):
    """One simulated process's index. Which blocks are live can differ between processes, since each evicts alone."""

    keeps_evicted = True

    def __init__(self, layout: Superblock, shared: list[SimSegment], policy: Policy) -> None:
        self.changed: set[int] = set()
        """The segments whose place in the reclaim order may be out of date."""
        self._shared, self._layout = shared, layout
        self._costs: dict[int, int] = {}  # by size, for every size that has been here
        self._placed_costs: set[int] = set()
        self.one_cost: int | None = None
        """What each placed block costs, while all cost the same. A plain model's blocks then need no lookup."""
        sizes = live_capacity_bytes(len(shared), layout.segment_bytes), len(shared) * layout.segment_bytes
        super().__init__(layout, [SegmentUsage(own.number) for own in shared], LogBlockIndex(*sizes, policy, self))
        # The reclaim order is kept sorted, since a large store has too many segments to sort for each lease.
        self._entries = list(map(self._entry, range(len(shared))))
        self._order = sorted(self._entries)

    def cost(self, size_bytes: int) -> int:
        if size_bytes not in self._costs:
            self._costs[size_bytes] = self._layout.cost_bytes(size_bytes)
        return self._costs[size_bytes]

    def costs(self, slots: Sequence[int]) -> list[int]:
        return [self.one_cost] * len(slots) if self.one_cost else self.blocks.costs(slots)

    def pack(self, slots: list[int], savings: list[int]) -> None:
        """Give blocks their savings before they are placed, as the real log does."""
        if savings != pick(self.blocks.saving, slots):
            self.unplace(slots)
            self.blocks.resize(slots, savings)
        self._placed_costs.update(self.blocks.costs(slots))
        self.one_cost = min(self._placed_costs) if len(self._placed_costs) == 1 else None

    def candidates(self) -> Iterator[SegmentFacts]:
        """Yield the segments that nobody is using, the cheapest to reclaim first."""
        order, entries, shared = self._order, self._entries, self._shared
        for number in self.changed:
            del order[bisect_left(order, entries[number])]
            entries[number] = self._entry(number)
            insort(order, entries[number])
        self.changed.clear()
        return (facts for _, facts in order if not shared[facts.number].locks)

    def residents(self, number: int) -> list[int]:
        """Return the blocks that have an extent in a segment, stored or pending, in the order of their writing."""
        return self.within(number, dict.fromkeys(self.segments[number].members))

    def tell(self, others: list["LogView"], written: list[int]) -> None:
        """Have other processes index the blocks that this one has written or moved."""
        keys, parent_keys = list(map(self.blocks.table.key, written)), list(map(self.blocks.parent_key, written))
        offsets, sizes = pick(self._offset, written), self.blocks.sizes(written)
        depths, savings = pick(self.blocks.tags.depth, written), pick(self.blocks.saving, written)
        split = {written.index(slot): self._split[slot] for slot in self._spanning(written)}
        # Each part ends with a block that spans, which so becomes the first member of the next segment.
        parts = list(pairwise([0, *sorted(position + 1 for position in split), len(written)]))
        for other in others:
            blocks = other.blocks
            new = list(map(not_, pick(blocks.state, blocks.table.find_all(keys))))
            blocks.adopt(list(compress(keys, new)), list(compress(sizes, new)), list(compress(parent_keys, new)))
            scatter(blocks.tags.depth, slots := blocks.table.find_all(keys), depths)
            other.pack(slots, savings)
            for start, stop in parts:
                last = {slots[stop - 1]: split[stop - 1]} if start < stop and stop - 1 in split else {}
                other._locate(slots[start:stop], offsets[start:stop], last)
            blocks.revive(slots)

    def vacate(self, number: int, *, even_live: bool) -> None:
        """Drop a segment's blocks, and the descendants that they strand."""
        if slots := self.residents(number):
            self.drop(slots + stranded(self.blocks, slots, even_live=even_live))
        del self.segments[number].members[:]
        self.changed.add(number)

    def drop(self, slots: list[int]) -> None:
        self.blocks.drop(slots)
        self.unplace(slots)

    def _count_in(self, number: int, slots: Sequence[int], sign: int) -> None:
        if self.one_cost:
            self.segments[number].live_bytes += sign * len(slots) * self.one_cost
        else:
            super()._count_in(number, slots, sign)
        self.changed.add(number)

    def _entry(self, number: int) -> tuple[tuple[int, ...], SegmentFacts]:
        shared = self._shared[number]
        facts = SegmentFacts(self.segments[number].live_bytes, shared.room_bytes, shared.lease, number)
        return facts.rank, facts

"""Bounding write amplification: when reclaim has rewritten too much, long idle blocks are evicted instead.

An eviction policy assumes that keeping a block is free, but in a log a block that outlives its neighbours has to be
rewritten. So each put earns reclaim a credit, and each rewrite spends it. While the balance is negative, idle blocks
are evicted, and the deeper the debt, the shorter a block may be idle.

Time here is the count of bytes that have become live, so it stands still while the store is only read.
"""

import heapq
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from kvtier.columns import Numbers, column, extend, extremes, fill, having, lacking, pick, scatter
from kvtier.eviction.base import Policy
from kvtier.index.block_index import STORED, BlockIndex, Space
from kvtier.index.chunks import ChunkMembers
from kvtier.index.tags import Scope
from kvtier.keys import Key
from kvtier.policy.reclaim import SegmentFacts, spares
from kvtier.stored_sizes import stored_bytes, stored_column, stored_sizes

_REWRITE_SHARE = 0.08  # the bytes that reclaim may rewrite for each byte that is put
_MAX_BALANCE = 0.1  # the limit on credit and on debt, as a share of the log
# The idle time allowed, in multiples of the log's size: as the debt begins, and at its deepest.
_LONGEST_IDLE, _SHORTEST_IDLE = 2.0, 0.2
_SCANS_PER_LOG = 128  # a scan for idle blocks reads a column of all blocks, so scans are spaced out


class LogBlockIndex(BlockIndex):
    """The index of a log. It also keeps each block's time of last use, and reclaim's balance."""

    def __init__(self, capacity_bytes: int, log_bytes: int, policy: Policy, space: Space) -> None:
        self.chunks = ChunkMembers()
        self.orphaned: dict[Key, int] = {}
        """The latest shards that were dropped with their chunks, each with the time of its put."""
        self.written_elsewhere: set[int] = set()
        """The pending blocks that another process has written. Their commit counts as no write."""
        self.saving = column("B")
        """What packing has saved of each block, as `kvtier.stored_sizes` has it. A pending block counts as raw."""
        self.touches = 0
        self._used_at = column("Q")
        self._now = self._scan_at = self._crowded_until = 0
        self._log_bytes = log_bytes
        self._balance_bytes = self._max_balance_bytes = _MAX_BALANCE * log_bytes
        super().__init__(capacity_bytes, policy, space)

    def stored_sizes(self, slots: Sequence[int]) -> list[int]:
        if not extremes(self.saving, slots)[1]:
            return self.sizes(slots)
        return stored_sizes(self.sizes(slots), pick(self.saving, slots))

    def costs(self, slots: Sequence[int]) -> list[int]:
        (least, most), (smallest, largest) = extremes(self.saving, slots), extremes(self.size, slots)
        if least == most and smallest == largest:
            return [self.cost(stored_bytes(smallest, least))] * len(slots)
        return list(map(self.cost, self.stored_sizes(slots)))

    def resize(self, slots: Sequence[int], savings: Sequence[int]) -> None:
        """Give blocks that lie nowhere their savings. From now on, their stored sizes count."""
        before = self.costs(live := having(self.live, slots))
        super()._set_live(live, before, False)
        scatter(self.saving, slots, savings)
        super()._set_live(live, costs := self.costs(live), True)
        self.policy.resize(live, costs)
        self._now = max(self._now + sum(costs) - sum(before), 0)
        fill(self._used_at, live, self._now)

    def touch(self, slots: Sequence[int]) -> None:
        fill(self._used_at, slots, self._now)
        self.touches += 1
        super().touch(slots)
        if self.chunks:  # the other ranks are about to read their shards, which must not be written over first
            ends = set(slots).difference(pick(self.tree.parent, slots))
            self.revive([shard for slot in sorted(ends) for shard in self.chunks.shards(slot)])

    def spare_room_bytes(self, scope: Scope) -> int:
        """Once the log has been filled, a spare block would cost wear, and the room of blocks that can still hit."""
        return min(self.capacity_bytes - self._now, super().spare_room_bytes(scope))

    def limit(self, capacity_bytes: int) -> None:
        """Change the capacity, as a drive comes or goes. The next eviction goes by it."""
        self.capacity_bytes = capacity_bytes

    def renew(self, slots: Sequence[int], newer_bytes: int) -> None:
        """Make these live blocks the most recent, with an idle time of `newer_bytes`. It does not count as a use."""
        self.policy.renew(slots)
        fill(self._used_at, slots, max(self._now - newer_bytes, 0))
        if self.quotas is not None:
            self.quotas.touch(slots)

    def idle_bytes(self, slots: Numbers) -> Numbers:
        return np.maximum(self._now - np.frombuffer(self._used_at, np.int64)[slots], 0)

    def evict_down_to(self, used_bytes: int) -> None:
        self._evict(used_bytes)

    def note_rewritten(self, size_bytes: int) -> None:
        self._credit(-size_bytes)

    def evict_idle(
        self,
        segments: int,
        segment_bytes: int,
        candidates: Callable[[], Iterable[SegmentFacts]],
        first_segments: Callable[[Numbers], Numbers],
    ) -> bool:
        """If reclaim is in debt, evict the idle blocks of the cheapest segments. Return whether one became a spare.

        Segments are compared by their live bytes, with each block discounted for its idle time beyond the limit.
        `first_segments` gives the number of the segment in which each block begins, or less than 0 on another drive.
        """
        if self._balance_bytes >= 0 or self._now < self._scan_at:
            return False
        # While every tenant fits in its quota, one tenant's writes must not age out another's blocks.
        if self.quotas and self._now >= self._crowded_until:
            return False
        count = max(segments // _SCANS_PER_LOG, 1)
        self._scan_at = self._now + (count - 1) * segment_bytes
        debt = -self._balance_bytes / self._max_balance_bytes
        max_idle = _LONGEST_IDLE * (_SHORTEST_IDLE / _LONGEST_IDLE) ** debt * self._log_bytes
        slots, lost_worth = self._idle(max_idle)
        numbers = first_segments(slots)
        discount = np.bincount(numbers[numbers >= 0], lost_worth[numbers >= 0], segments).tolist()
        live = (facts for facts in candidates() if facts.live_bytes)
        cheapest = heapq.nsmallest(count, live, lambda facts: facts.kept_bytes - discount[facts.number])
        chosen = [facts.number for facts in cheapest]
        self._evict_branches(slots[np.isin(numbers, chosen)].tolist(), self._now - max_idle)
        return not set(chosen).isdisjoint(spares(candidates()))

    def _idle(self, max_idle: float) -> tuple[Numbers, NDArray[np.float64]]:
        """Return the live blocks that have been idle for longer than `max_idle`, and each one's discount in bytes."""
        used_at = np.frombuffer(self._used_at, np.int64)
        kept = np.frombuffer(self.live, np.bool_) & (np.frombuffer(self.state, np.uint8) == STORED)
        slots = np.flatnonzero(kept & (used_at < self._now - max_idle))
        sizes = stored_column(np.frombuffer(self.size, np.uint32)[slots], np.frombuffer(self.saving, np.uint8)[slots])
        distinct = sizes[:1] if (sizes == sizes[:1]).all() else np.unique(sizes)
        costs = np.array(list(map(self.cost, distinct.tolist())))[np.searchsorted(distinct, sizes)]
        return slots, costs * (1 - max_idle / (self._now - used_at[slots]))

    def _evict_branches(self, slots: list[int], used_before: float) -> None:
        """Evict idle blocks from the leaves up, so that a block with a pinned or recently used descendant stays."""
        below = self.tree.descendants(slots, lambda slot: self.live[slot] and self._used_at[slot] < used_before)
        idle = {*slots, *below}
        for slot in lacking(self._refs, slots + below):
            branch: list[int] = []
            while slot in idle and self._refs[slot] == bool(branch):
                branch.append(slot)
                idle.remove(slot)
                slot = self.tree.parent[slot]
            self._remove(branch)
            self.counters.evictions["reclaim"] += len(branch)

    def _count_writes(self, slots: Sequence[int], size_bytes: int) -> None:
        if self.written_elsewhere:
            own = [slot for slot in slots if slot not in self.written_elsewhere]
            self.written_elsewhere.difference_update(slots)
            slots, size_bytes = own, sum(self.sizes(own))
        super()._count_writes(slots, size_bytes)
        stored_size_bytes = sum(self.stored_sizes(slots))
        self.counters.saved_bytes += size_bytes - stored_size_bytes
        self._credit(_REWRITE_SHARE * stored_size_bytes)

    def _clear(self, slots: Sequence[int]) -> None:
        self.chunks.leave(slots)
        fill(self.saving, slots, 0)
        super()._clear(slots)

    def _credit(self, size_bytes: float) -> None:
        max_bytes = self._max_balance_bytes
        self._balance_bytes = min(max(self._balance_bytes + size_bytes, -max_bytes), max_bytes)

    def _evict(self, down_to_bytes: int) -> bool:
        if self.used_bytes > down_to_bytes:
            self._crowded_until = self._now + round(_LONGEST_IDLE * self._log_bytes)
        return super()._evict(down_to_bytes)

    def _set_live(self, slots: Sequence[int], costs: Sequence[int], live: bool) -> None:
        super()._set_live(slots, costs, live)
        if live:
            self._now += sum(costs)
            fill(self._used_at, slots, self._now)

    def _grow(self, extra: int) -> None:
        extend(extra, self._used_at, self.saving)
        self.chunks.grow(extra)
        super()._grow(extra)

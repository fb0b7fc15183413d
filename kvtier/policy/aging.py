"""A log's residency: when rewriting costs too much, blocks that have long been idle are evicted instead.

An eviction policy takes keeping a block to be free, but in a log one that outlives its neighbours has to be rewritten.
Time here is the bytes that have come to be wanted, so it stands still while the store is only read.
"""

import heapq
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from kvtier.columns import Numbers, column, extend, fill, lacking
from kvtier.eviction.base import Policy
from kvtier.index.block_index import STORED, BlockIndex, Space
from kvtier.policy.reclaim import SegmentFacts, live_capacity_bytes, spares

_REWRITE_SHARE = 0.08  # of what is put
_MAX_BALANCE = 0.1  # of the log, in credit or in debt
_MAX_PATIENCE, _MIN_PATIENCE = 2.0, 0.2  # in logs: as the debt begins, and at its deepest
_LOOKS_PER_LOG = 128  # each reads a column of all blocks


class LogBlockIndex(BlockIndex):
    def __init__(self, segments: int, segment_bytes: int, policy: Policy, space: Space) -> None:
        self._used_at = column("Q")
        self._now = self._look_at = self._crowded_until = 0
        self._segments, self._segment_bytes = segments, segment_bytes
        self._balance_bytes = self._max_balance_bytes = _MAX_BALANCE * segments * segment_bytes
        super().__init__(live_capacity_bytes(segments, segment_bytes), policy, space)

    def commit(self, slots: Sequence[int]) -> None:
        super().commit(slots)
        self._earn(_REWRITE_SHARE * sum(self.sizes(slots)))

    def touch(self, slots: Sequence[int]) -> None:
        fill(self._used_at, slots, self._now)
        super().touch(slots)

    def note_rewritten(self, size_bytes: int) -> None:
        self._earn(-size_bytes)

    def shed(self, candidates: Callable[[], Iterable[SegmentFacts]], homes: Callable[[Numbers], Numbers]) -> bool:
        """If reclaim is in debt, evict the idle blocks of the segments that are worth least. Tell if one emptied.

        `homes` gives each block's first segment. A block is worth less the longer it is idle past the patience.
        """
        if self._balance_bytes >= 0 or self._now < self._look_at:
            return False
        if self.quotas and self._now >= self._crowded_until:  # while all shares fit, none may age another out
            return False
        count = max(self._segments // _LOOKS_PER_LOG, 1)
        self._look_at = self._now + (count - 1) * self._segment_bytes
        debt = -self._balance_bytes / self._max_balance_bytes
        patience = _MAX_PATIENCE * (_MIN_PATIENCE / _MAX_PATIENCE) ** debt * self._segments * self._segment_bytes
        slots, lost_worth = self._idle(patience)
        numbers = homes(slots)
        discount = np.bincount(numbers, lost_worth, self._segments).tolist()
        live = (facts for facts in candidates() if facts.live_bytes)
        least = heapq.nsmallest(count, live, lambda facts: facts.kept_bytes - discount[facts.number])
        chosen = [facts.number for facts in least]
        self._give_up(slots[np.isin(numbers, chosen)].tolist(), self._now - patience)
        return not set(chosen).isdisjoint(spares(candidates(), self._segments))

    def _idle(self, patience: float) -> tuple[Numbers, NDArray[np.float64]]:
        """Return the wanted blocks that have been idle for longer, and how many bytes of its worth each has lost."""
        used_at = np.frombuffer(self._used_at, np.int64)
        kept = np.frombuffer(self.live, np.bool_) & (np.frombuffer(self.state, np.uint8) == STORED)
        slots = np.flatnonzero(kept & (used_at < self._now - patience))
        costs = np.maximum(np.frombuffer(self.size, np.uint32)[slots], self.cost(1))
        return slots, costs * (1 - patience / (self._now - used_at[slots]))

    def _give_up(self, slots: list[int], used_before: float) -> None:
        """Each branch goes from its tip up, so whatever has a pin or a busy block under it stays."""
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

    def _earn(self, size_bytes: float) -> None:
        max_bytes = self._max_balance_bytes
        self._balance_bytes = min(max(self._balance_bytes + size_bytes, -max_bytes), max_bytes)

    def _evict(self, down_to_bytes: int) -> bool:
        if self.used_bytes > down_to_bytes:
            self._crowded_until = self._now + round(_MAX_PATIENCE * self._segments * self._segment_bytes)
        return super()._evict(down_to_bytes)

    def _set_live(self, slots: Sequence[int], costs: Sequence[int], live: bool) -> None:
        super()._set_live(slots, costs, live)
        if live:
            self._now += sum(costs)
            fill(self._used_at, slots, self._now)

    def _grow(self, extra: int) -> None:
        extend(extra, self._used_at)
        super()._grow(extra)

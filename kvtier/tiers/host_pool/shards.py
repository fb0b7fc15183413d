"""Keeping ranks in agreement in a pool. A chunk is of use only while every rank has its shard of it.

- The first rank's hit counts for all shards at once, before the others have asked.
- A new shard *waits* for the other ranks', and so do the shards under which those will hang. A block that waits has a
  reference, so that the ranks' puts do not evict it.
- The eviction of one shard takes the rest with it.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

from kvtier.columns import bump, column, extend, fill, having, lacking, pick
from kvtier.eviction.base import EvictionView
from kvtier.index.chunks import ChunkMembers
from kvtier.index.tags import NEVER, TENANT, TagColumns

_WAIT_NS = 2 * 10**9  # some ranks may be using another pool


class Shards:
    """Which of a pool's blocks are shards of one chunk."""

    def __init__(self, tags: TagColumns, view: EvictionView, unref: Callable[[Sequence[int]], None]) -> None:
        self._members, self._tags, self._unref = ChunkMembers(), tags, unref
        self._refs, self._parents = view
        self._waiting: dict[int, int] = {}  # each slot with the end of its wait, the earliest first
        self._is_counted = column("B")  # whether the block's next hit has been counted already

    def __bool__(self) -> bool:
        return bool(self._members)

    def grow(self, extra: int) -> None:
        self._members.grow(extra)
        extend(extra, self._is_counted)

    def join(self, slots: Sequence[int], chunk_ids: Iterable[int], ranks: int, now_ns: int) -> None:
        names = {
            slot: chunk_id.to_bytes(8, "little") + self._tags.scope_at(slot)[TENANT][:8]
            for slot, chunk_id in zip(slots, chunk_ids, strict=True)
            if chunk_id
        }
        if not names:
            return
        self._members.join(list(names), list(names.values()))
        self.wait([*names, *self.others(list(set(pick(self._parents, names)).difference(names)))], now_ns)
        whole = [slot for own in map(self._members.shards, names) if len(own) >= ranks for slot in own]
        self._unref([slot for slot in whole + pick(self._parents, whole) if self._waiting.pop(slot, 0)])

    def wait(self, slots: Sequence[int], now_ns: int) -> None:
        bump(self._refs, new := [slot for slot in slots if slot not in self._waiting], 1)
        self._waiting.update(dict.fromkeys(new, now_ns + _WAIT_NS))

    def end_waits(self, by_ns: int = NEVER) -> bool:
        """End those that are due by then. Return whether there were any."""
        due = list(takewhile(lambda slot: self._waiting[slot] <= by_ns, self._waiting))
        for slot in due:
            del self._waiting[slot]
        self._unref(due)
        return bool(due)

    def leave(self, slots: Sequence[int]) -> None:
        bump(self._refs, [slot for slot in slots if self._waiting.pop(slot, 0)], -1)
        self._members.leave(slots)
        fill(self._is_counted, slots, False)

    def others(self, slots: Sequence[int]) -> list[int]:
        """Return the other ranks' shards of these blocks' chunks, in the order of the blocks."""
        own = set(slots)
        return list(dict.fromkeys(shard for slot in slots for shard in self._members.shards(slot) if shard not in own))

    def hits(self, slots: Sequence[int]) -> list[list[int]]:
        """Return what a rank's hit should count for, with each rank's blocks apart."""
        first = lacking(self._is_counted, slots)
        fill(self._is_counted, having(self._is_counted, slots), False)
        by_rank: dict[int, list[int]] = {}
        for shard in (others := self.others(first)):
            by_rank.setdefault(self._tags.scope[shard], []).append(shard)
        fill(self._is_counted, others, True)
        return [first, *by_rank.values()]

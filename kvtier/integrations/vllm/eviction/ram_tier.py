"""kvtier's eviction policies behind the `CachePolicy` hook of vLLM's RAM tier.

A request's keys, of all groups, reach the policy as one chain when the request finishes, since only then does vLLM give
them in order. Until then they are pinned.

Invariants:

- `evict` returns only chunks that no transfer uses and that are not protected, or returns None and changes nothing.
- Chunks of running requests, chunks under a lease, and the heads of their chains go last, but they do go. So a store
  fails only where it would under vLLM's own policies.
"""

from collections.abc import Iterable, Sequence
from itertools import filterfalse, islice
from typing import ClassVar

from vllm.v1.kv_offload.base import ReqContext
from vllm.v1.kv_offload.cpu.policies.base import CachePolicy, ChunkStatus, order_request_keys

from kvtier import EvictionOrder


class _RamTierPolicy(CachePolicy):  # type: ignore[misc]
    """The chunks of vLLM's RAM tier by key, and the order in which they leave."""

    policy: ClassVar[str]

    def __init__(self, cache_capacity: int) -> None:
        super().__init__(cache_capacity)
        self._order = EvictionOrder[bytes](self.policy, cache_capacity)
        self._chunks: dict[bytes, ChunkStatus] = {}  # in the order of insertion
        self._busy: set[bytes] = set()  # being written or read
        self._leased: set[bytes] = set()
        self._pinned: dict[str, list[bytes]] = {}  # by the id of the running request

    def get(self, key: bytes) -> ChunkStatus | None:
        return self._chunks.get(key)

    def insert(self, key: bytes, chunk: ChunkStatus, req_context: ReqContext) -> None:
        self._chunks[key] = chunk
        if chunk.ref_cnt:
            self._busy.add(key)
        if chunk.retained:
            self.on_retention_changed(key, True)

    def remove(self, key: bytes) -> None:
        self._take(key)
        self._order.discard([key])

    def on_request_access(self, keys: Iterable[bytes], req_context: ReqContext) -> None:
        self._order.pin(keys := list(keys))
        self._pinned.setdefault(req_context.req_id, []).extend(keys)

    def on_request_finished(
        self,
        key_groups: Sequence[Sequence[bytes]],
        insertion_only_keys: set[bytes],
        reused_keys: set[bytes],
        req_context: ReqContext,
    ) -> None:
        self._order.unpin(self._pinned.pop(req_context.req_id, []))
        self._order.use(list(filter(self._chunks.__contains__, order_request_keys(key_groups, req_context))))

    def evict(self, n: int, protected: set[bytes]) -> list[tuple[bytes, ChunkStatus]] | None:
        kept = self._busy | (self._chunks.keys() & protected)
        if n > len(self._chunks) - len(kept):
            return None
        self._order.pin(pinned := list(kept))
        victims = [(key, self._take(key)) for key in self._order.evict(n)]
        self._order.unpin(pinned)
        if short := n - len(victims):
            self._order.discard(keys := self._last_resort(short, kept))
            victims += [(key, self._take(key)) for key in keys]
        return victims

    def clear(self) -> None:
        for each in self._order, self._chunks, self._busy, self._leased, self._pinned:
            each.clear()

    def on_retention_changed(self, key: bytes, retained: bool) -> None:
        if retained and key not in self._leased:
            self._leased.add(key)
            self._order.pin([key])
        elif not retained and key in self._leased:
            self._leased.remove(key)
            self._order.unpin([key])

    def mark_evictable(self, key: bytes) -> None:
        self._busy.discard(key)

    def mark_non_evictable(self, key: bytes) -> None:
        self._busy.add(key)

    def _take(self, key: bytes) -> ChunkStatus:
        self._busy.discard(key)
        self.on_retention_changed(key, False)
        return self._chunks.pop(key)

    def _last_resort(self, count: int, kept: set[bytes]) -> list[bytes]:
        """Return pinned keys to evict: those without a lease first, and the newest first, since those are tails."""
        keys = list(islice(filterfalse((kept | self._leased).__contains__, reversed(self._chunks)), count))
        leased = filter((self._leased - kept).__contains__, reversed(self._chunks))
        return [*keys, *islice(leased, count - len(keys))]


class AutoCachePolicy(_RamTierPolicy):
    """The `auto` policy for vLLM's RAM tier."""

    policy = "auto"


class ArcCachePolicy(_RamTierPolicy):
    """The `arc` policy for vLLM's RAM tier."""

    policy = "arc"


class LearnedCachePolicy(_RamTierPolicy):
    """The `learned` policy for vLLM's RAM tier."""

    policy = "learned"

"""Puts an eviction policy in charge of vLLM's GPU block pool.

vLLM's free queue has a *front* of pages that it reuses first, and behind that the cached pages in LRU order. Just
before an allocation, the policy's victims are moved to the front. That move is all that is ever done to vLLM's state,
and vLLM refuses it for a page in use. So a wrong choice costs hits and never correctness, and if the policy names too
few pages, vLLM takes the rest in its own order.

Invariants:

- Only requests use pages, each once, when it finishes. A connector's pins and a preemption count for nothing.
- A free page behind the front is the one that vLLM finds for its key, and a bundle or an unfinished request has that
  key. Any other page goes to the front before the next allocation, since the policy would never name it.
- A bundle may have keys whose pages are gone. They are passed over when it is evicted.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from operator import attrgetter, is_not
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from kvtier import KVTierError
from kvtier.integrations.vllm.eviction.bundles import BundleOrder, RequestBundles
from kvtier.integrations.vllm.eviction.internals import require

_KEY = attrgetter("block_hash")


class PoolEviction:
    """Wraps the methods of one cache manager through which pages are hit, cached, freed and allocated."""

    def __init__(self, manager: KVCacheManager, policy: str) -> None:
        _check_internals(manager)
        coordinator, pool = manager.coordinator, manager.block_pool
        self._pool, self._queue = pool, pool.free_block_queue
        self._page_of = pool.cached_block_hash_to_block.get_one_block
        self._keys_with_copies = pool.cached_block_hash_to_block._dup_ids.keys()  # noqa: SLF001
        self._page_tokens = coordinator.group_block_sizes
        self._capacity = pool.num_gpu_blocks - 1  # less the null page
        self.bundles = BundleOrder(policy, self._capacity)
        self.requests = defaultdict[str, RequestBundles](RequestBundles)
        """What each unfinished request has hit or cached, by its id."""
        self._unfinished_keys: set[bytes] = set()
        self._freed: list[KVCacheBlock] = []  # pages put behind the front since `_check_freed`
        _wrap(coordinator, "allocate_new_computed_blocks", self._on_hit)
        _wrap(coordinator, "free", self._on_release)
        _wrap(coordinator, "pop_blocks_for_free", self._on_release)
        _wrap(pool, "cache_full_blocks", self._on_cache_full)
        _wrap(pool, "cache_partial_block", self._on_cache_partial)
        _wrap(pool, "get_new_blocks", self._on_allocate)
        _wrap(pool, "evict_blocks", self._on_invalidate)
        _wrap(pool, "reset_prefix_cache", self._on_reset)
        _wrap(self._queue, "append_n", self._on_free)

    def _on_hit(
        self,
        inner: Callable[..., None],
        request_id: str,
        new_computed_blocks: Sequence[Sequence[KVCacheBlock]],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        for group, pages in enumerate(new_computed_blocks):
            if pages and (end_token := pages[-1].block_hash_num_tokens):
                self._note(request_id, group, 0, pages, end_token)
        if request_id in self.requests:
            self.bundles.pin(self.requests[request_id])
        inner(request_id, new_computed_blocks, *args, **kwargs)

    def _on_cache_full(
        self,
        inner: Callable[..., None],
        request: Request,
        blocks: list[KVCacheBlock],
        num_cached_blocks: int,
        num_full_blocks: int,
        block_size: int,
        kv_cache_group_id: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        inner(request, blocks, num_cached_blocks, num_full_blocks, block_size, kv_cache_group_id, *args, **kwargs)
        self._note(request.request_id, kv_cache_group_id, num_cached_blocks, blocks[num_cached_blocks:num_full_blocks])

    def _on_cache_partial(
        self,
        inner: Callable[..., bytes | None],
        request: Request,
        block: KVCacheBlock,
        num_tokens: int,
        kv_cache_group_id: int,
        *args: Any,
        **kwargs: Any,
    ) -> bytes | None:
        key = inner(request, block, num_tokens, kv_cache_group_id, *args, **kwargs)
        index = (num_tokens - 1) // self._page_tokens[kv_cache_group_id]
        self._note(request.request_id, kv_cache_group_id, index, [block], num_tokens)
        return key

    def _on_release(self, inner: Callable[[Request], Any], request: Request) -> Any:
        result = inner(request)  # which may cache a last Mamba state
        if request.is_finished() and (used := self.requests.pop(request.request_id, None)):
            self.bundles.use(used)
            self._unfinished_keys.difference_update(*used.keys.values())
            # If a connector has every page reused first, no allocation needs a victim, and bundles would pile up.
            if (excess := len(self.bundles.keys) - 2 * self._capacity) > 0:
                self._evict(excess)
        self._check_freed()
        return result

    def _on_free(self, inner: Callable[[list[KVCacheBlock]], None], blocks: list[KVCacheBlock]) -> None:
        inner(blocks)
        self._freed += blocks

    def _on_allocate(self, inner: Callable[[int], list[KVCacheBlock]], num_blocks: int) -> list[KVCacheBlock]:
        self._check_freed()
        if num_blocks <= self._queue.num_free_blocks:  # else vLLM raises
            page, end = self._queue.fake_free_list_head, self._queue._cached_head  # noqa: SLF001
            for in_front in range(num_blocks):
                if (page := page.next_free_block) is end:
                    self._evict(num_blocks - in_front)
                    break
        return inner(num_blocks)

    def _on_invalidate(self, inner: Callable[[set[int]], None], block_ids: set[int]) -> None:
        inner(block_ids)
        self._pool.deprioritize_blocks([self._pool.blocks[block_id] for block_id in block_ids])

    def _on_reset(self, inner: Callable[[], bool]) -> bool:
        if done := inner():
            for each in self.bundles, self.requests, self._unfinished_keys, self._freed:
                each.clear()
        return done

    def _note(
        self, request_id: str, group: int, first: int, pages: Sequence[KVCacheBlock], end_token: int | None = None
    ) -> None:
        """Add pages to what a request has used. Null pages, and most pages of a window, have no key."""
        if any(keys := list(map(_KEY, pages))):
            self.requests[request_id].add(group, self._page_tokens[group], first, keys, end_token)
            self._unfinished_keys.update(filter(None, keys))

    def _evict(self, count: int) -> None:
        """Move at least `count` of the policy's victims to the front, or all that it has."""
        while count > 0 and (keys := self.bundles.evict(count)) is not None:
            victims = [page for page in map(self._page_of, keys) if page is not None and not page.ref_cnt]
            self._pool.deprioritize_blocks(victims)
            count -= len(victims)

    def _check_freed(self) -> None:
        """Move to the front each freed page that is a second copy, or whose key no bundle will have."""
        if not (pages := self._freed):
            return
        self._freed, keys = [], list(map(_KEY, pages))
        strays: list[KVCacheBlock] = []
        if not self._keys_with_copies.isdisjoint(keys):
            strays += compress(pages, map(is_not, pages, map(self._page_of, keys)))
        if not self.bundles.keys.issuperset(keys):
            unknown = set(keys) - self.bundles.keys - self._unfinished_keys
            strays += compress(pages, map(unknown.__contains__, keys))
        self._pool.deprioritize_blocks(strays)


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method of one object. The wrapper gets the old method as its first argument."""
    setattr(owner, name, partial(wrapper, getattr(owner, name)))


def _check_internals(manager: KVCacheManager) -> None:
    require(manager, "coordinator", "block_pool", "kv_cache_config")
    coordinator, pool = manager.coordinator, manager.block_pool
    require(
        coordinator,
        "group_block_sizes",
        allocate_new_computed_blocks=("request_id", "new_computed_blocks"),
        free=("request",),
        pop_blocks_for_free=("request",),
    )
    require(
        pool,
        *("blocks", "num_gpu_blocks", "free_block_queue", "cached_block_hash_to_block", "null_block"),
        cache_full_blocks=(
            "request",
            "blocks",
            "num_cached_blocks",
            "num_full_blocks",
            "block_size",
            "kv_cache_group_id",
        ),
        cache_partial_block=("request", "block", "num_tokens", "kv_cache_group_id"),
        get_new_blocks=("num_blocks",),
        evict_blocks=("block_ids",),
        deprioritize_blocks=("blocks",),
        reset_prefix_cache=(),
    )
    require(pool.free_block_queue, "_cached_head", "fake_free_list_head", "num_free_blocks", append_n=("blocks",))
    require(pool.cached_block_hash_to_block, "_dup_ids", get_one_block=("key",))
    require(pool.null_block, "block_hash", "block_hash_num_tokens", "ref_cnt", "next_free_block")
    if any(group.host_resident for group in manager.kv_cache_config.kv_cache_groups):
        raise KVTierError("HiSparse orders the GPU's pages itself. Leave out --scheduler-cls, or turn HiSparse off.")

"""The storage backend that SGLang calls.

Only the start and `clear` may raise, because an exception in any other call could kill a rank. Those calls answer with
a miss instead, and end by a deadline.
"""

import functools
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolTransferResult

from kvtier import BlockingBlockCache, KVTierError, Settings
from kvtier.integrations.sglang import pages
from kvtier.integrations.sglang.background import BackgroundWorker
from kvtier.integrations.sglang.config import BackendConfig
from kvtier.integrations.sglang.identity import ServerIdentity, argument, weight_updates
from kvtier.integrations.sglang.pages import PageSpan
from kvtier.integrations.sglang.plugin import HOOK_STATE
from kvtier.integrations.sglang.pools import HostPool, flat_buffers
from kvtier.integrations.sglang.recent import RecentMap

P = ParamSpec("P")
T = TypeVar("T")

_KV = "kv"
_MIN_USEFUL_PAGE_TOKENS = 16

log = logging.getLogger("kvtier")


class _UnknownTenant(KVTierError):
    """The tenant of some pages is not known. This has its own class because each class of error is logged once."""


def _on_error(missed: Callable[..., Any]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a method answer with a miss when it raises. `missed` builds that answer from the call's first argument."""

    def guard(method: Callable[P, T]) -> Callable[P, T]:
        reported: set[type] = set()

        @functools.wraps(method)
        def guarded(*arguments: P.args, **options: P.kwargs) -> T:
            try:
                return method(*arguments, **options)
            except Exception as error:
                if type(error) not in reported:
                    reported.add(type(error))
                    log.exception("%s failed, and counts as a miss. More of the same are not logged.", method.__name__)
                first = arguments[1] if len(arguments) > 1 else options.get("keys", options.get("transfers"))
                answer: T = missed(first or ())
                return answer

        return guarded

    return guard


_no_pages_on_error = _on_error(lambda keys: [False] * len(keys))
_no_transfers_on_error = _on_error(lambda transfers: {t.name: [False] * len(t.keys or ()) for t in transfers})


class KVTierStorage(HiCacheStorage):  # type: ignore[misc]
    """One rank's backend. SGLang calls it from its scheduler, prefetch and backup threads."""

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, options: object = None) -> None:
        extra = storage_config.extra_config or {}
        self._rank, self._config = storage_config, BackendConfig.read(extra)
        self._identity = ServerIdentity(storage_config, self._config.weights)
        self._in_place = bool(extra.get("interface_v1"))
        self._pools: dict[str, HostPool] = {}
        self._views: dict[tuple[str, str, int], tuple[bytes, BlockingBlockCache]] = {}
        self._trailing_pages: dict[str, int | None] = {}  # of each pool. Only a lookup shows the whole window
        self._lengths: RecentMap[int] = RecentMap()  # by page, the length in pages of the prompt that had it
        self._opening = threading.Lock()
        self._opened: BlockingBlockCache | None = None
        self._worker: BackgroundWorker | None = None
        self._closed = False
        needs_every_rank = (
            self._identity.is_replicated and storage_config.tp_size > 1 and self.requires_rank_local_backup
        )
        if needs_every_rank and not hasattr(HiCacheStorage, "requires_rank_local_backup"):
            log.warning("In this SGLang only rank 0 writes, and here the others cannot read that. Nothing will hit.")

    @property
    def requires_rank_local_backup(self) -> bool:
        """Whether every rank must write. Rank 0 can write for all only if they share a store and have the same keys."""
        settings = self._config.settings
        shares_a_store = settings.ssd is not None and (argument("parallel", "nnodes") or 1) == 1
        return self._identity.is_private or not (shares_a_store or settings.shared)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        """Open the cache now that the page size is known, so that a problem with the store fails the start."""
        super().register_mem_pool_host(mem_pool_host)
        self._pools[_KV] = HostPool(_KV, mem_pool_host, in_place=self._in_place)
        self._pools[_KV].probe()
        self._cache()

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        self._pools.setdefault(str(host_pool_name), HostPool(str(host_pool_name), host_pool, in_place=True))

    @_on_error(lambda _: 0)
    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return self._look_up(keys, [], extra_info)[0]

    @_on_error(lambda _: PoolTransferResult(0, {}))
    def batch_exists_v2(self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        return PoolTransferResult(*self._look_up(keys, pool_transfers or [], extra_info))

    @_no_pages_on_error
    def batch_get_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._load([(_KV, keys, host_indices, "all_pages")], extra_info)[0] if keys else []

    @_no_pages_on_error
    def batch_set_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return (
            self._store([self._source(_KV, keys, host_indices, "all_pages", extra_info)], extra_info)[0] if keys else []
        )

    @_no_transfers_on_error
    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        wanted = [(str(t.name), t.keys, t.host_indices, t.hit_policy) for t in transfers if t.keys]
        return _by_pool(transfers, self._load(wanted, extra_info) if wanted else [])

    @_no_transfers_on_error
    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        spans = [
            self._source(str(t.name), t.keys, t.host_indices, t.hit_policy, extra_info) for t in transfers if t.keys
        ]
        return _by_pool(transfers, self._store(spans, extra_info) if spans else [])

    @_on_error(lambda keys: [None] * len(keys))
    def batch_get(self, keys: list[str], target_locations: Any = None, target_sizes: Any = None) -> list[Any]:
        flat = target_locations or [self.mem_pool_host.get_dummy_flat_data_page() for _ in keys]
        if not all(page.is_contiguous() for page in flat):
            raise KVTierError("A page to read into is not contiguous.")
        span = PageSpan(self._view(_KV, "flat"), keys, flat_buffers(flat), chained=False)
        loaded = pages.load([span], self._prompt_pages(keys, None))[0]
        return [page if is_loaded else None for page, is_loaded in zip(flat, loaded, strict=True)]

    @_on_error(lambda _: False)
    def batch_set(
        self, keys: list[str], values: Any = None, target_locations: Any = None, target_sizes: Any = None
    ) -> bool:
        return not keys or all(self._store([PageSpan(self._view(_KV, "flat"), keys, flat_buffers(values))], None)[0])

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        return self.batch_get([key], None if target_location is None else [target_location])[0]

    def set(self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None) -> bool:
        return self.batch_set([key], [value])

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def clear(self) -> None:
        """Raise if the purge fails. SGLang catches that and logs it, and the plug-in puts it in SGLang's reply."""
        HOOK_STATE.clear_failed = True
        self._cache().purge(everything=True)
        HOOK_STATE.clear_failed = False

    @_on_error(lambda _: None)
    def close(self) -> None:
        with self._opening:
            was_open, self._closed = not self._closed, True
        if was_open and self._opened is not None and self._worker is not None:
            HOOK_STATE.backends -= 1
            self._worker.stop()
            self._opened.close()

    @_on_error(lambda _: None)
    def get_stats(self) -> Any:
        return self._worker and self._worker.take_transfers()

    def _cache(self) -> BlockingBlockCache:
        with self._opening:
            if self._closed:
                raise KVTierError("The backend is closed.")
            if self._opened is None:
                about = self._identity.about(self._pools[_KV].host if _KV in self._pools else None)
                self._opened = pages.open_cache(self._identity.namespace, self._settings(), about)
                for adapter in argument("lora", "lora_paths") or ():
                    HOOK_STATE.adapter_names[adapter.lora_id] = adapter.lora_name
                self._worker = BackgroundWorker(self._opened, self._rank)
                HOOK_STATE.backends += 1
            return self._opened

    def _settings(self) -> Settings:
        rank, pool = self._rank, self._pools.get(_KV)
        page_tokens = pool.page_slots if pool else self._config.settings.chunk_tokens
        if page_tokens < _MIN_USEFUL_PAGE_TOKENS:
            log.warning("With pages of %d tokens the store is slow, and wastes room. Raise --page-size.", page_tokens)
        settings = self._config.for_rank(*self._identity.writer_rank(), page_tokens, pool.page_bytes if pool else 0)
        # Every rank sees every request, so only the first records a trace.
        is_first = not (rank.tp_rank or rank.pp_rank or rank.attn_cp_rank)
        return settings if is_first else settings.model_copy(update={"trace": None})

    def _view(self, name: str, form: str | None = None) -> BlockingBlockCache:
        return self._scoped(name, form)[1]

    def _scoped(self, name: str, form: str | None = None) -> tuple[bytes, BlockingBlockCache]:
        """Return the scope and the view of one pool's pages, for the weights as they are now."""
        pool = self._pools.get(name)
        form = form or (pool.form if pool else "flat")
        if (key := (name, form, weight_updates())) not in self._views:
            scope = self._identity.pool_scope(name, pool and pool.host, form)
            shard_of = self._identity.shard_of(name, form)
            self._views[key] = scope, self._cache().scoped(scope, shard_of=shard_of, dtype=pool and pool.dtype)
        return self._views[key]

    def _look_up(self, names: list[str], transfers: list[Any], info: Any) -> tuple[int, dict[str, int], list[int]]:
        """Return the longest hit in pages, the longest that each pool allows, and every length that all allow."""
        self._note_length(names, info)
        self._trailing_pages |= {str(transfer.name): pages.trailing_pages(transfer) for transfer in transfers}
        kv, keys = self._view(_KV), pages.as_keys(names)
        kv_ends, *others = pages.look_up(kv, keys, [(self._scoped(str(t.name))[0], t) for t in transfers])
        by_pool = {t.name: max(own, default=0) for t, own in zip(transfers, others, strict=True)}
        # A pool of groups is an optional second form of the KV, so it never shortens a hit.
        required = [own for t, own in zip(transfers, others, strict=True) if t.hit_policy != "block_groups"]
        ends = sorted(set(kv_ends).intersection(*required))
        hit_pages = max(ends, default=0)
        # SGLang asks for no page that it will miss, so only the lookup shows the misses and the whole prompt.
        kv.report_lookup(keys, hit_pages, prefix=pages.as_keys(_prefix(info) or ()))
        return hit_pages, {_KV: len(kv_ends)} | by_pool, ends

    def _span(self, name: str, keys: list[str], buffers: Any, policy: str, prefix: Sequence[str]) -> PageSpan:
        if policy == "trailing_pages":
            scope, span = self._scoped(name)[0], self._trailing_pages.get(name)
            return PageSpan(self._view(_KV), keys, buffers, prefix, is_kv=False, part=scope, trailing_pages=span)
        return PageSpan(self._view(name), keys, buffers, prefix, policy == "all_pages", name == _KV)

    def _source(self, name: str, keys: list[str], indices: Any, policy: str, info: Any) -> PageSpan:
        return self._span(name, keys, self._pools[name].source(indices, len(keys)), policy, _prefix(info) or ())

    def _load(self, wanted: Sequence[tuple[str, list[str], Any, str]], info: Any) -> list[list[bool]]:
        dests = [self._pools[name].dest(indices, len(keys)) for name, keys, indices, _ in wanted]
        # A get copies blocks from the shared tier to flash only if it is given their whole prefix.
        prefix = (_prefix(info) or ()) if self._config.settings.shared and self._config.settings.ssd else ()
        spans = [
            self._span(name, keys, buffers, policy, prefix)
            for (name, keys, _, policy), (buffers, _) in zip(wanted, dests, strict=True)
        ]
        assert self._worker is not None
        with self._worker.timing("prefetch", spans) as loaded:
            loaded += pages.load(spans, self._prompt_pages(wanted[0][1], info))
        for (name, _, indices, _), (_, flat), each in zip(wanted, dests, loaded, strict=True):
            self._pools[name].deliver(indices, flat, each)
        return loaded

    def _store(self, spans: Sequence[PageSpan], info: Any) -> list[list[bool]]:
        prefix, names = _prefix(info), spans[0].names
        prompt_pages = self._prompt_pages(names, info)
        # Without its prefix, a batch may be the end of a long one.
        admit = prefix is None or prompt_pages * self._cache().settings.chunk_tokens >= self._config.min_tokens
        decode_pages = next((len(names) - at for at, name in enumerate(names) if HOOK_STATE.decoded.get(name)), 0)
        if (tenant := HOOK_STATE.tenant_of(names[0], (prefix or names)[0])) is None:
            raise _UnknownTenant("These pages are not stored: their tenant is not known, so its purge would miss them.")
        assert self._worker is not None
        with self._worker.timing("backup", spans) as taken:
            taken += pages.store(
                spans,
                tenant=tenant or None,
                decode_pages=decode_pages,
                prompt_pages=prompt_pages,
                admit=admit,
                adapter=HOOK_STATE.adapters.get(names[0]),
            )
        return taken

    def _note_length(self, keys: list[str], info: Any) -> None:
        """Remember a prompt's length. A lookup sees the whole prompt, but each later read or write sees only a part."""
        settings, count = self._cache().settings, len(_prefix(info) or ()) + len(keys)
        tokens = count * settings.chunk_tokens
        if tokens > settings.long_context.threshold_tokens or 0 < self._config.min_tokens <= tokens:
            self._lengths.set(keys, count)

    def _prompt_pages(self, keys: Sequence[str], info: Any) -> int:
        return max(len(_prefix(info) or ()) + len(keys), self._lengths.get(keys[-1]) or 0)


def _prefix(info: Any) -> list[str] | None:
    return None if info is None else info.prefix_keys


def _by_pool(transfers: list[Any], results: list[list[bool]]) -> dict[str, list[bool]]:
    """Group results by pool. `results` has an entry only for each transfer that has keys."""
    answers, left = {transfer.name: list[bool]() for transfer in transfers}, iter(results)
    for transfer in transfers:
        answers[transfer.name] += next(left) if transfer.keys else []
    return answers

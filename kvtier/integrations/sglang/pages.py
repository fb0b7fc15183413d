"""Looking up, loading and storing SGLang's pages in a `BlockingBlockCache`. Nothing here imports SGLang.

Each pool has a scoped view of the cache, so keys do not depend on the tenant. SGLang has salted them already, and names
no tenant when it reads. A trace gets one line for each prompt, from its lookup and the writes of its KV pool.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvtier import BlockingBlockCache, Overloaded, Regions, Settings

_MAX_LOOKUP_S = 1.0  # SGLang may look up on its scheduler's thread


@dataclass(frozen=True, slots=True)
class PageSpan:
    """Some pages of one pool, and the memory that they are copied to or from."""

    view: BlockingBlockCache
    names: Sequence[str]
    buffers: Regions | Sequence[Any]
    prefix: Sequence[str] = ()
    chained: bool = True
    """False for pages that are read without regard to their order."""
    is_kv: bool = True
    """False for a hybrid model's other pools."""
    part: bytes | None = None
    """The scope of a pool of windows or states. `view` is then the KV pool's, off whose pages these hang."""
    trailing_pages: int | None = None
    """How many pages of such a pool a hit needs, if that is known."""

    @property
    def sizes(self) -> list[int]:
        return self.buffers.sizes if isinstance(self.buffers, Regions) else [page.nbytes for page in self.buffers]

    @property
    def prefix_keys(self) -> list[bytes]:
        return as_keys(self.prefix) if self.chained else []


def open_cache(namespace: bytes, settings: Settings, about: Mapping[str, Any] | None = None) -> BlockingBlockCache:
    return BlockingBlockCache(f"sglang {namespace.hex()}", settings, about=about)


def as_keys(names: Sequence[str]) -> list[bytes]:
    return list(map(str.encode, names))


def look_up(kv: BlockingBlockCache, keys: list[bytes], pools: Sequence[tuple[bytes, Any]]) -> list[list[int]]:
    """Return the lengths in pages that the KV pool allows, and then those that each other pool does.

    `pools` has the scope of each of those, and SGLang's `PoolTransfer` for it.
    """
    timeout_s = min(kv.settings.transfer.timeout, _MAX_LOOKUP_S)
    ends, lookups = kv.positions(keys, timeout=timeout_s), []
    for scope, transfer in pools:
        # A group of pages is stored under the key of its last one.
        step = max(transfer.block_pages, 1) if transfer.hit_policy == "block_groups" else 1
        parts = {scope: trailing_pages(transfer) or max(len(ends), 1)}
        lookups.append((step, kv.submit_positions(keys[step - 1 : len(ends) : step], parts=parts, timeout=timeout_s)))
    return [ends, *([end * step for end in lookup.result()] for step, lookup in lookups)]


def trailing_pages(transfer: Any) -> int | None:
    """Return the span of a lookup's pool of windows or states. None for a pool that has every page."""
    return max(len(transfer.keys or ()), 1) if transfer.hit_policy == "trailing_pages" else None


def load(spans: Sequence[PageSpan], prompt_pages: int) -> list[list[bool]]:
    """Return which pages of each span were loaded. `prompt_pages` is the length of the whole prompt."""
    try:
        return [
            span.view.get(
                as_keys(span.names),
                span.buffers,
                part=span.part,
                prefix=span.prefix_keys,
                chained=span.chained,
                prompt_blocks=prompt_pages,
                record=False,
            ).each
            for span in spans
        ]
    except Overloaded:  # the prompt is long, and no slot came in time
        return [[False] * len(span.names) for span in spans]


def store(
    spans: Sequence[PageSpan],
    *,
    tenant: str | None,
    decode_pages: int,
    prompt_pages: int,
    admit: bool,
    adapter: str | None = None,
) -> list[list[bool]]:
    """Return which pages of each span are cached now.

    The last `decode_pages` of each span have decoded tokens. With `admit`, pages go to flash however short their
    prompt is. After a clear or an attach, SGLang never offers again the head of a prefix that it still has. It looks up
    from where its own copy ends, so the pages behind that gap are worth storing. It also offers windows and states
    before their KV pages, which another rank may write.
    """
    return [
        span.view.put(
            as_keys(span.names),
            span.buffers,
            part=span.part,
            span=span.trailing_pages,
            tenant=tenant,
            adapter=adapter,
            prefix=span.prefix_keys,
            allow_gap=True,
            chained=span.chained,
            more=admit,
            prompt_blocks=prompt_pages,
            decode_from=max(len(span.names) - decode_pages, 0) if decode_pages else None,
            record=span.is_kv,
        ).each
        for span in spans
    ]

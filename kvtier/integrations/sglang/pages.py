"""Looking up, loading and storing SGLang's pages in a `BlockingBlockCache`. Nothing here imports SGLang.

Each pool has a scoped view of the cache, so keys do not depend on the tenant. SGLang has salted them already, and names
no tenant when it reads. A trace gets one line for each prompt, from its lookup and the writes of its KV pool.
"""

from collections.abc import Sequence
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
    """False for a pool that has pages only at some positions along a prefix."""
    is_kv: bool = True
    """False for a hybrid model's other pools."""

    @property
    def sizes(self) -> list[int]:
        return self.buffers.sizes if isinstance(self.buffers, Regions) else [page.nbytes for page in self.buffers]

    @property
    def prefix_keys(self) -> list[bytes]:
        return as_keys(self.prefix) if self.chained else []


def open_cache(namespace: bytes, settings: Settings) -> BlockingBlockCache:
    return BlockingBlockCache(f"sglang {namespace.hex()}", settings)


def as_keys(names: Sequence[str]) -> list[bytes]:
    return list(map(str.encode, names))


def look_up(
    kv: BlockingBlockCache, others: Sequence[BlockingBlockCache], keys: list[bytes]
) -> tuple[int, list[list[bool]]]:
    """Return how many leading pages the KV pool has cached, and which of those pages each other pool has."""
    timeout_s = min(kv.settings.transfer.timeout, _MAX_LOOKUP_S)
    if not (count := kv.find(keys, timeout=timeout_s)):
        return 0, [[] for _ in others]
    lookups = [view.submit_sizes(keys[:count], timeout=timeout_s) for view in others]
    return count, [[size is not None for size in lookup.result()] for lookup in lookups]


def load(spans: Sequence[PageSpan], prompt_pages: int) -> list[list[bool]]:
    """Return which pages of each span were loaded. `prompt_pages` is the length of the whole prompt."""
    try:
        return [
            span.view.get(
                as_keys(span.names),
                span.buffers,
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
    spans: Sequence[PageSpan], *, tenant: str | None, decode_pages: int, prompt_pages: int, admit: bool
) -> list[list[bool]]:
    """Return which pages of each span are cached now.

    The last `decode_pages` of each span have decoded tokens. With `admit`, pages go to flash however short their
    prompt is. After a clear or an attach, SGLang never offers again the head of a prefix that it still has. It looks up
    from where its own copy ends, so the pages behind that gap are worth storing.
    """
    return [
        span.view.put(
            as_keys(span.names),
            span.buffers,
            tenant=tenant,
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

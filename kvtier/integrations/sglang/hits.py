"""The lengths at which a hybrid model's prefix can be restored, given the pages that each of its pools has."""

from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import Any


def restorable(
    kv_pages: int, transfers: Sequence[Any], present: Sequence[list[bool]]
) -> tuple[list[int], dict[str, int]]:
    """Return the lengths in pages that all pools allow, and the longest that each allows by itself."""
    ends, by_pool = set(range(1, kv_pages + 1)), {}
    for transfer, has in zip(transfers, present, strict=True):
        own = _RULES[transfer.hit_policy.value](transfer, has)
        by_pool[transfer.name] = max(own, default=0)
        if transfer.hit_policy != "block_groups":  # such a pool is an optional second form of the KV
            ends &= set(own)
    return sorted(ends), by_pool


def _all_pages(transfer: Any, has: list[bool]) -> Sequence[int]:
    return range(1, sum(takewhile(bool, has)) + 1)


def _trailing_pages(transfer: Any, has: list[bool]) -> Sequence[int]:
    window = max(len(transfer.keys or ()), 1)
    streaks = accumulate(has, lambda streak, held: (streak + 1) * held, initial=0)
    return [end for end, streak in enumerate(streaks) if end and streak >= min(window, end)]


def _block_groups(transfer: Any, has: list[bool]) -> Sequence[int]:
    """A block is stored under the key of its last page."""
    pages = max(transfer.block_pages, 1)
    return [blocks * pages for blocks in _all_pages(transfer, has[pages - 1 :: pages])]


_RULES = {"all_pages": _all_pages, "trailing_pages": _trailing_pages, "block_groups": _block_groups}

"""Counting other processes' uses of blocks in this one's eviction order."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvtier.index.block_index import STORED, BlockIndex
from kvtier.keys import Chain, Key


class BlockUse(NamedTuple):
    """A use of some neighbouring blocks of a chain. The prefix tree leads from the last of them to the others."""

    fingerprint: int
    """The first half of the last block's key."""
    blocks: int
    is_hit: bool
    """False for a put of blocks that were there already. That keeps them, but is no sign that they are read."""


def uses_of(chain: Chain, start: int, stop: int, *, is_hit: bool) -> list[BlockUse]:
    if chain.linked:
        return [BlockUse(_fingerprint(chain.keys[stop - 1]), stop - start, is_hit)]
    return [BlockUse(_fingerprint(key), 1, is_hit) for key in chain.keys[start:stop]]


def count_uses(blocks: BlockIndex, uses: Iterable[BlockUse]) -> list[BlockUse]:
    """Count these uses as if they were this process's. Return those of blocks that the index does not know."""
    unknown = []
    for use in uses:
        if slots := list(_upwards(blocks, blocks.table.find_fingerprint(use.fingerprint), use.blocks)):
            (blocks.touch if use.is_hit else blocks.revive)(slots[::-1])
        else:
            unknown.append(use)
    return unknown


def _upwards(blocks: BlockIndex, slot: int, count: int) -> Iterator[int]:
    state, parent = blocks.state, blocks.tree.parent
    for _ in range(count):
        if state[slot] != STORED:
            return
        yield slot
        slot = parent[slot]


def _fingerprint(key: Key) -> int:
    return int.from_bytes(key[:8], "little")

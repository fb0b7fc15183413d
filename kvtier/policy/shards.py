"""Keeping ranks in agreement in a log: a chunk is of use only while the log has every rank's shard of it.

Ranks write to segments of their own, and a segment is written over as a whole. So a chunk loses its shards one by one,
whatever the order of eviction. Each process therefore drops the rest of a chunk when it learns of the first loss. A
chunk that some rank has never put is left alone: that rank may be using another store.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvtier.index.block_index import STORED
from kvtier.keys import SIDE_BLOCK, Key
from kvtier.policy.aging import LogBlockIndex

_COMMON_SHARE = 0.25


class LostShard(NamedTuple):
    """A shard whose segment was written over."""

    key: Key
    born_ns: int
    chunk: Key
    at_ns: int


def lost_shards(blocks: LogBlockIndex, slots: Sequence[int], at_ns: int) -> list[LostShard]:
    """Describe the shards among the blocks of a segment that has been leased again."""
    key, born_ns = blocks.table.key, blocks.tags.born_ns
    return [LostShard(key(slot), born_ns[slot], chunk, at_ns) for slot, chunk in blocks.chunks.names(slots)]


def orphans(blocks: LogBlockIndex, lost: Sequence[LostShard]) -> list[int]:
    """Return the stored shards of the chunks that these losses have broken, with all that follows them in any chain.

    The answer must not depend on when a process hears of a loss, or on what it has evicted. So a shard counts as lost
    even if it has been put again, though not if it was only moved. Blocks that were put after the loss stay.
    """
    state, born_ns, found = blocks.state, blocks.tags.born_ns, dict[int, int]()
    for shard, slot in zip(lost, blocks.table.find_all([shard.key for shard in lost]), strict=True):
        if not state[slot] or born_ns[slot] != shard.born_ns:
            tops = [own for own in (slot, *blocks.chunks.shards_of(shard.chunk)) if own and own not in found]
            found.update(dict.fromkeys(tops + blocks.tree.descendants(tops, lambda own: own not in found), shard.at_ns))
    return [slot for slot, at_ns in found.items() if state[slot] == STORED and born_ns[slot] < at_ns]


def incomplete(blocks: LogBlockIndex) -> list[int]:
    """Return the shards that a log should evict as it is opened: those of chunks that were broken in an earlier run.

    No record says so. But such a chunk has fewer shards than is common for blocks of its owner, size and kind. A log
    that is not full keeps them, since it need evict nothing.
    """
    if not blocks.chunks or blocks.stored_count <= np.count_nonzero(np.frombuffer(blocks.live, np.uint8)):
        return []
    slots, counts = blocks.chunks.counts()
    columns = blocks.tags.scope, blocks.size, blocks.tags.depth
    scopes, sizes, depths = (np.frombuffer(own, np.uint32)[slots].astype(np.int64) for own in columns)
    kinds = np.unique(scopes << 33 | sizes << 1 | (depths >= SIDE_BLOCK), return_inverse=True)[1]
    pairs, shards = np.unique(kinds << 32 | counts, return_counts=True)
    common = pairs[shards >= _COMMON_SHARE * np.bincount(kinds)[pairs >> 32]]
    least = np.zeros(kinds.max() + 1, np.int64)
    known, first = np.unique(common >> 32, return_index=True)
    least[known] = common[first] & 0xFFFFFFFF
    found: list[int] = slots[counts < least[kinds]].tolist()
    return found + blocks.tree.descendants(found, bool)

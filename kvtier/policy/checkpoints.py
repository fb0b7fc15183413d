"""Which checkpoints a tier takes, and which leave it first. `hits` says what a checkpoint is.

A state can be as large as the rows of thousands of tokens. Hits come at the end of a conversation and where prompts
branch, so those checkpoints are worth their room. The others are *spare*: they get only room that is free, and are the
first to leave. A conversation's checkpoint becomes spare when a later one is put.
"""

from collections.abc import Iterable, Sequence

from kvtier.index.block_index import ABSENT, BlockIndex, fitting
from kvtier.keys import SIDE_BLOCK, Key
from kvtier.policy.hits import SideKeys
from kvtier.policy.tiering import T, TierRun, shortened


def side_blocks(blocks: BlockIndex, slots: Iterable[int]) -> list[int]:
    """Return the side blocks that hang off these blocks."""
    depth = blocks.tags.depth
    return [child for slot in slots for child in blocks.tree.children(slot) if depth[child] & SIDE_BLOCK]


def last_fork(indexes: Sequence[BlockIndex], keys: Sequence[Key]) -> int:
    """Return the last position at which a chain parts from another in some tier, or 0."""
    fork = 0
    for blocks in indexes:
        tree, depth, slots = blocks.tree, blocks.tags.depth, blocks.table.find_all(keys)
        for position in range(len(slots) - 1, fork, -1):
            if tree.has_sibling(slot := slots[position]) and any(
                other != slot and not depth[other] & SIDE_BLOCK for other in tree.children(tree.parent[slot])
            ):
                fork = position
                break
    return fork


def side_runs(
    runs: Sequence[TierRun[T]], parents: Sequence[Key], sizes: Sequence[int], spare: bool
) -> list[TierRun[T]]:
    """Leave out the tiers that neither have nor take the leading side blocks, and shorten the runs to where that holds.

    A persistent tier takes a side block only if it has the parent, and so admits it by the same rules. No tier takes
    one whose parent is nowhere, since a purge may have removed that.
    """
    count, kept = len(runs[0].slots), []
    having = [[not run.tier.blocks.lacks(parent) for parent in parents[:count]] for run in runs]
    anywhere = list(map(any, zip(*having, strict=True)))
    for run, has in zip(runs, having, strict=True):
        takes, blocks = has if run.tier.traits.persistent else anywhere, run.tier.blocks
        if run.state != ABSENT:
            kept.append(run)
            continue
        if spare and not run.tier.traits.remote:
            fit = fitting(list(map(blocks.cost, sizes[:count])), blocks.capacity_bytes - blocks.used_bytes)
            takes = takes[:fit] + [False] * (count - fit)
        count = next((at for at in range(count) if takes[at] != takes[0]), count)
        kept += [run] * takes[0]
    return shortened(kept, count)


def note_checkpoint(indexes: Sequence[BlockIndex], keys: Sequence[Key], sides: Sequence[SideKeys]) -> None:
    """Learn that these sides were put at the end of a chain. Its older checkpoints since the last fork become spare."""
    own = range(last_fork(indexes, keys), len(keys))
    for blocks in indexes:
        slots = blocks.table.find_all(keys[own.start :])
        positions = [position for position, slot in zip(own, slots, strict=True) if side_blocks(blocks, [slot])]
        for side in sides:
            if older := [position for position in positions if position < len(keys) - side.span]:
                blocks.finish(blocks.table.find_all(side.at(older)))

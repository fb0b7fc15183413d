"""Telling whether a block lies on a purged branch, by following its parents."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

from kvtier.index.block_index import BlockIndex
from kvtier.index.digests import same
from kvtier.keys import NO_KEY, SIDE_BLOCK, Key
from kvtier.policy.purge.rules import Kind, Target, TargetIndex


class Place(NamedTuple):
    """Where a block stands in its chain."""

    key: Key
    parent: Key
    root: Key
    depth: int

    @classmethod
    def of(cls, blocks: BlockIndex, slot: int) -> Self:
        """The keys are those under which the block and its parent were put, even if they are hidden now."""
        parent = blocks.table.hidden.get(blocks.tree.parent[slot]) or blocks.parent_key(slot)
        return cls(
            blocks.table.original_key(slot), parent, blocks.tags.root_at(slot), blocks.tags.depth[slot] & ~SIDE_BLOCK
        )


class Lineage:
    """The ancestors of blocks, as far as some tiers know them. It remembers its answers, so make one for each use."""

    def __init__(
        self,
        tiers: Sequence[BlockIndex],
        parents: Mapping[Key, Key] | None = None,
        discarded: Callable[[set[Key]], list[Place]] = lambda _: [],
    ) -> None:
        """`parents` gives the parent of each block that is in none of the tiers. `discarded` is asked last."""
        self._tiers, self._parents, self._discarded = tiers, parents or {}, discarded
        self._highest: dict[TargetIndex, dict[Key, int]] = {}
        self._answers: dict[Target, dict[Key, bool]] = {}

    def is_on(self, branch: Target, key: Key, parent: Key, depth: int) -> bool:
        """Whether a block that has the branch's root is on that branch.

        The answer is also True if one of its ancestors is unknown, since it then may be.
        """
        parent, depth = self._parent(key) if parent == NO_KEY else parent, depth & ~SIDE_BLOCK
        answers, path = self._answers.setdefault(branch, {branch.digest: True}), dict[Key, None]()
        while key not in answers and key not in path:
            path[key] = None
            if depth <= branch.depth or same(key, branch.root):
                answers[key] = False
            elif parent != NO_KEY:
                key, parent, depth = parent, self._parent(parent), depth - 1
        answers.update(dict.fromkeys(path, answer := answers.get(key, True)))
        return answer

    def highest_above(self, targets: TargetIndex, key: Key) -> int:
        """Return the highest number among the branches that a block is known to be on, or 0.

        Unlike `is_on`, it spares a block with an unknown ancestor. That suits branches that have been deleted already.
        """
        known, path = self._highest.setdefault(targets, {NO_KEY: 0}), dict[Key, None]()
        while key not in known and key not in path:
            path[key] = None
            key = self._parent(key)
        highest = known.get(key, 0)
        for key in reversed(path):
            named = targets.naming(Kind.ROOT, key)
            known[key] = highest = max([highest, *(named[target] for target in named if target.kind is Kind.BRANCH)])
        return highest

    def _parent(self, key: Key) -> Key:
        if key in self._parents:
            return self._parents[key]
        for blocks in self._tiers:
            slot = blocks.table.find(key)
            if blocks.state[slot] and (parent := blocks.parent_key(slot)) != NO_KEY:
                return parent
        return next((place.parent for place in self._discarded({key}) if place.parent != NO_KEY), NO_KEY)

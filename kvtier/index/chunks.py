"""Which of a tier's blocks are shards of one chunk."""

from collections.abc import Sequence

import numpy as np

from kvtier.columns import FIRST_SLOT, Numbers, lacking
from kvtier.index.table import KeyTable
from kvtier.index.tree import Tree
from kvtier.keys import Key


class ChunkMembers:
    """Groups slots by their chunk's name, which is a digest. It takes no memory until it has had a shard."""

    def __init__(self) -> None:
        self._names: KeyTable | None = None
        self._tree = Tree()  # node 2s is slot s, and its parent 2c + 1 is the chunk with slot c in `_names`
        self._slot_count = self._name_count = FIRST_SLOT

    def __bool__(self) -> bool:
        return bool(self._names)

    def grow(self, extra: int) -> None:
        self._slot_count += extra
        if self._names is not None:
            self._grow_tree()

    def join(self, slots: Sequence[int], names: Sequence[Key]) -> None:
        """Make each block a shard of the chunk with that name, and of no other."""
        if self._names is None:
            self._names = KeyTable(self._grow_names)
        self.leave(slots)
        chunks = self._names.intern(names)
        self._tree.attach([2 * slot for slot in slots], [2 * chunk + 1 for chunk in chunks])

    def leave(self, slots: Sequence[int]) -> None:
        if self._names and (empty := lacking(self._tree.child, set(self._tree.detach([2 * slot for slot in slots])))):
            self._names.remove([node // 2 for node in empty])

    def shards(self, slot: int) -> list[int]:
        """Return all shards of a block's chunk, with the block itself. A block that is no shard has none."""
        return [node // 2 for node in self._tree.children(self._tree.parent[2 * slot])] if self else []

    def shards_of(self, name: Key) -> list[int]:
        chunk = self._names.find(name) if self._names else 0
        return [node // 2 for node in self._tree.children(2 * chunk + 1)] if chunk else []

    def names(self, slots: Sequence[int]) -> list[tuple[int, Key]]:
        """Return the shards among these blocks, each with its chunk's name."""
        names, parent = self._names, self._tree.parent
        return [(slot, names.key(parent[2 * slot] // 2)) for slot in slots if parent[2 * slot]] if names else []

    def counts(self) -> tuple[Numbers, Numbers]:
        """Return the slots of all shards, and for each how many shards its chunk has."""
        chunks = np.array(self._tree.parent[::2], np.int64)
        slots = np.flatnonzero(chunks)
        return slots, np.bincount(chunks[slots])[chunks[slots]]

    def _grow_names(self, extra: int) -> None:
        self._name_count += extra
        self._grow_tree()

    def _grow_tree(self) -> None:
        self._tree.grow(max(2 * max(self._slot_count, self._name_count) - len(self._tree.parent), 0))

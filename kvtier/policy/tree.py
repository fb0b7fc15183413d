"""The prefix tree over a tier's slots."""

from array import array
from collections.abc import Callable, Iterable

from kvtier.eviction.base import FIRST_SLOT


class Tree:
    """Parent, child and sibling links. Slot 0 stands for none."""

    def __init__(self) -> None:
        self.parent = array("I", [0] * FIRST_SLOT)
        self.child = array("I", [0] * FIRST_SLOT)  # the first one
        self._next = array("I", [0] * FIRST_SLOT)
        self._previous = array("I", [0] * FIRST_SLOT)

    def grow(self, extra: int) -> None:
        for column in (self.parent, self.child, self._next, self._previous):
            column.frombytes(bytes(extra * column.itemsize))

    def attach(self, slot: int, parent: int) -> None:
        """Give a root a parent, unless that would close a loop, as callers' own keys can ask for."""
        if parent == slot or (self.child[slot] and slot in self.lineage(parent)):
            return
        sibling = self.child[parent]
        self.parent[slot], self._next[slot], self._previous[slot] = parent, sibling, 0
        self.child[parent] = self._previous[sibling] = slot

    def detach(self, slot: int) -> int:
        """Make a slot a root, with its children still under it. Return the parent that it had."""
        parent = self.parent[slot]
        if parent:
            before, after = self._previous[slot], self._next[slot]
            if before:
                self._next[before] = after
            else:
                self.child[parent] = after
            self._previous[after] = before
            self.parent[slot] = 0
        return parent

    def has_sibling(self, slot: int) -> bool:
        return bool(self.parent[slot] and (self._previous[slot] or self._next[slot]))

    def lineage(self, slot: int) -> list[int]:
        """Return a slot and its ancestors, the root last."""
        found = []
        while slot:
            found.append(slot)
            slot = self.parent[slot]
        return found

    def descendants(self, slots: Iterable[int], through: Callable[[int], object]) -> list[int]:
        """Return what lies under `slots`, parents first, leaving out any branch that `through` refuses."""
        found = list(slots)
        seen, given = set(found), len(found)
        for slot in found:
            child = self.child[slot]
            while child:
                if child not in seen and through(child):
                    found.append(child)
                child = self._next[child]
        return found[given:]

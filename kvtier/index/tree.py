"""The prefix tree over a tier's slots."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from kvtier.columns import Column, column, extend, having, pick
from kvtier.native import with_c_version


class Tree:
    """Parent, child and sibling links. Slot 0 stands for none."""

    def __init__(self) -> None:
        self.parent = column("I")
        self.child = column("I")  # the first child
        self._next, self._previous = column("I"), column("I")

    def grow(self, extra: int) -> None:
        extend(extra, self.parent, self.child, self._next, self._previous)

    @with_c_version
    def attach(self, slots: Sequence[int], parents: Sequence[int], /) -> None:
        """Give each root its parent, unless that would close a loop, which callers' own keys can ask for."""
        child, following, previous = self.child, self._next, self._previous
        for slot, parent in zip(slots, parents, strict=True):
            if parent and parent != slot and not (child[slot] and slot in self.lineage(parent)):
                sibling = child[parent]
                self.parent[slot], following[slot], previous[slot] = parent, sibling, 0
                child[parent] = previous[sibling] = slot

    @with_c_version
    def detach(self, slots: Sequence[int], /) -> list[int]:
        """Make each slot a root, with its children still under it. Return the parents that they had."""
        following, previous, parents = self._next, self._previous, []
        for slot in slots:
            if parent := self.parent[slot]:
                before, after = previous[slot], following[slot]
                if before:
                    following[before] = after
                else:
                    self.child[parent] = after
                previous[after] = before
                self.parent[slot] = 0
                parents.append(parent)
        return parents

    @with_c_version
    def paths(self, slots: Sequence[int], states: Column, through: int, ends: Column, /) -> list[int]:
        """Return these slots and their ancestors, each once and parents first.

        A path goes up only through slots whose state is `through`. It stops below a slot that is set in `ends`.
        """
        found: dict[int, None] = {}
        for slot in slots:
            path = []
            while slot and states[slot] == through and not ends[slot] and slot not in found:
                path.append(slot)
                slot = self.parent[slot]
            while path:
                found[path.pop()] = None
        return list(found)

    def has_sibling(self, slot: int) -> bool:
        return bool(self.parent[slot] and (self._previous[slot] or self._next[slot]))

    def is_bare_path(self, slots: Sequence[int]) -> bool:
        """Whether each slot but the last has the next one as its only child."""
        return pick(self.child, slots[:-1]) == slots[1:] and not having(self._next, slots[1:])

    def children(self, slot: int) -> Iterator[int]:
        child = self.child[slot] if slot else 0
        while child:
            yield child
            child = self._next[child]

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

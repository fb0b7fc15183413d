"""The blocks of a tier whose conversation is over. They are evicted before any other."""

from collections.abc import Callable, Iterable

from kvtier.columns import Column


class Finished(set[int]):
    """The slots of finished blocks, and the order in which they can be evicted."""

    def __init__(self, refs: Column, parents: Column, cost_of: Callable[[int], int]) -> None:
        super().__init__()
        self._refs, self._parents, self._cost_of = refs, parents, cost_of
        self._evictable: dict[int, None] = {}  # finished blocks that had no pin and no child when last seen

    def note_unreferenced(self, free: Iterable[int]) -> None:
        """Learn that these blocks have no pin and no child."""
        if self:
            self._evictable.update(dict.fromkeys(filter(self.__contains__, free)))

    def branch(self, need_bytes: int) -> list[int]:
        """Return the next blocks to evict: a leaf, and its ancestors for as long as nothing else refers to them."""
        branch: list[int] = []
        while self._evictable and need_bytes > 0 and not branch:
            slot, _ = self._evictable.popitem()
            while need_bytes > 0 and slot in self and self._refs[slot] == bool(branch):
                branch.append(slot)
                need_bytes -= self._cost_of(slot)
                slot = self._parents[slot]
        return branch

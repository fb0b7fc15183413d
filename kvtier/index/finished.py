"""The blocks of a tier whose conversation is over. They are victims before any other."""

from collections.abc import Callable, Iterable

from kvtier.columns import Column


class Finished(set[int]):
    def __init__(self, refs: Column, parents: Column, cost_of: Callable[[int], int]) -> None:
        super().__init__()
        self._refs, self._parents, self._cost_of = refs, parents, cost_of
        self._leaving: dict[int, None] = {}  # those that were last seen without a hold

    def line_up(self, free: Iterable[int]) -> None:
        """Learn that these blocks have no hold."""
        if self:
            self._leaving.update(dict.fromkeys(filter(self.__contains__, free)))

    def branch(self, need_bytes: int) -> list[int]:
        """Return the next to go, if any: from a tip up, while each block is all that holds the one before it."""
        branch: list[int] = []
        while self._leaving and need_bytes > 0 and not branch:
            slot, _ = self._leaving.popitem()
            while need_bytes > 0 and slot in self and self._refs[slot] == bool(branch):
                branch.append(slot)
                need_bytes -= self._cost_of(slot)
                slot = self._parents[slot]
        return branch

"""What a tier asks of an eviction algorithm."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from kvtier.columns import Column


class EvictionView(NamedTuple):
    """The columns of a tier's index that a policy reads."""

    refs: Column
    """Not 0 for a block that must stay: it has a pin or a resident child."""
    parents: Column


class Eviction(Protocol):
    """Orders a tier's blocks.

    Batches come head first. An admission is `expect`, then `evict` if there is no room, then `insert`.
    """

    @property
    def remembered(self) -> Column:
        """Not 0 for each slot that is still in use here, for a resident block or as history."""

    def grow(self, extra: int) -> None:
        """Make room for `extra` more slots."""

    def expect(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        """Learn of the blocks for which room is about to be made."""

    def evict(self, need_bytes: int) -> list[int]:
        """Give up blocks that have no references, in order, until so much is free or none is left.

        Each lowers its parent's count in `refs`, so the parent may go next.
        """

    def insert(self, slots: Sequence[int], costs: Sequence[int]) -> list[int]:
        """Take blocks in, or count a use of those already in. Return the evicted slots no longer remembered."""

    def insert_sides(self, slots: Sequence[int], costs: Sequence[int], *, reused: bool) -> None:
        """Take side blocks in. `reused` says whether the chain that they end has been used more than once."""

    def resize(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        """Give these blocks other costs, in the same order. A block's stored size is known only once it is packed."""

    def touch(self, slots: Sequence[int]) -> None:
        """Count one use of each block."""

    def renew(self, slots: Sequence[int]) -> None:
        """Count each block as recent, without counting a use."""

    def wake(self, slots: Sequence[int]) -> None:
        """Learn that each of these slots has lost its last reference."""

    def remove(self, slots: Sequence[int]) -> None:
        """Forget blocks that left without being evicted."""

    def retire(self, slots: Sequence[int]) -> None:
        """Treat these blocks as evicted, although `evict` did not choose them."""

    def reused(self, slots: Sequence[int]) -> list[bool]:
        """For each block, whether more than one request is known to have used it."""

    def lessons(self) -> bytes:
        """Return what has been learned of the traffic, apart from any block."""

    def recall(self, lessons: bytes) -> None:
        """Take up an earlier process's lessons, once the blocks are in. Ignore those of another policy or version."""

    def stats(self) -> dict[str, int]:
        """Figures worth watching. Those that do not end in `_bytes` count blocks."""


Policy = Callable[[int, EvictionView], Eviction]
"""Makes an `Eviction` for a tier of so many bytes."""

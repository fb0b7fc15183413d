"""What a tier asks of an eviction algorithm."""

from collections.abc import Sequence
from typing import Protocol

FIRST_SLOT = 8
"""Blocks are known by slot, a small integer. Slot 0 means none, and the rest below this are the policy's."""


class Eviction(Protocol):
    """Orders a tier's blocks. It knows nothing of prefixes: a block that must stay has a nonzero hold.

    Batches come head first. An admission is `expect`, then `evict` until there is room, then `insert`.
    """

    def grow(self, extra: int) -> None:
        """Make room for `extra` more slots."""

    def expect(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        """Learn of the blocks for which room is about to be made."""

    def evict(self, holds: Sequence[int]) -> int:
        """Give up the block that should go first among those without a hold, or return 0."""

    def insert(self, slots: Sequence[int], costs: Sequence[int]) -> list[int]:
        """Take blocks in. Return the evicted slots that are no longer remembered."""

    def touch(self, slots: Sequence[int]) -> None:
        """Count one use of each block."""

    def renew(self, slots: Sequence[int]) -> None:
        """Count each block as recent, without counting a use."""

    def wake(self, slot: int) -> None:
        """Learn that a block's last hold is gone."""

    def remove(self, slot: int) -> None:
        """Forget a block that left for a reason of its own."""

    def remembers(self, slot: int) -> bool:
        """Whether the slot is still in use here, for a resident block or as history."""

    def reused(self, slots: Sequence[int]) -> list[bool]:
        """For each block, whether more than one request is known to have used it."""

    def stats(self) -> dict[str, int]:
        """Sizes worth watching, in bytes."""

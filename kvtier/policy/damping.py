"""Damping a block that keeps being promoted and evicted again before anybody uses the copy."""

from array import array
from collections.abc import Sequence

from kvtier.eviction.base import FIRST_SLOT

_FREE_TRIES = 3
_LONGEST_PAUSE_S = 32
_FORGET_S = 4 * _LONGEST_PAUSE_S


class Damper:
    """Belongs to the tier that blocks are promoted from. After a few wasted promotions each waits twice as long."""

    def __init__(self) -> None:
        self._tries = array("B", [0] * FIRST_SLOT)
        self._tried_s = array("I", [0] * FIRST_SLOT)

    def grow(self, extra: int) -> None:
        for column in (self._tries, self._tried_s):
            column.frombytes(bytes(extra * column.itemsize))

    def allows(self, slots: Sequence[int], now_s: float) -> bool:
        """Neighbours share a fate, so the first block speaks for the batch."""
        extra = self._tries[slots[0]] - _FREE_TRIES
        return extra < 0 or now_s - self._tried_s[slots[0]] >= min(2 << extra, _LONGEST_PAUSE_S)

    def promoted(self, slots: Sequence[int], now_s: float) -> None:
        recent = now_s - self._tried_s[slots[0]] < _FORGET_S
        tries, whole_s = min(self._tries[slots[0]] + 1, 255) if recent else 1, int(now_s)
        for slot in slots:
            self._tries[slot], self._tried_s[slot] = tries, whole_s

    def reset(self, slots: Sequence[int]) -> None:
        """The copy above was used, or these slots have other blocks now."""
        for slot in slots:
            self._tries[slot] = 0

"""Damping a block that keeps being promoted and evicted again before anybody uses the copy."""

from collections.abc import Sequence

from kvtier.columns import column, extend, fill

_FREE_TRIES = 3
_LONGEST_PAUSE_S = 32
_FORGET_S = 4 * _LONGEST_PAUSE_S


class Damper:
    """Counts the wasted promotions of one tier's blocks. After a few, each further one waits twice as long."""

    def __init__(self) -> None:
        self._tries, self._tried_s = column("B"), column("I")

    def grow(self, extra: int) -> None:
        extend(extra, self._tries, self._tried_s)

    def allows(self, slots: Sequence[int], now_s: float) -> bool:
        """Whether a batch may be promoted now. Its blocks come and go together, so only the first is looked at."""
        extra = self._tries[slots[0]] - _FREE_TRIES
        return extra < 0 or now_s - self._tried_s[slots[0]] >= min(2 << extra, _LONGEST_PAUSE_S)

    def promoted(self, slots: Sequence[int], now_s: float) -> None:
        recent = now_s - self._tried_s[slots[0]] < _FORGET_S
        fill(self._tries, slots, min(self._tries[slots[0]] + 1, 255) if recent else 1)
        fill(self._tried_s, slots, int(now_s))

    def reset(self, slots: Sequence[int]) -> None:
        """Forget the count, because the promoted copy was used or the slots have other blocks now."""
        fill(self._tries, slots, 0)

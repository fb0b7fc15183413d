"""What may go to flash: which chains, and how many bytes a day."""

from collections import deque
from typing import NamedTuple

DAY_S = 86400.0
GRANT_LIFE_S = 60.0
"""A process draws on the store's budget in grants. What it has not used within this time is given back."""

_BURSTS_PER_RESERVE = 16


def min_blocks(min_prefix_tokens: int, chunk_tokens: int) -> int:
    """Return the length below which a chain is not admitted."""
    return -(-min_prefix_tokens // chunk_tokens)


class Spending(NamedTuple):
    """What a store remembers of its writes."""

    at_ns: int = 0
    debt_bytes: int = 0
    """The bytes that were granted, less those that the time since has earned back."""
    total_bytes: int = 0


class WriteBudget(NamedTuple):
    """A leaky bucket. It refills at the budget less the burst, so that no day can hold more than the budget."""

    per_day_bytes: int
    burst_bytes: int

    @property
    def rate(self) -> float:
        return (self.per_day_bytes - self.burst_bytes) / (DAY_S + 2 * GRANT_LIFE_S)

    def available_bytes(self, spending: Spending, now_ns: int) -> int:
        return self.burst_bytes - self.spend(spending, 0, now_ns).debt_bytes

    def spend(self, spending: Spending, size_bytes: int, now_ns: int) -> Spending:
        """A negative size gives bytes back. A step of the clock earns nothing backwards, and one burst at most."""
        earned_bytes = int(max(now_ns - spending.at_ns, 0) / 1e9 * self.rate)
        debt_bytes = max(max(spending.debt_bytes - earned_bytes, 0) + size_bytes, 0)
        return Spending(now_ns, debt_bytes, max(spending.total_bytes + size_bytes, 0))


class BudgetPromises:
    """What the ranks have yet to draw from a budget for the shards that were admitted lately.

    Each rank pays for its own shards, so the budget holds whatever the ranks do. The rank that admits a chunk only has
    to leave enough for the others. A promise that nobody takes up, as by ranks on another store, lapses at no cost.
    """

    def __init__(self, life_s: float) -> None:
        self._life_s = life_s
        self._recent: deque[tuple[float, int]] = deque()
        self._recent_bytes = self._owed_bytes = self._granted_bytes = 0

    def add(self, size_bytes: int, spending: Spending, now_s: float) -> None:
        self._owed_bytes = self.owed_bytes(spending, now_s) + size_bytes
        self._recent.append((now_s, size_bytes))
        self._recent_bytes += size_bytes

    def owed_bytes(self, spending: Spending, now_s: float) -> int:
        """All that has been granted since the last call counts as drawn for the promises."""
        while self._recent and self._recent[0][0] < now_s - self._life_s:
            self._recent_bytes -= self._recent.popleft()[1]
        drawn_bytes, self._granted_bytes = max(spending.total_bytes - self._granted_bytes, 0), spending.total_bytes
        self._owed_bytes = min(max(self._owed_bytes - drawn_bytes, 0), self._recent_bytes)
        return self._owed_bytes


def rank_share_bytes(budget: WriteBudget, free_bytes: int, ranks: int, least_bytes: int) -> int:
    """Return how much a rank may admit of its own shards, if so much of the budget is neither spent nor promised.

    A reserve stays for what nobody has promised: index pages, reclaim, and other servers that decide at the same time.
    If a full budget could not cover `least_bytes` for each of the `ranks`, fewer of them must be on this store.
    """
    reserve_bytes = budget.burst_bytes // _BURSTS_PER_RESERVE
    ranks = max(min(ranks, (budget.burst_bytes - reserve_bytes) // least_bytes), 1)
    return (free_bytes - reserve_bytes) // ranks

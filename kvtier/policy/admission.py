"""What may go to flash: which chains, and how many bytes a day."""

from typing import NamedTuple

DAY_S = 86400.0
GRANT_LIFE_S = 60.0
"""A process draws on the store's budget in grants. What it has not used within this time is given back."""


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

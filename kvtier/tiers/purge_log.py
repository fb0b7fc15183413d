"""The two sides of a purge: a tier's `PurgeLog`, and the engine's `Purger`.

A tier that several processes share keeps a log of purges, so that each process hears of those that the others make.
The log reads and writes that record. The purger removes the blocks from this process's tiers.
"""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from kvtier.index.block_index import BlockIndex
from kvtier.policy.purge.rules import Target

CALLS_TIMEOUT_S = 0.1
"""The longest that a purge waits for running calls to end. One that waits for a hung drive moves nothing more."""


class Purge(NamedTuple):
    """One caller's purge, on its way through the logs from the slowest tier to the fastest."""

    targets: list[Target]
    timeout_s: float | None
    """With None, it may take as long as it makes progress."""
    is_local: bool = True
    """False if a remote tier is carrying it to the other nodes."""
    is_applied: bool = False
    """Set by a log whose `catch_up` removes the blocks from this process. If none does, the engine removes them."""


class PurgeHistory(NamedTuple):
    """What a log remembers, for a pool of RAM that may have been closed while purges were made.

    A purge's *stamp* is a number other than 0 that, with its target, names it in every process.
    """

    sources: frozenset[bytes]
    """The ids of the records that the log follows. It is empty if none can be read."""
    stamps: Mapping[Target, int]
    floor: int = 0
    """The stamp of the latest purge that it has forgotten."""


class PurgeLog(Protocol):
    """A tier's lasting record of purges."""

    epoch: int = 0
    """The number of the latest purge that this process has applied. A write gets it back in `Origin.epoch`."""

    @property
    @abstractmethod
    def has_news(self) -> bool:
        """Whether `catch_up` has work to do. Every call asks this, so it must be cheap. Any thread may ask."""

    @abstractmethod
    async def catch_up(self) -> None:
        """Read the new purges, and have the purger remove what they cover. No call starts meanwhile."""

    @abstractmethod
    async def record(self, purge: Purge, pass_on: Callable[[Purge], Awaitable[None]]) -> None:
        """Record a purge, and erase all that its targets cover. Raise `KVTierError` if that fails.

        It must await `pass_on`, even if it fails, since that purges the faster tiers. It may get one purge twice.
        """

    def check(self, targets: Sequence[Target]) -> None:
        """Raise `KVTierError` if the log cannot express these targets. No log has recorded them yet."""
        return

    def history(self) -> PurgeHistory | None:
        return None


class Purger(Protocol):
    """Removes purged blocks from all of this process's tiers."""

    removals: int
    """Grows with each round of removals, so that a lookup can tell that its answer may be stale."""

    @property
    def due(self) -> bool:
        """Whether some log has news, or a purge is being applied."""

    async def apply(self) -> None:
        """Return once every log has caught up, and all queued targets have been removed."""

    def tick(self) -> None:
        """Start `apply` in the background, if there is anything to do."""

    def queue(self, targets: Collection[Target]) -> None:
        """Have the next `apply` remove these targets, which no log has."""

    async def remove(
        self, targets: Collection[Target], *, spare: Collection[BlockIndex] = (), stamps: Mapping[Target, int] = {}
    ) -> None:
        """For `catch_up`: stop the calls that these targets cover, and remove their blocks from all tiers but `spare`.

        With `stamps`, a pool is purged only by the first of its processes to hear.
        """

    async def stop_all_calls(self) -> None:
        """For `catch_up`: end every running call, as a purge of everything would."""

    async def remove_chosen(self, choose: Callable[[BlockIndex], list[int]]) -> None:
        """For `catch_up`: remove the slots that `choose` gives for each tier, until it gives none."""

"""Admission to the SSD under `ssd.write_budget_per_day`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from kvtier.index.history import MissCause
from kvtier.memory.buffers import padded_bytes, round_up
from kvtier.policy.tiering import TierView
from kvtier.tiers.admission import Admission, PutInfo
from kvtier.tiers.ssd.sharing.ledger import BudgetLedger


class BudgetAdmission(Admission):
    """Admits what the write budget covers. A put may have to wait for a grant, since the ledgers are on the drives.

    The drive that gets a block is chosen only as it is written. So each drive's part of the budget must cover a batch.
    """

    def __init__(self, tier: TierView, name: str, put: PutInfo, ledgers: Sequence[BudgetLedger]) -> None:
        super().__init__(tier, name, put)
        self._ledgers = ledgers

    def must_wait(self, position: int, sizes: Sequence[int]) -> bool:
        super().must_wait(position, sizes)
        if self.refusal is None:
            needed_bytes = self._needed_bytes(position, sizes)
            if all(ledger.could_cover(needed_bytes) for ledger in self._ledgers):
                return not all(ledger.covers(needed_bytes) for ledger in self._ledgers)
            self.refusal = MissCause.WRITE_BURST
        return False

    async def wait(self, position: int, sizes: Sequence[int]) -> None:
        for ledger in self._ledgers:
            if not await ledger.secure(self._needed_bytes(position, sizes), padded_bytes(sizes)):
                self.refusal = MissCause.IO_ERROR if ledger.failing else MissCause.WRITE_BUDGET
                return

    def affordable(self, sizes: Sequence[int]) -> int:
        return min(ledger.affordable(sizes) for ledger in self._ledgers)

    def admit(self, sizes: Sequence[int]) -> Callable[[], None]:
        super().admit(sizes)
        reservations = ExitStack()
        for ledger in self._ledgers:
            reservations.callback(ledger.set_aside(padded_bytes(sizes)))
        return reservations.close

    def _needed_bytes(self, position: int, sizes: Sequence[int]) -> int:
        """The budget must cover `min_prefix_tokens` at once, since a shorter prefix would be wear for nothing."""
        return round_up(sizes[0]) * max(self.min_blocks - position, 1)

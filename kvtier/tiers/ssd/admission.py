"""Admission to the SSD under `ssd.write_budget_per_day`."""

from collections.abc import Callable, Sequence

from kvtier.index.history import MissCause
from kvtier.memory.buffers import padded_bytes, round_up
from kvtier.policy.tiering import TierView
from kvtier.tiers.admission import Admission, PutInfo
from kvtier.tiers.ssd.sharing.ledger import BudgetLedger


class BudgetAdmission(Admission):
    """Admits what the write budget covers. A put may have to wait for a grant, since the ledger is on the drive."""

    def __init__(self, tier: TierView, name: str, put: PutInfo, ledger: BudgetLedger) -> None:
        super().__init__(tier, name, put)
        self._ledger = ledger

    def must_wait(self, position: int, sizes: Sequence[int]) -> bool:
        super().must_wait(position, sizes)
        if self.refusal is None:
            if self._ledger.could_cover(needed_bytes := self._needed_bytes(position, sizes)):
                return not self._ledger.covers(needed_bytes)
            self.refusal = MissCause.WRITE_BURST
        return False

    async def wait(self, position: int, sizes: Sequence[int]) -> None:
        if not await self._ledger.secure(self._needed_bytes(position, sizes), padded_bytes(sizes)):
            self.refusal = MissCause.IO_ERROR if self._ledger.failing else MissCause.WRITE_BUDGET

    def affordable(self, sizes: Sequence[int]) -> int:
        return self._ledger.affordable(sizes)

    def admit(self, sizes: Sequence[int]) -> Callable[[], None]:
        super().admit(sizes)
        return self._ledger.set_aside(padded_bytes(sizes))

    def _needed_bytes(self, position: int, sizes: Sequence[int]) -> int:
        """The budget must cover `min_prefix_tokens` at once, since a shorter prefix would be wear for nothing."""
        return round_up(sizes[0]) * max(self.min_blocks - position, 1)

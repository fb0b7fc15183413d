"""Admission to the SSD under `ssd.write_budget_per_day`, and of all ranks' shards of a chunk together."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from kvtier.index.block_index import fitting
from kvtier.index.history import MissCause
from kvtier.memory.buffers import PAGE_BYTES, padded_bytes, padded_sizes, round_up
from kvtier.policy.admission import rank_share_bytes
from kvtier.policy.tiering import TierView
from kvtier.tiers.admission import Admission, PutInfo
from kvtier.tiers.ssd.sharing.ledger import BudgetLedger
from kvtier.tiers.ssd.sharing.verdicts import Verdicts

_BATCH_OVERHEAD_BYTES = 3 * PAGE_BYTES  # a page of the ledger, and index pages
_FOLLOWERS_BACKLOG = 0.75  # of RAM. A rank that is a little behind the one that decided still follows it


class BudgetAdmission(Admission):
    """Admits what the write budget covers. A put may have to wait for a grant, since the ledgers are on the drives.

    The drive that gets a block is chosen only as it is written. So each drive's part of the budget must cover a batch.
    """

    def __init__(self, tier: TierView, name: str, put: PutInfo, ledgers: Sequence[BudgetLedger]) -> None:
        super().__init__(tier, name, put)
        self._ledgers = ledgers

    def must_wait(self, position: int, sizes: Sequence[int]) -> bool:
        super().must_wait(position, sizes)
        return self._lacks_grant(position, sizes)

    def _lacks_grant(self, position: int, sizes: Sequence[int]) -> bool:
        if self.refusal is None:
            needed_bytes = self._needed_bytes(position, sizes)
            if all(ledger.could_cover(needed_bytes) for ledger in self._ledgers):
                return not all(ledger.covers(needed_bytes) for ledger in self._ledgers)
            self.refusal = MissCause.WRITE_BURST
        return False

    async def wait(self, position: int, sizes: Sequence[int]) -> None:
        for ledger in self._ledgers:
            needed_bytes, is_exact = self._needed_bytes(position, sizes), self._is_scarce(ledger, sizes)
            if not await ledger.secure(needed_bytes, padded_bytes(sizes), is_exact=is_exact):
                self.refusal = MissCause.IO_ERROR if ledger.failing else MissCause.WRITE_BUDGET
                return

    def affordable(self, sizes: Sequence[int]) -> int:
        return min((ledger.affordable(sizes) for ledger in self._ledgers), default=len(sizes))

    def admit(self, sizes: Sequence[int]) -> Callable[[], None]:
        super().admit(sizes)
        reservations = ExitStack()
        for ledger in self._ledgers:
            reservations.callback(ledger.set_aside(padded_bytes(sizes)))
        return reservations.close

    def _is_scarce(self, ledger: BudgetLedger, sizes: Sequence[int]) -> bool:
        """Whether a grant should have nothing to spare, because others count on the rest."""
        return False

    def _needed_bytes(self, position: int, sizes: Sequence[int]) -> int:
        """The budget must cover `min_prefix_tokens` at once, since a shorter prefix would be wear for nothing."""
        return round_up(sizes[0]) * max(self.min_blocks - position, 1)


class ShardAdmission(BudgetAdmission):
    """Admits what the first rank to get there has admitted. If that is this one, it decides for all of them."""

    def __init__(
        self, tier: TierView, name: str, put: PutInfo, ledgers: Sequence[BudgetLedger], verdicts: Verdicts
    ) -> None:
        super().__init__(tier, name, put, ledgers)
        assert put.chain is not None and put.chain.shard is not None
        self._chain, self._ranks, self._verdicts = put.chain, put.chain.shard.ranks, verdicts
        self._position = self._admitted_to = 0
        self._looked_at: int | None = None  # the position for which the ledgers were last read

    def must_wait(self, position: int, sizes: Sequence[int]) -> bool:
        self._position = position
        if position >= self._admitted_to:
            name = self._chain.chunk_id(len(self._chain.keys) - 1)
            if (count := self._verdicts.find(name, position)) is None:
                if self._must_look(position, sizes):
                    return True
                count = self._verdicts.decide(name, position, self._affordable_for_all(position, sizes))
            if not count:
                self.refusal = self._cause(position, sizes)
                return False
            self._admitted_to = position + min(count, len(sizes))
            for ledger in self._ledgers:
                ledger.promise(self._ranks * (padded_bytes(sizes[:count]) + _BATCH_OVERHEAD_BYTES))
        if self.is_backlogged(_FOLLOWERS_BACKLOG):
            self.refusal = MissCause.BUSY
        return self._lacks_grant(position, sizes)

    async def wait(self, position: int, sizes: Sequence[int]) -> None:
        if position < self._admitted_to:
            return await super().wait(position, sizes[: self._admitted_to - position])
        for ledger in self._ledgers:
            await ledger.look()
        self._looked_at = position
        return None

    def affordable(self, sizes: Sequence[int]) -> int:
        return min(super().affordable(sizes), max(self._admitted_to - self._position, 0))

    def _must_look(self, position: int, sizes: Sequence[int]) -> bool:
        """What a ledger had when it was last read is enough to know that it has plenty now, or too little."""
        if self._looked_at == position or not self._affordable_for_all(position, sizes):
            return False
        return any(self._is_scarce(ledger, sizes) for ledger in self._ledgers)

    def _is_scarce(self, ledger: BudgetLedger, sizes: Sequence[int]) -> bool:
        return ledger.free_bytes() - self._ranks * padded_bytes(sizes) < ledger.budget.burst_bytes // 2

    def _affordable_for_all(self, position: int, sizes: Sequence[int]) -> int:
        if self.is_backlogged():
            return 0
        count, least_bytes = len(sizes), self._needed_bytes(position, sizes) + _BATCH_OVERHEAD_BYTES
        for ledger in self._ledgers:
            share_bytes = rank_share_bytes(ledger.budget, ledger.free_bytes(), self._ranks, least_bytes)
            covered = fitting(padded_sizes(sizes), share_bytes - _BATCH_OVERHEAD_BYTES)
            count = min(count, covered if share_bytes >= least_bytes else 0)
        return count

    def _cause(self, position: int, sizes: Sequence[int]) -> MissCause:
        """Say why the blocks were refused. A verdict has no reason, so that of another rank's is a guess."""
        if not all(ledger.could_cover(self._needed_bytes(position, sizes)) for ledger in self._ledgers):
            return MissCause.WRITE_BURST
        if any(ledger.failing for ledger in self._ledgers):
            return MissCause.IO_ERROR
        return MissCause.WRITE_BUDGET if self._ledgers and not self.is_backlogged() else MissCause.BUSY

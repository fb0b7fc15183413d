"""A put of side blocks. Each goes only to the tiers that `kvtier.policy.checkpoints` allows."""

from kvtier.engine.calls.call import Runs
from kvtier.engine.calls.put import Put
from kvtier.errors import Reason
from kvtier.keys import NO_KEY, SideChain
from kvtier.policy.checkpoints import side_runs
from kvtier.tiers.base import Purpose


class _NoTier(Exception):
    """No tier has or takes the next `count` side blocks."""

    def __init__(self, count: int) -> None:
        self.count = count


class SidePut(Put):
    """Stores the blocks of a `SideChain`. Those before `first` have no bytes, and are only copied to slower tiers."""

    chain: SideChain

    async def look_up(self, timeout_s: float | None) -> None:
        await self.tiers.look_up([*self.chain.parents, *self.chain.keys], Purpose.PUT, timeout_s, linked=False)

    def survey(self, position: int) -> Runs:
        runs = super().survey(position)
        count, has_bytes = len(runs[0].slots), position >= self.first
        sizes = self.buffers(position, count).sizes if has_bytes else [0] * count
        parents = [NO_KEY] * count if self._hints.allow_gap else self.chain.parents[position : position + count]
        runs, count = side_runs(runs, self.chain, parents, sizes, mid_prompt=self._hints.mid_prompt)
        if not runs:
            raise _NoTier(count)
        return runs

    async def advance(self, position: int) -> int:
        try:
            return await super().advance(position)
        except _NoTier as refused:
            has_parent = self.tiers.holds_any([self.chain.parent(position)])
            return self._decline(position, refused.count, Reason.FULL if has_parent else Reason.MISSING_PREFIX)

"""A get that ends in a tier and not at a caller: a prefetch into host RAM, or a request's pages into HBM."""

from collections.abc import Sequence
from typing import Any

from kvtier.engine.calls.args import Outcome
from kvtier.engine.calls.batch import Batch
from kvtier.engine.calls.call import Runs
from kvtier.engine.calls.get import Get
from kvtier.engine.calls.uses import count_use
from kvtier.errors import Reason
from kvtier.index.block_index import PENDING
from kvtier.keys import Key
from kvtier.policy.tiering import GetPlan, starting_at
from kvtier.tiers.base import Tier


class _NoRoom(Exception):
    """The target has refused a batch."""


class Promotion(Get):
    """Brings blocks into one tier in memory. Unlike a plain get, it waits for room there."""

    def __init__(self, *get_arguments: Any, target: Tier) -> None:
        super().__init__(*get_arguments)
        self._target = target
        self._in_place: list[tuple[int, int]] = []  # the position and length of each run that the target had already

    def runs_of(self, keys: Sequence[Key]) -> Runs:
        return starting_at(super().runs_of(keys), self._target)

    async def serve(self, position: int, runs: Runs, plan: GetPlan[Tier]) -> int:
        tier, _, slots = plan.serving
        if tier is self._target:
            self._in_place.append((position, len(slots)))
            count_use(self.tiers, self.chain, self.use, position, len(slots), plan)
            return len(slots)
        if runs[0].state == PENDING:  # another call is bringing the blocks to the target, and may yet fail
            if await self.wait_for_room():
                return 0
            self.fall_short(position, Reason.BUSY)
            return len(slots)
        sizes = tier.blocks.sizes(slots)
        try:
            with self.planning(position, self.one_batch(sizes)) as batch:
                if not await self.fetch(batch, plan, None):
                    self.fall_short(position, Reason.BUSY)
                return batch.count
        except _NoRoom:
            worth_waiting = self.preempts or not self.tiers.may_preempt(self._target)
            room_will_come = worth_waiting and self.allocator.room_will_come(self._target, position, sizes[0])
            if room_will_come and await self.wait_for_room():
                return 0
            self.fall_short(position, Reason.FULL)
            return len(slots)

    def allocate_promotions(self, batch: Batch, targets: list[Tier], sizes: Sequence[int]) -> None:
        super().allocate_promotions(batch, targets, sizes)
        if batch.pins[-1].tier is not self._target:
            raise _NoRoom

    def outcome(self, reached: int) -> Outcome:
        outcome = super().outcome(reached)
        for position, count in self._in_place:
            if position < self.limit:
                outcome.each[position - self.first : position - self.first + count] = [True] * count
                outcome.sources.append((self._target.name, position, count))
        outcome.sources.sort(key=lambda source: source[1])
        return outcome

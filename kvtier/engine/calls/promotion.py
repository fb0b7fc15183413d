"""A get that ends in a tier, and not at a caller: a prefetch into host RAM, or a request's pages into HBM."""

from collections.abc import Sequence

from kvtier.engine.calls.batch import Batch
from kvtier.engine.calls.call import CallArgs, Outcome
from kvtier.engine.calls.get import Get
from kvtier.engine.parts import Found, Parts
from kvtier.errors import Reason
from kvtier.index.block_index import ABSENT, PENDING
from kvtier.metrics import CallCounters
from kvtier.tiers.base import Tier
from kvtier.transfer.flow import Flow


class _NoRoom(Exception):
    pass


class Promotion(Get):
    """Its order has no buffers. Blocks that are in the target already are not copied."""

    def __init__(self, parts: Parts, args: CallArgs, flow: Flow, counters: CallCounters, target: Tier) -> None:
        super().__init__(parts, args, flow, counters)
        self._target, self._level = target, parts.tiers.index(target)
        self._in_place: list[tuple[int, int]] = []

    def survey(self, position: int) -> list[Found]:
        return super().survey(position)[self._level :]

    async def take(self, position: int, found: list[Found], level: int) -> int:
        tier, _, slots = found[level]
        if not level:
            self._in_place.append((position, len(slots)))
            self.count_use(position, len(slots), found)
            return len(slots)
        if found[0].state == PENDING:  # another call is bringing them, and may yet fail
            if await self.wait_for_room():
                return 0
            self.fall_short(position, Reason.BUSY)
            return len(slots)
        sizes = [tier.blocks.size[slot] for slot in slots]
        above = [place.tier for place in found[:level] if place.state == ABSENT]
        try:
            with self.planning(position, self.one_batch(sizes)) as batch:
                if not await self.gather(batch, found[level:], above, None):
                    self.fall_short(position, Reason.BUSY)
                return batch.count
        except _NoRoom:
            comes = self.preempts or not self.parts.may_preempt(self._target)
            if comes and self.room_will_come(self._target, position, sizes[0]) and await self.wait_for_room():
                return 0
            self.fall_short(position, Reason.FULL)
            return len(slots)

    def reserve_above(self, batch: Batch, above: list[Tier], sizes: Sequence[int]) -> None:
        super().reserve_above(batch, above, sizes)
        if batch.pins[-1].tier is not self._target:
            raise _NoRoom

    def outcome(self, reached: int) -> Outcome:
        outcome, first = super().outcome(reached), self.args.first
        for position, count in self._in_place:
            if position < self.limit:
                outcome.each[position - first : position - first + count] = [True] * count
                outcome.sources.append((self._target.name, position, count))
        outcome.sources.sort(key=lambda source: source[1])
        return outcome

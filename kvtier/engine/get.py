"""A get: blocks come from the fastest tier that has them, through those above it, to the caller."""

import asyncio

from kvtier.devices.memory import Buffers, HostBuffers
from kvtier.engine.call import Call, Order, Outcome
from kvtier.engine.parts import Found, Parts
from kvtier.engine.step import Step
from kvtier.errors import Faults, KVTierError, Reason
from kvtier.policy.residency import ABSENT, STORED
from kvtier.tiers.base import Hold
from kvtier.transfer.link import Priority


class Get(Call):
    """Promotes where there is room at once, and never waits for room.

    A step's holds are its source, then the tiers that it passes through on the way up.
    """

    def __init__(self, parts: Parts, order: Order, beyond: Reason | None) -> None:
        super().__init__(parts, order, parts.gets)
        self._beyond = beyond
        self._refreshed = False
        self._sources: dict[Step, Found] = {}
        self._sound: asyncio.Future[bool] | None = None
        """Whether the chain is whole up to the end of the latest step that has to verify its blocks."""

    async def advance(self, position: int) -> int:
        found = self.survey(position)
        count = len(found[0].slots)
        level = next((level for level, place in enumerate(found) if place.state == STORED), None)
        if level is None:
            if not self._refreshed:
                self._refreshed = True
                if await self.parts.refresh():
                    return 0
            self.fall_short(position, Reason.MISS)
            return count
        source, dest = found[level], self.buffers(position, count)
        self._check_sizes(position, source, dest)
        with self.planning(position, count) as step:
            step.add(Hold(source.tier, source.slots, reserved=False))
            lent = self.lend(dest) if source.tier.durable else None
            if lent is None:
                self._reserve_above(step, found[:level], dest)
                dest = dest.cut(0, step.count)
            for tier, state, slots in found[level:]:
                if state == STORED:
                    tier.blocks.touch(slots[: step.count])
            if lent is not None:
                work = self._read_in_place(step, lent)
            elif self._needs_staging(step) and not await self.stage(step, dest.sizes):
                self.fall_short(position, Reason.BUSY)
                return step.count
            else:
                before = self._sound
                if source.tier.durable and self.chain.linked:
                    self._sound = asyncio.get_running_loop().create_future()
                work = self._fetch(step, dest, before, None if self._sound is before else self._sound)
            self._sources[step] = source
            self.launch(step, sum(dest.sizes), work)
            return step.count

    def outcome(self, reached: int) -> Outcome:
        first = self.order.first
        outcome = Outcome([False] * (len(self.chain.keys) - first), self.reason or self._beyond)
        for step, (tier, _, _) in self._sources.items():
            count = min(step.count, self.limit - step.first) if self.chain.linked else step.count
            for start, stop in _sound_runs(count, step.faults or {}):
                at = step.first - first
                outcome.each[at + start : at + stop] = [True] * (stop - start)
                outcome.sources.append((tier.name, step.first + start, stop - start))
                tier.blocks.counters.hits += stop - start
                tier.blocks.counters.read_bytes += sum(self.order.buffers.sizes[at + start : at + stop])
        return outcome

    def _check_sizes(self, position: int, source: Found, dest: Buffers) -> None:
        sizes = source.tier.blocks.size
        for at, (slot, size_bytes) in enumerate(zip(source.slots, dest.sizes, strict=True), position):
            if sizes[slot] != size_bytes:
                raise KVTierError(
                    f"The block under keys[{at}] has {sizes[slot]} bytes, but its buffer has {size_bytes}. "
                    "Pass a buffer of the size that was put, or give each layout a namespace of its own."
                )

    def _reserve_above(self, step: Step, above: list[Found], dest: Buffers) -> None:
        if not above:
            return
        source = step.holds[0]
        # The source knows where the blocks hang, even when the caller asks from the middle of a chain.
        parent = source.tier.blocks.parent_key(source.slots[0])
        if not self.chain.linked and any(map(source.tier.blocks.tree.parent.__getitem__, source.slots)):
            return
        for tier, state, _ in reversed(above):
            keys = self.chain.keys[step.first : step.first + step.count]
            if state == ABSENT and (
                slots := tier.blocks.reserve(keys, dest.sizes[: step.count], parent, self.chain.linked)
            ):
                step.add(Hold(tier, slots, reserved=True))

    def _needs_staging(self, step: Step) -> bool:
        source, *above = step.holds
        return source.tier.durable and not (above and _memory(above[0]).lend())

    async def _read_in_place(self, step: Step, lent: HostBuffers) -> None:
        source = step.holds[0]
        with self.loan():
            step.land(await source.tier.read(source.slots, lent, Priority.WAITED))
        step.release()

    async def _fetch(
        self,
        step: Step,
        dest: Buffers,
        before: asyncio.Future[bool] | None,
        sound: asyncio.Future[bool] | None,
    ) -> None:
        source, *above = step.holds
        faults: Faults = {}
        try:
            if source.tier.durable:
                arrived = step.staged or _memory(above[0])
                faults = await source.tier.read(source.slots, arrived, Priority.WAITED)
            else:
                arrived = _memory(source)
            # Nothing behind a failed block is promoted or reaches the caller.
            if before is not None and not await asyncio.shield(before):
                faults = dict.fromkeys(range(step.count), Reason.MISS)
            elif faults and self.chain.linked:
                faults = dict.fromkeys(range(min(faults), step.count), faults[min(faults)])
            if sound is not None:
                sound.set_result(not faults)
        finally:
            if sound is not None and not sound.done():
                sound.set_result(False)
        if source.tier.durable and step.staged is None:
            above.pop(0).commit(faults)
        await self._deliver(step, arrived, above, dest, faults)
        step.land(faults)
        step.release()

    async def _deliver(self, step: Step, arrived: Buffers, above: list[Hold], dest: Buffers, faults: Faults) -> None:
        copy, runs = self.parts.copier.copy, _sound_runs(step.count, faults)
        for hold in above if runs else ():
            promoted = _memory(hold)
            await copy(arrived, promoted, Priority.WAITED)
            hold.commit(faults)
            if dest.on_gpu:  # so that the bytes cross the bus once
                arrived = promoted
        with self.loan():
            for start, stop in runs:
                await copy(arrived.cut(start, stop), dest.cut(start, stop), Priority.WAITED)


def _memory(hold: Hold) -> Buffers:
    buffers = hold.tier.memory(hold.slots)
    assert buffers is not None
    return buffers


def _sound_runs(count: int, faults: Faults) -> list[tuple[int, int]]:
    """Return the (start, stop) of each stretch of the first `count` blocks that has no fault."""
    runs, start = [], 0
    for stop in (*sorted(position for position in faults if position < count), count):
        if stop > start:
            runs.append((start, stop))
        start = stop + 1
    return runs

"""A put: the caller's blocks go to the fastest tier with room, and from there down, behind the caller's back."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from kvtier.devices.memory import Buffers, HostBuffers
from kvtier.engine.call import Call, Order, Outcome
from kvtier.engine.parts import Found, Parts
from kvtier.engine.step import Step
from kvtier.errors import Faults, Reason
from kvtier.keys import Origin, Phase
from kvtier.policy.admission import flash_admits
from kvtier.policy.residency import ABSENT, PENDING, STORED
from kvtier.tiers.base import Hold, Tier
from kvtier.transfer.link import Priority

# Reclaim in the SSD log pins blocks too, and does not say when it lets go.
_RECHECK_S = 0.05


@dataclass(frozen=True, slots=True)
class Hints:
    """What the caller says of its blocks."""

    phase: Phase
    prompt_id: int | None
    more: bool = False


class Put(Call):
    """Walks the chain from its root, so lower tiers also get the ancestors that they lack.

    A key that any tier holds is never written from the caller's buffer: the first writer wins everywhere.
    """

    def __init__(self, parts: Parts, order: Order, hints: Hints) -> None:
        super().__init__(parts, order, parts.puts)
        self._hints = hints
        self._refreshed = False
        settings = parts.settings
        self._to_flash = settings.ssd is not None and flash_admits(
            order.chain,
            more=hints.more,
            chunk_tokens=settings.chunk_tokens,
            min_prefix_tokens=settings.ssd.min_prefix_tokens,
        )

    async def advance(self, position: int) -> int:
        found = self.survey(position)
        count = len(found[0].slots)
        held = next((level for level, place in enumerate(found) if place.state == STORED), None)
        if found[-1].state == ABSENT and not self._refreshed:
            self._refreshed = True
            if await self.parts.refresh():
                return 0
        if held is not None:
            return await self._pass_down(position, found[held:])
        if any(place.state == PENDING for place in found):  # another call is writing them, and may yet fail
            return 0 if await self._wait() else self._decline(position, count, Reason.BUSY)
        if position < self.order.first:
            return self._decline(position, count, Reason.MISSING_PREFIX)
        return await self._take(position, count, self._targets(found))

    def outcome(self, reached: int) -> Outcome:
        keys, first = self.chain.keys, self.order.first
        if self.chain.linked:
            # What was taken may be gone again, if other puts needed the room.
            end = self.parts.held_until(keys[: self.limit])
            if end < self.limit:
                self.fall_short(end, Reason.FULL)
            return Outcome([position < end for position in range(first, len(keys))], self.reason, end)
        each = [position < reached and self.parts.held_until((key,)) > 0 for position, key in enumerate(keys)]
        for step in self.steps:
            for position in step.faults or ():
                each[step.first + position] = False
        return Outcome(each, None if all(each) else self.reason or Reason.FULL)

    def _targets(self, found: list[Found]) -> list[Tier]:
        return [tier for tier, state, _ in found if state == ABSENT and (self._to_flash or not tier.durable)]

    async def _take(self, position: int, count: int, targets: list[Tier]) -> int:
        """Start writing blocks that no tier has."""
        with self.planning(position, count) as step:
            busy = self._reserve(step, targets, self.buffers(position, count).sizes)
            if busy and await self._wait(step):
                return 0
            if not step.holds:
                reason = Reason.BUSY if busy else Reason.FULL if targets else Reason.NOT_ADMITTED
                return self._decline(position, count if busy or not targets else 1, reason)
            source, lent = self.buffers(position, step.count), None
            if step.holds[0].tier.durable:
                lent = self.lend(source)
                if lent is None and not await self.stage(step, source.sizes):
                    return self._decline(position, step.count, Reason.BUSY)
            self._count_drops(step, targets)
            self._track(self.launch(step, sum(source.sizes), self._write(step, source, lent)))
            return step.count

    async def _pass_down(self, position: int, found: list[Found]) -> int:
        """Start copying blocks that the first of these tiers has to those below it that lack them."""
        for tier, state, slots in found:
            if state == STORED and tier.durable:
                tier.blocks.keep(slots)
        (tier, _, slots), targets = found[0], self._targets(found)
        if not targets:
            return len(slots)
        sizes = [tier.blocks.size[slot] for slot in slots]
        count = self.one_batch(sizes)
        with self.planning(position, count) as step:
            step.add(Hold(tier, slots[:count], reserved=False))
            if self._reserve(step, targets, sizes[:count]) and await self._wait(step):
                return 0
            self._count_drops(step, targets)
            if len(step.holds) > 1:
                self._track(step.start(self._descend(step)))
            return step.count

    def _reserve(self, step: Step, targets: list[Tier], sizes: Sequence[int]) -> bool:
        """Make room for a step in each tier that can. Return whether one could not only because of transfers."""
        chain, busy = self.chain, False
        parent = chain.parent(step.first)
        for tier in targets:
            keys = chain.keys[step.first : step.first + step.count]
            if slots := tier.blocks.reserve(keys, sizes[: step.count], parent, chain.linked):
                step.add(Hold(tier, slots, reserved=True))
            elif tier.blocks.has_room(parent, sizes[0]):
                busy = True
        return busy

    async def _wait(self, step: Step | None = None) -> bool:
        """Wait, holding nothing, for a transfer to end. Return False at once if `when_busy` forbids it."""
        if not (self.patient or self.has_steps_out):
            return False
        if step is not None:
            step.release()
        if not await self.wait_for_own_step():
            await self.parts.released.wait(_RECHECK_S)
        return True

    def _decline(self, position: int, count: int, reason: Reason) -> int:
        self.fall_short(position, reason)
        return count

    def _count_drops(self, step: Step, targets: list[Tier]) -> None:
        reserved = [hold.tier for hold in step.holds]
        for tier in targets:
            if tier not in reserved:
                tier.blocks.counters.dropped_writes += step.count

    def _track(self, task: asyncio.Task[None]) -> None:
        self.parts.writing.add(task)
        task.add_done_callback(self.parts.writing.discard)

    async def _write(self, step: Step, source: Buffers, lent: HostBuffers | None) -> None:
        top = step.holds[0]
        if step.staged is not None:
            with self.loan():
                await self.parts.copier.copy(source, step.staged, Priority.WAITED)
        with nullcontext() if step.staged else self.loan():
            faults = await self._fill(step, top, step.staged or lent or source, Priority.WAITED)
        step.land(faults)
        await self._descend(step)

    async def _descend(self, step: Step) -> None:
        """Fill each hold from the one above it, letting go of that one as soon as it has been read."""
        try:
            while len(step.holds) > 1:
                above, below = step.holds[:2]
                source = above.tier.memory(above.slots)
                assert source is not None
                if below.tier.durable and source.lend() is None:
                    if (staged := await step.stage(source.sizes, Priority.BACKGROUND)) is None:
                        return
                    await self.parts.copier.copy(source, staged, Priority.BACKGROUND)
                    source = staged
                faults = await self._fill(step, below, source, Priority.BACKGROUND)
                below.tier.blocks.counters.dropped_writes += len(faults)
                step.holds.pop(0).release()
                self.parts.released.pulse()
        finally:
            for hold in step.holds[1:]:
                hold.tier.blocks.counters.dropped_writes += len(hold)
            step.release()

    async def _fill(self, step: Step, hold: Hold, source: Buffers, priority: Priority) -> Faults:
        origin = Origin(self.chain, step.first, self._hints.phase, self._hints.prompt_id)
        faults = await hold.tier.write(hold.slots, source, origin, priority)
        hold.commit(faults)
        return faults

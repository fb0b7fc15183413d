"""A put: the caller's blocks go to the fastest tier with room, and from there down, behind the caller's back."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from kvtier.devices.memory import Buffers, HostBuffers, padded_bytes
from kvtier.engine.call import Call, Order, Outcome
from kvtier.engine.flash import FlashDoor
from kvtier.engine.parts import Found, Parts
from kvtier.engine.step import Step
from kvtier.errors import Faults, Reason
from kvtier.keys import Origin
from kvtier.metrics import CallCounters
from kvtier.policy.history import Fate
from kvtier.policy.residency import ABSENT, PENDING, STORED
from kvtier.tiers.base import Hold, Tier
from kvtier.transfer.flow import Flow, Priority

_REFUSALS = {
    Fate.SHORT_PREFIX: Reason.NOT_ADMITTED,
    Fate.DECODE: Reason.NOT_ADMITTED,
    Fate.WRITE_BUDGET: Reason.WRITE_BUDGET,
    Fate.WRITE_BURST: Reason.WRITE_BUDGET,
    Fate.BUSY: Reason.BUSY,
    Fate.FULL: Reason.FULL,
}


@dataclass(frozen=True, slots=True)
class Hints:
    """What the caller says of its blocks."""

    decode_from: int | None = None
    """The position of the first block with decoded tokens."""
    prompt_id: int | None = None
    more: bool = False
    ram_only: bool = False


class Put(Call):
    """Walks the chain from its root, so lower tiers also get the ancestors that they lack.

    A key that any tier holds is never written from the caller's buffer: the first writer wins everywhere.
    """

    stages = 2  # copy, then write and checksum at once

    def __init__(self, parts: Parts, order: Order, flow: Flow, counters: CallCounters, hints: Hints) -> None:
        super().__init__(parts, order, flow, counters)
        self._hints = hints
        self._behind = replace(flow, priority=Priority.BACKGROUND)
        self._refreshed = hints.ram_only
        self._door = FlashDoor(parts, order, hints.decode_from, more=hints.more) if parts.settings.ssd else None
        self._passed_over: dict[Tier, Fate] = {}  # why each tier first went without a block of this chain

    def survey(self, position: int) -> list[Found]:
        """A step has one phase."""
        found, decode_from = super().survey(position), self._hints.decode_from or 0
        if position < decode_from < position + len(found[0].slots):
            found = [Found(tier, state, slots[: decode_from - position]) for tier, state, slots in found]
        return [place for place in found if not place.tier.durable] if self._hints.ram_only else found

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
            return 0 if await self.wait_for_room() else self._decline(position, count, Reason.BUSY)
        if position < self.order.first:
            return self._decline(position, count, Reason.MISSING_PREFIX)
        return await self._take(position, found)

    def outcome(self, reached: int) -> Outcome:
        keys, first = self.chain.keys, self.order.first
        if self.chain.linked:
            # What was taken may be gone again, if other puts needed the room.
            end = self.parts.held_until(keys[: self.limit])
            if end < self.limit:
                self.fall_short(end, Reason.FULL)
            if self.order.use is not None:
                self.order.use.counted = max(self.order.use.counted, end)
            return Outcome([True] * (end - first) + [False] * (len(keys) - max(end, first)), self.reason, end)
        each = [position < reached and self.parts.held_until((key,)) > 0 for position, key in enumerate(keys)]
        for step in self.steps:
            for position in step.faults or ():
                each[step.first + position] = False
        return Outcome(each, None if all(each) else self.reason or Reason.FULL)

    async def _take(self, position: int, found: list[Found]) -> int:
        """Start writing blocks that no tier has."""
        source = self.buffers(position, len(found[0].slots))
        with self.planning(position, len(source.sizes)) as step:
            lacking = await self._reserve(step, found, source.sizes)
            if lacking is None:
                return 0
            if not step.holds:
                fates = list(lacking.values())
                fate = Fate.BUSY if Fate.BUSY in fates else fates[0]
                if Fate.FULL in fates:  # a smaller block may fit yet
                    step.shorten(next((n for n, size in enumerate(source.sizes) if size < source.sizes[0]), step.count))
                self._account(step, lacking, rest=self.chain.linked)
                return self._decline(position, step.count, _REFUSALS[fate])
            self._account(step, lacking)
            source, lent = source.cut(0, step.count), None
            if step.holds[0].tier.durable:
                lent = self.lend(source)
                if lent is None and not await self.stage(step, source.sizes, read=False):
                    self._account(step, {step.holds[0].tier: Fate.BUSY}, rest=self.chain.linked)
                    return self._decline(position, step.count, Reason.BUSY)
            self._track(self.launch(step, sum(source.sizes), self._write(step, source, lent)))
            return step.count

    async def _pass_down(self, position: int, found: list[Found]) -> int:
        """Start copying blocks that the first of these tiers has to those below it that lack them."""
        for tier, state, slots in found:
            if state == STORED and tier.durable:
                tier.blocks.keep(slots)
        tier, _, slots = found[0]
        if all(place.state != ABSENT for place in found):
            return len(slots)
        sizes = tier.blocks.sizes(slots)
        count = self.one_batch(sizes)
        with self.planning(position, count) as step:
            step.add(Hold(tier, slots[:count], reserved=False))
            if (lacking := await self._reserve(step, found, sizes[:count])) is None:
                return 0
            self._account(step, lacking)
            if len(step.holds) > 1:
                self._track(step.start(self._descend(step)))
            return step.count

    async def _reserve(self, step: Step, found: list[Found], sizes: Sequence[int]) -> dict[Tier, Fate] | None:
        """Make room for a step in each tier that lacks it. Return why some do not take it, or None after a wait."""
        chain, ledger, door = self.chain, self.parts.ledger, self._door
        targets = [tier for tier, state, _ in found if state == ABSENT]
        if door is not None and targets[-1].durable and await door.ask(step.first, sizes):
            return None
        parent, lacking = chain.parent(step.first), {}
        for tier in targets:
            if tier.durable and door is not None and door.refusal is not None:
                lacking[tier] = door.refusal
                continue
            count = min(ledger.affordable(sizes), step.count) if tier.durable and ledger else step.count
            keys = chain.keys[step.first : step.first + count]
            if slots := tier.blocks.reserve(
                keys, sizes[:count], parent, chain.linked, scope=self.scope, insist=self.parts.may_insist(tier)
            ):
                step.add(Hold(tier, slots, reserved=True))
            else:
                lacking[tier] = Fate.BUSY if tier.blocks.has_room(parent, sizes[0]) else Fate.FULL
                if lacking[tier] is Fate.BUSY and self.may_wait:
                    break  # what the tiers below set aside would only be given back
        if any(fate is Fate.BUSY and not (door and tier.durable and door.refusal) for tier, fate in lacking.items()):
            with self._behind_flash():
                if await self.wait_for_room(step):
                    return None
            if step.holds and step.holds[0].tier.durable:  # going round RAM would be a wait for the drive
                lacking[step.holds[0].tier] = Fate.BUSY
                step.release()
        if door is not None and step.holds and step.holds[-1].tier.durable:
            door.admitted_bytes += sum(sizes[: step.count])
            if ledger is not None:
                step.undo.append(ledger.set_aside(padded_bytes(sizes[: step.count])))
        return lacking

    def _behind_flash(self) -> AbstractContextManager[None]:
        """A caller who waits for room that blocks on their way to flash have taken is waiting for that link."""
        ssd = self.parts.tier("ssd")
        waits = ssd is not None and ssd.blocks.pending_bytes and self.flow.priority is Priority.WAITED
        return self.parts.gates["ssd_write"].awaited() if waits else nullcontext()

    def _decline(self, position: int, count: int, reason: Reason) -> int:
        self.fall_short(position, reason)
        return count

    def _account(self, step: Step, lacking: dict[Tier, Fate], *, rest: bool = False) -> None:
        """Count a step's blocks, or all the `rest` of the chain, as missed by these tiers."""
        for tier, fate in lacking.items():
            # A block whose parent was dropped finds no room either, but that is not the cause.
            fate = self._passed_over.setdefault(tier, fate) if self.chain.linked else fate
            keys = self.chain.keys[step.first : None if rest else step.first + step.count]
            name, counters = fate.name.lower(), tier.blocks.counters
            counts = counters.dropped_writes if name in counters.dropped_writes else counters.declined_writes
            counts[name] += len(keys)
            tier.blocks.history.note_keys(keys, fate)

    def _track(self, task: asyncio.Task[None]) -> None:
        self.parts.writing.add(task)
        task.add_done_callback(self.parts.writing.discard)

    async def _write(self, step: Step, source: Buffers, lent: HostBuffers | None) -> None:
        top, staged = step.holds[0], step.staged_buffers
        if staged is not None:
            with self.loan():
                await self.parts.copier.copy(source, staged, self.flow)
        with nullcontext() if staged else self.loan():
            faults = await self._fill(step, top, staged or lent or source, self.flow)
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
                    if (staged := await step.stage(source.sizes, self._behind, read=False)) is None:
                        return
                    await self.parts.copier.copy(source, staged, self._behind)
                    source = staged
                for reason in (await self._fill(step, below, source, self._behind)).values():
                    below.tier.blocks.counters.dropped_writes["full" if reason is Reason.FULL else "io_error"] += 1
                step.holds.pop(0).release()
                self.parts.released.pulse()
        finally:
            for hold in step.holds[1:]:
                hold.tier.blocks.counters.dropped_writes["abandoned"] += len(hold)
            step.release()

    async def _fill(self, step: Step, hold: Hold, source: Buffers, flow: Flow) -> Faults:
        decode_from, blocks = self._hints.decode_from, hold.tier.blocks
        decode = decode_from is not None and step.first >= decode_from
        origin = Origin(
            self.chain, step.first, "decode" if decode else "prefill", self._hints.prompt_id, self.epoch or 0
        )
        faults = await hold.tier.write(hold.slots, source, origin, flow)
        hold.commit(faults)
        blocks.counters.decode_writes += decode * (step.count - len(faults))
        for position, reason in faults.items():
            fate = Fate.FULL if reason is Reason.FULL else Fate.IO_ERROR
            blocks.history.note_keys([self.chain.keys[step.first + position]], fate)
        return faults

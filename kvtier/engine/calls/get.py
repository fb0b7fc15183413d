"""A get: blocks come from the fastest tier that has them, through those above it, to the caller."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from kvtier.engine.calls.batch import Step
from kvtier.engine.calls.call import Call, Order, Outcome
from kvtier.engine.calls.long_loads import LoadTurn
from kvtier.engine.calls.read import Read, from_first
from kvtier.engine.calls.to_flash import ToFlash
from kvtier.engine.fleet import GET, ask_fleet
from kvtier.engine.parts import Found, Parts
from kvtier.errors import Faults, KVTierError, Reason
from kvtier.index.block_index import ABSENT, STORED
from kvtier.memory.buffers import Buffers
from kvtier.metrics import CallCounters
from kvtier.runtime import clock
from kvtier.tiers.base import Hold, Tier
from kvtier.transfer.flow import Flow, Priority

_Sound = asyncio.Future[bool]
"""Whether the chain is whole up to the end of a step."""


class _Way(NamedTuple):
    read: Read | None
    at: int
    """Where in the read the step's blocks begin."""
    dest: Buffers | None
    down: Step | None
    """Their room on flash, for blocks from the fleet."""


class Get(Call):
    """Promotes where there is room at once, and never waits for room.

    A step's holds are its source, then the tiers that it passes through on the way up. Blocks of a durable
    tier come through a `Read`.
    """

    stages = 3  # read, checksum, copy
    delivers = True

    def __init__(self, parts: Parts, order: Order, flow: Flow, counters: CallCounters) -> None:
        super().__init__(parts, order, flow, counters)
        self.insists = order.use is not None and flow.priority is Priority.WAITED
        """Only a running request's promotions take room that others have claimed."""
        self.turn: LoadTurn | None = None
        """Set for a get that has to take turns with other long loads."""
        self._refreshed = False
        self._to_flash: ToFlash | None = None
        self._sources: dict[Step, tuple[Tier, Sequence[int]]] = {}
        self._sound: _Sound | None = None  # of the latest step that has to verify its blocks

    async def ask_fleet(self, timeout_s: float | None) -> None:
        await ask_fleet(self.parts, self.chain.keys[self.order.first :], GET, timeout_s, linked=self.chain.linked)

    async def advance(self, position: int) -> int:
        found = self.survey(position)
        level = next((level for level, place in enumerate(found) if place.state == STORED), None)
        is_far = level is not None and found[level].tier is self.parts.shared
        if (level is None or is_far) and not self._refreshed:
            self._refreshed = True
            if await self.parts.refresh():
                return 0
        if is_far and await self._ask_flash(position, found):
            return 0
        if level is not None:
            if self.turn is not None and await self._take_turn(self.turn, position, found[level]):
                return 0
            return await self.take(position, found, level)
        self.fall_short(position, Reason.MISS)
        return len(found[0].slots)

    async def take(self, position: int, found: list[Found], level: int) -> int:
        """Start a step for blocks that the tier at this level has."""
        if len(set(slots := found[level].slots)) < len(slots):  # a key that comes again gets a step of its own
            count = _distinct_count(slots)
            found = [Found(tier, state, own[:count]) for tier, state, own in found]
        source, dest = found[level], self.buffers(position, len(found[0].slots))
        self._check_sizes(position, source, dest)
        with self.planning(position, len(source.slots)) as step:
            above = [tier for tier, state, _ in found[:level] if state == ABSENT]
            if not await self.gather(step, found[level:], self._undamped(source, above), dest):
                self.fall_short(position, Reason.BUSY)
            return step.count

    async def gather(self, step: Step, found: list[Found], above: list[Tier], dest: Buffers | None) -> bool:
        """Launch a step from the first of `found`, through those tiers `above` that have room. False means busy."""
        source = found[0]._replace(slots=found[0].slots[: step.count])
        step.add(Hold(source.tier, source.slots, reserved=False))
        sizes = source.tier.blocks.sizes(source.slots)
        read, at, lent = None, 0, None
        if source.tier.durable:
            read, at = self._under_way(step, source, dest)
            if read is None and dest is not None:
                lent = self.lend(dest.cut(0, step.count))
        if lent is None:
            self.reserve_above(step, [tier for tier in above if not tier.durable], sizes)
        self.count_use(step.first, step.count, found)
        before, down = self._sound, None
        if source.tier.durable:
            if read is not None:
                source.tier.blocks.counters.joined_reads += step.count
            elif (read := await self._begin_read(step, sizes[: step.count], lent)) is None:
                return False
            read.join(step, self.flow)
            if self._to_flash is not None and not read.lent and any(tier.durable for tier in above):
                down = self._to_flash.plan(step, source, sizes)
            if self.chain.linked:
                sound = self._sound = asyncio.get_running_loop().create_future()
                step.undo.append(lambda: _settle(sound, False))
        self._sources[step] = source.tier, sizes
        dest = None if dest is None or lent else dest.cut(0, step.count)
        way = _Way(read, at, dest, down)
        task = self.launch(step, sum(sizes[: step.count]), self._fetch(step, way, before, self._sound))
        if down is not None:
            self.parts.note_writing(task)
        if read is not None and not read.placed.done():
            # Or this call's later steps could hold the very staging buffers that this one waits for.
            await asyncio.shield(read.placed)
        return True

    def outcome(self, reached: int) -> Outcome:
        first = self.order.first
        outcome = Outcome([False] * (len(self.chain.keys) - first), self.reason or self.order.beyond)
        for step, (tier, sizes) in () if self.withheld else self._sources.items():
            count = min(step.count, self.limit - step.first) if self.chain.linked else step.count
            for start, stop in _sound_runs(count, step.faults or {}):
                at = step.first - first
                outcome.each[at + start : at + stop] = [True] * (stop - start)
                outcome.sources.append((tier.name, step.first + start, stop - start))
                tier.blocks.counters.read_bytes += sum(sizes[start:stop])
        return outcome

    def reserve_above(self, step: Step, above: list[Tier], sizes: Sequence[int]) -> None:
        source = step.holds[0]
        blocks = source.tier.blocks
        if not above or (not self.chain.linked and not blocks.are_roots(source.slots)):
            return
        # The source knows where the blocks hang, even when the caller asks from the middle of a chain.
        parent = self.chain.parent(step.first) if step.first > self.order.first else blocks.parent_key(source.slots[0])
        stamps = blocks.tags.read(source.slots, self.parts.ages.now_ns())
        for tier in reversed(above):
            insist = self.insists and self.parts.may_insist(tier)
            if slots := self.reserve(tier, step.first, sizes[: step.count], parent, stamps, insist=insist):
                step.add(Hold(tier, slots, reserved=True))
        if len(step.holds) > 1:
            blocks.damper.promoted(source.slots, clock.now_s())

    def count_use(self, position: int, count: int, found: list[Found]) -> None:
        """A request counts once for each block, however often it asks."""
        use, skip = self.order.use, 0
        if use is not None:
            skip, use.counted = max(use.counted - position, 0), max(use.counted, position + count)
        for level, (tier, state, slots) in enumerate(found):
            if state == STORED:
                tier.blocks.touch(slots[skip:count])
                if level:
                    tier.blocks.damper.reset(slots[:count])

    async def _ask_flash(self, position: int, found: list[Found]) -> bool:
        """Decide whether the fleet's blocks are kept on flash too. Return True if that meant a wait."""
        if len(found) < 2 or not found[-2].tier.durable or found[-2].state != ABSENT:
            return False
        self._to_flash = self._to_flash or ToFlash(self, found[-2].tier)
        return await self._to_flash.door.ask(position, found[-1].tier.blocks.sizes(found[-1].slots))

    async def _take_turn(self, turn: LoadTurn, position: int, source: Found) -> bool:
        """Return True if that may have meant a wait. Joining another get's read costs the tier nothing."""
        if not source.tier.durable or source.slots[0] in self.parts.reading[source.tier.name]:
            return False
        return await turn.take(source.tier, position)

    def _undamped(self, source: Found, above: list[Tier]) -> list[Tier]:
        blocks = source.tier.blocks
        if not above or self.order.use is not None or blocks.damper.allows(source.slots, clock.now_s()):
            return above
        blocks.counters.damped_promotions += len(source.slots)
        return []

    def _check_sizes(self, position: int, source: Found, dest: Buffers) -> None:
        if (sizes := source.tier.blocks.sizes(source.slots)) == dest.sizes:
            return
        for at, (held_bytes, size_bytes) in enumerate(zip(sizes, dest.sizes, strict=True), position):
            if held_bytes != size_bytes:
                raise KVTierError(
                    f"The block under keys[{at}] has {held_bytes} bytes, but its buffer has {size_bytes}. "
                    "Pass a buffer of the size that was put, or give each layout a namespace of its own."
                )

    def _under_way(self, step: Step, source: Found, dest: Buffers | None) -> tuple[Read | None, int]:
        """Shrink a step to blocks that one read has, or that none has. Return that read, and where in it they are."""
        reading, slots = self.parts.reading[source.tier.name], source.slots
        read = reading.get(slots[0])
        if read is None:
            if not reading.keys().isdisjoint(slots):
                step.shorten(next(count for count, slot in enumerate(slots) if slot in reading))
            return None, 0
        # One who lent memory waits for whoever copies from it, who must not be waiting for a GPU.
        if read.lent and (dest is None or dest.on_gpu):
            return None, 0
        at = read.slots.index(slots[0])
        pairs = list(zip(slots, read.slots[at:], strict=False))
        step.shorten(next((count for count, (mine, theirs) in enumerate(pairs) if mine != theirs), len(pairs)))
        return read, at

    async def _begin_read(self, step: Step, sizes: Sequence[int], lent: Buffers | None) -> Read | None:
        """Read into the caller's memory if it is lent, else into the host tier, else into staging."""
        source, *above = step.holds
        read = Read(self.parts, step.first, step.count, self.flow)
        try:
            if lent is not None:
                read.buffers, read.lent = lent, True
                read.undo.append(self.borrow())
            elif above and _memory(above[0]).lend():
                read.buffers = _memory(above[0])
                read.holds.append(step.holds.pop(1))
            else:
                read.buffers = await read.stage(source.tier, sizes, self.flow, read=True, wait=False)
                if read.buffers is None and not self.patient:
                    if not await self.stage(read, source.tier, sizes, read=True):
                        return None
                    read.buffers = read.staged_buffers
            read.holds.insert(0, Hold(source.tier, source.slots, reserved=False))
            read.begin(sizes, self._sound, self.chain.linked)
        finally:
            if read.task is None:
                read.release()
        return read

    async def _fetch(self, step: Step, way: _Way, before: _Sound | None, sound: _Sound | None) -> None:
        read, at, dest, down = way
        faults: Faults = {}
        if read is None:
            arrived: Buffers | None = _memory(step.holds[0])
        else:
            faults = {p - at: reason for p, reason in (await read.arrival()).items() if at <= p < at + step.count}
            arrived = read.buffers and read.buffers.cut(at, at + step.count)
        # Nothing behind a failed block is promoted or reaches the caller.
        if before is not None and not await asyncio.shield(before):
            faults = dict.fromkeys(range(step.count), Reason.MISS)
        elif self.chain.linked:
            faults = from_first(faults, step.count)
        if sound is not None and sound is not before:
            _settle(sound, not faults)
        if arrived is not None and (runs := _sound_runs(step.count, faults)):
            await self._deliver(step, arrived, dest, runs, faults)
        step.land(faults)
        if read and down and self._to_flash and arrived is not None:
            await self._to_flash.write(step, down, _in_ram(step, read, at), arrived)
        step.release()

    async def _deliver(
        self, step: Step, arrived: Buffers, dest: Buffers | None, runs: list[tuple[int, int]], faults: Faults
    ) -> None:
        copy = self.parts.copier.copy
        for hold in step.holds[1:]:
            promoted = _memory(hold)
            await copy(arrived, promoted, self.flow)
            hold.commit(faults)
            if dest is not None and dest.on_gpu:  # so that the bytes cross the bus once
                arrived = promoted
        if dest is not None:
            with self.loan():
                for start, stop in runs:
                    await copy(arrived.cut(start, stop), dest.cut(start, stop), self.flow)


def _distinct_count(slots: Sequence[int]) -> int:
    """Return how many slots come before the first that repeats an earlier one."""
    seen: set[int] = set()
    for slot in slots:
        if slot in seen:
            break
        seen.add(slot)
    return len(seen)


def _in_ram(step: Step, read: Read, at: int) -> Hold | None:
    """Return the copy of a step's blocks that it or its read has promoted."""
    return next(iter((read.holds[1:] if not at and not read.faults else []) + step.holds[1:]), None)


def _settle(sound: _Sound, whole: bool) -> None:
    if not sound.done():
        sound.set_result(whole)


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

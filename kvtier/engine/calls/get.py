"""A get: blocks come from the fastest tier that has them, through those above it, to the caller."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from kvtier.engine.calls.batch import Batch
from kvtier.engine.calls.call import Call, CallArgs, Outcome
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
from kvtier.tiers.base import Pin, Tier
from kvtier.transfer.flow import Flow, Priority

_Sound = asyncio.Future[bool]
"""Whether the chain is whole up to the end of a step."""


class _Way(NamedTuple):
    read: Read | None
    at: int
    """Where in the read the step's blocks begin."""
    dest: Buffers | None
    down: Batch | None
    """Their room on flash, for blocks from the fleet."""


class Get(Call):
    """Promotes where there is room at once, and never waits for room.

    A step's holds are its source, then the tiers that it passes through on the way up. Blocks of a durable
    tier come through a `Read`.
    """

    stages = 3  # read, checksum, copy
    delivers = True

    def __init__(self, parts: Parts, args: CallArgs, flow: Flow, counters: CallCounters) -> None:
        super().__init__(parts, args, flow, counters)
        self.preempts = args.use is not None and flow.priority is Priority.WAITED
        """Only a running request's promotions take room that others have claimed."""
        self.turn: LoadTurn | None = None
        """Set for a get that has to take turns with other long loads."""
        self._refreshed = False
        self._to_flash: ToFlash | None = None
        self._sources: dict[Batch, tuple[Tier, Sequence[int]]] = {}
        self._sound: _Sound | None = None  # of the latest step that has to verify its blocks

    async def ask_fleet(self, timeout_s: float | None) -> None:
        await ask_fleet(self.parts, self.chain.keys[self.args.first :], GET, timeout_s, linked=self.chain.linked)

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
        with self.planning(position, len(source.slots)) as batch:
            above = [tier for tier, state, _ in found[:level] if state == ABSENT]
            if not await self.gather(batch, found[level:], self._undamped(source, above), dest):
                self.fall_short(position, Reason.BUSY)
            return batch.count

    async def gather(self, batch: Batch, found: list[Found], above: list[Tier], dest: Buffers | None) -> bool:
        """Launch a step from the first of `found`, through those tiers `above` that have room. False means busy."""
        source = found[0]._replace(slots=found[0].slots[: batch.count])
        batch.add(Pin(source.tier, source.slots, reserved=False))
        sizes = source.tier.blocks.sizes(source.slots)
        read, at, lent = None, 0, None
        if source.tier.durable:
            read, at = self._under_way(batch, source, dest)
            if read is None and dest is not None:
                lent = self.lend(dest.cut(0, batch.count))
        if lent is None:
            self.reserve_above(batch, [tier for tier in above if not tier.durable], sizes)
        self.count_use(batch.first, batch.count, found)
        before, down = self._sound, None
        if source.tier.durable:
            if read is not None:
                source.tier.blocks.counters.joined_reads += batch.count
            elif (read := await self._begin_read(batch, sizes[: batch.count], lent)) is None:
                return False
            read.join(batch, self.flow)
            if self._to_flash is not None and not read.lent and any(tier.durable for tier in above):
                down = self._to_flash.plan(batch, source, sizes)
            if self.chain.linked:
                sound = self._sound = asyncio.get_running_loop().create_future()
                batch.undo.append(lambda: _settle(sound, False))
        self._sources[batch] = source.tier, sizes
        dest = None if dest is None or lent else dest.cut(0, batch.count)
        way = _Way(read, at, dest, down)
        task = self.launch(batch, sum(sizes[: batch.count]), self._fetch(batch, way, before, self._sound))
        if down is not None:
            self.parts.note_writing(task)
        if read is not None and not read.placed.done():
            # Or this call's later steps could hold the very staging buffers that this one waits for.
            await asyncio.shield(read.placed)
        return True

    def outcome(self, reached: int) -> Outcome:
        first = self.args.first
        outcome = Outcome([False] * (len(self.chain.keys) - first), self.reason or self.args.beyond)
        for batch, (tier, sizes) in () if self.withheld else self._sources.items():
            count = min(batch.count, self.limit - batch.first) if self.chain.linked else batch.count
            for start, stop in _sound_runs(count, batch.faults or {}):
                at = batch.first - first
                outcome.each[at + start : at + stop] = [True] * (stop - start)
                outcome.sources.append((tier.name, batch.first + start, stop - start))
                tier.blocks.counters.read_bytes += sum(sizes[start:stop])
        return outcome

    def reserve_above(self, batch: Batch, above: list[Tier], sizes: Sequence[int]) -> None:
        source = batch.pins[0]
        blocks = source.tier.blocks
        if not above or (not self.chain.linked and not blocks.are_roots(source.slots)):
            return
        # The source knows where the blocks hang, even when the caller asks from the middle of a chain.
        parent = self.chain.parent(batch.first) if batch.first > self.args.first else blocks.parent_key(source.slots[0])
        block_tags = blocks.tags.read(source.slots, self.parts.ages.now_ns())
        for tier in reversed(above):
            preempt = self.preempts and self.parts.may_preempt(tier)
            if slots := self.allocate(tier, batch.first, sizes[: batch.count], parent, block_tags, preempt=preempt):
                batch.add(Pin(tier, slots, reserved=True))
        if len(batch.pins) > 1:
            blocks.damper.promoted(source.slots, clock.now_s())

    def count_use(self, position: int, count: int, found: list[Found]) -> None:
        """A request counts once for each block, however often it asks."""
        use, skip = self.args.use, 0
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
        if not above or self.args.use is not None or blocks.damper.allows(source.slots, clock.now_s()):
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

    def _under_way(self, batch: Batch, source: Found, dest: Buffers | None) -> tuple[Read | None, int]:
        """Shrink a step to blocks that one read has, or that none has. Return that read, and where in it they are."""
        reading, slots = self.parts.reading[source.tier.name], source.slots
        read = reading.get(slots[0])
        if read is None:
            if not reading.keys().isdisjoint(slots):
                batch.shorten(next(count for count, slot in enumerate(slots) if slot in reading))
            return None, 0
        # One who lent memory waits for whoever copies from it, who must not be waiting for a GPU.
        if read.lent and (dest is None or dest.on_gpu):
            return None, 0
        at = read.slots.index(slots[0])
        pairs = list(zip(slots, read.slots[at:], strict=False))
        batch.shorten(next((count for count, (mine, theirs) in enumerate(pairs) if mine != theirs), len(pairs)))
        return read, at

    async def _begin_read(self, batch: Batch, sizes: Sequence[int], lent: Buffers | None) -> Read | None:
        """Read into the caller's memory if it is lent, else into the host tier, else into staging."""
        source, *above = batch.pins
        read = Read(self.parts, batch.first, batch.count, self.flow)
        try:
            if lent is not None:
                read.buffers, read.lent = lent, True
                read.undo.append(self.borrow())
            elif above and _memory(above[0]).lend():
                read.buffers = _memory(above[0])
                read.pins.append(batch.pins.pop(1))
            else:
                read.buffers = await read.stage(source.tier, sizes, self.flow, read=True, wait=False)
                if read.buffers is None and not self.patient:
                    if not await self.stage(read, source.tier, sizes, read=True):
                        return None
                    read.buffers = read.staged_buffers
            read.pins.insert(0, Pin(source.tier, source.slots, reserved=False))
            read.begin(sizes, self._sound, self.chain.linked)
        finally:
            if read.task is None:
                read.release()
        return read

    async def _fetch(self, batch: Batch, way: _Way, before: _Sound | None, sound: _Sound | None) -> None:
        read, at, dest, down = way
        faults: Faults = {}
        if read is None:
            arrived: Buffers | None = _memory(batch.pins[0])
        else:
            faults = {p - at: reason for p, reason in (await read.arrival()).items() if at <= p < at + batch.count}
            arrived = read.buffers and read.buffers.cut(at, at + batch.count)
        # Nothing behind a failed block is promoted or reaches the caller.
        if before is not None and not await asyncio.shield(before):
            faults = dict.fromkeys(range(batch.count), Reason.MISS)
        elif self.chain.linked:
            faults = from_first(faults, batch.count)
        if sound is not None and sound is not before:
            _settle(sound, not faults)
        if arrived is not None and (runs := _sound_runs(batch.count, faults)):
            await self._deliver(batch, arrived, dest, runs, faults)
        batch.land(faults)
        if read and down and self._to_flash and arrived is not None:
            await self._to_flash.write(batch, down, _in_ram(batch, read, at), arrived)
        batch.release()

    async def _deliver(
        self, batch: Batch, arrived: Buffers, dest: Buffers | None, runs: list[tuple[int, int]], faults: Faults
    ) -> None:
        copy = self.parts.copier.copy
        for pin in batch.pins[1:]:
            promoted = _memory(pin)
            await copy(arrived, promoted, self.flow)
            pin.commit(faults)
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


def _in_ram(batch: Batch, read: Read, at: int) -> Pin | None:
    """Return the copy of a step's blocks that it or its read has promoted."""
    return next(iter((read.pins[1:] if not at and not read.faults else []) + batch.pins[1:]), None)


def _settle(sound: _Sound, whole: bool) -> None:
    if not sound.done():
        sound.set_result(whole)


def _memory(pin: Pin) -> Buffers:
    buffers = pin.tier.memory(pin.slots)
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

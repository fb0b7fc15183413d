"""A put: the caller's blocks go to the fastest tier with room, and from there down, behind the caller's back."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import cast

from kvtier.engine.calls.batch import Batch
from kvtier.engine.calls.call import Call, CallArgs, Outcome
from kvtier.engine.calls.doors import doors
from kvtier.engine.calls.prefixes import MIN_NOTED_BLOCKS, HeldPrefix
from kvtier.engine.calls.write_back import WriteBack
from kvtier.engine.fleet import PUT, ask_fleet
from kvtier.engine.parts import Found, Parts
from kvtier.errors import Reason
from kvtier.index.block_index import ABSENT, PENDING, STORED
from kvtier.index.history import MissCause
from kvtier.index.tags import BlockTags
from kvtier.keys import Origin, Phase
from kvtier.memory.buffers import Buffers, HostBuffers
from kvtier.metrics import CallCounters
from kvtier.tiers.base import Pin, Tier
from kvtier.transfer.flow import Flow, Priority

_REFUSALS = {
    MissCause.SHORT_PREFIX: Reason.NOT_ADMITTED,
    MissCause.DECODE: Reason.NOT_ADMITTED,
    MissCause.WRITE_BUDGET: Reason.WRITE_BUDGET,
    MissCause.WRITE_BURST: Reason.WRITE_BUDGET,
    MissCause.BUSY: Reason.BUSY,
    MissCause.OUT_OF_SERVICE: Reason.IO_ERROR,
    MissCause.IO_ERROR: Reason.IO_ERROR,
    MissCause.FULL: Reason.FULL,
}


@dataclass(frozen=True, slots=True)
class PutHints:
    """What the caller says of its blocks."""

    decode_from: int | None = None
    """The position of the first block with decoded tokens."""
    prompt_id: int | None = None
    more: bool = False
    ram_only: bool = False
    prompt_blocks: int = 0
    """A prompt that is put in parts is admitted by its whole length."""


class Put(Call):
    """Walks the chain from its root, so lower tiers also get the ancestors that they lack.

    It skips the parts of a long prefix that an earlier put has seen in place.

    A key that a local tier holds is never written from the caller's buffer: the first writer wins in all of them.
    """

    stages = 2  # copy, then write and checksum at once

    def __init__(self, parts: Parts, args: CallArgs, flow: Flow, counters: CallCounters, hints: PutHints) -> None:
        super().__init__(parts, args, flow, counters)
        self._hints, self._born_ns = hints, parts.ages.now_ns()
        self._refreshed = hints.ram_only
        whole_blocks = math.inf if hints.more else max(len(args.chain.keys), hints.prompt_blocks)
        self._doors = doors(parts, args, hints.decode_from, whole_blocks)
        self._beyond_local = False  # whether the chain goes on from a block that only the fleet has
        self._passed_over: dict[Tier, MissCause] = {}  # why each tier first went without a block of this chain
        self._dropped: list[range] = []  # positions that a durable tier had admitted, and then could not take
        self._checked_to = 0  # the end of the latest blocks that were read back
        self._prefix: HeldPrefix | None = None
        if args.chain.linked and len(args.chain.keys) > MIN_NOTED_BLOCKS and not hints.ram_only:
            self._prefix = HeldPrefix(parts.tiers, parts.shared, parts.prefixes, args.chain.keys, args.first)

    async def ask_fleet(self, timeout_s: float | None) -> None:
        shared = self.parts.shared
        if shared and not self._hints.ram_only and (self._doors[shared].refusal is None or self.args.first):
            known = self._prefix.noted_head(shared) if self._prefix else 0
            await ask_fleet(self.parts, self.chain.keys[known:], PUT, timeout_s)

    def head_blocks(self, tier: Tier) -> int:
        return self._prefix.noted_head(tier) if self._prefix and self.args.first else super().head_blocks(tier)

    def survey(self, position: int) -> list[Found]:
        """A step has one phase."""
        found, decode_from = super().survey(position), self._hints.decode_from or 0
        if position < decode_from < position + len(found[0].slots):
            found = [Found(tier, state, slots[: decode_from - position]) for tier, state, slots in found]
        return [place for place in found if not place.tier.durable] if self._hints.ram_only else found

    async def advance(self, position: int) -> int:
        if self._prefix and position < self.args.first and (skipped := self._skip(self._prefix, position)):
            return skipped
        found = self.survey(position)
        count = len(found[0].slots)
        held = next((level for level, place in enumerate(found) if place.state == STORED), None)
        if not self._refreshed and any(tier.name == "ssd" and state == ABSENT for tier, state, _ in found):
            self._refreshed = True
            if await self.parts.refresh():
                return 0
        for tier, state, slots in found:
            # Only the caller's own blocks, since it could mend no others.
            skipped = max(self.args.first, self._checked_to, position) - position
            if state == STORED and (unchecked := tier.unchecked(slots[skipped:count])):
                if not (count := slots.index(unchecked[0], skipped)):
                    return await self._check(position, tier, slots)
                found = [place._replace(slots=place.slots[:count]) for place in found]
        if held is not None and found[held].tier is not self.parts.shared:
            return await self._pass_down(position, found[held:])
        if held is not None and (position < self.args.first or not held):
            self._beyond_local = self.chain.linked
            return count
        if any(place.state == PENDING for place in found):  # another call is writing them, and may yet fail
            return 0 if await self.wait_for_room() else self._decline(position, count, Reason.BUSY)
        if position < self.args.first:
            return self._decline(position, count, Reason.MISSING_PREFIX)
        return await self._take(position, found)

    def outcome(self, reached: int) -> Outcome:
        keys, first = self.chain.keys, self.args.first
        if self.chain.linked:
            # What was taken may be gone again, if other puts needed the room.
            if self._prefix and not self.parts.expiry.due_ns():
                self._prefix.save(end := self._prefix.look_up(self.limit))
            else:
                end = self.parts.held_until(keys[: self.limit])
            if end < self.limit:
                self.fall_short(end, Reason.FULL)
            if self.args.use is not None:
                self.args.use.counted = max(self.args.use.counted, end)
            self.parts.lost_puts += any(dropped.start < end for dropped in self._dropped)
            return Outcome([True] * (end - first) + [False] * (len(keys) - max(end, first)), self.reason, end)
        each = [position < reached and self.parts.held_until((key,)) > 0 for position, key in enumerate(keys)]
        for batch in self.batches:
            for position in batch.faults or ():
                each[batch.first + position] = False
        self.parts.lost_puts += any(each[position] for dropped in self._dropped for position in dropped)
        return Outcome(each, None if all(each) else self.reason or Reason.FULL)

    def _skip(self, prefix: HeldPrefix, start: int) -> int:
        """Return how many blocks of the prefix, from `start` on, are held and need no copy to a slower tier."""
        position, shared = start, self.parts.shared
        held = prefix.look_up(self.args.first)
        while position < held:
            holders, stop = prefix.next_stretch(position)
            ignored = [*self._passed_over, *filter(self._is_cut_off, self.parts.tiers)]
            if prefix.lacks_below(holders, ignored):
                break
            position = min(stop, held)
            self._beyond_local |= holders[0] is shared
            for tier in holders:
                if tier.durable:  # as in `_pass_down`. It covers the ancestors
                    tier.blocks.revive([tier.blocks.table.find(self.chain.keys[position - 1])])
        return position - start

    def _is_cut_off(self, tier: Tier) -> bool:
        """Flash takes a block only behind its parent, so none behind a block that only the fleet has."""
        return self._beyond_local and tier.durable and tier is not self.parts.shared

    async def _check(self, position: int, tier: Tier, slots: list[int]) -> int:
        """Read back blocks that a tier may have only the records of. It drops the torn ones, so the put writes them."""
        count = self.one_batch(tier.blocks.sizes(slots))
        with self.planning(position, count) as batch:
            batch.add(Pin(tier, unchecked := tier.unchecked(slots[:count]), reserved=False))
            if not await self.stage(batch, tier, tier.blocks.sizes(unchecked), read=True):
                return self._decline(position, count, Reason.BUSY)
            await asyncio.wait([reading := batch.start(self._read_back(batch))])
        if not reading.cancelled():
            reading.result()
        self._checked_to = position + count
        return 0

    async def _read_back(self, batch: Batch) -> None:
        assert batch.staged_buffers is not None
        await batch.pins[0].tier.read(batch.pins[0].slots, batch.staged_buffers, self.flow)
        batch.land({})
        batch.release()

    async def _take(self, position: int, found: list[Found]) -> int:
        """Start writing blocks that no local tier has."""
        source = self.buffers(position, len(found[0].slots))
        with self.planning(position, len(source.sizes)) as batch:
            lacking = await self._reserve(batch, found, source.sizes)
            if lacking is None:
                return 0
            if not batch.pins and found[-1].state == STORED:  # the fleet has them
                self._account(batch, lacking)
                return batch.count
            if not batch.pins:
                causes = list(lacking.values()) or [MissCause.FULL]
                cause = MissCause.BUSY if MissCause.BUSY in causes else causes[0]
                if MissCause.FULL in causes:  # a smaller block may fit yet
                    batch.shorten(
                        next((n for n, size in enumerate(source.sizes) if size < source.sizes[0]), batch.count)
                    )
                self._account(batch, lacking, rest=self.chain.linked)
                return self._decline(position, batch.count, _REFUSALS[cause])
            self._account(batch, lacking)
            source, lent = source.cut(0, batch.count), None
            if batch.pins[0].tier.durable:
                # The shared tier copies what it sends, so it needs no staging to let go of the caller's memory.
                in_place = batch.pins[0].tier is self.parts.shared and isinstance(source, HostBuffers)
                lent = cast(HostBuffers, source) if in_place else self.lend(source)
                if lent is None and not await self.stage(batch, batch.pins[0].tier, source.sizes, read=False):
                    self._account(batch, {batch.pins[0].tier: MissCause.BUSY}, rest=self.chain.linked)
                    return self._decline(position, batch.count, Reason.BUSY)
            self.parts.note_writing(self.launch(batch, sum(source.sizes), self._write(batch, source, lent)))
            return batch.count

    async def _pass_down(self, position: int, found: list[Found]) -> int:
        """Start copying blocks that the first of these tiers has to those below it that lack them."""
        for tier, state, slots in found:
            if state == STORED and tier.durable:
                tier.blocks.revive(slots)
        tier, _, slots = found[0]
        if all(place.state != ABSENT for place in found):
            return len(slots)
        sizes = tier.blocks.sizes(slots)
        count = self.one_batch(sizes)
        with self.planning(position, count) as batch:
            batch.add(Pin(tier, slots[:count], reserved=False))
            if (lacking := await self._reserve(batch, found, sizes[:count])) is None:
                return 0
            self._account(batch, lacking)
            if len(batch.pins) > 1:
                self._descent(batch).start()
            return batch.count

    async def _reserve(self, batch: Batch, found: list[Found], sizes: Sequence[int]) -> dict[Tier, MissCause] | None:
        """Make room for a step in each tier that lacks it. Return why some do not take it, or None after a wait."""
        chain, doors = self.chain, self._doors
        targets = [tier for tier, state, _ in found if state == ABSENT and not self._is_cut_off(tier)]
        for tier in targets:
            if tier in doors and await doors[tier].ask(batch.first, sizes):
                return None
        parent, lacking = chain.parent(batch.first), {}
        if batch.pins:  # a copy is as old as its source
            block_tags = batch.pins[0].tier.blocks.tags.read(batch.pins[0].slots, self.parts.ages.now_ns())
        else:
            block_tags = BlockTags.new(chain, batch.first, batch.count, self._born_ns, self.parts.ttl_cs)
        for tier in targets:
            if (door := doors.get(tier)) and door.refusal is not None:
                lacking[tier] = door.refusal
                continue
            count = min(door.affordable(sizes), batch.count) if door else batch.count
            if slots := self.allocate(
                tier, batch.first, sizes[:count], parent, block_tags, preempt=self.parts.may_preempt(tier)
            ):
                batch.add(Pin(tier, slots, reserved=True))
            else:
                lacking[tier] = MissCause.BUSY if self.room_will_come(tier, batch.first, sizes[0]) else MissCause.FULL
                if lacking[tier] is MissCause.BUSY and self.may_wait:
                    break  # what the tiers below set aside would only be given back
        if any(
            cause is MissCause.BUSY and not (tier in doors and doors[tier].refusal) for tier, cause in lacking.items()
        ):
            with self._behind_flash():
                if await self.wait_for_room(batch):
                    return None
            if batch.pins and batch.pins[0].tier.durable:  # going round RAM would be a wait for the drive
                lacking[batch.pins[0].tier] = MissCause.BUSY
                batch.release()
        for pin in batch.pins:
            if pin.tier in targets and pin.tier in doors:
                doors[pin.tier].let_in(batch, sizes[: batch.count])
        return lacking

    def _behind_flash(self) -> AbstractContextManager[None]:
        """A caller who waits for room that blocks on their way to flash have taken is waiting for that link."""
        ssd = self.parts.tier("ssd")
        waits = ssd is not None and ssd.blocks.pending_bytes and self.flow.priority is Priority.WAITED
        return self.parts.queues["ssd_write"].awaited() if waits else nullcontext()

    def _decline(self, position: int, count: int, reason: Reason) -> int:
        self.fall_short(position, reason)
        return count

    def _account(self, batch: Batch, lacking: dict[Tier, MissCause], *, rest: bool = False) -> None:
        """Count a step's blocks, or all the `rest` of the chain, as missed by these tiers."""
        for tier, cause in lacking.items():
            # A block whose parent was dropped finds no room either, but that is not the cause.
            cause = self._passed_over.setdefault(tier, cause) if self.chain.linked else cause
            keys = self.chain.keys[batch.first : None if rest else batch.first + batch.count]
            name, counters = cause.name.lower(), tier.blocks.counters
            counts = counters.dropped_writes if name in counters.dropped_writes else counters.declined_writes
            counts[name] += len(keys)
            if tier.durable and counts is counters.dropped_writes:
                self.parts.refused_blocks += len(keys)
                self._dropped.append(range(batch.first, batch.first + len(keys)))
            tier.blocks.history.note_keys(keys, cause)

    def _descent(self, batch: Batch) -> WriteBack:
        decode_from = self._hints.decode_from
        phase: Phase = "decode" if decode_from is not None and batch.first >= decode_from else "prefill"
        origin = Origin(self.chain, batch.first, phase, self._hints.prompt_id, self.epoch or 0)
        return WriteBack(self.parts, batch, origin, self.flow)

    async def _write(self, batch: Batch, source: Buffers, lent: HostBuffers | None) -> None:
        descent, staged = self._descent(batch), batch.staged_buffers
        if staged is not None:
            with self.loan():
                await self.parts.copier.copy(source, staged, self.flow)
        with nullcontext() if staged else self.loan():
            faults = await descent.fill(batch.pins[0], staged or lent or source, self.flow)
        del source, lent  # the caller's buffers, which must not live for as long as the drive takes
        batch.unstage()  # a slow server must not keep the drive's
        was_cancelled = batch.faults is not None
        batch.land(faults)
        if len(faults) == batch.count:
            batch.release()
        elif faults:
            descent.abandon()
        elif was_cancelled and len(batch.pins) > 1:
            # The blocks are visible now, so another put may report them as stored. They go on down in a new task.
            self._descent(batch.hand_over()).start()
        else:
            await descent.run()

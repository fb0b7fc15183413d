"""A get: blocks come from the fastest tier that has them, through the faster tiers, to the caller's `dest`.

- Only verified bytes reach the caller. With `zero_copy` the drive writes to `dest`, and a failed block is zeroed.
- In a chain, no block that comes after a failed one is delivered or promoted.
- A get promotes only into room that is free or can be freed at once. It never waits for room.
- A get that loads layer by layer leaves the blocks that are in memory to its `LayeredCopy`.
"""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from kvtier.engine.calls.args import CallArgs, Outcome
from kvtier.engine.calls.backfill import Backfill
from kvtier.engine.calls.batch import Batch
from kvtier.engine.calls.call import Call, Runs
from kvtier.engine.calls.delivery import DirectDelivery, IsWhole
from kvtier.engine.calls.long_loads import LoadTurn
from kvtier.engine.calls.read import JoinableReads, Read, from_first, raise_priority
from kvtier.engine.calls.transfers import Transfers
from kvtier.engine.calls.uses import count_use
from kvtier.engine.expiry import Expiry
from kvtier.engine.purges import Purges
from kvtier.errors import Faults, KVTierError, Reason
from kvtier.keys import SideChain
from kvtier.memory.buffers import Buffers
from kvtier.memory.relay import places_of
from kvtier.policy.tiering import ChainAllocator, GetPlan, TierRun, plan_get, shortened
from kvtier.runtime import clock
from kvtier.settings import Settings
from kvtier.tiers.base import Pin, Purpose, Tier
from kvtier.tiers.stack import TierStack
from kvtier.transfer.flow import Flow, Priority


class _Path(NamedTuple):
    """How one batch's blocks travel."""

    read: Read | None
    """None for blocks that are in memory."""
    at: int
    """Where in the read the batch's blocks begin."""
    dest: Buffers | None
    """None if there is nothing to copy to the caller."""
    backfill: tuple[Backfill, Batch] | None
    direct: DirectDelivery | None


class Get(Call):
    """A batch's first pin is on the tier that serves it. The others are on the tiers that it is promoted into."""

    depth = 3  # read, checksum, copy
    delivers = True

    def __init__(
        self,
        settings: Settings,
        tiers: TierStack,
        transfers: Transfers,
        purges: Purges,
        expiry: Expiry,
        reads: JoinableReads,
        args: CallArgs,
        flow: Flow,
        turn: LoadTurn | None = None,
    ) -> None:
        """A get with a `turn` has to take turns with other long loads."""
        super().__init__(settings, tiers, transfers, purges, expiry, args, flow)
        self.allocator: ChainAllocator[Tier] = ChainAllocator(args.chain)
        self.preempts = args.use is not None and flow.priority is Priority.WAITED
        """Only a running request's promotions take room that other requests have reserved."""
        self._reads, self._turn, self._layered = reads, turn, args.layered
        self._has_refreshed = False
        self._backfills: dict[Tier, Backfill] = {}
        self._served: dict[Batch, tuple[Tier, Sequence[int]]] = {}  # each batch's tier, and its blocks' sizes
        self._is_whole: IsWhole | None = None  # of the latest batch that is read

    async def look_up(self, timeout_s: float | None) -> None:
        await self.tiers.look_up(self.chain.keys[self.first :], Purpose.GET, timeout_s, linked=self.chain.linked)

    async def advance(self, position: int) -> int:
        plan = plan_get(runs := self.survey(position))
        # Another rank's shard may have been written over, and this rank's is then not worth reading.
        if (plan is None or plan.is_remote or (plan.needs_read and self.chain.shard)) and not self._has_refreshed:
            self._has_refreshed = True
            if await self.tiers.refresh():
                return 0
        if plan is None:
            self.fall_short(position, Reason.MISS)
            return len(runs[0].slots)
        if plan.backfill is not None and await self._ask_backfill(plan.backfill, position, plan.serving):
            return 0
        if self._turn is not None and plan.needs_read and await self._take_turn(self._turn, position, plan.serving):
            return 0
        return await self.serve(position, runs, plan)

    async def serve(self, position: int, runs: Runs, plan: GetPlan[Tier]) -> int:
        """Launch a batch by this plan. Return how many blocks it has."""
        if len(set(slots := plan.serving.slots)) < len(slots):  # a key that comes again gets a batch of its own
            (serving,) = shortened([plan.serving], _distinct_count(slots))
            plan = plan._replace(serving=serving)
        dest = self.buffers(position, len(plan.serving.slots))
        _check_sizes(position, plan.serving, dest)
        with self.planning(position, len(plan.serving.slots)) as batch:
            if not await self.fetch(batch, self._damped(plan), dest):
                self.fall_short(position, Reason.BUSY)
            return batch.count

    async def fetch(self, batch: Batch, plan: GetPlan[Tier], dest: Buffers | None) -> bool:
        """Pin a batch's blocks, allocate their promotions, and launch it. Return False if there were no buffers."""
        tier, slots = plan.serving.tier, plan.serving.slots[: batch.count]
        batch.add(Pin(tier, slots))
        sizes = tier.blocks.sizes(slots)
        read, at, lent, backfill, direct = None, 0, None, None, None
        if plan.needs_read:
            read, at = self._read_in_flight(batch, dest)
            if self.zero_copy and read is None and dest is not None and not plan.is_remote:  # a client always copies
                lent = self.lend(dest.cut(0, batch.count))
        if lent is None:
            self.allocate_promotions(batch, plan.promote_to, sizes)
        count_use(self.tiers, self.chain, self.use, batch.first, batch.count, plan)
        head_is_whole = self._is_whole
        if plan.needs_read:
            if has_joined := read is not None:
                tier.blocks.counters.joined_reads += batch.count
            elif (read := await self._begin_read(batch, sizes[: batch.count], lent)) is None:
                return False
            assert read is not None
            self._join(read, batch)
            if plan.backfill is not None and not read.is_lent:
                filler = self._backfills[plan.backfill]
                backfill = (filler, room) if (room := filler.allocate(batch, sizes)) else None
        if read is None or has_joined:
            self.flow.found_bytes += sum(sizes[: batch.count])
        dest = None if dest is None or lent else dest.cut(0, batch.count)
        if read is not None and dest is not None and not has_joined:
            direct = self._offer(batch, read, dest, head_is_whole, needs_buffers=backfill is not None)
        is_only = not self.batches and batch.first + batch.count == len(self.chain.keys)
        if read is not None and is_only and not (backfill or batch.pins[1:]) and (dest is None or direct):
            # The read may leave nothing to do, so the call waits for it before it spends a task on the batch.
            has_failed = await read.arrival()
            if not has_failed and (direct is None or direct.count == batch.count):
                batch.land({})
        self._served[batch] = tier, sizes
        if batch.faults is not None:
            return True
        path = _Path(read, at, dest, backfill, direct)
        task = self.launch(batch, sum(sizes[: batch.count]), self._move(batch, path, head_is_whole, self._is_whole))
        if backfill is not None:
            self.transfers.note_write(task)
        if read is not None and not read.has_dest.done():
            # The read gets its staging buffers first. Later batches could otherwise take them all and deadlock.
            await asyncio.shield(read.has_dest)
        return True

    def outcome(self, reached: int) -> Outcome:
        outcome = Outcome([False] * (len(self.chain.keys) - self.first), self.reason or self.beyond)
        for batch, (tier, sizes) in () if self.is_void else self._served.items():
            count = min(batch.count, self.limit - batch.first) if self.chain.linked else batch.count
            for start, stop in _faultless(count, batch.faults or {}):
                at = batch.first - self.first
                outcome.each[at + start : at + stop] = [True] * (stop - start)
                outcome.sources.append((tier.name, batch.first + start, stop - start))
                tier.blocks.counters.read_bytes += sum(sizes[start:stop])
        return outcome

    def allocate_promotions(self, batch: Batch, targets: list[Tier], sizes: Sequence[int]) -> None:
        stored = batch.pins[0]
        blocks = stored.tier.blocks
        if not targets or not (
            self.chain.linked or isinstance(self.chain, SideChain) or blocks.are_roots(stored.slots)
        ):
            return
        # The serving tier knows the first block's parent, even when the caller asks from the middle of a chain.
        parent = self.chain.parent(batch.first) if batch.first > self.first else blocks.parent_key(stored.slots[0])
        block_tags = blocks.tags.read(stored.slots, self.expiry.now_ns())
        for tier in targets:
            preempt = self.preempts and self.tiers.may_preempt(tier)
            if slots := self.allocator.allocate(
                tier, batch.first, sizes[: batch.count], parent, block_tags, preempt=preempt
            ):
                batch.add(Pin(tier, slots, pending=True))
        if len(batch.pins) > 1:
            blocks.damper.promoted(stored.slots, clock.now_s())

    async def _ask_backfill(self, drive: Tier, position: int, serving: TierRun[Tier]) -> bool:
        """Ask a drive's admission policy about blocks of a slower tier. Return True if that took a wait."""
        if drive not in self._backfills:
            self._backfills[drive] = Backfill(self, drive)
        return await self._backfills[drive].decide(position, serving.tier.blocks.sizes(serving.slots))

    async def _take_turn(self, turn: LoadTurn, position: int, serving: TierRun[Tier]) -> bool:
        """Return True if that may have taken a wait. To join another get's read needs no turn."""
        return serving.slots[0] not in self._joinable(serving.tier) and await turn.take(serving.tier, position)

    def _damped(self, plan: GetPlan[Tier]) -> GetPlan[Tier]:
        """Leave out the promotion of blocks that were promoted in vain several times. A request's is never left out."""
        blocks, slots = plan.serving.tier.blocks, plan.serving.slots
        if not (plan.promote_to or plan.backfill) or self.use is not None or blocks.damper.allows(slots, clock.now_s()):
            return plan
        blocks.counters.damped_promotions += len(slots)
        return plan._replace(promote_to=[], backfill=None)

    def _joinable(self, tier: Tier) -> dict[int, Read]:
        return self._reads.setdefault(tier, {})

    def _read_in_flight(self, batch: Batch, dest: Buffers | None) -> tuple[Read | None, int]:
        """Shrink a batch to blocks that one read has, or that none has. Return that read, and where in it they are."""
        joinable, slots = self._joinable(batch.pins[0].tier), batch.pins[0].slots
        read = joinable.get(slots[0])
        if read is None:
            if not joinable.keys().isdisjoint(slots):
                batch.shorten(next(count for count, slot in enumerate(slots) if slot in joinable))
            return None, 0
        # A caller who has lent memory waits for all that copy from it. None of those may be waiting for a GPU.
        if read.is_lent and (dest is None or dest.on_gpu):
            return None, 0
        at = read.slots.index(slots[0])
        pairs = list(zip(slots, read.slots[at:], strict=False))
        batch.shorten(next((count for count, (mine, theirs) in enumerate(pairs) if mine != theirs), len(pairs)))
        return read, at

    async def _begin_read(self, batch: Batch, sizes: Sequence[int], lent: Buffers | None) -> Read | None:
        """Read into the caller's memory if it is lent, else into room in host RAM, else into staging."""
        stored, *promoted = batch.pins
        self.flow.tapers = self._buffers is not None and not self.transfers.budget.turns_are_slow
        read = Read(self.transfers, batch.first, batch.count, self.flow)
        try:
            if lent is not None:
                read.dest, read.is_lent = lent, True
                read.cleanups.append(self.begin_loan())
            elif promoted and _memory(promoted[0]).lend():
                read.dest = _memory(promoted[0])
                read.pins.append(batch.pins.pop(1))
            else:
                read.dest = await read.stage(stored.tier, sizes, self.flow, read=True, wait=False)
                if read.dest is None and not self.waits_when_busy:
                    if not await self.stage(read, stored.tier, sizes, read=True):
                        return None
                    read.dest = read.staged
            read.pins.insert(0, Pin(stored.tier, stored.slots))
            read.begin(self._joinable(stored.tier), sizes, self._is_whole, self.chain.linked)
        finally:
            if read.task is None:
                read.release()
        return read

    def _join(self, read: Read, batch: Batch) -> None:
        read.join(batch)
        if self.flow.priority is Priority.WAITED and read.flow.priority is not Priority.WAITED:
            raise_priority(read.flow, [links.read for tier in self.tiers for links in tier.link_sets.values()])
        if self.chain.linked:
            self._is_whole = IsWhole()
            batch.cleanups.append(partial(self._is_whole.settle, False))

    def _offer(
        self, batch: Batch, read: Read, dest: Buffers, head_is_whole: IsWhole | None, *, needs_buffers: bool
    ) -> DirectDelivery | None:
        """Let a read that this batch has begun deliver the blocks, if the caller's memory is on the host."""
        if self._layered is not None or (places := places_of(dest)) is None:
            return None
        claim = (lambda: False) if needs_buffers or batch.pins[1:] else read.claim
        read.delivery = direct = DirectDelivery(places, dest, head_is_whole, self._is_whole, self.begin_loan, claim)
        batch.cleanups.append(direct.withdraw)
        return direct

    async def _move(self, batch: Batch, path: _Path, head_is_whole: IsWhole | None, is_whole: IsWhole | None) -> None:
        """The batch's task: wait for its blocks, then promote and deliver those that count."""
        read, at, dest, backfill, direct = path
        faults: Faults = {}
        if read is None:
            arrived: Buffers | None = _memory(batch.pins[0])
        else:
            faults = {p - at: reason for p, reason in (await read.arrival()).items() if at <= p < at + batch.count}
            arrived = read.dest and read.dest.cut(at, at + batch.count)
        if head_is_whole is not None and not await asyncio.shield(head_is_whole):
            faults = dict.fromkeys(range(batch.count), Reason.MISS)
        elif self.chain.linked:
            faults = from_first(faults, batch.count)
        if is_whole is not None and is_whole is not head_is_whole:
            is_whole.settle(not faults)
        if arrived is not None and (spans := _faultless(batch.count, faults)):
            done = direct.count if direct else 0
            spans = [(max(start, done), stop) for start, stop in spans if stop > done]
            if spans or batch.pins[1:]:
                await self._deliver(batch, arrived, dest, spans, faults)
        batch.land(faults)
        if read and backfill and arrived is not None:
            filler, room = backfill
            await filler.write(batch, room, _promoted_copy(batch, read, at), arrived)
        batch.release()

    async def _deliver(
        self, batch: Batch, arrived: Buffers, dest: Buffers | None, spans: list[tuple[int, int]], faults: Faults
    ) -> None:
        copy = self.transfers.copier.copy
        for pin in batch.pins[1:]:
            promoted = _memory(pin)
            await copy(arrived, promoted, self.flow)
            pin.commit(faults)
            if dest is not None and dest.on_gpu:  # copy on from the fastest tier, so that the bytes cross the bus once
                arrived = promoted
        if dest is not None:
            with self.loan():
                for start, stop in spans:
                    if self._layered is not None:
                        await dest.ready()
                        keys = self.chain.keys[batch.first + start : batch.first + stop]
                        if self._layered.hold(self.tiers.roles.memory, batch.first + start, keys, dest):
                            continue
                    await copy(arrived.cut(start, stop), dest.cut(start, stop), self.flow)


def _check_sizes(position: int, serving: TierRun[Tier], dest: Buffers) -> None:
    if (sizes := serving.tier.blocks.sizes(serving.slots)) == dest.sizes:
        return
    for at, (held_bytes, size_bytes) in enumerate(zip(sizes, dest.sizes, strict=True), position):
        if held_bytes != size_bytes:
            raise KVTierError(
                f"The block under keys[{at}] has {held_bytes} bytes, but its buffer has {size_bytes}. "
                "Pass a buffer of the size that was put, or give each layout a namespace of its own."
            )


def _distinct_count(slots: Sequence[int]) -> int:
    """Return how many slots come before the first that repeats an earlier one."""
    seen: set[int] = set()
    for slot in slots:
        if slot in seen:
            break
        seen.add(slot)
    return len(seen)


def _promoted_copy(batch: Batch, read: Read, at: int) -> Pin | None:
    """Return the copy in memory that a batch or its read has made of its blocks, if there is one."""
    return next(iter((read.pins[1:] if not at and not read.faults else []) + batch.pins[1:]), None)


def _memory(pin: Pin) -> Buffers:
    buffers = pin.tier.memory(pin.slots)
    assert buffers is not None
    return buffers


def _faultless(count: int, faults: Faults) -> list[tuple[int, int]]:
    """Return the (start, stop) of each span of the first `count` blocks that has no fault."""
    if not faults:
        return [(0, count)] if count > 0 else []
    spans, start = [], 0
    for stop in (*sorted(position for position in faults if position < count), count):
        if stop > start:
            spans.append((start, stop))
        start = stop + 1
    return spans

"""A put: the caller's `source` goes to the fastest tier that has room, and from there down in the background.

- A put walks its chain from the root, so slower tiers also get the ancestors that they lack. It skips the parts of a
  long prefix that an earlier put has seen in place.
- A key that a local tier holds is never written from the caller's buffers. The first writer wins.
- Room is allocated in all tiers before a batch starts, so a block that is reported as stored is on its way to each
  tier that admitted it. If one of them then goes without it, the next flush fails.
"""

import asyncio
import math
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext

from kvtier.columns import lacking
from kvtier.engine.calls.args import CallArgs, Outcome, PutHints
from kvtier.engine.calls.batch import Batch
from kvtier.engine.calls.call import Call, Runs
from kvtier.engine.calls.prefixes import MIN_NOTED_BLOCKS, HeldPrefix, PrefixNotes
from kvtier.engine.calls.transfers import Transfers
from kvtier.engine.calls.write_back import WriteBack
from kvtier.engine.expiry import Expiry
from kvtier.engine.purges import Purges
from kvtier.errors import Reason
from kvtier.index.block_index import STORED
from kvtier.index.history import MissCause
from kvtier.index.tags import BlockTags
from kvtier.keys import Origin, Phase
from kvtier.memory.buffers import Buffers
from kvtier.policy.tiering import ChainAllocator, PutAction, PutPlan, TierRun, lacking_below, plan_put, shortened
from kvtier.settings import Settings
from kvtier.tiers.admission import Admission, PutInfo
from kvtier.tiers.base import Pin, Purpose, Tier
from kvtier.tiers.stack import TierStack
from kvtier.transfer.flow import Flow, Priority

_Refusals = dict[Tier, MissCause]

_REASONS = {
    MissCause.SHORT_PREFIX: Reason.NOT_ADMITTED,
    MissCause.DECODE: Reason.NOT_ADMITTED,
    MissCause.WRITE_BUDGET: Reason.WRITE_BUDGET,
    MissCause.WRITE_BURST: Reason.WRITE_BUDGET,
    MissCause.BUSY: Reason.BUSY,
    MissCause.OUT_OF_SERVICE: Reason.IO_ERROR,
    MissCause.IO_ERROR: Reason.IO_ERROR,
    MissCause.FULL: Reason.FULL,
}


class Put(Call):
    """A batch's first pin is on the tier that has its blocks or gets them first. The others are for its write-back."""

    depth = 2  # copy, then write and checksum at once

    def __init__(
        self,
        settings: Settings,
        tiers: TierStack,
        transfers: Transfers,
        purges: Purges,
        expiry: Expiry,
        notes: PrefixNotes,
        args: CallArgs,
        flow: Flow,
        hints: PutHints,
    ) -> None:
        super().__init__(settings, tiers, transfers, purges, expiry, args, flow)
        chain = args.chain
        self._hints, self._born_ns = hints, expiry.now_ns()
        known_blocks = max(len(chain.keys), hints.prompt_blocks) if chain.linked else hints.prompt_blocks or math.inf
        whole_blocks = math.inf if hints.more else known_blocks
        self._info = PutInfo(
            settings, tiers.roles, chain.linked, whole_blocks, hints.decode_from, args.timeout_s, chain=chain
        )
        self._admissions: dict[Tier, Admission] = {}
        self._prefix: HeldPrefix | None = None
        if chain.linked and len(chain.keys) > MIN_NOTED_BLOCKS and not hints.ram_only:
            self._prefix = HeldPrefix(tiers, notes, chain.keys, args.first)
        self._allocator = ChainAllocator(chain, self._prefix.noted_head if self._prefix and args.first else None)
        self._has_refreshed = hints.ram_only or not (chain.shard or tiers.roles.drives)
        self._after_remote = False  # whether the chain goes on from a block that only remote tiers have
        self._first_refusals: _Refusals = {}
        self._dropped: list[range] = []  # positions that a persistent tier admitted, and then could not take
        self._checked_to = 0  # the end of the latest blocks that were read back

    async def look_up(self, timeout_s: float | None) -> None:
        remote = [] if self._hints.ram_only else self.tiers.roles.remote
        for tier in remote:
            if self.first or not (admission := self._admission(tier)) or admission.refusal is None:
                keys = self.chain.keys[self._prefix.noted_head(tier) if self._prefix else 0 :]
                await tier.look_up(keys, Purpose.PUT, timeout_s and timeout_s / len(remote), linked=True)

    def survey(self, position: int) -> Runs:
        """A batch has blocks of one phase only."""
        runs, decode_from = super().survey(position), self._hints.decode_from or 0
        if position < decode_from < position + len(runs[0].slots):
            runs = shortened(runs, decode_from - position)
        return [run for run in runs if run.tier in self.tiers.roles.memory] if self._hints.ram_only else runs

    async def advance(self, position: int) -> int:
        # Another process may have stored the blocks, or written over some that this one's index still has.
        if not self._has_refreshed:
            self._has_refreshed = True
            if await self.tiers.refresh():
                return 0
        if self._prefix and position < self.first and (skipped := self._skip_held(self._prefix, position)):
            return skipped
        runs = self.survey(position)
        count = len(runs[0].slots)
        # Blocks that a crash may have torn are read back, if the caller has the bytes with which to mend them.
        passed = max(self.first, self._checked_to, position) - position
        for tier, state, slots in runs:
            if state == STORED and (unchecked := tier.unchecked(slots[passed:count])):
                if not (count := slots.index(unchecked[0], passed)):
                    return await self._read_back(position, tier, slots)
                runs = shortened(runs, count)
        plan = plan_put(runs, has_bytes=position >= self.first, after_remote=self._after_remote)
        match plan.action:
            case PutAction.WRITE:
                return await self._write(position, count, plan)
            case PutAction.COPY_DOWN:
                assert plan.held is not None
                return await self._copy_down(position, plan.held, plan)
            case PutAction.SKIP_REMOTE:
                self._after_remote = self.chain.linked
                return count
            case PutAction.WAIT:
                return 0 if await self.wait_for_room() else self._decline(position, count, Reason.BUSY)
            case PutAction.MISSING_PREFIX:
                return self._decline(position, count, Reason.MISSING_PREFIX)

    def outcome(self, reached: int) -> Outcome:
        """Look at the tiers again, since other puts may have evicted some of what this one stored."""
        keys, first, expired_ns = self.chain.keys, self.first, self.expiry.due_ns()
        if self.chain.linked:
            if self._prefix and not expired_ns:
                self._prefix.save(end := self._prefix.look_up(self.limit))
            else:
                end = self.tiers.held_until(keys[: self.limit], 0, expired_ns)
            if end < self.limit:
                self.fall_short(end, Reason.FULL)
            if self.use is not None:
                self.use.counted = max(self.use.counted, end)
            self.transfers.lost_puts += any(dropped.start < end for dropped in self._dropped)
            return Outcome([True] * (end - first) + [False] * (len(keys) - max(end, first)), self.reason, end)
        each = [at < reached and self.tiers.held_until((key,), 0, expired_ns) > 0 for at, key in enumerate(keys)]
        for batch in self.batches:
            for position in batch.faults or ():
                each[batch.first + position] = False
        self.transfers.lost_puts += any(each[position] for dropped in self._dropped for position in dropped)
        return Outcome(each, None if all(each) else self.reason or Reason.FULL)

    def _admission(self, tier: Tier) -> Admission | None:
        """Return a persistent tier's admission policy. It is made late, since a purge may first replace the tier."""
        if tier not in self._admissions and tier in self.tiers.roles.persistent:
            self._admissions[tier] = tier.admission(self._info)
        return self._admissions.get(tier)

    def _skip_held(self, prefix: HeldPrefix, start: int) -> int:
        """Return how many blocks of the prefix, from `start` on, are held and need no copy to a slower tier."""
        position, roles = start, self.tiers.roles
        held = prefix.look_up(self.first)
        while position < held:
            having, stop = prefix.next_stretch(position)
            without = lacking_below(self.tiers.all, having, after_remote=self._after_remote)
            if any(tier not in self._first_refusals for tier in without):
                break
            position = min(stop, held)
            self._after_remote |= having[0] in roles.remote
            for tier in having:
                if tier in roles.persistent:  # to revive the last block revives its ancestors too
                    self._revive(tier, [tier.blocks.table.find(self.chain.keys[position - 1])], position - 1)
        return position - start

    def _revive(self, tier: Tier, slots: list[int], position: int) -> None:
        """Have a tier keep the blocks from `position` on, which it may have evicted and can still read."""
        if lacking(tier.blocks.live, slots):
            tier.blocks.revive(slots)
            tier.share_use(self.chain, position, position + len(slots), is_hit=False)

    async def _read_back(self, position: int, tier: Tier, slots: list[int]) -> int:
        """Read a tier's unchecked blocks. It removes those that are torn, and the put then writes them again."""

        async def read(batch: Batch) -> None:
            assert batch.staged is not None
            await tier.read(batch.pins[0].slots, batch.staged, self.flow)
            batch.land({})
            batch.release()

        count = self.one_batch(tier.blocks.sizes(slots))
        with self.planning(position, count) as batch:
            batch.add(Pin(tier, unchecked := tier.unchecked(slots[:count])))
            if not await self.stage(batch, tier, tier.blocks.sizes(unchecked), read=True):
                return self._decline(position, count, Reason.BUSY)
            await asyncio.wait([reading := batch.start(read(batch))])
        if not reading.cancelled():
            reading.result()
        self._checked_to = position + count
        return 0

    async def _write(self, position: int, count: int, plan: PutPlan[Tier]) -> int:
        """Launch a batch of blocks that no local tier has."""
        source = self.buffers(position, count)
        with self.planning(position, count) as batch:
            refusals = await self._allocate(batch, plan.targets, source.sizes)
            if refusals is None:
                return 0
            if not batch.pins and plan.held is None:
                return self._refuse(batch, refusals, source.sizes)
            self._count_refusals(batch, refusals)
            if not batch.pins:  # a remote tier has the blocks, so they count as stored
                return batch.count
            source, fastest = source.cut(0, batch.count), batch.pins[0].tier
            if not fastest.accepts(source):
                if lent := self.lend(source):
                    source = lent
                elif not await self.stage(batch, fastest, source.sizes, read=False):
                    self._count_refusals(batch, {fastest: MissCause.BUSY}, to_the_end=self.chain.linked)
                    return self._decline(position, batch.count, Reason.BUSY)
            self.transfers.note_write(self.launch(batch, sum(source.sizes), self._move(batch, source)))
            return batch.count

    async def _copy_down(self, position: int, held: TierRun[Tier], plan: PutPlan[Tier]) -> int:
        """Start a write-back of stored blocks to the slower tiers that lack them."""
        for tier, _, slots in plan.revive:
            self._revive(tier, slots, position)
        if not plan.targets:
            return len(held.slots)
        sizes = held.tier.blocks.sizes(held.slots)
        count = self.one_batch(sizes)
        with self.planning(position, count) as batch:
            batch.add(Pin(held.tier, held.slots[:count]))
            if (refusals := await self._allocate(batch, plan.targets, sizes[:count])) is None:
                return 0
            self._count_refusals(batch, refusals)
            if len(batch.pins) > 1:
                self._write_back(batch).start()
            return batch.count

    async def _allocate(self, batch: Batch, targets: list[Tier], sizes: Sequence[int]) -> _Refusals | None:
        """Allocate room for a batch in each target. Return why some refuse it, or None after a wait."""
        admissions, refusals, is_short_of_room = {tier: self._admission(tier) for tier in targets}, _Refusals(), False
        for tier in targets:
            if (admission := admissions[tier]) and await admission.decide(batch.first, sizes):
                return None
        parent = self.chain.parent(batch.first)
        if batch.pins:  # a copy is as old as the block that it is made from
            block_tags = batch.pins[0].tier.blocks.tags.read(batch.pins[0].slots, self.expiry.now_ns())
        else:
            block_tags = BlockTags.new(self.chain, batch.first, batch.count, self._born_ns, self.expiry.life_cs)
        for tier in targets:
            if (admission := admissions[tier]) and admission.refusal is not None:
                refusals[tier] = admission.refusal
                continue
            count = min(admission.affordable(sizes), batch.count) if admission else batch.count
            preempt = self.tiers.may_preempt(tier)
            if slots := self._allocator.allocate(tier, batch.first, sizes[:count], parent, block_tags, preempt=preempt):
                batch.add(Pin(tier, slots, pending=True))
            elif self._allocator.room_will_come(tier, batch.first, sizes[0]):
                refusals[tier], is_short_of_room = MissCause.BUSY, True
                if self.may_wait:
                    break  # room in the slower tiers would only be given back
            else:
                refusals[tier] = MissCause.FULL
        if is_short_of_room:
            if await self._wait_behind_write_backs(batch):
                return None
            if batch.pins and batch.pins[0].tier.staging:  # with no RAM in front, the caller would wait for I/O
                refusals[batch.pins[0].tier] = MissCause.BUSY
                batch.release()
        for pin in batch.pins:
            if (admission := admissions.get(pin.tier)) and (settle := admission.admit(sizes[: batch.count])):
                batch.cleanups.append(settle)
        return refusals

    async def _wait_behind_write_backs(self, batch: Batch) -> bool:
        """Wait for room. If write-backs to a drive have taken it, the wait counts as saturation of its link."""
        with ExitStack() as waits:
            for tier in self.tiers.roles.drives if self.flow.priority is Priority.WAITED else ():
                for links in tier.link_sets.values() if tier.blocks.pending_bytes else ():
                    waits.enter_context(links.write.awaited())
            return await self.wait_for_room(batch)

    def _refuse(self, batch: Batch, refusals: _Refusals, sizes: Sequence[int]) -> int:
        """Give up on a batch that no tier takes."""
        causes = list(refusals.values()) or [MissCause.FULL]
        if MissCause.FULL in causes:  # a smaller block may still fit
            batch.shorten(next((at for at, size_bytes in enumerate(sizes) if size_bytes < sizes[0]), batch.count))
        self._count_refusals(batch, refusals, to_the_end=self.chain.linked)
        return self._decline(
            batch.first, batch.count, _REASONS[MissCause.BUSY if MissCause.BUSY in causes else causes[0]]
        )

    def _decline(self, position: int, count: int, reason: Reason) -> int:
        self.fall_short(position, reason)
        return count

    def _count_refusals(self, batch: Batch, refusals: _Refusals, *, to_the_end: bool = False) -> None:
        """Record that these tiers go without a batch's blocks, or without all the rest of the chain."""
        for tier, cause in refusals.items():
            # A block whose parent was discarded or refused finds no room either. The parent's cause is the real one.
            if cause is MissCause.FULL and tier not in self._first_refusals and self._lost_parent(tier, batch.first):
                cause = MissCause.DISCARDED
            cause = self._first_refusals.setdefault(tier, cause) if self.chain.linked else cause
            if cause is MissCause.DISCARDED:  # the caller asked for that, so no write was lost
                continue
            keys = self.chain.keys[batch.first : None if to_the_end else batch.first + batch.count]
            name, counters = cause.name.lower(), tier.blocks.counters
            counts = counters.dropped_writes if name in counters.dropped_writes else counters.declined_writes
            counts[name] += len(keys)
            if tier in self._admissions and counts is counters.dropped_writes:
                self.transfers.refused_blocks += len(keys)
                self._dropped.append(range(batch.first, batch.first + len(keys)))
            tier.blocks.history.note_keys(keys, cause)

    def _lost_parent(self, tier: Tier, position: int) -> bool:
        """Whether a discard has taken the block before this position out of a tier."""
        blocks, parent = tier.blocks, self.chain.parent(position)
        if not (blocks.counters.evictions["discarded"] and blocks.lacks(parent)):
            return False  # without a scan of the history
        return blocks.history.latest(parent) is MissCause.DISCARDED

    def _write_back(self, batch: Batch) -> WriteBack:
        decode_from = self._hints.decode_from
        phase: Phase = "decode" if decode_from is not None and batch.first >= decode_from else "prefill"
        origin = Origin(self.chain, batch.first, phase, self._hints.prompt_id)
        return WriteBack(self.transfers, batch, origin, self.epochs or {}, self.flow)

    async def _move(self, batch: Batch, source: Buffers) -> None:
        """The batch's task: write to the first tier while the caller waits, and then go on as a write-back."""
        write_back, staged = self._write_back(batch), batch.staged
        if staged is not None:
            staged = await write_back.fill(batch.pins[0].tier, staged, source, self.loan, self.flow)
        with nullcontext() if staged else self.loan():
            faults = await write_back.write(batch.pins[0], staged or source, self.flow)
        del source, staged  # the caller's buffers must not be kept alive for as long as the write-back takes
        batch.unstage()  # so that a slow tier does not keep another tier's staging
        was_cancelled = batch.faults is not None
        batch.land(faults)
        if len(faults) == batch.count:
            batch.release()
        elif faults:
            write_back.abandon()
        elif was_cancelled and len(batch.pins) > 1:
            # The blocks are visible now, so another put may report them as stored. A new task writes them back.
            self._write_back(batch.hand_over()).start()
        else:
            await write_back.run()

"""Appending a batch of blocks to the log: find room, write the payloads, then index them and queue their records.

- A block is indexed and recorded only after its payload has been written.
- The purge rules are checked after a segment's lock for writers is taken, and before a payload goes there. So a purge
  either has its blocks left out here, or waits for this batch and then erases them.
- A moved block's payload is durable before its record is written, since that record replaces a durable copy.
- If a payload may have been written without a record, the segment's free pages stop counting as clean.
"""

import os
from collections.abc import Callable, Sequence
from itertools import accumulate, repeat
from typing import NamedTuple

from kvtier.columns import pick, scatter
from kvtier.errors import Faults, Reason
from kvtier.keys import Key
from kvtier.memory.buffers import PAGE_BYTES, HostBuffers, Runs, padded_sizes
from kvtier.policy.extents import BatchPacker
from kvtier.tiers.ssd.format.records import MOVES, Entry, Records
from kvtier.tiers.ssd.format.superblock import RECLAIM_STREAM
from kvtier.tiers.ssd.index.extents import ExtentMap
from kvtier.tiers.ssd.log.committer import RecordCommitter
from kvtier.tiers.ssd.log.payloads import PayloadWrite, SsdPayloads
from kvtier.tiers.ssd.log.segment import OpenSegment
from kvtier.tiers.ssd.log.streams import StreamAllocator
from kvtier.tiers.ssd.sharing.path_watch import PathWatch
from kvtier.tiers.ssd.sharing.retention import branches_since, on_branches, purged_by_digest
from kvtier.tiers.ssd.sharing.rule_store import RuleStore
from kvtier.transfer.flow import Flow


class AppendBatch(NamedTuple):
    """Blocks to append, column by column."""

    slots: Sequence[int]
    keys: Sequence[Key]
    descriptions: Sequence[bytes]
    epoch: int
    """The latest purge rule that is known not to cover them."""
    moves: Sequence[int] = ()
    """For reclaim's copies: how often each has been moved, this time included."""
    checksums: Sequence[int] = ()
    """If they are not known yet, they are computed while the drive writes."""

    def pick(self, positions: Sequence[int]) -> "AppendBatch":
        slots, keys = [self.slots[p] for p in positions], [self.keys[p] for p in positions]
        moves = self.moves and [self.moves[p] for p in positions]
        checksums = self.checksums and [self.checksums[p] for p in positions]
        return AppendBatch(slots, keys, [self.descriptions[p] for p in positions], self.epoch, moves, checksums)


class _Purged(Exception):
    """A purge covers the blocks at these positions of a batch. No block of the batch has a record yet."""

    def __init__(self, positions: list[int]) -> None:
        self.positions = positions


class LogWriter:
    """Appends batches to some streams. Puts have one writer, and reclaim has another."""

    def __init__(
        self,
        streams: StreamAllocator,
        payloads: SsdPayloads,
        committer: RecordCommitter,
        extents: ExtentMap,
        rule_store: RuleStore,
        paths: PathWatch | None,
    ) -> None:
        self._streams, self._payloads, self._committer = streams, payloads, committer
        self._extents, self._rule_store, self._paths = extents, rule_store, paths

    async def append(
        self,
        stream: int,
        batch: AppendBatch,
        source: HostBuffers,
        flow: Flow,
        is_unchanged: Callable[[int], bool] | None = None,
    ) -> Faults:
        """Append blocks. With `is_unchanged`, a block is recorded only if its position passes that after the write."""
        faults: Faults = {}
        left, part, buffers = list(range(len(batch.slots))), batch, source
        while True:
            try:
                check = is_unchanged and (lambda position: is_unchanged(left[position]))
                failed = await self._append(stream, part, buffers, flow, check)
                return faults | {left[position]: reason for position, reason in failed.items()}
            except _Purged as purged:
                faults |= {left[position]: Reason.PURGED for position in purged.positions}
            if not (left := [position for position in left if position not in faults]):
                return faults
            part, buffers = batch.pick(left), source.pick(left)

    async def sync(self) -> bool:
        """Write the records that are queued now, and make all that was written durable."""
        await self._committer.drain()
        return await self._payloads.sync()

    def pause(self) -> None:
        """Give back this writer's segments and handles."""
        self._streams.pause()

    async def _append(
        self, stream: int, batch: AppendBatch, source: HostBuffers, flow: Flow, check: Callable[[int], bool] | None
    ) -> Faults:
        used: dict[int, OpenSegment] = {}
        unrecorded: list[OpenSegment] = []  # those that may hold a payload of this batch without its record
        packer, is_move = BatchPacker(padded_sizes(source.sizes)), stream == RECLAIM_STREAM
        try:
            why_no_room = await self._streams.allocate(stream, packer, used)
            count = len(runs := packer.blocks)
            write = PayloadWrite(self._payloads, batch.keys[:count], runs, source.cut(0, count), flow)
            write.checksums = list(batch.checksums[:count])
            # One segment after the other: on a handle, a segment starts only when the last one's payloads have landed.
            for opened in used.values():
                if await opened.started():
                    if not await self._check_rules(batch, is_move=is_move):
                        return dict.fromkeys(range(len(batch.slots)), Reason.IO_ERROR)
                    unrecorded.append(opened)
                    await write.send(opened.holds, opened.hint, opened.segment.handle)
                opened.landed(packer)
            if is_move and not await self._payloads.sync():
                return dict.fromkeys(range(len(batch.slots)), Reason.IO_ERROR)
            faults, checksums, kept = write.faults(), write.checksums, batch
            if faults or check is not None or count < len(batch.slots):
                good = [p for p in range(count) if p not in faults and (check is None or check(p))]
                kept, checksums, runs = batch.pick(good), [checksums[p] for p in good], [runs[p] for p in good]
            if runs:
                self._record(kept, checksums, runs, used)
            if len(runs) == count:
                unrecorded.clear()
            return faults | dict.fromkeys(range(count, len(batch.slots)), why_no_room)
        finally:
            for opened in unrecorded:
                self._committer.note_unrecorded_payload(opened)
            self._streams.release(packer, used)

    async def _check_rules(self, batch: AppendBatch, *, is_move: bool) -> bool:
        """Raise `_Purged` if a purge has covered some blocks since the batch began. Return False if that is unknown."""
        rule_store, extents = self._rule_store, self._extents
        if self._paths is not None and self._paths.has_changed():  # a new rule may have been posted on another board
            rule_store.invalidate()
        await rule_store.follow()
        rules = rule_store.rules
        # When this process applies a rule, the pending blocks that it covers lose their tags. So for a put, the tags
        # answer for the applied rules.
        known = batch.epoch if is_move else max(batch.epoch, rule_store.applied)
        if not rule_store.is_known or known < rules.floor:
            return False
        if batch.epoch < rules.epoch:
            found = Records.described(batch.descriptions)
            covered = purged_by_digest(found, rules) | on_branches(
                found, branches_since(rules, known), extents.lineage()
            )
            scopes = pick(extents.blocks.tags.scope, batch.slots)
            if purged := [position for position, scope in enumerate(scopes) if covered[position] or not scope]:
                raise _Purged(purged)
        return True

    def _record(self, batch: AppendBatch, checksums: list[int], runs: list[Runs], used: dict[int, OpenSegment]) -> None:
        extents = self._extents
        extents.place(batch.slots, runs, checksums, batch.descriptions)
        scatter(extents.moves, batch.slots, moves := batch.moves or [0] * len(batch.slots))
        entries: list[Entry] = list(zip(batch.descriptions, checksums, (own[0] for own in runs), repeat(0), moves))
        slots = list(batch.slots)
        # A block that spans segments gets a record for each extent, and a random id that ties them together.
        for position in reversed(range(len(slots))) if sum(map(len, runs)) > len(slots) else ():
            if len(own := runs[position]) > 1:
                pages = accumulate((length // PAGE_BYTES for _, length in own), initial=0)
                shared, copy = entries[position][:2], int.from_bytes(os.urandom(3)) * MOVES + moves[position]
                entries[position : position + 1] = [(*shared, run, next(pages), copy) for run in own]
                slots[position : position + 1] = [slots[position]] * len(own)
        for opened in used.values():  # in the order in which they were filled
            if count := opened.leading(entries):
                size_bytes = sum([extent[1] for _, _, extent, _, _ in entries[:count]])
                self._committer.append(opened, slots[:count], opened.records.extents(entries[:count]), size_bytes)
                del slots[:count], entries[:count]

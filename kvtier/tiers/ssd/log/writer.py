"""Appending blocks: each stream fills one open segment after another."""

import asyncio
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, repeat
from typing import NamedTuple

from kvtier.columns import pick, scatter
from kvtier.errors import Faults, Reason
from kvtier.io.drive import Drive
from kvtier.keys import Key
from kvtier.memory.buffers import PAGE_BYTES, HostBuffers, Runs, padded_sizes
from kvtier.policy.packing import BatchPacker
from kvtier.runtime.waiting import wait_uninterrupted
from kvtier.tiers.ssd.format.records import MOVES, SEAL_BYTES, Entry, Records
from kvtier.tiers.ssd.format.superblock import RECLAIM_STREAM
from kvtier.tiers.ssd.log.leases import POLL_S, Leases
from kvtier.tiers.ssd.log.payloads import PayloadWrite, SsdPayloads
from kvtier.tiers.ssd.log.segment import OpenSegment, Store
from kvtier.tiers.ssd.sharing.retention import branches_since, on_branches, purged_by_digest
from kvtier.transfer.flow import Flow

IDLE_S = 1.0
"""A stream that has not written for this long gives its segment back, so any number of writers can share."""
_TURN_S = 0.25


class AppendBatch(NamedTuple):
    """Blocks to append, column by column."""

    slots: Sequence[int]
    keys: Sequence[Key]
    descriptions: Sequence[bytes]
    epoch: int
    """The latest purge rule that is known not to cover them."""
    moves: Sequence[int] = ()
    """For reclaim's copies: how often each has been moved, this time included."""

    def pick(self, positions: Sequence[int]) -> "AppendBatch":
        slots, keys = [self.slots[p] for p in positions], [self.keys[p] for p in positions]
        moves = self.moves and [self.moves[p] for p in positions]
        return AppendBatch(slots, keys, [self.descriptions[p] for p in positions], self.epoch, moves)


class _Purged(Exception):
    """A purge covers the blocks at these positions of a batch, none of which has a record."""

    def __init__(self, positions: list[int]) -> None:
        self.positions = positions


@dataclass(slots=True)
class _Stream:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    open: OpenSegment | None = None
    leasing: asyncio.Task[None] | None = None
    idle: asyncio.TimerHandle | None = None
    turn_ends_s: float = 0.0
    gave_way: bool = False


class LogWriter:
    def __init__(self, store: Store, drive: Drive, payloads: SsdPayloads, leases: Leases) -> None:
        self._store, self._drive, self._payloads = store, drive, payloads
        self._leases = leases
        self._streams: dict[int, _Stream] = {}
        self._segments: dict[int, OpenSegment] = {}  # those that may have records on their way

    async def append(
        self,
        stream: int,
        batch: AppendBatch,
        source: HostBuffers,
        flow: Flow,
        still_live: Callable[[int], bool] | None = None,
    ) -> Faults:
        """Write blocks, then point the index at them and queue their records."""
        faults: Faults = {}
        left, part, buffers = list(range(len(batch.slots))), batch, source
        while True:
            try:
                live = still_live and (lambda position: still_live(left[position]))
                failed = await self._append(stream, part, buffers, flow, live)
                return faults | {left[position]: reason for position, reason in failed.items()}
            except _Purged as purged:
                faults |= {left[position]: Reason.PURGED for position in purged.positions}
            if not (left := [position for position in left if position not in faults]):
                return faults
            part, buffers = batch.pick(left), source.pick(left)

    async def sync(self) -> bool:
        """Write the records that are queued now, and make all that was written durable."""
        for _ in range(2):  # the write in flight, then the one that was queued behind it
            if committing := [s.committing for s in self._segments.values() if s.committing]:
                await asyncio.wait(committing)
        return not await wait_uninterrupted(self._drive.sync())

    def pause(self, stream: int) -> None:
        """Give a stream's segment and handle back now."""
        if stream in self._streams:
            self._retire(self._streams[stream])

    def close(self) -> None:
        for stream in self._streams.values():
            self._retire(stream)

    async def _append(
        self, stream: int, batch: AppendBatch, source: HostBuffers, flow: Flow, still_live: Callable[[int], bool] | None
    ) -> Faults:
        used: dict[int, OpenSegment] = {}
        untidy: list[OpenSegment] = []  # those that may hold a payload of this batch without its record
        writer = object()
        try:
            extents, why_no_more = await self._allocate(stream, source.sizes, used, writer)
            count = len(extents)
            write = PayloadWrite(self._payloads, batch.keys[:count], extents, source.cut(0, count), flow)
            # One segment after the other: on a handle, the next cannot begin until this one's payloads have landed.
            for segment in used.values():
                if await segment.begun():
                    if not await self._check_rules(batch, is_move=stream == RECLAIM_STREAM):
                        return dict.fromkeys(range(len(batch.slots)), Reason.IO_ERROR)
                    untidy.append(segment)
                    await write.send(segment.holds, segment.hint, segment.segment.handle)
                segment.landed(writer)
            # A later copy counts over an earlier one, so a power cut must not leave its record without its payload.
            if stream == RECLAIM_STREAM and await wait_uninterrupted(self._drive.sync()) != 0:
                return dict.fromkeys(range(len(batch.slots)), Reason.IO_ERROR)
            faults, checksums, kept = write.faults(), write.checksums, batch
            if faults or still_live is not None or count < len(batch.slots):
                sound = [p for p in range(count) if p not in faults and (still_live is None or still_live(p))]
                kept, checksums, extents = batch.pick(sound), [checksums[p] for p in sound], [extents[p] for p in sound]
            if extents:
                self._record(kept, checksums, extents, used)
            if len(extents) == count:
                untidy.clear()
            return faults | dict.fromkeys(range(count, len(batch.slots)), why_no_more)
        finally:
            for segment in untidy:
                segment.note_untidy()
            for number, segment in used.items():
                self._store.erase_lock.leave(number)
                segment.landed(writer)
                segment.release()

    async def _check_rules(self, batch: AppendBatch, *, is_move: bool) -> bool:
        """Ask after entering a segment, and before writing to it: a later purge then waits for these blocks.

        Raises `_Purged` if a purge has covered some since the batch began. Returns False if that cannot be told.
        """
        rule_store, index = self._store.retention.rule_store, self._store.index
        if self._store.paths is not None and self._store.paths.has_changed():  # the board may be the wrong one
            rule_store.invalidate()
        await rule_store.follow()
        rules = rule_store.rules
        # The blocks of a put lose their tags when this process carries out a rule that covers them.
        known = batch.epoch if is_move else max(batch.epoch, rule_store.applied)
        if not rule_store.is_known or known < rules.floor:
            return False
        if batch.epoch < rules.epoch:
            found = Records.described(batch.descriptions)
            void = purged_by_digest(found, rules) | on_branches(found, branches_since(rules, known), index.lineage())
            scopes = pick(index.blocks.tags.scope, batch.slots)
            if purged := [position for position, scope in enumerate(scopes) if void[position] or not scope]:
                raise _Purged(purged)
        return True

    async def _allocate(
        self, number: int, sizes: Sequence[int], used: dict[int, OpenSegment], writer: object
    ) -> tuple[list[Runs], Reason]:
        """Return the extents of the leading blocks that find room, and why no more do. Hold their segments."""
        stream = self._streams.get(number) or self._streams.setdefault(number, _Stream())
        packer = BatchPacker(padded_sizes(sizes))
        async with stream.turn:
            while not packer.is_done:
                while stream.open is None or not stream.open.has_room:  # streams that share one may fill it
                    # In a task of its own: a caller's cancel must not stop a lease half way.
                    stream.leasing = stream.leasing or self._store.tasks.spawn(self._lease(number, stream))
                    await asyncio.shield(stream.leasing)
                    if stream.open is None:
                        return packer.blocks, Reason.FULL
                    if stream.open.broken:  # going on would evict one segment after another
                        return packer.blocks, Reason.IO_ERROR
                if (at := stream.open.segment.number) not in used:
                    if not self._store.erase_lock.try_enter(at):
                        if not await self._store.erase_lock.wait(at):
                            self._retire(stream)
                        continue
                    used[at] = stream.open
                    stream.open.hold()
                stream.open.take(packer, writer)
            self._watch(stream)
            self._give_way(stream)
        return packer.blocks, Reason.FULL

    async def _lease(self, number: int, stream: _Stream) -> None:
        try:
            self._retire(stream)
            if stream.gave_way:
                await asyncio.sleep(3 * POLL_S)
            stream.open = await self._leases.acquire(number)
            stream.gave_way, stream.turn_ends_s = False, asyncio.get_running_loop().time() + _TURN_S
        finally:
            stream.leasing = None
        if stream.open is not None:
            self._segments = {n: s for n, s in self._segments.items() if n in self._store.locks.held}
            self._segments[stream.open.segment.number] = stream.open
            self._watch(stream)

    def _give_way(self, stream: _Stream) -> None:
        """With more writers than segments, each has one for a turn."""
        if (now_s := asyncio.get_running_loop().time()) > stream.turn_ends_s:
            stream.turn_ends_s, stream.gave_way = now_s + _TURN_S, self._leases.is_contended
            if stream.gave_way:
                self._retire(stream)

    def _watch(self, stream: _Stream) -> None:
        if stream.idle is not None:
            stream.idle.cancel()
        stream.idle = asyncio.get_running_loop().call_later(IDLE_S, self._retire_if_idle, stream)

    def _retire_if_idle(self, stream: _Stream) -> None:
        """A loop that stalls may run the timer between a lease and the writer who waits for it."""
        (self._watch if stream.turn.locked() else self._retire)(stream)

    def _retire(self, stream: _Stream) -> None:
        if stream.idle is not None:
            stream.idle.cancel()
        if stream.open is not None:
            stream.open.release()
        stream.open = stream.idle = None

    def _record(
        self, batch: AppendBatch, checksums: list[int], extents: list[Runs], used: dict[int, OpenSegment]
    ) -> None:
        index = self._store.index
        seals = [description[-SEAL_BYTES:] for description in batch.descriptions] if index.seals else ()
        index.place(batch.slots, extents, checksums, seals)
        scatter(index.moves, batch.slots, moves := batch.moves or [0] * len(batch.slots))
        entries: list[Entry] = list(zip(batch.descriptions, checksums, (runs[0] for runs in extents), repeat(0), moves))
        slots = list(batch.slots)
        for position in reversed(range(len(slots))) if sum(map(len, extents)) > len(slots) else ():
            if len(runs := extents[position]) > 1:
                pages = accumulate((length // PAGE_BYTES for _, length in runs), initial=0)
                shared, copy = entries[position][:2], int.from_bytes(os.urandom(3)) * MOVES + moves[position]
                entries[position : position + 1] = [(*shared, run, next(pages), copy) for run in runs]
                slots[position : position + 1] = [slots[position]] * len(runs)
        for segment in used.values():  # in the order in which they were filled
            if count := segment.leading(entries):
                size_bytes = sum([extent[1] for _, _, extent, _, _ in entries[:count]])
                segment.append(slots[:count], segment.records.extents(entries[:count]), size_bytes)
                del slots[:count], entries[:count]

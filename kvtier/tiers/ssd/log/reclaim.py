"""Emptying a segment ahead of need, by moving the blocks that the policy still wants."""

import asyncio
from collections.abc import Iterator
from itertools import compress

from kvtier.columns import pick
from kvtier.index.history import MissCause
from kvtier.keys import Key
from kvtier.memory.arena import Arena
from kvtier.memory.buffers import round_up
from kvtier.policy.reclaim import next_to_reclaim
from kvtier.tiers.ssd.format.records import MOVES, Record, Records, next_move
from kvtier.tiers.ssd.format.superblock import RECLAIM_STREAM
from kvtier.tiers.ssd.index.extents import Segment
from kvtier.tiers.ssd.log.leases import candidates, lock
from kvtier.tiers.ssd.log.payloads import SsdPayloads
from kvtier.tiers.ssd.log.segment import Store
from kvtier.tiers.ssd.log.writer import AppendBatch, LogWriter
from kvtier.transfer.flow import Flow, Priority

_BATCH_BYTES = 4 << 20


class Reclaimer:
    """The segment is not erased: its other blocks stay readable until somebody leases it."""

    def __init__(self, store: Store, payloads: SsdPayloads, log: LogWriter) -> None:
        self.rewritten_bytes = 0
        self._store, self._payloads, self._log = store, payloads, log
        self._flow = Flow(Priority.RECLAIM, store.layout.segment_bytes)
        self._running: asyncio.Task[bool] | None = None
        self._moved: list[Key] = []  # out of the segment that is being emptied

    def clean(self) -> asyncio.Future[bool]:
        """Start on one segment, unless that is under way. The result tells whether it was emptied."""
        if self._running is None or self._running.done():
            self._running = self._store.tasks.spawn(self._clean_one())
        return asyncio.shield(self._running)

    async def _clean_one(self) -> bool:
        store = self._store
        if store.releasing:  # those segments are about to be candidates
            await asyncio.wait(store.releasing)
        async with store.tailer.busy:
            await store.tailer.follow()
            if store.index.evict_idle(lambda: candidates(store)):
                return True
            number = next_to_reclaim(candidates(store), store.layout.segment_bytes)
            if number is None or not lock(store, victim := store.index.segments[number]):
                return False
        scanned, counters = list[Records](), store.index.blocks.counters
        io_errors = counters.io_errors
        self._moved.clear()
        try:
            async for found in store.pages.scan(victim.number, victim.lease):
                scanned.append(found)
                epoch = store.retention.rule_store.rules.epoch
                dead = store.retention.dead(found, store.retention.namespaces, store.index.lineage())
                for batch in self._batches(victim, found.pick(~dead)):
                    if not await self._move_if_paid(victim, batch, epoch):
                        return False
            if victim.live_bytes and store.retention.rule_store.pages.shortest_cs:
                await store.tailer.recheck(victim, MissCause.EXPIRED)  # by the time to live of another model's process
            return not victim.live_bytes
        finally:
            try:
                # A flushed block stays durable: its new copy is, before anyone may write over the old.
                await self._log.sync()
                if counters.io_errors > io_errors:
                    self._take_back(victim, scanned)
            finally:
                self._log.pause(RECLAIM_STREAM)  # so that other processes can fill the same segment
                store.locks.unlock(victim.number)

    def _take_back(self, victim: Segment, scanned: list[Records]) -> None:
        """If the drive refused the record of a block's new copy, its old one counts again."""
        index = self._store.index
        lost = {key for key in self._moved if not index.blocks.state[index.blocks.table.find(key)]}
        for found in scanned:
            if rows := [row for row, key in enumerate(found["key"].tolist()) if key in lost]:
                index.adopt(victim, found.pick(rows))
        index.adopt_undecided()

    def _batches(self, victim: Segment, found: Records) -> Iterator[dict[int, Record]]:
        """Yield wanted blocks by slot. Each batch is chosen only when its turn has come."""
        index, blocks = self._store.index, self._store.index.blocks
        batch: dict[int, Record] = {}
        batch_bytes = 0
        live = pick(blocks.live, blocks.table.find_all(found["key"].tolist()))
        for record in found.pick(list(compress(range(len(found)), live))).each():
            slot = blocks.table.find(record.key)
            if blocks.live[slot] and self._is_of(record, slot) and index.residents(victim, [slot]):
                batch[slot] = record
                batch_bytes += record.size_bytes
            if batch_bytes >= _BATCH_BYTES:
                yield batch
                batch, batch_bytes = {}, 0
        if batch:
            yield batch

    def _is_of(self, record: Record, slot: int) -> bool:
        """A block that was purged or has expired may have been put again, with the same bytes."""
        index = self._store.index
        known = index.checksum[slot], index.blocks.tags.born_ns[slot], index.moves[slot]
        return known == (record.checksum, record.born_ns, record.copy % MOVES)

    async def _move_if_paid(self, victim: Segment, batch: dict[int, Record], epoch: int) -> bool:
        """Moving part of a segment frees nothing, so the write budget must have room for all that is left."""
        if (ledger := self._store.ledger) is None:
            return await self._move(batch, epoch)
        size_bytes = sum(round_up(record.size_bytes) for record in batch.values())
        if not await ledger.secure(max(victim.live_bytes, size_bytes)):
            return False
        find, end = self._store.index.blocks.table.find, ledger.set_aside(size_bytes)
        try:  # unless they left during the wait
            return all(find(record.key) == slot for slot, record in batch.items()) and await self._move(batch, epoch)
        finally:
            end()

    async def _move(self, batch: dict[int, Record], epoch: int) -> bool:
        index, slots = self._store.index, list(batch)
        sizes = [record.size_bytes for record in batch.values()]
        # Not from the staging pool: writers that wait for this segment may be holding all of it.
        buffers = Arena(sum(map(round_up, sizes))).take(sizes)
        index.blocks.pin(slots)
        try:
            faults = await self._payloads.read(slots, buffers, self._flow, None)
            if faults:
                faults = await self._payloads.read_again(slots, buffers, self._flow, None, faults)
            index.drop_failed(slots, faults)
            sound = [position for position in range(len(slots)) if position not in faults]
            moving = [slots[position] for position in sound]
            records = [batch[slot] for slot in moving]

            def unchanged(position: int) -> bool:
                slot = moving[position]
                return all(index.placed([slot])) and self._is_of(records[position], slot)

            source = buffers.pick(sound)
            keys, descriptions = [record.key for record in records], [record.description() for record in records]
            copies = AppendBatch(moving, keys, descriptions, epoch, [next_move(record.copy) for record in records])
            failed = await self._log.append(RECLAIM_STREAM, copies, source, self._flow, unchanged)
            self._moved += [key for p, key in enumerate(keys) if p not in failed]
            moved_bytes = sum(size for p, size in enumerate(source.sizes) if p not in failed)
            self.rewritten_bytes += moved_bytes
            index.blocks.note_rewritten(moved_bytes)
            return not failed
        finally:
            index.blocks.unpin(slots)

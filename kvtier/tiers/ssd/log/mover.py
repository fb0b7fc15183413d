"""Rewriting live blocks into reclaim's stream, a batch at a time and within the write budget."""

from collections.abc import Iterator
from itertools import compress

from kvtier.columns import pick
from kvtier.keys import Key
from kvtier.memory.arena import Arena
from kvtier.memory.buffers import round_up
from kvtier.tiers.ssd.format.records import MOVES, Record, Records, next_move
from kvtier.tiers.ssd.format.superblock import RECLAIM_STREAM
from kvtier.tiers.ssd.index.extents import ExtentMap, Segment
from kvtier.tiers.ssd.log.reader import LogReader
from kvtier.tiers.ssd.log.writer import AppendBatch, LogWriter
from kvtier.tiers.ssd.sharing.ledger import BudgetLedger
from kvtier.transfer.flow import Flow, Priority

_BATCH_BYTES = 4 << 20


class BlockMover:
    """Copies blocks out of a segment that reclaim has locked. A copy keeps its bytes, checksum and description."""

    def __init__(self, extents: ExtentMap, reader: LogReader, log: LogWriter, ledger: BudgetLedger | None) -> None:
        self.log = log
        self.rewritten_bytes = 0
        self._extents, self._reader, self._ledger = extents, reader, ledger
        self._flow = Flow(Priority.RECLAIM, extents.layout.segment_bytes)

    async def move(self, victim: Segment, found: Records, epoch: int, moved: list[Key]) -> bool:
        """Move the live blocks among these records, and add their keys to `moved`. Return False if any had to stay.

        No purge rule up to `epoch` covers the records.
        """
        for batch in self._batches(victim, found):
            if not await self._move_within_budget(victim, batch, epoch, moved):
                return False
        return True

    def _batches(self, victim: Segment, found: Records) -> Iterator[dict[int, Record]]:
        """Yield live blocks by slot. Each batch is chosen only after the last has moved, so it is up to date."""
        extents, blocks = self._extents, self._extents.blocks
        batch: dict[int, Record] = {}
        batch_bytes = 0
        live = pick(blocks.live, blocks.table.find_all(found["key"].tolist()))
        for record in found.pick(list(compress(range(len(found)), live))).each():
            slot = blocks.table.find(record.key)
            if blocks.live[slot] and self._describes(record, slot) and extents.residents(victim, [slot]):
                batch[slot] = record
                batch_bytes += record.stored_bytes
            if batch_bytes >= _BATCH_BYTES:
                yield batch
                batch, batch_bytes = {}, 0
        if batch:
            yield batch

    def _describes(self, record: Record, slot: int) -> bool:
        """Whether the record is of the indexed copy. A purged or expired block may be put again with the same bytes."""
        extents = self._extents
        known = extents.checksum[slot], extents.blocks.tags.born_ns[slot], extents.moves[slot]
        return known == (record.checksum, record.born_ns, record.copy % MOVES)

    async def _move_within_budget(
        self, victim: Segment, batch: dict[int, Record], epoch: int, moved: list[Key]
    ) -> bool:
        """Moving part of a segment frees nothing, so the write budget must cover all that is left in it."""
        if (ledger := self._ledger) is None:
            return await self._move(batch, epoch, moved)
        size_bytes = sum(round_up(record.stored_bytes) for record in batch.values())
        if not await ledger.secure(max(victim.live_bytes, size_bytes)):
            return False
        find, end_reservation = self._extents.blocks.table.find, ledger.set_aside(size_bytes)
        try:
            are_still_here = all(find(record.key) == slot for slot, record in batch.items())
            return are_still_here and await self._move(batch, epoch, moved)
        finally:
            end_reservation()

    async def _move(self, batch: dict[int, Record], epoch: int, moved: list[Key]) -> bool:
        extents, slots = self._extents, list(batch)
        sizes = [record.stored_bytes for record in batch.values()]
        # The buffers are not from the staging pool, since writers that wait for this segment may hold all of that.
        buffers = Arena(sum(map(round_up, sizes))).take(sizes)
        extents.blocks.pin(slots)
        try:
            faults = await self._reader.read_to_move(slots, buffers, self._flow)
            intact = [position for position in range(len(slots)) if position not in faults]
            moving = [slots[position] for position in intact]
            records = [batch[slot] for slot in moving]

            def is_unchanged(position: int) -> bool:
                slot = moving[position]
                return bool(extents.offset_of(slot)) and self._describes(records[position], slot)

            source = buffers.pick(intact)
            keys, descriptions = [record.key for record in records], [record.description() for record in records]
            moves, checksums = [next_move(record.copy) for record in records], [record.checksum for record in records]
            copies = AppendBatch(moving, keys, descriptions, epoch, moves, checksums)
            failed = await self.log.append(RECLAIM_STREAM, copies, source, self._flow, is_unchanged)
            moved += [key for p, key in enumerate(keys) if p not in failed]
            moved_bytes = sum(size for p, size in enumerate(source.sizes) if p not in failed)
            self.rewritten_bytes += moved_bytes
            extents.blocks.note_rewritten(moved_bytes)
            return not failed
        finally:
            extents.blocks.unpin(slots)

"""Erasing a segment's purged and expired payloads, and whatever else lies in it without a record."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from kvtier.index.tags import NEVER
from kvtier.io.drive import Command
from kvtier.io.slices import Slices
from kvtier.memory.arena import Arena
from kvtier.memory.buffers import MEMORY, PAGE_BYTES, Run
from kvtier.runtime.waiting import wait_uninterrupted
from kvtier.runtime.workers import Workers
from kvtier.tiers.ssd.erase.plan import ErasePlan
from kvtier.tiers.ssd.format.records import EXTENT, Records
from kvtier.tiers.ssd.index import stale
from kvtier.tiers.ssd.index.pages import lease_of
from kvtier.tiers.ssd.log.payloads import SsdPayloads
from kvtier.tiers.ssd.log.segment import Store
from kvtier.transfer.flow import Flow, Priority

_BATCH_BYTES, _PIECE_BYTES, _BATCH_PIECES = 4 << 20, 1 << 20, 64
_MIN_FILE_DISCARD_BYTES = 1 << 20  # smaller ones would grow the file's extent tree beyond the room that it has
_IMAGE_ON_THE_LOOP_BYTES = 64 << 10

_DRIVE_FAILED = "its drive failed"
_WRITER_STAYED = "a process is stuck in a write to it"


T = TypeVar("T")


class _Look(NamedTuple):
    """What a segment's index pages showed."""

    lease: int
    records: int
    covered_pages: int
    was_clean: bool
    kept: Records
    """The extents that stay."""
    erase_plan: ErasePlan


class SegmentEraser:
    def __init__(self, store: Store, payloads: SsdPayloads, cpu: Workers, timeout_s: float) -> None:
        self.discards = self.discards_to_zeros = False
        """Whether to deallocate first, and whether what was deallocated is sure to read as zeros."""
        self.erased_bytes = self.steps = 0
        self.namespaces: set[bytes] = set()
        """Those in which this process's time to live erases blocks that were put with a longer one."""
        self._store, self._payloads, self._cpu, self._timeout_s = store, payloads, cpu, timeout_s
        self._flow = Flow(Priority.BACKGROUND, store.layout.segment_bytes)

    async def erase(self, number: int) -> str | None:
        """Return why that failed, or None. The payloads are gone for good then, and their records after a sync."""
        store = self._store
        segment, began_ns = store.index.segments[number], store.retention.ages.now_ns()
        # These are worked out afresh from the segment's records. Whatever happens meanwhile adds to them.
        expires_ns, segment.expires_ns, notes, segment.leftovers = (
            segment.expires_ns,
            NEVER,
            segment.leftovers,
            bytearray(),
        )
        store.pages.doubtful.discard(number)
        is_done = False
        try:
            look = await self._look(number)
            if look is not None and (look.erase_plan.ranges or look.erase_plan.rows):
                async with store.erase_lock.exclusive(number, self._timeout_s) as exclusive:
                    if not exclusive:
                        return _WRITER_STAYED
                    if (look := await self._look(number)) is None or not await self._remove(number, look.erase_plan):
                        return _DRIVE_FAILED
                    if look.lease and not look.was_clean:
                        await store.tidiness.note_erased(number, look.records, look.lease, look.covered_pages)
            if look is None:
                return _DRIVE_FAILED
            expires_ns = int(store.retention.expires_ns(look.kept, self.namespaces).min(initial=NEVER))
            notes = bytearray(stale.of_records(store.index.unindexed(number, look.kept)))
            if (look.lease, look.records) == (segment.lease, segment.records):
                segment.covered_pages = look.covered_pages
            segment.tidied_ns, is_done = began_ns, look.lease == segment.lease
            return None
        finally:
            segment.expires_ns = min(segment.expires_ns, expires_ns)
            segment.leftovers += notes
            if not is_done:
                store.pages.doubtful.add(number)

    async def wait_for_writer(self, number: int) -> str | None:
        """Wait until all that is on its way to a segment has a record, or has failed. Return why not, or None."""
        async with self._store.erase_lock.exclusive(number, self._timeout_s) as exclusive:
            self.steps += 1
            return None if exclusive else _WRITER_STAYED

    async def _look(self, number: int) -> _Look | None:
        store = self._store
        if (image := await store.pages.image(number)) is None:
            return None

        async def compute(work: Callable[[], T]) -> T:
            return work() if len(image) <= _IMAGE_ON_THE_LOOP_BYTES else await self._cpu.run_uninterrupted(work)

        self.steps += 1
        found = await compute(lambda: store.pages.decode(number, image, 0))
        lease = lease_of(found).number
        found = found.pick(found["lease"] == lease)
        dead = (found["kind"] == EXTENT) & store.retention.dead(found, self.namespaces, store.index.lineage())
        kept, gone, covered_pages = found.pick(~dead), found.pick(dead), found.covered_pages()
        is_clean = store.tidiness.is_clean(number, lease, covered_pages)
        erase_plan = await compute(lambda: ErasePlan.of(store.layout, number, image, kept, gone, is_clean))
        return _Look(
            lease, int(found.positions.max(initial=-1)) + 1, covered_pages, is_clean, kept.extents(), erase_plan
        )

    async def _remove(self, number: int, erase_plan: ErasePlan) -> bool:
        store, left = self._store, erase_plan.ranges
        if self.discards:
            min_bytes = _MIN_FILE_DISCARD_BYTES if self.discards_to_zeros else 0
            commands = [Command(offset, [], length) for offset, length in left if length >= min_bytes]
            if commands:
                await wait_uninterrupted(store.drive.discard(commands))
            done = {command.offset for command in commands if command.complete and self.discards_to_zeros}
            left = [run for run in left if run[0] not in done]
        arena = Arena(2 * _BATCH_BYTES)
        for batch in _batches(left):
            if not await self._zero(batch, arena):
                return False
            self.steps += 1
        if await wait_uninterrupted(store.drive.sync()):
            return False
        self.erased_bytes += sum(length for _, length in erase_plan.ranges)
        return not erase_plan.rows or await store.pages.write(number, erase_plan.first_page, erase_plan.rows)

    async def _zero(self, pieces: list[Run], arena: Arena) -> bool:
        """Write zeros over those that do not read as zeros. The arena's second half is never written to."""
        payloads, reads, at = self._payloads, list[Command](), arena.address
        for offset, length in pieces:
            reads.append(Command(offset, [(at, length)], length))
            at += length
        await Slices(payloads.reads, payloads.drive.read, reads, arena, self._flow).wait()
        zeros = arena.address + _BATCH_BYTES
        writes = [Command(offset, [(zeros, length)], length) for read in reads for offset, length in _showing(read)]
        try:
            await Slices(payloads.writes, payloads.drive.write, writes, arena, self._flow).wait()
        finally:
            payloads.meter.count(sum(command.done_bytes for command in writes), 0)
            payloads.meter.note_errors(writes)
        return all(command.complete for command in writes)


def _showing(read: Command) -> list[Run]:
    """Return the pages that may hold something. The others may be holes, which a full disk has no room to fill."""
    address, length = read.runs[0]
    if not read.complete:
        return [(read.offset, length)]
    pages = np.frombuffer(MEMORY[address : address + length], np.uint64).reshape(length // PAGE_BYTES, -1)
    edges = np.flatnonzero(np.diff(pages.max(axis=1) > 0, prepend=False, append=False)) * PAGE_BYTES
    return [(read.offset + start, end - start) for start, end in edges.reshape(-1, 2).tolist()]


def _batches(ranges: list[Run]) -> Iterator[list[Run]]:
    batch: list[Run] = []
    batch_bytes = 0
    for offset, length in ranges:
        for start in range(offset, offset + length, _PIECE_BYTES):
            if batch_bytes + _PIECE_BYTES > _BATCH_BYTES or len(batch) == _BATCH_PIECES:
                yield batch
                batch, batch_bytes = [], 0
            batch.append((start, min(_PIECE_BYTES, offset + length - start)))
            batch_bytes += batch[-1][1]
    if batch:
        yield batch

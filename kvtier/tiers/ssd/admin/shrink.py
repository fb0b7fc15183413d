"""Choosing the blocks that a smaller store keeps, and moving them to where it will have them.

The drives are opened as a cache would open them, with one index. So the eviction policy chooses, and a prefix that
later blocks depend on outlasts them, on whichever drive those lie. The caller has every drive to itself.
"""

import asyncio
import io
import os
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import NamedTuple

from kvtier.columns import having
from kvtier.memory.buffers import PAGE_BYTES, Runs, round_up
from kvtier.memory.copier import Copier
from kvtier.policy.compression import Compression
from kvtier.policy.extents import BatchPacker
from kvtier.policy.reclaim import live_capacity_bytes
from kvtier.runtime.clock import AgeClock
from kvtier.settings import DriveSettings, Settings
from kvtier.tiers.catalog import ServedNames
from kvtier.tiers.ssd.admin.resize_contents import write_all
from kvtier.tiers.ssd.format.records import MOVES, Lease, Record, RecordWriter, index_image
from kvtier.tiers.ssd.format.superblock import RECLAIM_STREAM, Superblock
from kvtier.tiers.ssd.index.store_index import StoreIndex
from kvtier.tiers.ssd.log.payloads import drive_links
from kvtier.tiers.ssd.open_store import OpenStore, StoreContext
from kvtier.tiers.ssd.sharing.board import ChangeBoard
from kvtier.tiers.ssd.store.files import StoreFiles


class Shrinking(NamedTuple):
    """One drive of the store, and its layouts before and after."""

    path: Path
    file: io.FileIO
    open_board: Callable[[], ChangeBoard]
    old: Superblock
    new: Superblock
    draft_fd: int | None = None
    """A file of zeros to copy the blocks into. Without one, they move to the segments that the drive keeps."""


def keep_most_useful(drives: Sequence[Shrinking]) -> list[int]:
    """Do the work, and return for each drive how many of its blocks did not fit. No superblock is changed."""
    return asyncio.run(_keep_most_useful(drives))


async def _keep_most_useful(drives: Sequence[Shrinking]) -> list[int]:
    settings = Settings.model_construct()
    copier, never = Copier(settings.transfer), Compression("off", 1)
    index = StoreIndex([drive.old for drive in drives], settings.eviction, len(drives))
    context = StoreContext(settings, copier, never, AgeClock(), lambda: None, lambda _: asyncio.sleep(0), ServedNames())
    async with AsyncExitStack() as stack:
        stack.callback(copier.close, wait=True)
        stores = []
        for drive in drives:
            own = DriveSettings.model_construct(path=drive.path, io="threads", placement="none")
            files = StoreFiles(drive.old, io.FileIO(os.dup(drive.file.fileno()), "r+"), None, drive.open_board(), None)
            stores.append(store := OpenStore(own, files, index, drive_links(settings.transfer), context))
            stack.push_async_callback(store.close, idle=True)
            await store.read_rules()
            store.rule_store.is_behind = False
        await asyncio.gather(*(store.load(()) for store in stores))
        await index.order_by_age()
        before = [_live_count(store) for store in stores]
        rooms = [live_capacity_bytes(drive.new.segments, drive.new.segment_bytes) for drive in drives]
        while (excess_bytes := max(own.extents.live_bytes - room for own, room in zip(stores, rooms, strict=True))) > 0:
            index.blocks.evict_down_to(max(index.blocks.used_bytes - excess_bytes, 0))
        for drive, store in zip(drives, stores, strict=True):
            if drive.draft_fd is not None:
                await _copy_live_blocks(store, drive, drive.draft_fd)
            elif drive.new.segments < drive.old.segments:
                await store.reclaimer.vacate_from(drive.new.segments)
        return [count - _live_count(store) for count, store in zip(before, stores, strict=True)]


def _live_count(store: OpenStore) -> int:
    return len(having(store.extents.blocks.live, store.extents.placed_slots()))


async def _copy_live_blocks(store: OpenStore, drive: Shrinking, fd: int) -> None:
    """Copy them oldest first, since a cache that opens the store takes the later ones for the more recent."""
    extents, blocks = store.extents, store.extents.blocks
    with closing(_DraftLog(fd, drive.new, drive.file.fileno())) as draft:
        for segment in sorted((own for own in extents.segments if own.live_bytes), key=lambda own: own.lease):
            async for found in store.pages.scan(segment.number, segment.lease):
                for record in found.extents().each():
                    slot, offset = blocks.table.find(record.key), drive.old.data_offset(segment.number)
                    if blocks.live[slot] and extents.offset_of(slot) == offset + record.segment_page * PAGE_BYTES:
                        draft.append(record, extents.runs_of([slot]))


class _DraftLog:
    """Fills the segments of a new file one after the other."""

    def __init__(self, fd: int, layout: Superblock, source_fd: int) -> None:
        self._fd, self._layout, self._source_fd = fd, layout, source_fd
        self._number, self._at, self._end = -1, 0, 0
        self._encoded: list[bytes] = []

    def append(self, record: Record, runs: Runs) -> None:
        payload = memoryview(b"".join(os.pread(self._source_fd, length, offset) for offset, length in runs))
        packer, done_bytes = BatchPacker([round_up(record.stored_bytes)]), 0
        copy = int.from_bytes(os.urandom(3)) * MOVES + record.copy % MOVES
        while not packer.is_done:
            if self._at == self._end or len(self._encoded) == self._layout.records_per_segment:
                self._next_segment(record.lease)
            start, self._at = self._at, packer.fill(self._at, self._end, 1)[1]
            write_all(self._fd, payload[done_bytes : done_bytes + self._at - start], start)
            entry = record.description(), record.checksum, (start, self._at - start), done_bytes // PAGE_BYTES, copy
            self._encoded += self._records.extents([entry])
            done_bytes += self._at - start

    def close(self) -> None:
        if self._encoded:
            write_all(self._fd, index_image(self._encoded), self._layout.index_offset(self._number))

    def _next_segment(self, lease: int) -> None:
        self.close()
        layout, self._number = self._layout, self._number + 1
        assert self._number < layout.segments, "live blocks leave some segments free"
        self._at = layout.data_offset(self._number)
        self._end = self._at + layout.segment_bytes
        self._records = RecordWriter(layout.record_seed(self._number), self._at, Lease(lease, RECLAIM_STREAM))
        self._encoded = self._records.lease()

"""A drive's notes on reuse, in its header. They are only hints, so there is one copy, and the last writer wins."""

from collections.abc import Callable

from kvtier.io.drive import Command
from kvtier.io.health import MonitoredDrive
from kvtier.memory.buffers import PAGE_BYTES, aligned
from kvtier.runtime.waiting import wait_uninterrupted
from kvtier.runtime.workers import run_alone
from kvtier.tiers.ssd.format import reuse_notes
from kvtier.tiers.ssd.format.reuse_notes import ReuseNotes
from kvtier.tiers.ssd.format.superblock import NOTES_LOCK, SUPERBLOCK_OFFSETS, Superblock
from kvtier.tiers.ssd.sharing.ledger import BudgetLedger
from kvtier.tiers.ssd.sharing.locks import Locks


class NotesStore:
    """Reads and writes the notes."""

    def __init__(
        self,
        drive: MonitoredDrive,
        layout: Superblock,
        locks: Locks,
        count_written: Callable[[int], None],
        ledger: BudgetLedger | None,
        *,
        on_device: bool,
    ) -> None:
        self._drive, self._layout, self._locks = drive, layout, locks
        self._count_written, self._ledger = count_written, ledger
        self._offset, self._room_bytes = layout.notes_extent(on_device=on_device)

    async def read(self) -> ReuseNotes | None:
        buffer = aligned(self._room_bytes)
        await wait_uninterrupted(self._drive.read([Command.over(self._offset, buffer)], buffer))
        return reuse_notes.decode(self._layout, bytes(buffer))

    async def write(self, notes: ReuseNotes) -> bool:
        """Return False if the write budget is spent, or another process is writing its own notes."""
        if not len(notes.tips) and not notes.lessons:  # as under LRU: leave the notes of the other processes
            return True
        pages = await run_alone(notes.encode, self._layout, self._room_bytes)
        if not await self._is_still_ours():
            return False
        if self._ledger is not None and not await self._ledger.secure(len(pages), is_exact=True):
            return False
        if not self._locks.try_lock(NOTES_LOCK):
            return False
        try:
            buffer = aligned(len(pages))
            buffer[:] = pages
            self._count_written(len(pages))
            await wait_uninterrupted(self._drive.write([Command.over(self._offset, buffer)], buffer))
        finally:
            self._locks.unlock(NOTES_LOCK)
        return True

    async def _is_still_ours(self) -> bool:
        """A process that only reads must not write to a file that has been emptied or written over meanwhile."""
        page = aligned(PAGE_BYTES)
        await wait_uninterrupted(self._drive.read([Command.over(SUPERBLOCK_OFFSETS[0], page)], page))
        return self._layout.store_id in bytes(page)

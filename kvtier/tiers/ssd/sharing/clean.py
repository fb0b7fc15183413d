"""Knowing when the unused pages of a segment are *clean*, that is, hold no payload.

Pages that no record covers may hold the payloads of an earlier lease, or of a writer that failed or was killed, so a
purge has to erase them. To save every purge from erasing the same free room again, a segment's token on the board can
say that they are clean. Whatever is uncertain counts as dirty: after a reboot, with a new board, or when two processes
disagree on a segment's records.
"""

import os
import struct
from enum import IntEnum

from xxhash import xxh32_digest

from kvtier.runtime import clock
from kvtier.tiers.ssd.format.superblock import BOARD_ENTRY_BYTES, FIRST_CLEAN_WRITER_LOCK, FIRST_EPOCH_LOCK, Superblock
from kvtier.tiers.ssd.sharing.board import ChangeBoard
from kvtier.tiers.ssd.sharing.locks import Locks

_COUNT_BYTES = 4
_HASHED = struct.Struct("<16s Q Q B")


class SegmentState(IntEnum):
    """Whether the pages of a segment that no record covers may hold payloads."""

    DIRTY = 0
    CLEAN = 1
    OPEN = 2
    """Clean, apart from the present writer's writes in flight. That writer holds a lock until one of them fails."""


class CleanTracker:
    """Makes and reads the segments' tokens on the board, and holds the lock that an OPEN state depends on.

    A token is the segment's count of records, and then a hash of the boot, the lease, the covered pages and the state.
    """

    def __init__(self, layout: Superblock, board: ChangeBoard, locks: Locks) -> None:
        self._board, self._locks = board, locks
        self._is_tracked = layout.version > 1  # a writer of format 1 would not mark a segment that it begins to write

    def token(self, records: int, lease: int, covered_pages: int, state: SegmentState) -> bytes:
        is_dirty = state is SegmentState.DIRTY or not self._is_tracked
        suffix = os.urandom(BOARD_ENTRY_BYTES - _COUNT_BYTES) if is_dirty else _state_hash(lease, covered_pages, state)
        return records.to_bytes(_COUNT_BYTES, "little") + suffix

    def announced_records(self, number: int) -> int:
        return int.from_bytes(self._board.read_token(number)[:_COUNT_BYTES], "little")

    def state(self, number: int, lease: int, covered_pages: int) -> SegmentState:
        """Return the state on the board, or DIRTY if that is for another lease or other records than the caller's."""
        suffix, states = self._board.read_token(number)[_COUNT_BYTES:], (SegmentState.OPEN, SegmentState.CLEAN)
        return next(
            (state for state in states if suffix == _state_hash(lease, covered_pages, state)), SegmentState.DIRTY
        )

    def is_clean(self, number: int, lease: int, covered_pages: int) -> bool:
        """Whether the segment holds no payload without a record, apart from an active writer's writes in flight."""
        # The lock is read first: a new writer takes it only after correcting the state that a killed one left.
        has_clean_writer = not self._locks.is_free(FIRST_CLEAN_WRITER_LOCK + number)
        state = self.state(number, lease, covered_pages)
        return state is SegmentState.CLEAN or (state is SegmentState.OPEN and has_clean_writer)

    def lock_writer(self, number: int) -> None:
        self._locks.try_lock(FIRST_CLEAN_WRITER_LOCK + number)

    def is_writer(self, number: int) -> bool:
        return FIRST_CLEAN_WRITER_LOCK + number in self._locks.held

    def unlock_writer(self, number: int) -> None:
        if self.is_writer(number):
            self._locks.unlock(FIRST_CLEAN_WRITER_LOCK + number)

    def close(self) -> None:
        """Drop this process's locks without posting anything. Its OPEN segments then count as dirty."""
        for byte in self._locks.held.copy():
            if FIRST_CLEAN_WRITER_LOCK <= byte < FIRST_EPOCH_LOCK:
                self._locks.unlock(byte)

    async def note_erased(self, number: int, records: int, lease: int, covered_pages: int) -> None:
        """Post that an eraser, which has the segment to itself, has cleared all pages that no record covers."""
        state = SegmentState.CLEAN if self._locks.is_free(number) else SegmentState.OPEN
        await self._board.post(number, self.token(records, lease, covered_pages, state))


def _state_hash(lease: int, covered_pages: int, state: SegmentState) -> bytes:
    return xxh32_digest(_HASHED.pack(clock.boot_id(), lease, covered_pages, state))

"""Knowing that the pages of a segment which no record covers hold no payload.

Such pages may hold an earlier lease's payloads, or those of a writer that failed or was killed, so a purge has to erase
them. To save it from going over the same free room time and again, a segment's token on the board says that they are
clean. Whatever is uncertain counts as dirty: after a reboot, with a new board, or when two processes count differently.
"""

import os
import struct
from enum import IntEnum

from xxhash import xxh32_digest

from kvtier.runtime import clock
from kvtier.tiers.ssd.format.superblock import BOARD_ENTRY_BYTES, FIRST_EPOCH_LOCK, FIRST_TIDY_WRITER_LOCK, Superblock
from kvtier.tiers.ssd.sharing.locks import ChangeBoard, Locks

_COUNT_BYTES = 4
_STAMP = struct.Struct("<16s Q Q B")


class SegmentState(IntEnum):
    DIRTY = 0
    CLEAN = 1
    OPEN = 2
    """Clean, apart from what its present writer does. That writer holds a lock for as long as it has left nothing."""


class Tidiness:
    """A token is a segment's count of records, then a hash of the boot, the lease, the pages covered and a state."""

    def __init__(self, layout: Superblock, board: ChangeBoard, locks: Locks) -> None:
        self._board, self._locks = board, locks
        self._is_kept = layout.version > 1  # a writer of format 1 would not say that it has begun

    def token(self, records: int, lease: int, covered_pages: int, state: SegmentState) -> bytes:
        is_dirty = state is SegmentState.DIRTY or not self._is_kept
        stamp = os.urandom(BOARD_ENTRY_BYTES - _COUNT_BYTES) if is_dirty else _stamp(lease, covered_pages, state)
        return records.to_bytes(_COUNT_BYTES, "little") + stamp

    def announced_records(self, number: int) -> int:
        return int.from_bytes(self._board.read_token(number)[:_COUNT_BYTES], "little")

    def state(self, number: int, lease: int, covered_pages: int) -> SegmentState:
        """Return what the board says of a segment, if it speaks of the same lease and records as the caller."""
        stamp, states = self._board.read_token(number)[_COUNT_BYTES:], (SegmentState.OPEN, SegmentState.CLEAN)
        return next((state for state in states if stamp == _stamp(lease, covered_pages, state)), SegmentState.DIRTY)

    def is_clean(self, number: int, lease: int, covered_pages: int) -> bool:
        """Payloads that an active writer has on their way do not count."""
        # The lock first: a new writer takes it only after it has corrected the state that a killed one left.
        has_tidy_writer = not self._locks.is_free(FIRST_TIDY_WRITER_LOCK + number)
        state = self.state(number, lease, covered_pages)
        return state is SegmentState.CLEAN or (state is SegmentState.OPEN and has_tidy_writer)

    def begin_tidy_writing(self, number: int) -> None:
        self._locks.try_lock(FIRST_TIDY_WRITER_LOCK + number)

    def is_writing_tidily(self, number: int) -> bool:
        return FIRST_TIDY_WRITER_LOCK + number in self._locks.held

    def end_tidy_writing(self, number: int) -> None:
        if self.is_writing_tidily(number):
            self._locks.unlock(FIRST_TIDY_WRITER_LOCK + number)

    def close(self) -> None:
        """Give up without another word on the board. What is still open then counts as dirty."""
        for byte in self._locks.held.copy():
            if FIRST_TIDY_WRITER_LOCK <= byte < FIRST_EPOCH_LOCK:
                self._locks.unlock(byte)

    async def note_erased(self, number: int, records: int, lease: int, covered_pages: int) -> None:
        """For an eraser that has the segment to itself, and has cleared all pages that no record covers."""
        state = SegmentState.CLEAN if self._locks.is_free(number) else SegmentState.OPEN
        await self._board.post(number, self.token(records, lease, covered_pages, state))


def _stamp(lease: int, covered_pages: int, state: SegmentState) -> bytes:
    return xxh32_digest(_STAMP.pack(clock.boot_id(), lease, covered_pages, state))

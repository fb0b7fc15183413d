"""Which segments other processes have changed since this one read them, and telling the others of its own changes."""

import asyncio
import os

import numpy as np

from kvtier.runtime import clock
from kvtier.tiers.ssd.format.superblock import BOARD_ENTRY_BYTES
from kvtier.tiers.ssd.index.extents import Segment
from kvtier.tiers.ssd.sharing.board import ChangeBoard
from kvtier.tiers.ssd.sharing.clean import CleanTracker, SegmentState
from kvtier.tiers.ssd.sharing.locks import Locks
from kvtier.tiers.ssd.sharing.path_watch import CHECK_EVERY_S, PathWatch


class BoardView:
    """A copy of the board's tokens, as far as this process's index has caught up with them."""

    def __init__(self, board: ChangeBoard, clean: CleanTracker, locks: Locks, paths: PathWatch | None) -> None:
        self._board, self._clean, self._locks, self._paths = board, clean, locks, paths
        self._seen = bytearray()

    def reset(self) -> None:
        """Count the whole board as seen. The caller then reads every segment."""
        self._seen = bytearray(self._board.read())

    def changes(self) -> dict[int, bytes]:
        """Return the new token of each segment that has changed, apart from those that this process has locked."""
        if (board := self._board.read()) == self._seen:
            return {}
        differing = np.flatnonzero(np.frombuffer(board, np.uint64) != np.frombuffer(self._seen, np.uint64))
        return {number: board[_entry(number)] for number in differing.tolist() if number not in self._locks.held}

    def mark_seen(self, tokens: dict[int, bytes]) -> None:
        for number, token in tokens.items():
            self._seen[_entry(number)] = token

    def is_current(self, number: int) -> bool:
        return self._board.read_token(number) == self._seen[_entry(number)]

    def invalidate(self) -> None:
        """Count every segment as changed, because some changes may have been missed."""
        self._seen = bytearray(os.urandom(len(self._seen)))

    def count_as_changed(self, number: int) -> None:
        self._seen[_entry(number)] = os.urandom(BOARD_ENTRY_BYTES)

    def check_before_lease(self) -> bool:
        """Invalidate the view if some process may have posted on another board file. Return whether it may have."""
        if in_doubt := self._paths is not None and self._paths.may_have_missed_posts():
            self.invalidate()
        return in_doubt

    async def check_before_purge(self) -> None:
        """Give the others time to notice a replaced board file, and invalidate the view if some have not moved."""
        if self._paths is not None:
            await asyncio.sleep(self._paths.opened_s + CHECK_EVERY_S - clock.now_s())
            if self._paths.is_another_board_in_use():
                self.invalidate()

    def state(self, segment: Segment) -> SegmentState:
        return self._clean.state(segment.number, segment.lease, segment.covered_pages)

    def has_unannounced_records(self, segment: Segment) -> bool:
        return self._clean.announced_records(segment.number) < segment.records

    async def announce(self, segment: Segment, state: SegmentState) -> bool:
        """Post that a segment which this process has locked has new records or a new state. Return if that worked."""
        token = self._clean.token(segment.records, segment.lease, segment.covered_pages, state)
        self._seen[_entry(segment.number)] = token
        return await self._board.post(segment.number, token)

    async def ask_all_to_reread(self, segment: Segment) -> None:
        """Make every process, this one too, look in a segment for records that nobody has announced."""
        await self._board.post(segment.number, self._clean.token(segment.records, 0, 0, SegmentState.DIRTY))


def _entry(number: int) -> slice:
    return slice(number * BOARD_ENTRY_BYTES, (number + 1) * BOARD_ENTRY_BYTES)

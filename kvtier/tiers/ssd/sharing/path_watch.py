"""Noticing that a store's files have been removed or replaced while it is open.

If only the board is removed, each process moves to a new one as it notices. Until all have, they post on different
boards and miss each other's changes. So each shows by a lock which board it uses, and three things check for this:
- A lease, which must not write over records that it has missed, asks `may_have_missed_posts`.
- A purge, which must erase such records, waits out the others' `CHECK_EVERY_S` and asks `is_another_board_in_use`.
- A write, which must not miss a purge rule, asks `has_changed`. That is cached, so it costs a write no system call.
"""

from pathlib import Path

from kvtier.runtime import clock
from kvtier.runtime.libc import file_identity
from kvtier.tiers.ssd.format.superblock import FIRST_BOARD_LOCK
from kvtier.tiers.ssd.sharing.locks import Locks

CHECK_EVERY_S = 0.01
"""A process trusts a check of the paths for this long. So a purge erases no sooner after its process opened a board."""

_BOARD_LOCKS = 1 << 32


class PathWatch:
    """Compares what is at a store's paths with the files that this process has open."""

    def __init__(self, store: Path, board: Path, store_fd: int, board_fd: int, locks: Locks) -> None:
        self.store_path, self.board_path = store, board
        self._paths = bytes(store), bytes(board)
        self._expected: tuple[bytes | None, ...] = file_identity(store_fd), None
        self._locks, self._board_lock = locks, FIRST_BOARD_LOCK
        self.expect_board(board_fd)

    def has_changed(self, *, now: bool = False) -> bool:
        """Whether either path leads to something else than is expected, or to nothing."""
        if now or clock.now_s() - self._checked_s >= CHECK_EVERY_S:
            self._checked_s: float = clock.now_s()
            self._found: tuple[bytes | None, ...] = tuple(map(file_identity, self._paths, self._expected))
        return self._found != self._expected

    @property
    def store_has_changed(self) -> bool:
        return self._found[0] != self._expected[0]

    def expect_board(self, board_fd: int) -> None:
        """Expect this file as the board from now on, and show the store's other users by a lock which one it is."""
        self._expected, self.opened_s = (self._expected[0], board := file_identity(board_fd)), clock.now_s()
        self._locks.share(self._board_lock, False)
        self._board_lock = FIRST_BOARD_LOCK + int.from_bytes(board or b"", "little") % _BOARD_LOCKS
        self._locks.share(self._board_lock, True)
        self.has_changed(now=True)
        self._saw_another_board = self.is_another_board_in_use()

    def may_have_missed_posts(self) -> bool:
        """Whether another user may have announced records on another board, now or since this was last asked."""
        before, self._saw_another_board = self._saw_another_board, self.is_another_board_in_use()
        return before or self._saw_another_board or self.has_changed(now=True)

    def is_another_board_in_use(self) -> bool:
        own, any_elsewhere = self._board_lock, self._locks.any_elsewhere
        return any_elsewhere(FIRST_BOARD_LOCK, own) or any_elsewhere(own + 1, FIRST_BOARD_LOCK + _BOARD_LOCKS)

    def note_overwritten(self) -> None:
        """Count the store as replaced, although its file is the same."""
        self._expected = b"", self._expected[1]

"""Noticing that a store's files have been removed or replaced while it is open."""

from pathlib import Path

from kvtier.devices import clock
from kvtier.devices.libc import file_identity

CHECK_EVERY_S = 0.01
"""A call trusts a check for this long. So a purge through other files must not return sooner after it opened them."""


class PathWatch:
    """Compares what is at a store's paths with the files that this process has open."""

    def __init__(self, store: Path, board: Path, store_fd: int, board_fd: int) -> None:
        self.store_path, self.board_path = store.absolute(), board.absolute()
        self._paths = bytes(self.store_path), bytes(self.board_path)
        self._expected: tuple[bytes | None, ...] = file_identity(store_fd), file_identity(board_fd)
        self._found: tuple[bytes | None, ...] = self._expected
        self.opened_s = self._checked_s = clock.now_s()

    def has_changed(self, *, now: bool = False) -> bool:
        """Whether either path leads to something else than is expected, or to nothing."""
        if now or clock.now_s() - self._checked_s >= CHECK_EVERY_S:
            self._checked_s = clock.now_s()
            self._found = tuple(map(file_identity, self._paths, self._expected))
        return self._found != self._expected

    @property
    def store_has_changed(self) -> bool:
        return self._found[0] != self._expected[0]

    @property
    def store_exists(self) -> bool:
        return self._found[0] is not None

    def expect_board(self, board_fd: int) -> None:
        self._expected = self._expected[0], file_identity(board_fd)
        self.opened_s = clock.now_s()
        self.has_changed(now=True)

    def expect_nothing(self) -> None:
        """Go on to watch for a store that appears. What was last found counts as seen until the next check."""
        self._paths = self._paths[0], b""
        self._expected = self._found = None, None
        self._checked_s = clock.now_s()

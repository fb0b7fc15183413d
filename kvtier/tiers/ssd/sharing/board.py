"""The change board, by which a process tells the others that a segment or the purge rules have changed.

The board has a token for each segment, and one for the rules. A token only says *that* something changed, so the board
never needs recovery: a wrong or torn token costs one needless read of the store. The ring of uses follows the tokens.
"""

import io
import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import Self

from kvtier.runtime.libc import read_cached
from kvtier.runtime.waiting import wait_uninterrupted
from kvtier.runtime.workers import Workers
from kvtier.tiers.ssd.format.superblock import BOARD_ENTRY_BYTES, DEVICE_BOARD_OFFSET, board_size_bytes

_MAP_LOCKED = 0x2000


class ChangeBoard:
    """The tokens of one store, in a file of their own or in a device's header. They are read from the page cache."""

    def __init__(self, file: io.FileIO, offset: int, segments: int, uses_bytes: int = 0) -> None:
        self.file, self._offset, self._segments, self.uses_bytes = file, offset, segments, uses_bytes
        self._resident: mmap.mmap | bytes | None = None
        self._writer = Workers("board", 1)  # a thread, since a buffered write can wait for the filesystem's journal

    @classmethod
    def in_file(cls, path: Path, store: io.FileIO, segments: int, uses_bytes: int = 0) -> Self:
        return cls(_open_board(path, store, board_size_bytes(segments) + uses_bytes), 0, segments, uses_bytes)

    @classmethod
    def on_device(cls, node: Path, segments: int, uses_bytes: int = 0) -> Self:
        """Open a device's board. A device has one page cache on the whole host, so its users share no directory."""
        board = cls(io.FileIO(node, "r+"), DEVICE_BOARD_OFFSET, segments, uses_bytes)
        fd, flags = board.file.fileno(), mmap.MAP_SHARED | _MAP_LOCKED
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        # The board is mapped and locked in RAM. A read call would block the event loop behind any discard, and a page
        # fault would block it on a drive that hangs.
        for size_bytes in board._size_bytes, board_size_bytes(segments):  # the limit may allow only the tokens
            with suppress(OSError):
                board._resident = mmap.mmap(fd, size_bytes, flags, mmap.PROT_READ, offset=DEVICE_BOARD_OFFSET)
                break
        return board

    def fileno(self) -> int:
        return self.file.fileno()

    async def reopen(self, path: Path, store: io.FileIO) -> None:
        """Move to the file now at this path, and change every token, since posts may have gone to the old file."""

        def reopen() -> None:
            with _open_board(path, store, self._size_bytes) as file:
                os.pwrite(file.fileno(), os.urandom(board_size_bytes(self._segments)), 0)
                os.dup2(file.fileno(), self.file.fileno(), inheritable=False)

        await wait_uninterrupted(self._writer.run(reopen))

    def read(self) -> bytes:
        return self._read(0, self._segments * BOARD_ENTRY_BYTES)

    def read_token(self, segment: int) -> bytes:
        return self._read(segment * BOARD_ENTRY_BYTES, BOARD_ENTRY_BYTES)

    def read_rules_token(self) -> bytes:
        return self.read_token(self._segments)

    def read_uses(self, start: int, size_bytes: int) -> bytes:
        return self._read(board_size_bytes(self._segments) + start, size_bytes)

    def write_uses(self, start: int, raw: bytes) -> None:
        """It may block."""
        os.pwrite(self.fileno(), raw, self._offset + board_size_bytes(self._segments) + start)

    async def post(self, segment: int, token: bytes) -> bool:
        """Set a token. Return False if that fails: the others then find the change when they next open the store."""
        with suppress(OSError):
            await self._writer.run_uninterrupted(self._write, segment, token)
            return True
        return False

    async def post_rules_token(self, token: bytes) -> bool:
        return await self.post(self._segments, token)

    def close(self, *, idle: bool) -> None:
        self._writer.shutdown(wait=idle)
        if idle:
            # A copy stays in memory, since a call that the close has interrupted may still read the board.
            mapped, self._resident = self._resident, self._read(0, self._size_bytes)
            if isinstance(mapped, mmap.mmap):
                mapped.close()
            self.file.close()

    @property
    def _size_bytes(self) -> int:
        return board_size_bytes(self._segments) + self.uses_bytes

    def _read(self, start: int, size_bytes: int) -> bytes:
        if self._resident is not None and start + size_bytes <= len(self._resident):
            return self._resident[start : start + size_bytes]
        return read_cached(self.file.fileno(), size_bytes, self._offset + start)

    def _write(self, segment: int, token: bytes) -> None:
        os.pwrite(self.file.fileno(), token, self._offset + segment * BOARD_ENTRY_BYTES)


def _open_board(path: Path, store: io.FileIO, size_bytes: int) -> io.FileIO:
    """Open or create a board's file, with the permissions of the store's."""
    mode = os.fstat(store.fileno()).st_mode & 0o666
    file = io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, mode), "r+")
    os.posix_fallocate(file.fileno(), 0, size_bytes)
    return file

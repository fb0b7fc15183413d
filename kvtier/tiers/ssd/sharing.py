"""What the processes on one store share besides its bytes: segment locks, and a board of changes.

Neither holds anything that must be recovered. The kernel drops a dead process's locks, and the board only
says *that* a segment's index changed: a wrong or torn entry costs a needless look at the index.
"""

import fcntl
import io
import os
import struct
import weakref
from contextlib import suppress
from pathlib import Path

from kvtier.devices.waiting import outlast
from kvtier.devices.workers import Workers
from kvtier.tiers.ssd.format import BOARD_ENTRY_BYTES

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid

_OPEN_FILES: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


class SegmentLocks:
    """Byte `n` of the store's file stands for segment `n`.

    The locks belong to the open file through which the commands go. So they outlast a killed writer until
    its last write has landed, and two caches in one process exclude each other as two processes do.
    """

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self.held: set[int] = set()
        _OPEN_FILES.add(file)

    def is_free(self, segment: int) -> bool:
        return segment not in self.held and self._call(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, segment) == fcntl.F_UNLCK

    def try_lock(self, segment: int) -> bool:
        if segment not in self.held:
            with suppress(BlockingIOError, PermissionError):
                self._call(fcntl.F_OFD_SETLK, fcntl.F_WRLCK, segment)
                self.held.add(segment)
                return True
        return False

    def unlock(self, segment: int) -> None:
        self.held.remove(segment)
        if not self._file.closed:
            self._call(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, segment)

    def _call(self, command: int, kind: int, segment: int) -> int:
        answer = fcntl.fcntl(self._file, command, _FLOCK.pack(kind, os.SEEK_SET, segment, 1, 0))
        return int(_FLOCK.unpack(answer)[0])


class Board:
    """A small file, read from the page cache, with a token for each segment. A writer changes the token."""

    def __init__(self, path: Path, store: io.FileIO, segments: int) -> None:
        self._size_bytes = segments * BOARD_ENTRY_BYTES
        # Whoever may use the store may use its board.
        mode = os.fstat(store.fileno()).st_mode & 0o666
        self._file = io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, mode), "r+")
        os.posix_fallocate(self._file.fileno(), 0, self._size_bytes)
        self._writer = Workers("board", 1)  # a buffered write can wait for the filesystem's journal

    def read(self) -> bytes:
        with suppress(OSError):
            return os.pread(self._file.fileno(), self._size_bytes, 0).ljust(self._size_bytes, b"\0")
        return bytes(self._size_bytes)

    async def post(self, segment: int, token: bytes) -> None:
        with suppress(OSError):  # the others will find the records when they next open the store
            await outlast(self._writer.run(self._write, segment, token))

    def close(self, *, idle: bool) -> None:
        self._writer.shutdown(wait=idle)
        if idle:
            self._file.close()

    def _write(self, segment: int, token: bytes) -> None:
        os.pwrite(self._file.fileno(), token, segment * BOARD_ENTRY_BYTES)


def _leave_locks_to_the_parent() -> None:
    """A forked child shares the open file, and would keep its parent's locks alive after a kill."""
    for file in _OPEN_FILES:
        file.close()


os.register_at_fork(after_in_child=_leave_locks_to_the_parent)

"""Byte-range locks on a store's file, by which its processes coordinate without a daemon.

No lock ever needs recovery, because the kernel drops the locks of a process that dies.
"""

import fcntl
import io
import mmap
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from kvtier.errors import KVTierError
from kvtier.runtime.forks import keep_private
from kvtier.runtime.libc import read_cached
from kvtier.runtime.waiting import wait_uninterrupted
from kvtier.runtime.workers import Workers
from kvtier.tiers.ssd.format.superblock import BOARD_ENTRY_BYTES, DEVICE_BOARD_OFFSET, USERS_LOCK, board_size_bytes

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_MAP_LOCKED = 0x2000
_MIGRATION_S = 1.0  # for how long another opener may have the store to itself


def try_lock(file: io.FileIO, byte: int, kind: int = fcntl.F_WRLCK) -> bool:
    keep_private(file)
    with suppress(BlockingIOError, PermissionError):
        _call(file, fcntl.F_OFD_SETLK, kind, byte)
        return True
    return False


def is_locked_elsewhere(file: io.FileIO, byte: int, count: int = 1) -> bool:
    """Whether another open file has a lock on any of `count` bytes from this one on."""
    return count > 0 and _call(file, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, byte, count) != fcntl.F_UNLCK


def join(file: io.FileIO, where: Path) -> None:
    """Become one of a store's users until the file is closed. Raise if `store init` or `resize` has the store."""
    deadline_s = time.monotonic() + _MIGRATION_S
    while not try_lock(file, USERS_LOCK, fcntl.F_RDLCK):
        if time.monotonic() > deadline_s:
            raise KVTierError(f"`kvtier store init` or `resize` is at work on {where}. Try again when it is done.")
        time.sleep(0.01)


@contextmanager
def if_alone(file: io.FileIO) -> Iterator[bool]:
    """For one of a store's users: keep all others out for a moment. Yield False if the store has other users."""
    try:
        yield try_lock(file, USERS_LOCK)
    finally:
        try_lock(file, USERS_LOCK, fcntl.F_RDLCK)


def take_alone(file: io.FileIO, where: Path) -> None:
    if not try_lock(file, USERS_LOCK):
        raise KVTierError(f"{where} is in use by a kvtier process. Stop that first. It was left as it is.")


class Locks:
    """One process's locks on a store. `format.superblock` says what each byte stands for.

    The locks belong to the open file through which the commands go. So they last until a killed writer's final write
    has landed, and two caches in one process exclude each other as two processes do. With passthru that file is the
    character device, and the block device is locked as well, for processes that use only that.
    """

    def __init__(self, *files: io.FileIO) -> None:
        self._files = tuple(map(keep_private, files))
        self.held: set[int] = set()

    def is_free(self, byte: int) -> bool:
        return byte not in self.held and not any(file.closed or is_locked_elsewhere(file, byte) for file in self._files)

    def any_elsewhere(self, start: int, stop: int) -> bool:
        """Whether another user of the store has a lock in this range."""
        return any(not file.closed and is_locked_elsewhere(file, start, stop - start) for file in self._files)

    def try_lock(self, byte: int) -> bool:
        if byte in self.held or not self._files:
            return False
        self.held.add(byte)
        if not all(not file.closed and try_lock(file, byte) for file in self._files):
            self.unlock(byte)
        return byte in self.held

    def unlock(self, byte: int) -> None:
        self.held.remove(byte)
        for file in reversed(self._files):
            if not file.closed:
                _call(file, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, byte)

    def show(self, byte: int, shown: bool) -> None:
        """Take or drop a shared lock, which any number of processes may hold. To the others the byte is not free."""
        for file in self._files:
            if not file.closed:
                _call(file, fcntl.F_OFD_SETLK, fcntl.F_RDLCK if shown else fcntl.F_UNLCK, byte)

    def abandon(self) -> None:
        """Leave the remaining locks to the kernel, which drops them when the last command has ended."""
        self._files = ()


class ChangeBoard:
    """The tokens of one store, in a file of their own or in a device's header. They are read from the page cache."""

    def __init__(self, file: io.FileIO, offset: int, segments: int) -> None:
        self._file, self._offset, self._segments = file, offset, segments
        self._resident: mmap.mmap | bytes | None = None
        self._writer = Workers("board", 1)  # a thread, since a buffered write can wait for the filesystem's journal

    @classmethod
    def in_file(cls, path: Path, store: io.FileIO, segments: int) -> Self:
        return cls(_open_board(path, store, segments), 0, segments)

    @classmethod
    def on_device(cls, node: Path, segments: int) -> Self:
        """Open a device's board. A device has one page cache on the whole host, so its users share no directory."""
        board = cls(io.FileIO(node, "r+"), DEVICE_BOARD_OFFSET, segments)
        fd, flags = board._file.fileno(), mmap.MAP_SHARED | _MAP_LOCKED
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        # The board is mapped and locked in RAM. A read call would block the event loop behind any discard, and a page
        # fault would block it on a drive that hangs.
        with suppress(OSError):
            board._resident = mmap.mmap(
                fd, board_size_bytes(segments), flags, mmap.PROT_READ, offset=DEVICE_BOARD_OFFSET
            )
        return board

    def fileno(self) -> int:
        return self._file.fileno()

    async def reopen(self, path: Path, store: io.FileIO) -> None:
        """Move to the file now at this path, and change every token, since posts may have gone to the old file."""

        def reopen() -> None:
            with _open_board(path, store, self._segments) as file:
                os.pwrite(file.fileno(), os.urandom(board_size_bytes(self._segments)), 0)
                os.dup2(file.fileno(), self._file.fileno(), inheritable=False)

        await wait_uninterrupted(self._writer.run(reopen))

    def read(self) -> bytes:
        return self._read(0, self._segments * BOARD_ENTRY_BYTES)

    def read_token(self, segment: int) -> bytes:
        return self._read(segment * BOARD_ENTRY_BYTES, BOARD_ENTRY_BYTES)

    def read_rules_token(self) -> bytes:
        return self.read_token(self._segments)

    async def post(self, segment: int, token: bytes) -> bool:
        """Set a token. Return False if that fails: the others then find the change when they next open the store."""
        with suppress(OSError):
            await wait_uninterrupted(self._writer.run(self._write, segment, token))
            return True
        return False

    async def post_rules_token(self, token: bytes) -> bool:
        return await self.post(self._segments, token)

    def close(self, *, idle: bool) -> None:
        self._writer.shutdown(wait=idle)
        if idle:
            # A copy stays in memory, since a call that the close has interrupted may still read the board.
            mapped, self._resident = self._resident, self._read(0, board_size_bytes(self._segments))
            if isinstance(mapped, mmap.mmap):
                mapped.close()
            self._file.close()

    def _read(self, start: int, size_bytes: int) -> bytes:
        if self._resident is not None:
            return self._resident[start : start + size_bytes]
        return read_cached(self._file.fileno(), size_bytes, self._offset + start)

    def _write(self, segment: int, token: bytes) -> None:
        os.pwrite(self._file.fileno(), token, self._offset + segment * BOARD_ENTRY_BYTES)


def _open_board(path: Path, store: io.FileIO, segments: int) -> io.FileIO:
    """Open or create a board's file, with the permissions of the store's."""
    mode = os.fstat(store.fileno()).st_mode & 0o666
    file = io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, mode), "r+")
    os.posix_fallocate(file.fileno(), 0, board_size_bytes(segments))
    return file


def _call(file: io.FileIO, command: int, kind: int, byte: int, count: int = 1) -> int:
    answer = fcntl.fcntl(file, command, _FLOCK.pack(kind, os.SEEK_SET, byte, count, 0))
    return int(_FLOCK.unpack(answer)[0])

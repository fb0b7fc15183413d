"""Byte-range locks on a store's file, by which its processes coordinate without a daemon.

No lock ever needs recovery, because the kernel drops the locks of a process that dies.
"""

import ctypes
import fcntl
import io
import math
import os
import struct
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvtier.errors import KVTierError, StoreUnavailable
from kvtier.runtime import clock
from kvtier.runtime.forks import keep_private
from kvtier.runtime.libc import quick_libc
from kvtier.tiers.ssd.format.superblock import USERS_LOCK

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_Flock = ctypes.c_char * _FLOCK.size
_MIGRATION_S = 1.0  # for how long another opener may have the store to itself
_USERS_CHECKED_EVERY_S = 0.01


def try_lock(file: io.FileIO, byte: int, kind: int = fcntl.F_WRLCK) -> bool:
    keep_private(file)
    with suppress(BlockingIOError, PermissionError):
        _call(file, fcntl.F_OFD_SETLK, kind, byte)
        return True
    return False


def is_locked_elsewhere(file: io.FileIO, byte: int, count: int = 1) -> bool:
    """Whether another open file has a lock on any of `count` bytes from this one on."""
    return count > 0 and _call(file, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, byte, count) != fcntl.F_UNLCK


def set_range(file: io.FileIO, kind: int, start: int, stop: int) -> bool:
    """Lock or unlock some bytes, and keep the GIL meanwhile. Return whether that worked."""
    return _call_quickly(file, fcntl.F_OFD_SETLK, kind, start, stop) is not None


def find_range(file: io.FileIO, kind: int, start: int, stop: int) -> tuple[int, int, int] | None:
    """Return the kind, start and stop of some lock of another open file that excludes this one. It keeps the GIL."""
    found = _call_quickly(file, fcntl.F_OFD_GETLK, kind, start, stop)
    return None if found is None or found[0] == fcntl.F_UNLCK else found


def join(file: io.FileIO, where: Path) -> None:
    """Become one of a store's users until the file is closed. Raise if `store init` or `resize` has the store."""
    deadline_s = time.monotonic() + _MIGRATION_S
    while not try_lock(file, USERS_LOCK, fcntl.F_RDLCK):
        if time.monotonic() > deadline_s:
            raise StoreUnavailable(f"`kvtier store init` or `resize` is at work on {where}. Try again when it is done.")
        time.sleep(0.01)


@contextmanager
def try_exclusive(file: io.FileIO) -> Iterator[bool]:
    """For one of a store's users: keep all others out for a moment. Yield False if the store has other users."""
    try:
        yield try_lock(file, USERS_LOCK)
    finally:
        try_lock(file, USERS_LOCK, fcntl.F_RDLCK)


def lock_exclusive(file: io.FileIO, where: Path) -> None:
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
        self._sharers: Counter[int] = Counter()
        self._has_company, self._company_checked_s = False, -math.inf

    @property
    def has_company(self) -> bool:
        """Whether the store has another user, or had one a moment ago. Every hit and every write asks."""
        if (now_s := clock.now_s()) - self._company_checked_s >= _USERS_CHECKED_EVERY_S:
            self._company_checked_s = now_s
            self._has_company = any(find_range(own, fcntl.F_WRLCK, USERS_LOCK, USERS_LOCK + 1) for own in self._files)
        return self._has_company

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

    def share(self, byte: int, is_held: bool) -> None:
        """Take or drop a shared lock, which any number of processes may hold. To the others the byte is not free."""
        for file in self._files:
            if not file.closed:
                _call(file, fcntl.F_OFD_SETLK, fcntl.F_RDLCK if is_held else fcntl.F_UNLCK, byte)

    @contextmanager
    def shared(self, byte: int) -> Iterator[None]:
        """Hold a shared lock for as long as any task of this process is in such a block."""
        self._sharers[byte] += 1
        self.share(byte, True)
        try:
            yield
        finally:
            self._sharers[byte] -= 1
            self.share(byte, self._sharers[byte] > 0)

    def is_shared_anywhere(self, byte: int) -> bool:
        """Whether any process, this one too, is in a `shared` block for the byte."""
        return self._sharers[byte] > 0 or not self.is_free(byte)

    def abandon(self) -> None:
        """Leave the remaining locks to the kernel, which drops them when the last command has ended."""
        self._files = ()


def _call_quickly(file: io.FileIO, command: int, kind: int, start: int, stop: int) -> tuple[int, int, int] | None:
    flock = _Flock.from_buffer_copy(_FLOCK.pack(kind, os.SEEK_SET, start, stop - start, 0))
    if file.closed or quick_libc.fcntl(file.fileno(), command, flock):
        return None
    kind, _, start, length, _ = _FLOCK.unpack(flock.raw)
    return kind, start, start + length


def _call(file: io.FileIO, command: int, kind: int, byte: int, count: int = 1) -> int:
    answer = fcntl.fcntl(file, command, _FLOCK.pack(kind, os.SEEK_SET, byte, count, 0))
    return int(_FLOCK.unpack(answer)[0])

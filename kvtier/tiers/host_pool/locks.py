"""Locks on single bytes of a pool's file. The kernel drops them when their process dies."""

import errno
import fcntl
import io
import os
import struct
from ctypes import get_errno
from functools import cache

from kvtier.runtime.libc import quick_libc

MAKING, USERS, ROOM, FIRST_SEAT = range(4)
"""The bytes: for opening or making the pool, for having it open, for making room in it, and one for each seat."""


def try_lock(file: io.FileIO, byte: int, kind: int = fcntl.F_WRLCK) -> bool:
    """It keeps the GIL. Beside a busy thread, the wait to get that back would hold up every other process."""
    if not quick_libc.fcntl(file.fileno(), fcntl.F_OFD_SETLK, _request(kind, byte)):
        return True
    if (code := get_errno()) not in (errno.EAGAIN, errno.EACCES):
        raise OSError(code, os.strerror(code))
    return False


def unlock(file: io.FileIO, byte: int) -> None:
    try_lock(file, byte, fcntl.F_UNLCK)


@cache
def _request(kind: int, byte: int) -> bytes:
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, byte, 1, 0)

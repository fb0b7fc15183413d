"""Calls into libc that Python has no fitting form of."""

import ctypes
import errno
import os

import numpy as np
from numpy.typing import NDArray

from kvtier.native import with_c_version

MAX_RUNS = 1024
"""The kernel's limit on the vectors of one command."""

libc = ctypes.CDLL(None, use_errno=True)
quick_libc = ctypes.PyDLL(None, use_errno=True)
"""For calls that never block. They keep the GIL, since beside a busy Python thread getting it back takes 5 ms."""

_pread = quick_libc.pread
_pread.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int64
_pread.restype = ctypes.c_ssize_t

fallocate = libc.fallocate
fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64

_vector_calls = [getattr(libc, f"process_vm_{name}v") for name in ("read", "write")]
for _call in _vector_calls:
    _call.argtypes, _call.restype = [ctypes.c_long] * 6, ctypes.c_ssize_t

_AT_FDCWD, _AT_EMPTY_PATH, _AT_STATX_DONT_SYNC, _STATX_INO = -100, 0x1000, 0x4000, 0x100
_INODE, _DEVICE = slice(32, 40), slice(136, 144)  # of `struct statx`
_Statx = ctypes.c_char * 256  # ctypes would make a type that nobody keeps anew after each garbage collection

Vectors = NDArray[np.int64]
"""Rows of address and length."""


@with_c_version
def read_cached(fd: int, size_bytes: int, offset: int, /) -> bytes:
    """Read what is in the page cache. What cannot be read comes back as zeros."""
    buffer = (ctypes.c_char * size_bytes)()
    _pread(fd, buffer, size_bytes, offset)
    return buffer.raw


def copy_in_kernel(small: Vectors, large: Vectors, gather: bool) -> bool:
    """Copy many small runs into a few large ones, or out of them, in one call and without the GIL.

    Both are at most `MAX_RUNS` long. Return False if the kernel will not, as under some seccomp profiles.
    """
    assert max(len(small), len(large)) <= MAX_RUNS and small.flags.c_contiguous and large.flags.c_contiguous
    copied = _vector_calls[gather](os.getpid(), small.ctypes.data, len(small), large.ctypes.data, len(large), 0)
    return bool(copied == small[:, 1].sum())


def file_identity(file: int | bytes, if_unknown: bytes | None = None) -> bytes | None:
    """Return the device and inode of a descriptor, or of what a path leads to, or None if that is nothing.

    Unlike `os.stat` it keeps the GIL, so it is for a path whose entries the kernel has cached.
    """
    found = _Statx()
    fd, path, flags = (file, b"", _AT_EMPTY_PATH) if isinstance(file, int) else (_AT_FDCWD, file, 0)
    if quick_libc.statx(fd, path, flags | _AT_STATX_DONT_SYNC, _STATX_INO, found):
        return None if ctypes.get_errno() in (errno.ENOENT, errno.ENOTDIR) else if_unknown
    return found.raw[_INODE] + found.raw[_DEVICE]

"""An arena on a file in RAM, which several processes map."""

import ctypes
import mmap
import os
from contextlib import suppress

from kvtier.memory.arena import HUGE_PAGE_BYTES, Arena
from kvtier.memory.buffers import MEMORY, PAGE_BYTES, round_up
from kvtier.runtime.libc import libc

_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25

_map_at = libc.mmap
_map_at.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_map_at.restype = ctypes.c_void_p


class SharedArena(Arena):
    """Part of a file, mapped at a multiple of its page size, as huge pages need. Its `pages` are not for use."""

    def __init__(self, fd: int, offset: int, size_bytes: int, page_bytes: int) -> None:
        """`offset` is a multiple of `page_bytes`, and the file goes on to the end of a page."""
        self._offset, self._mapped_bytes = offset, round_up(size_bytes, page_bytes)
        super().__init__(size_bytes, page_bytes)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if _map_at(self.address, self._mapped_bytes, access, mmap.MAP_SHARED | _MAP_FIXED, fd, offset) != self.address:
            code = ctypes.get_errno()
            self.close()
            raise OSError(code, os.strerror(code))
        self._advise(mmap.MADV_DONTDUMP)

    def make_huge(self, fd: int) -> None:
        """Give a new file on tmpfs huge pages, whatever its mount says. The kernel makes each out of one small page."""
        with suppress(OSError):  # hugetlbfs takes no writes, and needs none
            for offset in range(self._offset, self._offset + self._mapped_bytes, HUGE_PAGE_BYTES):
                os.pwrite(fd, b"\0", offset)
            self._advise(_MADV_COLLAPSE)

    def bind(self, numa_node: int | None) -> None:
        """The pages stay where they were made: other processes use them, from any node."""

    def _fault_in(self, size_bytes: int) -> None:
        """It only reads, since the pages hold blocks."""
        bytes(MEMORY[self.address : self.address + size_bytes : PAGE_BYTES])

    def _advise(self, advice: int) -> None:
        libc.madvise(ctypes.c_void_p(self.address), ctypes.c_size_t(self._mapped_bytes), advice)

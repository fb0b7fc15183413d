"""A region of host memory of exactly the size asked for: huge pages where possible, pinned where allowed."""

import ctypes
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from kvtier.memory.buffers import PAGE_BYTES, HostBuffers, Runs, address_of, round_up
from kvtier.memory.pages import Pages
from kvtier.runtime.libc import libc
from kvtier.runtime.numa import prefer_node

HUGE_PAGE_BYTES = 2 << 20

_MADV_WIPEONFORK, _MADV_POPULATE_WRITE = 18, 23


class Registration(NamedTuple):
    """How much of an arena a GPU's driver has pinned, and how to undo that."""

    pinned_bytes: int
    undo: Callable[[], None]


Register = Callable[[int, int], Registration]
"""Registers (address, length) with a GPU driver."""


class Arena:
    """One private mapping. Its pages take no RAM until they are used or `populate` is called."""

    def __init__(self, size_bytes: int, align_bytes: int = HUGE_PAGE_BYTES) -> None:
        size_bytes -= size_bytes % PAGE_BYTES
        mapped_bytes = round_up(size_bytes, align_bytes) + align_bytes
        self._map = mmap.mmap(-1, mapped_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        mapped_at = address_of(memoryview(self._map))
        self.address = round_up(mapped_at, align_bytes)
        self.pages = Pages(self.address, size_bytes, PAGE_BYTES)
        self.pinning, self.pinned_bytes = "none", 0
        self.numa_node: int | None = None
        self._unregister: Callable[[], None] | None = None
        self._closing, self._pid = threading.Lock(), os.getpid()
        with suppress(OSError):
            self._map.madvise(mmap.MADV_HUGEPAGE, self.address - mapped_at, size_bytes)
        with suppress(OSError):
            self._map.madvise(mmap.MADV_DONTDUMP)  # prompts do not belong in a core
        # A fork would make every page copy-on-write, under the feet of DMA. A child gets zeros rather than a hole,
        # because its own memory could come to lie in the hole, and be unmapped with its copy of this arena.
        for advice in (_MADV_WIPEONFORK, mmap.MADV_DONTFORK):
            with suppress(OSError):
                self._map.madvise(advice)
                break

    def buffers(self, runs: Sequence[Runs], sizes: Sequence[int]) -> HostBuffers:
        return HostBuffers(runs, sizes, self, padded=True)

    def take(self, sizes: Sequence[int]) -> HostBuffers:
        return self.buffers(self.pages.take_all(sizes), sizes)

    def bind(self, numa_node: int | None) -> None:
        """Keep the pages on a NUMA node, if the kernel allows. Slow once they are resident: not for the event loop."""
        with self._closing:
            is_new = numa_node is not None and numa_node != self.numa_node and not self._map.closed
            if is_new and prefer_node(self.address, self.pages.capacity_bytes, numa_node or 0):
                self.numa_node = numa_node

    def populate(self) -> None:
        """Make every page resident, and lock them if the limit allows. Slow: not for the event loop."""
        start, size_bytes = ctypes.c_void_p(self.address), self.pages.capacity_bytes
        if libc.mlock(start, ctypes.c_size_t(size_bytes)) == 0:
            self.pinning = "locked"
        else:
            self.touch(size_bytes)

    def touch(self, size_bytes: int) -> None:
        """Make the first pages resident, before anything uses them. Slow: not for the event loop."""
        start, size_bytes = ctypes.c_void_p(self.address), min(round_up(size_bytes), self.pages.capacity_bytes)
        with self._closing:  # a close does not wait long for the open that asked for this
            if not self._map.closed and libc.madvise(start, ctypes.c_size_t(size_bytes), _MADV_POPULATE_WRITE) != 0:
                self._fault_in(size_bytes)

    def register(self, register: Register) -> None:
        """Pin the arena for a GPU's DMA. Slow: not for the event loop."""
        with self._closing:
            if not self._map.closed and self._unregister is None:
                self.pinned_bytes, self._unregister = register(self.address, self.pages.capacity_bytes)
                if self.pinned_bytes == self.pages.capacity_bytes:
                    self.pinning = "registered"

    def close(self) -> None:
        """Give the memory back. Nothing may be using it."""
        with self._closing:
            unregister, self._unregister = self._unregister, None
            if unregister is not None:
                unregister()
            self._map.close()

    def _fault_in(self, size_bytes: int) -> None:
        """For kernels before 5.14."""
        ctypes.memset(self.address, 0, size_bytes)

    def __del__(self) -> None:
        # A driver that still had these addresses registered would copy to the old pages after their reuse.
        if getattr(self, "_unregister", None) and self._pid == os.getpid():
            self.close()

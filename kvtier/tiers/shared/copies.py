"""Memory for the copies that go to the server. Fresh pages cost more than the copy into them does."""

import weakref

import numpy as np
from numpy.typing import NDArray

_STEP_BYTES = 64 << 10
_MIN_BYTES = 256 << 10  # malloc has smaller ones at hand
_MAX_WASTE = 1.25


class Copies:
    """A buffer is used again only when nothing refers to it: a connection may hold one for longer than its put."""

    def __init__(self) -> None:
        self._free: list[NDArray[np.uint8]] = []  # any thread may drop the last reference, and so append
        self._in_demand = False

    def take(self, size_bytes: int) -> NDArray[np.uint8]:
        if size_bytes < _MIN_BYTES:
            return np.empty(size_bytes, np.uint8)
        self._in_demand, whole = True, self._whole(size_bytes + -size_bytes % _STEP_BYTES)
        copy = np.frombuffer(whole.data, np.uint8, size_bytes)  # numpy would tie a slice's own slices to `whole`
        weakref.finalize(copy, self._free.append, whole).atexit = False
        return copy

    def tick(self) -> None:
        """Give the memory back if none was asked for since the last call."""
        if not self._in_demand:
            self._free.clear()
        self._in_demand = False

    def scrub(self) -> None:
        """Fill the free buffers with zeros, and give them back."""
        while self._free:
            self._free.pop().fill(0)

    def close(self) -> None:
        self._free.clear()
        self._free = []  # those that come back later go with the old list

    def _whole(self, size_bytes: int) -> NDArray[np.uint8]:
        """A new buffer takes the place of as many free bytes, so no more are kept than were once in use together."""
        for at, free in enumerate(self._free):
            if size_bytes <= len(free) <= _MAX_WASTE * size_bytes:
                return self._free.pop(at)
        dropped_bytes = 0
        while self._free and dropped_bytes < size_bytes:
            dropped_bytes += len(self._free.pop(0))
        return np.empty(size_bytes, np.uint8)

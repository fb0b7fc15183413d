"""A pool of memory for the copies that are sent to the server. Faulting in fresh pages costs more than the copy."""

import weakref

import numpy as np
from numpy.typing import NDArray

_STEP_BYTES = 64 << 10
_MIN_BYTES = 256 << 10  # smaller buffers are not pooled, since malloc reuses those itself
_MAX_WASTE = 1.25


class SendBuffers:
    """A pool of buffers. One is reused only when nothing refers to it: a connection may hold it beyond its put."""

    def __init__(self) -> None:
        self._free: list[NDArray[np.uint8]] = []  # any thread may drop the last reference, and so append
        self._in_demand = False

    def take(self, size_bytes: int) -> NDArray[np.uint8]:
        if size_bytes < _MIN_BYTES:
            return np.empty(size_bytes, np.uint8)
        self._in_demand, buffer = True, self._buffer(size_bytes + -size_bytes % _STEP_BYTES)
        # Not a slice: slices of a slice would refer to `buffer`, and not keep `copy` alive.
        copy = np.frombuffer(buffer.data, np.uint8, size_bytes)
        weakref.finalize(copy, self._free.append, buffer).atexit = False
        return copy

    def tick(self) -> None:
        """Free the pooled memory if none was taken since the last tick."""
        if not self._in_demand:
            self._free.clear()
        self._in_demand = False

    def scrub(self) -> None:
        """Fill the pooled buffers with zeros, and free them."""
        while self._free:
            self._free.pop().fill(0)

    def close(self) -> None:
        self._free.clear()
        self._free = []  # buffers that are returned later go to the old list, and are freed with it

    def _buffer(self, size_bytes: int) -> NDArray[np.uint8]:
        """Return a pooled buffer, or a new one in place of as many pooled bytes, so the pool stays within its peak."""
        for at, free in enumerate(self._free):
            if size_bytes <= len(free) <= _MAX_WASTE * size_bytes:
                return self._free.pop(at)
        dropped_bytes = 0
        while self._free and dropped_bytes < size_bytes:
            dropped_bytes += len(self._free.pop(0))
        return np.empty(size_bytes, np.uint8)

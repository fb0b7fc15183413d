"""A pool of memory for payloads on their way to or from the server. Faulting in fresh pages costs more than a copy."""

import weakref

import numpy as np
from numpy.typing import NDArray

_STEP_BYTES = 64 << 10
_MIN_BYTES = 256 << 10  # smaller buffers are not pooled, since malloc reuses those itself
_MAX_WASTE = 1.25


class WireBuffers:
    """A pool of buffers. One is reused only when nothing refers to it: a connection may hold it beyond its call."""

    def __init__(self) -> None:
        self._free: list[NDArray[np.uint8]] = []  # any thread may drop the last reference, and so append
        self._in_demand = self._is_closed = False
        self._scrubs = 0

    def take(self, size_bytes: int) -> NDArray[np.uint8]:
        if size_bytes < _MIN_BYTES:
            return np.empty(size_bytes, np.uint8)
        self._in_demand, buffer = True, self._buffer(size_bytes + -size_bytes % _STEP_BYTES)
        # Not a slice: slices of a slice would refer to `buffer`, and not keep `copy` alive.
        copy = np.frombuffer(buffer.data, np.uint8, size_bytes)
        weakref.finalize(copy, self._give, buffer, self._scrubs).atexit = False
        return copy

    def tick(self) -> None:
        """Free the pooled memory if none was taken since the last tick."""
        if not self._in_demand:
            self._free.clear()
        self._in_demand = False

    def scrub(self) -> None:
        """Fill the pooled buffers with zeros, and free them. Those that are in use follow when they come back."""
        self._scrubs += 1
        while self._free:
            self._free.pop().fill(0)

    def close(self) -> None:
        self._is_closed = True
        self._free.clear()

    def _give(self, buffer: NDArray[np.uint8], scrubs: int) -> None:
        if scrubs != self._scrubs:
            buffer.fill(0)
        elif not self._is_closed:
            self._free.append(buffer)

    def _buffer(self, size_bytes: int) -> NDArray[np.uint8]:
        """Return a pooled buffer, or a new one in place of as many pooled bytes, so the pool stays within its peak."""
        for at, free in enumerate(self._free):
            if size_bytes <= len(free) <= _MAX_WASTE * size_bytes:
                return self._free.pop(at)
        dropped_bytes = 0
        while self._free and dropped_bytes < size_bytes:
            dropped_bytes += len(self._free.pop(0))
        return np.empty(size_bytes, np.uint8)

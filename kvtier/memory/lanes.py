"""A lane: one of kvtier's streams on a GPU, with the scratch memory that only that stream uses.

A stream runs its work in order. So any number of steps can be queued over one scratch, with no event between them.
"""

import threading
from typing import Any

import torch

from kvtier.memory.copier import GPU_COPY_BYTES, INDEX_BYTES, LANE_BYTES

INDEX_AT = GPU_COPY_BYTES
"""Where in the scratch a kernel's row numbers begin. The packed blocks come before them."""
TABLE_AT = INDEX_AT + INDEX_BYTES
"""Where the table begins that the row numbers are computed from."""

_MAX_VIEWS = 4096
_WIDEST_WORD_BYTES = 16


class ByteViews:
    """A byte tensor, and the views that have been made of it. They are kept, since to make one gives up the GIL."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.address = tensor, tensor.data_ptr()
        self._views: dict[object, torch.Tensor] = {}

    def view(self, offset: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
        """`offset` counts bytes, and `strides` count items."""
        if (view := self._views.get(key := (offset, dtype, shape, strides))) is None:
            if len(self._views) >= _MAX_VIEWS:
                self._views = {}
            whole = self.tensor.view(dtype)
            view = self._views[key] = whole.as_strided(shape, strides, offset // dtype.itemsize)
        return view


class Lane:
    """Whoever queues work on a lane holds its lock, and has made its stream the current one."""

    def __init__(self, stream: Any, device: torch.device) -> None:
        self.stream, self._device = stream, device
        self.lock = threading.RLock()
        self.indexed: tuple[object, range] = None, range(0)
        """Whose row numbers the scratch holds once the queued work has run, and for which blocks."""
        self._scratch: ByteViews | None = None
        self._overflow: ByteViews | None = None

    def scratch(self) -> ByteViews:
        """Return the scratch, which is taken from the device the first time."""
        if self._scratch is None:
            self._scratch = self._allocate(LANE_BYTES)
        return self._scratch

    def room(self, size_bytes: int) -> ByteViews:
        """Return memory for one step's packed bytes. Only a single huge layer of a block can outgrow the scratch."""
        if size_bytes <= GPU_COPY_BYTES:
            return self.scratch()
        if self._overflow is None or len(self._overflow.tensor) < size_bytes:
            self._overflow = self._allocate(size_bytes + -size_bytes % _WIDEST_WORD_BYTES)
        return self._overflow

    def drop_scratch(self) -> None:
        """Torch reuses the memory only for the same stream, so work that is still queued is safe."""
        with self.lock:
            self._scratch, self._overflow, self.indexed = None, None, (None, range(0))

    def _allocate(self, size_bytes: int) -> ByteViews:
        return ByteViews(torch.empty(size_bytes, dtype=torch.uint8, device=self._device))

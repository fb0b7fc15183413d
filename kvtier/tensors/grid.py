"""Describing a caller's tensors as equal runs of bytes, so that one call can copy a batch out of all of them."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch

from kvtier.columns import Numbers
from kvtier.memory.gpu import Gpu
from kvtier.tensors.views import KVView

# Each run costs an index entry. With shorter runs, the index would be more than an eighth of the bytes moved.
_MIN_RUN_BYTES = 64
_WORDS = {16: torch.complex128, 8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


@dataclass(frozen=True, slots=True)
class Grid:
    """Where the runs of a `KVView` lie in memory.

    A *plane* is one layer's keys or values. A *unit* is a fixed number of consecutive tokens in a plane, chosen so
    that no unit crosses a page boundary. Every unit consists of the same pattern of runs.
    """

    planes: Numbers
    """The address of each plane, in the order in which a chunk stores them."""
    page_bytes: int
    token_bytes: int
    within: Numbers
    """The offset of each run from the start of its unit."""
    run_bytes: int
    memory: torch.Tensor | None = field(repr=False)
    """On a GPU, a tensor over all memory from the first plane to the last, one run a row. Touch only the planes."""

    @classmethod
    def of(cls, view: KVView, unit_tokens: int, gpu: Gpu | None) -> Self | None:
        """Return the grid of a view, or None if its runs are tiny or its tensors are not laid out alike."""
        first, shape = view.tensors[0], view.shape
        if any(own.strides != first.strides for own in view.tensors):
            return None
        item_bytes = first.tensor.itemsize
        strides = [stride * item_bytes * (size > 1) for size, stride in zip(shape, first.strides, strict=True)]
        planes = _planes(view, strides)
        axes, run_bytes = list(zip((unit_tokens, *shape[4:]), strides[3:], strict=True)), item_bytes
        while axes and (axes[-1][0] == 1 or axes[-1][1] == run_bytes):
            run_bytes *= axes.pop()[0]
        if gpu is not None:  # a kernel takes rows of one tensor, so runs must be whole rows apart
            steps = [strides[2], strides[3] * unit_tokens, *(stride for size, stride in axes if size > 1)]
            row_bytes = math.gcd(run_bytes, *steps, *(planes - planes[0]).tolist())
            axes, run_bytes = [*axes, (run_bytes // row_bytes, row_bytes)], row_bytes
        if run_bytes < _MIN_RUN_BYTES:
            return None
        within = np.zeros(1, np.int64)
        for size, stride in axes:
            within = np.add.outer(within, np.arange(size) * stride).ravel()
        memory = None
        if gpu is not None:
            start, end = int(planes.min()), int(planes.max()) + item_bytes
            end += sum((size - 1) * stride for size, stride in zip(shape[2:], strides[2:], strict=True))
            memory = gpu.bytes_at(start, end - start - (end - start) % run_bytes).view(-1, run_bytes)
        return cls(planes, strides[2], strides[3], within, run_bytes, memory)

    def vectors(self, pages: Numbers, tokens: Numbers) -> Numbers:
        """Given each unit's page and first token as [chunk, unit], return each chunk's addresses and lengths."""
        units = self._units(pages, tokens)
        vectors = np.empty((*units.shape, len(self.within), 2), np.int64)
        np.add(units[..., None], self.within, out=vectors[..., 0])
        vectors[..., 1] = self.run_bytes
        return vectors.reshape(len(pages), -1, 2)

    def exchange(self, pages: Numbers, tokens: Numbers, chunks: torch.Tensor, gather: bool) -> None:
        """Queue one kernel that gathers these units into bytes on the same GPU, or scatters them from there."""
        assert self.memory is not None
        start = self.memory.data_ptr()
        index = self._upload(self._units(pages, tokens) - start)
        if len(self.within) > 1:
            index = (index.unsqueeze(-1) + self._upload(self.within)).flatten(2)
        # The widest words copy fastest, but a scatter takes integers. In deterministic mode, which any thread can
        # switch on at any time, it multiplies each word by one, and a half that looks like a NaN spoils a complex word.
        word = _WORDS[math.gcd(16 if gather else 8, self.run_bytes, start, chunks.data_ptr())]
        rows, packed = self.memory.view(word), chunks.view(*index.shape, self.run_bytes).view(word)
        if gather:
            torch.index_select(rows, 0, index.view(-1), out=packed.view(-1, rows.shape[1]))
        else:
            # Torch's deterministic mode would copy all of `rows` out and back if it were not contiguous.
            rows.index_put_((index,), packed)

    def _units(self, pages: Numbers, tokens: Numbers) -> Numbers:
        """Return addresses as [chunk, plane, unit]."""
        return (pages * self.page_bytes + tokens * self.token_bytes)[:, None] + self.planes[:, None]

    def _upload(self, offsets: Numbers) -> torch.Tensor:
        """Copy byte offsets to the GPU, as row numbers.

        The array may be freed at once: the driver has read pageable memory by the time that even an async copy returns.
        """
        assert self.memory is not None
        return torch.from_numpy(offsets // self.run_bytes).to(self.memory.device, non_blocking=True)


def _planes(view: KVView, strides: list[int]) -> Numbers:
    layer, kv, address = np.array([(own.layer, own.kv, own.tensor.data_ptr()) for own in view.tensors]).T
    own_layers, own_kvs = np.arange(view.shape[0])[:, None, None], np.arange(view.shape[1])[:, None]
    planes = np.empty((layer.max() + len(own_layers), kv.max() + len(own_kvs)), np.int64)
    planes[layer + own_layers, kv + own_kvs] = address + own_layers * strides[0] + own_kvs * strides[1]
    return planes.ravel()

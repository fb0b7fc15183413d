"""Describing a caller's tensors as equal runs of bytes, so that one call can copy a batch out of all of them."""

import math
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch

from kvtier.columns import Numbers
from kvtier.memory.gpu import Gpu
from kvtier.memory.row_table import MIN_ROW_BYTES, RowTable
from kvtier.tensors.views import KVView

_KEPT_GRIDS = 32

_Places = tuple[tuple[int, int, int], ...]  # each tensor's first layer, its first plane in that, and its address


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

    @staticmethod
    def of(view: KVView, unit_tokens: int, gpu: Gpu | None) -> "Grid | None":
        """Return the grid of a view, or None if its runs are tiny or its tensors are not laid out alike."""
        first = view.tensors[0]
        if any(own.strides != first.strides for own in view.tensors):
            return None
        places = tuple((own.layer, own.kv, own.tensor.data_ptr()) for own in view.tensors)
        return _grid(places, view.shape, first.strides, first.tensor.itemsize, unit_tokens, gpu)

    def vectors(self, pages: Numbers, tokens: Numbers, planes: range) -> Numbers:
        """Given each unit's page and first token as [chunk, unit], return each chunk's addresses and lengths."""
        units = self._offsets(pages, tokens)[:, None] + self.planes[planes.start : planes.stop, None]
        vectors = np.empty((*units.shape, len(self.within), 2), np.int64)
        np.add(units[..., None], self.within, out=vectors[..., 0])
        vectors[..., 1] = self.run_bytes
        return vectors.reshape(len(pages), -1, 2)

    def table(self, gpu: Gpu, pages: Numbers, tokens: Numbers) -> RowTable | None:
        """Return the same units as rows of `memory`, or None if a lane has no room for one chunk's row numbers."""
        assert self.memory is not None
        if not RowTable.room(len(self.planes) * len(self.within), pages.shape[1]):
            return None
        pattern = (self.planes - self.memory.data_ptr())[:, None] + self.within
        return RowTable(gpu, self.memory, pattern // self.run_bytes, self._offsets(pages, tokens) // self.run_bytes)

    def _offsets(self, pages: Numbers, tokens: Numbers) -> Numbers:
        return pages * self.page_bytes + tokens * self.token_bytes


@lru_cache(_KEPT_GRIDS)
def _grid(
    places: _Places,
    shape: tuple[int, ...],
    item_strides: tuple[int, ...],
    item_bytes: int,
    unit_tokens: int,
    gpu: Gpu | None,
) -> Grid | None:
    """A grid follows from these numbers and owns no tensor's memory. So all calls on one pool can share it."""
    strides = [stride * item_bytes * (size > 1) for size, stride in zip(shape, item_strides, strict=True)]
    planes = _planes(places, shape, strides)
    axes, run_bytes = list(zip((unit_tokens, *shape[4:]), strides[3:], strict=True)), item_bytes
    while axes and (axes[-1][0] == 1 or axes[-1][1] == run_bytes):
        run_bytes *= axes.pop()[0]
    if gpu is not None:  # a kernel takes rows of one tensor, so runs must be whole rows apart
        steps = [strides[2], strides[3] * unit_tokens, *(stride for size, stride in axes if size > 1)]
        row_bytes = math.gcd(run_bytes, *steps, *(planes - planes[0]).tolist())
        axes, run_bytes = [*axes, (run_bytes // row_bytes, row_bytes)], row_bytes
    if run_bytes < MIN_ROW_BYTES:
        return None
    within = np.zeros(1, np.int64)
    for size, stride in axes:
        within = np.add.outer(within, np.arange(size) * stride).ravel()
    memory = None
    if gpu is not None:
        start, end = int(planes.min()), int(planes.max()) + item_bytes
        end += sum((size - 1) * stride for size, stride in zip(shape[2:], strides[2:], strict=True))
        memory = gpu.bytes_at(start, end - start - (end - start) % run_bytes).view(-1, run_bytes)
    return Grid(planes, strides[2], strides[3], within, run_bytes, memory)


def _planes(places: _Places, shape: tuple[int, ...], strides: list[int]) -> Numbers:
    layer, kv, address = np.array(places).T
    own_layers, own_kvs = np.arange(shape[0])[:, None, None], np.arange(shape[1])[:, None]
    planes = np.empty((layer.max() + len(own_layers), kv.max() + len(own_kvs)), np.int64)
    planes[layer + own_layers, kv + own_kvs] = address + own_layers * strides[0] + own_kvs * strides[1]
    return planes.ravel()

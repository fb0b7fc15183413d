"""Gathering blocks that lie in scattered rows of GPU memory into packed bytes, and scattering them, with one kernel."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from kvtier.columns import Numbers
from kvtier.memory.buffers import Run, Runs, merge, runs_within
from kvtier.memory.copier import GPU_COPY_BYTES, INDEX_BYTES, TABLE_BYTES
from kvtier.memory.gpu import Gpu
from kvtier.memory.hbm_pool import PoolBuffers, by_address
from kvtier.memory.lanes import INDEX_AT, TABLE_AT, ByteViews, Lane

MIN_ROW_BYTES = 64
"""Each row costs an index entry. With shorter rows, the index would be more than an eighth of the bytes moved."""
LONG_RUN_BYTES = 1 << 20
"""From this length on, a copy for each run is as fast as a large one, and needs neither scratch nor a kernel."""

_WORDS = {16: torch.complex128, 8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_ENTRY_BYTES = 8
_TRIAL_ROW_BYTES, _TRIAL_ROWS = 256, (2, 64)  # torch gathers a few rows with another kernel than many


class Step(NamedTuple):
    """Some layers of some blocks, and where on the GPU they lie packed, one block after the other."""

    lane: Lane
    blocks: range
    layers: range
    packed: ByteViews
    offset: int


class RowTable:
    """Where one call's blocks lie. A block is [plane, unit, run], and each run is a row of `memory`.

    The row is `units[block, unit] + pattern[plane, run]`. A lane is sent the two arrays once, from pinned memory, and
    adds them up on the GPU for as many blocks as its scratch has room for.
    """

    def __init__(self, gpu: Gpu, memory: torch.Tensor, pattern: Numbers, units: Numbers) -> None:
        self._gpu, self._memory, self._id = gpu, memory, object()
        (self._planes, self._runs), (self._count, self._units) = pattern.shape, units.shape
        self.max_blocks = self.room(pattern.size, self._units)
        self._numbers = gpu.pinned(pattern.size + units.size)
        np.concatenate([pattern.ravel(), units.ravel()], out=self._numbers)
        self._rows: dict[torch.dtype, torch.Tensor] = {}

    @staticmethod
    def room(pattern_entries: int, units: int) -> int:
        """Return for how many blocks a lane can hold the row numbers."""
        table_room = TABLE_BYTES // _ENTRY_BYTES - pattern_entries
        return max(min(INDEX_BYTES // _ENTRY_BYTES // (pattern_entries * units), table_room // units), 0)

    def move(self, step: Step, first: int, planes: range, skip_bytes: int, *, gather: bool) -> None:
        """Queue the kernel of a step, whose blocks count from the table's block `first`.

        Each packed plane begins with `skip_bytes` that are not the table's, which only a scatter may have.
        """
        blocks, row_bytes = range(first + step.blocks.start, first + step.blocks.stop), self._memory.shape[1]
        plane_rows, offset = self._units * self._runs, step.offset + skip_bytes
        # The widest words copy fastest, but a scatter takes integers. In deterministic mode, which any thread can
        # switch on at any time, it multiplies each word by one, and a half that looks like a NaN spoils a complex word.
        word_bytes = math.gcd(16 if gather else 8, row_bytes, self._memory.data_ptr(), step.offset, skip_bytes)
        word, width = _WORDS[word_bytes], row_bytes // word_bytes
        if (rows := self._rows.get(word)) is None:
            rows = self._rows[word] = self._memory.view(word)
        entry = ((blocks.start - self._index(step.lane, blocks)) * self._planes + planes.start) * plane_rows
        scratch, index_at = step.lane.scratch(), INDEX_AT + entry * _ENTRY_BYTES
        if gather:  # its step is whole blocks or a part of one, so its row numbers follow one another
            count = len(blocks) * len(planes) * plane_rows
            index = scratch.view(index_at, torch.int64, (count,), (1,))
            torch.index_select(rows, 0, index, out=step.packed.view(offset, word, (count, width), (width, 1)))
            return
        shape, plane_words = (len(blocks), len(planes), plane_rows), plane_rows * width + skip_bytes // word_bytes
        index = scratch.view(index_at, torch.int64, shape, (self._planes * plane_rows, plane_rows, 1))
        packed = step.packed.view(offset, word, (*shape, width), (len(planes) * plane_words, plane_words, width, 1))
        # Torch's deterministic mode would copy all of `rows` out and back if it were not contiguous.
        rows.index_put_((index,), packed)

    def _index(self, lane: Lane, blocks: range) -> int:
        """See that a lane has the row numbers of these blocks. Return the first block that it has them for."""
        owner, held = lane.indexed
        if owner is self._id and held.start <= blocks.start and blocks.stop <= held.stop:
            return held.start
        first = 0 if self._count <= self.max_blocks else blocks.start
        held, lane.indexed = range(first, min(first + self.max_blocks, self._count)), (None, range(0))
        planes, units, runs, scratch = self._planes, self._units, self._runs, lane.scratch()
        size, units_at = planes * runs, TABLE_AT + planes * runs * _ENTRY_BYTES
        self._gpu.upload(lane, scratch.address + TABLE_AT, self._numbers[: size + (0 if first else len(held) * units)])
        if first:
            own = self._numbers[size + first * units : size + held.stop * units]
            self._gpu.upload(lane, scratch.address + units_at, own)
        shape, strides = (len(held), planes, units, runs), (size * units, units * runs, runs, 1)
        torch.add(
            scratch.view(units_at, torch.int64, (len(held), 1, units, 1), (units, units, 1, 1)),
            scratch.view(TABLE_AT, torch.int64, (planes, 1, runs), (runs, runs, 1)),
            out=scratch.view(INDEX_AT, torch.int64, shape, strides),
        )
        lane.indexed = self._id, held
        return first


def load_kernels(gpu: Gpu) -> None:
    """Run the kernels once on a lane's scratch. The first launch of each waits for all that the GPU is running.

    The scratch's second half stands for a caller's memory, in which two blocks of two units all begin at row 0.
    """
    for rows in _TRIAL_ROWS:
        with gpu.lane(True) as lane:  # to leave it waits for the upload, which the table must outlive
            scratch = lane.scratch()
            memory = gpu.bytes_at(scratch.address + GPU_COPY_BYTES // 2, _TRIAL_ROW_BYTES * rows)
            table = RowTable(gpu, memory.view(-1, _TRIAL_ROW_BYTES), np.arange(rows)[None], np.zeros((2, 2), np.int64))
            for gather in True, False:
                table.move(Step(lane, range(2), range(1), scratch, 0), 0, range(1), 0, gather=gather)


def through_scratch(
    gpu: Gpu, other: object, layers: range, max_blocks: int, arrange: Callable[[Step], None], *, gather: bool
) -> None:
    """Copy blocks of one size to or from `other`, packed, in steps that fit a lane's scratch.

    `other` holds these `layers` of each block. `arrange` queues the kernels between a step's packed bytes and the
    caller's memory. Blocks that lie side by side in the HBM tier are packed already, and are used in place.
    """
    host = by_address(other)
    pool = other.pool if isinstance(other, PoolBuffers) and other.on_gpu else None
    with gpu.copying():
        for blocks, own_layers, runs in _steps(host.runs, host.sizes[0], layers, max_blocks):
            with gpu.lane(not gather) as lane:
                if pool is not None and len(runs) == 1:
                    arrange(Step(lane, blocks, own_layers, pool.views, runs[0][0] - pool.views.address))
                    continue
                size_bytes = sum(length for _, length in runs)
                step = Step(lane, blocks, own_layers, lane.room(size_bytes), 0)
                if gather:
                    arrange(step)
                packed = [(step.packed.address, size_bytes)]
                gpu.queue_copies(lane, packed, runs, inward=not gather, on_gpu=pool is not None)
                if not gather:
                    arrange(step)


def _steps(
    blocks: Sequence[Runs], block_bytes: int, layers: range, max_blocks: int
) -> Iterator[tuple[range, range, list[Run]]]:
    """Yield each step's blocks, layers and runs. A block that is larger than the scratch is cut between layers."""
    if count := min(GPU_COPY_BYTES // block_bytes, max_blocks):
        for first in range(0, len(blocks), count):
            yield range(first, min(first + count, len(blocks))), layers, merge(blocks[first : first + count])
        return
    layer_bytes = block_bytes // len(layers)
    count = max(GPU_COPY_BYTES // layer_bytes, 1)
    for number, runs in enumerate(blocks):
        for at in range(0, len(layers), count):
            own = layers[at : at + count]
            yield range(number, number + 1), own, merge([runs_within(runs, at * layer_bytes, len(own) * layer_bytes)])

"""Gathering a caller's tokens into chunks, and scattering them back.

A chunk is [layer, kv, token, head, dim], contiguous, however the caller's tensors lie.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from kvtier.memory.buffers import Buffers, HostBuffers, copy, merge
from kvtier.memory.gpu import Gpu, host_bytes
from kvtier.memory.hbm_pool import assign, by_address
from kvtier.memory.pieces import Pieces
from kvtier.memory.row_table import LONG_RUN_BYTES, RowTable, Step, through_scratch
from kvtier.tensors.capture import CallerStream
from kvtier.tensors.grid import Grid
from kvtier.tensors.layout import PartSlice
from kvtier.tensors.views import KVView

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}

_Units = tuple[int, NDArray[np.int64], NDArray[np.int64]]


@dataclass(frozen=True, slots=True)
class Chunks:
    """Chunks `first` to `first + count` of a view, as `Buffers`. Rows before `start` are not touched."""

    view: KVView
    block: PartSlice
    """What a block holds of a chunk: its last `block.rows` rows."""
    step: int
    """How many rows a chunk has."""
    first: int
    count: int
    start: int
    stream: CallerStream
    layers: range | None = None
    """For a load layer by layer: the only layers that are copied. A block is then just their bytes."""
    whole: range | None = None
    """For a `cut`: the chunks of the whole call."""
    tables: dict[range, RowTable | None] = field(default_factory=dict)
    """The tables that have been built, by the chunks that they cover. Every `cut` shares this dict."""

    rank: ClassVar[int] = 2

    @property
    def sizes(self) -> list[int]:
        size_bytes = self.block.size_bytes
        return [
            size_bytes if self.layers is None else size_bytes // self.block.shape[0] * len(self.layers)
        ] * self.count

    @property
    def on_gpu(self) -> bool:
        return self.stream.fence is not None

    def cut(self, start: int, stop: int) -> "Chunks":
        given = self.view, self.block, self.step, self.first + start, stop - start, self.start, self.stream
        return Chunks(*given, self.layers, self._whole(), self.tables)  # several times as fast as `replace`

    def lend(self) -> HostBuffers | None:
        """Return the chunks for a drive to use in place, if they are on the CPU and every run is whole memory pages."""
        pieces = self.pieces()
        return None if pieces is None else pieces.lend()

    async def ready(self) -> None:
        if self.stream.fence is not None:
            await self.stream.fence.passed()

    def copy_to(self, other: Buffers) -> None:
        self._exchange(other, gather=True)

    def copy_from(self, other: Buffers) -> None:
        self._exchange(other, gather=False)

    def _first_row(self, chunk: int) -> int:
        return (chunk + 1) * self.step - self.block.rows

    def _whole(self) -> range:
        return self.whole or range(self.first, self.first + self.count)

    def _layers(self) -> range:
        return self.layers or range(self.block.shape[0])

    def _planes(self, layers: range) -> range:
        return range(layers.start * self.block.shape[1], layers.stop * self.block.shape[1])

    def _of_layers(self, layers: range) -> "Chunks":
        """Return the same chunks of a view that has only these layers."""
        if len(layers) == self.block.shape[0]:
            return self
        return replace(self, view=self.view.of_layers(layers), block=replace(self.block, layers=layers), layers=None)

    def pieces(self) -> Pieces | None:
        """Return the runs of memory that the chunks lie in. None for GPU memory, a partial chunk, or tiny runs."""
        first_token = self._first_row(self.first)
        if self.on_gpu or self.start > first_token:
            return None
        unit, pages, offsets = self._units(first_token, self.count, self.block.rows)
        if (grid := self._grid(unit)) is None:
            return None
        return Pieces(grid.vectors(pages, offsets, self._planes(self._layers())), self.sizes, self)

    def _grid(self, unit: int) -> Grid | None:
        grids = self.view.grids
        if unit not in grids:
            grids[unit] = Grid.of(self.view, unit, self.stream.gpu)
        grid: Grid | None = grids[unit]
        return grid

    def _exchange(self, other: Buffers, *, gather: bool) -> None:
        if (gpu := self.stream.gpu) is not None:
            with gpu.copying():
                head = int(self.start > self._first_row(self.first))  # a chunk that is loaded only in part
                for start, stop in (0, head), (head, self.count):
                    if start < stop:
                        self.cut(start, stop)._exchange_on_gpu(gpu, other.cut(start, stop), gather)
        elif not other.on_gpu and (runs := self.pieces()):
            (runs.copy_to if gather else runs.copy_from)(by_address(other))
        else:
            with torch.inference_mode():  # which lets a copy write tensors that were made in it
                self._of_layers(self._layers())._exchange_by_tensor(other, gather)

    def _exchange_by_tensor(self, other: Buffers, gather: bool) -> None:
        """Copy CPU tensors one by one: in place if `other` is host memory in whole chunks, else through a buffer."""
        chunk_bytes, runs, first = self.sizes[0], merge(by_address(other).runs), self.first
        if not (other.on_gpu or any(length % chunk_bytes for _, length in runs)):
            for address, length in runs:
                self._arrange(host_bytes(address, length), first, gather)
                first += length // chunk_bytes
            return
        packed = torch.empty(self.count * chunk_bytes, dtype=torch.uint8, device="cpu")
        buffer = HostBuffers([[(packed.data_ptr(), len(packed))]], [len(packed)], packed)
        if gather:
            self._arrange(packed, first, gather)
        copy(*((buffer, other) if gather else (other, buffer)))
        if not gather:
            self._arrange(packed, first, gather)

    def _exchange_on_gpu(self, gpu: Gpu, other: Buffers, gather: bool) -> None:
        """Queue the copies of whole chunks, or of the one chunk in which `start` lies."""
        rows, first_token, whole = self.block.rows, self._first_row(self.first), self._whole()
        skip = max(self.start - first_token, 0)
        head = int(self.start > self._first_row(whole.start))
        covered = whole[:1] if skip else whole[head:]
        with gpu.planning:
            grid = self._grid(self._unit(first_token + skip, rows - skip))
            is_direct = grid is not None and grid.run_bytes >= LONG_RUN_BYTES and not (skip or other.on_gpu)
            if grid is not None and not is_direct and covered not in self.tables:
                units = self._units(self._first_row(covered.start) + skip, len(covered), rows - skip)
                self.tables[covered] = grid.table(gpu, *units[1:])
        if grid is not None and is_direct:
            vectors = grid.vectors(*self._units(first_token, self.count, rows)[1:], self._planes(self._layers()))
            with gpu.lane(not gather) as lane:
                mine, theirs = vectors.reshape(-1, 2).tolist(), merge(by_address(other).runs)
                gpu.queue_copies(lane, mine, theirs, inward=not gather, on_gpu=False)
            return
        table, (layers, planes, *_) = self.tables.get(covered), self.block.shape
        layer_bytes = self.block.size_bytes // layers

        def arrange(step: Step) -> None:
            if table is not None:
                skip_bytes = skip * layer_bytes // (planes * rows)
                table.move(step, self.first - covered.start, self._planes(step.layers), skip_bytes, gather=gather)
            else:
                packed = step.packed.tensor[step.offset :][: len(step.blocks) * len(step.layers) * layer_bytes]
                self._of_layers(step.layers)._arrange(packed, self.first + step.blocks.start, gather)

        through_scratch(gpu, other, self._layers(), table.max_blocks if table else self.count, arrange, gather=gather)

    def _arrange(self, packed: torch.Tensor, first: int, gather: bool) -> None:
        """Copy between the view and whole chunks that lie one after another on the same device."""
        layers, planes, tokens, heads, _ = self.block.shape
        chunks = packed.view(packed.numel() // self.block.size_bytes, layers, planes, tokens, heads, -1)
        first_token = self._first_row(first)
        if self.start > first_token:
            self._move(chunks[:1, :, :, self.start - first_token :], self.start, gather)
            chunks, first_token = chunks[1:], first_token + self.step
        if chunks.shape[0]:
            self._move(chunks, first_token, gather)

    def _move(self, chunks: torch.Tensor, first_token: int, gather: bool) -> None:
        """Copy between the view and `chunks`, tensor by tensor."""
        count, tokens = chunks.shape[0], chunks.shape[3]
        unit, pages, offsets = self._units(first_token, count, tokens)
        if self.view.table is not None:
            index = torch.from_numpy(np.stack([pages, offsets // unit])).to(self.view.device, non_blocking=True)
        for layer, kv, given, strides in self.view.tensors:
            tensor = given.as_strided(self.view.shape, strides)
            words = _as_words(tensor)
            theirs = chunks.view(words.dtype)[:, layer : layer + tensor.shape[0], kv : kv + tensor.shape[1]]
            theirs = theirs.movedim(0, 2)
            if self.view.table is None:
                rows = words[:, :, 0].narrow(2, first_token, (count - 1) * self.step + tokens)
                mine = rows.unfold(2, tokens, self.step).movedim(-1, 3)
                source, dest = (mine, theirs) if gather else (theirs, mine)
                assign(dest, source, on_gpu=self.on_gpu)
                continue
            mine, theirs = torch.unflatten(words, 3, (-1, unit)), torch.unflatten(theirs, 3, (-1, unit))
            if not self.on_gpu:
                _exchange_pages(mine.numpy(), index.numpy(), theirs.numpy(), gather)
            elif gather:  # `mine[:, :, *index]`, but straight into place
                torch.ops.aten.index.Tensor_out(mine, [None, None, *index], out=theirs)
            else:
                _exchange_pages(mine, index, theirs, gather)

    def _unit(self, first_token: int, tokens: int) -> int:
        return math.gcd(0 if self.view.table is None else self.view.page_tokens, tokens, first_token, self.step)

    def _units(self, first_token: int, count: int, tokens: int) -> _Units:
        """Cut chunks into the longest units that no page boundary crosses.

        Return that length, and each unit's page and its first token in the page, as [chunk, unit].
        """
        table, page_tokens, unit = self.view.table, self.view.page_tokens, self._unit(first_token, tokens)
        starts = np.arange(first_token, first_token + count * self.step, self.step)[:, None] + np.arange(
            0, tokens, unit
        )
        pages, offsets = np.divmod(starts, page_tokens)
        return unit, pages if table is None else table[pages], offsets


def _exchange_pages(pool: Any, index: Any, packed: Any, gather: bool) -> None:
    """Gather or scatter the indexed pages. The arguments may be numpy arrays or tensors, which index alike."""
    if gather:
        packed[...] = pool[:, :, index[0], index[1]]
    else:
        pool[:, :, index[0], index[1]] = packed


def _as_words(tensor: torch.Tensor) -> torch.Tensor:
    """View as the widest integers that fit: they copy faster, keep a NaN's bits, and need no fp8 kernels."""
    for width in (8, 4, 2):
        if width > tensor.itemsize and not tensor.data_ptr() % width:
            with suppress(RuntimeError):
                return tensor.view(_WORDS[width])
    return tensor.view(_WORDS[tensor.itemsize])

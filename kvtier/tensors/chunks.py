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

from kvtier.memory.buffers import Buffers, HostBuffers
from kvtier.memory.copier import GPU_COPY_BYTES
from kvtier.memory.hbm_pool import PoolBuffers, assign, copying, spans
from kvtier.memory.pieces import Pieces
from kvtier.tensors.capture import CallerStream
from kvtier.tensors.grid import Grid
from kvtier.tensors.layout import PartSlice
from kvtier.tensors.views import KVView

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_SMALL_ALLOCATION_BYTES = 1 << 20  # torch serves allocations up to this size from a separate pool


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
    grids: dict[int, Grid | None] = field(default_factory=dict)
    """The grids that have been built, by the number of tokens in their unit. Every `cut` shares this dict."""

    rank: ClassVar[int] = 2

    @property
    def sizes(self) -> list[int]:
        return [self.block.size_bytes] * self.count

    @property
    def on_gpu(self) -> bool:
        return self.stream.streams is not None

    def cut(self, start: int, stop: int) -> "Chunks":
        return replace(self, first=self.first + start, count=stop - start)

    def lend(self) -> HostBuffers | None:
        """Return the chunks for a drive to use in place, if they are on the CPU and every run is whole memory pages."""
        pieces = self._pieces()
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

    def _pieces(self) -> Pieces | None:
        """Return the runs of memory that the chunks lie in. None for GPU memory, a partial chunk, or tiny runs."""
        first_token = self._first_row(self.first)
        if self.on_gpu or self.start > first_token:
            return None
        unit, pages, offsets = self._units(first_token, self.count, self.block.rows)
        grid = self._grid(unit)
        return None if grid is None else Pieces(grid.vectors(pages, offsets), self.sizes, self)

    def _grid(self, unit: int) -> Grid | None:
        if unit not in self.grids:
            self.grids[unit] = Grid.of(self.view, unit, self.stream.streams)
        return self.grids[unit]

    def _exchange(self, other: Buffers, *, gather: bool) -> None:
        if not other.on_gpu and (runs := self._pieces()):
            host = other.on_host() if isinstance(other, PoolBuffers) else other
            (runs.copy_to if gather else runs.copy_from)(host)
            return
        chunk_bytes, pieces = self.sizes[0], spans(other)
        lengths = [piece.numel() for piece in pieces]
        with copying(
            self.stream.streams or (other.pool.gpu if isinstance(other, PoolBuffers) else None), self.stream.fence
        ):
            # On a GPU, one kernel and a copy for each piece beat a kernel for each piece.
            in_place = len(pieces) == 1 if self.on_gpu else not any(length % chunk_bytes for length in lengths)
            if in_place and self.on_gpu == other.on_gpu:
                first = self.first
                for piece in pieces:
                    self._arrange(piece, first, gather)
                    first += len(piece) // chunk_bytes
                return
            packed = self._scratch(sum(lengths))
            if gather:
                self._arrange(packed, self.first, gather)
            for mine, theirs in zip(packed.split_with_sizes(lengths) if pieces[1:] else [packed], pieces, strict=True):
                source, dest = (mine, theirs) if gather else (theirs, mine)
                if other.on_gpu and not self.on_gpu:
                    dest.copy_(source)  # a blocking copy, because the CPU reads the result next
                else:
                    assign(dest, source, on_gpu=self.on_gpu)
            if not gather:
                self._arrange(packed, self.first, gather)

    def _scratch(self, size_bytes: int) -> torch.Tensor:
        """Return temporary memory. GPU copies all ask for one size, since torch would cache a block for each size."""
        if self.on_gpu and _SMALL_ALLOCATION_BYTES < size_bytes < GPU_COPY_BYTES:
            return torch.empty(GPU_COPY_BYTES, dtype=torch.uint8, device=self.view.device)[:size_bytes]
        return torch.empty(size_bytes, dtype=torch.uint8, device=self.view.device)

    def _arrange(self, packed: torch.Tensor, first: int, gather: bool) -> None:
        """Copy between the view and whole chunks that lie one after another on the same device."""
        layers, planes, tokens, heads, _ = self.block.shape
        chunks = packed.view(packed.numel() // self.sizes[0], layers, planes, tokens, heads, -1)
        first_token = self._first_row(first)
        if self.start > first_token:
            self._move(chunks[:1, :, :, self.start - first_token :], self.start, gather)
            chunks, first_token = chunks[1:], first_token + self.step
        if chunks.shape[0]:
            self._move(chunks, first_token, gather)

    def _move(self, chunks: torch.Tensor, first_token: int, gather: bool) -> None:
        """Copy between the view and `chunks`: in one kernel on a GPU with a grid, and else tensor by tensor."""
        count, tokens = chunks.shape[0], chunks.shape[3]
        unit, pages, offsets = self._units(first_token, count, tokens)
        if self.on_gpu and (grid := self._grid(unit)):
            grid.exchange(pages, offsets, chunks, gather)
            return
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

    def _units(self, first_token: int, count: int, tokens: int) -> tuple[int, NDArray[np.int64], NDArray[np.int64]]:
        """Cut chunks into the longest units that no page boundary crosses.

        Return that length, and each unit's page and its first token in the page, as [chunk, unit].
        """
        table, page_tokens = self.view.table, self.view.page_tokens
        unit = math.gcd(0 if table is None else page_tokens, tokens, first_token, self.step)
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

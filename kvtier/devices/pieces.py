"""Blocks that lie in host memory as many small pieces, described by arrays so that none costs a Python object."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvtier.devices.drive import MAX_RUNS
from kvtier.devices.libc import copy_vectors
from kvtier.devices.memory import Buffers, HostBuffers, copy, merge


@dataclass(slots=True)
class Pieces:
    vectors: NDArray[np.int64]
    """By block and piece: an address and a length."""
    sizes: Sequence[int]
    keep: object

    rank: ClassVar[int] = 2
    on_gpu: ClassVar[bool] = False

    @classmethod
    def of(cls, addresses: ArrayLike, lengths: ArrayLike, blocks: int, keep: object) -> "Pieces":
        """Each block has as many of the pieces, which are listed one block after the other."""
        by_block = np.stack([np.array(column, np.int64) for column in (addresses, lengths)], -1).reshape(blocks, -1, 2)
        return cls(by_block, by_block[:, :, 1].sum(axis=1).tolist(), keep)

    def cut(self, start: int, stop: int) -> "Pieces":
        return Pieces(self.vectors[start:stop], self.sizes[start:stop], self.keep)

    def lend(self) -> None:
        """Their owner cannot wait for a drive that hangs."""

    async def ready(self) -> None:
        """Host memory has no work queued on it."""

    def copy_to(self, other: Buffers) -> None:
        self._copy(other, gather=True)

    def copy_from(self, other: Buffers) -> None:
        self._copy(other, gather=False)

    def _copy(self, other: Buffers, *, gather: bool) -> None:
        assert isinstance(other, HostBuffers)
        blocks, pieces, _ = self.vectors.shape
        step = max(MAX_RUNS // pieces, 1)
        for start in range(0, blocks, step):
            mine, theirs = self.cut(start, start + step), other.cut(start, start + step)
            small, large = mine.vectors.reshape(-1, 2), np.array(merge(theirs.runs), np.int64)
            if max(len(small), len(large)) > MAX_RUNS or not copy_vectors(small, large, gather=gather):
                listed = mine._listed()
                copy(*((listed, theirs) if gather else (theirs, listed)))

    def _listed(self) -> HostBuffers:
        runs = [[(address, length) for address, length in block] for block in self.vectors.tolist()]
        return HostBuffers(runs, self.sizes, self.keep)

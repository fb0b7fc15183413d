"""Blocks that lie in host memory as many small pieces, described by arrays so that none costs a Python object."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvtier.memory.buffers import Buffers, HostBuffers, Runs, copy_runs, merge
from kvtier.native import with_c_job
from kvtier.runtime.libc import MAX_RUNS, copy_in_kernel


@dataclass(slots=True)
class Pieces:
    """A batch of blocks as `Buffers`. Every block has the same number of pieces."""

    vectors: NDArray[np.int64]
    """The address and the length of each piece, with the shape [block, piece, 2]."""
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
        """Pieces are never lent to a drive, because their owner cannot wait for one that hangs."""

    async def ready(self) -> None:
        """Host memory has no work queued on it."""

    def copy_to(self, other: Buffers) -> None:
        self._copy(other, gather=True)

    def copy_from(self, other: Buffers) -> None:
        self._copy(other, gather=False)

    def _copy(self, other: Buffers, *, gather: bool) -> None:
        assert isinstance(other, HostBuffers)
        copy_vectors(self.vectors, other.runs, gather)


@with_c_job
def copy_vectors(vectors: NDArray[np.int64], blocks: Sequence[Runs], gather: bool, /) -> None:
    """Copy each block's pieces into its runs, or out of them. Where the kernel allows, it copies without the GIL."""
    step = max(MAX_RUNS // vectors.shape[1], 1)
    for start in range(0, len(blocks), step):
        small, theirs = vectors[start : start + step].reshape(-1, 2), merge(blocks[start : start + step])
        if max(len(small), len(theirs)) > MAX_RUNS or not copy_in_kernel(small, np.array(theirs, np.int64), gather):
            mine = [(address, length) for address, length in small.tolist()]
            copy_runs(*(([mine], [theirs]) if gather else ([theirs], [mine])))

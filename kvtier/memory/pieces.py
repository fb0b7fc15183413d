"""Blocks that lie in host memory as many small pieces, described by arrays so that none costs a Python object."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from kvtier.memory.buffers import PAGE_BYTES, Buffers, HostBuffers, Runs, copy_runs, merge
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

    def cut(self, start: int, stop: int) -> "Pieces":
        return Pieces(self.vectors[start:stop], self.sizes[start:stop], self.keep)

    def lend(self) -> HostBuffers | None:
        """Return the blocks for a drive to use in place, if every piece is whole pages."""
        return None if (self.vectors % PAGE_BYTES).any() else self._as_runs()

    async def ready(self) -> None:
        """Host memory has no work queued on it."""

    def copy_to(self, other: Buffers) -> None:
        self._copy(other, gather=True)

    def copy_from(self, other: Buffers) -> None:
        self._copy(other, gather=False)

    def _copy(self, other: Buffers, *, gather: bool) -> None:
        if isinstance(other, HostBuffers):
            copy_vectors(self.vectors, other.runs, gather)
        else:  # the HBM pool, which copies a run at a time
            (other.copy_from if gather else other.copy_to)(self._as_runs())

    def _as_runs(self) -> HostBuffers:
        return HostBuffers([merge([runs]) for runs in self.vectors.tolist()], self.sizes, self.keep)


@with_c_job
def copy_vectors(vectors: NDArray[np.int64], blocks: Sequence[Runs], gather: bool, /) -> None:
    """Copy each block's pieces into its runs, or out of them. Where the kernel allows, it copies without the GIL."""
    step = max(MAX_RUNS // vectors.shape[1], 1)
    for start in range(0, len(blocks), step):
        small, theirs = vectors[start : start + step].reshape(-1, 2), merge(blocks[start : start + step])
        if max(len(small), len(theirs)) > MAX_RUNS or not copy_in_kernel(small, np.array(theirs, np.int64), gather):
            mine = [(address, length) for address, length in small.tolist()]
            copy_runs(*(([mine], [theirs]) if gather else ([theirs], [mine])))

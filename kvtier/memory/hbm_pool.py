"""The HBM tier's memory: one byte tensor on a torch device, handed out in runs."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from kvtier.errors import KVTierError
from kvtier.memory import gpu
from kvtier.memory.buffers import Buffers, HostBuffers, Runs, copy_runs, merge, round_up, zero
from kvtier.memory.lanes import ByteViews
from kvtier.memory.pages import Pages
from kvtier.settings.units import format_size

_PAGE_BYTES = 256


def block_stride(block_bytes: int) -> int:
    return round_up(block_bytes, _PAGE_BYTES)


def whole_blocks(capacity_bytes: int, block_bytes: int | None) -> int:
    """Round a capacity down to whole blocks, so that each lies in one piece at a multiple of their size."""
    stride = block_stride(block_bytes or 1)
    return capacity_bytes - capacity_bytes % stride or capacity_bytes


class HbmPool:
    """The HBM tier's region: one byte tensor."""

    def __init__(self, size_bytes: int, device: torch.device) -> None:
        self.device = device
        self.gpu = gpu.gpu_for(device)
        self.pages = Pages(0, size_bytes, _PAGE_BYTES, self._clear)
        try:
            # On a stream of kvtier's own, torch cannot hand out memory that the caller's queued kernels still touch.
            with self.gpu.lane(None) if self.gpu else nullcontext(), torch.inference_mode(False):
                self.views = ByteViews(torch.empty(self.pages.capacity_bytes, dtype=torch.uint8, device=device))
            if self.gpu is not None:  # a kernel's first launch waits for the GPU, which a purge must not do on the loop
                self._clear([(0, min(_PAGE_BYTES, self.pages.capacity_bytes))])
        except RuntimeError as error:
            raise KVTierError(
                f"hbm.capacity is {format_size(size_bytes)}, which {device} cannot give: {error}"
            ) from None

    @property
    def tensor(self) -> torch.Tensor:
        return self.views.tensor

    def buffers(self, runs: Sequence[Runs], sizes: Sequence[int]) -> "PoolBuffers":
        return PoolBuffers(runs, sizes, self)

    def close(self) -> None:
        with self.gpu.entered() if self.gpu else nullcontext():
            self.views = ByteViews(torch.empty(0, dtype=torch.uint8))

    def _clear(self, runs: Runs) -> None:
        if self.gpu is None:
            zero([(self.views.address + offset, length) for offset, length in runs])
            return
        with self.gpu.lane(None):
            for offset, length in runs:
                self.tensor[offset : offset + length].zero_()


@dataclass(slots=True)
class PoolBuffers:
    """A batch of blocks in an `HbmPool`. Its runs are offsets in the pool."""

    runs: Sequence[Runs]
    sizes: Sequence[int]
    pool: HbmPool

    rank: ClassVar[int] = 1

    @property
    def on_gpu(self) -> bool:
        return self.pool.gpu is not None

    def cut(self, start: int, stop: int) -> "PoolBuffers":
        return PoolBuffers(self.runs[start:stop], self.sizes[start:stop], self.pool)

    def lend(self) -> None:
        """A drive cannot reach device memory."""

    async def ready(self) -> None:
        """Every copy to or from the pool is complete before its blocks change hands."""

    def copy_to(self, other: Buffers) -> None:
        self._exchange(other, inward=False)

    def copy_from(self, other: Buffers) -> None:
        self._exchange(other, inward=True)

    def _exchange(self, other: Buffers, *, inward: bool) -> None:
        assert isinstance(other, HostBuffers)
        mine, device = by_address(self).runs, self.pool.gpu
        if device is None:
            copy_runs(*((other.runs, mine) if inward else (mine, other.runs)))
            return
        with device.lane(inward) as lane:
            device.queue_copies(lane, merge(mine), merge(other.runs), inward=inward, on_gpu=False)


def by_address(buffers: object) -> HostBuffers:
    """Return a batch in host memory or in the pool by its addresses. Those of a pool on a GPU are the GPU's."""
    if isinstance(buffers, PoolBuffers):
        base = buffers.pool.views.address
        runs = [[(base + at, length) for at, length in own] for own in buffers.runs]
        return HostBuffers(runs, buffers.sizes, buffers.pool.views)
    assert isinstance(buffers, HostBuffers)
    return buffers


def assign(dest: torch.Tensor, source: torch.Tensor, *, on_gpu: bool) -> None:
    """Copy integer tensors that are on one device.

    Between two CPU tensors numpy does it. Torch would give each worker thread an OpenMP team, and while those
    exist the caller's own CPU kernels run markedly slower.
    """
    if on_gpu:
        dest.copy_(source)
    else:
        np.copyto(dest.numpy(), source.numpy())

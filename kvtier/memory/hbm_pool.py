"""The HBM tier's memory: one byte tensor on a torch device, handed out in runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from kvtier.errors import KVTierError
from kvtier.memory import gpu
from kvtier.memory.buffers import MEMORY, Buffers, HostBuffers, Runs, merge, pair, round_up
from kvtier.memory.pages import Pages
from kvtier.settings.units import format_size

_PAGE_BYTES = 256


def resolve_device(name: str) -> torch.device:
    """Return `hbm.device` with its index. `cuda` is the calling thread's current device."""
    device = torch.device(name)
    if device.type == "cpu":
        return device
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise KVTierError(
            f"hbm.device is {name!r}, but torch {torch.__version__} sees {count} GPUs. "
            "Name one that exists, set hbm.device to 'cpu', or leave hbm out."
        )
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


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
            self.tensor = torch.empty(self.pages.capacity_bytes, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            raise KVTierError(
                f"hbm.capacity is {format_size(size_bytes)}, which {device} cannot give: {error}"
            ) from None
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # the allocator may have reused memory that queued kernels still touch

    def buffers(self, runs: Sequence[Runs], sizes: Sequence[int]) -> "PoolBuffers":
        return PoolBuffers(runs, sizes, self)

    def close(self) -> None:
        self.tensor = torch.empty(0, dtype=torch.uint8)

    def _clear(self, runs: Runs) -> None:
        with copying(self.gpu):
            nought = torch.zeros((), dtype=torch.uint8, device=self.device)
            for offset, length in runs:
                assign(self.tensor[offset : offset + length], nought, on_gpu=self.gpu is not None)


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

    def on_host(self) -> HostBuffers:
        """Return the same blocks by address. The pool must be on the CPU."""
        base = self.pool.tensor.data_ptr()
        return HostBuffers([[(base + at, length) for at, length in runs] for runs in self.runs], self.sizes, self.pool)

    def lend(self) -> None:
        """A drive cannot reach device memory."""

    async def ready(self) -> None:
        """Every copy to or from the pool is complete before its blocks change hands."""

    def copy_to(self, other: Buffers) -> None:
        with copying(self.pool.gpu):
            for mine, theirs in self._beside(other):
                assign(theirs, mine, on_gpu=self.on_gpu)

    def copy_from(self, other: Buffers) -> None:
        with copying(self.pool.gpu):
            for mine, theirs in self._beside(other):
                assign(mine, theirs, on_gpu=self.on_gpu)

    def _beside(self, other: Buffers) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        assert isinstance(other, HostBuffers)
        for offset, address, length in pair(merge(self.runs), list(gpu.split_at_registrations(merge(other.runs)))):
            yield self.pool.tensor[offset : offset + length], _host_tensor(address, length)


def spans(buffers: Buffers) -> list[torch.Tensor]:
    """Return a batch in the pool or in host memory as the fewest byte tensors that hold it, in order."""
    if isinstance(buffers, PoolBuffers):
        return [buffers.pool.tensor[offset : offset + length] for offset, length in merge(buffers.runs)]
    assert isinstance(buffers, HostBuffers)
    return [_host_tensor(*run) for run in gpu.split_at_registrations(merge(buffers.runs))]


def assign(dest: torch.Tensor, source: torch.Tensor, *, on_gpu: bool) -> None:
    """Copy integer tensors, inside `copying`.

    Between two CPU tensors numpy does it. Torch would give each worker thread an OpenMP team, and while those
    exist the caller's own CPU kernels run markedly slower.
    """
    if on_gpu:
        dest.copy_(source, non_blocking=True)
    else:
        np.copyto(dest.numpy(), source.numpy())


@contextmanager
def copying(device: gpu.Gpu | None, after: gpu.GpuFence | None = None) -> Iterator[None]:
    """Surround copies on a worker thread. Inference mode lets them write tensors that were made in it."""
    with torch.inference_mode(), device.side_stream(after) if device else nullcontext():
        yield


def _host_tensor(address: int, length: int) -> torch.Tensor:
    return torch.frombuffer(MEMORY[address : address + length], dtype=torch.uint8)

"""Capturing a caller's GPU stream, so that copies wait for its work. Only the caller's thread knows that stream."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Self

import torch

from kvtier.errors import KVTierError
from kvtier.keys import Key
from kvtier.memory import gpu
from kvtier.memory.arena import Register
from kvtier.memory.hbm_pool import assign, block_stride
from kvtier.tensors.chunks import Chunks
from kvtier.tensors.paged import Paged
from kvtier.tensors.spec import KVSpec
from kvtier.tensors.views import KVView
from kvtier.tiers.hbm import HbmTier


@dataclass(frozen=True, slots=True)
class CallerStream:
    """A caller's device at the moment of a call. On a GPU, `fence` marks the work that was queued by then."""

    device: torch.device
    streams: gpu.Gpu | None
    fence: gpu.GpuFence | None

    @classmethod
    def now(cls, device: torch.device | None, hbm_device: torch.device | None) -> Self:
        """Capture the current stream of `device`. The default is the HBM tier's device, or else the CPU."""
        device = device or hbm_device or torch.device("cpu")
        if hbm_device is not None and device.type == hbm_device.type == "cuda" and device != hbm_device:
            raise KVTierError(f"The KV is on the device {device}, but hbm.device is {hbm_device}.")
        streams = gpu.gpu_for(device)
        return cls(device, streams, streams.fence() if streams else None)

    def allocate(self, spec: KVSpec, tokens: int, start: int) -> tuple[torch.Tensor, "CallerStream"]:
        """Return a dense tensor whose first `start` tokens are zero, and the stream as captured after that.

        The tensor belongs to the caller's stream, as if the caller had made it, so that freeing it is safe.
        """
        streams, fence = self.streams, self.fence
        with streams.api.stream(fence.stream) if streams and fence else nullcontext():
            tensor = torch.empty(spec.shape(tokens), dtype=getattr(torch, str(spec.dtype)), device=self.device)
            if start:
                head = tensor[:, :, :start].view(torch.uint8)
                assign(head, torch.zeros((), dtype=torch.uint8, device=self.device), on_gpu=streams is not None)
        return tensor, CallerStream(self.device, streams, streams.fence(fence.stream) if streams and fence else None)

    def chunks(self, view: KVView, spec: KVSpec, chunk_tokens: int, start: int, stop: int) -> Chunks:
        """Return the chunks that hold tokens `start` to `stop`, which is the end of a chunk."""
        first = start // chunk_tokens
        count = max(stop // chunk_tokens - first, 0)
        return Chunks(view, spec, chunk_tokens, first, count, start, self.streams, self.fence)


def as_pages(hbm: HbmTier, keys: Sequence[Key], spec: KVSpec, chunk_tokens: int) -> Paged:
    """Show the HBM tier as a paged pool, in which a page is a chunk."""
    size_bytes = spec.bytes_per_token * chunk_tokens
    stride, pool = block_stride(size_bytes), hbm.pool.tensor
    rows = pool[: len(pool) - len(pool) % stride].view(-1, stride)[:, :size_bytes].view(getattr(torch, str(spec.dtype)))
    pages = torch.unflatten(rows, 1, spec.shape(chunk_tokens)).movedim(0, 2)
    return Paged(pages, [offset // stride for offset in hbm.offsets(keys)])


def current_register() -> Register | None:
    """Return how to pin host memory for the GPU that this thread uses, if it uses one."""
    streams = gpu.current_gpu()
    return streams.register if streams else None

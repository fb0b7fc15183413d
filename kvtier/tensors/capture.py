"""Capturing a caller's GPU stream, so that copies wait for its work. Only the caller's thread knows that stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from kvtier.errors import KVTierError
from kvtier.keys import Key
from kvtier.limits import check_after
from kvtier.memory import gpu
from kvtier.memory.gpu import Gpu, GpuFence
from kvtier.memory.hbm_pool import block_stride
from kvtier.tensors.layout import BlockLayout
from kvtier.tensors.paged import KV, Paged
from kvtier.tensors.spec import Part
from kvtier.tiers.hbm import HbmTier


@dataclass(frozen=True, slots=True)
class CallerStream:
    """A caller's device at the moment of a call. On a GPU, `fence` marks the work that copies wait for."""

    device: torch.device
    fence: GpuFence | None

    @classmethod
    def now(cls, device: torch.device | None, hbm_device: torch.device | None, after: object = None) -> Self:
        """Capture the current stream of `device`. The default is the HBM tier's device, or else the CPU."""
        device = device or hbm_device or torch.device("cpu")
        if hbm_device is not None and device.type == hbm_device.type == "cuda" and device != hbm_device:
            raise KVTierError(f"The KV is on the device {device}, but hbm.device is {hbm_device}.")
        found = gpu.gpu_for(device)
        check_after(after, on_gpu=found is not None)
        return cls(device, found.caller_fence(after) if found else None)

    @property
    def gpu(self) -> Gpu | None:
        return self.fence.gpu if self.fence else None

    def allocate(self, part: Part, rows: int, zero_rows: int) -> torch.Tensor:
        """Return a dense tensor whose first rows are zero. Copies to it must wait for `again`.

        The tensor belongs to the caller's stream, as if the caller had made it, so that freeing it is safe.
        """
        fence, shape, dtype = self.fence, part.dense_shape(rows), getattr(torch, part.dtype)
        if fence is not None:
            with fence.gpu.entered(), fence.gpu.api.stream(fence.stream):
                tensor = torch.empty(shape, dtype=dtype, device=self.device)
                if zero_rows:
                    tensor[:, :, :zero_rows].view(torch.uint8).zero_()
            return tensor
        if zero_rows == rows > 0:  # these pages cost nothing until they are written
            return torch.from_numpy(np.zeros(rows * part.row_bytes, np.uint8)).view(dtype).view(shape)
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        if zero_rows:
            tensor[:, :, :zero_rows].view(torch.uint8).numpy().fill(0)
        return tensor

    def again(self) -> "CallerStream":
        """Capture the same stream now, from any thread."""
        return CallerStream(self.device, self.fence.gpu.fence(self.fence.stream) if self.fence else None)


def as_pages(hbm: HbmTier | None, keys: Sequence[Key], layout: BlockLayout) -> KV:
    """Show the HBM tier as a paged pool for each part, in which a page is a chunk. Without a tier, it is empty."""
    stride = block_stride(layout.chunk_bytes)
    pool, offsets = (hbm.pool.tensor, hbm.offsets(keys)) if hbm else (torch.empty(0, dtype=torch.uint8), [])
    blocks, table = pool[: len(pool) - len(pool) % stride].view(-1, stride), [at // stride for at in offsets]
    paged, offset = {}, 0
    for own in layout.rows:
        rows = blocks[:, offset : (offset := offset + own.size_bytes)].view(getattr(torch, own.part.dtype))
        paged[own.part.name] = Paged(torch.unflatten(rows, 1, own.shape).movedim(0, 2), table)
    return paged if layout.is_named else paged[layout.parts[0].name]

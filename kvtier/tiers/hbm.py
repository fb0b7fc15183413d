"""The HBM tier: a pool of `hbm.capacity` on a torch device."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from kvtier.keys import Key
from kvtier.memory.copier import Copier
from kvtier.memory.hbm_pool import HbmPool
from kvtier.runtime.workers import run_alone
from kvtier.tiers.memory import MemoryTier


class HbmTier(MemoryTier):
    name = "hbm"

    def __init__(self, pool: HbmPool, eviction: str, copier: Copier) -> None:
        super().__init__(pool, eviction, copier)
        self.pool = pool

    @classmethod
    async def open(cls, capacity_bytes: int, device: torch.device, eviction: str, copier: Copier) -> Self:
        pool = await run_alone(HbmPool, capacity_bytes, device)
        return cls(pool, eviction, copier)

    def offsets(self, keys: Sequence[Key]) -> list[int]:
        """Return where in the pool each of these stored blocks starts."""
        return [runs[0][0] for runs in self.runs(self.blocks.stored(keys))]

    def pieces(self, keys: Sequence[Key]) -> list[list[torch.Tensor]]:
        tensor = self.pool.tensor
        return [[tensor[at : at + length] for at, length in runs] for runs in self.runs(self.blocks.stored(keys))]

    def stats(self) -> dict[str, Any]:
        return {"device": str(self.pool.device)}

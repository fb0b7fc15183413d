"""The HBM tier: a pool of `hbm.capacity` on a torch device."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from kvtier.keys import Key
from kvtier.memory.hbm_pool import HbmPool, whole_blocks
from kvtier.policy.states import Home
from kvtier.policy.tiering import Traits
from kvtier.runtime.workers import run_alone
from kvtier.tiers.context import TierContext
from kvtier.tiers.memory import MemoryTier


class HbmTier(MemoryTier):
    """Blocks in GPU memory, where a running request can use them in place."""

    name = "hbm"
    traits = Traits(addressable=True, home=Home.HBM)

    def __init__(self, pool: HbmPool, ttl_s: float | None, context: TierContext) -> None:
        super().__init__(pool, ttl_s, context)
        self.pool = pool

    @classmethod
    async def open(cls, context: TierContext) -> Self:
        settings = context.settings.hbm
        assert settings is not None
        pool = await run_alone(HbmPool, whole_blocks(settings.capacity, context.block_bytes), context.device)
        return cls(pool, settings.ttl, context)

    def route(self, last_link: str) -> Sequence[str]:
        return ("hbm_read",)

    def offsets(self, keys: Sequence[Key]) -> list[int]:
        """Return where in the pool each of these stored blocks starts."""
        return [runs[0][0] for runs in self.runs(self.blocks.stored(keys))]

    def pieces(self, keys: Sequence[Key]) -> list[list[torch.Tensor]]:
        tensor = self.pool.tensor
        return [[tensor[at : at + length] for at, length in runs] for runs in self.runs(self.blocks.stored(keys))]

    def stats(self) -> dict[str, Any]:
        return {"device": str(self.pool.device)}

"""kvtier's SSD tier alone, through `BlockCache`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Self

import kvtier
from benchmarks import checks
from benchmarks.contenders.base import Batch, Room, Store
from benchmarks.memory import Arena, Chain
from kvtier.settings.units import MIB

# A fifth of a log is slack. The rest must hold blocks that ARC keeps because they were read, and as many new ones.
_STORE_PER_ROOM = 3
_LEAST_STORE_BYTES = 64 * MIB
_WRAPS = 1.3


def settings(**tiers) -> kvtier.Settings:
    """The defaults, but for a deadline that a slow disk meets."""
    return kvtier.Settings(**tiers, transfer={"timeout": "60s"})


def ssd(directory: Path, capacity_bytes: int) -> dict[str, object]:
    return {"path": directory, "capacity": max(capacity_bytes, _LEAST_STORE_BYTES), "io": "uring"}


class KVTier(Store):
    def __init__(self, directory: Path, arena: Arena, room: Room, *, zero_copy: bool) -> None:
        super().__init__(directory, arena, room)
        self._zero_copy = zero_copy
        tier = ssd(directory, _STORE_PER_ROOM * room.blocks * room.block_bytes)
        self._cache = kvtier.BlockCache("benchmark", settings(ssd=tier))

    async def __aenter__(self) -> Self:
        await self._cache.open()
        return self

    def prepare(self, chain: Chain) -> Batch:
        return chain.keys, self.arena.blocks(chain)

    async def put(self, batch: Batch) -> None:
        checks.whole(await self._cache.put(*batch, zero_copy=self._zero_copy))

    async def get(self, batch: Batch) -> None:
        checks.whole(await self._cache.get(*batch, zero_copy=self._zero_copy))

    async def sync(self) -> None:
        checks.require(await self._cache.flush(), "a flush failed")

    async def fill(self, chains: Sequence[Chain]) -> None:
        """Write until the log has wrapped, so that each further put has to evict and reclaim."""
        for turn in count():
            stats = self._cache.stats()["tiers"]["ssd"]
            if stats["written_bytes"] >= _WRAPS * stats["store_bytes"]:
                break
            filler = replace(chains[turn % len(chains)], name=f"filler {turn}")
            checks.whole(await self._cache.put(*self.prepare(filler), zero_copy=True))
        await self.sync()
        checks.require(any(stats["evictions"].values()), "the store is not full")

    async def remove(self, batches: Sequence[Batch]) -> None:
        """It evicts by itself, within the put."""

    async def close(self) -> None:
        await self._cache.close()

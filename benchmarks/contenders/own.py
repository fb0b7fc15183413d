"""kvtier's SSD tier alone, or its host pool, through `BlockCache`."""

import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Self
from unittest.mock import patch

import kvtier
from benchmarks import checks
from benchmarks.contenders.base import Batch, Room, Store
from benchmarks.memory import Arena, Chain
from kvtier.engine.calls import pacing
from kvtier.settings.units import MIB
from kvtier.tiers.ssd.log import payloads

# A fifth of a log is slack. The rest must hold blocks that ARC keeps because they were read, and as many new ones.
_STORE_PER_ROOM, _STORE_PER_LASTING_ROOM = 3, 1.5
_MIN_STORE_BYTES = 64 * MIB
_WRAPS = 1.3


def settings(**tiers) -> kvtier.Settings:
    """The defaults, but for a deadline that a slow disk meets."""
    return kvtier.Settings(**tiers, transfer={"timeout": "60s"})


def ssd(directory: Path, capacity_bytes: int) -> dict[str, object]:
    return {"path": directory, "capacity": max(capacity_bytes, _MIN_STORE_BYTES), "io": "uring"}


async def wrap(cache: kvtier.BlockCache, batch: Batch) -> None:
    """Put a batch under new names until the last tier has turned over, so that each further put has to evict."""
    for turn in count():
        *_, stats = cache.stats()["tiers"].values()
        if stats["written_bytes"] >= _WRAPS * stats.get("store_bytes", stats["capacity_bytes"]):
            break
        checks.whole(await cache.namespace(f"filler {turn}").put(*batch, zero_copy=True))
    checks.require(await cache.flush(), "a flush failed")
    checks.require(any(stats["evictions"].values()), "the store is not full")


class KVTier(Store):
    def __init__(self, directory: Path, arena: Arena, room: Room, *, zero_copy: bool, encrypted: bool = False) -> None:
        super().__init__(directory, arena, room)
        self._zero_copy = zero_copy
        factor = _STORE_PER_ROOM if room.turns_over else _STORE_PER_LASTING_ROOM
        # Segments are a 64th of a store, and in one of a few megabytes, changing them is most of the work.
        tier = ssd(directory, max(int(factor * room.blocks * room.block_bytes), 4 * arena.half_bytes))
        if encrypted:
            (key_file := directory / ".key").write_text(secrets.token_hex(32))
            tier["key_file"] = key_file
        self._cache = kvtier.BlockCache("benchmark", settings(ssd=tier))

    async def __aenter__(self) -> Self:
        await self._cache.open()
        return self

    def prepare(self, chain: Chain) -> Batch:
        return self.arena.batch(chain)

    async def put(self, batch: Batch) -> None:
        checks.whole(await self._cache.put(*batch, zero_copy=self._zero_copy))

    async def get(self, batch: Batch) -> None:
        checks.whole(await self._cache.get(*batch, zero_copy=self._zero_copy))

    async def sync(self) -> None:
        checks.require(await self._cache.flush(), "a flush failed")

    async def fill(self, chains: Sequence[Chain]) -> None:
        await wrap(self._cache, self.prepare(chains[0]))

    async def remove(self, batches: Sequence[Batch]) -> None:
        """It evicts by itself, within the put."""

    async def close(self) -> None:
        await self._cache.close()


class Pool(KVTier):
    """A host pool in the directory, with no SSD."""

    def __init__(self, directory: Path, arena: Arena, room: Room) -> None:
        Store.__init__(self, directory, arena, room)
        host = {"path": directory, "capacity": room.blocks * room.block_bytes}
        self._zero_copy, self._cache = False, kvtier.BlockCache("benchmark", settings(host=host))


class Unbounded(KVTier):
    """A control with the scheduler's bounds lifted: each transfer goes to the drive whole, in order of arrival."""

    async def __aenter__(self) -> Self:
        with ExitStack() as patches:
            for module, name in ((payloads, "WIDEST_BYTES"), (payloads, "NARROWEST_BYTES"), (pacing, "_MAX_BATCHES")):
                patches.enter_context(patch.object(module, name, 1 << 50))
            await super().__aenter__()
            self._patches = patches.pop_all()
        return self

    async def close(self) -> None:
        with self._patches:
            await super().close()

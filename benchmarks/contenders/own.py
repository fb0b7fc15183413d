"""One tier of kvtier, or of its last release, through `BlockCache`."""

import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any, Self
from unittest.mock import patch

import kvtier
from benchmarks import checks, release
from benchmarks.contenders.base import Batch, Room, Store
from benchmarks.memory import Arena, Chain
from kvtier.engine.calls import pacing
from kvtier.settings.units import MIB
from kvtier.tiers.ssd.log import payloads

# A fifth of a log is slack. The rest must hold blocks that ARC keeps because they were read, and as many new ones.
_STORE_PER_ROOM, _STORE_PER_LASTING_ROOM = 3, 1.5
_MIN_STORE_BYTES = 64 * MIB
_WRAPS = 1.3


def settings(package: ModuleType = kvtier, transfer: dict | None = None, **tiers) -> kvtier.Settings:
    """The defaults, but for a deadline that a slow disk meets."""
    return package.Settings(**tiers, transfer={"timeout": "60s", **(transfer or {})})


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
    """The SSD tier. Options that are not named here are settings."""

    def __init__(
        self,
        directory: Path,
        arena: Arena,
        room: Room,
        *,
        zero_copy: bool = False,
        encrypted: bool = False,
        released: bool = False,
        dtype: str | None = None,
        **more: Any,
    ) -> None:
        super().__init__(directory, arena, room)
        self._zero_copy, tiers = zero_copy, self._tiers()
        if encrypted:
            (key_file := directory / ".key").write_text(secrets.token_hex(32))
            tiers["ssd"]["key_file"] = key_file
        package, told = release.load() if released else kvtier, {"dtype": dtype} if dtype else {}
        self.cache = package.BlockCache("benchmark", settings(package, **tiers, **more), **told)

    async def __aenter__(self) -> Self:
        await self.cache.open()
        return self

    def prepare(self, chain: Chain) -> Batch:
        return *self.arena.batch(chain), chain.prefix

    async def put(self, batch: Batch) -> None:
        keys, blocks, prefix = batch
        checks.whole(await self.cache.put(keys, blocks, prefix=prefix, zero_copy=self._zero_copy))

    async def get(self, batch: Batch) -> None:
        keys, blocks, _ = batch
        checks.whole(await self.cache.get(keys, blocks, zero_copy=self._zero_copy))

    async def sync(self) -> None:
        checks.require(await self.cache.flush(), "a flush failed")

    async def fill(self, chains: Sequence[Chain]) -> None:
        await wrap(self.cache, self.arena.batch(chains[0]))

    async def remove(self, batches: Sequence[Batch]) -> None:
        """It evicts by itself, within the put."""

    async def close(self) -> None:
        await self.cache.close()

    def flash_bytes(self) -> int:
        return self.cache.stats()["tiers"]["ssd"]["flash_bytes"]

    def _tiers(self) -> dict[str, dict]:
        room = self.room
        factor = _STORE_PER_ROOM if room.turns_over else _STORE_PER_LASTING_ROOM
        ample_bytes = max(int(factor * room.blocks * room.block_bytes), 4 * self.arena.half_bytes)
        return {"ssd": ssd(self.directory, room.log_bytes or ample_bytes)}


class Host(KVTier):
    """A private host tier."""

    def _tiers(self) -> dict[str, dict]:
        return {"host": {"capacity": self.room.blocks * self.room.block_bytes}}


class Pool(KVTier):
    """A host pool in the directory."""

    def _tiers(self) -> dict[str, dict]:
        return {"host": {"path": self.directory, "capacity": self.room.blocks * self.room.block_bytes}}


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

"""A full store of a million blocks of 4 KiB, opened in a new process.

Then every block is replaced by one that is put and got, which leaves ARC remembering as many keys as it ever will. RAM
is the growth of the resident set, less that of a store a tenth the size, over the difference in blocks. That leaves out
what does not grow with the store, such as staging.
"""

import asyncio
import gc
import multiprocessing
import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

import kvtier
from benchmarks import checks, harness
from benchmarks.contenders import own
from benchmarks.plan import Case, Cases, Figures, Plan
from kvtier.settings.units import KIB, MIB

BLOCK_BYTES, CHAIN_BLOCKS = 4 * KIB, 1000
STORE_BYTES, MIN_STORE_BYTES = 20_000 * MIB, 128 * MIB  # a large segment has a record for each 16 KiB
BASELINE_SHARE, FULL_GHOSTS = 10, 0.95


class Footprint(NamedTuple):
    blocks: int
    resident_bytes: int

    def bytes_a_block(self, baseline: "Footprint") -> float:
        return (self.resident_bytes - baseline.resident_bytes) / (self.blocks - baseline.blocks)


def cases(plan: Plan) -> Cases:
    yield Case("a full store", {"kvtier": partial(measure, plan.scaled(STORE_BYTES, MIN_STORE_BYTES))})


async def measure(store_bytes: int, directory: Path) -> Figures:
    _, small, small_churned = await _trial(directory / "small", store_bytes // BASELINE_SHARE)
    open_s, opened, churned = await _trial(directory / "large", store_bytes)
    return {
        "blocks": opened.blocks,
        "open s": open_s,
        "bytes a block when opened": opened.bytes_a_block(small),
        "bytes a block after churn": churned.bytes_a_block(small_churned),
    }


async def _trial(directory: Path, store_bytes: int) -> tuple[float, Footprint, Footprint]:
    settings = own.settings(ssd=own.ssd(directory, store_bytes))
    async with kvtier.BlockCache("benchmark", settings) as cache:
        blocks = list(_blocks(seed=0))
        for keys in _chains("first"):
            checks.whole(await cache.put(keys, blocks, zero_copy=True))
            if any(_stats(cache)["evictions"].values()):
                break
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return await asyncio.wrap_future(child.submit(_in_the_child, settings, keys))


def _in_the_child(settings: kvtier.Settings, last_keys: list[bytes]) -> tuple[float, Footprint, Footprint]:
    return harness.run(_open_and_churn(settings, last_keys))


async def _open_and_churn(settings: kvtier.Settings, last_keys: list[bytes]) -> tuple[float, Footprint, Footprint]:
    source, dest, before = _blocks(seed=0), _blocks(seed=None), _resident_bytes()
    watch, cache = checks.Stopwatch(), kvtier.BlockCache("benchmark", settings)

    async def get(keys: list[bytes]) -> None:
        dest[:] = 0
        checks.whole(await cache.get(keys, list(dest), zero_copy=True))
        checks.same(source, dest)

    with watch:
        await cache.open()
    try:
        opened = Footprint(_stats(cache)["blocks"], _resident_bytes() - before)
        await get(last_keys)
        for keys in islice(_chains("second"), opened.blocks // CHAIN_BLOCKS + 1):
            checks.whole(await cache.put(keys, list(source), zero_copy=True))
            await get(keys)
        checks.require(await cache.flush(), "a flush failed")
        stats = _stats(cache)
        ghost_bytes = stats["eviction"]["b1_bytes"] + stats["eviction"]["b2_bytes"]
        checks.require(
            ghost_bytes >= FULL_GHOSTS * stats["capacity_bytes"], f"ARC's ghosts are not full: {stats['eviction']}"
        )
        return watch.wall_s, opened, Footprint(stats["blocks"], _resident_bytes() - before)
    finally:
        await cache.close()


def _chains(name: str) -> Iterator[list[bytes]]:
    return ([f"{name} {chain}/{block}".encode() for block in range(CHAIN_BLOCKS)] for chain in count())


def _blocks(seed: int | None) -> np.ndarray:
    return harness.huge_pages(CHAIN_BLOCKS * BLOCK_BYTES, seed=seed).reshape(CHAIN_BLOCKS, -1)


def _stats(cache: kvtier.BlockCache) -> dict:
    return cache.stats()["tiers"]["ssd"]


def _resident_bytes() -> int:
    gc.collect()
    return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * KIB

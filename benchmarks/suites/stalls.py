"""How late a ticker on the caller's event loop wakes from sleeps of 1 ms, for 2 s.

Two writers and two readers share that loop, in the default mode, with calls of 512 blocks or 64 MiB, whichever is less.
The host tier and the SSD are both full, and the readers go through four times what the host tier holds. Each block's
last get is compared afterwards. *Idle* is the same ticker with no load.
"""

import asyncio
import time
from functools import partial
from itertools import count, cycle
from pathlib import Path

import numpy as np

import kvtier
from benchmarks import checks
from benchmarks.contenders import own
from benchmarks.memory import Arena, arena_for, in_calls
from benchmarks.plan import Case, Cases, Figures, Plan
from kvtier.settings.units import KIB, MIB, format_size

BLOCK_SIZES = (16 * KIB, 192 * KIB, 2 * MIB, 32 * MIB)
CALL_BLOCKS = 512
TICK_S, DURATION_MS = 0.001, 2000
WRITERS = READERS = 2


def cases(plan: Plan) -> Cases:
    arena, seconds = arena_for(plan), plan.scaled(DURATION_MS, 200) / 1000
    for block_bytes in BLOCK_SIZES:
        yield Case(format_size(block_bytes), {"kvtier": partial(loaded, arena, block_bytes, seconds)})
    yield Case("no load", {"idle": lambda directory: tick(seconds)})


async def tick(seconds: float) -> Figures:
    times_s = [time.perf_counter()]
    while times_s[-1] < times_s[0] + seconds:
        await asyncio.sleep(TICK_S)
        times_s.append(time.perf_counter())
    late_ms = np.maximum(np.diff(times_s) - TICK_S, 0) * 1000
    return {"p50 ms": np.median(late_ms), "p99 ms": np.percentile(late_ms, 99), "longest ms": late_ms.max()}


async def loaded(arena: Arena, block_bytes: int, seconds: float, directory: Path) -> Figures:
    per_call = min(max(arena.half_bytes // 8 // block_bytes, 1), CALL_BLOCKS)
    chains = in_calls("read", block_bytes, arena.slots(block_bytes), per_call)
    sources, landings = (
        [arena.batch(chain) for chain in chains],
        [arena.batch(arena.landing(chain)) for chain in chains],
    )
    host_bytes = max(arena.half_bytes // 4, 2 * block_bytes)
    settings = own.settings(
        host={"capacity": host_bytes}, ssd=own.ssd(directory, max(3 * arena.half_bytes, 8 * host_bytes))
    )
    to_read, to_write, got = cycle(range(len(chains))), count(), set()
    moved_bytes = {"put": 0, "get": 0}

    async def read() -> None:
        number = next(to_read)
        checks.whole(await cache.get(*landings[number]))
        got.add(number)
        moved_bytes["get"] += chains[number].size_bytes

    async def write() -> None:
        number = next(to_write)
        checks.whole(await cache.namespace(f"write {number}").put(*sources[number % len(chains)]))
        moved_bytes["put"] += chains[number % len(chains)].size_bytes

    async def repeat(call) -> None:
        while not ticker.done():
            await call()
            await asyncio.sleep(0)

    async with kvtier.BlockCache("benchmark", settings) as cache:
        for source, landing in zip(sources, landings, strict=True):
            checks.whole(await cache.put(*source))
            checks.require(await cache.flush(), "a flush failed")
            checks.whole(await cache.get(*landing))  # ARC keeps what has been read through a flood of new blocks
        await own.wrap(cache, sources[0])
        arena.dest[:] = 0
        with checks.Stopwatch() as watch:
            async with asyncio.TaskGroup() as tasks:
                ticker = tasks.create_task(tick(seconds))
                for call in [read] * READERS + [write] * WRITERS:
                    tasks.create_task(repeat(call))
    for number in got:
        arena.verify(chains[number], arena.landing(chains[number]))
    return ticker.result() | {f"{work} GiB/s": watch.gib_per_s(size_bytes) for work, size_bytes in moved_bytes.items()}

"""Cold gets of 4 blocks of 192 KiB, 200 a second for 4 s, beside bulk traffic in blocks of 2 MiB.

Each is timed from when it was due, and none is left out. Loads are cold gets of 512 MiB, one after the other. The flood
is four writers with calls of 64 MiB, into a store that has room for all of it; it ends early at 8 GiB, and its rate
includes a final flush. Every short get is compared, and afterwards the last load or each writer's last call. With its
*bounds lifted*, kvtier sends every transfer to the drive whole, in order of arrival. SGLang's pages are dropped from
the page cache between loads, a pause that its bulk rate leaves out and its short gets gain by.
"""

import asyncio
import math
import time
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks import checks, harness
from benchmarks.contenders import Variant, variants
from benchmarks.contenders.base import Room, Store
from benchmarks.memory import Arena, Chain, arena_for, in_calls
from benchmarks.plan import Case, Cases, Figures, Plan
from benchmarks.targets import BULK
from kvtier.settings.units import KIB, MIB

SHORT_BLOCKS, SHORT_BLOCK_BYTES, SHORTS_PER_S = 4, 192 * KIB, 200
BULK_BLOCK_BYTES, DURATION_MS = 2 * MIB, 4000
WRITERS, FLOOD_CALLS = 4, 128


class Shorts:
    """They land in the first eighth of the arena's second half, and bulk gets in the rest."""

    def __init__(self, arena: Arena) -> None:
        blocks = arena.half_bytes // 8 // (SHORT_BLOCKS * SHORT_BLOCK_BYTES) * SHORT_BLOCKS
        self.chains = in_calls("short", SHORT_BLOCK_BYTES, arena.slots(SHORT_BLOCK_BYTES)[:blocks], SHORT_BLOCKS)
        self.latencies_s: list[float] = []
        self._end_s = math.inf
        self._locks = [asyncio.Lock() for _ in self.chains]

    async def store_in(self, store: Store) -> None:
        self._store, self._batches = store, [store.prepare(store.arena.landing(chain)) for chain in self.chains]
        await _put_cold(store, self.chains)
        for number, chain in enumerate(self.chains):
            store.wipe(store.arena.landing(chain))
            await self._get(number, time.perf_counter())
        self.latencies_s.clear()

    async def run(self) -> None:
        began_s = time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for turn in count():
                due_s = began_s + turn / SHORTS_PER_S
                await asyncio.sleep(due_s - time.perf_counter())
                if turn and due_s > self._end_s:
                    break
                tasks.create_task(self._get(turn % len(self.chains), min(due_s, time.perf_counter())))

    def stop(self) -> None:
        """Those that are due by now still run."""
        self._end_s = time.perf_counter()

    async def _get(self, number: int, due_s: float) -> None:
        store, chain = self._store, self.chains[number]
        async with self._locks[number]:
            await store.get(self._batches[number])
            self.latencies_s.append(time.perf_counter() - due_s)
            store.arena.verify(chain, store.arena.landing(chain))
            store.wipe(store.arena.landing(chain))
            await store.chill(self._batches[number])

    def figures(self) -> Figures:
        p50_ms, p99_ms = np.percentile(self.latencies_s, [50, 99]) * 1000
        return {"p50 ms": p50_ms, "p99 ms": p99_ms, "longest ms": max(self.latencies_s) * 1000}

    @property
    def read_bytes(self) -> int:
        return len(self.latencies_s) * SHORT_BLOCKS * SHORT_BLOCK_BYTES


def cases(plan: Plan) -> Cases:
    arena, seconds = arena_for(plan), plan.scaled(DURATION_MS, 200) / 1000
    for name, work in (("beside loads", beside_loads), ("beside a write flood", beside_a_flood)):
        chosen = variants(plan, "latency").items()
        yield Case(name, {contender: partial(work, variant, arena, seconds) for contender, variant in chosen})


async def beside_loads(variant: Variant, arena: Arena, seconds: float, directory: Path) -> Figures:
    shorts, load, watch = Shorts(arena), _bulk(arena, "load", 0, arena.half_bytes), checks.Stopwatch()
    async with variant.open(directory, arena, _room([*shorts.chains, load])) as store:
        await shorts.store_in(store)
        await _put_cold(store, [load])
        await _read_back(store, load)
        batch, read_bytes = store.prepare(arena.landing(load)), 0
        store.wipe(arena.landing(load))
        await store.chill(batch)
        before = harness.bytes_read_from_disk()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(shorts.run())
            while watch.wall_s < seconds:
                await store.chill(batch)
                with watch:
                    await store.get(batch)
                read_bytes += load.size_bytes
            shorts.stop()
        checks.cold_since(before, read_bytes + shorts.read_bytes)
        arena.verify(load, arena.landing(load))
    return shorts.figures() | {BULK: watch.gib_per_s(read_bytes)}


async def beside_a_flood(variant: Variant, arena: Arena, seconds: float, directory: Path) -> Figures:
    shorts, call_bytes = Shorts(arena), arena.half_bytes // 8
    flood = [_bulk(arena, f"flood {call}", call, call_bytes) for call in range(FLOOD_CALLS)]
    async with variant.open(directory, arena, _room([*shorts.chains, *flood])) as store:
        await shorts.store_in(store)
        batches, written = iter([(chain, store.prepare(chain)) for chain in flood]), []

        async def write() -> None:
            for chain, batch in batches:
                await store.put(batch)
                written.append(chain)
                if time.perf_counter() > end_s:
                    break

        before, end_s = harness.bytes_read_from_disk(), time.perf_counter() + seconds
        with checks.Stopwatch() as watch:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(shorts.run())
                await asyncio.wait([tasks.create_task(write()) for _ in range(WRITERS)])
                shorts.stop()
            await store.sync()
        checks.cold_since(before, shorts.read_bytes)
        for chain in written[-WRITERS:]:
            await _read_back(store, chain)
    return shorts.figures() | {BULK: watch.gib_per_s(len(written) * call_bytes)}


def _bulk(arena: Arena, name: str, first: int, size_bytes: int) -> Chain:
    """The last eighth of a load repeats the first, in its bytes and in where it lands."""
    slots = arena.slots(BULK_BLOCK_BYTES)
    slots = slots[len(slots) // 8 :]
    offsets = [slots[(first + at) % len(slots)] for at in range(size_bytes // BULK_BLOCK_BYTES)]
    return Chain(name, BULK_BLOCK_BYTES, offsets)


def _room(chains: Sequence[Chain]) -> Room:
    return Room(sum(len(chain.offsets) for chain in chains), BULK_BLOCK_BYTES, concurrent=True, turns_over=False)


async def _put_cold(store: Store, chains: Sequence[Chain]) -> None:
    batches = [store.prepare(chain) for chain in chains]
    for batch in batches:
        await store.put(batch)
    await store.sync()
    for batch in batches:
        await store.chill(batch)


async def _read_back(store: Store, chain: Chain) -> None:
    landing = store.arena.landing(chain)
    store.wipe(landing)
    await store.get(store.prepare(landing))
    store.arena.verify(chain, landing)

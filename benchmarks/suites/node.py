"""Eight processes that share one cache.

In each pass, all put 64 MiB in calls of 16 MiB, and then each gets what its neighbour put. The first pass is not timed.
A rate is all the processes' bytes over the time until the last has finished. In RAM, kvtier uses a host pool, and the
peers a directory on tmpfs. On flash, all use one directory, puts are durable, and gets are cold. Nothing is evicted.
"""

import asyncio
import multiprocessing
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import NamedTuple

from benchmarks import checks, contenders, harness
from benchmarks.contenders import own
from benchmarks.contenders.base import Room, Store
from benchmarks.memory import Arena, Chain, in_calls
from benchmarks.plan import Case, Cases, Figures, Plan
from kvtier.settings.units import GIB, KIB, MIB, format_size

PROCESSES, PASSES, PASS_MIB, CALL_BYTES = 8, 4, 64, 16 * MIB
BLOCK_SIZES = 192 * KIB, 2 * MIB
_TIMEOUT_S = 300

Opener = Callable[[Path, Arena, Room], Store]
Times = dict[str, list[tuple[float, float]]]
"""When one process began and ended each timed pass of puts and of gets."""


class Passes(NamedTuple):
    count: int
    size_bytes: int
    block_bytes: int
    in_ram: bool


def cases(plan: Plan) -> Cases:
    count, pass_bytes = plan.scaled(PASSES, 2), plan.scaled(PASS_MIB // 4) * 4 * MIB
    on_flash: dict[str, Opener] = {name: each.open for name, each in contenders.variants(plan, "node").items()}
    in_ram = {"kvtier pool": own.Pool} | {name: each for name, each in on_flash.items() if "kvtier" not in name}
    for block_bytes in BLOCK_SIZES:
        for where, openers in ("RAM", in_ram), ("flash", on_flash):
            work = partial(on_a_node, Passes(count, pass_bytes, block_bytes, where == "RAM"))
            name = f"{where}, {format_size(block_bytes)}"
            yield Case(name, {contender: partial(work, opener) for contender, opener in openers.items()})


async def on_a_node(work: Passes, opener: Opener, directory: Path) -> Figures:
    count, pass_bytes, block_bytes, in_ram = work
    with harness.scratch("/dev/shm") if in_ram else nullcontext(directory) as place:
        times = await asyncio.to_thread(_in_processes, partial(_work, opener, place, work))
    size_bytes, figures = PROCESSES * (count - 1) * (pass_bytes - pass_bytes % block_bytes), {}
    for step in "put", "get":
        passes = zip(*(each[step] for each in times), strict=True)
        total_s = sum(max(end for _, end in spans) - min(start for start, _ in spans) for spans in passes)
        figures[f"{step} GiB/s"] = size_bytes / GIB / total_s
    return figures


def _in_processes(work: Callable) -> list[Times]:
    def main(rank: int, results: Queue) -> None:
        try:
            results.put(harness.run(work(rank, barrier)))
        except Exception as error:
            results.put(f"{type(error).__name__}: {error}")
            barrier.abort()

    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(PROCESSES, timeout=_TIMEOUT_S), context.Queue()
    processes = [context.Process(target=main, args=(rank, results)) for rank in range(PROCESSES)]
    for process in processes:
        process.start()
    try:
        found = [results.get(timeout=_TIMEOUT_S) for _ in processes]
    finally:
        for process in processes:
            process.join(10)
            process.kill()
    errors = sorted({each for each in found if isinstance(each, str)})
    checks.require(not errors, "; ".join(errors))
    return found


async def _work(opener: Opener, place: Path, work: Passes, rank: int, barrier: Barrier) -> Times:
    def chains(owner: int, turn: int) -> list[Chain]:
        """Every arena has the same bytes. Each process starts at another block, so that a mix-up would show."""
        shift = (owner * count + turn) % len(slots)
        return in_calls(f"{owner} {turn}", block_bytes, slots[shift:] + slots[:shift], CALL_BYTES // block_bytes)

    async def timed(step: str, call: Callable, batches: list) -> None:
        await asyncio.to_thread(barrier.wait)
        began_s = time.monotonic()
        for batch in batches:
            await call(batch)
        if step == "put" and not in_ram:
            await store.sync()
        times[step].append((began_s, time.monotonic()))
        await asyncio.to_thread(barrier.wait)

    count, pass_bytes, block_bytes, in_ram = work
    arena, times = Arena(pass_bytes), {"put": [], "get": []}
    slots = arena.slots(block_bytes)
    async with opener(place, arena, Room(PROCESSES * count * len(slots), block_bytes, turns_over=False)) as store:
        for turn in range(count):
            await timed("put", store.put, list(map(store.prepare, chains(rank, turn))))
            theirs = chains((rank + 1) % PROCESSES, turn)
            batches = [store.prepare(arena.landing(chain)) for chain in theirs]
            arena.dest[:] = 0
            for batch in () if in_ram else batches:
                await store.chill(batch)
            with nullcontext() if in_ram else checks.cold(len(slots) * block_bytes):
                await timed("get", store.get, batches)
            for chain in theirs:
                arena.verify(chain, arena.landing(chain))
    return {step: spans[1:] for step, spans in times.items()}

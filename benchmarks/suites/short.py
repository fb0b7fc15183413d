"""The fixed cost of a call: 2,000 gets, one after the other, of one block from RAM or of three cold ones from flash.

The gets go round 128 stored calls, and the first time round is not timed. Each is compared.
"""

import statistics
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from time import perf_counter

from benchmarks import checks
from benchmarks.contenders import Variant, variants
from benchmarks.contenders.base import Room
from benchmarks.memory import Arena, arena_for, in_calls
from benchmarks.plan import Case, Cases, Figures, Plan
from benchmarks.work import durable_put, prepared
from kvtier.settings.units import GIB, KIB, format_size

BLOCK_SIZES = 16 * KIB, 192 * KIB
GETS, STORED_CALLS = 2000, 128


def cases(plan: Plan) -> Cases:
    arena, on_flash = arena_for(plan), variants(plan, "short")
    in_ram = {name: each._replace(store="own.Host") for name, each in on_flash.items() if each.store == "own.KVTier"}
    for block_bytes in BLOCK_SIZES:
        for blocks, where, chosen in (1, "RAM", in_ram), (3, "flash", on_flash):
            work = partial(measure, arena, block_bytes, blocks, plan.scaled(STORED_CALLS, 4), plan.scaled(GETS, 4))
            runs = {name: partial(work, variant) for name, variant in chosen.items()}
            yield Case(f"{blocks} of {format_size(block_bytes)} from {where}", runs)


async def measure(
    arena: Arena, block_bytes: int, blocks: int, stored: int, gets: int, variant: Variant, directory: Path
) -> Figures:
    chains, times_s = in_calls("short", block_bytes, arena.slots(block_bytes)[: stored * blocks], blocks), []
    async with variant.open(directory, arena, Room(2 * stored * blocks, block_bytes)) as store:
        await durable_put(store, prepared(store, chains))
        landings = [arena.landing(chain) for chain in chains]
        calls = list(zip(chains, landings, prepared(store, landings), strict=True))
        with nullcontext() if variant.store == "own.Host" else checks.cold((stored + gets) * blocks * block_bytes):
            for number in range(stored + gets):
                chain, landing, batch = calls[number % stored]
                store.wipe(landing)
                await store.chill(batch)
                began_s = perf_counter()
                await store.get(batch)
                times_s.append(perf_counter() - began_s)
                arena.verify(chain, store.landed(landing))
    times_s = times_s[stored:]
    rate = blocks * block_bytes / GIB / statistics.mean(times_s)
    return {"get GiB/s": rate, "median µs": statistics.median(times_s) * 1e6}

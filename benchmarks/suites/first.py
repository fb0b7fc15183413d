"""The first calls after an open, and puts into a small store.

A store is made, and its first call is a durable put of 128 MiB or 512 blocks, whichever is less. It is then closed and
opened again, and its first call is a cold get of those blocks. The opens are not timed, and the process is not new.

A *small* store has 384 MiB and a *large* one 2 GiB. After one short call, each takes a durable put of 192 MiB.
"""

from functools import partial
from pathlib import Path

from benchmarks.contenders import DEFAULT, RELEASE, Variant, variants
from benchmarks.contenders.base import Room
from benchmarks.memory import arena_for
from benchmarks.plan import Case, Cases, Figures, Plan, family
from benchmarks.work import CALL_BLOCKS, Work, cold_get, durable_put, prepared, rates, warm_up
from kvtier.settings.units import MIB, format_size

_SMALL_STORES_UP_TO_BYTES = 2 * MIB


def cases(plan: Plan) -> Cases:
    arena, chosen = arena_for(plan), variants(plan, "first")
    logs = {"small": arena.half_bytes * 3 // 4, "large": arena.half_bytes * 4}
    for block_bytes in plan.block_sizes:
        work = Work(arena, block_bytes, min(max(arena.half_bytes // 4 // block_bytes, 1), CALL_BLOCKS))
        yield Case(format_size(block_bytes), {name: partial(first_calls, each, work) for name, each in chosen.items()})
        if block_bytes <= _SMALL_STORES_UP_TO_BYTES:
            work = Work(arena, block_bytes, logs["small"] // 2 // block_bytes)
            runs = {
                f"{name}: {size}": partial(sized, variant, work, log_bytes)
                for name, variant in chosen.items()
                for size, log_bytes in logs.items()
                if family(name) in (DEFAULT, RELEASE)
            }
            yield Case(f"store sizes, {format_size(block_bytes)}", runs)


async def first_calls(variant: Variant, work: Work, directory: Path) -> Figures:
    room, chains = Room(work.blocks, work.block_bytes), work.chains(0, work.blocks)
    async with variant.open(directory, work.arena, room) as store:
        put = await durable_put(store, prepared(store, chains))
    async with variant.open(directory, work.arena, room) as store:
        get = await cold_get(store, chains, work.chains(0, work.blocks, dest=True))
    return rates({"put": put, "get": get}, work.size_bytes)


async def sized(variant: Variant, work: Work, log_bytes: int, directory: Path) -> Figures:
    room, chains = Room(work.blocks, work.block_bytes, log_bytes=log_bytes), work.chains(1, work.blocks)
    async with variant.open(directory, work.arena, room) as store:
        await warm_up(store, work)
        put = await durable_put(store, prepared(store, chains))
        await cold_get(store, chains, work.chains(1, work.blocks, dest=True))
    return rates({"put": put}, work.size_bytes)

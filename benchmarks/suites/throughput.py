"""Durable put into a fresh store, cold get, and durable put into a full store, one call after the other.

A call is 512 blocks or 256 MiB, whichever is less. Blocks of 16 KiB lie scattered in memory. A put ends with a flush,
or `syncfs` for the peers. kvtier's full store has wrapped, and evicts by itself; a peer removes its blocks, then puts.
kvtier's file is 2 GiB, which leaves room for its log's slack and the blocks that ARC keeps for having been read.
At 192 KiB, one more cold get runs beside a Python thread that never sleeps.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.contenders import FIO, Variant, fio, variants
from benchmarks.contenders.base import Room
from benchmarks.memory import arena_for
from benchmarks.plan import Case, Cases, Figures, Plan
from benchmarks.work import Work, cold_get, durable_put, prepared, rates, warm_up
from kvtier.settings.units import KIB, format_size

MAX_BLOCKS, BESIDE_A_THREAD_BYTES, FIO_DEPTH = 2048, 192 * KIB, 256


def cases(plan: Plan) -> Cases:
    arena = arena_for(plan)
    for block_bytes in plan.block_sizes:
        work = Work(arena, block_bytes, min(arena.half_bytes // block_bytes, plan.scaled(MAX_BLOCKS, 16)))
        runs = {name: partial(measure, each, work, plan.brief) for name, each in variants(plan, "throughput").items()}
        depth = min(work.per_call, FIO_DEPTH)
        runs[FIO] = partial(fio.throughput, block_bytes=block_bytes, blocks=work.blocks, depth=depth)
        yield Case(format_size(block_bytes), runs)


async def measure(variant: Variant, work: Work, brief: bool, directory: Path) -> Figures:
    room = Room(work.blocks + work.warm_up_blocks, work.block_bytes)
    fresh, later = work.chains(1, work.blocks), work.chains(2, work.blocks)
    async with variant.open(directory, work.arena, room) as store:
        await warm_up(store, work)
        held, landing = prepared(store, fresh), work.chains(1, work.blocks, dest=True)
        watches = {"put": await durable_put(store, held), "get": await cold_get(store, fresh, landing)}
        if brief:
            return rates(watches, work.size_bytes)

        contended = {}
        if work.block_bytes == BESIDE_A_THREAD_BYTES:
            watch = await cold_get(store, fresh, landing, beside=_busy_thread)
            contended["get beside a thread GiB/s"] = watch.gib_per_s(work.size_bytes)

        await store.fill(fresh)
        watches["full put"] = await durable_put(store, prepared(store, later), replacing=held)
        await cold_get(store, later, work.chains(2, work.blocks, dest=True))
    return rates(watches, work.size_bytes) | contended


@contextmanager
def _busy_thread() -> Iterator[None]:
    """Like an engine's scheduler: it gives up the GIL only when the interpreter makes it."""
    running = True

    def spin() -> None:
        while running:
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        running = False
        thread.join()

"""Durable put into a fresh store, cold get, and durable put into a full store, one call after the other.

A call is 512 blocks or 256 MiB, whichever is less. Blocks of 16 KiB lie scattered in memory. A put ends with a flush,
or `syncfs` for the peers. kvtier's full store has wrapped, and evicts by itself; a peer removes its blocks, then puts.
kvtier's file is 2 GiB, which leaves room for its log's slack and the blocks that ARC keeps for having been read.
At 192 KiB, one more cold get runs beside a Python thread that never sleeps.
"""

import gc
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import checks
from benchmarks.contenders import FIO, Variant, fio, variants
from benchmarks.contenders.base import Batch, Room, Store
from benchmarks.memory import Arena, Chain, arena_for, in_calls
from benchmarks.plan import Case, Cases, Figures, Plan
from kvtier.settings.units import KIB, MIB, format_size

CALL_BLOCKS, CALL_BYTES = 512, 256 * MIB
MAX_BLOCKS = 2048
SCATTERED_UP_TO_BYTES, BESIDE_A_THREAD_BYTES = 16 * KIB, 192 * KIB
WARM_UP_BYTES, MAX_WARM_UP_BLOCKS = 4 * MIB, 16
FIO_DEPTH = 256


@dataclass(frozen=True)
class Work:
    arena: Arena
    block_bytes: int
    blocks: int

    @property
    def per_call(self) -> int:
        return min(max(CALL_BYTES // self.block_bytes, 1), CALL_BLOCKS, self.blocks)

    @property
    def warm_up_blocks(self) -> int:
        return min(max(WARM_UP_BYTES // self.block_bytes, 1), MAX_WARM_UP_BLOCKS, self.blocks)

    def chains(self, generation: int, blocks: int, *, dest: bool = False) -> list[Chain]:
        """Each generation starts a block further on, so that what an earlier one left on disk cannot pass for it."""
        seed = int(dest) if self.block_bytes <= SCATTERED_UP_TO_BYTES else None
        slots = self.arena.slots(self.block_bytes, dest=dest, seed=seed)
        offsets = [slots[(generation + at) % len(slots)] for at in range(blocks)]
        return in_calls(f"generation {generation}", self.block_bytes, offsets, self.per_call)


def cases(plan: Plan) -> Cases:
    arena = arena_for(plan)
    for block_bytes in plan.block_sizes:
        work = Work(arena, block_bytes, min(arena.half_bytes // block_bytes, plan.scaled(MAX_BLOCKS, 16)))
        runs = {name: partial(measure, variant, work) for name, variant in variants(plan, "throughput").items()}
        depth = min(work.per_call, FIO_DEPTH)
        runs[FIO] = partial(fio.throughput, block_bytes=block_bytes, blocks=work.blocks, depth=depth)
        yield Case(format_size(block_bytes), runs)


async def measure(variant: Variant, work: Work, directory: Path) -> Figures:
    room = Room(work.blocks + work.warm_up_blocks, work.block_bytes)
    warm_up, fresh, later = (
        work.chains(0, work.warm_up_blocks),
        work.chains(1, work.blocks),
        work.chains(2, work.blocks),
    )
    async with variant.open(directory, work.arena, room) as store:
        await _put(store, _prepared(store, warm_up))
        await _get(store, warm_up, work.chains(0, work.warm_up_blocks, dest=True))

        held, landing = _prepared(store, fresh), work.chains(1, work.blocks, dest=True)
        watches = {"put": await _put(store, held), "get": await _get(store, fresh, landing)}
        if work.block_bytes == BESIDE_A_THREAD_BYTES:
            contended = await _get(store, fresh, landing, beside=_busy_thread)

        await store.fill(fresh)
        watches["full put"] = await _put(store, _prepared(store, later), replacing=held)
        await _get(store, later, work.chains(2, work.blocks, dest=True))

    size_bytes = work.blocks * work.block_bytes
    figures = {f"{name} GiB/s": watch.gib_per_s(size_bytes) for name, watch in watches.items()}
    if work.block_bytes == BESIDE_A_THREAD_BYTES:
        figures["get beside a thread GiB/s"] = contended.gib_per_s(size_bytes)
    return figures | {f"{name} CPU s/GiB": watch.cpu_s_per_gib(size_bytes) for name, watch in watches.items()}


def _prepared(store: Store, chains: Sequence[Chain]) -> list[Batch]:
    return [store.prepare(chain) for chain in chains]


async def _put(store: Store, batches: Sequence[Batch], replacing: Sequence[Batch] = ()) -> checks.Stopwatch:
    gc.collect()
    with checks.Stopwatch() as watch:
        if replacing:
            await store.remove(replacing)
        for batch in batches:
            await store.put(batch)
        await store.sync()
    return watch


async def _get(store: Store, stored: Sequence[Chain], landing: Sequence[Chain], beside=nullcontext) -> checks.Stopwatch:
    batches = _prepared(store, landing)
    for chain, batch in zip(landing, batches, strict=True):
        store.wipe(chain)
        await store.chill(batch)
    gc.collect()
    with checks.cold(sum(chain.size_bytes for chain in stored)), beside(), checks.Stopwatch() as watch:
        for batch in batches:
            await store.get(batch)
    for put, got in zip(stored, landing, strict=True):
        store.arena.verify(put, store.landed(got))
    return watch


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

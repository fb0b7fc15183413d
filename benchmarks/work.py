"""Timed puts and gets of many blocks, which several suites are made of."""

import gc
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from benchmarks import checks
from benchmarks.contenders.base import Batch, Store
from benchmarks.memory import Arena, Chain, in_calls
from benchmarks.plan import Figures
from kvtier.settings.units import GIB, KIB, MIB

CALL_BLOCKS, CALL_BYTES = 512, 256 * MIB
SCATTERED_UP_TO_BYTES = 16 * KIB
WARM_UP_BYTES, MAX_WARM_UP_BLOCKS = 4 * MIB, 16
_PAYLOAD_SHARE = 0.9
"""At least this much of what a log writes is payloads."""


@dataclass
class PutWatch(checks.Stopwatch):
    """On a drive with a volatile cache, the flush can be most of a put's time."""

    flush: checks.Stopwatch = field(default_factory=checks.Stopwatch)


@dataclass(frozen=True)
class Work:
    arena: Arena
    block_bytes: int
    blocks: int

    @property
    def size_bytes(self) -> int:
        return self.blocks * self.block_bytes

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


def prepared(store: Store, chains: Sequence[Chain]) -> list[Batch]:
    return [store.prepare(chain) for chain in chains]


async def warm_up(store: Store, work: Work) -> None:
    """Put and get a few blocks of generation 0."""
    chains = work.chains(0, work.warm_up_blocks)
    await durable_put(store, prepared(store, chains))
    await cold_get(store, chains, work.chains(0, work.warm_up_blocks, dest=True))


async def durable_put(
    store: Store, batches: Sequence[Batch], *, replacing: Sequence[Batch] = (), lead_in: Sequence[Batch] = ()
) -> checks.Stopwatch:
    """The lead-in is put just before the clock starts, and flushed with the rest."""
    gc.collect()
    for batch in lead_in:
        await store.put(batch)
    with PutWatch() as watch:
        if replacing:
            await store.remove(replacing)
        for batch in batches:
            await store.put(batch)
        with watch.flush:
            await store.sync()
    return watch


async def cold_get(
    store: Store,
    stored: Sequence[Chain],
    landing: Sequence[Chain],
    *,
    beside=nullcontext,
    lead_in: Sequence[Batch] = (),
    stored_share: float = 1,
) -> checks.Stopwatch:
    """The lead-in is got just before the clock starts. Packed blocks take only `stored_share` of their size."""
    batches = prepared(store, landing)
    for chain, batch in zip(landing, batches, strict=True):
        store.wipe(chain)
        await store.chill(batch)
    gc.collect()
    for batch in lead_in:
        await store.get(batch)
    size_bytes = sum(chain.size_bytes for chain in stored)
    disk_bytes = size_bytes if stored_share == 1 else int(size_bytes * stored_share * _PAYLOAD_SHARE)
    with checks.cold(disk_bytes), beside(), checks.Stopwatch() as watch:
        for batch in batches:
            await store.get(batch)
    for put, got in zip(stored, landing, strict=True):
        store.arena.verify(put, store.landed(got))
    return watch


def rates(watches: dict[str, checks.Stopwatch], size_bytes: int) -> Figures:
    speeds = {f"{name} GiB/s": watch.gib_per_s(size_bytes) for name, watch in watches.items()}
    if isinstance(put := watches.get("put"), PutWatch):
        speeds["unflushed put GiB/s"] = size_bytes / GIB / (put.wall_s - put.flush.wall_s)
    return speeds | {f"{name} CPU s/GiB": watch.cpu_s_per_gib(size_bytes) for name, watch in watches.items()}

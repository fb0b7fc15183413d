"""A trace, as fast as it will go, on an SSD store of 2 GiB with a block of 192 KiB for each of its ids.

One request at a time gets the prefix that is held and puts the rest. A lap puts the store's size, and ends with a
flush. The first lap starts with an empty store, and is *fresh*; the other figures are from the second. A trace that
runs out starts again under new keys. Every get is cold, and compared.

A peer holds what kvtier's eviction policy would hold in the same space, so that all make nearly the same gets. It is
told what it holds at no cost, and its removals count as part of its puts.
"""

import hashlib
from collections.abc import Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path

import kvtier
from benchmarks import checks, harness, traces
from benchmarks.contenders import Variant, own, variants
from benchmarks.contenders.base import Room, Store
from benchmarks.memory import Arena, Chain, arena_for
from benchmarks.plan import Case, Cases, Figures, Plan
from kvtier.settings.units import KIB

BLOCK_BYTES, PAGE_BYTES = 192 * KIB, 4 * KIB
HELD_SHARE = 0.9
"""A peer that holds this much of the store's size hits as often as kvtier. The report has both hit rates."""
REMOVED_AT_ONCE = 64


@dataclass
class Totals:
    get: checks.Stopwatch = field(default_factory=checks.Stopwatch)
    put: checks.Stopwatch = field(default_factory=checks.Stopwatch)
    got_bytes: int = 0
    put_bytes: int = 0
    requests: int = 0


class PeerIndex:
    """Decides what a peer holds, by keeping a byte for each block in a host tier of as many pages."""

    def __init__(self, store: Store, cache: kvtier.BlockCache) -> None:
        self._store, self._cache, self.lookup = store, cache, cache.lookup
        self._on_disk: set[bytes] = set()
        self._evicted: set[bytes] = set()
        self._unsynced: set[bytes] = set()
        cache.subscribe(lambda event: self._evicted.update(event.keys if event.kind == "removed" else ()))

    async def before_get(self, chain: Chain, totals: Totals) -> None:
        await self._cache.get(chain.keys, [bytearray(1) for _ in chain.keys])
        if self._store.buffered and not self._unsynced.isdisjoint(chain.keys):  # the page cache keeps dirty pages
            with totals.put:
                await self._store.sync()
            self._unsynced.clear()

    async def before_put(self, chain: Chain, totals: Totals) -> None:
        if len(self._evicted) >= REMOVED_AT_ONCE or not self._on_disk.isdisjoint(chain.keys):
            stale = list(self._on_disk & {*self._evicted, *chain.keys})
            batch = self._store.prepare(replace(chain, offsets=[chain.offsets[0]] * len(stale), given_keys=stale))
            with totals.put:
                await self._store.remove([batch])
            self._on_disk.difference_update(stale)
            self._evicted.clear()
        checks.whole(await self._cache.put(chain.keys, [b"."] * len(chain.keys), prefix=chain.prefix))
        self._on_disk.update(chain.keys)
        self._unsynced.update(chain.keys)


def cases(plan: Plan) -> Cases:
    work = partial(measure, arena_for(plan), traces.prompts(plan.trace or "generated:chat"))
    yield Case("chat", {name: partial(work, variant) for name, variant in variants(plan, "steady").items()})


async def measure(arena: Arena, trace: traces.Trace, variant: Variant, directory: Path) -> Figures:
    store_bytes, requests = 4 * arena.half_bytes, _requests(arena, trace)
    held_blocks, fresh, wrapped = int(HELD_SHARE * store_bytes) // BLOCK_BYTES, Totals(), Totals()
    room = Room(held_blocks + 2 * max(map(len, trace)) + REMOVED_AT_ONCE, BLOCK_BYTES, log_bytes=store_bytes)
    async with AsyncExitStack() as stack:
        store, peer = await stack.enter_async_context(variant.open(directory, arena, room)), None
        if not isinstance(store, own.KVTier):
            settings = kvtier.Settings(host={"capacity": held_blocks * PAGE_BYTES})
            peer = PeerIndex(store, await stack.enter_async_context(kvtier.BlockCache("index", settings)))
        for totals in fresh, wrapped:
            read_before, flash_before = harness.bytes_read_from_disk(), 0 if peer else store.flash_bytes()
            while totals.put_bytes < store_bytes:
                await _serve(store, peer, next(requests), totals)
            with totals.put:
                await store.sync()
            checks.cold_since(read_before, totals.got_bytes)
        written = {} if peer else {"written over put": (store.flash_bytes() - flash_before) / wrapped.put_bytes}
    return {
        "get GiB/s": wrapped.get.gib_per_s(wrapped.got_bytes),
        "put GiB/s": wrapped.put.gib_per_s(wrapped.put_bytes),
        "hit rate": wrapped.got_bytes / (wrapped.got_bytes + wrapped.put_bytes),
        "blocks a get": wrapped.got_bytes / BLOCK_BYTES / wrapped.requests,
        "blocks a put": wrapped.put_bytes / BLOCK_BYTES / wrapped.requests,
        "fresh get GiB/s": fresh.get.gib_per_s(fresh.got_bytes),
        "fresh put GiB/s": fresh.put.gib_per_s(fresh.put_bytes),
    } | written


def _requests(arena: Arena, trace: traces.Trace) -> Iterator[Chain]:
    """A prompt that is longer than half of the arena is cut."""
    slots = arena.slots(BLOCK_BYTES)
    for turn in count():
        for ids in (ids[: len(slots)] for ids in trace):
            keys = [hashlib.sha256(b"%d/%d" % (turn, block)).digest() for block in ids]
            yield Chain("", BLOCK_BYTES, [slots[(turn + block) % len(slots)] for block in ids], keys)


async def _serve(store: Store, peer: PeerIndex | None, request: Chain, totals: Totals) -> None:
    arena, index, keys = store.arena, peer or store.cache, request.keys
    if held := index.lookup(keys):
        hit = Chain("", BLOCK_BYTES, request.offsets[:held], keys[:held])
        store.wipe(landing := replace(hit, offsets=[arena.half_bytes + at * BLOCK_BYTES for at in range(held)]))
        if peer:
            await peer.before_get(hit, totals)
        await store.chill(batch := store.prepare(landing))
        try:
            with totals.get:
                await store.get(batch)
        except checks.Refused:
            if index.lookup(keys) < held:  # reclaim has evicted some meanwhile
                return
            raise
        arena.verify(hit, store.landed(landing))
    if held < len(keys):
        rest = Chain("", BLOCK_BYTES, request.offsets[held:], keys[held:], prefix=keys[:held])
        if peer:
            await peer.before_put(rest, totals)
        batch = store.prepare(rest)
        with totals.put:
            await store.put(batch)
    totals.got_bytes += held * BLOCK_BYTES
    totals.put_bytes += (len(keys) - held) * BLOCK_BYTES
    totals.requests += 1

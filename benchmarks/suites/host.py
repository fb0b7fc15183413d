"""The host tier alone.

At 2 MiB, calls of 256 MiB go into a full tier and come back, beside `memmove` on one thread over huge pages. kvtier may
copy on several threads, so its CPU time is given too. Evicting puts are chains of 128 blocks into a full tier of 4,096.
LMCache's backend only hands out buffers, so its figure has no copy in it; kvtier's blocks are 64 bytes there, and it
does copy them. A lookup hashes a Python list of 32,768 tokens, in chunks of 256, and finds them all.

A pool does the same copies as a private tier, and both do some in smaller calls. Attaching is the whole open of a
pool of 4 GiB that is full of 2 MiB blocks. That includes locking it in RAM, but not pinning it for a GPU.
"""

import ctypes
import random
import statistics
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import torch

import kvtier
from benchmarks import checks, harness
from benchmarks.contenders import own
from benchmarks.memory import Arena, Chain, arena_for, in_calls, keys_of
from benchmarks.plan import Case, Cases, Figures, Plan
from benchmarks.work import rates
from kvtier.settings.units import GIB, KIB, MIB, format_size

BLOCK_BYTES, CALL_BLOCKS, PASSES = 2 * MIB, 128, 3
TINY_BYTES, PAGE_BYTES, TIER_BLOCKS, CHAINS = 64, 4 * KIB, 4096, 256
SMALLER_CALLS, MAX_CALLS, POOL_MIB = [(2 * MIB, 1), (192 * KIB, 32), (16 * KIB, 256), (16 * KIB, 1)], 1024, 4096
TOKENS, LOOKUPS = 32768, 200


def cases(plan: Plan) -> Cases:
    arena, chains = arena_for(plan), plan.scaled(CHAINS, 4)
    tokens = random.Random(0).choices(range(128_000), k=TOKENS)
    copies = {
        **_private_and_pool(arena, BLOCK_BYTES, CALL_BLOCKS),
        "memcpy: by block": partial(copies_of_memcpy, arena, BLOCK_BYTES),
        "memcpy: by call": partial(copies_of_memcpy, arena, min(CALL_BLOCKS * BLOCK_BYTES, arena.half_bytes)),
    }
    puts, lookups = {"kvtier": partial(puts_of_kvtier, arena, chains)}, {"kvtier": partial(lookup_of_kvtier, tokens)}
    if plan.peers:
        puts["LMCache"], lookups["LMCache"] = partial(puts_of_lmcache, chains), partial(lookup_of_lmcache, tokens)
    yield Case("2 MiB", copies)
    for block_bytes, call_blocks in SMALLER_CALLS:
        yield Case(f"{call_blocks} of {format_size(block_bytes)}", _private_and_pool(arena, block_bytes, call_blocks))
    yield Case("attaching", {"kvtier pool": partial(attaching, arena, plan.scaled(POOL_MIB, 64) * MIB)})
    yield Case("evicting put", puts)
    yield Case("lookup of 32k tokens", lookups)


def _private_and_pool(arena: Arena, block_bytes: int, call_blocks: int) -> dict[str, Callable]:
    work = partial(copies_of_kvtier, arena, block_bytes, call_blocks)
    return {"kvtier": partial(work, False), "kvtier pool": partial(work, True)}


async def copies_of_kvtier(arena: Arena, block_bytes: int, call_blocks: int, is_pool: bool, directory: Path) -> Figures:
    slots, put, get = arena.slots(block_bytes)[: MAX_CALLS * call_blocks], checks.Stopwatch(), checks.Stopwatch()
    with harness.scratch("/dev/shm") as place:
        # Room for every pass, because ARC keeps what was read in preference to what is new.
        host = {"capacity": len(slots) * block_bytes * (PASSES + 1), "path": place if is_pool else None}
        async with kvtier.BlockCache("benchmark", own.settings(host=host)) as cache:
            await own.wrap(cache, arena.batch(Chain("filler", block_bytes, slots[:CALL_BLOCKS])))
            for turn in range(PASSES):
                chains = in_calls(f"pass {turn}", block_bytes, slots[turn:] + slots[:turn], call_blocks)
                arena.dest[:] = 0
                for watch, call, where in ((put, cache.put, chains), (get, cache.get, map(arena.landing, chains))):
                    for batch in list(map(arena.batch, where)):
                        with watch:
                            checks.whole(await call(*batch))
                for chain in chains:
                    arena.verify(chain, arena.landing(chain))
    return rates({"put": put, "get": get}, PASSES * len(slots) * block_bytes)


async def attaching(arena: Arena, size_bytes: int, directory: Path) -> Figures:
    chain, size_gib = Chain("a", BLOCK_BYTES, arena.slots(BLOCK_BYTES)[:8]), size_bytes / GIB
    making, opening = checks.Stopwatch(), checks.Stopwatch()
    with harness.scratch("/dev/shm") as place:
        settings = own.settings(host={"capacity": size_bytes, "path": place})
        async with AsyncExitStack() as stack:
            with making:
                cache = await stack.enter_async_context(kvtier.BlockCache("benchmark", settings))
            await own.wrap(cache, arena.batch(chain))
            checks.whole(await cache.put(*arena.batch(chain)))
        async with AsyncExitStack() as stack:
            with opening:
                cache = await stack.enter_async_context(kvtier.BlockCache("benchmark", settings))
            arena.wipe(landing := arena.landing(chain))
            checks.whole(await cache.get(*arena.batch(landing)))
            arena.verify(chain, landing)
    return {"ms a GiB to make": making.wall_s * 1e3 / size_gib, "ms a GiB to attach": opening.wall_s * 1e3 / size_gib}


async def copies_of_memcpy(arena: Arena, piece_bytes: int, directory: Path) -> Figures:
    tier, put, get = harness.huge_pages(arena.half_bytes), checks.Stopwatch(), checks.Stopwatch()
    for _ in range(PASSES):
        arena.dest[:] = 0
        for watch, source, dest in ((put, arena.source, tier), (get, tier, arena.dest)):
            with watch:
                for at in range(0, len(tier), piece_bytes):
                    ctypes.memmove(dest.ctypes.data + at, source.ctypes.data + at, min(piece_bytes, len(tier) - at))
        checks.same(arena.source, arena.dest)
    return rates({"put": put, "get": get}, PASSES * arena.half_bytes)


async def puts_of_kvtier(arena: Arena, chains: int, directory: Path) -> Figures:
    offsets = range(0, CALL_BLOCKS * PAGE_BYTES, PAGE_BYTES)
    work = [Chain(f"chain {number}", TINY_BYTES, offsets) for number in range(chains)]
    filling, watch = TIER_BLOCKS // CALL_BLOCKS, checks.Stopwatch()
    async with kvtier.BlockCache("benchmark", own.settings(host={"capacity": TIER_BLOCKS * PAGE_BYTES})) as cache:
        for number in range(filling):
            checks.whole(await cache.put(*arena.batch(Chain(f"filler {number}", TINY_BYTES, offsets))))
        for batch in map(arena.batch, work):
            with watch:
                checks.whole(await cache.put(*batch))
        evicted = sum(cache.stats()["tiers"]["host"]["evictions"].values())
        checks.require(evicted >= chains * CALL_BLOCKS, "the tier was not full")
        arena.wipe(landing := arena.landing(work[-1]))
        checks.whole(await cache.get(*arena.batch(landing)))
        arena.verify(work[-1], landing)
    return {"µs a block": watch.wall_s * 1e6 / (chains * CALL_BLOCKS)}


async def puts_of_lmcache(chains: int, directory: Path) -> Figures:
    from benchmarks.contenders.lmcache_local import HostTier, engine_keys

    tier, watch = HostTier(harness.huge_pages(TIER_BLOCKS * PAGE_BYTES), PAGE_BYTES), checks.Stopwatch()
    tier.put(fillers := engine_keys(keys_of("filler", TIER_BLOCKS)))
    for number in range(chains):
        keys = engine_keys(keys_of(f"chain {number}", CALL_BLOCKS))
        with watch:
            tier.put(keys)
    checks.require(tier.held(keys) == CALL_BLOCKS and not tier.held(fillers), "the puts did not evict")
    tier.close()
    return {"µs a block": watch.wall_s * 1e6 / (chains * CALL_BLOCKS)}


async def lookup_of_kvtier(tokens: list[int], directory: Path) -> Figures:
    spec = kvtier.KVSpec(model="benchmark", layers=1, kv_heads=1, head_dim=4, dtype="bfloat16")
    async with kvtier.KVCache(spec, own.settings(host={"capacity": TIER_BLOCKS * PAGE_BYTES})) as cache:
        checks.whole(await cache.put(tokens, torch.zeros(spec.shape(TOKENS), dtype=torch.bfloat16)))
        return _lookups(lambda: cache.lookup(tokens))


async def lookup_of_lmcache(tokens: list[int], directory: Path) -> Figures:
    from benchmarks.contenders.lmcache_local import HostTier

    tier = HostTier(harness.huge_pages(TIER_BLOCKS * PAGE_BYTES), PAGE_BYTES)
    tier.put(tier.keys_of(tokens))
    figures = _lookups(lambda: tier.held(tier.keys_of(tokens)) * tier.config.chunk_size)
    tier.close()
    return figures


def _lookups(look: Callable[[], int]) -> Figures:
    times_s = []
    for _ in range(LOOKUPS):
        began_s = time.perf_counter()
        held = look()
        times_s.append(time.perf_counter() - began_s)
        checks.require(held == TOKENS, "a lookup missed")
    return {"µs": statistics.median(times_s) * 1e6}

"""The cost of an operation when one thing grows tenfold. Blocks are 4 KiB, and every get is compared.

| What grows | From | An operation |
| --- | --- | --- |
| Blocks in RAM | 20,000 | A put of 32 blocks into the full tier, and a get of 32 older ones |
| Blocks on the SSD | 20,000 | The same, in a store that has wrapped |
| Requests | 200 | The oldest closes; a new one opens, gets 32 blocks from RAM and puts 32 more |
| Tenants | 100 | One of 1,000 gets of 4 blocks from the SSD, which all start at once |
"""

import asyncio
import random
from collections import deque
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import kvtier
from benchmarks import checks
from benchmarks.contenders import own
from benchmarks.memory import Arena, Chain, arena_for, keys_of
from benchmarks.plan import Case, Cases, Figures, Plan
from kvtier.settings.units import KIB

BLOCK_BYTES, CHAIN_BLOCKS, FILLER_BLOCKS = 4 * KIB, 32, 512
BLOCKS, REQUESTS, TENANTS, OPERATIONS = 20_000, 200, 100, 500
TENANT_BLOCKS, TENANT_PASSES = 4, 3
_STORE_PER_BLOCK = 1.27  # the log's slack and its index


def cases(plan: Plan) -> Cases:
    arena, operations = arena_for(plan), plan.scaled(OPERATIONS, 20)
    blocks, requests, tenants = plan.scaled(BLOCKS, 2048), plan.scaled(REQUESTS, 4), plan.scaled(TENANTS, 2)
    works = {
        "blocks in RAM": (partial(in_a_full_tier, arena, operations, "host"), blocks),
        "blocks on the SSD": (partial(in_a_full_tier, arena, operations, "ssd"), blocks),
        "requests": (partial(among_requests, arena, operations, 10 * requests), requests),
        "tenants": (partial(among_tenants, arena, 10 * tenants), tenants),
    }
    for name, (work, size) in works.items():
        yield Case(name, {f"kvtier {times}x": partial(work, times * size) for times in (1, 10)})


async def in_a_full_tier(arena: Arena, operations: int, tier: str, blocks: int, directory: Path) -> Figures:
    size_bytes, watch = blocks * BLOCK_BYTES, checks.Stopwatch()
    tiers = {"host": {"capacity": size_bytes}, "ssd": own.ssd(directory, int(_STORE_PER_BLOCK * size_bytes))}
    cold = partial(checks.cold, CHAIN_BLOCKS * BLOCK_BYTES) if tier == "ssd" else nullcontext
    older = [_chain(arena, "older", number) for number in range(blocks // 4 // CHAIN_BLOCKS)]
    async with kvtier.BlockCache("benchmark", own.settings(**{tier: tiers[tier]})) as cache:
        for chain in older:  # ARC keeps what has been used twice through a flood of new blocks
            checks.whole(await cache.put(*arena.batch(chain)))
            checks.whole(await cache.get(*arena.batch(arena.landing(chain))))
        await own.wrap(cache, arena.batch(_chain(arena, "filler", 0, FILLER_BLOCKS)))
        for number, chain in enumerate(random.Random(0).choices(older, k=operations)):
            arena.wipe(landing := arena.landing(chain))
            put, get = arena.batch(_chain(arena, "new", number)), arena.batch(landing)
            with cold(), watch:
                checks.whole(await cache.put(*put))
                checks.whole(await cache.get(*get))
            arena.verify(chain, landing)
        return _cost(watch, operations) | {"blocks": cache.stats()["tiers"][tier]["blocks"]}


async def among_requests(arena: Arena, operations: int, most: int, requests: int, directory: Path) -> Figures:
    """The tier and the prompts are the same however many are open."""
    prompts = [_chain(arena, "prompt", number) for number in range(most)]
    settings = own.settings(host={"capacity": 3 * most * CHAIN_BLOCKS * BLOCK_BYTES})
    running, watch = deque(), checks.Stopwatch()
    async with kvtier.BlockCache("benchmark", settings) as cache:
        for prompt in prompts:
            checks.whole(await cache.put(*arena.batch(prompt)))
            checks.whole(await cache.get(*arena.batch(arena.landing(prompt))))
        await own.wrap(cache, arena.batch(_chain(arena, "filler", 0, FILLER_BLOCKS)))
        for number in range(-most, operations):
            prompt = prompts[number % most]
            arena.wipe(landing := arena.landing(prompt))
            keys = prompt.keys + keys_of(f"answer {number}", CHAIN_BLOCKS)
            source, dest = arena.blocks(prompt), arena.blocks(landing)
            with watch if number >= 0 else nullcontext():
                if len(running) == requests:
                    await running.popleft().close()
                running.append(request := cache.request(keys))
                checks.whole(await request.get(dest))
                checks.whole(await request.put(source, start=CHAIN_BLOCKS))
            arena.verify(prompt, landing)
    return _cost(watch, operations)


async def among_tenants(arena: Arena, gets: int, tenants: int, directory: Path) -> Figures:
    chains = [_chain(arena, "chain", number, TENANT_BLOCKS) for number in range(gets)]
    size_bytes, watch = sum(chain.size_bytes for chain in chains), checks.Stopwatch()
    async with kvtier.BlockCache("benchmark", own.settings(ssd=own.ssd(directory, 4 * size_bytes))) as cache:
        calls = []
        for number, chain in enumerate(chains):
            tenant = f"tenant {number % tenants}"
            checks.whole(await cache.put(*arena.batch(chain), tenant=tenant))
            calls.append(partial(cache.get, *arena.batch(arena.landing(chain)), tenant=tenant))
        checks.require(await cache.flush(), "a flush failed")
        for turn in range(1 + TENANT_PASSES):
            arena.dest[:size_bytes] = 0
            with checks.cold(size_bytes), watch if turn else nullcontext():
                for hit in await asyncio.gather(*(get() for get in calls)):
                    checks.whole(hit)
            checks.same(arena.source[:size_bytes], arena.dest[:size_bytes])
    return _cost(watch, TENANT_PASSES * gets)


def _chain(arena: Arena, name: str, number: int, blocks: int = CHAIN_BLOCKS) -> Chain:
    first = number * blocks * BLOCK_BYTES % arena.half_bytes
    return Chain(f"{name} {number}", BLOCK_BYTES, range(first, first + blocks * BLOCK_BYTES, BLOCK_BYTES))


def _cost(watch: checks.Stopwatch, operations: int) -> Figures:
    return {"µs an operation": watch.wall_s * 1e6 / operations, "CPU µs an operation": watch.cpu_s * 1e6 / operations}

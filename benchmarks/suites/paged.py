"""Cold gets of one prompt of up to 512 MiB, in the default mode, with chunks of 256 tokens in bfloat16.

`KVCache` scatters into a CPU pool of 16-token pages in random order. `BlockCache` fills one contiguous buffer for each
chunk.
"""

import random
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import kvtier
from benchmarks import checks
from benchmarks.contenders import own
from benchmarks.memory import Arena, Chain, arena_for
from benchmarks.plan import Case, Cases, Figures, Plan

CHUNK_TOKENS, PAGE_TOKENS, GETS = 256, 16, 3
MODELS = {
    "Llama 3 8B": {"layers": 32, "kv_heads": 8, "head_dim": 128},
    "SmolLM2 135M": {"layers": 30, "kv_heads": 3, "head_dim": 64},
}


def cases(plan: Plan) -> Cases:
    arena = arena_for(plan)
    for name, shape in MODELS.items():
        spec = kvtier.KVSpec(model=name, dtype="bfloat16", **shape)
        chunk_bytes = spec.bytes_per_token * CHUNK_TOKENS
        chain = Chain(name, chunk_bytes, arena.slots(chunk_bytes))
        runs = {"KVCache": partial(into_pages, arena, chain, spec), "BlockCache": partial(into_blocks, arena, chain)}
        yield Case(name, runs)


async def into_pages(arena: Arena, chain: Chain, spec: kvtier.KVSpec, directory: Path) -> Figures:
    tokens = list(range(len(chain.offsets) * CHUNK_TOKENS))
    pages = len(tokens) // PAGE_TOKENS
    table = random.Random(0).sample(range(pages), pages)
    source, dest = (half[: chain.size_bytes].reshape(2 * spec.layers, pages, -1) for half in (arena.source, arena.dest))
    pool = _tensor(dest).view(spec.layers, 2, pages, PAGE_TOKENS, spec.kv_heads, spec.head_dim)

    def verify() -> None:
        for expected, found in zip(source, dest, strict=True):
            checks.same(expected, found[table])

    async with kvtier.KVCache(spec, _settings(arena, directory)) as cache:
        checks.whole(await cache.put(tokens, _tensor(source).view(spec.shape(len(tokens)))))
        checks.require(await cache.flush(), "a flush failed")
        return await _gets(arena, chain, partial(cache.get, tokens, kvtier.Paged(pool, table)), verify)


async def into_blocks(arena: Arena, chain: Chain, directory: Path) -> Figures:
    landing = arena.landing(chain)
    async with kvtier.BlockCache("benchmark", _settings(arena, directory)) as cache:
        checks.whole(await cache.put(*arena.batch(chain)))
        checks.require(await cache.flush(), "a flush failed")
        get = partial(cache.get, *arena.batch(landing))
        return await _gets(arena, chain, get, partial(arena.verify, chain, landing))


async def _gets(arena: Arena, chain: Chain, get: Callable[[], Awaitable], verify: Callable[[], None]) -> Figures:
    checks.whole(await get())  # so that staging is resident
    watch, size_bytes = checks.Stopwatch(), GETS * chain.size_bytes
    for _ in range(GETS):
        arena.dest[:] = 0
        with checks.cold(chain.size_bytes), watch:
            checks.whole(await get())
        verify()
    return {"get GiB/s": watch.gib_per_s(size_bytes), "get CPU s/GiB": watch.cpu_s_per_gib(size_bytes)}


def _settings(arena: Arena, directory: Path) -> kvtier.Settings:
    return own.settings(chunk_tokens=CHUNK_TOKENS, ssd=own.ssd(directory, 3 * arena.half_bytes))


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array).view(torch.bfloat16)

"""Gets of one prompt of a hybrid model, beside gets of as many bytes of a model that has only its rows.

Both fill dense CPU tensors, in the default mode, with chunks of 256 tokens. Gets from the SSD are cold.
"""

import math
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

import kvtier
from benchmarks import checks
from benchmarks.contenders import own
from benchmarks.memory import Arena, arena_for
from benchmarks.models import MODELS
from benchmarks.plan import Case, Cases, Figures, Plan
from kvtier import Part

CHUNK_TOKENS, GETS = 256, 6
PROMPTS = (2048, 6144)


def cases(plan: Plan) -> Cases:
    arena = arena_for(plan)
    for model, tokens, tier in product(("Qwen3.5", "gpt-oss"), PROMPTS, ("ssd", "host")):
        parts = [_scaled(part, plan) for part in MODELS[model]]
        chunks = round(sum(_loaded_bytes(part, tokens) for part in parts) / (parts[0].row_bytes * CHUNK_TOKENS))
        runs = {"hybrid": (parts, tokens), "plain": (parts[:1], chunks * CHUNK_TOKENS)}
        yield Case(
            f"{model}, {tokens} tokens, {tier}",
            {contender: partial(gets, arena, tier, *run) for contender, run in runs.items()},
        )


async def gets(arena: Arena, tier: str, parts: list[Part], tokens: int, directory: Path) -> Figures:
    spec, prompt = kvtier.KVSpec(model="benchmark", parts=parts), list(range(tokens))
    source, dest = (_tensors(half, spec, tokens) for half in (arena.source, arena.dest))
    size_bytes, watch = sum(_loaded_bytes(part, tokens) for part in parts), checks.Stopwatch()
    tiers = {"ssd": own.ssd(directory, 3 * arena.half_bytes), "host": {"capacity": arena.half_bytes}}
    async with kvtier.KVCache(spec, own.settings(chunk_tokens=CHUNK_TOKENS, **{tier: tiers[tier]})) as cache:
        checks.whole(await cache.put(prompt, source))
        checks.require(await cache.flush(), "a flush failed")
        checks.whole(await cache.get(prompt, dest))  # so that staging is resident
        for _ in range(GETS):
            arena.dest[:] = 0
            with checks.cold(size_bytes) if tier == "ssd" else nullcontext(), watch:
                checks.whole(await cache.get(prompt, dest))
            for part in parts:
                checks.same(*(_needed(kv[part.name], part) for kv in (source, dest)))
    return {"get GiB/s": watch.gib_per_s(GETS * size_bytes), "get CPU s/GiB": watch.cpu_s_per_gib(GETS * size_bytes)}


def _scaled(part: Part, plan: Plan) -> Part:
    layers = max(int(part.layers * plan.scale), 1)
    return Part(part.name, layers, part.shape, part.dtype, window=part.window, state=part.state)


def _loaded_bytes(part: Part, tokens: int) -> int:
    return part.row_bytes * (1 if part.state else part.window or tokens)


def _tensors(memory: np.ndarray, spec: kvtier.KVSpec, tokens: int) -> dict[str, torch.Tensor]:
    kv, left = {}, torch.from_numpy(memory)
    for part in spec.parts:
        shape, dtype = spec.shape(tokens, part.name), getattr(torch, part.dtype)
        size_bytes = math.prod(shape) * dtype.itemsize
        kv[part.name], left = left[:size_bytes].view(dtype).view(shape), left[size_bytes:]
    return kv


def _needed(tensor: torch.Tensor, part: Part) -> np.ndarray:
    raw = tensor.view(torch.uint8).numpy()
    return np.ascontiguousarray(raw[:, :, -part.window :] if part.window else raw).ravel()

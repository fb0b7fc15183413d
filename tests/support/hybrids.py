"""A stand-in for a hybrid model, whose every row and state follows from the tokens up to it. Any hit can be checked."""

import hashlib

import numpy as np
import torch

import kvtier
from kvtier import Part
from tests.support.tensors import CHUNK, bits

FULL = Part("full", 3, (2, 2, 32), "bfloat16")
INDEX = Part("index", 2, (13,), "uint8", every=4)
SHORT = Part("short", 2, (2, 1, 64), "float16", window=6)
LONG = Part("long", 2, (4, 8), "float32", window=41)
CONV = Part("conv", 3, (10, 3), "bfloat16", state=True)
SSM = Part("ssm", 3, (2, 8, 16), "float32", state=True)
EVERY_KIND = (FULL, INDEX, SHORT, LONG, CONV, SSM)
UNSET = 0x5A
"""The byte that `blank` tensors are filled with."""


def hybrid(*parts, **changes):
    return kvtier.KVSpec(model="org/hybrid", parts=parts, **changes)


def prompt(name, chunks, after=()):
    return [*after, *np.random.default_rng(list(name.encode())).integers(0, 1000, chunks * CHUNK).tolist()]


def values(part, tokens):
    raw = hashlib.shake_128(part.name.encode() + np.array(tokens, np.uint32).tobytes()).digest(part.row_bytes)
    return torch.frombuffer(bytearray(raw), dtype=getattr(torch, part.dtype)).view(part.dense_shape(1))


def computed(spec, tokens):
    """Return all rows of these tokens, and the states after them."""
    kv = {}
    for part in spec.parts:
        if part.state:
            kv[part.name] = values(part, tokens).view(spec.shape(0, part.name))
        else:
            ends = range(part.every, len(tokens) + 1, part.every)
            kv[part.name] = torch.cat([values(part, tokens[:end]) for end in ends], 2)
    return kv


def blank(spec, tokens):
    out = {
        part.name: torch.empty(spec.shape(tokens, part.name), dtype=getattr(torch, part.dtype)) for part in spec.parts
    }
    for tensor in out.values():
        tensor.view(torch.uint8).fill_(UNSET)
    return out


def is_blank(tensor):
    return bool((tensor.contiguous().view(torch.uint8) == UNSET).all())


def check_restored(spec, tokens, kv, end, start=0):
    """Check that dense tensors have all that the model needs to go on from token `end`."""
    wanted = computed(spec, tokens[:end])
    for part in spec.parts:
        got, want = kv[part.name], wanted[part.name]
        if not part.state:
            rows = slice(max(start, end - part.window + 1 if part.window else 0) // part.every, end // part.every)
            got, want = got[:, :, rows], want[:, :, rows]
        assert torch.equal(bits(got), bits(want)), f"wrong bytes in {part.name} at {end}"


async def save(cache, tokens, stop=None, **options):
    return await cache.put(tokens, computed(cache.spec, tokens[:stop]), stop=stop, **options)


async def restore(cache, tokens, **options):
    """Get, and check the result."""
    hit = await cache.get(tokens, out := blank(cache.spec, len(tokens)), **options)
    assert hit.tokens == sum(hit.by_tier.values())
    if hit.tokens:
        check_restored(cache.spec, tokens, out, hit.tokens)
    return hit

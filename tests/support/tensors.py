"""Random KV, compared bit for bit."""

import torch

import kvtier

CHUNK = 16


def spec(**changes):
    sizes = {} if "latent_dim" in changes else {"kv_heads": 2, "head_dim": 8}
    return kvtier.KVSpec(**{"model": "org/model", "revision": "a", "layers": 3, "dtype": "bfloat16"} | sizes | changes)


def random_kv(spec, tokens, seed=0, device="cpu"):
    """Every bit pattern appears, NaNs too."""
    *shape, dim = spec.shape(tokens)
    dtype, generator = getattr(torch, spec.dtype), torch.Generator().manual_seed(seed)
    raw = torch.randint(0, 256, (*shape, dim * dtype.itemsize), dtype=torch.uint8, generator=generator)
    return raw.to(device).view(dtype)


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def same(left, right):
    return left.dtype == right.dtype and torch.equal(bits(left).cpu(), bits(right).cpu())


def open_cache(spec, **settings):
    return kvtier.KVCache(
        spec, kvtier.Settings(**{"chunk_tokens": CHUNK} | (settings or {"host": {"capacity": "1MiB"}}))
    )

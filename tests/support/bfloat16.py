"""Blocks that pack as a model's KV does. A block follows from its key, so any hit can be checked."""

import hashlib
from functools import lru_cache

import numpy as np


@lru_cache(maxsize=64)
def kv_like(key, size):
    """Return normally distributed bfloat16 values. Some blocks have more tiny ones, and so pack less well."""
    rng = np.random.default_rng(int.from_bytes(hashlib.sha256(key).digest()[:8]))
    values = rng.standard_normal(size // 2 + 1, np.float32)
    values[rng.random(len(values)) < rng.choice([0, 0.03])] *= 2**-20
    return (values.view(np.uint32) >> 16).astype("<u2").tobytes()[:size]

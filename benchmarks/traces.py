"""Requests for the steady suite. Each is a list of block ids, and an id stands for its whole prefix."""

import numpy as np

from kvtier.errors import KVTierError
from kvtier.tools.traces.reader import load

Trace = list[list[int]]


def prompts(source: str) -> Trace:
    """Return the prompts that have a whole block."""
    trace = load(source)
    if not trace.unique_blocks:
        raise KVTierError(f"{source} has no prompt with a whole block of {trace.block_tokens} tokens.")
    return [ids.tolist() for ids in np.split(trace.blocks, trace.starts[1:-1]) if len(ids)]

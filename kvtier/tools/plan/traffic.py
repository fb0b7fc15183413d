"""Statistics of a trace that do not depend on any cache's size."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvtier.errors import KVTierError
from kvtier.tools.traces.trace import Trace

PERCENTILES = (1, 5, 10, 25, 50, 75, 90, 95, 99)

Percentiles = dict[str, float]
"""Percentiles by name, such as "p50". Empty if there were no values."""


@dataclass(frozen=True, slots=True)
class TraceTraffic:
    """A summary of a trace: its size, its lengths and how much of it is reused."""

    name: str
    requests: int
    duration_s: float
    chunk_tokens: int
    input_tokens: int
    distinct_tokens: int
    """The tokens in whole chunks, with each prefix counted once."""
    unlimited_token_hit_rate: float
    """The hit rate of a cache that never evicts."""
    reusing_share: float
    """The share of the requests that start with a prefix that was seen before."""
    prompt_tokens: Percentiles
    prefix_tokens: Percentiles
    """The lengths of the reused prefixes."""
    reuse_gap_s: Percentiles
    """The times from one use of a chunk to the next."""
    uses: dict[str, float]
    """A histogram: the share of the distinct chunks that are used once, twice, 3 to 4 times, and so on."""


def describe(trace: Trace) -> TraceTraffic:
    reusable = trace.reusable()
    return TraceTraffic(
        name=trace.name,
        requests=len(trace),
        duration_s=trace.duration_s,
        chunk_tokens=trace.block_tokens,
        input_tokens=int(trace.input_tokens.sum()),
        distinct_tokens=trace.unique_blocks * trace.block_tokens,
        unlimited_token_hit_rate=trace.token_share(reusable),
        reusing_share=float(np.mean(reusable > 0)),
        prompt_tokens=_percentiles(trace.input_tokens),
        prefix_tokens=_percentiles(reusable[reusable > 0] * trace.block_tokens),
        reuse_gap_s=_percentiles(_gaps_s(trace)),
        uses=_uses(trace),
    )


def in_chunks(trace: Trace, chunk_tokens: int) -> Trace:
    """Return the trace as a cache with larger chunks would see it."""
    step, rest = divmod(chunk_tokens, trace.block_tokens)
    if rest:
        raise KVTierError(f"--chunk-tokens must be a multiple of {trace.block_tokens}, the tokens in a trace's block.")
    depths = np.arange(1, len(trace.blocks) + 1) - np.repeat(trace.starts[:-1], trace.lengths)
    # A block's number stands for its whole prefix, so a chunk is known by its last block.
    _, ranks = np.unique(trace.blocks[depths % step == 0], return_inverse=True)
    starts = np.concatenate(([0], np.cumsum(trace.lengths // step)))
    return replace(trace, block_tokens=chunk_tokens, starts=starts, blocks=(ranks + 1).astype(np.uint32))


def distinct_tokens(trace: Trace, min_tokens: int) -> int:
    """Count the distinct tokens in the prompts that have at least `min_tokens` in whole chunks."""
    long_enough = np.repeat(trace.lengths * trace.block_tokens >= min_tokens, trace.lengths)
    return int(np.count_nonzero(np.bincount(trace.blocks[long_enough]))) * trace.block_tokens


def _percentiles(values: NDArray[Any]) -> Percentiles:
    found = np.percentile(values, PERCENTILES, method="inverted_cdf").tolist() if len(values) else []
    return {f"p{percent}": value for percent, value in zip(PERCENTILES, found, strict=False)}


def _gaps_s(trace: Trace) -> NDArray[np.float64]:
    used_s, gaps_s = np.full(trace.unique_blocks + 1, np.nan), np.empty(len(trace.blocks))
    for now_s, (start, stop) in zip(trace.arrival_s.tolist(), pairwise(trace.starts.tolist()), strict=True):
        blocks = trace.blocks[start:stop]
        gaps_s[start:stop] = now_s - used_s[blocks]
        used_s[blocks] = now_s
    return gaps_s[~np.isnan(gaps_s)]


def _uses(trace: Trace) -> dict[str, float]:
    upper_bounds = {"1": 1, "2": 2, "3-4": 4, "5-8": 8, "9-32": 32, "33+": len(trace) + 33}
    classes = np.searchsorted(list(upper_bounds.values()), np.bincount(trace.blocks)[1:])
    shares = np.bincount(classes, minlength=len(upper_bounds)) / max(trace.unique_blocks, 1)
    return dict(zip(upper_bounds, shares.tolist(), strict=True))

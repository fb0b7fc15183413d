"""Eviction policies side by side, on one tier."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean

import numpy as np

from kvtier import eviction
from kvtier.columns import Numbers
from kvtier.eviction.arc import Arc
from kvtier.tools.sim.dbl import Dbl
from kvtier.tools.sim.optimum import optimum
from kvtier.tools.sim.replay import Progress, SimCache, SimMemory, chains, serve
from kvtier.tools.traces.trace import Trace

OPTIMUM = "optimum"
_REPLAYED = eviction.POLICIES | {"dbl": Dbl}
POLICIES = (*dict.fromkeys(("lru", "dbl", *_REPLAYED)), OPTIMUM)
DEFAULT_SHARES = (0.01, 0.02, 0.05, 0.1, 0.25)
"""Of a trace's unique blocks."""

_SPLIT_SAMPLES = 100
_MIN_GAP = 0.005  # of the input tokens, at the mean capacity


@dataclass(frozen=True, slots=True)
class ArcSplit:
    """ARC at one moment, in blocks. T1 has those that one request used, and T2 those that several did."""

    at_s: float
    t1: int
    t2: int
    t1_target: int


@dataclass(frozen=True, slots=True)
class PolicyRun:
    policy: str
    capacity_blocks: int
    hit_blocks: int
    token_hit_rate: float
    arc_split: list[ArcSplit] = field(default_factory=list)


def simulate(
    trace: Trace, policy: str, capacity_blocks: int, progress: Progress | None = None, batch: int = 1
) -> PolicyRun:
    """The optimum serves requests one by one, whatever the `batch`."""
    split: list[ArcSplit] = []
    if policy == OPTIMUM:
        hits = optimum(trace, capacity_blocks)
        if progress:
            progress(len(trace))
    else:
        hits = _replay(trace, SimMemory(capacity_blocks, _REPLAYED[policy]), progress, batch, split)
    return PolicyRun(policy, capacity_blocks, int(hits.sum()), trace.token_share(hits), split)


def gaps_closed(runs: list[PolicyRun]) -> dict[str, float]:
    """Return each policy's share of the way from LRU to the optimum, with hits summed over the capacities.

    A mean of each capacity's share would be ruled by those at which there is next to no gap. Without one, it is empty.
    """
    rates = defaultdict[str, list[float]](list)
    for run in runs:
        rates[run.policy].append(run.token_hit_rate)
    means = {policy: fmean(own) for policy, own in rates.items()}
    if "lru" not in means or (gap := means.get(OPTIMUM, 0) - means["lru"]) < _MIN_GAP:
        return {}
    return {policy: (own - means["lru"]) / gap for policy, own in means.items() if policy not in ("lru", OPTIMUM)}


def _replay(trace: Trace, tier: SimMemory, progress: Progress | None, batch: int, split: list[ArcSplit]) -> Numbers:
    served, hits = serve(SimCache([tier]), chains(trace, progress), batch), list[list[int]]()
    while stretch := list(islice(served, -(-len(trace) // _SPLIT_SAMPLES))):
        hits += stretch
        if isinstance(tier.blocks.policy, Arc):
            sizes = tier.blocks.policy.stats()
            at_s = float(trace.arrival_s[len(hits) - 1])
            split.append(ArcSplit(at_s, sizes["t1_bytes"], sizes["t2_bytes"], sizes["t1_target_bytes"]))
    return np.array(hits, np.int64).ravel()

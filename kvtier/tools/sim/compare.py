"""Compares eviction policies by their hit rates on one tier. `kvtier simulate` prints the results."""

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
"""The capacities that are tried by default, as shares of a trace's unique blocks."""

_SPLIT_SAMPLES = 100
_MIN_GAP = 0.005  # a smaller gap in mean hit rate between LRU and the optimum counts as none


@dataclass(frozen=True, slots=True)
class ArcSplit:
    """The sizes of ARC's two queues at one moment, in blocks. T1 holds blocks used once, and T2 those used again."""

    at_s: float
    t1: int
    t2: int
    t1_target: int


@dataclass(frozen=True, slots=True)
class PolicyRun:
    """The result of replaying a trace with one policy at one capacity."""

    policy: str
    capacity_blocks: int
    hit_blocks: int
    token_hit_rate: float
    arc_split: list[ArcSplit] = field(default_factory=list)


def simulate(
    trace: Trace, policy: str, capacity_blocks: int, progress: Progress | None = None, batch: int = 1
) -> PolicyRun:
    """Replay a trace with one policy. The optimum ignores `batch`, and serves requests one at a time."""
    split: list[ArcSplit] = []
    if policy == OPTIMUM:
        hits = optimum(trace, capacity_blocks)
        if progress:
            progress(len(trace))
    else:
        hits = _replay(trace, SimMemory(capacity_blocks, _REPLAYED[policy]), progress, batch, split)
    return PolicyRun(policy, capacity_blocks, int(hits.sum()), trace.token_share(hits), split)


def gaps_closed(runs: list[PolicyRun]) -> dict[str, float]:
    """Return how much of the gap between LRU's hit rate and the optimum's each policy closes.

    Hit rates are averaged over the capacities first. A mean of each capacity's own share would be dominated by the
    capacities that have almost no gap. The result is empty if there is no gap to speak of.
    """
    rates = defaultdict[str, list[float]](list)
    for run in runs:
        rates[run.policy].append(run.token_hit_rate)
    means = {policy: fmean(own) for policy, own in rates.items()}
    if "lru" not in means or (gap := means.get(OPTIMUM, 0) - means["lru"]) < _MIN_GAP:
        return {}
    return {policy: (own - means["lru"]) / gap for policy, own in means.items() if policy not in ("lru", OPTIMUM)}


def _replay(trace: Trace, tier: SimMemory, progress: Progress | None, batch: int, split: list[ArcSplit]) -> Numbers:
    """Return each request's hits. If the policy is ARC, also append samples of its queue sizes to `split`."""
    served, hits = serve(SimCache([tier]), chains(trace, progress), batch), list[list[int]]()
    while stretch := list(islice(served, -(-len(trace) // _SPLIT_SAMPLES))):
        hits += stretch
        if isinstance(tier.blocks.policy, Arc):
            sizes = tier.blocks.policy.stats()
            at_s = float(trace.arrival_s[len(hits) - 1])
            split.append(ArcSplit(at_s, sizes["t1_bytes"], sizes["t2_bytes"], sizes["t1_target_bytes"]))
    return np.array(hits, np.int64).ravel()

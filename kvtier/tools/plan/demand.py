"""What a trace asks of a cache without a limit: the most that it can hit, and the most that it has to keep."""

from dataclasses import dataclass

import numpy as np

from kvtier.eviction import POLICIES
from kvtier.tools.plan.traffic import distinct_tokens
from kvtier.tools.sim.replay import SimCache, SimMemory, chains
from kvtier.tools.sizing.blocks import ReplicaLayout
from kvtier.tools.traces.trace import Trace


@dataclass(frozen=True, slots=True)
class Demand:
    """The hit rate of a cache that never evicts, and what it keeps in the end, without its spare checkpoints."""

    token_hit_rate: float
    rows_bytes: int
    checkpoint_bytes: int

    @property
    def size_bytes(self) -> int:
        return self.rows_bytes + self.checkpoint_bytes


def demand(trace: Trace, layout: ReplicaLayout, min_tokens: int = 0) -> Demand:
    """Return the demand of the prompts of at least `min_tokens`, in the layout's sizes. A hybrid's takes a replay."""
    admitted = trace.lengths * trace.block_tokens >= min_tokens
    rows_bytes = distinct_tokens(trace, min_tokens) // trace.block_tokens * layout.chunk_bytes
    if not layout.sides:
        return Demand(trace.token_share(trace.reusable() * admitted), rows_bytes, 0)
    most_bytes = (trace.unique_blocks + 1) * layout.prefix_bytes(1)
    tier = SimMemory(most_bytes, POLICIES["lru"])
    cache, hits = SimCache([tier], layout), np.zeros(len(trace), np.int64)
    for number, chain in enumerate(chains(trace)):
        if admitted[number]:
            hits[number] = cache.get(chain)[0]
            cache.put(chain)
    kept_bytes = tier.blocks.used_bytes - tier.blocks.policy.stats().get("spare_bytes", 0)
    return Demand(trace.token_share(hits), rows_bytes, kept_bytes - rows_bytes)

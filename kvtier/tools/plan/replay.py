"""Replays a trace on one node with one set of tier sizes.

As in the engine, a request loads only what is faster to load than to recompute, and flash takes only what its admission
policy allows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kvtier.columns import Numbers
from kvtier.eviction import POLICIES
from kvtier.keys import Chain
from kvtier.policy.admission import Spending, WriteBudget, min_blocks
from kvtier.policy.recompute import Stretch, worth_loading
from kvtier.tools.plan.node import NodeSpec, TierSpec
from kvtier.tools.sim.log import LogTier
from kvtier.tools.sim.replay import Progress, SimCache, chains
from kvtier.tools.traces.trace import Trace

Sizes = dict[str, int]
"""The size in bytes of each tier that is in use, by name, for the whole node."""


@dataclass(frozen=True, slots=True)
class ReplayResult:
    """What each tier did for each request of a replay."""

    specs: Sequence[TierSpec]
    served: Numbers
    """The counts of blocks served, indexed by [request, tier]."""
    put: Numbers
    """The counts of blocks stored, indexed in the same way."""
    rewritten: Numbers
    """The blocks that the log's reclaim moved during each request."""
    filled_s: list[float | None]
    """When each tier first had to evict, or None if it never did."""


def replay_node(
    trace: Trace, node: NodeSpec, sizes: Sizes, budget_bytes: int | None = None, progress: Progress | None = None
) -> ReplayResult:
    specs = [spec for spec in node.tiers if spec.name in sizes]
    tiers = [node.build(spec, sizes[spec.name], POLICIES[node.assumed.policy]) for spec in specs]
    cache, counters = SimCache(tiers, node.block_bytes), [tier.blocks.counters for tier in tiers]
    log = next((tier for tier in tiers if isinstance(tier, LogTier)), None)
    admission = log and _FlashAdmission(node, cache, log, node.break_even_tokens(specs[-1]) or 0, budget_bytes)
    served, before, after, moved_bytes = [], [], [], [0]
    filled_s: list[float | None] = [None] * len(tiers)
    for chain, now_s in zip(chains(trace, progress), trace.arrival_s.tolist(), strict=True):
        served.append(cache.get(_trimmed(chain, node, specs, cache)))
        before.append([counts.writes for counts in counters])
        if admission:
            admission.put(chain, now_s)
        else:
            cache.put(chain)
        after.append([counts.writes for counts in counters])
        moved_bytes.append(log.rewritten_bytes if log else 0)
        for level, counts in enumerate(counters):
            if filled_s[level] is None and any(counts.evictions.values()):
                filled_s[level] = now_s
    put = np.array(after, np.int64) - np.array(before, np.int64)
    return ReplayResult(specs, np.array(served, np.int64), put, np.diff(moved_bytes) // node.block_bytes, filled_s)


def _trimmed(chain: Chain, node: NodeSpec, specs: Sequence[TierSpec], cache: SimCache) -> Chain:
    """Cut off the end of the cached prefix where recomputing is faster than loading, as the engine does.

    Each `Stretch` is sized in tokens and not in bytes, because `NodeSpec.link_s` takes tokens.
    """
    stretches, first, held = [], 0, 0
    for spec, tier in zip(specs, cache.tiers, strict=True):
        start, held = held, tier.blocks.held_until(chain.keys, held)
        if not spec.reads:
            first = held
        elif held > start:
            stretches.append(Stretch(held, (held - start) * node.chunk_tokens, spec.reads))
    stop = worth_loading(first, stretches, node.prefill, node.chunk_tokens, node.link_s).stop
    return chain if stop == held else replace(chain, keys=chain.keys[:stop])


class _FlashAdmission:
    """The SSD tier's admission policy: a minimum prefix length, and an optional write budget.

    Flash takes a chain from its start, as far as the budget allows. The budget's burst starts out spent, as it would be
    in steady state for any traffic that needs a budget.
    """

    def __init__(
        self, node: NodeSpec, cache: SimCache, log: LogTier, min_tokens: int, budget_bytes: int | None
    ) -> None:
        self._node, self._cache, self._log, self._min_tokens = node, cache, log, min_tokens
        self._budget = WriteBudget(budget_bytes, budget_bytes // 10) if budget_bytes else None
        self._spending = Spending(debt_bytes=self._budget.burst_bytes if self._budget else 0)

    def put(self, chain: Chain, now_s: float) -> None:
        head, now_ns = chain, round(now_s * 1e9)
        if self._budget:
            affordable = max(self._budget.available_bytes(self._spending, now_ns), 0) // self._node.block_bytes
            head = replace(chain, keys=chain.keys[: self._log.blocks.held_until(chain.keys, 0) + affordable])
        admitted = len(head.keys) >= min_blocks(self._min_tokens, self._node.chunk_tokens)
        if admitted:
            self._cache.put(head)
        if not admitted or len(head.keys) < len(chain.keys):
            self._cache.put(chain, flash=False)
        if self._budget:
            total_bytes = self._log.written_bytes + self._log.rewritten_bytes
            self._spending = self._budget.spend(self._spending, total_bytes - self._spending.total_bytes, now_ns)

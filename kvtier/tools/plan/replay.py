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
from kvtier.policy.recompute import Stretch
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
    read_bytes: Numbers
    """The bytes served, windows and states included, indexed in the same way."""
    written_bytes: Numbers
    """The bytes put, indexed in the same way."""
    stored_read_bytes: Numbers
    stored_written_bytes: Numbers
    """These two are the same blocks again, at the size that they have in their tier."""
    rewritten_bytes: Numbers
    """The bytes that the log's reclaim moved during each request."""
    filled_s: list[float | None]
    """When each tier first had to evict a block that was not spare, or None if it never did."""


def replay_node(
    trace: Trace, node: NodeSpec, sizes: Sizes, budget_bytes: int | None = None, progress: Progress | None = None
) -> ReplayResult:
    specs = [spec for spec in node.tiers if spec.name in sizes]
    tiers = [node.build(spec, sizes[spec.name], POLICIES[node.assumed.policy]) for spec in specs]
    cache, counters = SimCache(tiers, node.layout), [tier.blocks.counters for tier in tiers]
    log = next((tier for tier in tiers if isinstance(tier, LogTier)), None)
    admission = log and _FlashAdmission(node, cache, log, node.break_even_tokens(specs[-1]) or 0, budget_bytes)
    served, read, before, after, moved_bytes = [], [[0] * len(tiers)], [], [], [0]
    saved = [(0, 0)]  # by packing, of all that flash has served and taken so far
    filled_s: list[float | None] = [None] * len(tiers)
    for chain, now_s in zip(chains(trace, progress), trace.arrival_s.tolist(), strict=True):
        served.append(cache.get(_trimmed(chain, node, specs, cache)))
        read.append([counts.read_bytes for counts in counters])
        before.append([counts.written_bytes for counts in counters])
        if admission:
            admission.put(chain, now_s)
        else:
            cache.put(chain)
        after.append([counts.written_bytes for counts in counters])
        saved.append((cache.saved_read_bytes, log.blocks.counters.saved_bytes if log else 0))
        moved_bytes.append(log.rewritten_bytes if log else 0)
        for level, counts in enumerate(counters):
            if filled_s[level] is None and (counts.evictions["capacity"] or counts.evictions["reclaim"]):
                filled_s[level] = now_s
    read_bytes = np.array(read[1:], np.int64) - np.array(read[:-1], np.int64)
    written_bytes = np.array(after, np.int64) - np.array(before, np.int64)
    is_log = np.array([tier is log for tier in tiers], np.bool_)
    saved_read, saved_written = np.diff(saved, axis=0).T[:, :, None] * is_log
    moved = read_bytes, written_bytes, read_bytes - saved_read, written_bytes - saved_written
    return ReplayResult(specs, np.array(served, np.int64), *moved, np.diff(moved_bytes), filled_s)


def _trimmed(chain: Chain, node: NodeSpec, specs: Sequence[TierSpec], cache: SimCache) -> Chain:
    """Cut off the end of the cached prefix where recomputing is faster than loading, as the engine does.

    A checkpoint is taken to come from the tier of its last rows. A hit then ends at the last checkpoint that is left.
    """
    if node.layout.sides:
        chain = replace(chain, keys=chain.keys[: cache.last_hit(chain)])
    stretches, first, held = [], 0, 0
    for spec, tier in zip(specs, cache.tiers, strict=True):
        start, held = held, tier.blocks.held_until(chain.keys, held)
        if not spec.reads:
            first = held
        elif held > start:
            stretches.append(Stretch(held, (held - start) * node.layout.chunk_bytes, spec.reads))
    stop = node.worth_loading(first, stretches)
    return chain if stop == held else replace(chain, keys=chain.keys[:stop])


class _FlashAdmission:
    """The SSD tier's admission policy: a minimum prefix length, and an optional write budget.

    Flash takes a chain from its start, as far as the budget allows. The budget's burst starts out spent, as it would be
    in steady state for any traffic that needs a budget. The checkpoint comes last, so it is taken only with all rows.
    As in the real tier, a put needs budget for its raw size, and is charged its stored size.
    """

    def __init__(
        self, node: NodeSpec, cache: SimCache, log: LogTier, min_tokens: int, budget_bytes: int | None
    ) -> None:
        self._node, self._cache, self._log, self._min_tokens = node, cache, log, min_tokens
        self._budget = WriteBudget(budget_bytes, budget_bytes // 10) if budget_bytes else None
        self._spending = Spending(debt_bytes=self._budget.burst_bytes if self._budget else 0)

    def put(self, chain: Chain, now_s: float) -> None:
        layout, head, now_ns, is_whole = self._node.layout, chain, round(now_s * 1e9), True
        if self._budget:
            available_bytes = max(self._budget.available_bytes(self._spending, now_ns), 0)
            held = self._log.blocks.held_until(chain.keys, 0)
            head = replace(chain, keys=chain.keys[: held + available_bytes // layout.chunk_bytes])
            is_whole = layout.prefix_bytes(len(chain.keys) - held) <= available_bytes
        admitted = len(head.keys) >= min_blocks(self._min_tokens, self._node.chunk_tokens)
        if admitted and is_whole:
            self._cache.put(chain)
        elif admitted and layout.sides:
            self._cache.put(chain, flash=False)  # first, since the rows would hide from it where the prompt branches
            SimCache([self._log], layout.chunk_bytes).put(head)
        else:
            if admitted:
                self._cache.put(head)
            self._cache.put(chain, flash=False)
        if self._budget:
            total_bytes = self._log.written_bytes + self._log.rewritten_bytes
            self._spending = self._budget.spend(self._spending, total_bytes - self._spending.total_bytes, now_ns)

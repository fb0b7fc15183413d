"""The counters of calls, and the part of `stats()` that describes the tiers and their links."""

from dataclasses import asdict
from typing import Any

from kvtier.engine.calls.args import Outcome
from kvtier.engine.misses import Misses
from kvtier.memory.copier import Copier
from kvtier.metrics import LATENCY_BOUNDS_S, CallCounters, Histogram
from kvtier.settings import Settings
from kvtier.tiers.base import Tier
from kvtier.tiers.stack import TierStack, link_queues


class Statistics:
    """The event loop counts, and any thread may ask for a `report`."""

    def __init__(self, settings: Settings, tiers: TierStack, copier: Copier) -> None:
        self.puts, self.gets = CallCounters(), CallCounters()
        self.misses = Misses(tiers, settings)
        self._tiers, self._copier, self._chunk_tokens = tiers, copier, settings.chunk_tokens
        self._latency = {source: Histogram() for source in (*settings.tier_names(), "recompute")}

    def count_hits(self, outcome: Outcome, seconds: float) -> None:
        """Count a get's blocks for the tiers that served them, and its time for the slowest of those."""
        served, slowest = outcome.by_tier(), None
        for tier in self._tiers.all:
            if count := served.get(tier.name):
                tier.blocks.counters.hits += count
                slowest = tier.name
        if slowest is not None:
            self._latency[slowest].observe(seconds)

    def count_prefill(self, seconds: float) -> None:
        self._latency["recompute"].observe(seconds)

    def report(self) -> dict[str, Any]:
        tiers = self._tiers.all
        by_tier = {tier.name: _tier_stats(tier) for tier in tiers}
        latency = {name: {"counts": each.counts.copy(), "sum_s": each.sum_s} for name, each in self._latency.items()}
        staging = [queue.link for tier in tiers if tier.staging for queue in tier.staging.queues.values()]
        return {
            "io": next((stats["io"] for stats in by_tier.values() if "io" in stats), None),
            "tiers": by_tier,
            "put": asdict(self.puts),
            "get": asdict(self.gets),
            "tokens": {
                "asked": self.gets.asked_blocks * self._chunk_tokens,
                "hit": self.gets.blocks * self._chunk_tokens,
                "missed": self.misses.tokens.copy(),
            },
            "latency": {"bounds_s": list(LATENCY_BOUNDS_S), "sources": latency},
            "links": {name: queue.stats() for name, queue in (self._copier.queues | link_queues(tiers)).items()},
            "staging": {
                "used_bytes": sum(link.in_flight_bytes for link in staging),
                "queued_bytes": sum(link.queued_bytes for link in staging),
            },
        }


def _tier_stats(tier: Tier) -> dict[str, Any]:
    blocks = tier.blocks
    return {
        "capacity_bytes": blocks.capacity_bytes,
        "used_bytes": blocks.used_bytes,
        "blocks": blocks.stored_count,
        "pending_bytes": blocks.pending_bytes,
        "pins": blocks.pin_count,
        **asdict(blocks.counters),
        "eviction": blocks.policy.stats(),
        **tier.stats(),
    }

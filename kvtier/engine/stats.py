"""The parts of `stats()` that are put together from several sources."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from kvtier.memory.staging import Staging
from kvtier.tiers.base import Tier


def tier_stats(tier: Tier) -> dict[str, Any]:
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


def staging_stats(stagings: Sequence[Staging]) -> dict[str, Any]:
    links = [queue.link for staging in stagings for queue in staging.queues.values()]
    return {
        "used_bytes": sum(link.in_flight_bytes for link in links),
        "queued_bytes": sum(link.queued_bytes for link in links),
    }

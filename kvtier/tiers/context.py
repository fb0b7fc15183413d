"""What a tier is given when it opens."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvtier.eviction import POLICIES
from kvtier.index.block_index import BlockIndex, Space
from kvtier.index.quotas import Shares
from kvtier.index.tags import centiseconds
from kvtier.memory.copier import COPY_BYTES, Copier
from kvtier.memory.staging import SHARES, SMALL_SHARES
from kvtier.policy.compression import Compression
from kvtier.runtime.clock import AgeClock
from kvtier.runtime.waiting import Signal, Tasks
from kvtier.settings import PersistentTierSettings, Settings
from kvtier.tiers.base import Links
from kvtier.tiers.catalog import ServedNames
from kvtier.tiers.purge_log import Purger
from kvtier.tiers.stack import TierStack
from kvtier.transfer.link import Link


@dataclass(frozen=True, slots=True, kw_only=True)
class TierContext:
    """The argument of a tier's opener, which takes from it what the tier needs."""

    settings: Settings
    copier: Copier
    ages: AgeClock
    """The clock by which blocks age."""
    tasks: Tasks
    """The cache's background tasks. They are cancelled before any tier is closed."""
    released: Signal
    """Pulses whenever a transfer releases its pins."""
    stack: TierStack
    """The cache's tiers. The faster ones are in it already."""
    purger: Purger
    namespaces: Sequence[bytes]
    """The digests of the namespaces that the cache serves. More may be appended."""
    names: ServedNames
    """Their names, for a tier that keeps a catalog. More may be added."""
    on_service_change: Callable[[], None]
    """For the tier to call when its `in_service` has changed."""
    on_stuck: Callable[[asyncio.Task[Any]], None]
    """For a tier that stays in service to call with the task whose `read` or `write` a hung device holds."""
    check_ram: Callable[[int], None]
    """Raises unless so many bytes of RAM are available beside the process's own footprint. Any thread may call it."""
    block_bytes: int | None
    """The size of every block, if they all have the same."""
    device: Any
    """The `torch.device` that `hbm.device` names, or None."""
    numa_node: int | None = None
    """The node on which RAM should lie, if that is known at open."""

    def new_index(self, capacity_bytes: int, space: Space) -> BlockIndex:
        """Return an empty index with the eviction policy and the quotas of the settings."""
        blocks = BlockIndex(capacity_bytes, POLICIES[self.settings.eviction], space)
        blocks.set_quotas(shares(self.settings))
        return blocks

    def new_compression(self, links: Sequence[Links]) -> Compression:
        """Return what decides whether a tier packs its blocks. It has `links` for each of its devices."""
        reads, writes = ([partial(_speed, own[way].link) for own in links] for way in (0, 1))
        return Compression(self.settings.compression, self.copier.cpu.count, reads, writes)


def _speed(link: Link[Any], now_s: float) -> float:
    """Return a link's recent speed in long transfers, or 0."""
    seconds = link.meter.seconds_per_byte(COPY_BYTES, now_s)
    return seconds and min(1 / seconds, link.rate or math.inf)


def life_cs(settings: Settings) -> int:
    """Return a new block's time to live in centiseconds, or 0 for no limit.

    It is the shortest `ttl` among the persistent tiers. Without such tiers, it is that of the slowest tier.
    """
    tiers = list(settings.tiers.values())
    lowest = [tier for tier in tiers if isinstance(tier, PersistentTierSettings)] or tiers[-1:]
    return centiseconds(min((tier.ttl for tier in lowest if tier.ttl), default=None))


def drive_staging(settings: Settings) -> Mapping[str, int]:
    """Return the shares of the SSD's staging. Nearly all blocks go straight between the drive and a pool."""
    return SMALL_SHARES if settings.host and settings.host.path else SHARES


def shares(settings: Settings) -> Shares:
    quota = settings.quota
    return Shares(quota.tenant_share, quota.tenant_shares, quota.namespace_share)

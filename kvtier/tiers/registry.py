"""The kinds of tier that a cache can open, fastest first. A cache opens those whose section is in its settings."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from kvtier.errors import KVTierError
from kvtier.memory.staging import SHARES, SMALL_SHARES
from kvtier.settings import PersistentTierSettings, Settings
from kvtier.tiers.base import Tier
from kvtier.tiers.context import TierContext, drive_staging
from kvtier.tiers.host import HostTier
from kvtier.tiers.host_pool.file import file_bytes
from kvtier.tiers.host_pool.tier import HostPoolTier
from kvtier.tiers.shared import require_client
from kvtier.tiers.ssd.purge_log import open_ssd
from kvtier.tiers.stack import TierStack

Opener = Callable[[TierContext], Awaitable[Tier]]

_STAGING_BYTES = sum(SHARES.values())
_IN_TRANSIT_BYTES = 96 << 20  # the shared tier's copies of what it sends and receives


class MemoryUse(NamedTuple):
    """What one tier takes in each process."""

    ram_bytes: int
    gpu_bytes: int = 0
    pool_bytes: int = 0
    """RAM that it takes once for all processes."""


class TierType(NamedTuple):
    """One entry of the registry."""

    name: str
    open: Opener
    memory_use: Callable[[Settings], MemoryUse] = lambda _: MemoryUse(_STAGING_BYTES)
    """By default, that of a `Staging()`."""


def register(tier_type: TierType, *, before: str | None = None) -> None:
    """Add a kind of tier, just above the one that `before` names, or else as the slowest."""
    names = [known.name for known in TIER_TYPES]
    if tier_type.name in names:
        raise KVTierError(f"A tier named {tier_type.name} is registered already.")
    if before is not None and before not in names:
        raise KVTierError(f"before= must name a registered tier ({', '.join(names)}), not {before!r}.")
    TIER_TYPES.insert(len(names) if before is None else names.index(before), tier_type)


def configured(settings: Settings) -> list[TierType]:
    """Return the kinds of tier that these settings turn on, fastest first."""
    sections = settings.tiers
    if unknown := sorted(sections.keys() - {tier_type.name for tier_type in TIER_TYPES}):
        raise KVTierError(
            f"The settings have a tier named {unknown[0]}, which is not registered. Call `register` first."
        )
    return [tier_type for tier_type in TIER_TYPES if tier_type.name in sections]


def check(stack: TierStack, settings: Settings) -> None:
    """Raise if the tier that was opened last breaks a rule of the protocol."""
    *faster, tier = stack.all
    traits = tier.traits
    if not stack.roles.is_in_order:
        problem = (
            "is registered in the wrong place. "
            "Tiers in memory come first, then this node's drives, then the remote ones"
        )
    elif not traits.addressable and not (tier.staging and tier.links):
        problem = "is not addressable, so it needs `staging` and `links`"
    elif traits.persistent and not isinstance(settings.tiers[tier.name], PersistentTierSettings):
        problem = "is persistent, so its settings must be a PersistentTierSettings"
    elif traits.remote and not tier.purge_log:
        problem = "is remote, so it needs a `purge_log`, or a purge would miss its blocks"
    elif traits.home and any(other.traits.home is traits.home for other in faster):
        problem = "has the same `home` as a faster tier"
    else:
        return
    raise KVTierError(f"The tier {tier.name} {problem}.")


async def _open_hbm(context: TierContext) -> Tier:
    from kvtier.tiers.hbm import HbmTier  # which imports torch

    return await HbmTier.open(context)


async def _open_host(context: TierContext) -> Tier:
    assert context.settings.host is not None
    return await (HostPoolTier if context.settings.host.path else HostTier).open(context)


async def _open_shared(context: TierContext) -> Tier:
    require_client()
    from kvtier.tiers.shared.tier import SharedTier

    return await SharedTier.open(context)


def _hbm_memory(settings: Settings) -> MemoryUse:
    assert settings.hbm is not None
    return MemoryUse(settings.hbm.capacity) if settings.hbm.device == "cpu" else MemoryUse(0, settings.hbm.capacity)


def _host_memory(settings: Settings) -> MemoryUse:
    assert settings.host is not None
    host = settings.host
    return MemoryUse(0, pool_bytes=file_bytes(host.capacity)) if host.path else MemoryUse(host.capacity)


def _ssd_memory(settings: Settings) -> MemoryUse:
    return MemoryUse(sum(drive_staging(settings).values()))


TIER_TYPES = [
    TierType("hbm", _open_hbm, _hbm_memory),
    TierType("host", _open_host, _host_memory),
    TierType("ssd", open_ssd, _ssd_memory),
    TierType("shared", _open_shared, lambda _: MemoryUse(sum(SMALL_SHARES.values()) + _IN_TRANSIT_BYTES)),
]

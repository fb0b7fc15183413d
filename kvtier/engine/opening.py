"""Opening each tier that the settings name, and joining it to the engine's parts.

Each function adds to `arenas` the host memory that a GPU's driver should pin.
"""

import asyncio
from typing import TYPE_CHECKING, Any

from kvtier.engine.parts import Parts
from kvtier.index.tags import centiseconds
from kvtier.memory.arena import Arena
from kvtier.memory.staging import REMOTE_SHARES, Staging
from kvtier.runtime.waiting import wait_uninterrupted
from kvtier.runtime.workers import run_alone
from kvtier.settings import Settings
from kvtier.tiers.base import shares
from kvtier.tiers.host import HostTier
from kvtier.tiers.shared import require_client
from kvtier.tiers.ssd.tier import SsdTier

if TYPE_CHECKING:
    from kvtier.tiers.hbm import HbmTier


async def open_ram(parts: Parts, device: Any, block_bytes: int | None, arenas: list[Arena]) -> "HbmTier | None":
    settings, hbm = parts.settings, None
    if settings.hbm is not None:
        from kvtier.memory.hbm_pool import whole_blocks
        from kvtier.tiers.hbm import HbmTier

        capacity_bytes = whole_blocks(settings.hbm.capacity, block_bytes)
        parts.tiers.append(hbm := await HbmTier.open(capacity_bytes, device, settings.eviction, parts.copier))
    if settings.host is not None:
        parts.tiers.append(host := await HostTier.open(settings.host, settings.eviction, parts.copier))
        arenas.append(host.arena)
    for tier in parts.tiers:
        tier.blocks.share_out(shares(settings))
        tier.blocks.tags.stay_cs = centiseconds(getattr(settings, tier.name).ttl)
    return hbm


async def open_ssd(parts: Parts, arenas: list[Arena]) -> None:
    if parts.settings.ssd is None:
        return
    staging = parts.stagings["ssd"] = Staging()
    parts.tiers.append(ssd := await open_store(parts, parts.settings))
    connect_store(parts, ssd)
    parts.chores.append(lambda: parts.ssd.tick() if parts.ssd else None)
    arenas.append(staging.arena)
    # Or the first reads would fault these pages in as they are submitted, on the loop's time.
    await wait_uninterrupted(asyncio.ensure_future(run_alone(staging.arena.touch, ssd.blocks.capacity_bytes // 8)))


async def open_store(parts: Parts, settings: Settings) -> SsdTier:
    return await SsdTier.open(settings, parts.copier.cpu, parts.ages, parts.expiry.namespaces())


def connect_store(parts: Parts, ssd: SsdTier) -> None:
    parts.ssd, parts.ledger, parts.expiry.store = ssd, ssd.ledger, ssd.erase_scheduler
    parts.queues |= ssd.queues
    parts.purges.follow(ssd)
    ssd.drive.on_change.append(parts.stop_leaving)


async def open_shared(parts: Parts, arenas: list[Arena]) -> None:
    if parts.settings.shared is None:
        return
    require_client()
    from kvtier.engine.fleet_purges import FleetPurges, LocalTiers
    from kvtier.tiers.shared.tier import SharedTier, fleet_id

    staging = parts.stagings["shared"] = Staging(REMOTE_SHARES)
    local = LocalTiers(parts.tiers, fleet_id(parts.settings))
    parts.shared = shared = await SharedTier.open(parts.settings, parts.copier.cpu, parts.ages, parts.purges, local)
    parts.tiers.append(shared)
    parts.queues |= shared.queues
    parts.purges.fleet = fleet = FleetPurges(shared, parts.ssd, parts.tiers, parts.tasks)
    parts.chores += [shared.tick, fleet.tick]
    shared.server.on_change.append(parts.stop_leaving)
    arenas.append(staging.arena)
    await parts.purges.apply()
    if (recording := fleet.tick()) is not None:  # the store's position in the log, before any block is put
        await asyncio.wait([recording], timeout=parts.settings.transfer.timeout)

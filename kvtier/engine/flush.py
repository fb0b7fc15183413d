"""Waiting until what was put would survive a crash."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from kvtier.engine.calls.transfers import Transfers
from kvtier.tiers.stack import TierStack

_LAST_FLUSH_S = 30.0


class Flusher:
    """Waits for the writes in flight, and then flushes each persistent tier. Each loss fails one flush."""

    def __init__(self, tiers: TierStack, transfers: Transfers, timeout_s: float) -> None:
        """A flush gives up when no write has made progress for `timeout_s`."""
        self._tiers, self._transfers, self._timeout_s = tiers, transfers, timeout_s
        self._losses_reported = 0

    async def flush(self) -> bool:
        transfers, reported, roles = self._transfers, self._losses_reported, self._tiers.roles
        # During a drive's outage the flush fails, but it still saves what is on its way to the other tiers.
        failed = [tier for tier in roles.persistent if tier in roles.drives and not tier.in_service]
        persistent = [tier for tier in roles.persistent if tier not in failed]
        writes = [task for task in transfers.writes if transfers.write_backs.get(task) not in failed]
        if (failed and not persistent) or not await self._drain(writes):
            return False
        syncs = [transfers.tasks.spawn(tier.flush()) for tier in persistent]
        if not await self._drain(syncs) or any(sync.cancelled() for sync in syncs) or failed:
            return False
        synced = [sync.result() for sync in syncs]
        # The tiers count refused blocks as losses, but their puts said so. Any that did not are among `lost_puts`.
        self._losses_reported = sum(tier.losses for tier in persistent) - transfers.refused_blocks + transfers.lost_puts
        return all(synced) and self._losses_reported == reported

    async def last_flush(self) -> bool:
        """Flush for a close, within a time limit. Under a low write rate, a backlog could take hours."""
        with suppress(TimeoutError):
            async with asyncio.timeout(max(_LAST_FLUSH_S, self._timeout_s)):
                return await self.flush()
        return False

    async def _drain(self, work: Collection[asyncio.Future[Any]]) -> bool:
        """Wait for the work that is under way now. Return False if it stalls."""
        left = set(work)
        while left:
            written_bytes = self._written_bytes()
            done, left = await asyncio.wait(left, timeout=self._timeout_s)
            if not done and written_bytes == self._written_bytes():
                return False
        return True

    def _written_bytes(self) -> int:
        return sum(links.write.link.meter.moved_bytes for tier in self._tiers for links in tier.link_sets.values())

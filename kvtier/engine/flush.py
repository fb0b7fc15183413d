"""Waiting for what was put to reach the store."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from kvtier.engine.parts import Parts

_LAST_FLUSH_S = 30.0


class Flusher:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._losses_told = 0

    async def flush(self) -> bool:
        parts, ssd, told = self._parts, self._parts.tier("ssd"), self._losses_told
        if ssd is not None and not ssd.in_service:
            return False
        drained = await self._drain(parts.writing)
        if not drained:
            return False
        durable = [tier for tier in parts.tiers if tier.durable]
        syncs = [parts.tasks.spawn(tier.flush()) for tier in durable]
        if not await self._drain(syncs) or any(sync.cancelled() for sync in syncs):
            return False
        synced = [sync.result() for sync in syncs]
        self._losses_told = sum(tier.losses for tier in durable) - parts.refused_blocks + parts.lost_puts
        return all(synced) and self._losses_told == told

    async def last_flush(self) -> bool:
        """The one at close is bounded: under a low write rate, a backlog could take hours."""
        timeout_s = max(_LAST_FLUSH_S, self._parts.settings.transfer.timeout)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                return await self.flush()
        return False

    async def _drain(self, work: Collection[asyncio.Future[Any]]) -> bool:
        """Wait for work that is under way now, for as long as it makes progress in every `transfer.timeout`."""
        left = set(work)
        while left:
            written_bytes = self._written_bytes()
            done, left = await asyncio.wait(left, timeout=self._parts.settings.transfer.timeout)
            if not done and written_bytes == self._written_bytes():
                return False
        return True

    def _written_bytes(self) -> int:
        queues = self._parts.queues
        return sum(queues[f"{tier.name}_write"].link.meter.moved_bytes for tier in self._parts.tiers if tier.durable)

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
        self._drops_flushed = 0

    async def flush(self) -> bool:
        parts, ssd = self._parts, self._parts.tier("ssd")
        drained = await self._drain(parts.writing)
        if ssd is None or not drained:
            return drained
        drops, drops_before = sum(ssd.blocks.counters.dropped_writes.values()), self._drops_flushed
        syncing = parts.tasks.spawn(ssd.flush())
        if not await self._drain([syncing]) or syncing.cancelled():
            return False
        self._drops_flushed = max(drops, self._drops_flushed)
        return syncing.result() and drops == drops_before

    async def last_flush(self) -> bool:
        """The one at close is bounded: under a low write rate, a backlog could take hours."""
        with suppress(TimeoutError):
            async with asyncio.timeout(max(_LAST_FLUSH_S, self._parts.settings.transfer.timeout)):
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
        gate = self._parts.gates.get("ssd_write")
        return gate.link.meter.moved_bytes if gate else 0

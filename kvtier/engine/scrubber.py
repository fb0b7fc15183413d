"""Clearing the memory that purged blocks have been in."""

import asyncio

from kvtier.runtime.batching import Batcher
from kvtier.runtime.waiting import Tasks
from kvtier.tiers.stack import TierStack


class Scrubber:
    """Has each tier and its staging clear all that was freed since the last scrub, whoever it belonged to."""

    def __init__(self, tiers: TierStack, tasks: Tasks) -> None:
        self._tiers = tiers
        self._runs: Batcher[None, None] = Batcher(self._scrub, tasks)
        self._is_unfinished = False

    def start(self) -> asyncio.Task[None]:
        return self._runs.submit(())

    def tick(self) -> None:
        """Try again if some purged blocks were still in use the last time."""
        if self._is_unfinished:
            self.start()

    async def _scrub(self, _: object) -> None:
        for tier in self._tiers:
            if tier.staging:
                await tier.staging.scrub()
        finished = [await tier.scrub() for tier in self._tiers]
        self._is_unfinished = not all(finished)

"""Clearing the memory that purged blocks have been in."""

import asyncio
from collections.abc import Mapping, Sequence

from kvtier.memory.staging import Staging
from kvtier.runtime.batching import Batcher
from kvtier.runtime.waiting import Tasks
from kvtier.tiers.base import Tier


class Scrubber:
    """Nothing records whose bytes a free page holds, so all that were freed since the last scrub are cleared."""

    def __init__(self, tiers: Sequence[Tier], stagings: Mapping[str, Staging], tasks: Tasks) -> None:
        self._tiers, self._stagings = tiers, stagings
        self._runs: Batcher[None, None] = Batcher(self._scrub, tasks)
        self._is_unfinished = False

    def start(self) -> asyncio.Task[None]:
        return self._runs.submit(())

    def tick(self) -> None:
        """Call it every second or so, for purged blocks that were still in use."""
        if self._is_unfinished:
            self._runs.submit(())

    async def _scrub(self, _: object) -> None:
        for staging in list(self._stagings.values()):
            await staging.scrub()
        finished = [await tier.scrub() for tier in self._tiers]
        self._is_unfinished = not all(finished)

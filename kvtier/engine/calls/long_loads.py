"""Long loads from a drive or a server take turns, so that each ends soon instead of all ending late."""

from collections import defaultdict
from typing import Any

from kvtier.keys import Chain
from kvtier.runtime.link_queue import LinkQueue, Permit
from kvtier.settings import Settings
from kvtier.tiers.base import Tier
from kvtier.transfer.flow import Flow

LONG_LOADS_AT_ONCE = 2


class LongLoads:
    """The queues of long loads: one for each tier, and fair among tenants. `long_context.slots` turns them off."""

    def __init__(self, settings: Settings) -> None:
        self.limit = LONG_LOADS_AT_ONCE if settings.long_context.slots is None else None
        self.threshold_blocks = settings.long_context.threshold_tokens // settings.chunk_tokens
        self.queues: dict[Tier, LinkQueue] = defaultdict(
            lambda: LinkQueue.of(self.limit or 1)
        )  # a load counts as one byte

    def hold_back(self, halved: bool) -> None:
        if self.limit is not None:
            self.limit = LONG_LOADS_AT_ONCE // 2 if halved else LONG_LOADS_AT_ONCE
            for queue in self.queues.values():
                queue.link.window.widest_bytes = queue.link.window.narrowest_bytes = self.limit
                queue.start_next()

    def stats(self) -> dict[str, Any]:
        links = [queue.link for queue in self.queues.copy().values()]
        running, queued = sum(link.in_flight_bytes for link in links), sum(link.queued_bytes for link in links)
        return {"limit": self.limit, "running": running, "queued": queued}


class LoadTurn:
    """One get's place in those queues. It has at most one turn at a time, so two gets never wait for each other."""

    def __init__(self, loads: LongLoads, chain: Chain, flow: Flow) -> None:
        self._loads, self._keys, self._flow = loads, chain.keys, flow
        self._held: tuple[Tier, Permit] | None = None

    async def take(self, tier: Tier, position: int) -> bool:
        """Get a turn if the tier has more than the threshold from `position` on. Return whether it is a new one."""
        if self._held is not None and self._held[0] is tier:
            return False
        self.give_back()
        last = position + self._loads.threshold_blocks
        if not tier.blocks.stored(self._keys[last : last + 1]):
            return False
        self._held = tier, await self._loads.queues[tier].enter(1, self._flow)
        return True

    def give_back(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            self._loads.queues[held[0]].leave([held[1]])

"""Removing blocks that have reached their time to live, from every tier."""

import asyncio

from kvtier.index.history import MissCause
from kvtier.index.tags import NEVER
from kvtier.policy.purge.coverage import only_present, present
from kvtier.runtime.clock import AgeClock
from kvtier.runtime.waiting import Tasks
from kvtier.tiers.base import Tier
from kvtier.tiers.stack import TierStack

_SLICE = 512  # blocks between two turns of the event loop


class Expiry:
    """Sweeps the tiers for expired blocks. No batch is planned while a sweep is due.

    The background sweep removes blocks a little early, so with long lives no call ever has to wait for one.
    """

    def __init__(self, tiers: TierStack, tasks: Tasks, ages: AgeClock, life_cs: int) -> None:
        self.life_cs = life_cs
        """The time to live of a new block, or 0 for no limit."""
        self.now_ns = ages.now_ns
        self.namespaces: list[bytes] = []
        """The namespaces that the cache serves. Its time to live applies to their blocks, whoever put them."""
        self._tiers, self._tasks = tiers, tasks
        self._known: set[bytes] = set()
        self._told = 0  # how many of the namespaces the tiers know of
        self._sweeping: asyncio.Task[None] | None = None

    def add_namespace(self, namespace: bytes) -> None:
        """Any thread may call this. The next sweep tells the tiers."""
        if namespace not in self._known:
            self._known.add(namespace)
            self.namespaces.append(namespace)

    def note_opening(self) -> None:
        """Learn that the tiers are about to open. They read the namespaces so far for themselves."""
        self._told = len(self.namespaces)

    def due_ns(self) -> int:
        """Return the present time if a sweep is due, and else 0. Any thread may ask."""
        if self._told < len(self.namespaces):
            return self.now_ns()
        for tier in self._tiers.all:
            if (next_ns := tier.blocks.tags.next_ns) < NEVER and next_ns <= (now_ns := self.now_ns()):
                return now_ns
        return 0

    async def sweep(self) -> None:
        self._sweeping = self._sweeping or self._tasks.spawn(self._sweep())
        await asyncio.shield(self._sweeping)

    def tick(self) -> None:
        now_ns, tags = self.now_ns(), [tier.blocks.tags for tier in self._tiers]
        if self.due_ns() or any(own.next_ns <= now_ns + own.lead_ns * 3 // 4 for own in tags):
            self._sweeping = self._sweeping or self._tasks.spawn(self._sweep())

    async def _sweep(self) -> None:
        try:
            while self._told < len(self.namespaces):
                for tier in self._tiers:
                    tier.add_namespace(self.namespaces[self._told])
                self._told += 1
            for tier in reversed(self._tiers.all):  # slowest first, so that no expired block is promoted meanwhile
                blocks = tier.blocks
                by_ns = self.now_ns() + blocks.tags.lead_ns
                while blocks.tags.next_ns <= by_ns and (slots := blocks.tags.ended(by_ns, present(blocks))):
                    for start in range(0, len(slots), _SLICE):
                        self._remove(tier, slots[start : start + _SLICE], by_ns)
                        await asyncio.sleep(0)
        finally:
            self._sweeping = None

    def _remove(self, tier: Tier, slots: list[int], by_ns: int) -> None:
        # Some slots may have been given to other blocks since they were chosen.
        slots = [slot for slot in only_present(tier.blocks, slots) if tier.blocks.tags.until_ns[slot] <= by_ns]
        tier.blocks.counters.evictions["expired"] += len(slots)
        tier.remove(slots, MissCause.EXPIRED)

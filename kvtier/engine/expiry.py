"""Dropping blocks that have reached their time to live, in every tier."""

import asyncio
from collections import deque
from collections.abc import Sequence

from kvtier.index.history import MissCause
from kvtier.index.tags import NEVER
from kvtier.policy.purge.coverage import present
from kvtier.runtime.clock import AgeClock
from kvtier.runtime.waiting import Tasks
from kvtier.tiers.base import Tier
from kvtier.tiers.ssd.erase.scheduler import EraseScheduler

_SLICE = 512  # blocks between two turns of the event loop


class Expiry:
    """No step is planned while a sweep is `due`. Blocks go a little early, so with long lives none ever is."""

    def __init__(self, tiers: Sequence[Tier], tasks: Tasks, ages: AgeClock) -> None:
        self._tiers, self._tasks, self._ages = tiers, tasks, ages
        self._sweeping: asyncio.Task[None] | None = None
        self.store: EraseScheduler | None = None
        self._namespaces: set[bytes] = set()
        self._untold: deque[bytes] = deque()  # those that the store has not heard of yet

    def add_namespace(self, namespace: bytes) -> None:
        """Apply this process's time to live to a namespace's blocks on flash, whoever put them. Any thread may call."""
        if namespace not in self._namespaces:
            self._namespaces.add(namespace)
            self._untold.append(namespace)

    def namespaces(self) -> set[bytes]:
        """Return all of them, for a store that is opening."""
        self._untold.clear()
        return self._namespaces.copy()

    def due_ns(self) -> int:
        """Return the time if some block has expired by now, and else 0. Any thread may ask."""
        if self._untold and self.store is not None:
            return self._ages.now_ns()
        for tier in self._tiers:
            if (next_ns := tier.blocks.tags.next_ns) < NEVER and next_ns <= (now_ns := self._ages.now_ns()):
                return now_ns
        return 0

    async def sweep(self) -> None:
        self._sweeping = self._sweeping or self._tasks.spawn(self._sweep())
        await asyncio.shield(self._sweeping)

    def tick(self) -> None:
        now_ns, tags = self._ages.now_ns(), [tier.blocks.tags for tier in self._tiers]
        if self.due_ns() or any(own.next_ns <= now_ns + own.lead_ns * 3 // 4 for own in tags):
            self._sweeping = self._sweeping or self._tasks.spawn(self._sweep())

    async def _sweep(self) -> None:
        try:
            while self._untold and self.store is not None:
                self.store.add_namespace(self._untold.popleft())
            for tier in reversed(self._tiers):  # so that nothing is carried up behind it
                blocks = tier.blocks
                by_ns = self._ages.now_ns() + blocks.tags.lead_ns
                while blocks.tags.next_ns <= by_ns and (slots := blocks.tags.ended(by_ns, present(blocks))):
                    for start in range(0, len(slots), _SLICE):
                        self._drop(tier, slots[start : start + _SLICE], by_ns)
                        await asyncio.sleep(0)
        finally:
            self._sweeping = None

    def _drop(self, tier: Tier, slots: list[int], by_ns: int) -> None:
        """Some slots may have been given to other blocks since they were chosen."""
        until_ns, still = tier.blocks.tags.until_ns, present(tier.blocks, slots).tolist()
        slots = [slot for slot, there in zip(slots, still, strict=True) if there and until_ns[slot] <= by_ns]
        tier.blocks.counters.evictions["expired"] += len(slots)
        tier.remove(slots, MissCause.EXPIRED)

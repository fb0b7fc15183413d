"""Applying purges: this process's own, and those that it hears of through its tiers' purge logs.

While a purge is `due`, no call starts and no get reports a block. To apply one stops the calls that it covers, removes
its blocks from every tier, and then has their memory cleared.
"""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from kvtier.engine.scrubber import Scrubber
from kvtier.errors import KVTierError
from kvtier.index.block_index import BlockIndex
from kvtier.index.history import MissCause
from kvtier.keys import Chain
from kvtier.policy.purge.coverage import covers_call, present
from kvtier.policy.purge.lineage import Lineage
from kvtier.policy.purge.rules import Target, TargetIndex
from kvtier.runtime.waiting import Tasks
from kvtier.tiers.base import Tier
from kvtier.tiers.purge_log import CALLS_TIMEOUT_S, Purge, PurgeLog, Purger
from kvtier.tiers.stack import TierStack

_SLICE = 512  # blocks between two turns of the event loop

StopCalls = Callable[[Callable[[Chain], bool]], list[asyncio.Future[None]]]
"""Stops the running calls whose chains pass a test. Returns futures that are done when those have ended."""


class Purges(Purger):
    """The engine's side of purging."""

    def __init__(self, tiers: TierStack, tasks: Tasks, scrubber: Scrubber, stop_calls: StopCalls) -> None:
        self.removals = 0
        self._tiers, self._tasks, self._scrubber, self._stop_calls = tiers, tasks, scrubber, stop_calls
        self._queued: list[Target] = []
        self._applying: asyncio.Task[None] | None = None

    @property
    def due(self) -> bool:
        if self._applying or self._queued:
            return True
        for log in reversed(self._tiers.purge_logs.values()):  # noqa: SIM110 - every call asks, and `any` is slower
            if log.has_news:
                return True
        return False

    @property
    def epochs(self) -> Mapping[str, int]:
        """The latest purge that has been applied from each tier's log, by the tier's name."""
        return {name: log.epoch for name, log in self._tiers.purge_logs.items()}

    async def purge(self, targets: list[Target], timeout_s: float | None) -> None:
        """Record a purge in every log, and return once its blocks are gone and erased."""
        logs = list(self._tiers.purge_logs.values())
        for log in logs:
            log.check(targets)
        await self._record(logs, Purge(targets, timeout_s))
        await asyncio.wait([scrubbing := self._scrubber.start()])
        if not scrubbing.cancelled():  # only a close cancels it, and that gives the memory back
            scrubbing.result()

    async def apply(self) -> None:
        while self.due:
            if self._tasks.was_stopped:  # a drive's own task may still ask, while the faster tiers are being closed
                raise asyncio.CancelledError
            self._applying = self._applying or self._tasks.spawn(self._apply())
            await asyncio.shield(self._applying)

    def tick(self) -> None:
        """A cache that nobody calls removes what was purged too."""
        if self.due and not self._tasks.was_stopped:
            self._applying = self._applying or self._tasks.spawn(self._apply())

    def queue(self, targets: Collection[Target]) -> None:
        self._queued += targets

    async def remove(
        self, targets: Collection[Target], *, spare: Collection[BlockIndex] = (), stamps: Mapping[Target, int] = {}
    ) -> None:
        for tier in self._tiers:
            if tier.blocks not in spare:
                await tier.prepare_purge(targets, stamps)
        index, indexes = TargetIndex.of(targets), self._tiers.indexes()
        lineage = Lineage(indexes)
        await self._stop(lambda chain: covers_call(index, chain, indexes, lineage))
        await self._remove_from_each(lambda tier: [] if tier.blocks in spare else tier.covered(index, lineage))

    async def stop_all_calls(self) -> None:
        await self._stop(lambda _: True)

    async def remove_chosen(self, choose: Callable[[BlockIndex], list[int]]) -> None:
        for tier in self._tiers:
            await tier.prepare_purge([], {})
        await self._remove_from_each(lambda tier: choose(tier.blocks))

    async def _remove_from_each(self, choose: Callable[[Tier], list[int]]) -> None:
        """A prefetch may promote blocks meanwhile, so this goes on until none is left in any tier."""
        while found := [(tier, slots) for tier in self._tiers if (slots := choose(tier))]:
            keys = {tier: tier.blocks.table.fingerprints(slots) for tier, slots in found}
            for tier, slots in reversed(found):
                for start in range(0, len(slots), _SLICE):
                    some, before = slots[start : start + _SLICE], keys[tier][start : start + _SLICE]
                    # Some slots may have been given to other blocks since they were chosen.
                    now = zip(
                        some, before, tier.blocks.table.fingerprints(some), present(tier.blocks, some), strict=True
                    )
                    tier.remove([slot for slot, was, key, is_there in now if is_there and key == was], MissCause.PURGED)
                    await asyncio.sleep(0)
        self._scrubber.start()

    async def _record(self, logs: Sequence[PurgeLog], purge: Purge) -> None:
        """The slowest tier's log goes first, so that no faster tier can fetch a purged block back from it."""
        if logs:
            await logs[-1].record(purge, partial(self._record, logs[:-1]))
        elif not purge.is_applied:
            self.queue(purge.targets)
            await asyncio.wait([applying := self._tasks.spawn(self.apply())])
            if applying.cancelled():
                raise KVTierError("The cache was closed during the purge. What it held has gone with it.")
            applying.result()

    async def _apply(self) -> None:
        try:
            queued = self._queued[:]
            for log in self._tiers.purge_logs.values():
                await log.catch_up()
                if log.has_news:  # a slower log builds on the faster ones, so `apply` starts over
                    return
            # The queued targets come last, since to catch up may bring in a store that has blocks which they cover.
            if queued:
                await self.remove(set(queued))
                del self._queued[: len(queued)]
        finally:
            self._applying = None

    async def _stop(self, is_covered: Callable[[Chain], bool]) -> None:
        self.removals += 1
        if ending := self._stop_calls(is_covered):
            await asyncio.wait(ending, timeout=CALLS_TIMEOUT_S)

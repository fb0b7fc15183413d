"""Carrying out purges, this process's own and those of the others on its store or in its fleet."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from kvtier.columns import pick
from kvtier.engine.scrubber import Scrubber
from kvtier.errors import KVTierError
from kvtier.index.block_index import PENDING, STORED, BlockIndex
from kvtier.index.history import MissCause
from kvtier.keys import Chain
from kvtier.policy.purge.coverage import covered_by, covers_call, present
from kvtier.policy.purge.lineage import Lineage
from kvtier.policy.purge.rules import EVERYTHING, Kind, Target, TargetIndex
from kvtier.runtime.batching import Batcher
from kvtier.runtime.waiting import Tasks
from kvtier.tiers.base import Tier
from kvtier.tiers.ssd.tier import SsdTier

if TYPE_CHECKING:
    from kvtier.engine.fleet_purges import FleetPurges

_SLICE = 512  # blocks between two turns of the event loop
_CALLS_TIMEOUT_S = 0.1
_BULK_TARGETS, _BULK_POLL_S = 32, 0.01
_FILES_GONE = "its files are gone"

StopCalls = Callable[[Callable[[Chain], bool]], list[asyncio.Future[None]]]
Reattach = Callable[[SsdTier, Callable[[], Awaitable[None]]], Awaitable[None]]


class Purges:
    """No call starts, and no get reports a block, while a purge is `due`."""

    def __init__(self, tiers: Sequence[Tier], tasks: Tasks, scrubber: Scrubber, patience_s: float) -> None:
        self.epoch = 0
        """The latest rule that has been carried out here."""
        self.waves = 0
        """How often blocks have been dropped."""
        self.fleet: FleetPurges | None = None
        self.stop_calls: StopCalls = lambda _: []
        """Ends the running calls whose chains pass a test, and returns what tells that they have."""
        self.reattach: Reattach | None = None
        """Deals with a store whose files have been removed or replaced."""
        self._tiers, self._tasks, self._scrubber, self._patience_s = tiers, tasks, scrubber, patience_s
        self._ssd: SsdTier | None = None
        self._missed = 0
        self._own: list[Target] = []
        self._store_purges = Batcher(self._purge_store, tasks)
        self._applying: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[None] | None = None

    def follow(self, ssd: SsdTier) -> None:
        self._ssd, self.epoch, self._missed = ssd, ssd.rule_store.applied, 0
        ssd.tailer.apply_up_to = self._apply_up_to

    @property
    def due(self) -> bool:
        if self._applying or self._own or (self.fleet is not None and self.fleet.has_news):
            return True
        if (ssd := self._ssd) is None:
            return False
        if ssd.paths is not None and (
            ssd.paths.has_changed() or (ssd.rule_store.was_overwritten and not ssd.is_removed)
        ):
            return True
        if ssd.is_removed:
            return False
        book = ssd.rule_store
        return book.rules.epoch != self.epoch or book.missed != self._missed or book.has_changed

    async def apply(self) -> None:
        while self.due:
            self._applying = self._applying or self._tasks.spawn(self._apply())
            await asyncio.shield(self._applying)

    def tick(self) -> None:
        """A cache that nobody calls drops what was purged too."""
        if self.due:
            self._applying = self._applying or self._tasks.spawn(self._apply())

    def lineage(self) -> Lineage:
        return Lineage([tier.blocks for tier in self._tiers])

    async def purge(self, targets: list[Target], timeout_s: float | None) -> None:
        """Without a timeout, it takes as long as erasing gets on. It goes on behind a caller who leaves."""
        self._check_format(targets)
        await self._purge(targets, timeout_s)
        await asyncio.wait([scrubbing := self._scrubber.start()])
        if not scrubbing.cancelled():  # by a close, which gives the memory back
            scrubbing.result()

    async def _purge(self, targets: list[Target], timeout_s: float | None) -> None:
        if self.fleet is None:
            return await self._purge_here(targets, timeout_s, is_local=True)
        work = self._tasks.spawn(
            self.fleet.purge(targets, lambda is_local: self._purge_here(targets, timeout_s, is_local=is_local))
        )
        await asyncio.wait([work], timeout=timeout_s)
        if not work.done() or work.cancelled():
            raise KVTierError(
                "The purge was not over in time. It goes on while the cache is open. Purge again to be sure."
            )
        if problem := work.result():
            raise KVTierError(problem)
        return None

    def _check_format(self, targets: list[Target]) -> None:
        """Refuse a purge that would take more than it names, because the store is still in format 1."""
        if self._ssd is None or (wider := list(map(self._ssd.rule_store.expressible, targets))) == targets:
            return

        def count(targets: list[Target]) -> int:
            return sum(len(covered_by(tier.blocks, TargetIndex.of(targets), self.lineage())) for tier in self._tiers)

        # An older process that misses some rules drops everything, and nothing tells whether it has read them.
        is_too_large = len(targets) > self._ssd.rule_store.max_rules
        if is_too_large or any(target.kind is Kind.BRANCH for target in targets) or count(wider) > count(targets):
            raise KVTierError(
                "The store is in format 1, in which this purge would take other blocks too. Nothing was purged. Close "
                "every cache on the store: the first that opens it alone brings it to format 2."
            )

    async def _purge_here(self, targets: list[Target], timeout_s: float | None, *, is_local: bool) -> None:
        """A purge `is_local` if no fleet is told of it."""
        if self._ssd is None:
            self._own += targets
            await asyncio.wait([dropping := self._tasks.spawn(self.apply())])
            if dropping.cancelled():
                raise KVTierError("The cache was closed during the purge. What it held has gone with it.")
            return dropping.result()
        erase_scheduler, steps = self._ssd.erase_scheduler, None
        work = self._store_purges.submit(unrecorded := [_Request(target, is_local) for target in targets])
        while not work.done() and steps != erase_scheduler.steps and (steps is None or timeout_s is None):
            steps = erase_scheduler.steps
            await asyncio.wait([work], timeout=3 * self._patience_s if timeout_s is None else timeout_s)
        if left := [request.target for request in unrecorded if not request.is_recorded]:
            self._own += left
            # A drive may hang, and every later call waits for the same. In a task, since a close cancels it.
            await asyncio.wait([self._tasks.spawn(self.apply())], timeout=_CALLS_TIMEOUT_S)
        problem = work.result() if work.done() and not work.cancelled() else "its drive did not answer in time"
        if left:
            raise KVTierError(
                f"The purge could not be recorded in the store, because {problem}. "
                "This process has dropped the blocks, but others may still serve them. Try again."
            )
        if problem:
            raise KVTierError(
                f"The purge is recorded, so nothing that it covers is served again. But its bytes may still be in the "
                f"store, because {problem}. Any process that has the store open goes on erasing. "
                "Purge again to be sure."
            )
        return None

    async def _purge_store(self, requests: list["_Request"]) -> str | None:
        """Record and erase, as many targets at a time as the store has rules. Return why that failed, or None."""
        ssd, done = await self._current_store(), 0
        with ssd.erase_scheduler.purging():
            while done < len(requests):
                if ssd.is_removed:
                    return _FILES_GONE
                is_local, batch = next(
                    groupby(requests[done : done + ssd.rule_store.max_rules], attrgetter("is_local"))
                )
                count = await ssd.erase_scheduler.record([request.target for request in batch], is_local=is_local)
                if isinstance(count, str):
                    return count
                if await self._current_store() is not ssd or ssd.is_removed:
                    return _FILES_GONE
                for request in requests[done : done + count]:
                    request.is_recorded = True
                done += count
                if problem := await ssd.erase_scheduler.erase_purged():
                    return problem
        await self.apply()
        return None

    async def _current_store(self) -> SsdTier:
        """Carry out what is due, after a fresh look at the store's paths. Return the store that is in use then."""
        assert self._ssd is not None
        if self._ssd.paths is not None:
            self._ssd.paths.has_changed(now=True)
        await self.apply()
        return self._ssd

    async def _apply_up_to(self, epoch: int) -> None:
        if epoch > self.epoch:
            await self.apply()

    async def _apply(self) -> None:
        try:
            if self._ssd and self._ssd.paths and self._ssd.paths.has_changed() and self.reattach:
                await self.reattach(self._ssd, lambda: self._drop([EVERYTHING], self._tiers))
            ssd = None if self._ssd is None or self._ssd.is_removed else self._ssd
            own, epoch, missed = self._own[:], self.epoch, self._missed
            targets = set(own)
            if ssd is not None:
                await ssd.rule_store.follow()
                if ssd.rule_store.was_overwritten and ssd.paths is not None:
                    ssd.paths.note_overwritten()  # so this is due again at once
                    return
                rules, missed = ssd.rule_store.rules, ssd.rule_store.missed
                targets.update(rules.since(epoch))
                if missed != self._missed:  # the store itself is out of service until its rules can be read
                    await self._drop([EVERYTHING], [tier for tier in self._tiers if tier is not ssd])
                if epoch < rules.floor:
                    await self._drop_unconfirmed(ssd)
                epoch = rules.epoch
            if targets:
                await self._drop(targets, self._tiers)
            if self.fleet is not None and self.fleet.has_news and (news := await self.fleet.take_news()):
                await self._drop(news, self._tiers)
            del self._own[: len(own)]
            self.epoch, self._missed = epoch, missed
            if ssd is not None:
                ssd.rule_store.note_applied(epoch)
                if len(targets) >= _BULK_TARGETS and (self._watching is None or self._watching.done()):
                    self._watching = self._tasks.spawn(self._keep_up(ssd))
        finally:
            self._applying = None

    async def _keep_up(self, ssd: SsdTier) -> None:
        """Another process's purge of many targets waits for this one after each batch, so look often while it lasts."""
        while ssd.erase_scheduler.is_purging_elsewhere:
            await asyncio.sleep(_BULK_POLL_S)
            self.tick()

    async def _drop(self, targets: Collection[Target], tiers: Sequence[Tier]) -> None:
        """A prefetch may carry blocks up meanwhile, so this goes on until none is left anywhere."""
        index, indexes, lineage = TargetIndex.of(targets), [tier.blocks for tier in self._tiers], self.lineage()
        await self._stop(lambda chain: covers_call(index, chain, indexes, lineage))
        await self._remove_all(tiers, lambda blocks: covered_by(blocks, index, lineage))

    async def _drop_unconfirmed(self, ssd: SsdTier) -> None:
        """Catch up with rules that were forgotten before this process read them.

        They have been erased, so the store's records tell what is left. Other tiers keep only copies of that.
        """
        await self._stop(lambda _: True)
        if not await ssd.recheck():
            return await self._drop([EVERYTHING], self._tiers)
        stored = ssd.blocks

        def unconfirmed(blocks: BlockIndex) -> list[int]:
            slots: list[int] = np.flatnonzero(present(blocks)).tolist()
            if blocks is stored:
                return [slot for slot, state in zip(slots, pick(blocks.state, slots), strict=True) if state == PENDING]
            originals = stored.table.find_all(list(map(blocks.table.key, slots)))
            return [
                slot
                for slot, original in zip(slots, originals, strict=True)
                if stored.state[original] != STORED or stored.tags.born_ns[original] != blocks.tags.born_ns[slot]
            ]

        # They were on their way to flash, and a flush must not say that they arrived.
        stored.counters.dropped_writes["abandoned"] += len(unconfirmed(stored))
        return await self._remove_all(self._tiers, unconfirmed)

    async def _stop(self, is_covered: Callable[[Chain], bool]) -> None:
        self.waves += 1
        if ending := self.stop_calls(is_covered):  # one that waits for a hung drive plans nothing more
            await asyncio.wait(ending, timeout=_CALLS_TIMEOUT_S)

    async def _remove_all(self, tiers: Sequence[Tier], choose: Callable[[BlockIndex], list[int]]) -> None:
        """Remove the slots that `choose` gives for each tier, until it gives none."""
        while found := [(tier, slots) for tier in tiers if (slots := choose(tier.blocks))]:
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


@dataclass(eq=False, slots=True)
class _Request:
    """One target of one caller's purge."""

    target: Target
    is_local: bool
    is_recorded: bool = False

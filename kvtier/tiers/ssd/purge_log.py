"""The SSD's purge log: numbered rules in the store's header, which every process on the store applies.

A purge is recorded as a rule first, and then its bytes are erased. From the moment that the rule is recorded, no
process serves what it covers: each looks for new rules before every call.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

import numpy as np

from kvtier.columns import pick
from kvtier.errors import KVTierError
from kvtier.index.block_index import PENDING, STORED, BlockIndex
from kvtier.memory.staging import Staging
from kvtier.policy.purge.coverage import covered_by, present
from kvtier.policy.purge.lineage import Lineage
from kvtier.policy.purge.rules import EVERYTHING, Kind, Target, TargetIndex
from kvtier.runtime.batching import Batcher
from kvtier.settings import Settings
from kvtier.tiers.context import TierContext
from kvtier.tiers.purge_log import CALLS_TIMEOUT_S, Purge, PurgeLog
from kvtier.tiers.ssd.attachment import Reattacher
from kvtier.tiers.ssd.open_store import OpenStore
from kvtier.tiers.ssd.tier import SsdTier

_BULK_TARGETS, _BULK_POLL_S = 32, 0.01
_FILES_GONE = "its files are gone"


async def open_ssd(context: TierContext) -> SsdTier:
    return await SsdPurgeLog(context).open()


@dataclass(eq=False, slots=True)
class _QueuedTarget:
    """One target of one caller's purge, on its way into the store."""

    target: Target
    is_local: bool
    is_recorded: bool = False


class SsdPurgeLog(PurgeLog):
    """The purges of whichever store is at `ssd.path`. It lasts as long as the cache, and opens each `SsdTier`."""

    tier: SsdTier

    def __init__(self, context: TierContext) -> None:
        self._context, self._purger, self._tasks = context, context.purger, context.tasks
        self._staging = Staging()
        self._reattacher = Reattacher(context, self._open_store)
        self._missed = 0  # the rule store's count of changes that could not be read, when it was last acted on
        self._recordings = Batcher(self._record_and_erase, context.tasks)
        self._polling: asyncio.Task[None] | None = None

    async def open(self) -> SsdTier:
        self._use(await self._open_store(self._context.settings))
        return self.tier

    @property
    def has_news(self) -> bool:
        ssd, rules = self.tier, self.tier.store.rule_store
        if ssd.store.paths is not None and (
            ssd.store.paths.has_changed() or (rules.was_overwritten and not ssd.is_removed)
        ):
            return True
        return not ssd.is_removed and (
            rules.rules.epoch != self.epoch or rules.missed != self._missed or rules.has_changed
        )

    async def catch_up(self) -> None:
        ssd = self.tier
        if (
            ssd.store.paths
            and ssd.store.paths.has_changed()
            and (current := await self._reattacher.follow(ssd)) is not ssd
        ):
            self._use(ssd := current)
        if ssd.is_removed:
            return
        await ssd.store.rule_store.follow()
        if ssd.store.rule_store.was_overwritten and ssd.store.paths is not None:
            ssd.store.paths.note_overwritten()  # so there is news again at once, and the store counts as replaced
            return
        rules, missed = ssd.store.rule_store.rules, ssd.store.rule_store.missed
        targets = set(rules.since(self.epoch))
        if missed != self._missed:  # the store itself is out of service until its rules can be read
            await self._purger.remove([EVERYTHING], spare=ssd.blocks)
        if self.epoch < rules.floor:
            await self._remove_unconfirmed(ssd)
        if targets:
            await self._purger.remove(targets)
        self.epoch, self._missed = rules.epoch, missed
        ssd.store.rule_store.note_applied(rules.epoch)
        if len(targets) >= _BULK_TARGETS and (self._polling is None or self._polling.done()):
            self._polling = self._tasks.spawn(self._poll_during_bulk_purge(ssd))

    def check(self, targets: Sequence[Target]) -> None:
        """Refuse a purge that would take more than it names, because the store is still in format 1."""
        rule_store, indexes = self.tier.store.rule_store, self._context.stack.indexes()
        if (wider := list(map(rule_store.expressible, targets))) == list(targets):
            return

        def count(targets: Sequence[Target]) -> int:
            return sum(len(covered_by(blocks, TargetIndex.of(targets), Lineage(indexes))) for blocks in indexes)

        # An older process that misses some rules drops everything, and nothing tells whether it has read them.
        is_too_large = len(targets) > rule_store.max_rules
        if is_too_large or any(target.kind is Kind.BRANCH for target in targets) or count(wider) > count(targets):
            raise KVTierError(
                "The store is in format 1, in which this purge would take other blocks too. Nothing was purged. Close "
                "every cache on the store: the first that opens it alone brings it to format 2."
            )

    async def record(self, purge: Purge, pass_on: Callable[[Purge], Awaitable[None]]) -> None:
        """The work goes on in the background if the caller leaves."""
        scheduler, steps = self.tier.store.erase_scheduler, None
        stall_s = 3 * self._context.settings.transfer.timeout if purge.timeout_s is None else purge.timeout_s
        work = self._recordings.submit(queued := [_QueuedTarget(target, purge.is_local) for target in purge.targets])
        while not work.done() and steps != scheduler.steps and (steps is None or purge.timeout_s is None):
            steps = scheduler.steps
            await asyncio.wait([work], timeout=stall_s)
        if unrecorded := [each.target for each in queued if not each.is_recorded]:
            self._purger.queue(unrecorded)
            # The wait is short, since the drive may be hanging. No later call starts before the blocks are gone.
            await asyncio.wait([self._tasks.spawn(self._purger.apply())], timeout=CALLS_TIMEOUT_S)
        await pass_on(purge._replace(is_applied=True))
        problem = work.result() if work.done() and not work.cancelled() else "its drive did not answer in time"
        if unrecorded:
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

    async def _open_store(self, settings: Settings) -> SsdTier:
        return SsdTier(await OpenStore.open(settings, self._context, self._apply_up_to), self._staging, self)

    def _use(self, ssd: SsdTier) -> None:
        self.tier, self.epoch, self._missed = ssd, ssd.store.rule_store.applied, 0

    async def _apply_up_to(self, epoch: int) -> None:
        if epoch > self.epoch:
            await self._purger.apply()

    async def _record_and_erase(self, queued: list[_QueuedTarget]) -> str | None:
        """Record and erase as many targets at a time as the store has rules. Return why that failed, or None."""
        ssd, done = await self._current_store(), 0
        with ssd.store.erase_scheduler.purging():
            while done < len(queued):
                if ssd.is_removed:
                    return _FILES_GONE
                is_local, batch = next(
                    groupby(queued[done : done + ssd.store.rule_store.max_rules], attrgetter("is_local"))
                )
                count = await ssd.store.erase_scheduler.record([each.target for each in batch], is_local=is_local)
                if isinstance(count, str):
                    return count
                if await self._current_store() is not ssd or ssd.is_removed:
                    return _FILES_GONE
                for each in queued[done : done + count]:
                    each.is_recorded = True
                done += count
                if problem := await ssd.store.erase_scheduler.erase_purged():
                    return problem
        await self._purger.apply()
        return None

    async def _current_store(self) -> SsdTier:
        """Check the store's paths afresh and apply all that is due. Return the tier that is in use then."""
        if self.tier.store.paths is not None:
            self.tier.store.paths.has_changed(now=True)
        await self._purger.apply()
        return self.tier

    async def _poll_during_bulk_purge(self, ssd: SsdTier) -> None:
        """Another process's purge of many targets waits for this one after each batch, so poll often while it lasts."""
        while ssd.store.erase_scheduler.is_purging_elsewhere:
            await asyncio.sleep(_BULK_POLL_S)
            self._purger.tick()

    async def _remove_unconfirmed(self, ssd: SsdTier) -> None:
        """Catch up with rules that the store forgot before this process had read them.

        Their blocks have been erased, so the store's records tell what is left. Other tiers keep only copies of that.
        """
        await self._purger.stop_all_calls()
        if not await ssd.store.recheck():
            return await self._purger.remove([EVERYTHING])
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

        # The pending blocks were on their way to flash, and a flush must not say that they arrived.
        stored.counters.dropped_writes["abandoned"] += len(unconfirmed(stored))
        return await self._purger.remove_chosen(unconfirmed)

"""The SSD's purge log: numbered rules in the store's header, which every process on the store applies.

A purge is recorded as a rule first, and then its bytes are erased. From the moment that the rule is recorded, no
process serves what it covers: each looks for new rules before every call.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from kvtier.columns import pick
from kvtier.errors import KVTierError
from kvtier.index.block_index import PENDING, STORED, BlockIndex
from kvtier.policy.purge.coverage import covered_by, present
from kvtier.policy.purge.lineage import Lineage
from kvtier.policy.purge.rules import EVERYTHING, Kind, Rules, Target, TargetIndex
from kvtier.runtime import clock
from kvtier.runtime.batching import Batcher
from kvtier.runtime.shutdown import start_task
from kvtier.tiers.context import TierContext
from kvtier.tiers.purge_log import CALLS_TIMEOUT_S, Purge, PurgeHistory, PurgeLog
from kvtier.tiers.ssd.erase.eraser import DRIVE_FAILED
from kvtier.tiers.ssd.format.rule_pages import RulePages
from kvtier.tiers.ssd.member import Member
from kvtier.tiers.ssd.open_store import OpenStore
from kvtier.tiers.ssd.roster import Roster
from kvtier.tiers.ssd.sharing.path_watch import CHECK_EVERY_S
from kvtier.tiers.ssd.tier import SsdTier

T = TypeVar("T")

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
    """The purges of whichever drives are at `ssd.path`. It lasts as long as the cache.

    Its `epoch` counts the times that it has applied rules. Each member knows its own latest rule at each of those.
    """

    def __init__(self, context: TierContext) -> None:
        self._context, self._purger, self._tasks = context, context.purger, context.tasks
        self._roster = Roster(context, self, self._apply_up_to)
        self._members = self._roster.members
        self._recordings = Batcher(self._record_and_erase, context.tasks)
        self._polling: asyncio.Task[None] | None = None
        self._emptied_s = 0.0  # when all tiers were last emptied for want of a drive on which to hear of purges
        self._pages = RulePages()

    async def open(self) -> SsdTier:
        try:
            await self._roster.open()
        except BaseException:
            await self.tier.close(idle=False)
            raise
        return self.tier

    @property
    def tier(self) -> SsdTier:
        return self._roster.tier

    @property
    def pages(self) -> RulePages:
        """The rules of the drive on which purges are recorded first, or of the last one that has gone."""
        return self._pages if (store := self.tier.store) is None else store.rule_store.pages

    @property
    def has_news(self) -> bool:
        for member in self._members:
            if (store := member.store) is None:
                if not self.tier.stores and self._may_have_missed_a_purge(member):
                    return True
                continue
            rules = store.rule_store
            if member.may_join or (store.paths is not None and (store.paths.has_changed() or rules.was_overwritten)):
                return True
            if not rules.is_behind and (
                rules.rules.epoch != member.epoch or rules.missed != member.missed or rules.has_changed
            ):
                return True
        return False

    async def catch_up(self) -> None:
        await self._follow_paths()
        members = [(own, own.store) for own in self._members if own.store and (own.is_in_step or own.may_join)]
        await asyncio.gather(*(start_task(store.rule_store.follow()) for _, store in members))
        if any(store.rule_store.was_overwritten and store.paths for _, store in members):
            return  # there is news again at once, and the store counts as replaced
        joining = [member for member, _ in members if not member.is_in_step]
        has_missed = await self._roster.share_rules()
        # Only the rules that have been shared may count as applied. A member that has just fallen behind may be the
        # only one with some of them.
        news = {own: (store, store.rule_store.rules, store.rule_store.missed) for own, store in members}
        if has_missed:
            await self._purger.remove([EVERYTHING])
        targets = await self._apply({own: found for own, found in news.items() if own not in joining})
        if not self.tier.stores and any(news[member][1].epoch for member in joining):
            await self._purger.remove([EVERYTHING])  # nothing tells which of its purges came while it was away
        self.epoch += 1
        for member, (store, rules, missed) in news.items():
            if member.is_in_step:
                member.epoch, member.missed = rules.epoch, missed
                member.note_applied(self.epoch)
            elif member in joining and member.may_join and store.rule_store.rules is rules:
                self._roster.join(member, self.epoch)
        if len(targets) >= _BULK_TARGETS and (self._polling is None or self._polling.done()):
            self._polling = self._tasks.spawn(self._poll_during_bulk_purge())

    def history(self) -> PurgeHistory:
        rules, sources = self.pages.rules, frozenset(store.layout.store_id for store in self.tier.stores)
        return PurgeHistory(sources, rules.stamps, rules.floor_ns or rules.floor)

    def check(self, targets: Sequence[Target]) -> None:
        """Refuse a purge that would take more than it names, because the store is still in format 1."""
        if (store := self.tier.store) is None:
            return
        rule_store, indexes = store.rule_store, self._context.stack.indexes()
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
        steps = None
        stall_s = 3 * self._context.settings.transfer.timeout if purge.timeout_s is None else purge.timeout_s
        work = self._recordings.submit(queued := [_QueuedTarget(target, purge.is_local) for target in purge.targets])
        while not work.done() and steps != self._steps() and (steps is None or purge.timeout_s is None):
            steps = self._steps()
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

    def _steps(self) -> int:
        return sum(member.store.erase_scheduler.steps for member in self._members if member.store)

    def _may_have_missed_a_purge(self, member: Member) -> bool:
        """Whether others may be using a store that this process lacks."""
        return member.has_appeared or (member.may_be_in_use and clock.now_s() - self._emptied_s >= CHECK_EVERY_S)

    async def _follow_paths(self) -> None:
        """Purges go to whichever stores are at the paths. So a cache must use one of those, or hold nothing."""
        for member in self._members:
            if (store := member.store) is None or (paths := store.paths) is None:
                continue
            if store.rule_store.was_overwritten:
                paths.note_overwritten()
            if paths.has_changed() and (paths.store_has_changed or not await store.reopen_board()):
                if self.tier.stores == [store]:
                    self._pages = store.rule_store.pages
                    await self._purger.remove([EVERYTHING])
                await self._roster.detach(member)
        absent = [member for member in self._members if member.store is None and not self.tier.stores]
        while any(member.has_appeared for member in absent if member.store is None):
            await asyncio.shield(self._roster.recover())
        if any(self._may_have_missed_a_purge(member) for member in absent if member.store is None):
            await self._purger.remove([EVERYTHING])
            self._emptied_s = clock.now_s()

    async def _apply(self, news: Mapping[Member, tuple[OpenStore, Rules, int]]) -> set[Target]:
        """Remove what the members' new rules cover, given each one's rules and `missed`. Return the targets."""
        targets = {target for member, (_, rules, _) in news.items() for target in rules.since(member.epoch)}
        # A drive itself is out of service until its rules can be read.
        if any(missed != member.missed for member, (_, _, missed) in news.items()):
            await self._purger.remove([EVERYTHING], spare=[self.tier.blocks])
        if any(member.epoch < rules.floor for member, (_, rules, _) in news.items()):
            await self._remove_unconfirmed()
        if targets:
            stamps = [rules.stamps for _, rules, _ in news.values()]
            await self._purger.remove(targets, stamps={t: max(own.get(t, 0) for own in stamps) for t in targets})
        return targets

    async def _apply_up_to(self, member: Member, epoch: int) -> None:
        if epoch > member.epoch and member.is_in_step:
            await self._purger.apply()

    async def _record_and_erase(self, queued: list[_QueuedTarget]) -> str | None:
        """Record and erase as many targets at a time as a drive has rules. Return why that failed, or None."""
        await self._apply_afresh()
        done, problems = 0, list[str]()
        with ExitStack() as purging:
            for store in self.tier.stores:
                purging.enter_context(store.erase_scheduler.purging())
            while done < len(queued):
                if isinstance(count := await self._record_some(queued[done:]), str):
                    return count
                for each in queued[done : done + count]:
                    each.is_recorded = True
                done += count
                problems = list(filter(None, await asyncio.gather(*map(start_task, map(self._erase, self._members)))))
                if len(problems) == len(self._members):
                    break
        await self._purger.apply()
        return next(iter(problems), None)

    async def _record_some(self, queued: Sequence[_QueuedTarget]) -> int | str:
        """Record the leading targets on one drive, from which the others copy them. Return how many, or why none.

        If that drive goes before the others have its rules, the next one takes its place.
        """
        result: int | str = _FILES_GONE
        tried: list[OpenStore] = []
        while left := [store for store in self.tier.stores if store not in tried]:
            tried.append(store := max(left, key=attrgetter("in_service")))
            is_local, batch = next(groupby(queued[: store.rule_store.max_rules], attrgetter("is_local")))
            recording = store.erase_scheduler.record([each.target for each in batch], is_local=is_local)
            if isinstance(result := await self._on(store, recording) or DRIVE_FAILED, int):
                await self._apply_afresh()
                if store in self.tier.stores and (store.in_service or len(self.tier.stores) == 1):
                    return result
                result = DRIVE_FAILED if any(member.store is store for member in self._members) else _FILES_GONE
        return result

    async def _erase(self, member: Member) -> str | None:
        """Erase what a drive's rules cover. Return why that failed, or None."""

        async def erase(store: OpenStore) -> str:
            await self._roster.wait_until_loaded(member)
            return await store.erase_scheduler.erase_purged() or ""

        problem = await self._on(member.store, erase(member.store)) if member.store and member.is_in_step else None
        if len(self._members) == 1:
            return DRIVE_FAILED if problem is None else problem or None
        return None if problem == "" else f"{problem or 'its drive is out of service'} at {member.path}"

    async def _on(self, store: OpenStore, work: Coroutine[Any, Any, T]) -> T | None:
        """Wait for a drive's part of a purge. If there are others, only for as long as it is in service."""
        return await (store.unless_hung(work) if len(self._members) > 1 else work)

    async def _apply_afresh(self) -> None:
        """Check the drives' paths now, and apply all that is due."""
        for store in self.tier.stores:
            if store.paths is not None:
                store.paths.has_changed(now=True)
        await self._purger.apply()

    async def _poll_during_bulk_purge(self) -> None:
        """Another process's purge of many targets waits for this one after each batch, so poll often while it lasts."""
        while any(store.erase_scheduler.is_purging_elsewhere for store in self.tier.stores):
            await asyncio.sleep(_BULK_POLL_S)
            self._purger.tick()

    async def _remove_unconfirmed(self) -> None:
        """Catch up with rules that a drive forgot before this process had read them.

        Their blocks have been erased, so the store's records tell what is left. Other tiers keep only copies of that.
        """
        await self._purger.stop_all_calls()
        if not all([await store.recheck() for store in self.tier.stores]):
            return await self._purger.remove([EVERYTHING])
        stored = self.tier.blocks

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

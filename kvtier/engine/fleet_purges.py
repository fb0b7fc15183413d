"""Purges between this process and the other nodes of a fleet."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from itertools import islice

from kvtier.devices.waiting import Tasks
from kvtier.errors import KVTierError
from kvtier.policy.coverage import born_before
from kvtier.policy.lineage import Lineage
from kvtier.policy.purge import LogPosition, Target, TargetIndex
from kvtier.policy.residency import Residency
from kvtier.tiers.base import Tier
from kvtier.tiers.shared.entries import NO_STORE, Rule
from kvtier.tiers.shared.tier import SharedTier
from kvtier.tiers.ssd.rule_pages import RulePages
from kvtier.tiers.ssd.tier import SsdTier

_TELL_PATIENCE_S, _RECORD_PATIENCE_S = 0.02, 0.5


class LocalTiers:
    """What the shared tier may ask about this process's tiers."""

    def __init__(self, tiers: Sequence[Tier], fleet_id: bytes) -> None:
        self._tiers, self._fleet_id = tiers, fleet_id

    def residencies(self) -> list[Residency]:
        return [tier.blocks for tier in self._tiers]

    def holds_blocks(self) -> bool:
        local = [tier.blocks for tier in self._tiers if not isinstance(tier, SharedTier)]
        return any(blocks.stored_count or blocks.pending_bytes for blocks in local)

    def stored_position(self) -> LogPosition | None:
        return self._rule_pages().positions.get(self._fleet_id)

    def local_rules(self) -> TargetIndex:
        return self._rule_pages().rules.local_index

    def _rule_pages(self) -> RulePages:
        return next((tier.rulebook.pages for tier in self._tiers if isinstance(tier, SsdTier)), RulePages())


class FleetPurges:
    """What another node purges is dropped here, and recorded in this node's store, which then erases it."""

    def __init__(self, shared: SharedTier, ssd: SsdTier | None, tiers: Sequence[Tier], tasks: Tasks) -> None:
        self._ssd = ssd
        self._log, self._eraser, self._tiers, self._tasks = shared.log, shared.eraser, tiers, tasks
        self._fleet_id = shared.fleet_id
        self._purging: Counter[Target] = Counter()
        self._unrecorded: set[Target] = set()
        self._noted: LogPosition | None = None
        self._recording: asyncio.Task[None] | None = None

    def use_store(self, ssd: SsdTier | None) -> None:
        """Go on with another store, which may have blocks that any of the known purges covers, or with none."""
        self._ssd, self._noted = ssd, None
        self._unrecorded.clear()
        if ssd is not None:
            self._log.past += filter(None, map(Rule.decode, self._log.window.entries))

    @property
    def has_news(self) -> bool:
        return bool(self._log.news or self._log.past)

    def was_told(self, targets: Collection[Target]) -> bool:
        """Whether the log has these, which this process is purging."""
        return self._log.owed.isdisjoint(targets)

    async def purge(self, targets: Collection[Target], here: Callable[[], Awaitable[None]]) -> str | None:
        """Return what is left undone, or None. The fleet is told first, so that no process here fetches any back."""
        ssd, problems = self._ssd, []
        store = (ssd.store_id, ssd.rulebook.rules.epoch) if ssd else (NO_STORE, 0)
        self._purging.update(targets)
        try:
            telling = self._tasks.spawn(self._eraser.announce(targets, store))
            await asyncio.wait([telling], timeout=_TELL_PATIENCE_S)
            if not telling.done():  # this node must not wait for a slow server, so it is purged before and after
                with suppress(KVTierError):
                    await here()
            untold = await telling
            await here()
        except KVTierError as error:
            problems.append(str(error))
            self._unrecorded.update(targets if ssd else ())
        finally:
            for target in targets:
                self._purging[target] -= 1
                if not self._purging[target]:
                    del self._purging[target]
        if untold:
            problems.append(
                f"The shared tier could not be told of the purge: {untold}. This process serves none of it, but any "
                "other may, on this node too, until the server has been told. Purge again."
            )
        elif unerased := await self._eraser.erase(targets):
            problems.append(
                f"The shared tier has recorded the purge, but its bytes may still be on the server: {unerased}. "
                "Purge again to be sure."
            )
        return " ".join(problems) or None

    async def take_news(self) -> set[Target]:
        """Return what is to be dropped here. The store's own rules must have been read."""
        log = self._log
        news, past, log.news, log.past = log.news, log.past, [], []
        targets = {rule.target for rule in news if not self._is_done(rule)}
        if times_ns := {rule.target: rule.wall_ns for rule in sorted(past, key=lambda rule: rule.wall_ns)}:
            lineage = Lineage([tier.blocks for tier in self._tiers])
            targets.update(*(born_before(tier.blocks, times_ns, lineage) for tier in self._tiers))
        if self._ssd is not None and (unrecorded := targets.difference(self._purging)):
            self._unrecorded |= unrecorded
            if (recording := self.tend()) is not None:
                await asyncio.wait([recording], timeout=_RECORD_PATIENCE_S)
        return targets

    def tend(self) -> asyncio.Task[None] | None:
        """Start to record in the store what it lacks: rules, and then how far into the log it has got."""
        is_behind = self._unrecorded or self._settled_position() not in (None, self._noted)
        if is_behind and self._ssd is not None and (self._recording is None or self._recording.done()):
            self._recording = self._tasks.spawn(self._record(self._ssd))
        return self._recording

    def _settled_position(self) -> LogPosition | None:
        """Return the end of the log, if the store has every rule before that."""
        return None if self.has_news or self._purging or self._unrecorded else self._log.position

    def _is_done(self, rule: Rule) -> bool:
        """Whether another process on this node's store made the rule, and has recorded it there since."""
        ssd = self._ssd
        if ssd is None or rule.store_id != ssd.store_id:
            return False
        return ssd.rulebook.rules.numbers.get(ssd.rulebook.expressible(rule.target), 0) > rule.store_epoch

    async def _record(self, ssd: SsdTier) -> None:
        while batch := list(islice(self._unrecorded, ssd.rulebook.max_rules)):
            self._unrecorded.difference_update(batch)
            count = None
            try:
                count = await ssd.keeper.record(batch, is_local=False)
            finally:
                self._unrecorded.update(batch[count or 0 :])
            if count is None:
                return
        position = self._settled_position()
        if position not in (None, self._noted) and await ssd.rulebook.note_position(self._fleet_id, position):
            self._noted = position

"""The shared tier's purge log, which carries purges between the nodes of a fleet.

What another node purges is removed from this process's tiers, and recorded in this node's store, which then erases it.
The store also keeps how far into the fleet's log it has got, so that a node which was away catches up.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter

from kvtier.errors import KVTierError
from kvtier.index.block_index import BlockIndex
from kvtier.policy.purge.coverage import born_before
from kvtier.policy.purge.lineage import Lineage
from kvtier.policy.purge.rules import LogPosition, Rules, Target
from kvtier.tiers.context import TierContext
from kvtier.tiers.purge_log import Purge, PurgeHistory, PurgeLog
from kvtier.tiers.shared.purge.entries import NO_STORE, PurgeEntry
from kvtier.tiers.shared.purge.eraser import ServerEraser
from kvtier.tiers.shared.purge.log import ServerLog
from kvtier.tiers.ssd.format.rule_pages import RulePages
from kvtier.tiers.ssd.open_store import OpenStore
from kvtier.tiers.ssd.purge_log import SsdPurgeLog
from kvtier.tiers.stack import TierStack

_ANNOUNCE_TIMEOUT_S, _RECORD_TIMEOUT_S = 0.02, 0.5


class LocalTiers:
    """What the shared tier needs to know of this process's other tiers."""

    def __init__(self, stack: TierStack, fleet_id: bytes) -> None:
        self._stack, self.fleet_id = stack, fleet_id
        self._ssd_log = next((log for log in stack.purge_logs.values() if isinstance(log, SsdPurgeLog)), None)

    @property
    def ssd(self) -> OpenStore | None:
        """The drive of this node's store on which purges are recorded, if it has any. The others copy them."""
        return self._ssd_log.tier.store if self._ssd_log else None

    async def refresh(self) -> None:
        await self._stack.refresh()

    def indexes(self) -> list[BlockIndex]:
        return self._stack.indexes()

    def holds_blocks(self) -> bool:
        return any(tier.blocks.stored_count or tier.blocks.pending_bytes for tier in self._stack.roles.local)

    def stored_position(self, salt: bytes) -> LogPosition | None:
        """Find the store's position by the log's salt, the fleet's id or its prefix. Servers may have been renamed."""
        positions = self._rule_pages().positions
        alike = [at for fleet_id, at in positions.items() if fleet_id[:4] == self.fleet_id[:4]]
        return _position_in(self._rule_pages(), salt) or positions.get(self.fleet_id) or next(reversed(alike), None)

    def store_rules(self) -> Rules:
        return self._rule_pages().rules

    def _rule_pages(self) -> RulePages:
        return self._ssd_log.pages if self._ssd_log else RulePages()


class SharedPurgeLog(PurgeLog):
    """Tells the fleet of this process's purges, and applies those of the other nodes."""

    def __init__(self, log: ServerLog, eraser: ServerEraser, local: LocalTiers, context: TierContext) -> None:
        self._log, self._eraser, self._local, self._fleet_id = log, eraser, local, local.fleet_id
        self._purger, self._tasks = context.purger, context.tasks
        self._ssd = local.ssd
        self._purging: Counter[Target] = Counter()
        self._unrecorded: dict[Target, PurgeEntry] = {}
        # Old rules that have yet to be tried on the store's newest blocks.
        self._unchecked: dict[Target, PurgeEntry] = {}
        self._recording_now: dict[Target, PurgeEntry] = {}
        self._stored_position: LogPosition | None = None
        self._recording: asyncio.Task[None] | None = None

    @property
    def has_news(self) -> bool:
        return bool(self._log.news or self._log.past)

    async def catch_up(self) -> None:
        self._follow_store()
        if self.has_news and (stamps := await self._take_news()):
            await self._purger.remove(stamps, stamps=stamps)

    def history(self) -> PurgeHistory | None:
        """The server's whole log is tried on the blocks at open. So all that matters is that it is the same log."""
        source = self._log.identity
        return PurgeHistory(frozenset([source]), {}) if source else None

    async def record(self, purge: Purge, pass_on: Callable[[Purge], Awaitable[None]]) -> None:
        """The work goes on in the background if the caller leaves."""
        work = self._tasks.spawn(
            self._purge(purge.targets, lambda is_local: pass_on(purge._replace(is_local=is_local)))
        )
        await asyncio.wait([work], timeout=purge.timeout_s)
        if not work.done() or work.cancelled():
            raise KVTierError(
                "The purge was not over in time. It goes on while the cache is open. Purge again to be sure."
            )
        if problem := work.result():
            raise KVTierError(problem)

    def _follow_store(self) -> None:
        """Notice that the node's store was removed or replaced. Any known purge may cover a new one's blocks."""
        if (ssd := self._local.ssd) is not self._ssd:
            self._ssd, self._stored_position = ssd, None
            self._unrecorded, self._unchecked = {}, {}
            if ssd is not None:
                self._log.past += filter(None, map(PurgeEntry.decode, self._log.window.entries))

    async def _purge(self, targets: Collection[Target], purge_node: Callable[[bool], Awaitable[None]]) -> str | None:
        """Return what is left undone, or None. The fleet is told first, so that no process here fetches a block back.

        `purge_node` purges this node. Its argument says whether the fleet has failed to hear of the purge.
        """
        self._follow_store()
        ssd, problems = self._ssd, []
        store = (ssd.layout.store_id, ssd.rule_store.rules.epoch) if ssd else (NO_STORE, 0)
        self._purging.update(targets)
        try:
            announcing = self._tasks.spawn(self._eraser.announce(targets, store))
            await asyncio.wait([announcing], timeout=_ANNOUNCE_TIMEOUT_S)
            if not announcing.done():  # this node must not wait for a slow server, so it is purged before and after
                with suppress(KVTierError):
                    await purge_node(False)
            unannounced = await announcing
            await purge_node(unannounced is not None)
        except KVTierError as error:
            problems.append(str(error))
            self._unrecorded |= {target: PurgeEntry(target, 0) for target in targets if ssd}
        finally:
            for target in targets:
                self._purging[target] -= 1
                if not self._purging[target]:
                    del self._purging[target]
        self.record_in_store()
        if unannounced:
            problems.append(
                f"The shared tier could not be told of the purge: {unannounced}. This process serves none of it, "
                "but any other may, on this node too, until the server has been told. Purge again."
            )
        elif unerased := await self._eraser.erase(targets):
            problems.append(
                f"The shared tier has recorded the purge, but its bytes may still be on the server: {unerased}. "
                "Purge again to be sure."
            )
        return " ".join(problems) or None

    async def _take_news(self) -> dict[Target, int]:
        """Return the targets to remove here, with their stamps. The store's rules must have been read and applied."""
        log, ssd = self._log, self._ssd
        news, past, log.news, log.past = log.news, log.past, [], []
        # A purge that the store has recorded is applied only to blocks from before it. RAM may still have some.
        past += [rule for rule in news if ssd and self._is_in(ssd.rule_store.pages, rule)]
        rules = {rule.target: rule for rule in news if not (ssd and self._is_in(ssd.rule_store.pages, rule))}
        by_time = {rule.target: rule for rule in sorted(past, key=attrgetter("wall_ns"))}
        older = self._covering_older_blocks(by_time, self._local.indexes())
        rules = older | rules
        if ssd is not None:
            self._unchecked |= by_time
            self._unrecorded |= {target: rule for target, rule in rules.items() if target not in self._purging}
            if self._unrecorded and (recording := self.record_in_store()) is not None:
                await asyncio.wait([recording], timeout=_RECORD_TIMEOUT_S)
        # An old rule that still covers blocks must be applied to a pool, even if that has had it.
        return {target: 0 if target in older else rule.wall_ns for target, rule in rules.items()}

    def record_in_store(self) -> asyncio.Task[None] | None:
        """Start to record in the store what it lacks: rules, and then how far into the log it has got."""
        self._follow_store()
        is_behind = self._unrecorded or self._unchecked or self._settled_position() not in (None, self._stored_position)
        if is_behind and self._ssd is not None and (self._recording is None or self._recording.done()):
            self._recording = self._tasks.spawn(self._record(self._ssd))
        return self._recording

    def is_recorded(self, pages: RulePages, target: Target) -> bool:
        return target in self._recording_now and self._is_in(pages, self._recording_now[target])

    def after(self, pages: RulePages, recorded: Sequence[Target]) -> RulePages:
        """Rules are recorded in the log's order, so the last gives the position, unless others are outstanding."""
        rule = self._recording_now[recorded[-1]]
        if rule.position is None or self._purging or self._unchecked or self._has_passed(pages, rule.position):
            return pages
        return pages.with_position(self._fleet_id, rule.position)

    def _covering_older_blocks(
        self, rules: Mapping[Target, PurgeEntry], indexes: Sequence[BlockIndex]
    ) -> dict[Target, PurgeEntry]:
        """Return the rules that cover a block older than themselves. They apply even if the store has them."""
        times_ns, lineage = {t: rule.wall_ns for t, rule in rules.items()}, Lineage(self._local.indexes())
        found = (born_before(blocks, times_ns, lineage) for blocks in indexes if times_ns)
        return {target: PurgeEntry(target, times_ns[target]) for targets in found for target in targets}

    def _settled_position(self) -> LogPosition | None:
        """Return the end of the log, if the store has every rule before that."""
        return None if self.has_news or self._purging or self._unrecorded or self._unchecked else self._log.position

    def _is_in(self, pages: RulePages, rule: PurgeEntry) -> bool:
        """Whether the store has this rule: from the process that made the purge, or from one that read it first."""
        if rule.position is not None and self._has_passed(pages, rule.position):
            return True
        ssd = self._ssd
        if ssd is None or rule.store_id != ssd.layout.store_id:
            return False
        return pages.rules.numbers.get(ssd.rule_store.expressible(rule.target), 0) > rule.store_epoch

    def _has_passed(self, pages: RulePages, position: LogPosition) -> bool:
        """Whether the store is at or beyond a position. A failover may reuse numbers, so its entry is checked too."""
        stored = _position_in(pages, position.salt)
        if stored is None or stored.number < position.number:
            return False
        return stored.number >= self._log.window.end or self._log.window.has(
            stored.number, stored.checksum, stored.salt
        )

    async def _record(self, ssd: OpenStore) -> None:
        if not ssd.in_service or (self._unrecorded and not await self._record_rules(ssd)):
            return
        if self._unchecked:
            await self._local.refresh()
            unchecked, self._unchecked = self._unchecked, {}
            self._unrecorded |= self._covering_older_blocks(unchecked, [ssd.extents.blocks])
            if not await self._record_rules(ssd):
                return
        position = self._settled_position()
        if position not in (None, self._stored_position) and await ssd.rule_store.note_position(
            self._fleet_id, position
        ):
            self._stored_position = position

    async def _record_rules(self, ssd: OpenStore) -> bool:
        while self._unrecorded:
            in_order = sorted(self._unrecorded.values(), key=lambda rule: rule.position.number if rule.position else 0)
            for start in range(0, len(in_order), ssd.rule_store.max_rules):
                self._recording_now = {rule.target: rule for rule in in_order[start : start + ssd.rule_store.max_rules]}
                while left := list(self._recording_now):
                    count = await ssd.erase_scheduler.record(left, is_local=False, fleet=self)
                    if isinstance(count, str):
                        return False
                    for target in left[:count]:
                        if self._unrecorded.get(target) is self._recording_now.pop(target):
                            del self._unrecorded[target]
        return True


def _position_in(pages: RulePages, salt: bytes) -> LogPosition | None:
    return max((at for at in pages.positions.values() if at.salt == salt), default=None)

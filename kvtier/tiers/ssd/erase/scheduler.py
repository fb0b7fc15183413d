"""When a store is erased: for a purge, after a purge that was interrupted, and as its blocks expire.

- A rule is marked as erased only after every segment that may hold its blocks has been erased.
- A process holds a lock while it purges. Unerased rules with no such lock were abandoned, and any process erases them.
- A payload without a record has no age, so it is erased within half of the shortest time to live.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager

from kvtier.index.tags import CENTISECOND_NS, shorter_life
from kvtier.policy.purge.coverage import covered_by
from kvtier.policy.purge.rules import Kind, Target, TargetIndex
from kvtier.runtime import clock
from kvtier.runtime.waiting import Tasks
from kvtier.tiers.ssd.erase.eraser import DRIVE_FAILED, SegmentEraser
from kvtier.tiers.ssd.index.board_view import BoardView
from kvtier.tiers.ssd.index.extents import ExtentMap
from kvtier.tiers.ssd.index.tailer import LogTailer
from kvtier.tiers.ssd.sharing.erase_lock import PURGING_LOCK
from kvtier.tiers.ssd.sharing.locks import Locks
from kvtier.tiers.ssd.sharing.retention import Retention
from kvtier.tiers.ssd.sharing.rule_store import FleetRules
from kvtier.tiers.ssd.sharing.use_ring import UseRing

_ROUNDS_PER_LIFE, _SHORTEST_ROUND_S, _LONGEST_ROUND_S = 10, 1.0, 60.0
_RETRY_S = 10.0
_MAX_DRIFT_NS = 10**8

log = logging.getLogger("kvtier")


class EraseScheduler:
    """Records purges in the store, and decides which segments to erase and when."""

    def __init__(
        self,
        eraser: SegmentEraser,
        retention: Retention,
        extents: ExtentMap,
        tailer: LogTailer,
        board: BoardView,
        locks: Locks,
        tasks: Tasks,
        use_ring: UseRing,
    ) -> None:
        self.failures = 0
        self._eraser, self._retention, self._rule_store = eraser, retention, retention.rule_store
        self._extents, self._tailer, self._board, self._locks, self._tasks = extents, tailer, board, locks, tasks
        self._use_ring, self._erasing = use_ring, asyncio.Lock()
        self._recordings = 0
        self._namespaces: set[bytes] = set()  # those in which this process's time to live erases blocks
        self._spared: set[bytes] = set()  # namespaces whose blocks may have outlived this process's time to live
        self._ticking: asyncio.Task[None] | None = None
        self._round_s = self._retry_s = 0.0

    @property
    def steps(self) -> int:
        """A count that grows for as long as recording or erasing makes progress."""
        return self._recordings + self._eraser.steps

    async def store_time(self) -> bool:
        """Store this process's time to live and its clock, if the store lacks them. Return False if that failed."""
        pages, own_cs = self._rule_store.pages, self._own_life_cs
        is_news = bool(own_cs) and not pages.shortest_cs <= own_cs <= pages.longest_cs
        if is_news or (pages.longest_cs and (pages.anchor.boot != clock.boot_id() or self._has_drifted())):
            return await self._rule_store.note_time(own_cs)
        return True

    async def close(self) -> None:
        """Store the time, so that a clock which is set back before the next boot revives no expired block."""
        if self._rule_store.pages.longest_cs:
            await self._rule_store.note_time(self._retention.ttl_cs)

    def add_namespace(self, namespace: bytes) -> None:
        """Apply this process's time to live to one more namespace, including the blocks of it that the store has."""
        self._retention.add_namespace(namespace)
        if ttl_cs := self._retention.ttl_cs:
            blocks, targets = self._extents.blocks, TargetIndex.of([Target(Kind.NAMESPACE, namespace)])
            blocks.tags.shorten_lives(covered_by(blocks, targets, self._extents.lineage()), ttl_cs)
            self._spared.add(namespace)

    def purging(self) -> AbstractContextManager[None]:
        """Surround a purge from before its rules are recorded, so that no other process takes it for abandoned."""
        return self._locks.shared(PURGING_LOCK)

    @property
    def is_purging_elsewhere(self) -> bool:
        return not self._locks.is_free(PURGING_LOCK)

    async def record(self, targets: Sequence[Target], *, is_local: bool, fleet: FleetRules | None = None) -> int | str:
        """Record as many of the leading targets as fit, one at least. Return how many, or why that failed."""
        while (count := await self._rule_store.add(targets, is_local=is_local, fleet=fleet)) == 0:
            if problem := await self.erase_purged():
                return f"it has no room until earlier purges are erased, and {problem}"
        self._recordings += 1
        return DRIVE_FAILED if count is None else count

    async def erase_purged(self) -> str | None:
        """Erase what the rules cover. Return why that failed, or None."""
        rule_store = self._rule_store
        async with self._erasing:
            await rule_store.follow()
            if not rule_store.is_known:
                return DRIVE_FAILED
            if (rules := rule_store.rules).erased == rules.epoch:
                return None
            # Writers that began before the rules were added finish first. Later ones leave out what the rules cover.
            await self._refresh()
            stuck = await self._eraser.wait_for_writers()
            await self._refresh()
            self._choose_namespaces()
            numbers = self._extents.segments_with(TargetIndex.of(rules.since(rules.erased))) | self._eraser.dirty()
            if problem := await self._erase(sorted(numbers), stuck):
                return problem
            return None if await self._use_ring.wipe() and await rule_store.note_erased(rules.epoch) else DRIVE_FAILED

    def tick(self) -> None:
        """Start whatever is due. Call it every second or so."""
        is_idle, pages = self._ticking is None or self._ticking.done(), self._rule_store.pages
        if is_idle and clock.now_s() >= self._retry_s and (pages.longest_cs or self._life_cs or self._is_abandoned()):
            self._ticking = self._tasks.spawn(self._tick())

    @property
    def _life_cs(self) -> int:
        """The shortest time to live of any process on the store, or 0."""
        return shorter_life(self._rule_store.pages.shortest_cs, self._own_life_cs)

    @property
    def _own_life_cs(self) -> int:
        """This process's time to live, or a shorter one that blocks from the shared tier have brought with them."""
        return shorter_life(self._retention.ttl_cs, self._extents.blocks.tags.shortest_cs)

    def _is_abandoned(self) -> bool:
        rules = self._rule_store.rules
        return rules.erased < rules.epoch and not self._locks.is_shared_anywhere(PURGING_LOCK)

    def _has_drifted(self) -> bool:
        anchor = self._rule_store.pages.anchor
        return anchor.boot == clock.boot_id() and self._retention.ages.drift_ns(anchor) > _MAX_DRIFT_NS

    async def _tick(self) -> None:
        pages, problem = self._rule_store.pages, None
        is_outdated = self._life_cs != pages.shortest_cs or (pages.longest_cs and self._has_drifted())
        if is_outdated and not await self.store_time():
            problem = DRIVE_FAILED
        if self._is_abandoned():
            with self.purging():
                problem = await self.erase_purged() or problem
        if self._life_cs and clock.now_s() >= self._round_s:
            round_s = min(max(self._life_cs / 100 / _ROUNDS_PER_LIFE, _SHORTEST_ROUND_S), _LONGEST_ROUND_S)
            self._round_s = clock.now_s() + round_s - _SHORTEST_ROUND_S / 2  # a little early, since ticks are not exact
            problem = await self._erase_expired() or problem
        if problem:
            self._retry_s = clock.now_s() + _RETRY_S
            log.warning("Purged or expired bytes are still in the store, because %s. Erasing is tried again.", problem)

    async def _erase_expired(self) -> str | None:
        await self._tailer.refresh()
        async with self._erasing:
            self._choose_namespaces()
            now_ns, dirty = self._retention.ages.now_ns(), self._eraser.dirty()
            half_a_life_ago_ns = now_ns - self._life_cs * CENTISECOND_NS // 2
            due = [
                segment.number
                for segment in self._extents.segments
                if segment.expires_ns <= now_ns
                or (segment.number in dirty and segment.cleaned_ns <= half_a_life_ago_ns)
            ]
            return await self._erase(due) if due else None

    async def _refresh(self) -> None:
        await self._board.check_before_purge()
        await self._tailer.refresh()

    def _choose_namespaces(self) -> None:
        """Decide where this process's time to live erases. The segments of a namespace that was spared become due."""
        before, self._namespaces = self._namespaces, self._retention.namespaces_to_erase()
        if spared := (self._namespaces - before) & self._spared:
            for number in self._extents.segments_with(TargetIndex.of([Target(Kind.NAMESPACE, n) for n in spared])):
                self._extents.segments[number].expires_ns = 0
        self._spared = self._retention.namespaces - self._namespaces if self._retention.ttl_cs else set()

    async def _erase(self, numbers: Sequence[int], earlier_problem: str | None = None) -> str | None:
        problem = await self._eraser.erase_all(numbers, self._namespaces)
        self.failures += bool(earlier_problem or problem)
        return earlier_problem or problem

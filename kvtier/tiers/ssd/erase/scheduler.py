"""When a store is erased: for a purge, after a purge that was cut short, and as its blocks expire."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kvtier.index.tags import CENTISECOND_NS, shorter_life
from kvtier.memory.buffers import PAGE_BYTES
from kvtier.policy.purge.coverage import covered_by
from kvtier.policy.purge.rules import Kind, Target, TargetIndex
from kvtier.runtime import clock
from kvtier.runtime.waiting import wait_uninterrupted
from kvtier.tiers.ssd.erase.eraser import SegmentEraser
from kvtier.tiers.ssd.log.segment import Store
from kvtier.tiers.ssd.sharing.erase_lock import PURGING_LOCK
from kvtier.tiers.ssd.sharing.path_watch import CHECK_EVERY_S
from kvtier.tiers.ssd.sharing.rule_store import FleetRules

_ROUNDS_PER_LIFE, _SHORTEST_ROUND_S, _LONGEST_ROUND_S = 10, 1.0, 60.0
_RETRY_S = 10.0
_DRIFT_NS = 10**8
_UNRECORDED = "its drive failed"

log = logging.getLogger("kvtier")


class EraseScheduler:
    def __init__(self, store: Store, eraser: SegmentEraser) -> None:
        self.failures = 0
        self._store, self._eraser, self._retention = store, eraser, store.retention
        self._rule_store = store.retention.rule_store
        self._turn = asyncio.Lock()
        self._purging = 0
        self._spared: set[bytes] = set()  # namespaces whose blocks may have outlived this process's time to live
        self._ticking: asyncio.Task[None] | None = None
        self._round_s = self._retry_s = 0.0

    @property
    def steps(self) -> int:
        """Grows for as long as erasing gets on."""
        return self._eraser.steps

    async def open(self) -> bool:
        """Tell the others of this process's time to live, and of its time. Return whether that could be stored."""
        pages, own_cs = self._rule_store.pages, self._own_life_cs
        is_news = bool(own_cs) and not pages.shortest_cs <= own_cs <= pages.longest_cs
        if is_news or (pages.longest_cs and (pages.anchor.boot != clock.boot_id() or self._has_drifted())):
            return await self._rule_store.note_time(own_cs)
        return True

    async def close(self) -> None:
        """So that a clock which is set back before the next boot revives nothing that has expired by now."""
        if self._rule_store.pages.longest_cs:
            await self._rule_store.note_time(self._retention.ttl_cs)

    def add_namespace(self, namespace: bytes) -> None:
        """Apply this process's time to live to one more namespace, and to the blocks of it that the store has."""
        self._retention.add_namespace(namespace)
        if ttl_cs := self._retention.ttl_cs:
            index = self._store.index
            slots = covered_by(index.blocks, TargetIndex.of([Target(Kind.NAMESPACE, namespace)]), index.lineage())
            index.blocks.tags.shorten_lives(slots, ttl_cs)
            if not self._retention.opening:
                self._spared.add(namespace)

    @contextmanager
    def purging(self) -> Iterator[None]:
        """Surround a purge from before its rules are added, so that no other process takes it for a broken one."""
        self._purging += 1
        self._store.locks.share(PURGING_LOCK, True)
        try:
            yield
        finally:
            self._purging -= 1
            self._store.locks.share(PURGING_LOCK, self._purging > 0)

    @property
    def is_purging_elsewhere(self) -> bool:
        return not self._store.locks.is_free(PURGING_LOCK)

    async def record(self, targets: Sequence[Target], *, is_local: bool, fleet: FleetRules | None = None) -> int | str:
        """Record as many of the leading targets as fit, one at least. Return how many, or why that failed."""
        while (count := await self._rule_store.add(targets, is_local=is_local, fleet=fleet)) == 0:
            if problem := await self.erase_purged():
                return f"it has no room until earlier purges are erased, and {problem}"
        self._eraser.steps += 1
        return _UNRECORDED if count is None else count

    async def erase_purged(self) -> str | None:
        """Erase what the rules cover. Return why that failed, or None."""
        store, rule_store = self._store, self._rule_store
        async with self._turn:
            await rule_store.follow()
            if not rule_store.is_known:
                return _UNRECORDED
            if (rules := rule_store.rules).erased == rules.epoch:
                return None
            # Writers that began before the rules were added finish first. Later ones leave out what the rules cover.
            await self._refresh()
            active = [number for number in self._unfilled() if store.erase_lock.is_active(number)]
            stuck = [problem for number in active if (problem := await self._eraser.wait_for_writer(number))]
            await self._refresh()
            self._choose_namespaces()
            numbers = store.index.segments_with(TargetIndex.of(rules.since(rules.erased))) | self._dirty()
            if problem := await self._erase(sorted(numbers), stuck):
                return problem
            return None if await rule_store.note_erased(rules.epoch) else _UNRECORDED

    def tick(self) -> None:
        """Start whatever is due. Call it every second or so."""
        is_idle, pages = self._ticking is None or self._ticking.done(), self._rule_store.pages
        if is_idle and clock.now_s() >= self._retry_s and (pages.longest_cs or self._life_cs or self._is_abandoned()):
            self._ticking = self._store.tasks.spawn(self._tick())

    @property
    def _life_cs(self) -> int:
        return shorter_life(self._rule_store.pages.shortest_cs, self._own_life_cs)

    @property
    def _own_life_cs(self) -> int:
        """Blocks from a shared tier bring their writers' times to live, whether or not this process has one."""
        return shorter_life(self._retention.ttl_cs, self._store.index.blocks.tags.shortest_cs)

    def _is_abandoned(self) -> bool:
        rules = self._rule_store.rules
        return rules.erased < rules.epoch and not self._purging and not self.is_purging_elsewhere

    def _has_drifted(self) -> bool:
        anchor = self._rule_store.pages.anchor
        return anchor.boot == clock.boot_id() and self._retention.ages.drift_ns(anchor) > _DRIFT_NS

    async def _tick(self) -> None:
        pages, problem = self._rule_store.pages, None
        untold = self._life_cs != pages.shortest_cs
        if (untold or (pages.longest_cs and self._has_drifted())) and not await self.open():
            problem = _UNRECORDED
        if self._is_abandoned():
            with self.purging():
                problem = await self.erase_purged() or problem
        if self._life_cs and clock.now_s() >= self._round_s:
            round_s = min(max(self._life_cs / 100 / _ROUNDS_PER_LIFE, _SHORTEST_ROUND_S), _LONGEST_ROUND_S)
            self._round_s = clock.now_s() + round_s - _SHORTEST_ROUND_S / 2  # the ticks are not exact
            problem = await self._erase_expired() or problem
        if problem:
            self._retry_s = clock.now_s() + _RETRY_S
            log.warning("Purged or expired bytes are still in the store, because %s. Erasing is tried again.", problem)

    async def _erase_expired(self) -> str | None:
        """What has no record has no age either, so it goes before the shortest life is half over."""
        await self._store.tailer.refresh()
        async with self._turn:
            self._choose_namespaces()
            now_ns, dirty = self._retention.ages.now_ns(), self._dirty()
            stale_ns = now_ns - self._life_cs * CENTISECOND_NS // 2
            segments = self._store.index.segments
            due = [
                s.number for s in segments if s.expires_ns <= now_ns or (s.number in dirty and s.tidied_ns <= stale_ns)
            ]
            return await self._erase(due) if due else None

    async def _refresh(self) -> None:
        """A process whose board was removed announces its records there, until it notices."""
        store = self._store
        if store.paths is not None:
            await asyncio.sleep(store.paths.opened_s + CHECK_EVERY_S - clock.now_s())
            if store.paths.is_another_board_in_use():
                store.tailer.invalidate()
        await store.tailer.refresh()

    def _choose_namespaces(self) -> None:
        """Tell the eraser where this process's time to live applies. A namespace that is new to it gets a look soon."""
        before, self._eraser.namespaces = self._eraser.namespaces, self._retention.namespaces_to_erase()
        if spared := (self._eraser.namespaces - before) & self._spared:
            index = self._store.index
            for number in index.segments_with(TargetIndex.of([Target(Kind.NAMESPACE, name) for name in spared])):
                index.segments[number].expires_ns = 0
        self._spared = self._retention.namespaces - self._eraser.namespaces if self._retention.ttl_cs else set()

    def _unfilled(self) -> list[int]:
        """Return the segments that have been written, and have pages that no known record covers."""
        pages = self._store.layout.segment_bytes // PAGE_BYTES
        return [s.number for s in self._store.index.segments if s.lease and s.covered_pages < pages]

    def _dirty(self) -> set[int]:
        """Return the segments that may hold payloads without a known record."""
        segments, is_clean = self._store.index.segments, self._store.tidiness.is_clean
        dirty = {n for n in self._unfilled() if not is_clean(n, segments[n].lease, segments[n].covered_pages)}
        return dirty | self._store.pages.doubtful

    async def _erase(self, numbers: Sequence[int], problems: Sequence[str] = ()) -> str | None:
        """A segment that fails does not keep the others from being erased."""
        problems = [*problems, *[problem for number in numbers if (problem := await self._eraser.erase(number))]]
        if numbers and await wait_uninterrupted(self._store.drive.sync()) != 0:
            problems.append(_UNRECORDED)
        self.failures += bool(problems)
        return next(iter(problems), None)

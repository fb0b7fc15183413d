"""The pool's purge log. It carries purges between the pool's processes, and takes in those of the slower tiers.

- A process adds no block while the pool has a rule that it has not applied, or that its slower tiers have yet to hear
  of. So once a rule's blocks have been removed, no put or promotion can bring one back.
- The pool outlives its processes. Each that opens it compares the other logs' histories with what the pool has had.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from itertools import groupby
from operator import attrgetter

from kvtier.errors import KVTierError
from kvtier.index.block_index import STORED
from kvtier.index.history import MissCause
from kvtier.policy.purge.coverage import covered_by
from kvtier.policy.purge.lineage import Lineage
from kvtier.policy.purge.rules import EVERYTHING, Target, TargetIndex
from kvtier.tiers.context import TierContext
from kvtier.tiers.host_pool.entries import PoolEntries
from kvtier.tiers.host_pool.file import PoolFile
from kvtier.tiers.host_pool.index import PoolIndex
from kvtier.tiers.host_pool.rules import RuleTable, Stamped
from kvtier.tiers.purge_log import Purge, PurgeHistory, PurgeLog

_TARGETS_AT_ONCE = 1024
_RETRY_S = 0.001

log = logging.getLogger("kvtier")


class PoolPurgeLog(PurgeLog):
    """One process's side of the pool's rules."""

    def __init__(self, file: PoolFile, entries: PoolEntries, blocks: PoolIndex, context: TierContext) -> None:
        self._file, self._entries, self._blocks = file, entries, blocks
        self._purger, self._stack = context.purger, context.stack
        self.table = RuleTable(file.tables)
        self.unrecorded: dict[Stamped, None] = {}
        """Purges that wait for the pool's lock, which a stuck process has."""
        self.is_cut_off = self.is_closed = False
        """It is cut off once another pool has taken the place of this one."""
        self._histories: dict[str, PurgeHistory] = {}  # as they were when the pool last took them in
        self._logs_seen = 0
        self._is_ahead = False  # whether a rule has been applied here that a slower log may still have as news

    @property
    def has_news(self) -> bool:
        if self.is_closed or self.is_cut_off:
            return False
        return self.table.has_news or self._file.was_replaced or self._logs_seen != len(self._stack.purge_logs)

    @property
    def allows_new_blocks(self) -> bool:
        """A rule covers only the blocks that came before it. So one that a prefetch added now would stay for good."""
        self._is_ahead = self._is_ahead and self._purger.due
        return not (self._is_ahead or self.table.has_news)

    def tick(self) -> None:
        """A server may have answered for the first time, or the lock may be free again."""
        if self.unrecorded or self._changed_histories():
            self._logs_seen = 0

    async def catch_up(self) -> None:
        if not self.has_news:
            return
        slower = [tier.blocks for tier in self._stack if tier not in self._stack.roles.memory]
        if self._file.was_replaced:
            await self._purger.remove([EVERYTHING], spare=slower)
            self.is_cut_off = True
            log.warning(
                "The pool at %s was replaced, and this process cannot hear of the new one's purges. It has no host "
                "tier until it is restarted.",
                self._file.directory,
            )
            return
        self._logs_seen = len(self._stack.purge_logs)
        await self._record([])
        self.table.read()
        rules, has_missed, self.table.has_missed = dict(self.table.unapplied), self.table.has_missed, False
        if has_missed:
            await self._purger.remove([EVERYTHING], spare=[*slower, self._blocks])
        if rules or self.unrecorded:
            stamps = dict(self.unrecorded.keys()) | {rule.target: rule.stamp for rule in rules.values() if rule.stamp}
            await self._purger.remove(stamps, spare=slower, stamps=stamps)
        if rules or has_missed:
            self._is_ahead = True
            self._blocks.compare_held()
            self._forget_lookups([EVERYTHING] if has_missed else [rule.target for rule in rules.values()])
        self.table.note_applied(rules)

    async def record(self, purge: Purge, pass_on: Callable[[Purge], Awaitable[None]]) -> None:
        """To apply a purge in this process records it, through `take_in`. The others get a turn between large parts."""
        for start in range(0, len(purge.targets), _TARGETS_AT_ONCE):
            await pass_on(purge._replace(targets=purge.targets[start : start + _TARGETS_AT_ONCE]))
        if self.unrecorded or (self.is_cut_off and not purge.is_applied):
            why = "it was replaced" if self.is_cut_off else "a process that is stopped or stuck has its lock"
            raise KVTierError(
                f"The purge could not be recorded in the pool at {self._file.directory}, because {why}. "
                "Other processes may still serve the blocks. Try again."
            )

    async def take_in(self, targets: Collection[Target], stamps: Mapping[Target, int]) -> None:
        """Record those of the purges that the pool has not had, and learn of every block that they may cover."""
        if not self.is_cut_off:
            await self._record([(target, stamps.get(target, 0)) for target in targets])
            self._blocks.follow()

    def covered(self, lineage: Lineage) -> list[int]:
        """Return the slots that the rules cover which have not been applied to the pool."""
        blocks, found = self._blocks, dict[int, None]()
        for last_serial, rules in groupby(self.table.outstanding, attrgetter("last_serial")):
            slots = covered_by(blocks, TargetIndex.of([rule.target for rule in rules]), lineage)
            found |= {slot: None for slot, own in zip(slots, blocks.serials(slots), strict=True) if own <= last_serial}
        if self.unrecorded:
            found |= dict.fromkeys(covered_by(blocks, TargetIndex.of([own for own, _ in self.unrecorded]), lineage))
        return list(found)

    def _forget_lookups(self, targets: Collection[Target]) -> None:
        """A remote tier hears of a purge with its next lookup. So it must not read what an earlier one found."""
        for tier in self._stack.roles.remote:
            slots = tier.covered(TargetIndex.of(targets), Lineage(self._stack.indexes()))
            tier.remove([slot for slot in slots if tier.blocks.state[slot] == STORED], MissCause.PURGED)

    async def _record(self, rules: list[Stamped]) -> None:
        table, histories = self.table, self._changed_histories()

        def missing() -> tuple[list[Stamped], list[bytes]]:
            missed = [rule for name, history in histories.items() for rule in table.missed(name, history)]
            sources = [source for name, history in histories.items() for source in table.new_sources(name, history)]
            return table.lacking(dict.fromkeys([*self.unrecorded, *rules, *missed])), sources

        while any(missing()):
            if self._entries.try_lock():
                with self._entries.locked():
                    table.append(*missing())
                break
            if self._entries.is_stuck:
                self.unrecorded = dict.fromkeys(missing()[0])
                return
            await asyncio.sleep(_RETRY_S)
        self.unrecorded = {}
        self._histories |= histories

    def _changed_histories(self) -> dict[str, PurgeHistory]:
        found = {name: own.history() for name, own in self._stack.purge_logs.items()}
        return {name: history for name, history in found.items() if history and history != self._histories.get(name)}

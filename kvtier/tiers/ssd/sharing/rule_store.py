"""The store's purge rules and its clock: two copies in the store's header, and a token on the board for changes.

- A change is made under a lock. Both copies are durable before the token tells the other processes.
- A rule's number, its *epoch*, never stands for two different rules.
- While the latest rules cannot be read, no record of the store is trusted.
"""

import asyncio
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from kvtier.io.drive import Command
from kvtier.io.health import MonitoredDrive
from kvtier.memory.buffers import aligned
from kvtier.policy.purge.rules import LogPosition, Rules, Target
from kvtier.runtime import clock
from kvtier.runtime.clock import AgeClock
from kvtier.runtime.waiting import Tasks, wait_uninterrupted
from kvtier.tiers.ssd.format.rule_pages import LAST_EPOCH, RulePages, decode_rules, encode_rules, latest, max_rules
from kvtier.tiers.ssd.format.superblock import (
    BOARD_ENTRY_BYTES,
    FIRST_EPOCH_LOCK,
    RULES_BYTES,
    RULES_LOCK,
    RULES_OFFSETS,
    Superblock,
)
from kvtier.tiers.ssd.sharing.board import ChangeBoard
from kvtier.tiers.ssd.sharing.locks import Locks

_POLL_S, _RETRY_S = 0.002, 1.0
_READS = 3
_READERS_TIMEOUT_S = 3.0  # an idle process reads the rules once a second


class FleetRules(Protocol):
    """A fleet's purges. Every process on a store hears of each, but only the first may record it.

    A second rule would also remove the blocks that were put after the first.
    """

    def is_recorded(self, pages: RulePages, target: Target) -> bool: ...

    def after(self, pages: RulePages, recorded: Sequence[Target]) -> RulePages:
        """Return the pages with the position in the fleet's log that they have reached."""


class RuleStore:
    """Reads and changes the rule pages of a store, and keeps the latest version that this process has read."""

    def __init__(
        self, drive: MonitoredDrive, layout: Superblock, locks: Locks, board: ChangeBoard, tasks: Tasks, ages: AgeClock
    ) -> None:
        self.pages = RulePages()
        self.missed = 0
        """How often the rules have changed, and could not be read."""
        self.was_overwritten = False
        """Whether the rules have gone back, as when a backup is copied over the store."""
        self.is_behind = False
        """Set while the store's other drives may have rules that this one lacks."""
        self.applied = 0
        """The number of the latest rule that this process has applied."""
        self.max_rules = max_rules(layout.version)
        self._drive, self._layout, self._locks, self._board = drive, layout, locks, board
        self._tasks, self._ages = tasks, ages
        self._seen = b""
        self._retry_s: float | None = None  # when to read again, or None while the latest rules are known
        self._loading: asyncio.Task[None] | None = None

    @property
    def rules(self) -> Rules:
        return self.pages.rules

    @property
    def is_known(self) -> bool:
        """False while there may be a rule that could not be read, or that only other drives have."""
        return self._retry_s is None and not self.is_behind

    @property
    def is_readable(self) -> bool:
        return self._retry_s is None

    @property
    def has_changed(self) -> bool:
        retry = self._retry_s is not None and clock.now_s() > self._retry_s
        return retry or self._board.read_rules_token() != self._seen

    async def follow(self) -> None:
        """Read the rules if they have changed."""
        while self.has_changed:
            self._loading = self._loading or self._tasks.spawn(self._load())
            await asyncio.shield(self._loading)

    def note_applied(self, epoch: int) -> None:
        """Show the others that this process has dropped what the rules up to this one cover, from every tier."""
        self._locks.share(FIRST_EPOCH_LOCK + epoch, True)
        if epoch != self.applied:
            self._locks.share(FIRST_EPOCH_LOCK + self.applied, False)
        self.applied = epoch

    def expressible(self, target: Target) -> Target:
        """Return the target as this store's format can hold it."""
        return target if self._layout.version > 1 else target.shortened()

    async def add(self, targets: Sequence[Target], *, is_local: bool, fleet: FleetRules | None = None) -> int | None:
        """Record as many of the leading targets as fit. More fit only after earlier rules have been erased.

        Return how many were recorded, once they are durable and announced, or None if that failed. A purge `is_local`
        if no fleet is told of it.
        """
        count, now_ns = 0, min(clock.wall_ns(), clock.LATEST_NS)

        def change(pages: RulePages) -> RulePages:
            nonlocal count
            leading = targets[: pages.rules.room(self.max_rules)]
            count = len(leading)
            if new := [self.expressible(t) for t in leading if fleet is None or not fleet.is_recorded(pages, t)]:
                pages = pages._replace(rules=pages.rules.with_rules(new, self.max_rules, now_ns, is_local=is_local))
            return fleet.after(pages, leading) if fleet and leading else pages

        return count if await self._update(change) else None

    async def copy_from(self, others: Sequence[Rules]) -> bool:
        """Record the rules of the store's other drives that this one lacks. Return whether it has them all now."""
        if self.rules.lacking(others) or self.rules.must_be_emptied(others, self.max_rules):
            if not await self._update(
                lambda pages: pages._replace(rules=pages.rules.caught_up(others, self.max_rules))
            ):
                return False
            await self.follow()
        return self.is_readable

    def invalidate(self) -> None:
        """Make the next `follow` read the rules, whatever the board says."""
        self._seen = b""

    def note_service_change(self) -> None:
        """Have unknown rules read as soon as the drive is back, since the tier is of no use until they are known."""
        if self._drive.in_service and not self.is_readable:
            self._retry_s = -math.inf

    async def note_erased(self, epoch: int) -> bool:
        def change(pages: RulePages) -> RulePages:
            return pages._replace(rules=replace(pages.rules, erased=max(pages.rules.erased, epoch)))

        return await self._update(change)

    async def note_position(self, fleet_id: bytes, position: LogPosition) -> bool:
        """Store how far a fleet's purges have been recorded here. Format 1 has no place for that."""
        is_known = self._layout.version == 1 or self.pages.positions.get(fleet_id) == position
        return is_known or await self._update(lambda pages: pages.with_position(fleet_id, position))

    async def note_time(self, ttl_cs: int) -> bool:
        """Store the present time, and this process's time to live if it has one."""

        def change(pages: RulePages) -> RulePages:
            pages.advance(self._ages)
            limits_cs = {pages.shortest_cs, pages.longest_cs, ttl_cs} - {0} or {0}
            return pages._replace(shortest_cs=min(limits_cs), longest_cs=max(limits_cs), anchor=self._ages.anchor())

        return await self._update(change)

    async def _load(self) -> None:
        try:
            token, found = self._board.read_rules_token(), None
            for _ in range(_READS):  # this takes no lock, so a slow read can meet each copy just as it is being written
                if (found := latest(copies := await self._read())) is not None:
                    self.was_overwritten |= None not in copies and not found.rules.follows(self.rules)
                    break
            if found is not None and found.sequence >= self.pages.sequence:
                self.pages = found
                found.advance(self._ages)
            self.missed += found is None and token != self._seen
            self._seen, self._retry_s = token, clock.now_s() + _RETRY_S if found is None else None
        finally:
            self._loading = None

    async def _update(self, change: Callable[[RulePages], RulePages]) -> bool:
        while not self._locks.try_lock(RULES_LOCK):
            await asyncio.sleep(_POLL_S)
        try:
            copies = await self._read()
            if (found := latest(copies)) is None or found.rules.epoch >= LAST_EPOCH:
                return False
            changed = change(found)
            if None in copies:  # the damaged copy may have held a half-finished change that some process has read
                changed = _past_a_lost_change(found, change)
            await self._wait_for_readers(found.rules.floor, changed.rules.floor)
            buffer = aligned(RULES_BYTES)
            buffer[:] = encode_rules(self._layout, changed := changed._replace(sequence=changed.sequence + 1))
            # After a kill or a failed sync, one copy may not be durable yet. A power cut could then tear both.
            if await wait_uninterrupted(self._drive.sync()):
                return False
            # Both copies are written, so that losing one revives nothing. The newest goes last, so that a power cut
            # leaves a good one.
            for offset in RULES_OFFSETS[:: -1 if copies[0] is found and copies[1] != found else 1]:
                await wait_uninterrupted(self._drive.write([command := Command.over(offset, buffer)], buffer))
                if await wait_uninterrupted(self._drive.sync()) or not command.complete:
                    return False
            kept = await self._read() == [decode_rules(self._layout, bytes(buffer))] * len(RULES_OFFSETS)
            return await self._board.post_rules_token(os.urandom(BOARD_ENTRY_BYTES)) and kept
        finally:
            self._locks.unlock(RULES_LOCK)

    async def _wait_for_readers(self, old_floor: int, floor: int) -> None:
        """Give running processes time to apply the rules that are about to be forgotten.

        A process that misses them has to check all of its blocks against the store, and is not waited for again.
        """
        deadline_s = clock.now_s() + _READERS_TIMEOUT_S
        while self._locks.any_elsewhere(FIRST_EPOCH_LOCK + old_floor, FIRST_EPOCH_LOCK + floor):
            if clock.now_s() > deadline_s:
                return
            await asyncio.sleep(_POLL_S)

    async def _read(self) -> list[RulePages | None]:
        copies = [aligned(RULES_BYTES) for _ in RULES_OFFSETS]
        commands = [Command.over(offset, copy) for offset, copy in zip(RULES_OFFSETS, copies, strict=True)]
        await self._drive.unless_hung(self._drive.read(commands, copies))
        pairs = zip(copies, commands, strict=True)
        return [decode_rules(self._layout, bytes(copy)) if command.complete else None for copy, command in pairs]


def _past_a_lost_change(found: RulePages, change: Callable[[RulePages], RulePages]) -> RulePages:
    """Apply a change after skipping a sequence number and an epoch, so that neither stands for two changes."""
    rules = found.rules
    skipped = replace(rules, epoch=rules.epoch + 1, erased=rules.erased + (rules.erased == rules.epoch))
    return change(found._replace(sequence=found.sequence + 1, rules=skipped))

"""Keeping a store's drives in step as they come, fail and return.

Every drive has its own copy of the purge rules, and a rule is known on all of them by its target and its time. A drive
is in step while it has every rule that any other has. So a purge reaches a drive that was away before that drive's
blocks are read again, and a process that lists only some of the drives still hears of every purge.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from kvtier.errors import StoreUnavailable
from kvtier.memory.staging import Staging
from kvtier.policy.purge.rules import Rules
from kvtier.runtime import clock
from kvtier.runtime.shutdown import start_task
from kvtier.runtime.waiting import log_task_failure
from kvtier.tiers.context import TierContext, drive_staging
from kvtier.tiers.purge_log import PurgeLog
from kvtier.tiers.ssd import capacities
from kvtier.tiers.ssd.attachment import Attacher
from kvtier.tiers.ssd.member import Member
from kvtier.tiers.ssd.tier import SsdTier

_COPY_TIMEOUT_S = 5.0  # for a rule to reach a drive that is in step. No call starts meanwhile
_IDLE_TIMEOUT_S, _POLL_S, _STUCK_POLL_S = 1.0, 0.005, 0.05

log = logging.getLogger("kvtier")


class Roster:
    """The members of one cache's store, and the tier over those that are open."""

    def __init__(
        self, context: TierContext, purge_log: PurgeLog, apply_up_to: Callable[[Member, int], Awaitable[None]]
    ) -> None:
        assert context.settings.ssd is not None
        self._context, self._ssd, self._purge_log = context, context.settings.ssd, purge_log
        self.members = [Member(own, context.settings.transfer) for own in self._ssd.drives()]
        self._attacher = Attacher(context, self.members, self._note_service_change, apply_up_to)
        self.tier = SsdTier(self.members, self._attacher.index, self._new_staging(), purge_log, self._tick)
        self._is_open = False
        self._recovering: asyncio.Task[None] | None = None
        self._said: dict[Member, str] = {}  # the latest problem of each that was logged

    async def open(self) -> None:
        """Open all drives that can be opened, and read their indexes. The caller closes the tier if this fails."""
        await self._attacher.attach(self.members, at_open=True)
        problems = [member.problem for member in self.members if member.problem]
        mistakes = [problem for problem in problems if not isinstance(problem, StoreUnavailable)]
        if mistakes or (self._ssd.required and len(problems) == len(self.members)):
            raise (mistakes or problems)[0]
        await self._prepare(self.members)
        for member in [member for member in self.members if member.may_join]:
            self.join(member, 0)
        await asyncio.gather(*(start_task(self.wait_until_loaded(member)) for member in self.members))
        await self.tier.index.order_by_age()
        await self.tier.index.drop_broken_chunks()
        # A hung drive may have delayed a cancel, which must be raised while the tier gets closed.
        await asyncio.sleep(0)
        self._is_open = True
        sizes = {member.path: member.store.layout.capacity_bytes for member in self.members if member.store}
        if not problems and (difference := capacities.difference(self._ssd.capacity, sizes)):
            log.warning(difference)

    def in_step(self) -> list[Member]:
        return [member for member in self.members if member.is_in_step]

    async def wait_until_loaded(self, member: Member) -> None:
        """Wait until a member's blocks are in the index, unless it hangs and the cache can do without it."""
        if member.store is None or (busy := member.busy) is None:
            return
        await (member.store.drive.unless_hung(busy) if self._attacher.is_tolerant else asyncio.wait([busy]))
        if busy.done() and not busy.cancelled():
            busy.result()

    def recover(self) -> asyncio.Task[None]:
        """Start to open the absent members, and to bring those that are behind up to date."""
        if self._recovering is None or self._recovering.done():
            self._recovering = self._context.tasks.spawn(self._recover())
        return self._recovering

    async def share_rules(self) -> bool:
        """Give the members that are in step, or may join, each other's rules. Those that do not get them fall behind.

        Return whether one that was in step has missed rules which nobody remembers.
        """
        has_missed = False

        def sharing() -> dict[Member, Rules]:
            taking_part = (own for own in self.members if own.is_in_step or own.may_join)
            return {own: own.store.rule_store.rules for own in taking_part if own.store}

        async def copy_to(member: Member) -> None:
            nonlocal has_missed
            assert member.store is not None
            store, others = member.store, self._rules_of_others(member)
            rule_store = store.rule_store
            if member.is_in_step and rule_store.rules.must_be_emptied(others, rule_store.max_rules):
                has_missed |= any(other.floor_ns > rule_store.rules.latest_ns for other in others)
            elif not rule_store.rules.lacking(others) or await store.unless_hung(
                rule_store.copy_from(others), _COPY_TIMEOUT_S
            ):
                return
            self._fall_behind(member, "a purge could not be recorded on it")

        # A purge may record a rule while others are being copied, so this goes on until a round changes nothing.
        epochs: dict[Member, int] = {}
        while len(self.members) > 1 and epochs != (epochs := {own: rules.epoch for own, rules in sharing().items()}):
            await asyncio.gather(*map(start_task, map(copy_to, epochs)))
        return has_missed

    def join(self, member: Member, tier_epoch: int) -> None:
        """Put a member in step. Its rules must have been shared and applied."""
        assert member.store is not None
        rule_store = member.store.rule_store
        member.may_join = rule_store.is_behind = False
        member.epoch, member.missed = rule_store.rules.epoch, rule_store.missed
        member.note_applied(tier_epoch, has_joined=True)
        self.tier.note_members()
        member.busy = member.store.spawn(member.store.load(self._context.namespaces))
        if self._is_open:
            member.busy.add_done_callback(log_task_failure)
            self._said.pop(member, None)
            log.warning("The SSD is back in service, on the store that is now at %s.", member.path)
        self._note_service_change()

    async def detach(self, member: Member) -> None:
        """Close a member whose files have gone, which gives their room back to the disk. All that it held is lost."""
        store, blocks = member.store, self.tier.blocks
        assert store is not None
        store.drive.retire("its files were removed or replaced, and it is used again once a store is there")
        self._fall_behind(member, None)
        transfers = set(member.transfers)

        def is_idle() -> bool:
            return all(own.done() for own in transfers) if len(self.members) > 1 else not blocks.pin_count

        async def close() -> None:
            # To close a drive ends the wait for its commands, and their memory would be reused while it has them.
            while not store.drive.is_idle:
                await asyncio.sleep(_STUCK_POLL_S)
            deadline_s = clock.now_s() + _IDLE_TIMEOUT_S
            while not is_idle() and clock.now_s() < deadline_s:
                await asyncio.sleep(_POLL_S)
            await store.tailer.unload()
            await store.close(idle=is_idle())
            member.leaving.remove(store)

        member.leaving.append(store)
        await store.tailer.unload()
        await asyncio.wait([self._context.tasks.spawn(close())], timeout=_IDLE_TIMEOUT_S)
        member.earlier["outages"] += store.drive.outages
        member.earlier["losses"] += store.losses
        member.note_removed()
        member.problem = StoreUnavailable("Its files were removed or replaced.")

    def _tick(self) -> None:
        self._note_service_change()
        for member in self.members:
            # A write that was stuck may have ended since the member fell behind.
            if member.store and not member.is_in_step and member.store.extents.live_bytes:
                self._unload(member)
        if not all(member.is_in_step for member in self.members):
            self.recover()

    async def _recover(self) -> None:
        await self._attacher.attach([member for member in self.members if member.store is None])
        await self._prepare([member for member in self.members if not member.is_in_step])
        self._context.purger.tick()

    async def _prepare(self, members: Sequence[Member]) -> None:
        """Bring these members as far as `may_join`, where that is possible. Calls go on meanwhile."""
        if self.tier.index is not self._attacher.index:
            old = self.tier
            self.tier = SsdTier(self.members, self._attacher.index, self._staging(), self._purge_log, self._tick)
            self.tier.blocks.counters = old.blocks.counters
            if self._is_open:
                self._context.stack.replace(old, self.tier)
        await asyncio.gather(*(start_task(self._catch_up(member)) for member in members))

    async def _catch_up(self, member: Member) -> None:
        if (store := member.store) is None:
            if self._said.get(member) != (problem := str(member.problem)):
                self._said[member] = problem
                log.warning("The cache goes on without %s, and keeps trying it. %s", member.path, problem)
        elif store.drive.in_service and (member.busy is None or member.busy.done()):
            await store.rule_store.follow()
            has_rules = await store.unless_hung(store.rule_store.copy_from(self._rules_of_others(member)))
            member.may_join = bool(has_rules) and member.store is store and not member.is_in_step

    def _new_staging(self) -> Staging:
        return Staging(drive_staging(self._context.settings))

    def _staging(self) -> Staging:
        assert self.tier.staging is not None
        return self.tier.staging

    def _rules_of_others(self, member: Member) -> list[Rules]:
        return [own.store.rule_store.rules for own in self.members if own.store and own is not member]

    def _note_service_change(self) -> None:
        """The last drive stays in step when it fails, so that nothing need be read again when it is back."""
        in_step = self.in_step()
        failed = [member for member in in_step if member.store and not member.store.in_service]
        for member in failed if len(failed) < len(in_step) else ():
            self._fall_behind(member, None)
        self._context.on_service_change()

    def _fall_behind(self, member: Member, why: str | None) -> None:
        store, was_in_step, member.may_join = member.store, member.is_in_step, False
        if store is None or not was_in_step:
            return
        store.rule_store.is_behind = True
        member.earlier["losses"] += 1
        self.tier.note_members()
        for transfer in member.transfers:
            transfer.cancel()
        if member.transfers:
            store.spawn(self._give_up_on_stuck(dict(member.transfers))).add_done_callback(log_task_failure)
        # A short read is no part of a batch, and shows only on the link.
        holds_staging = member.transfers or (self.members[1:] and member.links.read.link.in_flight_bytes)
        if holds_staging and not store.drive.in_service and not store.drive.is_idle:
            self.tier.staging = (
                self._new_staging()
            )  # the stuck reads and writes keep theirs, and the other drives need some
        self._unload(member)
        if why is not None:
            log.warning("The cache goes on without %s for now, because %s.", member.path, why)

    async def _give_up_on_stuck(self, transfers: Mapping[asyncio.Task[None], asyncio.Task[Any] | None]) -> None:
        """A batch that waits for one hung drive would keep its blocks from being stored on, or read from, the rest."""
        for transfer in (await asyncio.wait(transfers, timeout=_STUCK_POLL_S))[1]:
            if batch := transfers[transfer]:
                self._context.on_stuck(batch)

    def _unload(self, member: Member) -> None:
        async def unload(loading: asyncio.Task[None] | None) -> None:
            assert store is not None
            await store.tailer.unload()
            if loading is not None:  # it adds nothing any more, but must end before the next one begins
                await asyncio.wait([loading])

        if (store := member.store) is not None and (
            member.busy is None or member.busy.done() or store.extents.live_bytes
        ):
            member.busy = store.spawn(unload(member.busy))
            member.busy.add_done_callback(log_task_failure)

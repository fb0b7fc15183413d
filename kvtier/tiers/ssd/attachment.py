"""Opening the drives of `ssd.path`, at the start and whenever one that was absent may be back.

A drive that is absent, damaged or hung is left out and tried again. Any other problem, such as a wrong key, is a
mistake in the settings, and stops the cache from opening.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from kvtier.errors import KVTierError, StoreUnavailable
from kvtier.policy.reclaim import live_capacity_bytes
from kvtier.runtime.shutdown import start_task
from kvtier.runtime.workers import run_alone
from kvtier.tiers.context import TierContext, shares
from kvtier.tiers.ssd import capacities
from kvtier.tiers.ssd.format.superblock import FORMAT
from kvtier.tiers.ssd.index.store_index import StoreIndex
from kvtier.tiers.ssd.member import Member
from kvtier.tiers.ssd.open_store import OpenStore, StoreContext
from kvtier.tiers.ssd.store.files import StoreFiles

T = TypeVar("T")


class Attacher:
    """Opens the stores of absent members, as far as their purge rules. They are then behind."""

    def __init__(
        self,
        context: TierContext,
        members: Sequence[Member],
        on_service_change: Callable[[], None],
        apply_up_to: Callable[[Member, int], Awaitable[None]],
    ) -> None:
        assert context.settings.ssd is not None
        self._context, self._ssd, self._members = context, context.settings.ssd, members
        self._on_service_change, self._apply_up_to = on_service_change, apply_up_to
        self._compression = context.new_compression([member.links for member in members])
        self.is_tolerant = len(members) > 1 or not self._ssd.required
        """Whether the cache can do without a drive."""
        self.index = self._new_index([])
        """It is replaced when a drive opens and no other is open, since that may have any size."""
        self._running: dict[Member, asyncio.Future[Any]] = {}  # blocking calls that have not ended in time

    async def attach(self, members: Sequence[Member], *, at_open: bool = False) -> None:
        """Try to open these members. Each that stays absent gets its `problem`."""
        for member in members:
            member.note_attempt()
        members = [member for member in members if member not in self._running]
        opened = await self._open_files(members, at_open)
        if opened and not any(member.store for member in self._members):
            self.index = self._new_index(list(opened.values()))
        await asyncio.gather(*(start_task(self._open_store(member, files)) for member, files in opened.items()))

    async def _open_files(self, members: Sequence[Member], at_open: bool) -> dict[Member, StoreFiles]:
        """Open the stores that are there, and then make the others with what is left of the capacity."""
        opened: dict[Member, StoreFiles] = {}

        async def open_one(member: Member, capacity_bytes: int | None) -> None:
            settings = member.settings.model_copy(update={"capacity": capacity_bytes})
            if files := await self._blocking(member, partial(StoreFiles.open, settings)):
                opened[member] = files

        async def open_unless_new(member: Member) -> None:
            if await self._blocking(member, partial(capacities.is_new, member.path)) and self._may_create(member):
                new.append(member)
            elif member not in self._running:
                await open_one(member, None)

        new: list[Member] = []
        try:
            await asyncio.gather(*(start_task(open_unless_new(member)) for member in members))
            existing = [own.layout.capacity_bytes for own in opened.values()]
            existing += [store.layout.capacity_bytes for store in self._stores()]
            is_first_open = at_open and self._ssd.required and not existing
            unmounted = capacities.unmounted([member.path for member in new], is_first_open=is_first_open)
            for member in [member for member in new if member.path in unmounted]:
                new.remove(member)
                member.problem = unmounted[member.path]
            if new and self._ssd.capacity:
                absent, paths = len(self._members) - len(existing) - len(new), [member.path for member in new]
                sizes = await run_alone(capacities.for_new_drives, self._ssd.capacity, existing, paths, absent)
                await asyncio.gather(*map(start_task, map(open_one, new, sizes)))
        except BaseException:
            for files in opened.values():
                files.close(idle=True)
            raise
        return opened

    async def _open_store(self, member: Member, files: StoreFiles) -> None:
        context, store = self._context, None
        own = StoreContext(
            context.settings,
            context.copier,
            self._compression,
            context.ages,
            self._on_service_change,
            partial(self._apply_up_to, member),
            context.names,
        )
        try:
            self._check_beside_others(member, files)
            store = OpenStore(member.settings, files, self.index, member.links, own, self._budget_share(files))
            await store.read_rules()
        except BaseException as error:
            if store is None:
                files.close(idle=True)
            else:
                self.index.maps.remove(store.extents)
                await store.close(idle=False)
            if not isinstance(error, KVTierError):
                raise
            member.problem = error
            return
        member.store, member.problem, member.may_create = store, None, False

    async def _blocking(self, member: Member, call: Callable[[], T]) -> T | None:
        """Run a call on a member's files. Return None if it fails, or hangs where the cache can do without it."""
        work = run_alone(call)
        try:
            await asyncio.wait([work], timeout=self._context.settings.transfer.timeout if self.is_tolerant else None)
        finally:
            if not work.done():
                self._running[member] = work
                work.add_done_callback(partial(self._discard_late, member))
        if not work.done():
            member.problem = StoreUnavailable(f"{member.path} does not answer.")
        elif isinstance(error := work.exception(), KVTierError):
            member.problem = error
        else:
            return work.result()
        return None

    def _discard_late(self, member: Member, work: asyncio.Future[Any]) -> None:
        del self._running[member]
        if not (work.cancelled() or work.exception()) and isinstance(files := work.result(), StoreFiles):
            files.close(idle=True)

    def _check_beside_others(self, member: Member, files: StoreFiles) -> None:
        if len(self._members) > 1 and files.layout.version < FORMAT:
            raise KVTierError(
                f"The store at {member.path} is in format 1, and other processes have it open. Those would not "
                "pass their purges on to other drives. Name it alone in ssd.path until they have stopped."
            )
        if twin := next((m for m in self._members if m.store_id == files.layout.store_id and m is not member), None):
            raise KVTierError(f"ssd.path names one store twice, or a copy of it: {twin.path} and {member.path}.")
        member.store_id = files.layout.store_id

    def _may_create(self, member: Member) -> bool:
        return member.may_create and self._ssd.capacity is not None

    def _stores(self) -> list[OpenStore]:
        return [member.store for member in self._members if member.store]

    def _budget_share(self, files: StoreFiles) -> float:
        """Return a drive's part of the write budget, which is its part of the store."""
        return min(live_capacity_bytes(files.layout.segments, files.layout.segment_bytes) / self.index.planned_bytes, 1)

    def _new_index(self, opened: Sequence[StoreFiles]) -> StoreIndex:
        index = StoreIndex([files.layout for files in opened], self._context.settings.eviction, len(self._members))
        index.blocks.set_quotas(shares(self._context.settings))
        return index

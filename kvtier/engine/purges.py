"""Carrying out purges, this process's own and those of the others on its store."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from kvtier.devices import clock
from kvtier.devices.waiting import Tasks
from kvtier.errors import KVTierError
from kvtier.policy.purge import EVERYTHING, Target, covered_by
from kvtier.tiers.base import Tier
from kvtier.tiers.ssd.rulebook import Rulebook

_SLICE = 512  # blocks between two turns of the event loop
_CALLS_PATIENCE_S = 0.1

StopCalls = Callable[[Target], list[asyncio.Future[None]]]


class Purges:
    """No call starts while a purge is `due`."""

    def __init__(self, tiers: Sequence[Tier], tasks: Tasks) -> None:
        self.epoch = 0
        """The latest rule that has been carried out here."""
        self.stop_calls: StopCalls = lambda _: []
        """Ends the running calls that a purge covers, and returns what tells that they have."""
        self._tiers, self._tasks = tiers, tasks
        self._rulebook: Rulebook | None = None
        self._own: list[Target] = []
        self._obeying: asyncio.Task[None] | None = None

    def follow(self, rulebook: Rulebook) -> None:
        self._rulebook, self.epoch = rulebook, rulebook.rules.epoch

    @property
    def due(self) -> bool:
        return bool(self._obeying or self._own or (self._rulebook and self._rulebook.has_changed))

    async def obey(self) -> None:
        while self.due:
            self._obeying = self._obeying or self._tasks.spawn(self._obey())
            await asyncio.shield(self._obeying)

    async def purge(self, target: Target, timeout_s: float | None) -> None:
        recorded, began_s = self._rulebook is None, clock.now_s()
        if self._rulebook is not None:
            adding = self._tasks.spawn(self._rulebook.add(target))
            await asyncio.wait([adding], timeout=timeout_s)
            recorded = adding.done() and not adding.cancelled() and adding.result()
        if self._rulebook is None or not recorded:
            self._own.append(target)
        with suppress(TimeoutError):  # a drive that hangs. Every later call waits for the same
            left_s = None if timeout_s is None else max(began_s + timeout_s - clock.now_s(), 0)
            async with asyncio.timeout(left_s):
                await self.obey()
        if not recorded:
            raise KVTierError(
                "The purge could not be recorded in the store, because its drive failed or did not answer in time. "
                "This process has dropped the blocks, but others may still serve them. Try again."
            )

    async def _obey(self) -> None:
        try:
            targets, self._own, epoch = self._own, [], self.epoch
            if (rulebook := self._rulebook) is not None and rulebook.has_changed:
                readable = await rulebook.load()
                targets += rulebook.rules.since(epoch) if readable else [EVERYTHING]
                epoch = rulebook.rules.epoch
            for target in targets:
                if ending := self.stop_calls(target):  # one that waits for a hung drive plans nothing more
                    await asyncio.wait(ending, timeout=_CALLS_PATIENCE_S)
                await self._drop(target)
            self.epoch = epoch
        finally:
            self._obeying = None

    async def _drop(self, target: Target) -> None:
        """A prefetch may carry blocks up meanwhile, so this goes on until none is left anywhere."""
        while found := [(tier, slots) for tier in self._tiers if (slots := covered_by(tier.blocks, target))]:
            for tier, slots in reversed(found):
                for start in range(0, len(slots), _SLICE):
                    tier.purge(covered_by(tier.blocks, target, slots[start : start + _SLICE]))
                    await asyncio.sleep(0)

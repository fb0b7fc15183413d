"""Following the store at `ssd.path`, whose files may be removed or replaced while the cache is open.

Purges go to whichever store is at that path. So a cache must either use that store, or hold nothing from before it.
A cache never makes the store again, since its drive may be gone too. It joins one that another process has made.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from kvtier.errors import KVTierError
from kvtier.policy.purge.rules import EVERYTHING
from kvtier.runtime import clock
from kvtier.settings import Settings
from kvtier.tiers.context import TierContext
from kvtier.tiers.ssd.tier import SsdTier

_RETRY_S = 1.0
_IDLE_TIMEOUT_S, _POLL_S = 1.0, 0.005

log = logging.getLogger("kvtier")


class Reattacher:
    """Closes an SSD tier whose store has gone, and opens a new tier when a store is back."""

    def __init__(self, context: TierContext, open_store: Callable[[Settings], Awaitable[SsdTier]]) -> None:
        self._settings, self._stack, self._purger = context.settings, context.stack, context.purger
        self._namespaces, self._open_store = context.namespaces, open_store
        self._retry_s, self._problem = 0.0, ""

    async def follow(self, ssd: SsdTier) -> SsdTier:
        """Deal with a change of the tier's `paths`, while no call can start. Return the tier to use from now on."""
        assert ssd.store.paths is not None
        if not ssd.store.paths.store_has_changed and await ssd.store.reopen_board():
            return ssd
        exists = ssd.store.paths.store_exists
        await self._purger.remove([EVERYTHING])
        if not ssd.is_removed:
            await self._detach(ssd)
        current = await self._attach(ssd) if exists and clock.now_s() >= self._retry_s else ssd
        ssd.store.paths.expect_nothing()
        return current

    async def _detach(self, ssd: SsdTier) -> None:
        """Close the tier, which gives the removed file's room back to the disk."""
        ssd.note_removed()
        deadline_s = clock.now_s() + _IDLE_TIMEOUT_S
        while ssd.blocks.pin_count and clock.now_s() < deadline_s:
            await asyncio.sleep(_POLL_S)
        await ssd.close(idle=not ssd.blocks.pin_count)

    async def _attach(self, old: SsdTier) -> SsdTier:
        settings, known_namespaces = self._settings, len(self._namespaces)
        assert settings.ssd is not None and old.store.paths is not None
        as_it_is = settings.ssd.model_copy(update={"path": old.store.paths.store_path.parent, "capacity": None})
        try:
            new = await self._open_store(settings.model_copy(update={"ssd": as_it_is}))
        except KVTierError as error:
            if str(error) != self._problem:
                log.warning("Nothing is kept, since the purges of the new store at ssd.path cannot be heard. %s", error)
            self._retry_s, self._problem = clock.now_s() + _RETRY_S, str(error)
            return old
        new.take_over_counters(old)
        for namespace in self._namespaces[known_namespaces:]:
            new.add_namespace(namespace)
        self._stack.replace(old, new)
        log.warning("The SSD is back in service, on the store that is now at %s.", as_it_is.path)
        return new

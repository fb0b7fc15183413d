"""Following a store whose files are removed or replaced while the cache is open."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from kvtier.engine import opening
from kvtier.engine.parts import Parts
from kvtier.errors import KVTierError
from kvtier.runtime import clock
from kvtier.tiers.ssd.tier import SsdTier

_RETRY_S = 1.0
_IDLE_TIMEOUT_S, _POLL_S = 1.0, 0.005

log = logging.getLogger("kvtier")


class Reattacher:
    """Purges go to whatever store is at `ssd.path`, so a cache must be on that one, or hold nothing from before it.

    A cache never makes the store again, since its drive may be gone too. It joins one that another process has made.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._retry_s, self._problem = 0.0, ""

    async def run(self, ssd: SsdTier, drop_everything: Callable[[], Awaitable[None]]) -> None:
        """Call it when the tier's `paths` have changed, while no call can start."""
        assert ssd.paths is not None
        if not ssd.paths.store_has_changed and await ssd.reopen_board():
            return
        exists = ssd.paths.store_exists
        await drop_everything()
        if not ssd.is_removed:
            await self._detach(ssd)
        if exists and clock.now_s() >= self._retry_s:
            await self._attach(ssd)
        ssd.paths.expect_nothing()

    async def _detach(self, ssd: SsdTier) -> None:
        """Closing the tier gives the disk its room back."""
        parts = self._parts
        ssd.note_removed()
        parts.expiry.store = None
        if parts.purges.fleet is not None:
            parts.purges.fleet.use_store(None)
        deadline_s = clock.now_s() + _IDLE_TIMEOUT_S
        while ssd.blocks.pin_count and clock.now_s() < deadline_s:
            await asyncio.sleep(_POLL_S)
        await ssd.close(idle=not ssd.blocks.pin_count)

    async def _attach(self, old: SsdTier) -> None:
        parts, settings = self._parts, self._parts.settings
        assert settings.ssd is not None and old.paths is not None
        as_it_is = settings.ssd.model_copy(update={"path": old.paths.store_path.parent, "capacity": None})
        try:
            new = await opening.open_store(parts, settings.model_copy(update={"ssd": as_it_is}))
        except KVTierError as error:
            if str(error) != self._problem:
                log.warning("Nothing is kept, since the purges of the new store at ssd.path cannot be heard. %s", error)
            self._retry_s, self._problem = clock.now_s() + _RETRY_S, str(error)
            return
        new.take_over_counters(old)
        parts.tiers[parts.tiers.index(old)] = new
        parts.reading.pop(old.name, None)  # by the old tier's slots
        opening.connect_store(parts, new)
        if parts.purges.fleet is not None:
            parts.purges.fleet.use_store(new)
        log.warning("The SSD is back in service, on the store that is now at %s.", as_it_is.path)

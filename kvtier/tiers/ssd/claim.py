"""Keeping everything else off a device while a store on it is open.

The kernel gives a block device to one exclusive opener, and then refuses to mount or format it. One of the store's
processes is that opener, and holds a lock to tell the others so. A process that is refused and sees no such lock is
up against a stranger: a filesystem, or a kvtier whose locks are on another node, as a container's may be.
"""

import asyncio
import errno
import io
import logging
import os
import time
from pathlib import Path

from kvtier.devices.workers import run_alone
from kvtier.tiers.ssd.format import CLAIM_LOCK
from kvtier.tiers.ssd.sharing import is_locked_elsewhere, try_lock

_PATIENCE_S, _POLL_S = 1.0, 0.02  # an opener takes the device just before the lock, and gives it up just after
_WATCH_S = 0.25

log = logging.getLogger("kvtier")


def open_exclusively(node: Path) -> io.FileIO | None:
    try:
        return io.FileIO(os.open(node, os.O_RDWR | os.O_EXCL), "r+")
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
    return None


class Claim:
    def __init__(self, node: Path, store: io.FileIO) -> None:
        self.lost = False
        self._node, self._store = node, store
        self._held: io.FileIO | None = None

    def take(self) -> bool:
        """Return whether the device is now held, by this process or another of the store's. This blocks."""
        deadline_s = time.monotonic() + _PATIENCE_S
        while not is_locked_elsewhere(self._store, CLAIM_LOCK):
            if held := open_exclusively(self._node):
                self._held = held
                return try_lock(held, CLAIM_LOCK)
            if time.monotonic() > deadline_s:
                return False
            time.sleep(_POLL_S)
        return True

    async def watch(self) -> None:
        """Take over when the holder leaves."""
        while self._held is None and not self.lost:
            await asyncio.sleep(_WATCH_S)
            try:
                self.lost = not is_locked_elsewhere(self._store, CLAIM_LOCK) and not await run_alone(self.take)
            except OSError:
                continue  # the device is away, for strangers too
        if self.lost:
            log.warning("Something else has taken %s, so this cache writes to it no more.", self._node)

    def close(self) -> None:
        if self._held is not None:
            self._held.close()

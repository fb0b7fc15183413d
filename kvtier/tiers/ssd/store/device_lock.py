"""Keeping other programs off a device while a store on it is open.

The kernel gives a block device to one exclusive opener, and then refuses to mount or format it. One of the store's
processes is that opener, and takes a byte lock to tell the others so. If the device is busy and there is no such lock,
its holder is foreign: a filesystem, or a kvtier whose locks are on another device node, as in a container.

When the holder exits, the device is unprotected for a moment. So no process writes until another has opened the device
exclusively, and has checked that the store is still there.
"""

import asyncio
import errno
import io
import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from kvtier.errors import KVTierError
from kvtier.io.drive import Command, Drive
from kvtier.runtime.forks import open_private
from kvtier.runtime.shutdown import start_task
from kvtier.runtime.workers import run_alone
from kvtier.tiers.ssd.format.superblock import DEVICE_LOCK, TAKING_LOCK
from kvtier.tiers.ssd.sharing.locks import is_locked_elsewhere, try_lock

# How long to wait for a holder's byte lock, which it takes after the device and drops before it.
_TIMEOUT_S, _POLL_S = 1.0, 0.02
_WATCH_S = 0.25

log = logging.getLogger("kvtier")


def open_exclusively(node: Path) -> io.FileIO | None:
    try:
        return open_private(node, os.O_RDWR | os.O_EXCL)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
    return None


class DeviceLock:
    """The exclusive open of a device, which any one of the store's processes holds on behalf of all."""

    def __init__(self, node: Path, store: io.FileIO, verify: Callable[[], object]) -> None:
        """`verify` raises KVTierError unless the device holds the store, and nothing else."""
        self._node, self._store, self._verify = node, store, verify
        self._held: io.FileIO | None = None
        self._lost = False
        self._regaining: asyncio.Future[None] | None = None

    @property
    def is_held(self) -> bool:
        """Whether this process, or another that uses the store, holds the device."""
        if self._lost or self._store.closed:
            return False
        return self._held is not None or is_locked_elsewhere(self._store, DEVICE_LOCK)

    def take(self) -> None:
        """Make sure that one of the store's processes holds the device. This blocks."""
        deadline_s = time.monotonic() + _TIMEOUT_S
        while not self.is_held:
            with ExitStack() as undo:
                if held := open_exclusively(self._node):
                    try_lock(undo.enter_context(held), TAKING_LOCK)
                    self._verify()
                    try_lock(held, DEVICE_LOCK)
                    self._held = held
                    undo.pop_all()
                    return
            if is_locked_elsewhere(self._store, TAKING_LOCK):
                deadline_s = time.monotonic() + _TIMEOUT_S
            elif time.monotonic() > deadline_s:
                raise KVTierError(
                    f"{self._node} is held by another program. If that is kvtier in another container, give both "
                    "the same device nodes by a bind mount, so that they see each other's locks."
                )
            time.sleep(_POLL_S)

    async def regain(self) -> bool:
        """Take the device over if its holder has left. Return whether it is held."""
        if not (self.is_held or self._lost):
            if self._regaining is None or self._regaining.done():
                self._regaining = run_alone(self._take_over)
            await asyncio.shield(self._regaining)
        return self.is_held

    async def watch(self) -> None:
        while self._held is None and not self._lost:
            await asyncio.sleep(_WATCH_S)
            await self.regain()

    def close(self) -> None:
        self._lost = True
        if self._held is not None:
            self._held.close()

    def _take_over(self) -> None:
        try:
            self.take()
        except KVTierError as error:
            if not self._lost:
                log.warning("Something else has taken the device, so this cache writes to it no more. %s", error)
            self._lost = True
        except (OSError, ValueError):
            pass  # the device is unplugged, so no other program has it either, or the store was closed meanwhile
        if self._lost:
            self.close()


class LockedDrive:
    """A device's drive, which writes and discards only while the `DeviceLock` is held."""

    def __init__(self, drive: Drive, lock: DeviceLock) -> None:
        self.read, self.sync, self.close = drive.read, drive.sync, drive.close
        self._drive, self._lock = drive, lock

    def write(self, commands: list[Command], keep: object) -> asyncio.Future[None]:
        return self._change(commands, partial(self._drive.write, commands, keep))

    def discard(self, commands: list[Command]) -> asyncio.Future[None]:
        return self._change(commands, partial(self._drive.discard, commands))

    def _change(self, commands: list[Command], issue: Callable[[], asyncio.Future[None]]) -> asyncio.Future[None]:
        async def once_held() -> None:
            if await self._lock.regain():
                return await issue()
            for command in commands:
                command.errno = errno.EBUSY
            return None

        return issue() if self._lock.is_held else start_task(once_held())

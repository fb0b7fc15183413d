"""The path from a process to its store's drive: the kind of I/O, and the placement hints that go with each write."""

import logging
from typing import Any

from kvtier.placement.base import Streams
from kvtier.settings import DriveSettings, WorkerSettings
from kvtier.tiers.ssd.format.superblock import RECLAIM_STREAM
from kvtier.tiers.ssd.log.handles import FdpHandles, HandleAllocator, NoHandles
from kvtier.tiers.ssd.sharing.locks import Locks
from kvtier.tiers.ssd.store import access, hints
from kvtier.tiers.ssd.store.device_lock import LockedDrive
from kvtier.tiers.ssd.store.files import StoreFiles

log = logging.getLogger("kvtier")


class IoPath:
    """A store's drive, opened in the best way that works here, with the handles and the streams that this allows."""

    def __init__(self, settings: DriveSettings, worker: WorkerSettings, files: StoreFiles, locks: Locks) -> None:
        self._settings, self._files = settings, files
        self.drive, self.access = access.open_drive(files.store, files.why_buffered, settings.io, files.device)
        if files.device:
            self.drive = LockedDrive(self.drive, files.device.lock)
            self._hints = hints.on_device(settings, self.access.io, files.layout, files.device)
        else:
            self._hints = hints.on_file(settings)
        self.handles = self._choose_handles(locks)
        self.streams = Streams(self.handles.streams, worker.rank, worker.count)

    def warn_of_fallbacks(self) -> None:
        settings, files = self._settings, self._files
        if self.access.fallback:
            how, way = "direct" if self.access.direct else "buffered", self.access.io.replace("uring", "io_uring")
            log.warning("The store at %s uses %s I/O on %s: %s.", settings.path, how, way, self.access.fallback)
        has_fdp = files.layout.unit_bytes or (files.device and not files.device.why_no_fdp)
        if has_fdp and self._hints.why_none and settings.placement != "none":
            log.warning("No placement hints reach %s: %s.", settings.path, self._hints.why_none)

    def stats(self) -> dict[str, Any]:
        return {
            "io": self.access.io,
            "direct": self.access.direct,
            "fallback": self.access.fallback,
            "hints": self._hints.kind,
            "why_no_hints": self._hints.why_none,
            "streams": self.streams.count,
        }

    def _choose_handles(self, locks: Locks) -> HandleAllocator:
        layout, store, device = self._files.layout, self._files.store, self._files.device
        if self._hints.names_handles:
            assert device and device.namespace
            return FdpHandles(layout, device.namespace, store, locks)
        if device or self._settings.placement == "none":
            return NoHandles(layout, None)
        # Write-life hints are set even if they never reach the drive, since some filesystems place by them.
        self.drive = hints.LifeHinted(self.drive, store)
        return NoHandles(layout, self._life_of)

    def _life_of(self, stream: int) -> int:
        group = self.streams.group
        if stream == RECLAIM_STREAM:
            return hints.EXTREME_LIFE
        return min(hints.SHORT_LIFE + stream - group.start, hints.LONG_LIFE) if len(group) > 1 else hints.MEDIUM_LIFE

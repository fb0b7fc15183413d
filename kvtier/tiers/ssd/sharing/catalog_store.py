"""A drive's catalog of names: two copies in its header, to which each process adds its own under a lock.

One copy is whole and durable while the other is written. A catalog that cannot be read or written costs only names.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from kvtier.index.block_index import BlockIndex
from kvtier.index.digests import namespace_start
from kvtier.io.drive import Command
from kvtier.io.health import MonitoredDrive
from kvtier.memory.buffers import PAGE_BYTES, aligned
from kvtier.policy.catalog import Catalog
from kvtier.policy.purge.coverage import namespace_tags
from kvtier.runtime import clock
from kvtier.runtime.shutdown import start_task
from kvtier.runtime.waiting import Tasks, wait_uninterrupted
from kvtier.runtime.workers import run_alone
from kvtier.tiers.catalog import RECHECK_S, ServedNames
from kvtier.tiers.secret import Secret
from kvtier.tiers.ssd.format.catalog_pages import CATALOG_BYTES, CatalogCopy, CatalogFormat, newest
from kvtier.tiers.ssd.format.superblock import CATALOG_LOCK, CATALOG_OFFSETS, Superblock
from kvtier.tiers.ssd.sharing.ledger import BudgetLedger
from kvtier.tiers.ssd.sharing.locks import Locks
from kvtier.tiers.ssd.sharing.retention import Retention

_POLL_S, _LOCK_TIMEOUT_S, _RETRY_S = 0.002, 1.0, 10.0


class CatalogStore:
    """Records a cache's names on one drive, and keeps the catalog as this process last read it."""

    def __init__(
        self,
        drive: MonitoredDrive,
        layout: Superblock,
        secret: Secret | None,
        locks: Locks,
        tasks: Tasks,
        retention: Retention,
        names: ServedNames,
        blocks: BlockIndex,
        ledger: BudgetLedger | None,
    ) -> None:
        """Writes are charged to the `ledger`, but do not wait for it."""
        self.names, self.latest = names, Catalog()
        self._drive, self._format, self._locks, self._tasks = drive, CatalogFormat(layout, secret), locks, tasks
        self._retention, self._blocks, self._ledger = retention, blocks, ledger
        # Only a store of format 1 can have writers that do not tag an adapter's blocks.
        self._tagged_since_ns = retention.ages.now_ns() if layout.version > 1 else 0
        self._version, self._tried_s = 0, 0.0  # the names that were last tried, and when
        self._written_bytes: int | None = 0  # what the cache had stored by then, or None if that try failed
        self._recording: asyncio.Task[None] | None = None

    async def record(self) -> None:
        """Record the names that are new. Return when that has ended, or the drive has gone out of service."""
        while self._recording or self._version != self.names.version:
            self._recording = recording = self._recording or self._tasks.spawn(self._record())
            await self._drive.unless_hung(recording)
            if not recording.done() or recording.cancelled():
                return

    def tick(self) -> None:
        """Record new names. A cache that stores blocks also mends a catalog that has lost its names since."""
        pause_s = _RETRY_S if self._written_bytes is None else RECHECK_S
        is_due = self._written_bytes != self._blocks.counters.written_bytes and clock.now_s() - self._tried_s >= pause_s
        if self._version != self.names.version or (is_due and self._version):
            self._recording = self._recording or self._tasks.spawn(self._record())

    async def _record(self) -> None:
        self._version, self._tried_s, self._written_bytes = self.names.version, clock.now_s(), None
        try:
            if await self._update(replace(self.names.catalog(), tagged_since_ns=self._tagged_since_ns)):
                self._written_bytes = self._blocks.counters.written_bytes
        finally:
            self._recording = None

    async def _update(self, own: Catalog) -> bool:
        deadline_s = clock.now_s() + _LOCK_TIMEOUT_S  # the process that has the lock may be stopped
        while not self._locks.try_lock(CATALOG_LOCK):
            if clock.now_s() > deadline_s:
                return False
            await asyncio.sleep(_POLL_S)
        try:
            if (copies := await self._read()) is None:
                return False
            found = newest(copies)
            sequence, self.latest = found or CatalogCopy(0, Catalog())
            changed = self.latest.merged(own)
            if changed != self.latest and not self._format.fits(changed):
                served = {entry.namespace for entry in changed.entries if self._retention.is_served(entry.namespace)}
                changed = await run_alone(
                    changed.cut_to_fit, self._format.fits, namespace_tags(self._blocks), served.__contains__
                )
            if copies == [CatalogCopy(sequence, changed)] * len(copies):
                return True
            buffer = aligned(CATALOG_BYTES)
            buffer[:] = self._format.encode(CatalogCopy(sequence + 1, changed))
            for offsets in CATALOG_OFFSETS[:: -1 if copies[0] is found else 1]:  # the newest copy goes last
                errno = 0 if found is None else await wait_uninterrupted(self._drive.sync())
                if errno:
                    return False
                if self._ledger is not None:
                    self._ledger.charge(CATALOG_BYTES)
                await wait_uninterrupted(self._drive.write(commands := _commands(offsets, buffer), buffer))
                if not all(command.complete for command in commands):
                    return False
            return True
        finally:
            self._locks.unlock(CATALOG_LOCK)

    async def _read(self) -> list[CatalogCopy | None] | None:
        """Return None if the drive fails, since a copy that was not read may have names that must not be lost."""
        buffers = [aligned(CATALOG_BYTES) for _ in CATALOG_OFFSETS]
        commands = [command for pair in zip(CATALOG_OFFSETS, buffers, strict=True) for command in _commands(*pair)]
        await self._drive.unless_hung(self._drive.read(commands, buffers))
        copies = [self._format.decode(bytes(buffer)) for buffer in buffers]
        return copies if any(copies) or all(command.complete for command in commands) else None


async def record_at_open(drives: Sequence[CatalogStore], blocks: BlockIndex) -> None:
    """Record a cache's names on a store's drives, and log how its spec differs from those of the stored blocks."""
    await asyncio.gather(*(start_task(own.record()) for own in drives))
    if entries := [entry for own in drives for entry in own.latest.entries]:
        starts = set(map(namespace_start, namespace_tags(blocks)))
        drives[0].names.log_differences([entry for entry in entries if namespace_start(entry.namespace) in starts])


def _commands(offsets: tuple[int, ...], buffer: memoryview) -> list[Command]:
    return [Command.over(offset, buffer[at * PAGE_BYTES :][:PAGE_BYTES]) for at, offset in enumerate(offsets)]

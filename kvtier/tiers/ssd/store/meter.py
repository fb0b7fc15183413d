"""What this process has written to its drive, what has failed, and what the drive says of its own wear."""

import asyncio
import errno
import io
import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from kvtier.io.drive import Command
from kvtier.io.namespace import Namespace
from kvtier.io.nvme import WearCounters
from kvtier.placement.handles import DEFAULT_HANDLE
from kvtier.runtime import clock
from kvtier.runtime.workers import run_on_descriptor
from kvtier.tiers.ssd.sharing.ledger import BudgetLedger
from kvtier.transfer.link import Link

WEAR_EVERY_S = 10.0

log = logging.getLogger("kvtier")


class WriteMeter:
    """Counts written bytes and failed commands. Any thread may read its dicts, since a new key replaces the dict."""

    def __init__(
        self, index_handle: int = DEFAULT_HANDLE, link: Link[Any] | None = None, ledger: BudgetLedger | None = None
    ) -> None:
        """Every write is charged to the `ledger`. Index pages bypass the write `link`, so it is charged here."""
        self._index_handle, self._link, self._ledger = index_handle, link, ledger
        self._handle_bytes: dict[int, int] = {}
        self._errors: dict[str, int] = {}
        self._wear: WearCounters | None = None

    def count(self, size_bytes: int, handle: int) -> None:
        if handle not in self._handle_bytes:
            self._handle_bytes = self._handle_bytes | {handle: 0}
        self._handle_bytes[handle] += size_bytes
        if self._ledger is not None:
            self._ledger.charge(size_bytes)

    def count_index(self, size_bytes: int) -> None:
        if self._link is not None:
            self._link.charge(size_bytes, clock.now_s())
        self.count(size_bytes, self._index_handle)

    def note_errors(self, commands: Iterable[Command]) -> None:
        for name in [command.error for command in commands if command.errno not in (0, errno.ENODEV)]:
            if name not in self._errors:
                log.warning("An SSD command failed with %s. Further such failures are only counted.", name)
            self._errors = self._errors | {name: self._errors.get(name, 0) + 1}

    async def watch_wear(self, namespace: Namespace, file: io.FileIO) -> None:
        while True:
            with suppress(OSError):
                try:
                    self._wear = await run_on_descriptor(namespace.wear, file)
                except PermissionError:
                    return
            await asyncio.sleep(WEAR_EVERY_S)

    def stats(self) -> dict[str, Any]:
        written = {str(handle): size_bytes for handle, size_bytes in sorted(self._handle_bytes.items())}
        return {
            "flash_bytes": sum(written.values()),
            "handle_bytes": written,
            "drive_errors": dict(self._errors),
            "drive": self._wear and self._wear._asdict(),
        }

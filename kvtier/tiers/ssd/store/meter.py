"""What this process has written to its drive, what has failed, and what the drive says of its own wear."""

import asyncio
import errno
import io
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from kvtier.io.drive import Command
from kvtier.io.namespace import Namespace
from kvtier.io.nvme import WearCounters
from kvtier.placement.handles import DEFAULT_HANDLE
from kvtier.runtime.workers import run_on_descriptor

WEAR_EVERY_S = 10.0

log = logging.getLogger("kvtier")


class WriteMeter:
    """Its dicts are replaced to grow, so any thread may read them."""

    def __init__(self, index_handle: int = DEFAULT_HANDLE) -> None:
        self.on_write: Callable[[int], None] = lambda _: None
        self.on_index_write: Callable[[int], None] = lambda _: None
        self._index_handle = index_handle
        self._handle_bytes: dict[int, int] = {}
        self._errors: dict[str, int] = {}
        self._wear: WearCounters | None = None

    def count(self, size_bytes: int, handle: int) -> None:
        if handle not in self._handle_bytes:
            self._handle_bytes = self._handle_bytes | {handle: 0}
        self._handle_bytes[handle] += size_bytes
        self.on_write(size_bytes)

    def count_index(self, size_bytes: int) -> None:
        self.on_index_write(size_bytes)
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

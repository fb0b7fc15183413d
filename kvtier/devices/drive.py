"""What the SSD log asks of a drive, whichever way commands reach it."""

import asyncio
from dataclasses import dataclass
from errno import errorcode
from typing import Protocol, Self

from kvtier.devices.memory import Run, address_of
from kvtier.devices.nvme import status_name

MAX_RUNS = 1024
"""The kernel's limit on the vectors of one command."""


@dataclass(slots=True)
class Command:
    """One contiguous range of the drive, and the memory that it maps to. The drive fills in the outcome."""

    offset: int
    runs: list[Run]
    size_bytes: int
    done_bytes: int = 0
    errno: int = 0
    """0 with bytes left undone means that the file ended early."""
    status: int = 0
    """The NVMe status behind the errno, where passthru shows one."""
    hint: int = 0
    """Where a write should go, in the drive's own terms. 0 leaves that to the drive."""

    @classmethod
    def over(cls, offset: int, buffer: memoryview) -> Self:
        return cls(offset, [(address_of(buffer), len(buffer))], len(buffer))

    @property
    def complete(self) -> bool:
        return self.done_bytes == self.size_bytes

    @property
    def error(self) -> str:
        """A name for what went wrong."""
        return status_name(self.status) if self.status else errorcode.get(self.errno, "end_of_file")

    def remainder(self, most_bytes: int | None = None) -> list[Run]:
        """Return the memory that is still to be transferred, or the first part of it."""
        skip, left = self.done_bytes, most_bytes or self.size_bytes
        if not skip and left >= self.size_bytes:
            return self.runs
        runs = []
        for address, length in self.runs:
            if (step := min(length - skip, left)) > 0:
                runs.append((address + skip, step))
                left -= step
            skip = max(skip - length, 0)
        return runs


class Drive(Protocol):
    """A future ends when the drive is done with the memory, so wait with `outlast`. I/O errors never raise.

    `keep` is whatever owns the commands' memory: the drive holds on to it for as long as it may be touched.
    """

    def read(self, commands: list[Command], keep: object) -> asyncio.Future[None]: ...

    def write(self, commands: list[Command], keep: object) -> asyncio.Future[None]: ...

    def discard(self, commands: list[Command]) -> asyncio.Future[None]:
        """Tell a device that these ranges hold nothing. Not for a file, which would lose its space."""

    def sync(self) -> asyncio.Future[int]:
        """Make completed writes durable. The result is an errno, or 0."""

    def close(self) -> None:
        """Commands still in flight end as failed, and their memory is never given back."""

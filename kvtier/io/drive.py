"""What the SSD log asks of a drive, whichever way commands reach it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from errno import errorcode
from typing import Protocol, Self

from kvtier.io.nvme import status_name
from kvtier.memory.buffers import Run, Runs, address_of, merge, pair
from kvtier.native import with_c_version


@dataclass(slots=True)
class Command:
    """One contiguous range of the drive, and the memory that it maps to. The drive fills in the outcome."""

    offset: int
    runs: list[Run]
    size_bytes: int
    done_bytes: int = 0
    errno: int = 0
    """If it is 0 and bytes are left undone, the file ended early."""
    status: int = 0
    """The NVMe status behind the errno, where passthru shows one."""
    hint: int = 0
    """Where a write should go, in the drive's own terms. 0 leaves that to the drive."""
    retries: int = 0
    """How often passthru has sent its present part again, after a failure that may be lasting."""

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

    def remainder(self, max_bytes: int | None = None) -> list[Run]:
        """Return the memory that is still to be transferred, or the first part of it."""
        skip, left = self.done_bytes, max_bytes or self.size_bytes
        if not skip and left >= self.size_bytes:
            return self.runs
        runs = []
        for address, length in self.runs:
            if (step := min(length - skip, left)) > 0:
                runs.append((address + skip, step))
                left -= step
            skip = max(skip - length, 0)
        return runs


@with_c_version
def cut_commands(
    extents: Sequence[Runs], memory: Sequence[Runs], max_bytes: int, max_runs: int, /
) -> list[tuple[int, list[Run], int]]:
    """Return the offset, runs and size of each stretch that is contiguous on the drive, however it lies in memory."""
    commands: list[tuple[int, list[Run], int]] = []
    runs: list[Run] = []
    start = end = -1
    for offset, address, length in pair(merge(extents), merge(memory)):
        while length:
            if offset != end or end - start == max_bytes or len(runs) == max_runs:
                commands.append((start, runs, end - start))
                start, end, runs = offset, offset, []
            step = min(length, max_bytes - (end - start))
            runs.append((address, step))
            offset = end = offset + step
            address, length = address + step, length - step
    return [*commands, (start, runs, end - start)][1:]


class Drive(Protocol):
    """Runs commands on a file or a device. An I/O error is set in its command, and never raised.

    A future ends when the drive is done with the memory, so wait for it with `wait_uninterrupted`.
    `keep` is whatever owns the commands' memory: the drive holds on to it for as long as it may be touched.
    """

    def read(self, commands: list[Command], keep: object) -> asyncio.Future[None]: ...

    def write(self, commands: list[Command], keep: object) -> asyncio.Future[None]: ...

    def discard(self, commands: list[Command]) -> asyncio.Future[None]:
        """Tell the drive that these ranges hold nothing. Only in a file are they sure to read as zeros then."""

    def sync(self) -> asyncio.Future[int]:
        """Make completed writes durable. The result is an errno, or 0."""

    def close(self) -> None:
        """Close the drive. Commands still in flight end as failed, and their memory is never given back."""

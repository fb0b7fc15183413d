"""What the SSD log asks of a drive, whichever way commands reach it."""

import asyncio
from dataclasses import dataclass
from typing import Protocol, Self

from kvtier.devices.memory import Run, address_of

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

    @classmethod
    def over(cls, offset: int, buffer: memoryview) -> Self:
        return cls(offset, [(address_of(buffer), len(buffer))], len(buffer))

    @property
    def complete(self) -> bool:
        return self.done_bytes == self.size_bytes

    def remainder(self) -> list[Run]:
        """Return the memory that is still to be transferred."""
        skip = self.done_bytes
        for position, (address, length) in enumerate(self.runs):
            if skip < length:
                return [(address + skip, length - skip), *self.runs[position + 1 :]]
            skip -= length
        return []


class Drive(Protocol):
    """A future ends when the drive is done with the memory, so wait with `outlast`. I/O errors never raise.

    `keep` is whatever owns the commands' memory: the drive holds on to it for as long as it may be touched.
    """

    def read(self, commands: list[Command], keep: object) -> asyncio.Future[None]: ...

    def write(self, commands: list[Command], keep: object) -> asyncio.Future[None]: ...

    def sync(self) -> asyncio.Future[int]:
        """Make completed writes durable. The result is an errno, or 0."""

    def close(self) -> None:
        """Commands still in flight end as failed, and their memory is never given back."""

"""What the suites ask of a disk store."""

import ctypes
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from benchmarks.memory import Arena, Chain

Batch = Any
"""A chain in a store's own terms: its keys and its buffers."""

_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Room:
    """What a store must hold at once."""

    blocks: int
    block_bytes: int
    """Of the largest block."""
    concurrent: bool = False
    """Whether calls overlap. If not, a library that blocks is called directly, with no hop to a thread."""
    turns_over: bool = True
    """Whether further blocks will come to replace these."""
    log_bytes: int | None = None
    """The size of kvtier's store. By default it is ample."""


class Store:
    """A call that does not move every block raises."""

    buffered = False
    """Whether it goes through the page cache."""

    def __init__(self, directory: Path, arena: Arena, room: Room) -> None:
        self.directory, self.arena, self.room = directory, arena, room

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def prepare(self, chain: Chain) -> Batch:
        """Never timed."""
        raise NotImplementedError

    async def put(self, batch: Batch) -> None:
        raise NotImplementedError

    async def get(self, batch: Batch) -> None:
        raise NotImplementedError

    async def remove(self, batches: Sequence[Batch]) -> None:
        """Make room in a full store. It is timed with the put that needs the room."""
        raise NotImplementedError

    async def close(self) -> None:
        raise NotImplementedError

    async def fill(self, chains: Sequence[Chain]) -> None:
        """Make the store full, given chains like those that it holds. One that is sized to fit them is already."""

    async def sync(self) -> None:
        """Make what was put durable."""
        sync_file_system(self.directory)

    async def chill(self, batch: Batch) -> None:
        """Drop these blocks from the page cache."""

    def wipe(self, chain: Chain) -> None:
        """Zero the memory that a get of this chain will fill."""
        self.arena.wipe(chain)

    def landed(self, chain: Chain) -> Chain:
        """Say where the get of this chain left its blocks."""
        return chain


def sync_file_system(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        if _libc.syncfs(descriptor):
            raise OSError(ctypes.get_errno(), f"syncfs failed on {directory}")
    finally:
        os.close(descriptor)


def preallocate(path: Path, size_bytes: int) -> Path:
    with path.open("ab") as file:
        os.posix_fallocate(file.fileno(), 0, size_bytes)
    return path


def remove_all(paths: Iterable[str | Path], remove=os.unlink) -> None:
    """On many threads, because on a file system that discards, each removal waits for the drive."""
    paths, threads = list(paths), 32
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda first: [remove(path) for path in paths[first::threads]], range(threads)))

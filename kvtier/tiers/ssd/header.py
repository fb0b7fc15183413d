"""The superblocks of a store's file or device, read and written outside the log. Everything here blocks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvtier.devices.memory import PAGE_BYTES
from kvtier.errors import KVTierError
from kvtier.policy.purge import Rules
from kvtier.settings import SsdSettings
from kvtier.settings.units import exact_size
from kvtier.tiers.ssd.format import RULES_BYTES, RULES_OFFSETS, SUPERBLOCK_OFFSETS, Superblock


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KVTierError(f"Cannot use {path}: {error}.") from None


def read(store: Path) -> list[bytes]:
    with store.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        pages = [os.pread(file.fileno(), PAGE_BYTES, offset) for offset in SUPERBLOCK_OFFSETS]
        uncache(file.fileno())
    return pages


def begin(fd: int, superblock: Superblock) -> None:
    """Write a new store's header. Its rules are there from the start, so that zeros can only mean damage."""
    for offset in RULES_OFFSETS:
        os.pwrite(fd, superblock.encode_rules(Rules()), offset)
    os.fsync(fd)
    _write(fd, superblock, SUPERBLOCK_OFFSETS)


def _write(fd: int, superblock: Superblock, offsets: tuple[int, ...]) -> None:
    for offset in offsets:
        os.pwrite(fd, superblock.encode(), offset)
    os.fsync(fd)
    uncache(fd)


def mend(store: Path, superblock: Superblock) -> None:
    copies = zip(SUPERBLOCK_OFFSETS, read(store), strict=True)
    if damaged := tuple(offset for offset, page in copies if page != superblock.encode()):
        with store.open("r+b") as file:
            _write(file.fileno(), superblock, damaged)


def check_capacity(settings: SsdSettings, superblock: Superblock) -> None:
    if settings.capacity not in (None, superblock.capacity_bytes):
        raise KVTierError(
            f"ssd.capacity is {exact_size(settings.capacity or 0)}, but the store at {settings.path} was made with "
            f"{exact_size(superblock.capacity_bytes)}. Set ssd.capacity back, or start afresh with "
            "`kvtier store init --erase`."
        )


def uncache(fd: int, size_bytes: int = RULES_OFFSETS[-1] + RULES_BYTES) -> None:
    """While a file has any page in the page cache, each direct command pays for a search of it."""
    os.posix_fadvise(fd, 0, size_bytes, os.POSIX_FADV_DONTNEED)

"""The superblocks of a store's file or device, read and written outside the log. Everything here blocks."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvtier.errors import KVTierError, StoreUnavailable
from kvtier.memory.buffers import PAGE_BYTES
from kvtier.tiers.ssd.format.rule_pages import first_pages
from kvtier.tiers.ssd.format.superblock import FORMAT, RULES_BYTES, RULES_OFFSETS, SUPERBLOCK_OFFSETS, Superblock

FIXED_BYTES = RULES_OFFSETS[-1] + RULES_BYTES
"""The part of the header that is laid out alike in stores of every size."""


@contextmanager
def explaining_errors(path: Path | str) -> Iterator[None]:
    """Turn an `OSError` into a `KVTierError` that names the path."""
    try:
        yield
    except OSError as error:
        kind = KVTierError if isinstance(error, PermissionError) else StoreUnavailable
        raise kind(f"Cannot use {path}: {error}.") from None


def read(store: Path) -> list[bytes]:
    """Return the pages of both superblocks."""
    with store.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        pages = [os.pread(file.fileno(), PAGE_BYTES, offset) for offset in SUPERBLOCK_OFFSETS]
        uncache(file.fileno())
    return pages


def begin(fd: int, superblock: Superblock) -> None:
    """Write a new store's header. Its empty purge rules are written too, so that zeros there can only mean damage."""
    for offset in RULES_OFFSETS:
        os.pwrite(fd, first_pages(superblock), offset)
    os.fsync(fd)
    _write(fd, superblock, SUPERBLOCK_OFFSETS)


def replace(fd: int, superblock: Superblock) -> None:
    """Write the superblocks one after the other, so that a power cut tears only one. The first is the commit point."""
    # Raises, so that a superblock which would not open replaces nothing.
    Superblock.decode([superblock.encode()], "the resized store")
    for offset in SUPERBLOCK_OFFSETS:
        _write(fd, superblock, (offset,))


def migrate(store: Path, superblock: Superblock) -> Superblock:
    """Bring a store to the current format. No other process may have it open.

    Format 1's records and rules are valid in format 2, so only the superblocks change, and a kill at any moment leaves
    a whole store.
    """
    repair(store, superblock)
    with store.open("r+b") as file:
        replace(file.fileno(), migrated := dataclasses.replace(superblock, version=FORMAT))
    return migrated


def _write(fd: int, superblock: Superblock, offsets: tuple[int, ...]) -> None:
    for offset in offsets:
        os.pwrite(fd, superblock.encode(), offset)
    os.fsync(fd)
    uncache(fd)


def repair(store: Path, superblock: Superblock) -> None:
    """Rewrite each copy of the superblock that differs from this one."""
    copies = zip(SUPERBLOCK_OFFSETS, read(store), strict=True)
    if damaged := tuple(offset for offset, page in copies if page != superblock.encode()):
        with store.open("r+b") as file:
            _write(file.fileno(), superblock, damaged)


def uncache(fd: int, size_bytes: int = FIXED_BYTES) -> None:
    """Drop the header from the page cache. While a file has any page there, each direct command pays for a search."""
    os.posix_fadvise(fd, 0, size_bytes, os.POSIX_FADV_DONTNEED)

"""A store's directory: making it, recognising it and opening its files. Everything here blocks."""

import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvtier.devices.memory import PAGE_BYTES
from kvtier.errors import KVTierError
from kvtier.settings import SsdSettings
from kvtier.settings.units import exact_size, format_size
from kvtier.tiers.ssd.format import SUPERBLOCK_OFFSETS, Superblock

STORE_NAME = "kvtier.store"

# Only kvtier makes such names, so only such files are ever removed.
_OURS = re.compile(r"kvtier-[0-9a-f]{32}\.(board|new)")
_LOCK_PATIENCE_S = 60.0


def board_path(directory: Path, superblock: Superblock) -> Path:
    return directory / f"kvtier-{superblock.store_id.hex()}.board"


def inspect(settings: SsdSettings) -> Superblock | None:
    """Return the store's superblock, or None where a store may be made. Nothing is written."""
    path, store = settings.path, settings.path / STORE_NAME
    with explained(path):
        if not path.exists():
            return None
        if not path.is_dir():
            raise KVTierError(f"ssd.path is {path}, which is not a directory, so it is not a kvtier store.")
        names = sorted(name for name in os.listdir(path) if name != "lost+found" and not name.startswith("."))
        was_a_store = any(map(_OURS.fullmatch, names))
        if STORE_NAME not in names:
            if names and not was_a_store:
                raise KVTierError(
                    f"ssd.path is {path}, which is not a kvtier store and is not empty (it holds {names[0]!r}). "
                    f"Choose a new or empty directory, such as {path / 'kvtier'}."
                )
            return None
        if not store.is_file():
            raise KVTierError(f"{store} is not a file, so {path} is not a kvtier store.")
        if was_a_store and not store.stat().st_size:
            return None  # truncated to nothing
        superblock = Superblock.decode(_read_superblocks(store), store)
    if settings.capacity not in (None, superblock.capacity_bytes):
        raise KVTierError(
            f"ssd.capacity is {exact_size(settings.capacity or 0)}, but the store at {path} was made with "
            f"{exact_size(superblock.capacity_bytes)}. Set ssd.capacity back, or delete the store to start afresh."
        )
    return superblock


def prepare(settings: SsdSettings) -> Superblock:
    """Make the store if there is none, or mend what can be mended of the one there is."""
    path = settings.path
    with explained(path):
        if not path.is_dir():
            inspect(settings)
            capacity_for_new_store(settings)
            path.mkdir(0o700, parents=True, exist_ok=True)
        with _locked(path) as directory_fd:
            superblock = inspect(settings)
            if superblock is None:
                superblock = _create(settings)
                os.fsync(directory_fd)
            else:
                _mend(path / STORE_NAME, superblock)
            return superblock


def capacity_for_new_store(settings: SsdSettings) -> int:
    if settings.capacity is None:
        raise KVTierError(f"There is no store at {settings.path} yet. Set ssd.capacity to make one.")
    return settings.capacity


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KVTierError(f"Cannot use {path} as ssd.path: {error}.") from None


@contextmanager
def _locked(path: Path) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        deadline_s = time.monotonic() + _LOCK_PATIENCE_S
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline_s:
                raise KVTierError(f"Another process has held the lock on {path} for {_LOCK_PATIENCE_S:.0f} s.")
            time.sleep(0.01)
        yield fd
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # a child forked meanwhile would keep it past the close
        os.close(fd)


def _create(settings: SsdSettings) -> Superblock:
    """Build the store under another name, so that a kill leaves either a whole store or none."""
    path, capacity_bytes = settings.path, capacity_for_new_store(settings)
    superblock = Superblock.plan(os.urandom(16), capacity_bytes, time.time_ns())
    leftovers = [path / name for name in os.listdir(path) if _OURS.fullmatch(name)]
    for leftover in leftovers:
        if leftover.suffix == ".new":
            leftover.unlink()
    if capacity_bytes > (free_bytes := shutil.disk_usage(path).free):
        raise KVTierError(
            f"ssd.capacity is {format_size(capacity_bytes)}, but only {format_size(free_bytes)} is free at {path}."
        )
    draft = board_path(path, superblock).with_suffix(".new")
    fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.posix_fallocate(fd, 0, superblock.file_bytes)
        _write_superblocks(fd, superblock, SUPERBLOCK_OFFSETS)
        draft.rename(path / STORE_NAME)
    finally:
        os.close(fd)
        draft.unlink(missing_ok=True)
    for leftover in leftovers:
        leftover.unlink(missing_ok=True)
    return superblock


def _mend(store: Path, superblock: Superblock) -> None:
    copies = zip(SUPERBLOCK_OFFSETS, _read_superblocks(store), strict=True)
    damaged = tuple(offset for offset, page in copies if page != superblock.encode())
    with store.open("r+b") as file:
        if store.stat().st_size < superblock.file_bytes:
            os.posix_fallocate(file.fileno(), 0, superblock.file_bytes)
        if damaged:
            _write_superblocks(file.fileno(), superblock, damaged)


def _read_superblocks(store: Path) -> list[bytes]:
    with store.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        pages = [os.pread(file.fileno(), PAGE_BYTES, offset) for offset in SUPERBLOCK_OFFSETS]
        _uncache(file.fileno())
    return pages


def _write_superblocks(fd: int, superblock: Superblock, offsets: tuple[int, ...]) -> None:
    for offset in offsets:
        os.pwrite(fd, superblock.encode(), offset)
    os.fsync(fd)
    _uncache(fd)


def _uncache(fd: int) -> None:
    """While a file has any page in the page cache, each direct command pays for a search of it."""
    os.posix_fadvise(fd, 0, SUPERBLOCK_OFFSETS[-1] + PAGE_BYTES, os.POSIX_FADV_DONTNEED)

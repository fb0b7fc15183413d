"""A store's directory: making it, recognising it and repairing it. Everything here blocks."""

import fcntl
import io
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvtier.errors import KVTierError, StoreUnavailable
from kvtier.machine import filesystem_type
from kvtier.runtime.forks import private_descriptor
from kvtier.settings import DriveSettings
from kvtier.settings.units import format_size
from kvtier.tiers.secret import Secret
from kvtier.tiers.ssd.format.superblock import MAGIC, RESET_ADVICE, Superblock
from kvtier.tiers.ssd.sharing import locks
from kvtier.tiers.ssd.store import header, secret
from kvtier.tiers.ssd.store.header import explaining_errors

STORE_NAME = "kvtier.store"

# Only kvtier makes such names, so only such files are ever removed.
_OURS = re.compile(r"kvtier-[0-9a-f]{32}\.(board|new)")
_LOCK_TIMEOUT_S = 60.0


def board_path(directory: Path, superblock: Superblock) -> Path:
    return directory / f"kvtier-{superblock.store_id.hex()}.board"


def draft_path(directory: Path, superblock: Superblock) -> Path:
    return board_path(directory, superblock).with_suffix(".new")


def inspect(path: Path) -> Superblock | None:
    """Return the store's superblock, or None where a store may be made. Nothing is written."""
    store = path / STORE_NAME
    with explaining_errors(path):
        if not _holds_a_store(path):
            return None
        pages = header.read(store)
        if not any(page.startswith(MAGIC) for page in pages) and any(path.glob("kvtier-*.board")):
            raise StoreUnavailable(f"{store} has no superblock left. {RESET_ADVICE}")
        return Superblock.decode(pages, store)


@contextmanager
def prepared(settings: DriveSettings, key: Secret | None) -> Iterator[Superblock]:
    """Make the store if there is none, or else repair it. Nobody can replace it until the `with` block ends."""
    with locked(settings) as directory_fd:
        superblock = inspect(settings.path)
        if superblock is None:
            superblock = _create(settings, directory_fd, key)
        else:
            secret.check(superblock, key, settings.path)
            _repair(settings.path, superblock)
        yield superblock


def make_store(settings: DriveSettings, *, erase: bool, key: Secret | None = None) -> Superblock:
    path, store, key = settings.path, settings.path / STORE_NAME, key or Secret.find(settings)
    with explaining_errors(path), locked(settings) as directory_fd:
        if not _holds_a_store(path):
            return _create(settings, directory_fd, key)
        if not any(page.startswith(MAGIC) for page in header.read(store)) and not any(path.glob("kvtier-*.board")):
            inspect(path)  # raises, to say that the file is not a store
        if not erase:
            raise KVTierError(f"{path} already holds a store. Add --erase to replace it with an empty one.")
        with io.FileIO(store, "r+") as old:
            locks.lock_exclusive(old, path)
            _check_room(settings, freed_bytes=store.stat().st_blocks * 512)
            store.unlink()
        return _create(settings, directory_fd, key)


def is_missing_device(path: Path) -> bool:
    """Whether a path looks like a mistyped device. No directory may be made there, least of all one in RAM."""
    path = Path(os.path.realpath(path))
    in_dev = filesystem_type(path) == "devtmpfs" or path.parent == Path("/dev") or path.is_relative_to("/dev/disk")
    return in_dev and not os.path.exists(path)


def capacity_for_new_store(settings: DriveSettings) -> int:
    if settings.capacity is None:
        raise StoreUnavailable(f"There is no store at {settings.path} yet. Set ssd.capacity to make one.")
    return settings.capacity


def _holds_a_store(path: Path) -> bool:
    """Return True for a store, and False for a place where one may be made. Raise for anything else."""
    store = path / STORE_NAME
    if not path.exists():
        if path.is_symlink() and not is_missing_device(path):
            raise StoreUnavailable(f"{path} is a link that leads nowhere.")
        if is_missing_device(path):
            raise StoreUnavailable(f"Cannot use {path}: there is no such device.")
        return False
    if not path.is_dir():
        raise KVTierError(f"{path} is not a directory or a device, so it is not a kvtier store.")
    names = sorted(name for name in os.listdir(path) if name != "lost+found" and not name.startswith("."))
    was_a_store = any(map(_OURS.fullmatch, names))
    if STORE_NAME not in names:
        if names and not was_a_store:
            raise KVTierError(
                f"{path} is not a kvtier store and is not empty (it holds {names[0]!r}). "
                f"Choose a new or empty directory, such as {path / 'kvtier'}."
            )
        return False
    if not store.is_file():
        raise KVTierError(f"{store} is not a file, so {path} is not a kvtier store.")
    return not was_a_store or store.stat().st_size > 0  # a store that was truncated to nothing counts as none


def _check_room(settings: DriveSettings, freed_bytes: int = 0) -> None:
    capacity_bytes, path = capacity_for_new_store(settings), settings.path
    if capacity_bytes > (free_bytes := shutil.disk_usage(path).free + freed_bytes):
        raise StoreUnavailable(
            f"ssd.capacity is {format_size(capacity_bytes)}, but only {format_size(free_bytes)} is free at {path}."
        )


@contextmanager
def locked(settings: DriveSettings) -> Iterator[int]:
    """Keep out every other process that would make, open or resize the store. Yield the directory's descriptor."""
    path = settings.path
    if not path.is_dir():
        inspect(path)
        capacity_for_new_store(settings)
        path.mkdir(0o700, parents=True, exist_ok=True)
    with private_descriptor(path, os.O_RDONLY | os.O_DIRECTORY) as fd:
        deadline_s = time.monotonic() + _LOCK_TIMEOUT_S
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline_s:
                raise StoreUnavailable(f"Another process has held the lock on {path} for {_LOCK_TIMEOUT_S:.0f} s.")
            time.sleep(0.01)
        try:
            yield fd
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # a child that has just been forked may not have closed its copy yet


def _create(settings: DriveSettings, directory_fd: int, key: Secret | None) -> Superblock:
    """Build the store under another name, so that a kill leaves either a whole store or none."""
    path, capacity_bytes = settings.path, capacity_for_new_store(settings)
    superblock = secret.with_key(Superblock.plan(os.urandom(16), capacity_bytes, time.time_ns()), key)
    old_files = [path / name for name in os.listdir(path) if _OURS.fullmatch(name)]
    for old_file in old_files:
        if old_file.suffix == ".new":
            old_file.unlink()
    _check_room(settings)
    draft = draft_path(path, superblock)
    fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.posix_fallocate(fd, 0, superblock.file_bytes)
        header.begin(fd, superblock)
        draft.rename(path / STORE_NAME)
    finally:
        os.close(fd)
        draft.unlink(missing_ok=True)
    for old_file in old_files:
        old_file.unlink(missing_ok=True)
    os.fsync(directory_fd)
    return superblock


def _repair(path: Path, superblock: Superblock) -> None:
    """Repair the superblocks and then the file's size, so that no superblock describes room that has been freed."""
    header.repair(store := path / STORE_NAME, superblock)
    with store.open("r+b") as file:
        if store.stat().st_size < superblock.file_bytes:
            os.posix_fallocate(file.fileno(), 0, superblock.file_bytes)
        drop_excess(path, file.fileno(), superblock)


def drop_excess(path: Path, fd: int, superblock: Superblock) -> None:
    """Free the room that an interrupted resize had taken. The caller holds the directory's lock."""
    draft_path(path, superblock).unlink(missing_ok=True)
    if os.fstat(fd).st_size > superblock.file_bytes:
        os.ftruncate(fd, superblock.file_bytes)

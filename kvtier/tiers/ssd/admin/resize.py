"""Changing a store's capacity. Everything here blocks.

Every kind of resize has one commit point: the write of the first superblock, or a rename. Before that point the store
is valid at its old size, and after it at its new one. A store that must be emptied is emptied before that point.
"""

import io
import os
import shutil
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from kvtier.errors import KVTierError
from kvtier.io.block import is_device
from kvtier.settings import SsdSettings
from kvtier.settings.units import exact_size, format_size
from kvtier.tiers.ssd.admin.resize_contents import copy_into, empty
from kvtier.tiers.ssd.format import resize_plan
from kvtier.tiers.ssd.format.superblock import Superblock, board_size_bytes
from kvtier.tiers.ssd.sharing import locks
from kvtier.tiers.ssd.store import directory, header
from kvtier.tiers.ssd.store.device import Device


class WouldEmpty(KVTierError):
    """The resize would erase every block, and the caller has not allowed that. Nothing has been changed."""


class Resized(NamedTuple):
    """The outcome of a resize."""

    before: Superblock
    after: Superblock
    emptied: bool = False


def resize_store(settings: SsdSettings, *, may_empty: bool) -> Resized:
    """Give the store at `settings.path` the capacity of the settings. It needs no key."""
    path, capacity_bytes = settings.path, settings.capacity
    assert capacity_bytes is not None
    with header.explaining_errors(path):
        if is_device(path):
            with closing(Device(path)) as device:
                return _on_device(device, capacity_bytes, may_empty)
        _layout_in(path)  # checked first, because taking the lock would create a missing directory
        with directory.locked(settings) as directory_fd:
            old = _layout_in(path)
            with io.FileIO(path / directory.STORE_NAME, "r+") as file:
                locks.lock_exclusive(file, path)
                if capacity_bytes < old.capacity_bytes:
                    return _shrink_file(path, file.fileno(), old, capacity_bytes, may_empty)
                return Resized(old, _grow_file(path, directory_fd, file, old, capacity_bytes))


def _on_device(device: Device, capacity_bytes: int, may_empty: bool) -> Resized:
    device.recognise()  # first, so that a foreign device is called that, with no advice on wiping it
    with device.exclusive() as fd:
        old = device.recognise()
        device.checked_capacity(capacity_bytes)
        max_bytes = resize_plan.max_on_device_bytes(old)
        if keeps := old.capacity_bytes <= capacity_bytes <= max_bytes:
            new = resize_plan.extended_device(old, capacity_bytes)
        else:
            new = resize_plan.reshaped(old, device.plan(capacity_bytes))
            if not may_empty:
                raise _would_empty(device.path, old, capacity_bytes, max_bytes)
        header.repair(device.node, old)
        if not keeps:
            empty(fd, old)
        if new != old:
            header.replace(fd, new)
        return Resized(old, new, not keeps)


def _shrink_file(path: Path, fd: int, old: Superblock, capacity_bytes: int, may_empty: bool) -> Resized:
    new = resize_plan.reshaped(old, Superblock.plan(b"", capacity_bytes, 0))
    if not may_empty:
        raise _would_empty(path, old, capacity_bytes)
    _conform(path, fd, old)
    empty(fd, old)
    os.posix_fallocate(fd, 0, new.file_bytes)
    os.fsync(fd)
    header.replace(fd, new)
    _conform(path, fd, new)
    return Resized(old, new, emptied=True)


def _grow_file(path: Path, directory_fd: int, file: io.FileIO, old: Superblock, capacity_bytes: int) -> Superblock:
    _conform(path, fd := file.fileno(), old)
    if capacity_bytes == old.capacity_bytes:
        os.fsync(directory_fd)  # a resize may have been killed just after its rename
        return old
    extended = resize_plan.extended_file(old, capacity_bytes)
    fresh = resize_plan.reshaped(old, Superblock.plan(b"", capacity_bytes, 0))
    if resize_plan.needs_copy(old, extended, fresh):
        _check_room(path, capacity_bytes, capacity_bytes)
        _replace_file(path, directory_fd, file, old, fresh)
        return fresh
    _check_room(path, capacity_bytes, capacity_bytes - os.fstat(fd).st_blocks * 512)
    try:
        os.posix_fallocate(fd, 0, extended.file_bytes)
        os.fsync(fd)
    except BaseException:
        directory.drop_excess(path, fd, old)
        raise
    header.replace(fd, extended)
    return extended


def _replace_file(path: Path, directory_fd: int, file: io.FileIO, old: Superblock, new: Superblock) -> None:
    draft, before = directory.draft_path(path, old), os.fstat(file.fileno())
    fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        # Root may be resizing the store of a service's user.
        os.fchown(fd, before.st_uid, before.st_gid)
        os.fchmod(fd, before.st_mode & 0o666)
        os.posix_fallocate(fd, 0, new.file_bytes)
        copy_into(fd, new, file, old)
        header.replace(fd, new)
        header.uncache(fd, new.file_bytes)
        os.rename(draft, path / directory.STORE_NAME)
    finally:
        os.close(fd)
        draft.unlink(missing_ok=True)
    os.fsync(directory_fd)


def _conform(path: Path, fd: int, layout: Superblock) -> None:
    """Make both superblocks, and the sizes of the files, agree with this layout."""
    header.repair(path / directory.STORE_NAME, layout)
    directory.drop_excess(path, fd, layout)
    board = directory.board_path(path, layout)
    if board.is_file() and not board.is_symlink() and board.stat().st_size > board_size_bytes(layout.segments):
        os.truncate(board, board_size_bytes(layout.segments))


def _layout_in(path: Path) -> Superblock:
    if layout := directory.inspect(SsdSettings(path=path)):
        return layout
    raise KVTierError(f"There is no store at {path}. `kvtier store init` makes one.")


def _check_room(path: Path, capacity_bytes: int, needed_bytes: int) -> None:
    if needed_bytes > (free_bytes := shutil.disk_usage(path).free):
        raise KVTierError(
            f"Growing the store at {path} to {exact_size(capacity_bytes)} takes {format_size(needed_bytes)} more, but "
            f"only {format_size(free_bytes)} is free there. Free some space, or ask for less. It was left as it is."
        )


def _would_empty(path: Path, old: Superblock, capacity_bytes: int, max_bytes: int = 0) -> WouldEmpty:
    change = f"the store at {path} from {exact_size(old.capacity_bytes)} to {exact_size(capacity_bytes)}"
    if capacity_bytes < old.capacity_bytes:
        return WouldEmpty(f"Shrinking {change} erases every block in it.")
    return WouldEmpty(f"Growing {change} erases every block in it. Up to {exact_size(max_bytes)} it would keep them.")

"""Changing a store's capacity. Everything here blocks.

Every kind of resize has one commit point for each drive: the write of the first superblock, or a rename. Before that
point the drive is valid at its old size, and after it at its new one. Blocks are moved or erased before that point.
"""

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kvtier.errors import KVTierError
from kvtier.io.block import is_device
from kvtier.policy.reclaim import MIN_SEGMENTS
from kvtier.settings import DriveSettings, SsdSettings
from kvtier.settings.units import MIB, exact_size, format_size
from kvtier.tiers.ssd.admin.resize_contents import clear, copy_header, copy_into, empty
from kvtier.tiers.ssd.admin.shrink import Shrinking, keep_most_useful
from kvtier.tiers.ssd.format import resize_plan
from kvtier.tiers.ssd.format.superblock import Superblock, board_size_bytes
from kvtier.tiers.ssd.sharing import locks
from kvtier.tiers.ssd.sharing.board import ChangeBoard
from kvtier.tiers.ssd.store import directory, header
from kvtier.tiers.ssd.store.device import Device


class WouldEmpty(KVTierError):
    """The resize would erase every block of a drive, and the caller has not allowed that. Nothing has been changed."""


class Resized(NamedTuple):
    """The outcome of a resize for one drive."""

    before: Superblock
    after: Superblock
    emptied: bool
    dropped_blocks: int
    """How many did not fit, unless it was emptied."""


def resize_store(settings: SsdSettings, *, may_empty: bool) -> list[Resized]:
    """Give the store the capacity of the settings, and each drive the same part of it as before. It needs no key."""
    assert settings.capacity is not None
    with header.explaining_errors(settings.paths[0] if len(settings.paths) == 1 else "the store"), ExitStack() as stack:
        drives = [
            _OnDevice(own.path, stack) if is_device(own.path) else _InDirectory(own, stack) for own in settings.drives()
        ]
        total_bytes = sum(drive.old.capacity_bytes for drive in drives)
        for drive in drives:
            drive.plan(max(settings.capacity * drive.old.capacity_bytes // total_bytes, MIB))
            if drive.is_emptied and not may_empty:
                raise _would_empty(drive)
        dropped = [0] * len(drives)
        kept = [drive.prepare(stack) for drive in drives]
        if any(own.new.capacity_bytes < own.old.capacity_bytes for own in kept if own):
            counts = iter(keep_most_useful([own for own in kept if own]))
            dropped = [next(counts) if own else 0 for own in kept]
        for drive in drives:
            drive.commit()
        return [Resized(own.old, own.new, own.is_emptied, count) for own, count in zip(drives, dropped, strict=True)]


class _OnDevice:
    """A device that is being resized. Its segments keep their size, unless that leaves too few or too many."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.path, self._device = path, stack.enter_context(closing(Device(path)))
        self._device.recognise()  # first, so that a foreign device is called that, with no advice on wiping it
        self._fd = stack.enter_context(self._device.exclusive())
        self.old = self.new = self._device.recognise()
        self.is_emptied = False

    def plan(self, capacity_bytes: int) -> None:
        self._device.checked_capacity(capacity_bytes)
        self.new = resize_plan.same_segments_on_device(self.old, capacity_bytes)
        self.is_emptied = self.new.segments < MIN_SEGMENTS or capacity_bytes > resize_plan.max_on_device_bytes(self.old)
        if self.is_emptied:
            self.new = resize_plan.reshaped(self.old, self._device.plan(capacity_bytes))

    def prepare(self, stack: ExitStack) -> Shrinking | None:
        """Return what a shrink needs of the drive, if it keeps blocks."""
        header.repair(node := self._device.node, old := self.old)
        if self.is_emptied:
            empty(self._fd, old)
            return None
        return Shrinking(self.path, self._device.file, lambda: ChangeBoard.on_device(node, old.segments), old, self.new)

    def commit(self) -> None:
        # Beyond the store no purge would erase them, and a later growth would find their records again.
        if not self.is_emptied and self.new.file_bytes < self.old.file_bytes:
            clear(self._fd, self.new.file_bytes, self.old.file_bytes)
        if self.new != self.old:
            header.replace(self._fd, self.new)


class _InDirectory:
    """A directory's store that is being resized, in place or by way of a draft with segments of another size."""

    def __init__(self, settings: DriveSettings, stack: ExitStack) -> None:
        self.path = path = settings.path
        _layout_in(path)  # checked first, because taking the lock would create a missing directory
        self._directory_fd = stack.enter_context(directory.locked(settings))
        self.old = self.new = _layout_in(path)
        self._file = stack.enter_context(io.FileIO(path / directory.STORE_NAME, "r+"))
        locks.lock_exclusive(self._file, path)
        self.is_emptied = self._is_copied = self._grows = False
        self._draft_fd: int | None = None

    def plan(self, capacity_bytes: int) -> None:
        old, free_bytes = self.old, shutil.disk_usage(self.path).free
        if capacity_bytes == old.capacity_bytes:
            return
        in_place = resize_plan.same_segments_in_file(old, capacity_bytes)
        fresh = resize_plan.reshaped(old, Superblock.plan(b"", capacity_bytes, 0))
        if capacity_bytes < old.capacity_bytes:
            self._is_copied = resize_plan.is_better_copied(in_place, fresh) and capacity_bytes <= free_bytes
            self.is_emptied = not self._is_copied and in_place.segments < MIN_SEGMENTS
        else:
            self._is_copied, self._grows = resize_plan.needs_copy(old, in_place, fresh), True
            needed_bytes = capacity_bytes - (0 if self._is_copied else os.fstat(self._file.fileno()).st_blocks * 512)
            if needed_bytes > free_bytes:
                raise KVTierError(
                    f"Growing the store at {self.path} to {exact_size(capacity_bytes)} takes "
                    f"{format_size(needed_bytes)} more, but only {format_size(free_bytes)} is free there. Free some "
                    "space, or ask for less. It was left as it is."
                )
        self.new = fresh if self._is_copied or self.is_emptied else in_place

    def prepare(self, stack: ExitStack) -> Shrinking | None:
        old, new, fd = self.old, self.new, self._file.fileno()
        self._conform(old)
        if self.is_emptied:
            empty(fd, old)
        if self._is_copied:
            self._draft_fd = stack.enter_context(self._draft())
            copy_header(self._draft_fd, fd)
            if self._grows:
                copy_into(self._draft_fd, new, self._file, old)
                return None
        elif self.is_emptied or new.file_bytes > old.file_bytes:
            stack.push(self._give_room_back)
            os.posix_fallocate(fd, 0, new.file_bytes)
            os.fsync(fd)
        board = partial(ChangeBoard.in_file, directory.board_path(self.path, old), self._file, old.segments)
        return None if self.is_emptied else Shrinking(self.path, self._file, board, old, new, self._draft_fd)

    def commit(self) -> None:
        if self._draft_fd is not None:
            os.fsync(self._draft_fd)
            header.replace(self._draft_fd, self.new)
            header.uncache(self._draft_fd, self.new.file_bytes)
            os.rename(directory.draft_path(self.path, self.old), self.path / directory.STORE_NAME)
            self._fit_board(self.new)
        elif self.new != self.old:
            header.replace(self._file.fileno(), self.new)
            self._conform(self.new)
            header.uncache(self._file.fileno(), self.new.file_bytes)
        os.fsync(self._directory_fd)  # also if nothing has changed: a resize may have been killed just after its rename

    @contextmanager
    def _draft(self) -> Iterator[int]:
        draft, before = directory.draft_path(self.path, self.old), os.fstat(self._file.fileno())
        fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # Root may be resizing the store of a service's user.
            os.fchown(fd, before.st_uid, before.st_gid)
            os.fchmod(fd, before.st_mode & 0o666)
            os.posix_fallocate(fd, 0, self.new.file_bytes)
            yield fd
        finally:
            os.close(fd)
            draft.unlink(missing_ok=True)

    def _give_room_back(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is not None:
            directory.drop_excess(self.path, self._file.fileno(), _layout_in(self.path))

    def _conform(self, layout: Superblock) -> None:
        """Make both superblocks, and the sizes of the files, agree with this layout."""
        header.repair(self.path / directory.STORE_NAME, layout)
        directory.drop_excess(self.path, self._file.fileno(), layout)
        self._fit_board(layout)

    def _fit_board(self, layout: Superblock) -> None:
        board = directory.board_path(self.path, layout)
        size_bytes = board_size_bytes(layout.segments) + layout.uses_bytes(on_device=False)
        if board.is_file() and not board.is_symlink() and board.stat().st_size > size_bytes:
            os.truncate(board, size_bytes)


def _layout_in(path: Path) -> Superblock:
    if layout := directory.inspect(path):
        return layout
    raise KVTierError(f"There is no store at {path}. `kvtier store init` makes one.")


def _would_empty(drive: _OnDevice | _InDirectory) -> WouldEmpty:
    old, asked = drive.old, exact_size(drive.new.capacity_bytes)
    change = f"the store at {drive.path} from {exact_size(old.capacity_bytes)} to {asked} erases every block in it"
    if drive.new.capacity_bytes > old.capacity_bytes:
        return WouldEmpty(
            f"Growing {change}. Up to {exact_size(resize_plan.max_on_device_bytes(old))} it would keep them."
        )
    advice = f", or with {asked} free on its disk" if isinstance(drive, _InDirectory) else ""
    least = format_size(old.index_offset(MIN_SEGMENTS + 1))
    return WouldEmpty(f"Shrinking {change}. Down to {least}{advice}, it would keep all that fit.")

"""Making, checking and mapping a pool's file. All of it is slow, and not for the event loop."""

import fcntl
import io
import logging
import mmap
import os
import stat
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from kvtier.errors import KVTierError
from kvtier.machine import filesystem_type, nearest_directory
from kvtier.memory.arena import HUGE_PAGE_BYTES
from kvtier.memory.buffers import round_up
from kvtier.memory.shared_arena import SharedArena
from kvtier.runtime import clock
from kvtier.runtime.forks import open_private
from kvtier.runtime.libc import file_identity
from kvtier.settings.units import exact_size, format_size
from kvtier.tiers.host_pool import locks
from kvtier.tiers.host_pool.heap import Heap
from kvtier.tiers.host_pool.tables import MAGIC, MAX_CAPACITY_BYTES, PoolShape, PoolTables, Word

NAME = "kvtier.pool"
CHECK_PATH_S = 0.01
"""For how long a process goes on using its pool before it looks again whether another has taken its path."""

_START = struct.Struct("QQ")  # the magic number and the capacity
_MAKING_S_PER_GIB, _MIN_MAKING_S = 3, 30

log = logging.getLogger("kvtier")


def file_bytes(capacity_bytes: int, page_bytes: int = HUGE_PAGE_BYTES) -> int:
    shape = PoolShape.of(capacity_bytes)
    return round_up(shape.tables_bytes, page_bytes) + round_up(shape.capacity_bytes, page_bytes)


def allocated_bytes(directory: Path) -> int:
    """Return how much RAM the pool in a directory has taken already."""
    try:
        return (directory / NAME).lstat().st_blocks * 512
    except OSError:
        return 0


def existing_capacity(directory: Path) -> int | None:
    """Return the capacity of the pool in a directory, if there is one that this version can open."""
    try:
        with open(directory / NAME, "rb", 0) as file:
            magic, capacity_bytes = _read_start(file.fileno())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise KVTierError(f"The pool at {directory} cannot be read: {error.strerror}.") from None
    return capacity_bytes if magic == MAGIC else None


def check_place(directory: Path, capacity_bytes: int) -> None:
    """Raise unless a pool of this size could be made in the directory, in the place of any that is there."""
    _check_filesystem(directory)
    if os.path.lexists(directory / NAME):
        _check_owner(directory / NAME, (directory / NAME).lstat())
    elif not os.access(nearest := nearest_directory(directory), os.W_OK) or (
        nearest != directory.absolute() and directory.exists()
    ):
        raise KVTierError(f"host.path is {directory}, which is not a directory that this user can write to or make.")
    if capacity_bytes > MAX_CAPACITY_BYTES:
        raise KVTierError(f"host.capacity must be under {format_size(MAX_CAPACITY_BYTES)} for a pool.")
    space = os.statvfs(nearest_directory(directory))
    needed_bytes = file_bytes(capacity_bytes, max(space.f_bsize, HUGE_PAGE_BYTES))
    room_bytes = space.f_bavail * space.f_frsize + allocated_bytes(directory)
    if space.f_blocks and room_bytes < needed_bytes:  # a mount without a limit has no blocks
        raise KVTierError(_too_small(directory, capacity_bytes, needed_bytes, f"only {format_size(room_bytes)}"))


class PoolFile:
    """A pool that this process has open and mapped."""

    def __init__(self, directory: Path, capacity_bytes: int, check_ram: Callable[[int], None]) -> None:
        """`check_ram` is told how many bytes a new pool would take, and raises if the machine lacks them."""
        self.directory, self.path = directory, directory / NAME
        self._was_replaced, self._checked_s = False, 0.0
        _check_filesystem(directory)
        try:
            with ExitStack() as self._undo:
                self._open(capacity_bytes, check_ram)
                self._undo = self._undo.pop_all()
        except OSError as error:
            with suppress(OSError):
                _check_owner(self.path, self.path.lstat())
            raise KVTierError(f"host.path is {directory}, where no pool can be opened: {error.strerror}.") from None

    @property
    def was_replaced(self) -> bool:
        """Whether another pool is at its path. It is quick, and true before anyone can use that other pool."""
        if (now_s := clock.now_s()) - self._checked_s >= CHECK_PATH_S:
            self._was_replaced = file_identity(bytes(self.path), self._identity) not in (None, self._identity)
            self._checked_s = now_s
        return self._was_replaced

    def close(self) -> None:
        self._undo.close()

    def _open(self, capacity_bytes: int, check_ram: Callable[[int], None]) -> None:
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        # A mapping keeps its open file alive, in a forked child too. So the locks are on other open files.
        self.lock_file = self._reopen(os.O_CREAT)
        self._identity = file_identity(self.lock_file.fileno())
        self.seat_file, mapped_file = self._reopen(), self._reopen()
        if {file_identity(own.fileno()) for own in (self.seat_file, mapped_file)} != {self._identity}:
            raise KVTierError(f"{self.path} was replaced while it was being opened. Try again.")
        self._wait_for_turn(capacity_bytes)
        fd, shape = mapped_file.fileno(), PoolShape.of(capacity_bytes)
        magic, found_bytes = _read_start(fd)
        page_bytes = max(os.fstatvfs(fd).f_bsize, HUGE_PAGE_BYTES)
        is_usable = magic == MAGIC and os.fstat(fd).st_size == file_bytes(max(found_bytes, 4096), page_bytes)
        is_new = (not is_usable or found_bytes != shape.capacity_bytes) and locks.try_lock(self.lock_file, locks.USERS)
        if is_new:
            time.sleep(CHECK_PATH_S)  # or the users of an earlier pool at this path could miss this one's first purge
            check_place(self.directory, capacity_bytes)
            check_ram(file_bytes(capacity_bytes, page_bytes) - allocated_bytes(self.directory))
            if magic:
                log.warning("The pool at %s had another size or version, and starts empty.", self.directory)
            os.ftruncate(fd, 0)
            os.ftruncate(fd, file_bytes(capacity_bytes, page_bytes))
        elif not is_usable:
            raise KVTierError(
                f"The pool at {self.directory} is in use by another version of kvtier. "
                "Give this one another host.path until those processes have stopped."
            )
        else:
            if found_bytes != shape.capacity_bytes:
                sizes = format_size(capacity_bytes), self.directory, format_size(found_bytes)
                log.warning("host.capacity is %s, but the pool at %s stays at %s while it is in use.", *sizes)
            shape = PoolShape.of(found_bytes)
        locks.try_lock(self.lock_file, locks.USERS, fcntl.F_RDLCK)
        self._map(fd, shape, page_bytes, is_new=is_new)
        mapped_file.close()
        locks.unlock(self.lock_file, locks.MAKING)

    def _map(self, fd: int, shape: PoolShape, page_bytes: int, *, is_new: bool) -> None:
        tables_bytes = round_up(shape.tables_bytes, page_bytes)
        try:
            self.arena = SharedArena(fd, tables_bytes, shape.capacity_bytes, page_bytes)
            self._undo.callback(self.arena.close)
            if is_new:
                self.arena.make_huge(fd)
                os.posix_fallocate(fd, 0, os.fstat(fd).st_size)  # or a full tmpfs would later kill with SIGBUS
            mapped = self._undo.enter_context(mmap.mmap(fd, tables_bytes))
        except OSError:
            if not is_new:
                raise
            needed_bytes = os.fstat(fd).st_size
            os.ftruncate(fd, 0)
            raise KVTierError(_too_small(self.directory, shape.capacity_bytes, needed_bytes, "less")) from None
        mapped.madvise(mmap.MADV_DONTDUMP)
        self.tables = tables = PoolTables(shape, mapped)
        self._undo.callback(tables.close)
        if is_new:
            Heap(tables).start()
            tables.words[Word.CAPACITY_BYTES] = shape.capacity_bytes
            tables.words[Word.BOOT] = int.from_bytes(clock.boot_id()[:8])
            tables.words[Word.MAGIC] = MAGIC

    def _reopen(self, flags: int = 0) -> io.FileIO:
        file = self._undo.enter_context(open_private(self.path, os.O_RDWR | os.O_NOFOLLOW | flags))
        _check_owner(self.path, os.fstat(file.fileno()))
        return file

    def _wait_for_turn(self, capacity_bytes: int) -> None:
        deadline_s = time.monotonic() + max(_MAKING_S_PER_GIB * (capacity_bytes >> 30), _MIN_MAKING_S)
        while not locks.try_lock(self.lock_file, locks.MAKING):
            if time.monotonic() > deadline_s:
                raise KVTierError(f"Another process began to open the pool at {self.directory}, and has not finished.")
            time.sleep(0.002)


def _read_start(fd: int) -> tuple[int, ...]:
    return _START.unpack(os.pread(fd, _START.size, 0).ljust(_START.size, b"\0"))


def _check_owner(path: Path, found: os.stat_result) -> None:
    if not stat.S_ISREG(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise KVTierError(
            f"{path} belongs to another user, or others may open it. A pool holds prompts, and is private to one "
            "user. Run all of its processes as that user, or remove the file, or choose another host.path."
        )


def _check_filesystem(directory: Path) -> None:
    if (found := filesystem_type(directory)) not in ("tmpfs", "hugetlbfs", ""):
        raise KVTierError(
            f"host.path is {directory}, which is on {found}. A pool must be in RAM: name a directory on tmpfs or "
            "hugetlbfs, such as /dev/shm/kvtier."
        )


def _too_small(directory: Path, capacity_bytes: int, needed_bytes: int, has: str) -> str:
    problem = (
        f"A pool of {format_size(capacity_bytes)} takes {format_size(needed_bytes)} with its index, "
        f"but {directory} has {has} free."
    )
    if filesystem_type(directory) == "hugetlbfs":
        return f"{problem} Reserve more huge pages (vm.nr_hugepages, or a pod's hugepages), or lower host.capacity."
    size = exact_size(needed_bytes).removesuffix("B")
    return (
        f"{problem} In Docker, pass --shm-size={needed_bytes >> 20}m or more. In Kubernetes, mount an emptyDir there "
        f"with `medium: Memory` and a sizeLimit of {size} or more. Or lower host.capacity."
    )

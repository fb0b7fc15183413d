"""A block device: what the kernel says of it, its nodes, and discarding its blocks."""

import asyncio
import ctypes
import errno
import fcntl
import io
import os
import re
import stat
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kvtier.errors import KVTierError
from kvtier.io.drive import Command
from kvtier.machine import nearest_directory, read_text
from kvtier.memory.buffers import PAGE_BYTES
from kvtier.runtime.libc import fallocate
from kvtier.runtime.shutdown import start_task
from kvtier.runtime.workers import run_on_descriptor

_SYS_DEV = Path("/sys/dev")
_SECTOR_BYTES = 512
_BLKDISCARD = 0x1277
_ZERO_RANGE = 0x10
# A controller's state, and the path's ANA (asymmetric namespace access) state if the drive reports one.
_USABLE_PATHS = {("live", ""), ("live", "optimized"), ("live", "non-optimized")}


def is_device(path: Path) -> bool:
    with suppress(OSError):
        return stat.S_IFMT(path.stat().st_mode) in (stat.S_IFBLK, stat.S_IFCHR)
    return False


@dataclass(frozen=True, slots=True)
class BlockDevice:
    """A block device, as sysfs describes it."""

    entry: Path
    """Its directory in sysfs."""

    @classmethod
    def named(cls, path: Path) -> Self:
        """Return the device of a block node, or of an NVMe namespace's character node."""
        found = path.stat()
        entry = _entry("block" if stat.S_ISBLK(found.st_mode) else "char", found.st_rdev)
        if stat.S_ISBLK(found.st_mode):
            if not entry.exists():
                raise KVTierError(f"{path} is not in /sys, so it cannot be checked. Is /sys mounted?")
            return cls(entry)
        # The numbers in the two names need not match, but they have one parent.
        if (generic := re.fullmatch(r"ng\d+(n\d+)", entry.name)) and (siblings := _siblings(entry, "nvme", generic[1])):
            return cls(siblings[0])
        advice = f" It is a controller: name a namespace, such as {path}n1." if entry.parent.name == "nvme" else ""
        raise KVTierError(f"{path} is not a directory, a block device or an NVMe namespace.{advice}")

    @classmethod
    def under(cls, path: Path) -> Self | None:
        """Return the device that holds a file, or would, if there is just one."""
        entry = _entry("block", nearest_directory(path).stat().st_dev)
        return cls(entry) if entry.exists() else None

    @property
    def is_partition(self) -> bool:
        return (self.entry / "partition").exists()

    @property
    def disk(self) -> Self:
        return type(self)(self.entry.parent) if self.is_partition else self

    @property
    def partitions(self) -> list[Self]:
        return [type(self)(marker.parent) for marker in sorted(self.entry.glob("*/partition"))]

    @property
    def is_nvme(self) -> bool:
        return self.entry.name.startswith("nvme")

    @property
    def size_bytes(self) -> int:
        return _number(self.entry / "size") * _SECTOR_BYTES

    @property
    def command_bytes(self) -> int:
        """The most that one passthru command can carry, however its pages lie. The kernel never splits one."""
        pages = min(self._limit("max_hw_sectors_kb") * 1024 // PAGE_BYTES, self._limit("max_segments"))
        return max(pages, 1) * PAGE_BYTES

    @property
    def discard_bytes(self) -> int:
        """The most that one command can deallocate, or 0."""
        return min(self._limit("discard_max_hw_bytes"), 1 << 40) // PAGE_BYTES * PAGE_BYTES

    @property
    def write_streams(self) -> int:
        """The number of write streams. It is 0 on a kernel that lacks them, and would silently ignore a stream."""
        return 0 if self.is_partition else self._limit("max_write_streams")

    @property
    def takes_write_life(self) -> bool:
        """Whether write-life hints reach the drive. Only the SCSI driver sends them, if the drive asks for them."""
        with suppress(OSError, IndexError):
            return bool((self.disk.entry / "device/vpd_pgb7").read_bytes()[5] & 1)
        return False

    def why_unfit(self) -> str | None:
        if _number(self.entry / "ro"):
            return "is read-only"
        if read_text(self.disk.entry / "queue/zoned").strip() not in ("", "none"):
            return "is zoned, and a store rewrites its index in place"
        if (sector_bytes := self._limit("logical_block_size")) > PAGE_BYTES:
            return f"has sectors of {sector_bytes} bytes, and a store needs {PAGE_BYTES} or fewer"
        return None

    def awaits_path(self) -> bool:
        """Whether an NVMe namespace has no usable path now, but has one that may become so."""
        # With multipath, the device's parent is a subsystem, and each controller there has a hidden disk for its path.
        suffix = self.entry.name[self.entry.name.rfind("n") :]
        paths = list(self.entry.parent.glob(f"nvme*/nvme*c*{suffix}")) or [self.entry]
        states = {(read_text(path.parent / "state").strip(), read_text(path / "ana_state").strip()) for path in paths}
        return not states & _USABLE_PATHS and any(state in ("live", "connecting", "resetting") for state, _ in states)

    def node(self, near: Path) -> Path:
        if found := _node(self.entry, stat.S_IFBLK, near):
            return found
        raise KVTierError(f"{near} also needs its block device, /dev/{self.entry.name}, which is not there.")

    def generic_node(self, near: Path) -> Path | None:
        """Return an NVMe namespace's character node, if it is here."""
        whole = re.fullmatch(r"nvme\d+(n\d+)", self.entry.name)
        siblings = _siblings(self.entry, "ng", whole[1]) if whole else []
        return _node(siblings[0], stat.S_IFCHR, near) if siblings else None

    def _limit(self, name: str) -> int:
        return _number(self.disk.entry / "queue" / name)


def discard(fd: int, commands: list[Command]) -> None:
    """Deallocate ranges. A file keeps their space, which reads as zeros from then on."""
    is_file = stat.S_ISREG(os.fstat(fd).st_mode)
    for command in commands:
        try:
            if not is_file:
                fcntl.ioctl(fd, _BLKDISCARD, struct.pack("=QQ", command.offset, command.size_bytes))
            elif fallocate(fd, _ZERO_RANGE, command.offset, command.size_bytes):
                raise OSError(ctypes.get_errno(), "fallocate")
            command.done_bytes = command.size_bytes
        except OSError as error:
            command.errno = error.errno or errno.EIO


def discard_soon(file: io.FileIO, commands: list[Command]) -> asyncio.Future[None]:
    try:
        return run_on_descriptor(discard, file, commands)
    except OSError:  # closed, or out of descriptors. The commands stay undone
        return start_task(asyncio.sleep(0))


def _entry(kind: str, number: int) -> Path:
    return (_SYS_DEV / kind / f"{os.major(number)}:{os.minor(number)}").resolve()


def _siblings(entry: Path, prefix: str, suffix: str) -> list[Path]:
    return [other for other in entry.parent.iterdir() if re.fullmatch(rf"{prefix}\d+{suffix}", other.name)]


def _node(entry: Path, kind: int, near: Path) -> Path | None:
    """Find a node by its number, since a container may have given it another name."""
    number = os.makedev(*map(int, read_text(entry / "dev").split(":")))
    near = near.resolve()
    for folder in (None, near.parent, Path("/dev")):
        with suppress(OSError):
            for path in sorted(folder.iterdir()) if folder else (near, Path("/dev", entry.name)):
                with suppress(OSError):
                    found = path.lstat()
                    if stat.S_IFMT(found.st_mode) == kind and found.st_rdev == number:
                        return path
    return None


def _number(path: Path) -> int:
    return int(read_text(path) or 0)

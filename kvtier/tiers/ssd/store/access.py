"""How commands reach a store: passthru, io_uring or threads, direct or buffered."""

import errno
import io
import os
from dataclasses import dataclass
from pathlib import Path

from kvtier.errors import KVTierError
from kvtier.io.drive import Drive
from kvtier.io.passthru import PassthruDrive
from kvtier.io.threads import ThreadDrive
from kvtier.io.uring import UringDrive
from kvtier.machine import filesystem_type
from kvtier.runtime.forks import open_private
from kvtier.tiers.ssd.store.device import Device

_IN_MEMORY = ("tmpfs", "ramfs")  # newer kernels accept O_DIRECT on these filesystems, and ignore it


@dataclass(frozen=True, slots=True)
class Access:
    """The kind of I/O that a store was opened with."""

    io: str
    direct: bool
    fallback: str | None = None
    """Why this is not the kind that `ssd.io: auto` prefers, if it is not."""
    command_bytes: int | None = None
    """The size limit of one command, if the kernel does not split large ones."""


def open_file(path: Path, flags: int = os.O_RDWR) -> tuple[io.FileIO, str | None]:
    """Open a file for direct I/O, or else buffered. Return it, and why it is not direct."""
    filesystem = filesystem_type(path)
    if filesystem not in _IN_MEMORY:
        try:
            return open_private(path, flags | os.O_DIRECT), None
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
    return open_private(path, flags), f"{filesystem or 'its filesystem'} has no O_DIRECT"


def open_drive(file: io.FileIO, why_buffered: str | None, choice: str, device: Device | None) -> tuple[Drive, Access]:
    """Return a drive for the `choice` in `ssd.io`. Call this on the event loop that will use the drive."""
    problem = why_buffered
    if choice == "passthru" or (choice == "auto" and device and device.prefers_passthru):
        problem = device.why_no_passthru if device else "ssd.path is not an NVMe namespace"
        if device and device.generic and device.namespace:
            try:
                drive = PassthruDrive(device.generic, device.namespace, device.block)
                return drive, Access("passthru", direct=True, command_bytes=drive.command_bytes)
            except OSError as error:
                problem = f"io_uring cannot carry NVMe commands here ({error.strerror})"
    if choice in ("auto", "uring") and why_buffered is None:
        try:
            return UringDrive(file), Access("uring", direct=True, fallback=problem)
        except OSError as error:
            problem = f"io_uring is not available ({error.strerror})"
    if choice in ("uring", "passthru"):
        raise KVTierError(f"ssd.io is '{choice}', but {problem}. Set ssd.io to 'auto', or run `kvtier doctor`.")
    return ThreadDrive(file), Access("threads", why_buffered is None, problem)

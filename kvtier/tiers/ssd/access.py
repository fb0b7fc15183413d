"""How commands reach a store's file: io_uring or threads, direct or buffered."""

import errno
import io
import os
from dataclasses import dataclass
from pathlib import Path

from kvtier.devices.drive import Drive
from kvtier.devices.machine import filesystem_type
from kvtier.devices.threads import ThreadDrive
from kvtier.devices.uring import UringDrive
from kvtier.errors import KVTierError

_IN_MEMORY = ("tmpfs", "ramfs")  # newer kernels accept O_DIRECT on these, and ignore it


@dataclass(frozen=True, slots=True)
class Access:
    io: str
    direct: bool
    fallback: str | None = None
    """Why this is not io_uring with O_DIRECT, unless that was the choice."""


def open_file(path: Path, flags: int = os.O_RDWR) -> tuple[io.FileIO, str | None]:
    """Open a file for direct I/O, or else buffered. Return it, and why it is not direct."""
    filesystem = filesystem_type(path)
    if filesystem not in _IN_MEMORY:
        try:
            return io.FileIO(os.open(path, flags | os.O_DIRECT, 0o600), "r+"), None
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
    return io.FileIO(os.open(path, flags, 0o600), "r+"), f"{filesystem or 'its filesystem'} has no O_DIRECT"


def open_drive(file: io.FileIO, why_buffered: str | None, choice: str) -> tuple[Drive, Access]:
    """Call this on the event loop that will drive the file."""
    problem = why_buffered
    if choice != "threads" and problem is None:
        try:
            return UringDrive(file.fileno()), Access("uring", direct=True)
        except OSError as error:
            problem = f"io_uring is not available ({error.strerror})"
    if choice == "uring":
        raise KVTierError(f"ssd.io is 'uring', but {problem}. Set ssd.io to 'auto', or run `kvtier doctor`.")
    return ThreadDrive(file), Access("threads", why_buffered is None, problem)

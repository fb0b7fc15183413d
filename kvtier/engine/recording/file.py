"""A recording on disk, to which any number of processes append whole lines. Every call here may block."""

import errno
import fcntl
import mmap
import os
import secrets
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvtier.errors import KVTierError
from kvtier.runtime.forks import private_descriptor
from kvtier.settings import TraceSettings
from kvtier.settings.units import format_size

_SALT_BYTES = 16
_LOCK_TIMEOUT_S, _LOCK_POLL_S = 5.0, 0.005


class TraceFile:
    """A trace on disk. It is opened anew for each batch, so it can be moved away while caches run."""

    def __init__(self, settings: TraceSettings, block_tokens: int) -> None:
        self.path, self._max_bytes, self._block_tokens = settings.path.absolute(), settings.max_size, block_tokens
        self.opening = b'{"block_tokens":%d,' % block_tokens
        """How each line begins."""

    def prepare(self) -> bytes:
        """Make the file if it is missing, and return the salt, which all that record into it share."""
        with self._explained(), self._locked():
            return _salt(Path(f"{self.path}.salt"))

    def check(self) -> None:
        """Raise if the recording is in the way or out of reach, and leave nothing behind."""
        with self._explained():
            if self.path.exists():
                with _opened(self.path, 0) as file:
                    self._check_is_ours(file)
            elif not os.access(self.path.parent, os.W_OK) or not self.path.parent.is_dir():
                raise OSError(errno.EACCES, "its directory is missing, or cannot be written to")

    def append(self, lines: bytes) -> None:
        """Raise OSError if not all of them were written. The file ends with a whole line even then."""
        with self._locked() as file:
            room_bytes = max(self._max_bytes - os.fstat(file).st_size, 0)
            left = lines[: lines.rfind(b"\n", 0, room_bytes) + 1]
            try:
                while left:
                    left = left[os.write(file, left) :]
            except OSError:
                with suppress(OSError):
                    _mend(file)
                raise
        if len(lines) > room_bytes:
            raise OSError(errno.EFBIG, f"it has reached trace.max_size, {format_size(self._max_bytes)}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = "its directory does not exist" if error.errno == errno.ENOENT else error.strerror
            raise KVTierError(f"Cannot record to {error.filename or self.path}: {cause}. Change trace.path.") from None

    @contextmanager
    def _locked(self) -> Iterator[int]:
        with _opened(self.path, os.O_CREAT) as file:
            _lock(file)
            try:
                self._check_is_ours(file)
                _make_private(file)
                _mend(file)
                yield file
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # a child that was forked meanwhile would keep it

    def _check_is_ours(self, file: int) -> None:
        if not self.opening.startswith(os.pread(file, len(self.opening), 0)):
            raise OSError(errno.EEXIST, f"it is not empty, nor a recording with chunk_tokens = {self._block_tokens}")


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file", str(path))
    with private_descriptor(path, os.O_RDWR | os.O_APPEND | flags) as file:
        yield file


def _lock(file: int) -> None:
    deadline_s = time.monotonic() + _LOCK_TIMEOUT_S
    while time.monotonic() < deadline_s:
        with suppress(BlockingIOError):
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(_LOCK_POLL_S)
    raise OSError(errno.EBUSY, "another process keeps it locked")


def _make_private(file: int) -> None:
    if os.fstat(file).st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        os.fchmod(file, 0o600)


def _mend(file: int) -> None:
    """End or drop a line that a kill or a full disk has cut short."""
    size_bytes = os.fstat(file).st_size
    if not size_bytes or (last := os.pread(file, 1, size_bytes - 1)) == b"\n":
        return
    if last == b"}":
        os.write(file, b"\n")
        return
    with mmap.mmap(file, size_bytes, prot=mmap.PROT_READ) as content:
        whole_bytes = content.rfind(b"\n") + 1
    os.ftruncate(file, whole_bytes)


def _salt(path: Path) -> bytes:
    with _opened(path, os.O_CREAT) as file:
        if not os.fstat(file).st_size:
            os.write(file, secrets.token_bytes(_SALT_BYTES))
            os.fsync(file)
        if len(salt := os.pread(file, _SALT_BYTES + 1, 0)) != _SALT_BYTES:
            raise OSError(errno.EEXIST, "it is not a recording's salt", str(path))
        _make_private(file)
        return salt

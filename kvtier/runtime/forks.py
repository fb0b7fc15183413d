"""What a forked child must not keep of its parent's.

A child shares every open file. It would keep the locks on a store alive after its parent was killed, and could take
the completions out of its parent's ring.
"""

import asyncio
import io
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from typing import Protocol, TypeVar

from kvtier.errors import KVTierError

REFUSAL = "This cache was made before a fork. Open one in each process."

pid = os.getpid()
"""This process's id, without a system call."""


class _Closable(Protocol):
    """A file, or anything else with a `close`."""

    def close(self) -> None: ...


class _Descriptor:
    """A bare file descriptor that is closed at most once."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)


C = TypeVar("C", bound=_Closable)
T = TypeVar("T")


class PrivateFuture(Future[T]):
    """A future that has failed in any forked child, where the thread that would settle it does not exist."""

    def __init__(self) -> None:
        super().__init__()
        self._pid = pid

    def done(self) -> bool:
        return self._pid != pid or super().done()

    def result(self, timeout: float | None = None) -> T:
        self._refuse_child()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._refuse_child()
        return super().exception(timeout)

    def _refuse_child(self) -> None:
        if self._pid != pid:
            raise KVTierError(REFUSAL)


_private: weakref.WeakSet[_Closable] = weakref.WeakSet()
_no_fork = threading.RLock()  # held only around calls that never block
_forks = 0
_forking_loop: asyncio.AbstractEventLoop | None = None
_inherited_loops: list[asyncio.AbstractEventLoop] = []


def keep_private(resource: C) -> C:
    """Have a resource closed in every child that is forked from now on."""
    with _no_fork:
        _private.add(resource)
    return resource


def open_private(path: os.PathLike[str], flags: int) -> io.FileIO:
    """Open a file that no child shares, not even one that another thread forks meanwhile."""
    return _unshared(lambda: io.FileIO(os.open(path, flags, 0o600), "r+" if flags & os.O_RDWR else "r"))


@contextmanager
def private_descriptor(path: os.PathLike[str], flags: int) -> Iterator[int]:
    """`open_private` for the length of a block. It opens a directory too."""
    with closing(_unshared(lambda: _Descriptor(os.open(path, flags, 0o600)))) as descriptor:
        yield descriptor.fd


def copy_private(file: io.FileIO) -> io.FileIO:
    """Return another descriptor of the same open file."""
    with _no_fork:
        return keep_private(io.FileIO(os.dup(file.fileno()), file.mode))


def is_inherited(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether this process was forked from the loop. The threads and commands that it waits for are the parent's."""
    return loop in _inherited_loops


def _unshared(open_once: Callable[[], C]) -> C:
    """Open a private resource. An open may block, so it cannot hold off forks, and is repeated if one came."""
    while True:
        before = _forks
        resource = keep_private(open_once())
        if _forks == before:
            return resource
        resource.close()


def _before() -> None:
    global _forking_loop
    _no_fork.acquire()
    with suppress(RuntimeError):
        _forking_loop = asyncio.get_running_loop()


def _after() -> None:
    global _forks, _forking_loop
    _forks, _forking_loop = _forks + 1, None
    _no_fork.release()


def _after_in_child() -> None:
    global pid
    pid = os.getpid()
    if _forking_loop is not None:
        _inherited_loops.append(_forking_loop)
    _after()
    for resource in list(_private):
        with suppress(OSError):
            resource.close()


os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after_in_child)

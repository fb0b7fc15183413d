"""A file's or a block device's commands through io_uring, driven from the event loop.

A ring belongs to one thread. If the loop moves to another, the drive opens a new ring there.
"""

import asyncio
import errno
import io
import threading
from array import array
from collections import deque
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain, count, repeat
from typing import Any

from kvtier.io import block
from kvtier.io.drive import Command
from kvtier.io.ring import FSYNC_DATASYNC, OP_FSYNC, OP_READV, OP_WRITEV, Ring
from kvtier.runtime.waiting import UncancellableFuture

_DEPTH = 256
_RETRY_S = 0.001
_POLL_S = 0.1
_TIMEOUT_S = 600.0  # as long as the kernel tries to reconnect a fabric, unless it is told otherwise

# The kernel may use a command's memory until it completes, even if the loop and the cache are gone by then.
_IN_FLIGHT: set["_Submission"] = set()


class Operation(Enum):
    """What a submission asks of the drive."""

    READ = auto()
    WRITE = auto()
    SYNC = auto()
    DISCARD = auto()


class Next(Enum):
    """When a command is issued again."""

    DONE = auto()
    NOW = auto()
    LATER = auto()


@dataclass(eq=False, slots=True)
class _Submission:
    """The commands of one read, write or sync, and the future that ends when they have."""

    job: Operation
    future: asyncio.Future[Any]
    left: int
    keep: object
    give_up_s: float | None = None
    error: Exception | None = None
    """An unexpected exception. It is raised when the kernel is done with all of the commands."""

    def settle(self, command: Command) -> None:
        if self.future.done():
            return
        if self.error is not None:
            self.future.set_exception(self.error)
        else:
            self.future.set_result(command.errno if self.job is Operation.SYNC else None)


class UringDrive:
    """A `Drive` on an io_uring."""

    def __init__(self, file: io.FileIO, *, wide: bool = False) -> None:
        self._file, self._fd = file, file.fileno()
        self._ring, self._wide = Ring(_DEPTH, wide=wide), wide
        self._loop = asyncio.get_running_loop()
        self._tags = count()
        self._queued: deque[tuple[_Submission, Command]] = deque()
        self._put_off: list[tuple[_Submission, Command]] = []
        self._issued: dict[int, tuple[_Submission, Command, object]] = {}
        self._abandoned: dict[io.FileIO, list[tuple[_Submission, Command, object]]] = {}  # see `_change_ring`
        self._closed = False
        self._watchdog: asyncio.TimerHandle | None = None
        self._loop.add_reader(self._ring.eventfd, self._complete)

    def read(self, commands: list[Command], keep: object) -> asyncio.Future[None]:
        return self._start(Operation.READ, commands, keep)

    def write(self, commands: list[Command], keep: object) -> asyncio.Future[None]:
        return self._start(Operation.WRITE, commands, keep)

    def discard(self, commands: list[Command]) -> asyncio.Future[None]:
        return block.discard_soon(self._file, commands)

    def sync(self) -> asyncio.Future[int]:
        return self._start(Operation.SYNC, [Command(0, [], 0)], None)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._loop.remove_reader(self._ring.eventfd)
        self._ring.close()
        for freed in list(self._abandoned):
            self._requeue(freed)
        for batch, command in (*self._queued, *self._put_off, *(issued[:2] for issued in self._issued.values())):
            command.errno = errno.ECANCELED
            batch.settle(command)

    def _push(self, tag: int, job: Operation, command: Command) -> object:
        """Queue what is left of a command. Return what must live until it completes."""
        if job is Operation.SYNC:
            self._ring.push(tag, OP_FSYNC, self._fd, 0, 0, 0, FSYNC_DATASYNC, 0)
            return None
        vectors = array("Q", chain.from_iterable(command.remainder()))
        address, words = vectors.buffer_info()
        opcode, offset = OP_READV if job is Operation.READ else OP_WRITEV, command.offset + command.done_bytes
        self._ring.push(tag, opcode, self._fd, offset, address, words // 2, 0, command.hint)
        return vectors

    def _take(self, job: Operation, command: Command, result: int) -> Next:
        if result > 0:
            command.done_bytes += result
        # Direct I/O can stop short at an extent's edge. Only a result of 0 is the end of the file.
        if (result > 0 and not command.complete) or -result in (errno.EAGAIN, errno.EINTR):
            return Next.NOW
        command.errno = max(-result, 0)
        return Next.DONE

    def _start(self, job: Operation, commands: list[Command], keep: object) -> asyncio.Future[Any]:
        batch = _Submission(job, UncancellableFuture(loop=self._loop), len(commands), keep)
        if self._closed or not commands:
            for command in commands:
                command.errno = errno.EBADF
            batch.future.set_result(errno.EBADF if job is Operation.SYNC else None)
        else:
            _IN_FLIGHT.add(batch)
            self._queued.extend(zip(repeat(batch), commands))
            self._issue()
        return batch.future

    def _issue(self) -> None:
        if self._ring.closed:  # with the drive, or by a fork
            return
        self._watchdog = self._watchdog or self._loop.call_later(_POLL_S, self._poll_again)
        if self._ring.thread is not threading.current_thread() and not self._change_ring():
            return
        while self._queued and len(self._issued) < self._ring.depth:
            batch, command = self._queued.popleft()
            tag = next(self._tags)
            try:
                self._issued[tag] = batch, command, self._push(tag, batch.job, command)
            except Exception as error:
                self._finish(batch, command, error)
        try:
            if not self._ring.submit():
                self._loop.call_later(_RETRY_S, self._issue)
        except Exception as error:
            for _ in range(self._ring.retract()):
                self._finish(*self._issued.popitem()[1][:2], error)

    def _change_ring(self) -> bool:
        """Open a ring for this thread. Return False, and fail the queued commands, if that cannot be done.

        Only the old thread could collect what the old ring has in flight. Those commands are issued again once the
        kernel has freed that ring, and so is done with their memory.
        """
        try:
            ring = Ring(_DEPTH, wide=self._wide)
        except OSError as error:
            while self._queued:
                batch, command = self._queued.popleft()
                command.errno = error.errno or errno.EIO
                self._finish(batch, command)
            return False
        self._loop.remove_reader(self._ring.eventfd)
        freed, self._ring = self._ring.abandon(), ring
        self._abandoned[freed], self._issued = list(self._issued.values()), {}
        self._loop.add_reader(freed.fileno(), self._requeue, freed)
        self._loop.add_reader(ring.eventfd, self._complete)
        return True

    def _requeue(self, freed: io.FileIO) -> None:
        if not freed.closed:  # as it is in a forked child
            self._loop.remove_reader(freed.fileno())
            freed.close()
        self._queued += (issued[:2] for issued in self._abandoned.pop(freed, ()))
        self._issue()

    def _poll_again(self) -> None:
        """Poll for completions. Kernels differ in when they signal, and one missed signal would hang the tier."""
        self._watchdog = None
        if (self._issued or self._put_off or self._queued) and not self._closed:
            self._queued += self._put_off
            self._put_off = []
            self._complete()
            self._issue()

    def _complete(self) -> None:
        if self._ring.thread is not threading.current_thread():
            self._issue()
            return
        for tag, result in self._ring.reap(len(self._issued)):
            batch, command, _ = self._issued.pop(tag)
            try:
                then = self._take(batch.job, command, result)
            except Exception as error:
                batch.error, then = error, Next.DONE
            if then is Next.NOW:
                self._queued.append((batch, command))
            elif then is Next.LATER and self._is_patient(batch):
                self._put_off.append((batch, command))
            else:
                self._finish(batch, command)
        if self._queued:
            self._issue()

    def _finish(self, batch: _Submission, command: Command, error: Exception | None = None) -> None:
        batch.left, batch.error = batch.left - 1, batch.error or error
        if not batch.left:
            _IN_FLIGHT.remove(batch)
            batch.settle(command)

    def _is_patient(self, batch: _Submission) -> bool:
        batch.give_up_s = batch.give_up_s or self._loop.time() + _TIMEOUT_S
        return self._loop.time() < batch.give_up_s

"""A file's commands through io_uring, driven from the event loop."""

import asyncio
import errno
from array import array
from collections import deque
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

from kvtier.devices.drive import Command
from kvtier.devices.ring import FSYNC_DATASYNC, OP_FSYNC, OP_READV, OP_WRITEV, Ring

_DEPTH = 256
_RETRY_S = 0.001
_LOOK_AGAIN_S = 0.1

# The kernel may use a command's memory until it completes, even if the loop and the cache are gone by then.
_IN_FLIGHT: set["_Batch"] = set()


@dataclass(eq=False, slots=True)
class _Batch:
    opcode: int
    future: asyncio.Future[Any]
    left: int
    keep: object

    def settle(self, command: Command) -> None:
        if not self.future.done():
            self.future.set_result(command.errno if self.opcode == OP_FSYNC else None)


class UringDrive:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._ring = Ring(_DEPTH)
        self._loop = asyncio.get_running_loop()
        self._tags = count()
        self._queued: deque[tuple[_Batch, Command]] = deque()
        self._issued: dict[int, tuple[_Batch, Command, array[int]]] = {}
        self._closed = False
        self._watchdog: asyncio.TimerHandle | None = None
        self._loop.add_reader(self._ring.eventfd, self._complete)

    def read(self, commands: list[Command], keep: object) -> asyncio.Future[None]:
        return self._start(OP_READV, commands, keep)

    def write(self, commands: list[Command], keep: object) -> asyncio.Future[None]:
        return self._start(OP_WRITEV, commands, keep)

    def sync(self) -> asyncio.Future[int]:
        return self._start(OP_FSYNC, [Command(0, [], 0)], None)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._loop.remove_reader(self._ring.eventfd)
        self._ring.close()
        for batch, command in (*self._queued, *(issued[:2] for issued in self._issued.values())):
            command.errno = errno.ECANCELED
            batch.settle(command)

    def _start(self, opcode: int, commands: list[Command], keep: object) -> asyncio.Future[Any]:
        batch = _Batch(opcode, self._loop.create_future(), len(commands), keep)
        if self._closed or not commands:
            for command in commands:
                command.errno = errno.EBADF
            batch.future.set_result(errno.EBADF if opcode == OP_FSYNC else None)
        else:
            _IN_FLIGHT.add(batch)
            self._queued.extend((batch, command) for command in commands)
            self._issue()
        return batch.future

    def _issue(self) -> None:
        if self._closed:
            return
        while self._queued and len(self._issued) < self._ring.depth:
            batch, command = self._queued.popleft()
            vectors = array("Q", chain.from_iterable(command.remainder()))
            tag = next(self._tags)
            self._issued[tag] = batch, command, vectors
            if batch.opcode == OP_FSYNC:
                self._ring.push(tag, OP_FSYNC, self._fd, 0, 0, 0, FSYNC_DATASYNC)
            else:
                address, words = vectors.buffer_info()
                offset = command.offset + command.done_bytes
                self._ring.push(tag, batch.opcode, self._fd, offset, address, words // 2, 0)
        if not self._ring.submit():
            self._loop.call_later(_RETRY_S, self._issue)
        self._watchdog = self._watchdog or self._loop.call_later(_LOOK_AGAIN_S, self._look_again)

    def _look_again(self) -> None:
        """Kernels differ in when they signal the eventfd, and one missed signal would stop the tier for good."""
        self._watchdog = None
        if self._issued and not self._closed:
            self._complete()
            self._issue()

    def _complete(self) -> None:
        for tag, result in self._ring.reap():
            batch, command, _ = self._issued.pop(tag)
            if result > 0:
                command.done_bytes += result
            # Direct I/O can stop short at an extent's edge. Only a result of 0 is the end of the file.
            if (result > 0 and not command.complete) or -result in (errno.EAGAIN, errno.EINTR):
                self._queued.append((batch, command))
                continue
            command.errno = max(-result, 0)
            batch.left -= 1
            if not batch.left:
                _IN_FLIGHT.remove(batch)
                batch.settle(command)
        if self._queued:
            self._issue()

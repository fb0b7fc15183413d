"""A file's commands on threads, direct or buffered, for hosts without io_uring or O_DIRECT."""

import asyncio
import errno
import io
import os
from collections.abc import Callable, Coroutine
from typing import Any

from aiofiles.base import wrap

from kvtier.io import block
from kvtier.io.drive import Command
from kvtier.memory.buffers import MEMORY
from kvtier.runtime.forks import is_inherited
from kvtier.runtime.shutdown import start_task
from kvtier.runtime.workers import Workers

_THREADS = 16

_Call = Callable[[int, list[memoryview], int], int]


@wrap
def _transfer(call: _Call, file: io.FileIO, command: Command, keep: object) -> None:
    """Run one command. Its job refers to `file` and `keep`, so neither is reused under a call that is stuck."""
    try:
        while not command.complete:
            views = [MEMORY[address : address + length] for address, length in command.remainder()]
            moved = call(file.fileno(), views, command.offset + command.done_bytes)
            if not moved:
                return
            command.done_bytes += moved
    except OSError as error:
        command.errno = error.errno or errno.EIO


@wrap
def _sync(file: io.FileIO) -> int:
    try:
        os.fdatasync(file.fileno())
    except OSError as error:
        return error.errno or errno.EIO
    return 0


class ThreadDrive:
    """A `Drive` that makes blocking calls on a pool of threads."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._workers = Workers("io", _THREADS)
        self._running: set[asyncio.Future[Any]] = set()
        self._closed = False

    def read(self, commands: list[Command], keep: object) -> asyncio.Future[None]:
        return self._start(self._transfer(os.preadv, commands, keep))

    def write(self, commands: list[Command], keep: object) -> asyncio.Future[None]:
        return self._start(self._transfer(os.pwritev, commands, keep))

    def discard(self, commands: list[Command]) -> asyncio.Future[None]:
        return block.discard_soon(self._file, commands)

    def sync(self) -> asyncio.Future[int]:
        return self._start(self._sync())

    def close(self) -> None:
        self._closed = True
        self._workers.shutdown(wait=False)
        for task in self._running:
            task.cancel()

    def _start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        if is_inherited(loop):  # the file is closed here, and the threads are the parent's
            work.close()
            return loop.create_future()
        task = start_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def _transfer(self, call: _Call, commands: list[Command], keep: object) -> None:
        """Run commands side by side. An exception is raised only when all are done with their memory."""

        async def one(command: Command) -> None:
            await _transfer(call, self._file, command, keep, executor=self._workers)

        for outcome in await asyncio.gather(*map(start_task, map(one, commands)), return_exceptions=True):
            if isinstance(outcome, Exception) and not self._closed:
                raise outcome

    async def _sync(self) -> int:
        return errno.EBADF if self._closed else await _sync(self._file, executor=self._workers)

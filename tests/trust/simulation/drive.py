"""A drive with a volatile cache that tears, loses, reorders, misdirects, fails and hangs.

The store's file holds what a read would see. What has not been flushed is also kept here, for a power cut to undo.
"""

import asyncio
import contextvars
import errno
import fcntl
import os
import struct
from collections import Counter
from typing import NamedTuple

from kvtier.memory.buffers import MEMORY, PAGE_BYTES
from tests.trust.simulation.machine import PROCESS

SECTOR = 512
LOUD = ("read_eio", "write_eio", "sync_eio", "enospc", "hang", "stall")
SILENT = ("lost", "misdirected", "torn", "rot")
"""The drive reports success for these."""


class _Unflushed(NamedTuple):
    number: int
    offset: int
    old: bytes
    new: bytes


class FaultyDrive:
    def __init__(self, random, name, on_fault, on_write):
        self.name, self.odds = name, {}
        """Of each fault, for one command."""
        self.faults = Counter()
        self.on_command = lambda: None
        self.plugged = True
        self.landed = self.flushed = 0
        """How many writes have landed, and how many of them no power cut can undo."""
        self._random, self._on_fault, self._on_write = random, on_fault, on_write
        self._fd, self._size = None, 0
        self._unflushed, self._hung_until_s = [], 0.0

    def open(self, file):
        if self._fd is None:
            self._fd = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDWR)
            self._size = os.fstat(self._fd).st_size
        PROCESS.get().drives.append(opened := _Open(self, file))
        return opened

    def image(self):
        return os.pread(self._fd, self._size, 0) if self._size else b""

    def cut_power(self):
        """Each sector is left as any write since the last flush had it, or as none had. Kill the processes first."""
        unflushed, self._unflushed = self._unflushed, []
        for write in reversed(unflushed):
            os.pwrite(self._fd, write.old, write.offset)
        odds = self._random.choice([0, 0.3, 0.7, 0.95])
        for write in unflushed:
            step = self._random.choice([SECTOR, PAGE_BYTES, len(write.new), len(write.new)])
            for at in range(0, len(write.new), step):
                if self._random.random() < odds:
                    os.pwrite(self._fd, write.new[at : at + step], write.offset + at)
        self.flushed, self._hung_until_s = self.landed, 0.0

    def close(self):
        if self._fd is not None:
            os.close(self._fd)

    def later(self, work):
        """Commands end in any order."""
        loop, random = asyncio.get_running_loop(), self._random
        if self._strikes("hang") and loop.time() > self._hung_until_s:
            self._hung_until_s = loop.time() + random.choice([0.3, 3, 8])
        delay_s = random.choice([0.3, 3, 8]) if self._strikes("stall") else random.expovariate(3000)
        loop.call_at(max(loop.time(), self._hung_until_s) + delay_s, work, context=contextvars.Context())

    def read(self, command):
        data = bytearray(os.pread(self._fd, command.size_bytes, command.offset))
        if self._strikes("read_eio"):
            command.errno, data = errno.EIO, self._random.randbytes(len(data))
        elif self._strikes("rot"):
            data[self._random.randrange(len(data))] ^= 1 << self._random.randrange(8)
        command.done_bytes, at = 0 if command.errno else len(data), 0
        for address, length in command.runs:
            MEMORY[address : address + length] = data[at : at + length]
            at += length

    def write(self, command, start, stop):
        """Memory is read only now, as late as a real drive may."""
        data = b"".join(MEMORY[address : address + length] for address, length in command.runs)[start:stop]
        self._on_write(data)
        offset, some = command.offset + start, self._random.randrange(len(data) // SECTOR) * SECTOR
        if command.errno:
            return
        if self._strikes("write_eio"):
            command.errno, data = errno.EIO, self._random.choice([data[:some], data])
        elif self._strikes("enospc"):
            command.errno, data = errno.ENOSPC, data[:some]
        else:
            command.done_bytes = stop
            if self._strikes("lost"):
                data = b""
            elif self._strikes("torn"):
                data = data[:some]
            elif self._strikes("misdirected"):
                offset = self._random.randrange((self._size - len(data)) // PAGE_BYTES) * PAGE_BYTES
        self._land(offset, data)

    def discard(self, command):
        if self._strikes("write_eio"):
            command.errno = errno.EIO
        else:
            command.done_bytes = command.size_bytes
            self._land(command.offset, bytes(command.size_bytes))

    def begin_sync(self):
        """A flush covers the writes that had landed when it was issued. Return what ends it, with an errno."""
        covered = self.landed

        def end():
            if self._strikes("sync_eio"):
                return errno.EIO
            self.flushed = max(self.flushed, covered)
            self._unflushed = [write for write in self._unflushed if write.number > covered]
            return 0

        return end

    def cuts(self, command):
        """Others can see a write that has half landed."""
        middle = self._random.randrange(command.size_bytes // SECTOR) * SECTOR * (self._random.random() < 0.3)
        return [(0, middle), (middle, command.size_bytes)][not middle :]

    def _land(self, offset, data):
        if data:
            self.landed += 1
            self._unflushed.append(_Unflushed(self.landed, offset, os.pread(self._fd, len(data), offset), data))
            os.pwrite(self._fd, data, offset)

    def _strikes(self, fault):
        if struck := fault in self.odds and self._random.random() < self.odds[fault]:
            self.faults[fault] += 1
            self._on_fault(self, fault)
        return struck


class _Open:
    """As in the kernel, the file and its locks outlast its process until the last command is over."""

    def __init__(self, drive, file):
        self._drive, self._fd = drive, os.dup(file.fileno())
        self._running, self._left, self._powered = {}, False, True

    def read(self, commands, keep):
        return self._run([[lambda c=c: self._drive.read(c)] for c in commands], commands, keep)

    def write(self, commands, keep):
        drive = self._drive
        steps = [[lambda c=c, cut=cut: drive.write(c, *cut) for cut in drive.cuts(c)] for c in commands]
        return self._run(steps, commands, keep)

    def discard(self, commands):
        return self._run([[lambda c=c: self._drive.discard(c)] for c in commands], commands, None)

    def sync(self):
        return self._run([[self._drive.begin_sync()]], [], None)

    def close(self):
        self._left = True
        for future, (commands, _) in self._running.items():
            _fail(future, commands)
        self._let_go()

    @property
    def is_busy(self):
        return bool(self._running)

    def die(self, *, powered):
        self._left, self._powered = True, powered
        self._let_go()

    def _run(self, lines, commands, keep):
        future = asyncio.get_running_loop().create_future()
        if self._left or not self._drive.plugged:
            _fail(future, commands)
            return future
        self._running[future] = commands, keep

        def advance(line):
            result = line.pop(0)() if self._powered and self._drive.plugged else line.clear()
            if line:
                self._drive.later(lambda: advance(line))
            elif not any(lines):
                del self._running[future]
                if not future.done():
                    future.set_result(result)
                self._let_go()
            self._drive.on_command()

        for line in lines:
            self._drive.later(lambda line=line: advance(line))
        return future

    def _let_go(self):
        if self._left and self._fd is not None and not (self._running and self._powered):
            fcntl.fcntl(self._fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0))
            os.close(self._fd)
            self._fd = None


def _fail(future, commands):
    for command in commands:
        command.errno = errno.ECANCELED
    if not future.done():
        future.set_result(None if commands else errno.ECANCELED)

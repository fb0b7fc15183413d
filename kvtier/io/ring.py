"""An io_uring instance, through ctypes: no compiler, no liburing.

Python has no memory barriers. With SINGLE_ISSUER and DEFER_TASKRUN (Linux 6.1) the kernel posts
completions only inside this thread's own io_uring_enter, so none are needed. Older kernels post them at
any time, which is safe on x86-64 alone. Either way the ring belongs to the thread that made it.
"""

import ctypes
import errno
import io
import mmap
import os
import platform
import struct
import threading
import weakref
from array import array

from kvtier.memory.buffers import address_of
from kvtier.runtime.forks import keep_private
from kvtier.runtime.libc import libc, quick_libc

OP_READV, OP_WRITEV, OP_FSYNC, _OP_COMMAND = 1, 2, 3, 46
FSYNC_DATASYNC = 1

_SETUP, _ENTER, _REGISTER = 425, 426, 427  # the same on every architecture that torch runs on
_TASKRUN_FLAG, _SINGLE_ISSUER, _DEFER_TASKRUN = 1 << 9, 1 << 12, 1 << 13
_WIDE_ENTRIES = 1 << 10 | 1 << 11  # submissions of 128 bytes and completions of 32
_SQ_TASKRUN = 1 << 2
_FEATURE_RW_CUR_POS = 1 << 3  # stands for Linux 5.6, which has all that is used here
_GETEVENTS = 1
_REGISTER_FILES, _REGISTER_EVENTFD = 2, 4
_SQES_OFFSET = 0x10000000
_WRAP = 0xFFFFFFFF

# entries, completion entries, flags, features; then the offsets of each queue's fields in the shared mapping
_PARAMETERS = struct.Struct("=III8xI16x II8xI4xI12x II12xI16x")
# opcode, fd, offset, address, length, flags of the operation, tag, write stream
_SUBMISSION = struct.Struct("=B3xiQQIIQ4xB19x")
# opcode, fd, the driver's operation, tag, the driver's command
_COMMAND = struct.Struct("=B3xiI20xQ8x80s")
_COMPLETION = struct.Struct("=Qi4x")


def _bind(library: ctypes.CDLL) -> "ctypes._NamedFuncPointer":
    function = library.syscall
    function.argtypes = [ctypes.c_long] * 7
    function.restype = ctypes.c_long
    return function


_syscall, _quick_syscall = _bind(libc), _bind(quick_libc)


_outlasting: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


def keep_open_with_rings(file: io.FileIO) -> None:
    """Have each ring that is made from now on keep a file open, and so keep its locks after a kill.

    The kernel frees a ring only when its last command has ended, which may be well after its process has.
    """
    _outlasting.add(file)


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def _setup(depth: int, flags: int) -> tuple[int, tuple[int, ...]]:
    parameters = bytearray(_PARAMETERS.size)
    struct.pack_into("=I", parameters, 8, flags)
    fd = _checked(_syscall(_SETUP, depth, address_of(parameters), 0, 0, 0, 0))
    return fd, _PARAMETERS.unpack(parameters)


class Ring:
    """One io_uring. Its user keeps at most `depth` operations outstanding, so neither queue can overflow."""

    def __init__(self, depth: int, *, wide: bool = False) -> None:
        """Only a `wide` ring can carry a driver's own commands."""
        shape = _WIDE_ENTRIES if wide else 0
        self._submission_bytes, self._completion_bytes = _SUBMISSION.size << wide, _COMPLETION.size << wide
        try:
            self._fd, parameters = _setup(depth, shape | _TASKRUN_FLAG | _SINGLE_ISSUER | _DEFER_TASKRUN)
        except OSError as error:
            if error.errno != errno.EINVAL or platform.machine() != "x86_64":
                raise
            self._fd, parameters = _setup(depth, shape)
        self.eventfd = -1
        """Readable when there may be completions."""
        self.thread = threading.current_thread()
        """The only thread that may use the ring."""
        self._freed: io.FileIO | None = None
        self._signals = ctypes.byref(ctypes.c_uint64())
        try:
            self._map(*parameters)
            self.eventfd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            handle = ctypes.c_int(self.eventfd)
            _checked(_syscall(_REGISTER, self._fd, _REGISTER_EVENTFD, ctypes.addressof(handle), 1, 0, 0))
            self._open_pipe()
        except OSError:
            self.close()
            raise
        keep_private(self)

    def _map(self, depth: int, slots: int, flags: int, features: int, *offsets: int) -> None:
        if not features & _FEATURE_RW_CUR_POS:
            raise OSError(errno.ENOSYS, "the kernel is older than 5.6")
        sq_head, sq_tail, sq_flags, sq_array, cq_head, cq_tail, self._completions = offsets
        self.depth, self._completion_slots = depth, slots
        shared_bytes = max(sq_array + 4 * depth, self._completions + self._completion_bytes * slots)
        self._shared = mmap.mmap(self._fd, shared_bytes)
        self._submissions = mmap.mmap(self._fd, depth * self._submission_bytes, offset=_SQES_OFFSET)
        self._words = memoryview(self._shared).cast("I")  # loads and stores a head or a tail in one piece
        self._sq_head, self._sq_tail, self._cq_head, self._cq_tail = (
            offset // 4 for offset in (sq_head, sq_tail, cq_head, cq_tail)
        )
        self._sq_flags = sq_flags // 4
        for position in range(depth):
            self._words[sq_array // 4 + position] = position

    def _open_pipe(self) -> None:
        """Give the ring the only writing end of a pipe. The kernel closes that when it frees the ring."""
        reading, writing = os.pipe()
        self._freed = keep_private(io.FileIO(reading))
        with keep_private(io.FileIO(writing, "w")):
            fds = array("i", [writing, *(file.fileno() for file in list(_outlasting) if not file.closed)])
            _checked(_syscall(_REGISTER, self._fd, _REGISTER_FILES, *fds.buffer_info(), 0, 0))

    def abandon(self) -> io.FileIO:
        """Close the ring, from any thread. Return a pipe that turns readable once no operation touches memory."""
        freed, self._freed = self._freed, None
        assert freed is not None
        self.close()
        return freed

    @property
    def closed(self) -> bool:
        return self._fd < 0

    def push(
        self, tag: int, opcode: int, fd: int, offset: int, address: int, length: int, flags: int, stream: int
    ) -> None:
        self._put(_SUBMISSION, opcode, fd, offset, address, length, flags, tag, stream)

    def push_command(self, tag: int, fd: int, operation: int, command: bytes) -> None:
        self._put(_COMMAND, _OP_COMMAND, fd, operation, tag, command)

    def _put(self, layout: struct.Struct, *fields: object) -> None:
        """Queue an entry, or nothing if this raises. The kernel reads none before `submit`."""
        tail = self._words[self._sq_tail]
        layout.pack_into(self._submissions, tail % self.depth * self._submission_bytes, *fields)
        self._words[self._sq_tail] = (tail + 1) & _WRAP

    def submit(self) -> bool:
        """Hand the kernel all that was pushed. Return False if it is short of memory and wants a retry."""
        while waiting := (self._words[self._sq_tail] - self._words[self._sq_head]) & _WRAP:
            try:
                if not _checked(_quick_syscall(_ENTER, self._fd, waiting, 0, 0, 0, 0)):
                    return False
            except InterruptedError:
                continue
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.EBUSY, errno.ENOMEM):
                    return False
                raise
        return True

    def retract(self) -> int:
        """Take back all that was pushed and that the kernel has not seen. Return how many entries that was."""
        count = (self._words[self._sq_tail] - self._words[self._sq_head]) & _WRAP
        self._words[self._sq_tail] = self._words[self._sq_head]
        return count

    def reap(self, outstanding: int) -> list[tuple[int, int]]:
        """Return the (tag, result) of each of the `outstanding` operations that has completed, without waiting."""
        if self.closed:  # in a forked child, whose loop still hears the parent's eventfd
            return []
        found = self._completed()
        # To post those has signalled the eventfd once more. If it were cleared first, that would wake the loop in vain.
        quick_libc.eventfd_read(self.eventfd, self._signals)
        # One enter runs a bounded amount of deferred work, and what it leaves does not signal again.
        while len(found) < outstanding:
            if not (more := self._completed()):
                # Work that another CPU was still linking into the queue does not signal either, nor does any after it.
                if self._words[self._sq_flags] & _SQ_TASKRUN:
                    quick_libc.eventfd_write(self.eventfd, ctypes.c_uint64(1))
                break
            found += more
        return found

    def _completed(self) -> list[tuple[int, int]]:
        _quick_syscall(_ENTER, self._fd, 0, 0, _GETEVENTS, 0, 0)
        found, words = [], self._words
        head, tail = words[self._cq_head], words[self._cq_tail]
        while head != tail:
            at = self._completions + head % self._completion_slots * self._completion_bytes
            found.append(_COMPLETION.unpack_from(self._shared, at))
            head = (head + 1) & _WRAP
        words[self._cq_head] = head
        return found

    def close(self) -> None:
        for name in ("_words", "_shared", "_submissions"):  # each mapping holds the ring open
            vars(self).pop(name, None)
        if self._freed is not None:
            self._freed.close()
        fds, self._fd, self.eventfd = (self._fd, self.eventfd), -1, -1
        for fd in fds:
            if fd >= 0:
                os.close(fd)

    def __del__(self) -> None:
        if hasattr(self, "_freed"):
            self.close()

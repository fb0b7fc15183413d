"""Taking io_uring away from this process, the way a container's default profile does."""

import ctypes
import errno
import struct

_NO_NEW_PRIVS, _SET_SECCOMP, _MODE_FILTER = 38, 22, 2
_IO_URING_SETUP = 425


def forbid_io_uring():
    steps = [
        (0x20, 0, 0, 0),  # load the call's number
        (0x15, 0, 1, _IO_URING_SETUP),  # skip the next step unless it is this one
        (0x06, 0, 0, 0x00050000 | errno.EPERM),  # fail
        (0x06, 0, 0, 0x7FFF0000),  # allow
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl, number = ctypes.CDLL(None).prctl, ctypes.c_ulong
    assert prctl(_NO_NEW_PRIVS, number(1), number(0), number(0), number(0)) == 0
    assert prctl(_SET_SECCOMP, number(_MODE_FILTER), program) == 0

"""The few calls of CUDA's or ROCm's runtime that torch does not offer. Each has a fallback, so all are optional."""

import ctypes
import os
from contextlib import suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any, NamedTuple, Self

# A look-up in one of torch's own libraries finds the runtime that torch uses, even if the process has loaded others.
_LIBRARIES = {"cuda": "libc10_cuda.so", "hip": "libc10_hip.so"}
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "ThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "StreamCreateWithPriority": (POINTER(c_void_p), c_uint, c_int),
    "DeviceGetPCIBusId": (c_char_p, c_int, c_int),
    "MemcpyAsync": (c_void_p, c_void_p, c_size_t, c_int, c_void_p),
    "Memcpy2DAsync": (c_void_p, c_size_t, c_void_p, c_size_t, c_size_t, c_size_t, c_int, c_void_p),
    "GetLastError": (),
}
# These have the same values in both runtimes.
CAPTURE_RELAXED = 2
_STREAM_NON_BLOCKING = 1
_DIRECTION_BY_ADDRESS = 4


class StridedCopy(NamedTuple):
    """`rows` runs of `width_bytes` each. The pitches are the distances from one run's start to the next one's."""

    dest: int
    source: int
    width_bytes: int
    rows: int = 1
    dest_pitch: int = 0
    source_pitch: int = 0


class GpuRuntime:
    """The runtime library that torch has loaded. Its calls act on the calling thread's current device."""

    def __init__(self, prefix: str, library: str) -> None:
        self._prefix = prefix
        self._quick = _bound(ctypes.PyDLL(library, os.RTLD_NOLOAD), prefix)  # these keep the GIL
        self._slow = _bound(ctypes.CDLL(library, os.RTLD_NOLOAD), prefix)

    @classmethod
    def find(cls) -> Self | None:
        """Return None if torch has linked the runtime statically, or the runtime lacks one of the calls."""
        for prefix, library in _LIBRARIES.items():
            with suppress(OSError, AttributeError):
                return cls(prefix, library)
        return None

    def exchange_capture_mode(self, mode: int) -> int:
        """Set how this thread's calls bear on a graph capture, and return how they did before."""
        value = c_int(mode)
        self._has_worked(self._quick["ThreadExchangeStreamCaptureMode"](byref(value)))
        return value.value

    def new_stream(self, priority: int) -> int | None:
        """Return the handle of a stream that does not wait for the default stream."""
        stream = c_void_p()
        code = self._slow["StreamCreateWithPriority"](byref(stream), _STREAM_NON_BLOCKING, priority)
        return stream.value if self._has_worked(code) else None

    def pci_address(self, device_index: int) -> str | None:
        """Return a device's address as sysfs spells it."""
        text = ctypes.create_string_buffer(32)
        code = self._slow["DeviceGetPCIBusId"](text, len(text), device_index)
        return text.value.decode().lower() if self._has_worked(code) else None

    def copy(self, copy: StridedCopy, stream: int, *, may_block: bool) -> None:
        """Queue a copy. Unless it `may_block`, keep the GIL, which beside a busy thread takes 5 ms to get back."""
        calls, kind = self._slow if may_block else self._quick, _DIRECTION_BY_ADDRESS
        dest, source, width_bytes, rows, dest_pitch, source_pitch = copy
        strided = dest, dest_pitch, source, source_pitch, width_bytes, rows
        if rows > 1 and self._has_worked(calls["Memcpy2DAsync"](*strided, kind, stream)):
            return
        for row in range(rows):
            code = calls["MemcpyAsync"](dest + row * dest_pitch, source + row * source_pitch, width_bytes, kind, stream)
            if not self._has_worked(code):
                raise RuntimeError(f"{self._prefix}MemcpyAsync failed with error {code}.")

    def _has_worked(self, code: int) -> bool:
        """A failure is cleared, or torch would report it as that of this thread's next kernel."""
        if code:
            self._quick["GetLastError"]()
        return not code


def _bound(library: ctypes.CDLL, prefix: str) -> dict[str, Any]:
    calls = {name: getattr(library, prefix + name) for name in _ARGUMENTS}
    for name, call in calls.items():
        call.argtypes = _ARGUMENTS[name]
    return calls

"""A stand-in for `torch.cuda` on CPU tensors. Queued work runs only when something waits for it.

That is the latest order that a real GPU may choose, so a missing fence shows as stale bytes every time.
"""

import ctypes
import threading
from collections import deque
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvtier.memory import gpu
from kvtier.memory.gpu_runtime import CAPTURE_RELAXED


class Stream:
    def __init__(self, device=None, priority=0):
        self._work, self._running = deque(), threading.RLock()
        self.queued = self.done = 0
        self.cuda_stream = self

    def enqueue(self, work):
        self._work.append(work)
        self.queued += 1

    def run_until(self, position):
        if self.done >= position:
            return
        with self._running, torch.inference_mode():
            while self.done < position:
                self._work.popleft()()
                self.done += 1

    def synchronize(self):
        self.run_until(self.queued)

    def wait_event(self, event):
        self.enqueue(event.run)


class Event:
    def __init__(self, api):
        self._api, self._stream, self._position, self.device = api, None, 0, None

    def record(self, stream):
        self._stream, self._position, self.device = stream, stream.queued, "cpu"

    def query(self):
        self._api.note_unsafe_call()
        return self._stream.done >= self._position

    def synchronize(self):
        self._api.note_unsafe_call()
        self._api.host_may_wait.wait()
        self.run()

    def run(self):
        self._stream.run_until(self._position)


class _Deferred(TorchDispatchMode):
    def __init__(self, stream, kernels):
        super().__init__()
        self._stream, self._kernels = stream, kernels

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.ops.aten.detach.default and torch.__version__ < (2, 5):
            # Under a dispatch mode, these versions end `view(dtype)` with a detach that refuses an inference tensor.
            (tensor,) = args
            with torch.inference_mode(False):
                place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
                return torch.empty(0, dtype=tensor.dtype).set_(*place)
        if not function._schema.is_mutable:
            return function(*args, **kwargs)
        self._kernels.append(function.__name__)
        if function is torch.ops.aten.index_put_.default and torch.are_deterministic_algorithms_enabled():
            # CUDA's deterministic kernel multiplies each value by one, which changes some floating-point bits.
            self._stream.enqueue(lambda: function(*args[:2], args[2] * torch.ones_like(args[2]), *args[3:], **kwargs))
            return args[0]
        self._stream.enqueue(lambda: function(*args, **kwargs))
        return kwargs.get("out", args[0])


class LateGpu:
    """It stands for the runtime library too."""

    Stream = Stream

    def __init__(self):
        self.kernels, self.copies = [], []
        self.registered = {}
        self.refuses = lambda address: False
        """Whether a registration fails."""
        self.host_may_wait = threading.Event()
        """While it is clear, a thread that waits for an event hangs. So work runs only when another stream needs it."""
        self.host_may_wait.set()
        self.capturing, self.voided_captures = None, 0
        """The stream that is being captured, and how many calls would have voided that."""
        self.pci = None
        self._default = Stream()
        self._thread = threading.local()

    def Event(self, blocking=False):
        return Event(self)

    def ExternalStream(self, handle, device):
        return handle

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self._default)

    def device(self, device):
        return nullcontext()

    def is_current_stream_capturing(self):
        return self.current_stream() is self.capturing

    def note_unsafe_call(self):
        if self.capturing and getattr(self._thread, "capture_mode", 0) != CAPTURE_RELAXED:
            self.voided_captures += 1

    @contextmanager
    def stream(self, stream):
        before, self._thread.stream = self.current_stream(), stream
        try:
            with _Deferred(stream, self.kernels):
                yield
        finally:
            self._thread.stream = before

    def use(self, stream):
        """Make a stream this thread's current one, without deferring its torch calls."""
        self._thread.stream = stream

    def cudart(self):
        return self

    def cudaHostRegister(self, address, length, flags):
        self.note_unsafe_call()
        if self.refuses(address):
            return 2
        self.registered[address] = length
        return 0

    def cudaHostUnregister(self, address):
        del self.registered[address]

    def exchange_capture_mode(self, mode):
        before, self._thread.capture_mode = getattr(self._thread, "capture_mode", 0), mode
        return before

    def new_stream(self, priority):
        return Stream()

    def pci_address(self, index):
        return self.pci

    def copy(self, copy, stream, *, may_block):
        def move():
            for row in range(copy.rows):
                ctypes.memmove(copy.dest + row * copy.dest_pitch, copy.source + row * copy.source_pitch, width)

        width = copy.width_bytes
        for first, pitch in (copy.dest, copy.dest_pitch), (copy.source, copy.source_pitch):
            end = first + (copy.rows - 1) * pitch + width
            for start, length in self.registered.copy().items():
                assert not start <= first < start + length < end, "a copy runs out of its registration"
        self.copies.append(copy)
        stream.enqueue(move)


def install(monkeypatch):
    api = LateGpu()
    api.gpu = device = gpu.Gpu(api, torch.device("cpu"), api)
    device.bytes_at, device.pinned = gpu.host_bytes, lambda count: np.empty(count, np.int64)
    monkeypatch.setattr(gpu, "gpu_for", lambda _: device)
    return api

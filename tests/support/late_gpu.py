"""A stand-in for `torch.cuda` on CPU tensors. Queued work runs only when something waits for it.

That is the latest order that a real GPU may choose, so a missing fence shows as stale bytes every time.
"""

import threading
from collections import deque
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvtier.memory import gpu
from kvtier.memory.buffers import MEMORY


class Stream:
    def __init__(self, device=None, priority=0):
        self._work, self._running = deque(), threading.RLock()
        self.queued = self.done = 0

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
        self.enqueue(event.synchronize)


class Event:
    def __init__(self, blocking=False):
        self._stream, self._position = None, 0

    def record(self, stream):
        self._stream, self._position = stream, stream.queued

    def query(self):
        return self._stream.done >= self._position

    def synchronize(self):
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
    Stream, Event = Stream, Event

    def __init__(self):
        self.kernels = []
        self.registered = {}
        self.registration_error = 0
        self._default = Stream()
        self._thread = threading.local()

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self._default)

    def set_device(self, device):
        pass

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
        if not self.registration_error:
            self.registered[address] = length
        return self.registration_error

    def cudaHostUnregister(self, address):
        del self.registered[address]


def install(monkeypatch):
    api = LateGpu()
    streams = gpu.Gpu(api, torch.device("cpu"))
    streams.bytes_at = lambda address, size: torch.frombuffer(MEMORY[address : address + size], dtype=torch.uint8)
    monkeypatch.setattr(gpu, "gpu_for", lambda device: streams)
    return api

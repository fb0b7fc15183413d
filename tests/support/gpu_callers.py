"""An engine whose compute is queued on a stream of its own, and is still to run when the call returns."""

from contextlib import contextmanager

import torch

_SPIN_CYCLES = 200_000_000


@contextmanager
def no_memory_left():
    """Hold all the GPU memory that torch can still get, as an engine's pool does."""
    fillers, size_bytes = [], 1 << 36
    while size_bytes >= 512:
        try:
            fillers.append(torch.empty(size_bytes, dtype=torch.uint8, device="cuda"))
        except torch.cuda.OutOfMemoryError:
            size_bytes //= 2
    yield
    fillers.clear()


class _Caller:
    def new_event(self):
        return self.api.Event()

    def event(self):
        """Return an event that marks the compute which is queued so far."""
        (event := self.new_event()).record(self.stream)
        return event


class Late(_Caller):
    device = "cpu"

    def __init__(self, api):
        self.api, self.stream = api, api.Stream()

    @contextmanager
    def on_own_stream(self):
        before = self.api.current_stream()
        self.api.use(self.stream)
        yield
        self.api.use(before)

    def compute(self, work):
        self.stream.enqueue(work)

    launch = compute


class Real(_Caller):
    device, api = "cuda", torch.cuda

    def __init__(self):
        self.stream = torch.cuda.Stream()

    def on_own_stream(self):
        return torch.cuda.stream(self.stream)

    def launch(self, work):
        """Queue work at once, with no delay in front of it."""
        with self.on_own_stream():
            work()

    def compute(self, work):
        torch.cuda.synchronize()
        with self.on_own_stream():
            torch.cuda._sleep(_SPIN_CYCLES)
            work()

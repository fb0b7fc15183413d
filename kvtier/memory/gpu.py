"""Side streams, events and registration, for CUDA and ROCm builds of torch, which both speak `torch.cuda`."""

import asyncio
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch

from kvtier.memory.buffers import Run, Runs
from kvtier.runtime.workers import run_alone

REGISTRATION_BYTES = 1 << 30
"""Host memory is registered in pieces that end at multiples of this. Drivers refuse one huge range."""

_AHEAD_OF_COMPUTE = -1  # a stream priority, so that a short gather does not queue behind a long kernel
_REGISTER_PORTABLE = 1  # pinned for every device, not only the current one

log = logging.getLogger("kvtier")


@dataclass(slots=True)
class GpuFence:
    """A point in the caller's stream: what the caller had queued when it called."""

    stream: Any
    event: Any
    _watcher: asyncio.Future[None] | None = None

    async def passed(self) -> None:
        """Wait for the fence on the loop, where a deadline can end the wait. A queued copy cannot be recalled."""
        if not self.event.query():
            self._watcher = self._watcher or asyncio.ensure_future(run_alone(self.event.synchronize))
            await asyncio.shield(self._watcher)


class Gpu:
    """One GPU's side streams and registrations. `api` is `torch.cuda`."""

    def __init__(self, api: Any, device: torch.device) -> None:
        self.api, self._device = api, device
        self._threads = threading.local()

    def fence(self, stream: Any = None) -> GpuFence:
        """Mark the present end of a stream, by default the calling thread's current one."""
        stream = stream or self.api.current_stream(self._device)
        event = self.api.Event(blocking=True)
        event.record(stream)
        return GpuFence(stream, event)

    @contextmanager
    def side_stream(self, after: GpuFence | None) -> Iterator[None]:
        """Run the body's copies on this thread's own stream, behind `after`, and leave when they are done.

        Whatever the caller queues after that, on any stream, therefore follows the copies.
        """
        if not hasattr(self._threads, "stream"):
            self.api.set_device(self._device)  # a new thread would otherwise make a context on device 0
            self._threads.stream = self.api.Stream(self._device, priority=_AHEAD_OF_COMPUTE)
        stream = self._threads.stream
        if after is not None:
            stream.wait_event(after.event)
        try:
            with self.api.stream(stream):
                yield
        finally:
            self.fence(stream).event.synchronize()

    def bytes_at(self, address: int, size_bytes: int) -> torch.Tensor:
        """Return a tensor over device addresses. It owns nothing, and may span gaps that nothing must touch."""
        array = {"shape": (size_bytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=self._device)

    def register(self, address: int, size_bytes: int) -> Any:
        """Pin host memory for DMA. Return how to undo that, or None if the driver refused.

        A refusal is reported again by the thread's next kernel launch, so call this on a thread of its own.
        """
        self.api.set_device(self._device)
        runtime = self.api.cudart()
        registered: list[int] = []

        def unregister() -> None:
            for start in registered:
                runtime.cudaHostUnregister(start)

        for start, length in split_at_registrations([(address, size_bytes)]):
            if code := int(runtime.cudaHostRegister(start, length, _REGISTER_PORTABLE)):
                log.warning("The GPU driver would not pin host memory (error %d), so copies will be slower.", code)
                unregister()
                return None
            registered.append(start)
        return unregister


def split_at_registrations(runs: Runs) -> Iterator[Run]:
    """Cut runs where registrations meet, since the driver refuses a copy that spans two."""
    for address, length in runs:
        while length:
            step = min(length, REGISTRATION_BYTES - address % REGISTRATION_BYTES)
            yield address, step
            address, length = address + step, length - step


@cache
def gpu_for(device: torch.device) -> Gpu | None:
    """Return the device's streams, or None for the CPU."""
    return Gpu(torch.cuda, device) if device.type == "cuda" else None


def current_gpu() -> Gpu | None:
    """Return the current device if this process already uses one."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return None
    return gpu_for(torch.device("cuda", torch.cuda.current_device()))

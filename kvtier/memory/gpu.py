"""One GPU's streams, events and pinned memory, for CUDA and ROCm builds of torch, which both speak `torch.cuda`.

- Every call to the GPU is made inside `Gpu.entered`. So none makes a context on another device, and none voids a
  graph capture on another thread.
- A copy is queued only once the host has seen its caller's fence pass. So one caller's compute never holds up a lane.
"""

import asyncio
import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvtier.errors import KVTierError
from kvtier.memory import pinning
from kvtier.memory.arena import Registration
from kvtier.memory.buffers import MEMORY, Runs, pair
from kvtier.memory.copier import LANES
from kvtier.memory.gpu_runtime import CAPTURE_RELAXED, GpuRuntime, StridedCopy
from kvtier.memory.lanes import Lane
from kvtier.memory.queueing import wait_or_defer
from kvtier.runtime.numa import node_of_pci_device
from kvtier.runtime.workers import run_alone

_AHEAD_OF_COMPUTE = -1  # a stream priority, so that a short gather does not queue behind a long kernel
_MAX_QUICK_COPIES = 64  # more could fill the stream's queue, and the call that finds it full blocks

Events = dict[Lane, Any]
"""The latest event that has been recorded on each lane."""


@dataclass(slots=True)
class GpuFence:
    """What a caller's copies wait for: the work that its `stream` had queued at the call, or an event of its own."""

    gpu: "Gpu"
    stream: Any
    event: Any
    """None once it is known to have passed."""
    _watcher: asyncio.Future[None] | None = None

    async def passed(self) -> None:
        """Wait for the fence on the loop, where a deadline can end the wait. A queued copy cannot be recalled."""
        if self.event is not None and self._watcher is None:
            with self.gpu.entered():
                if not self.event.query():
                    self._watcher = run_alone(self.gpu.synchronize, [self.event])
        if self._watcher is not None:
            await asyncio.shield(self._watcher)
        self.event = None


class Gpu:
    """One device, which all caches of the process share. `api` is `torch.cuda`."""

    def __init__(self, api: Any, device: torch.device, runtime: GpuRuntime | None) -> None:
        self.api, self.device, self.runtime = api, device, runtime
        self.planning = threading.RLock()
        """Held while a call's tables are built, so that its threads do not each build them."""
        self.has_kernels = False
        """Whether the kernels of the copies have been loaded."""
        self._threads = threading.local()
        self._lock = threading.Lock()
        self._lanes: dict[tuple[bool | None, int], Lane] = {}
        self._turns = {inward: itertools.cycle(range(LANES)) for inward in (True, False)}
        self._users: set[object] = set()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make this the thread's device for a while. Torch sets the earlier one again only if that has a context."""
        with self.api.device(self.device.index):
            before = self.runtime.exchange_capture_mode(CAPTURE_RELAXED) if self.runtime else 0
            try:
                yield
            finally:
                if self.runtime:
                    self.runtime.exchange_capture_mode(before)

    @cached_property
    def numa_node(self) -> int | None:
        with self.entered():
            address = self.runtime.pci_address(self.device.index) if self.runtime else None
        return node_of_pci_device(address) if address else None

    def fence(self, stream: Any = None) -> GpuFence:
        """Mark the present end of a stream, by default the calling thread's current one."""
        with self.entered():
            stream = stream or self.api.current_stream(self.device.index)
            return GpuFence(self, stream, self._record(stream))

    def caller_fence(self, after: Any) -> GpuFence:
        """Return the fence that a call's `after=` asks for. Only the caller's thread can."""
        self.check_not_capturing()
        if after is None:
            return self.fence()
        return GpuFence(self, self.api.current_stream(self.device.index), None if after is False else after)

    def check_not_capturing(self) -> None:
        with self.api.device(self.device.index):
            if self.api.is_current_stream_capturing():
                raise KVTierError(
                    "The current stream is being captured into a graph, which cannot hold kvtier's copies or wait "
                    "for them. Call kvtier outside the capture."
                )

    def make_stream_wait(self, events: Sequence[Any]) -> None:
        """Have the calling thread's current stream wait for recorded events."""
        self.check_not_capturing()
        with self.entered():
            stream = self.api.current_stream(self.device.index)
            for event in events:
                stream.wait_event(event)

    def synchronize(self, events: Sequence[Any]) -> None:
        with self.entered():
            for event in events:
                if not event.query():  # which is too short for another thread to take the GIL
                    event.synchronize()

    def reserve_scratch(self, user: object) -> bool:
        """Keep every lane's scratch until `user` releases it. Return False if the device has no room for it."""
        with self._lock:
            self._users.add(user)
        try:
            with self.entered(), torch.inference_mode():
                for lane in [self._lane(inward, number) for inward in (True, False) for number in range(LANES)]:
                    with lane.lock, self.api.stream(lane.stream):
                        lane.scratch()
        except torch.cuda.OutOfMemoryError:
            self.release_scratch(user)
            return False
        return True

    def release_scratch(self, user: object) -> None:
        with self._lock, self.entered():
            self._users.discard(user)
            for lane in () if self._users else self._lanes.values():
                lane.drop_scratch()

    @contextmanager
    def copying(self, *, wait: bool = True) -> Iterator[Events]:
        """Surround uses of `lane`, and leave when their work is done. Inside another `copying`, only that one waits.

        Whatever the caller queues after that, on any stream, therefore follows the copies. Without `wait`, the user
        of the events must see to that. Inference mode lets the copies write tensors that were made in it.
        """
        if (outer := getattr(self._threads, "events", None)) is not None:
            yield outer
            return
        events: Events = {}
        self._threads.events, must_wait = events, True
        try:
            with self.entered(), torch.inference_mode():
                yield events
            must_wait = wait
        finally:
            self._threads.events = None
            if must_wait:
                wait_or_defer(partial(self.synchronize, list(events.values())))

    @contextmanager
    def lane(self, inward: bool | None) -> Iterator[Lane]:
        """Queue the body's work on the next lane of a direction. Two lanes let one's kernel run beside the other's DMA.

        The direction None is for small jobs, which then do not queue behind bulk copies.
        """
        with self.copying() as events, ExitStack() as stack:
            lane = self._lane(inward, 0 if inward is None else next(self._turns[inward]))
            stack.enter_context(lane.lock)
            stack.enter_context(self.api.stream(lane.stream))
            try:
                yield lane
            finally:
                events[lane] = self._record(lane.stream)

    def queue_copies(
        self, lane: Lane, mine: Sequence[Sequence[int]], theirs: Runs, *, inward: bool, on_gpu: bool
    ) -> None:
        """Copy `theirs` into runs of this GPU's memory, or out of them. `theirs` is in host memory unless `on_gpu`."""
        pieces = list(pair(mine, theirs if on_gpu else list(pinning.split_at_registrations(theirs))))
        if self.runtime is None:
            for address, other, length in pieces:
                own, tensor = self.bytes_at(address, length), (self.bytes_at if on_gpu else host_bytes)(other, length)
                (own if inward else tensor).copy_(tensor if inward else own, non_blocking=True)
            return
        # A driver refuses one copy that spans two allocations, which several runs of device memory may be.
        copies = pinning.strided_copies(pieces) if len(mine) == 1 else [StridedCopy(*piece) for piece in pieces]
        may_block = len(copies) > _MAX_QUICK_COPIES or not (on_gpu or pinning.is_registered(theirs[0][0]))
        for copy in copies:
            self.runtime.copy(copy if inward else _reversed(copy), lane.stream.cuda_stream, may_block=may_block)

    def upload(self, lane: Lane, address: int, numbers: NDArray[np.int64]) -> None:
        """Queue the copy of a part of an array that `pinned` has made."""
        if self.runtime is None:
            self.bytes_at(address, numbers.nbytes).copy_(host_bytes(numbers.ctypes.data, numbers.nbytes), True)
        else:
            copy = StridedCopy(address, numbers.ctypes.data, numbers.nbytes)
            self.runtime.copy(copy, lane.stream.cuda_stream, may_block=False)

    def pinned(self, count: int) -> NDArray[np.int64]:
        """Return an array that a copy can read without blocking. It must outlive the copies that are queued."""
        with self.entered():
            return torch.empty(count, dtype=torch.int64, device="cpu", pin_memory=True).numpy()

    def bytes_at(self, address: int, size_bytes: int) -> torch.Tensor:
        """Return a tensor over device addresses. It owns nothing, and may span gaps that nothing must touch."""
        array = {"shape": (size_bytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=self.device)

    def register(self, address: int, size_bytes: int) -> Registration:
        return pinning.register(self.api.cudart(), self.entered, address, size_bytes)

    def _record(self, stream: Any) -> Any:
        event = self.api.Event(blocking=True)
        event.record(stream)
        return event

    def _lane(self, inward: bool | None, number: int) -> Lane:
        """Torch deals its few streams out in turn, so one of those could be the caller's too, and be captured."""
        if (inward, number) not in self._lanes:
            with self._lock:
                if (inward, number) not in self._lanes:
                    if handle := self.runtime and self.runtime.new_stream(_AHEAD_OF_COMPUTE):
                        stream = self.api.ExternalStream(handle, self.device)
                    else:
                        stream = self.api.Stream(self.device, priority=_AHEAD_OF_COMPUTE)
                    self._lanes[inward, number] = Lane(stream, self.device)
        return self._lanes[inward, number]


def _reversed(copy: StridedCopy) -> StridedCopy:
    return StridedCopy(copy.source, copy.dest, copy.width_bytes, copy.rows, copy.source_pitch, copy.dest_pitch)


def host_bytes(address: int, length: int) -> torch.Tensor:
    return torch.frombuffer(MEMORY[address : address + length], dtype=torch.uint8)


@cache
def gpu_for(device: torch.device) -> Gpu | None:
    """Return a device that has its index, or None for the CPU."""
    return Gpu(torch.cuda, device, GpuRuntime.find()) if device.type == "cuda" else None


def resolve_device(name: str | torch.device, setting: str) -> torch.device:
    """Return a device with its index. `cuda` is the calling thread's current device."""
    device = torch.device(name)
    if device.type == "cpu":
        return device
    count = torch.cuda.device_count()
    if int(str(name).partition(":")[2] or 0) >= count:  # torch keeps only the lowest byte of an index
        raise KVTierError(
            f"{setting} is {str(name)!r}, but torch {torch.__version__} sees {count} GPUs. "
            "Name one that exists, or 'cpu'."
        )
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def gpu_in_use() -> Gpu | None:
    """Return the current device if torch has memory there. To touch any other could make a context on it."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return None
    device = torch.device("cuda", torch.cuda.current_device())
    return gpu_for(device) if torch.cuda.memory_reserved(device) else None

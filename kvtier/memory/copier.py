"""Copies between batches of buffers, each in its turn on the link that it uses."""

import os
from typing import Any

from kvtier.memory.buffers import Buffers, HostBuffers, copy, copy_runs
from kvtier.memory.pieces import Pieces, copy_vectors
from kvtier.memory.queueing import finish, queue_copy
from kvtier.runtime import clock
from kvtier.runtime.link_queue import LinkQueue
from kvtier.runtime.native_pool import NativePool
from kvtier.runtime.workers import Workers, stays_on_the_loop
from kvtier.settings import TransferSettings
from kvtier.transfer.flow import Flow
from kvtier.transfer.link import Link
from kvtier.transfer.window import InFlightWindow

COPY_BYTES = 16 << 20
"""The most in one copy, unless it is a single block."""
GPU_COPY_BYTES = 64 << 20
"""The same for a GPU, whose bus would move a smaller copy in less time than Python takes to prepare the next."""
QUEUED_COPIES = 8
"""How many copies of each direction are queued on a GPU at once, so that its bus does not wait for Python."""
GPU_BATCH_BYTES = 4 * GPU_COPY_BYTES
"""The most that takes one turn on a GPU's bus. The fewer batches a call plans, the sooner its first copy begins."""
LANES = 2
"""A GPU's streams for each direction."""
INDEX_BYTES, TABLE_BYTES = 4 << 20, 2 << 20
LANE_BYTES = GPU_COPY_BYTES + INDEX_BYTES + TABLE_BYTES
"""The scratch of one stream: a batch, the row numbers of its kernel, and the table that they are computed from."""
SCRATCH_BYTES = 2 * LANES * LANE_BYTES
"""What a process's caches together take on each GPU that they copy to or from."""

_MAX_THREADS = 4
_HBM_RANK = 1


class Copier:
    """A cache's threads and links for copies in host memory, to a GPU and from one."""

    def __init__(self, settings: TransferSettings) -> None:
        threads = max(1, min(_MAX_THREADS, len(os.sched_getaffinity(0)) - 1))  # the event loop keeps a core
        self.cpu = NativePool("cpu", threads)
        """The threads for host copies and checksums."""
        self._workers = {
            "host_copy": self.cpu,
            "hbm_write": Workers("to-gpu", LANES),
            "hbm_read": Workers("from-gpu", LANES),
        }
        # One thread queues a direction's copies, since threads that took turns would each wait for the GIL.
        self._queueing = {"hbm_write": Workers("queue-to-gpu", 1), "hbm_read": Workers("queue-from-gpu", 1)}
        rates = {"hbm_write": settings.hbm_write_rate, "hbm_read": settings.hbm_read_rate}
        # About a copy for each thread, so that the rest queue here, in fair order, and not at the threads.
        self.queues = {
            name: LinkQueue(
                Link(InFlightWindow(max(workers.count, 2) * COPY_BYTES, spare_bytes=COPY_BYTES), rates.get(name))
            )
            for name, workers in self._workers.items()
        }

    @property
    def bus_has_short_calls(self) -> bool:
        now_s = clock.now_s()
        return any(self.queues[name].link.window.is_narrowed(now_s) for name in self._queueing)

    async def copy(self, source: Buffers, dest: Buffers, flow: Flow) -> None:
        """Copy a batch. A cancel stops a copy that has not begun, and waits for one that has."""
        await source.ready()
        await dest.ready()
        name, size_bytes = link_between(source, dest), sum(source.sizes)
        queue, count = self.queues[name], len(source.sizes)
        max_bytes = queue.link.slice_bytes(size_bytes)
        if max_bytes < size_bytes and count > 1:
            step = max(count * max_bytes // size_bytes, 1)
            for start in range(0, count, step):
                stop = min(start + step, count)
                await self._copy(name, source.cut(start, stop), dest.cut(start, stop), flow)
        else:
            await self._copy(name, source, dest, flow)

    def close(self, *, wait: bool) -> None:
        for workers in (*self._queueing.values(), *self._workers.values()):
            workers.shutdown(wait)

    async def _copy(self, name: str, source: Buffers, dest: Buffers, flow: Flow) -> None:
        size_bytes = sum(source.sizes)
        if source.on_gpu or dest.on_gpu:
            # Beside short calls, the window narrows to a copy for each lane.
            window, copy_bytes = self.queues[name].link.window, min(size_bytes, max(GPU_COPY_BYTES, *source.sizes))
            window.widest_bytes = max(window.widest_bytes, QUEUED_COPIES * copy_bytes)
            window.narrowest_bytes = max(window.narrowest_bytes, LANES * copy_bytes)
        async with self.queues[name].turn(size_bytes, flow):
            if source.rank == dest.rank == 0 and stays_on_the_loop(size_bytes, flow.size_bytes):
                copy(source, dest)
            elif (source if source.rank > dest.rank else dest).on_gpu:  # with CPU tensors, the host has the last step
                queued = self._queueing[name].submit(queue_copy, source, dest)
                await self._workers[name].run_uninterrupted(finish, queued, keep=(source, dest))
            else:
                await self._workers[name].run_uninterrupted(*_plainest(source, dest), keep=(source, dest))


def _plainest(source: Buffers, dest: Buffers) -> tuple[Any, ...]:
    """Return a function that makes the copy, and its arguments. Where addresses say it all, it needs no GIL."""
    match source, dest:
        case HostBuffers(), HostBuffers():
            return copy_runs, source.runs, dest.runs
        case Pieces(), HostBuffers():
            return copy_vectors, source.vectors, dest.runs, True
        case HostBuffers(), Pieces():
            return copy_vectors, dest.vectors, source.runs, False
    return copy, source, dest


def link_between(source: Buffers, dest: Buffers) -> str:
    if source.rank == _HBM_RANK:
        return "hbm_read"
    return "hbm_write" if dest.rank == _HBM_RANK or dest.on_gpu else "hbm_read" if source.on_gpu else "host_copy"

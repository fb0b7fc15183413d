"""Copies between batches of buffers, each in its turn on the link that it uses."""

import os

from kvtier.devices.memory import Buffers, copy
from kvtier.devices.waiting import Gate, outlast
from kvtier.devices.workers import INLINE_BYTES, Workers
from kvtier.transfer.link import Priority

_IN_FLIGHT_BYTES = 128 << 20
_MOST_THREADS = 4


class Copier:
    def __init__(self) -> None:
        self.cpu = Workers("cpu", max(2, min(_MOST_THREADS, len(os.sched_getaffinity(0)))))
        """Host copies, and the SSD's checksums."""
        # Two threads each way: one prepares its batch while the other's is on the bus.
        self._links = {
            "host_copy": (Gate(_IN_FLIGHT_BYTES), self.cpu),
            "hbm_write": (Gate(_IN_FLIGHT_BYTES), Workers("to-gpu", 2)),
            "hbm_read": (Gate(_IN_FLIGHT_BYTES), Workers("from-gpu", 2)),
        }

    async def copy(self, source: Buffers, dest: Buffers, priority: Priority) -> None:
        """A cancel stops a copy that has not begun, and waits for one that has."""
        await source.ready()
        await dest.ready()
        link = "hbm_write" if dest.on_gpu else "hbm_read" if source.on_gpu else "host_copy"
        gate, workers = self._links[link]
        size_bytes = sum(source.sizes)
        async with gate.turn(size_bytes, priority):
            if size_bytes < INLINE_BYTES and source.rank == dest.rank == 0:
                copy(source, dest)
            else:
                await outlast(workers.run(copy, source, dest))

    def stats(self) -> dict[str, dict[str, int]]:
        return {name: gate.stats() for name, (gate, _) in self._links.items()}

    def close(self, *, wait: bool) -> None:
        for _, workers in self._links.values():
            workers.shutdown(wait)

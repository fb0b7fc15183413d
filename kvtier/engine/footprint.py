"""How much memory a cache takes, in one process and on a host that runs several."""

from dataclasses import dataclass
from typing import Self

from kvtier.memory.staging import REMOTE_SHARES, SHARES
from kvtier.settings import Settings
from kvtier.settings.units import format_size
from kvtier.tiers import secret

_IN_TRANSIT_BYTES = 96 << 20  # the shared tier's copies of what it sends and receives


@dataclass(frozen=True, slots=True)
class Footprint:
    """Capacities in RAM and on a GPU are each process's own. The store is shared."""

    processes: int
    process_ram_bytes: int
    process_gpu_bytes: int
    host_ram_bytes: int

    @classmethod
    def of(cls, settings: Settings, processes: int | None = None) -> Self:
        processes = processes or settings.worker.count
        hbm_bytes = settings.hbm.capacity if settings.hbm else 0
        gpu_bytes = hbm_bytes if settings.hbm and settings.hbm.device != "cpu" else 0
        ram_bytes = hbm_bytes - gpu_bytes
        ram_bytes += settings.host.capacity if settings.host else 0
        ram_bytes += sum(SHARES.values()) if settings.ssd else 0
        ram_bytes += SHARES["write"] if settings.ssd and secret.is_given(settings.ssd) else 0
        ram_bytes += sum(REMOTE_SHARES.values()) + _IN_TRANSIT_BYTES if settings.shared else 0
        return cls(processes, ram_bytes, gpu_bytes, ram_bytes * processes)

    def __str__(self) -> str:
        on_gpu = f" and {format_size(self.process_gpu_bytes)} on the GPU" if self.process_gpu_bytes else ""
        return (
            f"{format_size(self.process_ram_bytes)} of RAM{on_gpu} per process, "
            f"{format_size(self.host_ram_bytes)} of RAM per host with {self.processes} "
            + ("process" if self.processes == 1 else "processes")
        )

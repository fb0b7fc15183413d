"""How much memory a cache takes, in one process and on a host that runs several."""

from dataclasses import dataclass
from typing import Self

from kvtier.memory.copier import SCRATCH_BYTES
from kvtier.settings import Settings
from kvtier.settings.units import format_size
from kvtier.tiers import registry


@dataclass(frozen=True, slots=True)
class Footprint:
    """A cache's memory. Each process has its own RAM and GPU memory, so a host needs that many times as much."""

    processes: int
    process_ram_bytes: int
    process_gpu_bytes: int
    host_ram_bytes: int

    @classmethod
    def of(cls, settings: Settings, processes: int | None = None, gpus: int | None = None) -> Self:
        """`gpus` is on how many the cache has scratch. By default that is one if the settings name a GPU."""
        if gpus is None:
            gpus = int(bool({settings.gpu.device, settings.hbm and settings.hbm.device} - {None, "cpu"}))
        processes = processes or settings.worker.count
        uses = [tier_type.memory_use(settings) for tier_type in registry.configured(settings)]
        ram_bytes, gpu_bytes = sum(use.ram_bytes for use in uses), sum(use.gpu_bytes for use in uses)
        return cls(processes, ram_bytes, gpu_bytes + gpus * SCRATCH_BYTES, ram_bytes * processes)

    def __str__(self) -> str:
        on_gpu = f" and {format_size(self.process_gpu_bytes)} on the GPU" if self.process_gpu_bytes else ""
        return (
            f"{format_size(self.process_ram_bytes)} of RAM{on_gpu} per process, "
            f"{format_size(self.host_ram_bytes)} of RAM per host with {self.processes} "
            + ("process" if self.processes == 1 else "processes")
        )

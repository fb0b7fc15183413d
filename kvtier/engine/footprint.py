"""How much memory a cache takes, in one process and on a host that runs several."""

from dataclasses import dataclass
from typing import Self

from kvtier import machine
from kvtier.errors import KVTierError
from kvtier.memory.copier import SCRATCH_BYTES
from kvtier.settings import Settings
from kvtier.settings.units import format_size
from kvtier.tiers import registry


@dataclass(frozen=True, slots=True)
class Footprint:
    """A cache's memory. A host needs each process's own RAM and GPU memory that many times, and a pool once."""

    processes: int
    process_ram_bytes: int
    process_gpu_bytes: int
    host_ram_bytes: int
    pool_bytes: int

    @classmethod
    def of(cls, settings: Settings, processes: int | None = None, gpus: int | None = None) -> Self:
        """`gpus` is on how many the cache has scratch. By default that is one if the settings name a GPU."""
        if gpus is None:
            gpus = int(bool({settings.gpu.device, settings.hbm and settings.hbm.device} - {None, "cpu"}))
        processes = processes or settings.worker.count
        uses = [tier_type.memory_use(settings) for tier_type in registry.configured(settings)]
        ram_bytes, gpu_bytes = sum(use.ram_bytes for use in uses), sum(use.gpu_bytes for use in uses)
        pool_bytes = sum(use.pool_bytes for use in uses)
        gpu_bytes += gpus * SCRATCH_BYTES
        return cls(processes, ram_bytes, gpu_bytes, ram_bytes * processes + pool_bytes, pool_bytes)

    def __str__(self) -> str:
        on_gpu = f" and {format_size(self.process_gpu_bytes)} on the GPU" if self.process_gpu_bytes else ""
        pool = f"a pool of {format_size(self.pool_bytes)}, " if self.pool_bytes else ""
        return (
            f"{format_size(self.process_ram_bytes)} of RAM{on_gpu} per process, {pool}"
            f"{format_size(self.host_ram_bytes)} of RAM per host with {self.processes} "
            + ("process" if self.processes == 1 else "processes")
        )


def check_ram(settings: Settings, pool_bytes: int = 0) -> None:
    """Raise unless a process's footprint fits, with so much more for a pool. Too much would call the OOM killer."""
    needed_bytes, available_bytes = Footprint.of(settings).process_ram_bytes + pool_bytes, machine.available_ram_bytes()
    if needed_bytes and available_bytes is not None and needed_bytes > available_bytes:
        asked = f"host.capacity is {format_size(settings.host.capacity)}, but only" if settings.host else "Only"
        raise KVTierError(
            f"{asked} {format_size(max(available_bytes, 0))} of RAM is available, and the cache needs "
            f"{format_size(needed_bytes)} with its buffers. "
            f"{'Lower host.capacity, or raise' if settings.host else 'Raise'} the memory limit."
        )

"""What a cache keeps for the GPUs that it copies to and from: scratch memory on each, and its own RAM pinned.

Both are taken as early as the GPU is known: at open, at `attach`, or else at the first call with memory on it.
"""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kvtier.errors import KVTierError
from kvtier.memory.arena import Arena
from kvtier.memory.copier import SCRATCH_BYTES
from kvtier.runtime import clock
from kvtier.runtime.waiting import Tasks
from kvtier.runtime.workers import run_alone
from kvtier.settings import Settings
from kvtier.settings.units import format_size

if TYPE_CHECKING:
    from kvtier.memory.gpu import Gpu  # imports torch

RETRY_S = 5.0
"""Between tries to take scratch on a full GPU. Each makes torch empty its cache, which waits for the device."""

log = logging.getLogger("kvtier")


class CacheGpus:
    """One cache's GPUs. Its RAM is pinned for all of them, and kept on the NUMA node of the first."""

    def __init__(self, settings: Settings, tasks: Tasks) -> None:
        self._settings, self._tasks = settings, tasks
        self.hbm_device: Any = None
        """The `torch.device` that `hbm.device` names."""
        self.with_scratch: set[Gpu] = set()
        self._first: Gpu | None = None
        self._is_named = False
        self._retry_at_s: float | None = None
        self._unpinned: Sequence[Arena] = ()

    def choose(self, *, may_guess: bool) -> None:
        """Find the GPU that is known at open. Only the caller's thread can, since `cuda` is its current device."""
        hbm, name = self._settings.hbm, self._settings.gpu.device
        if not self._settings.enabled or (hbm is None and name is None and not may_guess):
            return
        from kvtier.memory import gpu  # which imports torch

        device = None if name is None else gpu.resolve_device(name, "gpu.device")
        if hbm is not None:
            follows = hbm.device == "cuda" and name not in (None, "cpu")
            self.hbm_device = device if follows else gpu.resolve_device(hbm.device, "hbm.device")
            if hbm.device != "cpu" and name not in (None, "cpu") and device != self.hbm_device:
                raise KVTierError(
                    f"gpu.device is {device}, but hbm.device is {self.hbm_device}. Leave one of them out."
                )
        named = (gpu.gpu_for(own) for own in (self.hbm_device, device) if own is not None)
        self._first = next(filter(None, named), None)
        self._is_named = self._first is not None
        if self._first is None and name is None and may_guess:
            self._first = gpu.gpu_in_use()

    async def open(self) -> int | None:
        """Take the scratch of the GPU that is known. Return the NUMA node for the cache's RAM, if there is one."""
        if self._first is not None:
            await run_alone(self.prepare if self._is_named else self._try_to_prepare, self._first)
        return self._numa_node(self._first)

    async def pin_at_open(self, arenas: Sequence[Arena]) -> None:
        if self._first is None:
            self._unpinned = arenas
            for arena in arenas:
                await run_alone(arena.bind, self._numa_node(None))
        else:
            await self._pin(arenas, self._first)

    def prepare(self, gpu: "Gpu") -> None:
        """Take the scratch and load the kernels, which may wait for the GPU. Any thread may call this."""
        if not self._try_to_prepare(gpu):
            raise KVTierError(_no_room(gpu))

    def use(self, gpu: "Gpu") -> bool:
        """Get ready for a call's copies, and return whether they have scratch. They work while RAM is being pinned."""
        if self._unpinned:
            arenas, self._unpinned = self._unpinned, ()
            self._tasks.spawn(self._pin(arenas, gpu))
        if gpu not in self.with_scratch and clock.now_s() >= (self._retry_at_s or 0) and not self._reserve(gpu):
            if self._retry_at_s is None:
                log.warning("%s Until it has, gets and puts end with the reason 'full'.", _no_room(gpu))
            self._retry_at_s = clock.now_s() + RETRY_S
        return gpu in self.with_scratch

    def close(self) -> None:
        while self.with_scratch:
            self.with_scratch.pop().release_scratch(self)

    def _try_to_prepare(self, gpu: "Gpu") -> bool:
        from kvtier.memory.row_table import load_kernels  # which imports torch

        if (has_scratch := self._reserve(gpu)) and not gpu.has_kernels:
            try:
                load_kernels(gpu)
                gpu.has_kernels = True
            except RuntimeError as error:
                log.warning(
                    "The kernels for %s could not be loaded yet, so the first copy will try: %s", gpu.device, error
                )
        return has_scratch

    def _reserve(self, gpu: "Gpu") -> bool:
        if gpu not in self.with_scratch and gpu.reserve_scratch(self):
            self.with_scratch.add(gpu)
        return gpu in self.with_scratch

    def _numa_node(self, gpu: "Gpu | None") -> int | None:
        if isinstance(node := self._settings.gpu.numa_node, int):
            return node
        return gpu.numa_node if gpu is not None and node == "auto" else None

    async def _pin(self, arenas: Sequence[Arena], gpu: "Gpu") -> None:
        for arena in arenas:
            await run_alone(arena.bind, self._numa_node(gpu))  # first, since pinned pages cannot move
            await run_alone(arena.register, gpu.register)


def _no_room(gpu: "Gpu") -> str:
    return (
        f"{gpu.device} has no room for the {format_size(SCRATCH_BYTES)} of scratch memory that copies need. "
        "Set gpu.device, and open the cache before the engine takes the rest."
    )

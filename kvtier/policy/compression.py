"""Whether a persistent tier packs a put's blocks."""

from collections.abc import Callable, Sequence
from typing import Literal

Mode = Literal["auto", "on", "off"]
Speed = Callable[[float], float]
"""Given the time, returns how many bytes a second a device has lately moved, or 0."""

PACKED_DTYPE = "bfloat16"

_MEASURABLE_BYTES = 1 << 20
_FRESH_S = 30.0


class CpuRate:
    """The best recent speed of one thread. A slower batch says more of page faults than of the CPU."""

    def __init__(self) -> None:
        self._bytes_per_s, self._measured_s = 0.0, 0.0

    def note(self, size_bytes: int, cpu_s: float, now_s: float) -> None:
        if size_bytes >= _MEASURABLE_BYTES and cpu_s > 0 and size_bytes / cpu_s >= (self.at(now_s) or 0):
            self._bytes_per_s, self._measured_s = size_bytes / cpu_s, now_s

    def at(self, now_s: float) -> float | None:
        """Return None without a recent measurement. Blocks are then packed, which provides one."""
        return self._bytes_per_s if self._bytes_per_s and now_s - self._measured_s < _FRESH_S else None


class Compression:
    """The `compression` setting for one tier, with what has been measured there."""

    def __init__(self, mode: Mode, threads: int, reads: Sequence[Speed] = (), writes: Sequence[Speed] = ()) -> None:
        """There is a speed in each direction for each of the tier's devices."""
        self.mode = mode
        self.why_not_packed: str | None = "nothing has been put"
        """Why the latest batch was stored raw, or None if packing was tried."""
        self.packing, self.unpacking = CpuRate(), CpuRate()
        self._threads, self._directions = threads, ((self.packing, writes), (self.unpacking, reads))

    def packs(self, dtype: str | None, now_s: float, *, has_vectors: bool) -> bool:
        """Decide for a batch, and keep the reason."""
        self.why_not_packed = self._why_not(dtype, now_s, has_vectors)
        return self.why_not_packed is None

    def _why_not(self, dtype: str | None, now_s: float, has_vectors: bool) -> str | None:
        if self.mode == "off":
            return "compression is off"
        if dtype not in (PACKED_DTYPE, None):
            return f"the dtype is {dtype}"
        if self.mode == "on":
            return None
        if dtype is None:
            return "the dtype is not known"
        if not has_vectors:
            return "the C module is missing, or has no vector code for this CPU"
        return None if self.keeps_up(now_s) else "the CPU packs or unpacks more slowly than the tier moves raw blocks"

    def keeps_up(self, now_s: float) -> bool:
        """Whether the threads pack and unpack at least as fast as the devices would move the blocks raw."""
        for cpu, speeds in self._directions:
            if (rate := cpu.at(now_s)) and rate * self._threads < sum(speed(now_s) for speed in speeds):
                return False
        return True

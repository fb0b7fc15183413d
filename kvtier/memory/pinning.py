"""Registering host memory with a GPU's driver, in pieces, and cutting copies so that none spans two pieces."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from kvtier.memory.arena import Registration
from kvtier.memory.buffers import Run, Runs
from kvtier.memory.gpu_runtime import StridedCopy
from kvtier.settings.units import format_size

REGISTRATION_BYTES = 1 << 30
"""Host memory is registered in pieces that end at multiples of this. Drivers refuse one huge range."""
RETRY_DELAYS_S = (0.05, 0.25)
"""The pauses before each further try to register the pieces that were refused. A refusal can be passing."""

_REGISTER_PORTABLE = 1  # pinned for every device, not only the current one
_MAX_PITCH = (1 << 31) - 1

_registered: dict[int, int] = {}  # the end of each piece, by its start

log = logging.getLogger("kvtier")


def register(
    cudart: Any, entered: Callable[[], AbstractContextManager[None]], address: int, size_bytes: int
) -> Registration:
    """Pin as much as the driver allows. `entered` surrounds calls to it.

    A refusal is reported again by the thread's next kernel launch, so call this on a thread of its own.
    """
    pinned: list[int] = []
    refused, error = list(split_at_registrations([(address, size_bytes)])), 0

    def unregister() -> None:
        with entered():
            for start in pinned:
                del _registered[start]
                cudart.cudaHostUnregister(start)

    for delay_s in (0, *RETRY_DELAYS_S):
        time.sleep(delay_s if refused else 0)
        pieces, refused = refused, []
        with entered():
            for start, length in pieces:
                if code := int(cudart.cudaHostRegister(start, length, _REGISTER_PORTABLE)):
                    refused.append((start, length))
                    error = code
                else:
                    _registered[start] = start + length
                    pinned.append(start)
    if refused_bytes := sum(length for _, length in refused):
        sizes = format_size(refused_bytes), format_size(size_bytes)
        log.warning("The GPU driver would not pin %s of %s (error %d), so copies will be slower.", *sizes, error)
    return Registration(size_bytes - refused_bytes, unregister)


def is_registered(address: int) -> bool:
    return any(start <= address < end for start, end in _registered.copy().items())


def split_at_registrations(runs: Runs) -> Iterator[Run]:
    """Cut runs where registrations meet, since the driver refuses a copy that spans two."""
    for address, length in runs:
        while length:
            step = min(length, REGISTRATION_BYTES - address % REGISTRATION_BYTES)
            yield address, step
            address, length = address + step, length - step


def strided_copies(pieces: Sequence[tuple[int, int, int]]) -> list[StridedCopy]:
    """Join copies of (dest, source, length) whose sources are equal, evenly spaced and in one registration.

    Each `dest` must begin where the one before it ends.
    """
    copies: list[StridedCopy] = []
    for dest, source, length in pieces:
        if copies and (last := copies[-1]).width_bytes == length:
            pitch = last.source_pitch or source - last.source
            is_even = source == last.source + last.rows * pitch and length <= pitch <= _MAX_PITCH
            is_aligned = not (pitch | length) % 4  # otherwise ROCm copies a row at a time, and slowly
            if is_even and is_aligned and source // REGISTRATION_BYTES == last.source // REGISTRATION_BYTES:
                copies[-1] = StridedCopy(last.dest, last.source, length, last.rows + 1, length, pitch)
                continue
        copies.append(StridedCopy(dest, source, length))
    return copies

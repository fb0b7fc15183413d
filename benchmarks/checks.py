"""What makes a figure count: the right bytes, from the disk."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from benchmarks import harness
from kvtier.settings.units import GIB


class Refused(Exception):
    """The run does not count."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Refused(otherwise)


def whole(result) -> None:
    require(result.reason is None, f"a call stopped short ({result.reason})")


def same(expected: np.ndarray, found: np.ndarray) -> None:
    require(harness.same_bytes(expected, found), "a get returned wrong bytes")


@contextmanager
def cold(size_bytes: int) -> Iterator[None]:
    """Refuse what the block did unless the kernel read this much from the disk for it."""
    before = harness.bytes_read_from_disk()
    yield
    cold_since(before, size_bytes)


def cold_since(before: int, size_bytes: int) -> None:
    read_bytes = harness.bytes_read_from_disk() - before
    require(read_bytes >= size_bytes, f"the read was warm: {read_bytes} of {size_bytes} bytes came from the disk")


@dataclass
class Stopwatch:
    """Adds up the time spent in its `with` blocks. CPU time is that of all the process's threads."""

    wall_s: float = 0.0
    cpu_s: float = 0.0

    def __enter__(self) -> "Stopwatch":
        self.cpu_s -= time.process_time()
        self.wall_s -= time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        self.wall_s += time.perf_counter()
        self.cpu_s += time.process_time()

    def gib_per_s(self, size_bytes: int) -> float:
        return size_bytes / GIB / self.wall_s

    def cpu_s_per_gib(self, size_bytes: int) -> float:
        return self.cpu_s / (size_bytes / GIB)

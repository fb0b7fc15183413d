"""Host memory by address.

The kernel takes addresses, and so do engines that own their pools, so a batch of blocks is described as
runs of (address, length). Whoever makes a `HostBuffers` puts the owner of the memory in `keep`.
"""

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from math import gcd
from operator import or_
from typing import ClassVar, Protocol, Self

from kvtier.native import with_c_job, with_c_version

PAGE_BYTES = 4096

Run = tuple[int, int]
Runs = Sequence[Run]

MEMORY = memoryview((ctypes.c_ubyte * (1 << 62)).from_address(0)).cast("B")
"""The whole address space. Slicing it is the cheapest way from an address to a buffer."""

# Below this, a copy is over sooner than the GIL could be handed to another thread and back.
_RELEASE_GIL_BYTES = 64 * 1024


class Buffers(Protocol):
    """A batch of blocks, in host memory, in the HBM pool or in a caller's tensors."""

    rank: ClassVar[int]
    """Picks who does a copy: each kind of buffers can copy to and from its own rank and the lower ones."""

    @property
    def sizes(self) -> Sequence[int]: ...

    @property
    def on_gpu(self) -> bool: ...

    def cut(self, start: int, stop: int) -> Self:
        """Return some of the blocks."""

    def lend(self) -> "HostBuffers | None":
        """Return the blocks as whole pages that a device can read or write in place, if they are such."""

    async def ready(self) -> None:
        """Wait until the owner's own work on this memory is done."""

    def copy_to(self, other: "Buffers") -> None: ...

    def copy_from(self, other: "Buffers") -> None: ...


def copy(source: Buffers, dest: Buffers) -> None:
    """Copy a batch, and return when the bytes have arrived."""
    if source.rank >= dest.rank:
        source.copy_to(dest)
    else:
        dest.copy_from(source)


@dataclass(slots=True)
class HostBuffers:
    """A batch of blocks in host memory. `keep` is the owner of that memory."""

    runs: Sequence[Runs]
    sizes: Sequence[int]
    keep: object
    padded: bool = False
    """Whether each block starts on a page, and owns the rest of its last page."""

    rank: ClassVar[int] = 0
    on_gpu: ClassVar[bool] = False

    def cut(self, start: int, stop: int) -> "HostBuffers":
        return HostBuffers(self.runs[start:stop], self.sizes[start:stop], self.keep, self.padded)

    def pick(self, positions: Sequence[int]) -> "HostBuffers":
        runs, sizes = [self.runs[p] for p in positions], [self.sizes[p] for p in positions]
        return HostBuffers(runs, sizes, self.keep, self.padded)

    def lend(self) -> "HostBuffers | None":
        return self if self.padded or on_whole_pages(self.runs, PAGE_BYTES) else None

    async def ready(self) -> None:
        """Host memory has no work queued on it."""

    def copy_to(self, other: Buffers) -> None:
        assert isinstance(other, HostBuffers)
        copy_runs(self.runs, other.runs)

    def copy_from(self, other: Buffers) -> None:
        other.copy_to(self)


def round_up(size_bytes: int, unit_bytes: int = PAGE_BYTES) -> int:
    return -(-size_bytes // unit_bytes) * unit_bytes


def leading_runs(runs: Runs, size_bytes: int) -> Runs:
    """Return the runs of the first so many bytes."""
    leading = []
    for start, length in runs:
        if size_bytes > 0:
            leading.append((start, min(length, size_bytes)))
        size_bytes -= length
    return leading


def runs_within(runs: Runs, offset: int, size_bytes: int) -> list[Run]:
    """Return the runs that hold some of a block's bytes."""
    found = []
    for address, length in runs:
        if (taken := min(length - offset, size_bytes)) > 0:
            found.append((address + offset, taken))
            size_bytes -= taken
        offset = max(offset - length, 0)
    return found


def padded_sizes(sizes: Sequence[int]) -> Sequence[int]:
    """Return each size in whole pages, which is `sizes` itself if they are all such already."""
    return list(map(round_up, sizes)) if gcd(*sizes) % PAGE_BYTES else sizes


def padded_bytes(sizes: Sequence[int]) -> int:
    return sum(padded_sizes(sizes))


@with_c_version
def on_whole_pages(blocks: Iterable[Runs], page_bytes: int, /) -> bool:
    return not reduce(or_, chain.from_iterable(chain.from_iterable(blocks)), 0) % page_bytes


@with_c_job
def copy_runs(source: Iterable[Runs], dest: Iterable[Runs], /) -> None:
    for start, target, length in pair(merge(source), merge(dest)):
        if length < _RELEASE_GIL_BYTES:
            MEMORY[target : target + length] = MEMORY[start : start + length]
        else:
            ctypes.memmove(target, start, length)


@with_c_version
def merge(blocks: Iterable[Runs], /) -> list[Run]:
    """Flatten the runs of several blocks, joining those that follow one another."""
    merged = []
    start = end = 0
    for address, length in chain.from_iterable(blocks):
        if address != end:
            if end > start:
                merged.append((start, end - start))
            start = address
        end = address + length
    if end > start:
        merged.append((start, end - start))
    return merged


def pair(left: Iterable[Sequence[int]], right: Runs) -> Iterator[tuple[int, int, int]]:
    """Line up two lists of runs of equal total length. Yield (left address, right address, length)."""
    others = iter(right)
    other = available = 0
    for address, length in left:
        while length:
            if not available:
                other, available = next(others)
            step = length if length < available else available
            yield address, other, step
            address, length = address + step, length - step
            other, available = other + step, available - step


def zero(runs: Runs) -> None:
    for address, length in runs:
        ctypes.memset(address, 0, length)


@with_c_version
def zero_padding(blocks: Iterable[Runs], /) -> None:
    """Clear the rest of each run's last page. The runs start on pages."""
    zero([(address + length, -length % PAGE_BYTES) for runs in blocks for address, length in runs])


def address_of(writable: memoryview | bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(writable))


def aligned(size_bytes: int) -> memoryview:
    """Return a small zeroed buffer that starts on a page, as O_DIRECT wants."""
    raw = bytearray(size_bytes + PAGE_BYTES)
    skip = -address_of(raw) % PAGE_BYTES
    return memoryview(raw)[skip : skip + size_bytes]

"""Batches of blocks that are made of other batches, for models whose cache has several parts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import ClassVar

from kvtier.memory.buffers import Buffers, HostBuffers, copy, runs_within
from kvtier.memory.hbm_pool import PoolBuffers


@dataclass(frozen=True, slots=True)
class Joined:
    """Blocks that each consist of one block of every member, in order."""

    members: Sequence[Buffers]
    """All have as many blocks, and those of each member but the last are of one size."""

    rank: ClassVar[int] = 3

    @property
    def sizes(self) -> list[int]:
        return list(map(sum, zip(*(member.sizes for member in self.members), strict=True)))

    @property
    def on_gpu(self) -> bool:
        return self.members[-1].on_gpu

    def cut(self, start: int, stop: int) -> "Joined":
        return Joined([member.cut(start, stop) for member in self.members])

    def lend(self) -> HostBuffers | None:
        lent = [member.lend() for member in self.members]
        runs = [own.runs for own in lent if own is not None]
        if len(runs) < len(lent):
            return None
        return HostBuffers([list(chain(*block)) for block in zip(*runs, strict=True)], self.sizes, lent)

    async def ready(self) -> None:
        for member in self.members:
            await member.ready()

    def copy_to(self, other: Buffers) -> None:
        for member, theirs in self._beside(other):
            copy(member, theirs)

    def copy_from(self, other: Buffers) -> None:
        for member, theirs in self._beside(other):
            copy(theirs, member)

    def _beside(self, other: Buffers) -> Iterator[tuple[Buffers, Buffers]]:
        """Yield each member, with its bytes of every block of `other`."""
        offset = 0
        for member in self.members:
            sizes = member.sizes
            yield member, bytes_within(other, offset, sizes)
            offset += sizes[0]


class Concatenated:
    """The blocks of several batches, one batch after the other."""

    rank: ClassVar[int] = 4

    def __init__(self, members: Sequence[Buffers], on_gpu: bool) -> None:
        self.members, self.on_gpu = members, on_gpu
        self.sizes: list[int] = []
        self._positions: list[tuple[Buffers, int, int]] = []  # each member, with the start and the end of its blocks
        for member in members:
            first = len(self.sizes)
            self.sizes += member.sizes
            self._positions.append((member, first, len(self.sizes)))

    def cut(self, start: int, stop: int) -> "Concatenated":
        if (start, stop) == (0, len(self.sizes)):
            return self
        members = [
            member.cut(max(start, first) - first, min(stop, end) - first)
            for member, first, end in self._positions
            if max(start, first) < min(stop, end)
        ]
        return Concatenated(members, self.on_gpu)

    def lend(self) -> HostBuffers | None:
        lent = [member.lend() for member in self.members]
        runs = [own.runs for own in lent if own is not None]
        return HostBuffers(list(chain(*runs)), self.sizes, lent) if len(runs) == len(lent) else None

    async def ready(self) -> None:
        for member in self.members:
            await member.ready()

    def copy_to(self, other: Buffers) -> None:
        for member, first, end in self._positions:
            copy(member, other.cut(first, end))

    def copy_from(self, other: Buffers) -> None:
        for member, first, end in self._positions:
            copy(other.cut(first, end), member)


def joined(members: Sequence[Buffers]) -> Buffers:
    return members[0] if len(members) == 1 else Joined(members)


def bytes_within(blocks: Buffers, offset: int, sizes: Sequence[int]) -> Buffers:
    """Return so many bytes of each block of a tier in memory, from `offset` on."""
    assert isinstance(blocks, HostBuffers | PoolBuffers)
    runs = [runs_within(block, offset, size_bytes) for block, size_bytes in zip(blocks.runs, sizes, strict=True)]
    return (
        PoolBuffers(runs, sizes, blocks.pool) if isinstance(blocks, PoolBuffers) else HostBuffers(runs, sizes, blocks)
    )

"""Cutting a batch of blocks into extents, over as many segments of the SSD log as it takes.

Blocks lie one after the other with no gap, so a block that meets the end of a segment goes on in the next.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

Extent = tuple[int, int]
"""A contiguous part of a block in the log: its offset and its length, in bytes."""


class BatchPacker:
    """Gives the blocks of one batch their extents, as its caller finds room for them."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.blocks: list[Sequence[Extent]] = []
        """The extents of each leading block that has found room for all of its bytes."""
        self.partial: Sequence[Extent] = ()
        """The extents so far of the next block, if that goes on in another segment."""
        self._left = list(sizes)

    @property
    def is_done(self) -> bool:
        return not self._left

    def fill(self, start: int, end: int, max_extents: int) -> tuple[int, int]:
        """Pack blocks into the room from `start` to `end`. Return the number of new extents, and where they end."""
        sizes = self._left[:max_extents]
        bounds = list(accumulate(sizes, initial=start))
        extents = list(zip(bounds[: bisect_left(bounds, end)], sizes, strict=False))
        self._left = self._left[len(extents) :]
        if excess_bytes := max(bounds[len(extents)] - end, 0):
            extents[-1] = extents[-1][0], end - extents[-1][0]
            self._left.insert(0, excess_bytes)
        self.blocks += [(*self.partial, extents[0]), *zip(extents[1:])]
        self.partial = self.blocks.pop() if excess_bytes else ()
        return len(extents), sum(extents[-1])

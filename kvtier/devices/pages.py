"""Handing out the pages of a fixed region."""

from collections.abc import Iterable, Sequence
from itertools import repeat

from kvtier.devices.memory import Run, Runs, round_up


class Pages:
    """A block gets a list of runs, so any free page serves and mixed sizes cannot fragment the region.

    Freed runs join their neighbours, and the latest freed is used first, while it is still in the CPU's cache.
    """

    def __init__(self, start: int, size_bytes: int, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        self.capacity_bytes = size_bytes - size_bytes % page_bytes
        self._end_of = {start: start + self.capacity_bytes}
        self._start_of = {start + self.capacity_bytes: start}

    def take(self, size_bytes: int) -> Runs:
        """Return runs of exactly this length. The caller has made sure that there is room."""
        runs: list[Run] = []
        while size_bytes:
            start, end = self._end_of.popitem()
            length = min(size_bytes, end - start)
            runs.append((start, length))
            size_bytes -= length
            rest = start + round_up(length, self.page_bytes)
            if rest < end:
                self._end_of[rest] = end
                self._start_of[end] = rest
            else:
                del self._start_of[end]
        return runs

    def take_all(self, sizes: Sequence[int]) -> list[Runs]:
        """Return `take` of each size. Blocks of one size are cut from a free range in one go."""
        if not sizes or sizes.count(size_bytes := sizes[0]) < len(sizes):
            return list(map(self.take, sizes))
        stride_bytes = round_up(size_bytes, self.page_bytes)
        blocks: list[Runs] = []
        while left := len(sizes) - len(blocks):
            start, end = next(reversed(self._end_of.items()))
            if count := min(left, (end - start) // stride_bytes):
                self.take(count * stride_bytes)
                blocks += zip(zip(range(start, start + count * stride_bytes, stride_bytes), repeat(size_bytes)))
            else:
                blocks.append(self.take(size_bytes))
        return blocks

    def give(self, runs: Iterable[Run]) -> None:
        """Neighbours usually come together, in either direction, and are then freed as one."""
        low = high = 0
        for start, length in runs:
            end = start + length + -length % self.page_bytes
            if end == low:
                low = start
            elif start == high:
                high = end
            else:
                self._free(low, high)
                low, high = start, end
        self._free(low, high)

    def _free(self, start: int, end: int) -> None:
        if start < end:
            start = self._start_of.pop(start, start)
            end = self._end_of.pop(end, end)
            self._end_of.pop(start, None)  # so that it moves to the end, where `take` looks
            self._end_of[start] = end
            self._start_of[end] = start

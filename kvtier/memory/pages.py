"""Handing out the pages of a fixed region, and clearing those that have come back."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat

from kvtier.memory.buffers import Run, Runs, merge, round_up, zero
from kvtier.native import with_c_version

_SCRUB_BYTES = 4 << 20  # between two turns of the event loop


class Pages:
    """A page allocator. A block gets a list of runs, so mixed sizes cannot fragment the region.

    Freed runs join their neighbours, and the latest freed is used first, while it is still in the CPU's cache. Pages
    that hold only zeros are kept apart and used last, so that a scrub costs only what has been freed since the last.
    """

    def __init__(self, start: int, size_bytes: int, page_bytes: int, clear: Callable[[Runs], None] = zero) -> None:
        """`clear` fills runs with zeros."""
        self.page_bytes = page_bytes
        self.capacity_bytes = size_bytes - size_bytes % page_bytes
        self._clear = clear
        self._end_of: dict[int, int] = {}  # the freed ranges, by their starts
        self._start_of: dict[int, int] = {}
        self._freed_bytes = 0
        self._clean: list[Run] = [(start, self.capacity_bytes)]
        self._to_scrub: list[Run] = []

    def take(self, size_bytes: int) -> Runs:
        """Return runs of exactly this length. The caller has made sure that there is room."""
        if size_bytes > self._freed_bytes:
            self._provide(round_up(size_bytes, self.page_bytes))
        runs: list[Run] = []
        while size_bytes:
            start, end = self._end_of.popitem()
            length = min(size_bytes, end - start)
            runs.append((start, length))
            size_bytes -= length
            rest = start + round_up(length, self.page_bytes)
            self._freed_bytes -= rest - start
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
        self._provide(len(sizes) * stride_bytes)
        blocks: list[Runs] = []
        while left := len(sizes) - len(blocks):
            start, end = next(reversed(self._end_of.items()))
            if count := min(left, (end - start) // stride_bytes):
                self.take(count * stride_bytes)
                blocks += evenly_spaced(start, stride_bytes, count, size_bytes)
            else:
                blocks.append(self.take(size_bytes))
        return blocks

    def give(self, runs: Iterable[Run]) -> None:
        """Free runs. Neighbours usually come together, in either direction, and are then freed as one."""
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

    async def scrub(self) -> None:
        """Fill all freed pages with zeros. One that is needed meanwhile is cleared first."""
        self._to_scrub += [(start, end - start) for start, end in self._end_of.items()]
        self._end_of, self._start_of, self._freed_bytes = {}, {}, 0
        while self._scrub_some(_SCRUB_BYTES):
            await asyncio.sleep(0)

    def _scrub_some(self, max_bytes: int) -> bool:
        """Zero some freed pages. Return whether any are left."""
        if runs := _cut(self._to_scrub, max_bytes):
            self._clear(runs)
            self._clean[-1:] = merge([self._clean[-1:], runs])
        return bool(self._to_scrub)

    def _provide(self, size_bytes: int) -> None:
        """See that the freed ranges have so many bytes."""
        while (short_bytes := size_bytes - self._freed_bytes) > 0:
            if not self._clean:
                self._scrub_some(short_bytes)
            runs = _cut(self._clean, short_bytes)
            assert runs, "there is no room"
            for start, length in runs:
                self._free(start, start + length)

    def _free(self, start: int, end: int) -> None:
        if start < end:
            self._freed_bytes += end - start
            start = self._start_of.pop(start, start)
            end = self._end_of.pop(end, end)
            self._end_of.pop(start, None)  # so that it moves to the end, where `take` looks
            self._end_of[start] = end
            self._start_of[end] = start


@with_c_version
def evenly_spaced(start: int, stride_bytes: int, count: int, size_bytes: int, /) -> list[Runs]:
    return list(zip(zip(range(start, start + count * stride_bytes, stride_bytes), repeat(size_bytes))))


def _cut(ranges: list[Run], max_bytes: int) -> list[Run]:
    """Remove up to so many bytes from the last of these ranges, and return them."""
    taken = []
    while ranges and max_bytes:
        start, length = ranges.pop()
        if length > max_bytes:
            ranges.append((start + max_bytes, length - max_bytes))
        taken.append((start, min(length, max_bytes)))
        max_bytes -= taken[-1][1]
    return taken

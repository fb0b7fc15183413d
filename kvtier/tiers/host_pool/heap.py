"""Handing out a pool's pages. It is for the holder of the pool's lock, except for `runs`.

Pages come in ranges, and the tables describe each range at its first page: its `length`, and the one `following` it.

- A block is a list of ranges, so that mixed sizes cannot fragment the pool.
- *Freed* ranges are a circular list through page 0, the latest first. `start_of` finds one by its end, so that
  neighbours are joined.
- *Clean* ranges hold only zeros. They are a list of their own and are used last, so that a purge has to clear only what
  was freed since the last one.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from kvtier.columns import fill, having, pick
from kvtier.memory.buffers import PAGE_BYTES, Run, Runs
from kvtier.tiers.host_pool.tables import PoolTables, Word


class Heap:
    """A page allocator whose whole state is in the pool."""

    def __init__(self, tables: PoolTables) -> None:
        self._words, self._pages = tables.words, tables.shape.pages
        self._length, self._start_of = tables.length, tables.start_of
        self._following, self._preceding = tables.following, tables.preceding

    def start(self) -> None:
        """Make all of a new pool one clean range."""
        self._push_clean(1, self._pages)

    def take(self, sizes: Sequence[int]) -> list[int]:
        """Return the first page of a block of each size. The caller has made sure that there is room."""
        if sizes.count(sizes[0]) < len(sizes):
            return [self._take_one(-(-size_bytes // PAGE_BYTES)) for size_bytes in sizes]
        pages, firsts = -(-sizes[0] // PAGE_BYTES), list[int]()
        while left := len(sizes) - len(firsts):
            if count := min(left, self._length[start := self._latest(left * pages)] // pages):
                self._cut(start, count * pages)
                fill(self._length, starts := range(start, start + count * pages, pages), pages)
                fill(self._following, starts, 0)
                firsts += starts
            else:
                firsts.append(self._take_one(pages))
        return firsts

    def give(self, firsts: Sequence[int]) -> None:
        """Free blocks. Neighbours usually come together, in either direction, and are then freed as one."""
        starts, more = list(firsts), firsts
        while more := pick(self._following, having(self._following, more)):
            starts += more
        low = high = 0
        for start, length in zip(starts, pick(self._length, starts), strict=True):
            if start + length == low:
                low = start
            elif start == high:
                high += length
            else:
                self._free(low, high)
                low, high = start, start + length
        self._free(low, high)

    def runs(self, firsts: Sequence[int], sizes: Sequence[int], address: int) -> list[Runs]:
        """Return where these blocks lie, if the pages are mapped at `address`. The caller must hold them."""
        base = address - PAGE_BYTES
        runs: list[Runs] = [((base + first * PAGE_BYTES, size),) for first, size in zip(firsts, sizes, strict=True)]
        for at, first in enumerate(firsts) if having(self._following, firsts) else ():
            page, left_bytes, own = first, sizes[at], list[Run]()
            while page and left_bytes:
                own.append((base + page * PAGE_BYTES, min(self._length[page] * PAGE_BYTES, left_bytes)))
                page, left_bytes = self._following[page], left_bytes - own[-1][1]
            runs[at] = own
        return runs

    def next_to_clear(self, max_pages: int) -> tuple[int, int] | None:
        """Count some freed pages as clean, and return the first and their number. The caller then clears them."""
        if not (start := self._following[0]):
            return None
        self._cut(start, pages := min(self._length[start], max_pages))
        self._push_clean(start, pages)
        return start, pages

    def rebuild(self, firsts: Iterable[int]) -> None:
        """After a holder of the lock has died: count every page as freed that is in none of these blocks."""
        following, length = np.frombuffer(self._following, np.uint32), np.frombuffer(self._length, np.uint32)
        found = [np.fromiter(firsts, np.uint32)]
        while (more := following[found[-1]]).any():
            found.append(more[more > 0])
        starts = np.sort(np.concatenate(found))
        ends = np.append(np.uint32(1), starts + length[starts])
        starts = np.append(starts, np.uint32(self._pages + 1))
        np.frombuffer(self._start_of, np.uint32)[:] = 0
        self._words[Word.CLEAN] = self._following[0] = self._preceding[0] = 0
        for low, high in zip(ends[ends < starts].tolist(), starts[ends < starts].tolist(), strict=True):
            self._link(low, high)

    def _take_one(self, pages: int) -> int:
        first = last = 0
        while pages:
            start = self._latest(pages)
            self._cut(start, taken := min(self._length[start], pages))
            self._length[start], self._following[start] = taken, 0
            if last:
                self._following[last] = start
            first, last, pages = first or start, start, pages - taken
        return first

    def _latest(self, wanted_pages: int) -> int:
        """Return the range that was freed last, and so may be in the CPU's cache. Without one, free clean pages."""
        if not self._following[0]:
            start = self._words[Word.CLEAN]
            assert start, "there is no room"
            self._words[Word.CLEAN] = self._following[start]
            if (extra := self._length[start] - wanted_pages) > 0:
                self._push_clean(start + wanted_pages, extra)
            self._link(start, start + min(self._length[start], wanted_pages))
        return self._following[0]

    def _cut(self, start: int, pages: int) -> None:
        """Take the leading pages of a freed range."""
        if (end := self._unlink(start)) > start + pages:
            self._link(start + pages, end)

    def _free(self, start: int, end: int) -> None:
        if start < end:
            if before := self._start_of[start]:
                self._unlink(start := before)
            if self._start_of[end + self._length[end]] == end:
                end = self._unlink(end)
            self._link(start, end)

    def _link(self, start: int, end: int) -> None:
        after = self._following[0]
        self._length[start], self._following[start], self._preceding[start] = end - start, after, 0
        self._start_of[end] = self._following[0] = self._preceding[after] = start

    def _unlink(self, start: int) -> int:
        """Take a range off the freed list, and return its end."""
        before, after, end = self._preceding[start], self._following[start], start + self._length[start]
        self._following[before], self._preceding[after], self._start_of[end] = after, before, 0
        return end

    def _push_clean(self, start: int, pages: int) -> None:
        self._length[start], self._following[start] = pages, self._words[Word.CLEAN]
        self._words[Word.CLEAN] = start

"""One process's place in a pool: its claims on blocks, and a journal by which it tells the others what has changed.

Only its owner writes to a seat, and owns it for as long as it holds the seat's lock. A journal is a ring of entry
numbers, and says only where to look. So a reader that has fallen behind looks at every entry instead.
"""

from array import array
from collections.abc import Callable, Sequence

import numpy as np

from kvtier.columns import fill, lacking
from kvtier.errors import KVTierError
from kvtier.io.ring import keep_open_with_rings
from kvtier.tiers.host_pool import locks
from kvtier.tiers.host_pool.file import PoolFile
from kvtier.tiers.host_pool.tables import SEATS, Word, fence

HELD, RESERVED = 1, 2
"""Claims. The pages of a held block are never reused. A reserved block is evicted only when nothing else can be."""

GRACE_NS = 10**9
"""For how long the pages that a dead process was filling stay out of use, since its GPU may still be copying."""


class Seat:
    """This process's seat, and its view of the others."""

    def __init__(self, file: PoolFile) -> None:
        self._file, self._tables = file, file.tables
        self._size = file.tables.shape.journal_size
        self._seen_bytes = bytearray(8 * SEATS)
        self._seen = memoryview(self._seen_bytes).cast("Q")
        self._is_lost = True
        self.number = -1

    def take(self) -> bool:
        """Return False if no seat is free."""
        tables, file = self._tables, self._file.seat_file
        for number in range(SEATS):
            if not tables.taken[number] and locks.try_lock(file, locks.FIRST_SEAT + number):
                if not tables.taken[number]:
                    # A drive may go on reading into the pool after a kill. The seat then stays taken until it is done.
                    keep_open_with_rings(file)
                    self.number, self.claims, self._journal = number, tables.claims[number], tables.journals[number]
                    tables.taken[number] = True
                    return True
                locks.unlock(file, locks.FIRST_SEAT + number)
        return False

    def no_seat(self) -> KVTierError:
        return KVTierError(f"The pool at {self._file.directory} has {SEATS} caches already, which is the most.")

    def leave(self) -> None:
        self._vacate(self.number)
        locks.unlock(self._file.seat_file, locks.FIRST_SEAT + self.number)

    def others(self) -> list[int]:
        return [number for number, taken in enumerate(bytes(self._tables.taken)) if taken and number != self.number]

    @property
    def has_dead_others(self) -> bool:
        """Whether a process has died whose claims are about to be dropped."""
        return any(self._tables.died_ns)

    @property
    def has_news(self) -> bool:
        return self._is_lost or self._tables.all_heads() != self._seen_bytes

    def announce(self, entries: Sequence[int]) -> None:
        """Tell the others to look at these entries, which have been changed already."""
        heads, count = self._tables.heads, len(entries)
        if count > self._size // 2:
            return self.announce_all()
        head, numbers = heads[self.number], array("I", entries)
        at = head % self._size
        before_end = min(count, self._size - at)
        self._journal[at : at + before_end] = numbers[:before_end]
        if before_end < count:
            self._journal[: count - before_end] = numbers[before_end:]
        fence()
        heads[self.number] = self._seen[self.number] = head + count
        return None

    def announce_all(self) -> None:
        """Have every process, this one too, look at every entry."""
        self._overflow(self.number)
        self._is_lost = True

    def read_news(self) -> list[int] | None:
        """Return the entries that others have announced since the last call, or None for all."""
        tables, size, found = self._tables, self._size, list[int]()
        is_lost, self._is_lost = self._is_lost, False
        for number, (head, seen) in enumerate(zip(tables.heads.tolist(), self._seen.tolist(), strict=True)):
            if head != seen:
                fence()
                at, journal, self._seen[number] = seen % size, tables.journals[number], head
                if head - seen <= size // 2:
                    found += journal[at : at + head - seen].tolist()
                    found += journal[: max(at + head - seen - size, 0)].tolist()
                    fence()
                # Half of the ring may be written before its head moves.
                is_lost |= tables.heads[number] - seen > size // 2
        return None if is_lost else found

    def claimed(self, number: int) -> list[int]:
        """Return the entries on which a seat has claims."""
        claims = np.frombuffer(self._tables.claims[number], np.uint8, self._tables.words[Word.ENTRIES] + 1)
        found: list[int] = np.flatnonzero(claims).tolist()
        return found

    def free_the_dead(self, now_ns: int, kill: Callable[[list[int]], None]) -> None:
        """Drop the claims of processes that have died. `kill` is given the entries that they left unfinished."""
        tables, file = self._tables, self._file.lock_file
        for number in self.others():
            if not locks.try_lock(file, locks.FIRST_SEAT + number):
                continue
            try:
                claimed = self.claimed(number)
                unfinished = [own for own in lacking(tables.is_stored, claimed) if tables.claims[number][own] == HELD]
                died_ns = tables.died_ns[number]
                if not unfinished or (died_ns and abs(now_ns - died_ns) >= GRACE_NS):
                    self._vacate(number)
                elif not died_ns:
                    kill(unfinished)
                    fill(tables.claims[number], set(claimed).difference(unfinished), 0)
                    self._overflow(number)
                    tables.died_ns[number] = now_ns
            finally:
                locks.unlock(file, locks.FIRST_SEAT + number)

    def _vacate(self, number: int) -> None:
        """Its owner may have changed entries without announcing them."""
        tables = self._tables
        fill(tables.claims[number], self.claimed(number), 0)
        self._overflow(number)
        tables.died_ns[number] = tables.taken[number] = 0

    def _overflow(self, number: int) -> None:
        fence()
        self._tables.heads[number] += self._size

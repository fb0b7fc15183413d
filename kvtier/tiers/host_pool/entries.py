"""A pool's index: an entry for each block, which says what it is and where it lies.

An entry goes from free to pending, to stored, to dead and back to free. Only the holder of the pool's lock fills or
frees one. All else needs no lock, because of one rule: a process first *holds* an entry, and then checks that it is
still alive. Whoever frees an entry first sees it dead, and then checks that nobody holds it. One of the two sees the
other's write.
"""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from operator import eq
from typing import NamedTuple

import numpy as np

from kvtier.columns import extremes, fill, having, pick, pick_bytes, scatter, scatter_bytes
from kvtier.index.tags import BlockTags
from kvtier.keys import KEY_BYTES
from kvtier.memory.buffers import PAGE_BYTES, Runs, padded_sizes, zero, zero_padding
from kvtier.runtime import clock
from kvtier.runtime.libc import quick_libc
from kvtier.tiers.host_pool import locks
from kvtier.tiers.host_pool.file import PoolFile
from kvtier.tiers.host_pool.heap import Heap
from kvtier.tiers.host_pool.seat import HELD, Seat
from kvtier.tiers.host_pool.tables import Word, fence

DEAD = 1
"""The bit of a serial number that marks a removed block."""

_SPINS = 1000  # tries for the lock, of about 2 µs each. A holder needs a tenth of that, unless it loses its CPU
_STUCK_S = 1.0
_CLEAR_PAGES = 512  # in one turn with the lock


class Described(NamedTuple):
    """What the entries of some blocks say."""

    keys: bytes
    """One after the other, as are the `parents`."""
    parents: bytes
    sizes: Sequence[int]
    tags: BlockTags
    until_ns: Sequence[int]


class PoolEntries:
    """The operations on a pool's entries."""

    def __init__(self, file: PoolFile, seat: Seat) -> None:
        self.tables, self._seat, self._lock_file = file.tables, seat, file.lock_file
        self._words, self._heap, self._address = file.tables.words, Heap(file.tables), file.arena.address
        self._min_cost_bytes = file.tables.shape.min_cost_bytes
        self._refused_turn, self._refused_s = -1, 0.0

    def cost(self, size_bytes: int) -> int:
        return size_bytes + -size_bytes % PAGE_BYTES if size_bytes > self._min_cost_bytes else self._min_cost_bytes

    def hold(self, entries: Sequence[int], serials: list[int]) -> list[bool] | None:
        """Hold entries that should have these serial numbers. Return None if all do, and else which are held."""
        claims = self._seat.claims
        fill(claims, entries, HELD)
        fence()
        if (found := pick(self.tables.serial, entries)) == serials:
            return None
        held = list(map(eq, found, serials))
        fill(claims, lost := [entry for entry, is_held in zip(entries, held, strict=True) if not is_held], 0)
        self._seat.announce(lost)
        return held

    def kill_orphans(self, entries: Sequence[int]) -> None:
        """Mark as dead the entries that a dead process holds. It may not have got as far as checking them."""
        found = zip(entries, pick(self.tables.serial, entries), strict=True)
        dead = {entry: serial | DEAD for entry, serial in found if serial and not serial & DEAD}
        scatter(self.tables.serial, dead, dead.values())

    def commit(self, entries: Sequence[int]) -> None:
        fence()
        fill(self.tables.is_stored, entries, True)

    def runs(self, entries: Sequence[int], sizes: Sequence[int]) -> list[Runs]:
        return self._heap.runs(pick(self.tables.first_page, entries), sizes, self._address)

    def read(self, entries: Sequence[int], now_ns: int) -> Described:
        """The answer is right for those entries whose serial number is the same afterwards as it was before."""
        tables = self.tables
        keys, parents = (pick_bytes(own, KEY_BYTES, entries) for own in (tables.keys, tables.parents))
        numbers = (pick(own, entries) for own in (tables.depth, tables.born_ns, tables.ttl_cs))
        scopes = np.frombuffer(pick_bytes(tables.scopes, 2 * KEY_BYTES, entries), f"V{2 * KEY_BYTES}").tolist()
        roots = pick_bytes(tables.roots, KEY_BYTES, entries)
        tags = BlockTags(scopes, roots, next(numbers), next(numbers), next(numbers), now_ns)
        return Described(keys, parents, pick(tables.size, entries), tags, pick(tables.until_ns, entries))

    def claims_of_others(self, entries: Sequence[int]) -> dict[int, int]:
        """Return the firmest claim on each of those entries that another seat has one on."""
        found: dict[int, int] = {}
        for claims in map(self.tables.claims.__getitem__, self._seat.others()):
            for entry in having(claims, entries):
                if found.get(entry) != HELD and (claim := claims[entry]):
                    found[entry] = claim
        return found

    @property
    def is_stuck(self) -> bool:
        """Whether one process has had the lock for long, as one that is stopped would."""
        return self._refused_turn == self._words[Word.TURNS] and clock.now_s() - self._refused_s > _STUCK_S

    def try_lock(self) -> bool:
        """It waits for some microseconds, but only once for each holder. If it succeeds, enter `locked` at once."""
        for _ in range(1 if self._refused_turn == self._words[Word.TURNS] else _SPINS):
            if locks.try_lock(self._lock_file, locks.ROOM):
                return True
            quick_libc.sched_yield()
        if self._refused_turn != (turn := self._words[Word.TURNS]):
            self._refused_turn, self._refused_s = turn, clock.now_s()
        return False

    @contextmanager
    def locked(self) -> Iterator[None]:
        """After an exception, the next holder mends the pool as it would after a kill."""
        words = self._words
        try:
            if words[Word.TURNS] % 2:
                self._mend()
            words[Word.TURNS] += 1 + words[Word.TURNS] % 2
            yield
            words[Word.TURNS] += 1
        finally:
            locks.unlock(self._lock_file, locks.ROOM)

    # The rest is for the holder of the lock.

    @property
    def free_bytes(self) -> int:
        return self._words[Word.CAPACITY_BYTES] - self._words[Word.USED_BYTES]

    def add(self, blocks: Described, cost_bytes: int) -> tuple[list[int], list[int]]:
        """Give blocks pages and pending entries, which this seat holds. Return those, and their serial numbers."""
        tables, words, tags, count = self.tables, self._words, blocks.tags, len(blocks.sizes)
        spare, highest = words[Word.SPARE_ENTRIES], words[Word.ENTRIES]
        reused = min(spare, count)
        entries = [*tables.spare_entries[spare - reused : spare], *range(highest + 1, highest + 1 + count - reused)]
        words[Word.SPARE_ENTRIES], words[Word.ENTRIES] = spare - reused, highest + count - reused
        words[Word.USED_BYTES] += cost_bytes
        scatter(tables.first_page, entries, self._heap.take(blocks.sizes))
        if padded_sizes(blocks.sizes) is not blocks.sizes:
            # The rest of a last page would keep an earlier block's bytes, where no purge of it could clear them.
            zero_padding(self.runs(entries, blocks.sizes))
        scatter_bytes(tables.keys, KEY_BYTES, entries, blocks.keys)
        scatter_bytes(tables.parents, KEY_BYTES, entries, blocks.parents)
        scatter_bytes(tables.scopes, 2 * KEY_BYTES, entries, b"".join(tags.scopes))
        scatter_bytes(tables.roots, KEY_BYTES, entries, tags.roots)
        for table, values in (
            (tables.size, blocks.sizes),
            (tables.depth, tags.depths),
            (tables.born_ns, tags.born_ns),
            (tables.ttl_cs, tags.ttl_cs),
            (tables.until_ns, blocks.until_ns),
        ):
            scatter(table, entries, values)
        fill(tables.is_stored, entries, False)
        fill(tables.chunk_id, entries, 0)
        fill(self._seat.claims, entries, HELD)
        serials = list(range(words[Word.SERIAL] + 2, words[Word.SERIAL] + 2 * count + 1, 2))
        words[Word.SERIAL] = serials[-1]
        fence()
        scatter(tables.serial, entries, serials)
        return entries, serials

    def free(self, entries: Sequence[int]) -> tuple[list[int], set[int]]:
        """Free those of the entries that are dead and that no other seat holds. Return those, and the held ones."""
        tables, words = self.tables, self._words
        dead = list(compress(entries, map(DEAD.__and__, pick(tables.serial, entries))))
        fence()
        held = {entry for entry, claim in self.claims_of_others(dead).items() if claim == HELD}
        if freed := [entry for entry in dead if entry not in held] if held else dead:
            fill(tables.serial, freed, 0)
            fence()
            self._heap.give(pick(tables.first_page, freed))
            words[Word.USED_BYTES] -= self._cost_of(freed)
            spare = words[Word.SPARE_ENTRIES]
            tables.spare_entries[spare : spare + len(freed)] = array("I", freed)
            words[Word.SPARE_ENTRIES] = spare + len(freed)
        return freed, held

    def clear_some(self) -> bool:
        """Fill some freed pages with zeros. Return False if there were none."""
        left = _CLEAR_PAGES
        while left and (found := self._heap.next_to_clear(left)):
            zero([(self._address + (found[0] - 1) * PAGE_BYTES, found[1] * PAGE_BYTES)])
            left -= found[1]
        return left < _CLEAR_PAGES

    def clear_names(self) -> None:
        """Fill the keys and the owners in the free entries with zeros."""
        tables = self.tables
        spare = np.frombuffer(tables.spare_entries, np.uint32, self._words[Word.SPARE_ENTRIES])
        for table in (tables.keys, tables.parents, tables.roots, tables.scopes, tables.chunk_id):
            np.frombuffer(table, np.uint64).reshape(len(tables.serial), -1)[spare] = 0

    def _cost_of(self, entries: Sequence[int]) -> int:
        low, high = extremes(self.tables.size, entries)
        return self.cost(low) * len(entries) if low == high else sum(map(self.cost, pick(self.tables.size, entries)))

    def _mend(self) -> None:
        """Work out from the entries all else that the lock guards."""
        tables, words = self.tables, self._words
        serials = np.frombuffer(tables.serial, np.uint64)[1 : words[Word.ENTRIES] + 1].copy()
        used, spare = (np.flatnonzero(serials) + 1).tolist(), (np.flatnonzero(serials == 0) + 1).tolist()
        self._heap.rebuild(pick(tables.first_page, used))
        scatter(tables.spare_entries, range(len(spare)), spare)
        words[Word.SPARE_ENTRIES], words[Word.USED_BYTES] = len(spare), self._cost_of(used)
        self._seat.announce_all()

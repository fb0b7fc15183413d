"""What the processes of a kill run have been promised, in a file that they all append to and follow."""

import os
import random
import struct
from collections import Counter, defaultdict
from enum import IntEnum, auto
from typing import NamedTuple

from tests.support.blocks import KIB, chain

_RECORD = struct.Struct("4q")  # it divides a page, so a kill cannot tear one
_SIZES = (1, 700, 4 * KIB, 16 * KIB + 1, 40 * KIB, 64 * KIB)
_LONG_BYTES = 150 * KIB + 1  # more than a segment


class Event(IntEnum):
    OPENING = auto()
    OPENED = auto()
    PUTTING = auto()
    TAKEN = auto()
    FLUSHED = auto()
    NOT_FLUSHED = auto()
    PURGING = auto()
    PURGED = auto()
    CHECKED = auto()
    REWROTE = auto()
    EVICTED = auto()
    MISSED = auto()
    STRUCK = auto()
    UNERASED = auto()


_AMOUNTS = (Event.CHECKED, Event.REWROTE, Event.EVICTED)


class Entry(NamedTuple):
    """A chain that is put once."""

    keys: tuple[bytes, ...]
    size_bytes: int
    tenant: str | None

    @property
    def padded_bytes(self):
        return len(self.keys) * (self.size_bytes + -self.size_bytes % (4 * KIB))


def own_tenant(seat):
    """Only the worker in this seat writes or purges it."""
    return f"seat-{seat}"


class Journal:
    def __init__(self, path, keeps):
        """Some entries go to the tenant of their seat. The others are *lasting*: they are never purged."""
        self.entries = []
        self.flushed, self.purged = set(), set()
        """An entry stops being flushed when a purge of it begins, and is purged when that returns."""
        self.missed = set()
        """Flushed entries that somebody did not find whole."""
        self.put_bytes, self.lasting_bytes, self.own_bytes = 0, 0, Counter()
        self.counts, self.steps, self.opened = Counter(), Counter(), set()
        self._taken, self._own = defaultdict(set), defaultdict(set)
        # Lasting entries that have to be kept are small, so that there is room for some in every segment.
        self._own_share, self._lasting_sizes = (0.7, _SIZES[:3]) if keeps else (0.2, _SIZES)
        self._fd, self._offset = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND), 0

    def entry(self, seat, life, number):
        choose = random.Random(f"{life}/{number}")
        if choose.random() < self._own_share:
            tenant, sizes, long_share = own_tenant(seat), _SIZES, 0.03
        else:
            tenant, sizes, long_share = choose.choice([None, "acme", "zeta"]), self._lasting_sizes, 0.005
        if choose.random() < long_share:
            return Entry(tuple(chain((life, number), 1)), _LONG_BYTES, tenant)
        return Entry(tuple(chain((life, number), choose.randint(1, 3))), choose.choice(sizes), tenant)

    def note(self, event, seat, life, number=0):
        os.write(self._fd, _RECORD.pack(event, seat, life, number))

    def follow(self):
        while news := os.pread(self._fd, 1 << 16, self._offset):
            self._offset += len(news)
            for record in _RECORD.iter_unpack(news):
                self._apply(*record)

    def close(self):
        os.close(self._fd)

    def _apply(self, event, seat, life, number):
        self.counts[Event(event)] += number if event in _AMOUNTS else 1
        self.steps[life] += event not in _AMOUNTS
        match event:
            case Event.OPENED:
                self.opened.add(life)
            case Event.PUTTING:
                self._begin(seat, self.entry(seat, life, number))
            case Event.TAKEN:
                self._taken[life].add(self.entry(seat, life, number))
            case Event.FLUSHED:
                self.flushed |= self._taken.pop(life, set())
            case Event.NOT_FLUSHED:
                self._taken.pop(life, None)
            case Event.PURGING:
                self.flushed -= self._own[seat]
                self._taken[life] -= self._own[seat]
            case Event.PURGED:
                self.purged |= self._own.pop(seat, set())
                self.own_bytes[seat] = 0
            case Event.MISSED:
                self.missed.add(self.entries[number])

    def _begin(self, seat, entry):
        self.entries.append(entry)
        self.put_bytes += entry.padded_bytes
        if entry.tenant == own_tenant(seat):
            self._own[seat].add(entry)
            self.own_bytes[seat] += entry.padded_bytes
        else:
            self.lasting_bytes += entry.padded_bytes

"""What became of the blocks that a tier does not hold."""

from array import array
from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from kvtier.keys import Key

_MIN_ENTRIES, _MAX_ENTRIES, _TIER_BYTES_PER_ENTRY = 1 << 16, 1 << 20, 1 << 10


class MissCause(Enum):
    """Why a block is not in a tier. Each value is the public name of the cause, and the words that `explain` uses."""

    EVICTED = "evicted", "was evicted from {tier} to make room"
    FINISHED = "evicted", "left {tier} early, because its conversation was over"
    OVERWRITTEN = "evicted", "was evicted from {tier}, and its segment was reused"
    OVER_QUOTA = "evicted", "was evicted from {tier} to keep its tenant or namespace within its quota"
    DISCARDED = "discarded", "was discarded from {tier} by the caller"
    EXPIRED = "expired", "reached its time to live in {tier}"
    PURGED = "purged", "was purged from {tier}"
    DAMAGED = "damaged", "failed its checksum on {tier}"
    IO_ERROR = "damaged", "met an I/O error on {tier}"
    DRIVE_OUT = "out_of_service", "lay on a drive of {tier} that went out of service"
    SHORT_PREFIX = "not_admitted", "was kept off {tier}, because its prefix is under {tier}.min_prefix_tokens"
    DECODE = "not_admitted", "was kept off {tier}, because {tier}.admit_decode is off"
    WRITE_BUDGET = "not_admitted", "was kept off {tier}, because ssd.write_budget_per_day was spent"
    WRITE_BURST = "not_admitted", "was kept off {tier}, because it needs more than ssd.write_burst at once"
    FULL = "not_admitted", "found no room in {tier}"
    OUT_OF_SERVICE = "not_admitted", "was kept off {tier}, which was out of service"
    BUSY = "not_admitted", "was dropped, because {tier} was busy"


CAUSES = list(MissCause)


class History:
    """A ring of the latest blocks that left a tier or were refused, 25 bytes each.

    The ring takes all its memory at once. If it grew into it, that would look like a leak for days.
    """

    def __init__(self, tier_bytes: int) -> None:
        entries = min(max(tier_bytes // _TIER_BYTES_PER_ENTRY, _MIN_ENTRIES), _MAX_ENTRIES)
        self._fingerprints, self._causes = array("Q", [0]) * entries, bytearray(b"\0") * entries
        # A hash table of places in the ring. A block has two cells, and is found until later blocks have taken both.
        self._places = np.full(4 * entries, entries - 1, np.uint32)
        self._next = 0
        self.complete = True
        """Whether nothing has been forgotten yet."""

    def note(self, fingerprints: Sequence[int], cause: MissCause) -> None:
        entries = len(self._causes)
        while fingerprints:
            if self._next == entries:
                self._next, self.complete = 0, False
            batch, fingerprints = fingerprints[: entries - self._next], fingerprints[entries - self._next :]
            where = slice(self._next, self._next + len(batch))
            self._fingerprints[where] = noted = array("Q", batch)
            self._places[self._cells(np.frombuffer(noted, np.uint64))] = np.arange(where.start, where.stop)
            self._causes[where] = bytes([CAUSES.index(cause)]) * len(batch)
            self._next = where.stop

    def note_keys(self, keys: Sequence[Key], cause: MissCause) -> None:
        self.note([_fingerprint(key) for key in keys], cause)

    def causes(self, fingerprints: NDArray[np.uint64]) -> NDArray[np.uint8]:
        """Return 1 more than each block's cause's place in `CAUSES`, or 0. It is quick, and misses one in 17."""
        places = self._places[self._cells(fingerprints)]
        is_noted = np.frombuffer(self._fingerprints, np.uint64)[places] == fingerprints
        found: NDArray[np.uint8] = ((np.frombuffer(self._causes, np.uint8)[places] + 1) * is_noted).max(axis=0)
        return found

    def latest(self, key: Key) -> MissCause | None:
        """Scan the whole ring."""
        noted = np.frombuffer(self._fingerprints, np.uint64)[: self._next if self.complete else None]
        found = np.flatnonzero(noted == np.uint64(_fingerprint(key))).tolist()
        return CAUSES[self._causes[max(found, key=lambda at: (at < self._next, at))]] if found else None

    def _cells(self, fingerprints: NDArray[np.uint64]) -> NDArray[np.uint32]:
        """Return two rows, one from each half of the fingerprints."""
        halves = np.ascontiguousarray(fingerprints).view(np.uint32).reshape(-1, 2).T
        return halves % np.uint32(len(self._places))


def _fingerprint(key: Key) -> int:
    return int.from_bytes(key[:8], "little")

"""What became of the blocks that a tier does not hold."""

from array import array
from collections.abc import Sequence
from enum import Enum

import numpy as np

from kvtier.keys import Key

_ENTRIES = 1 << 20


class Fate(Enum):
    """Each is a cause, and the words for it."""

    EVICTED = "evicted", "was evicted from {tier} to make room"
    FINISHED = "evicted", "left {tier} early, because its conversation was over"
    OVERWRITTEN = "evicted", "was evicted from {tier}, and its segment was reused"
    PURGED = "purged", "was purged from {tier}"
    DAMAGED = "damaged", "failed its checksum on {tier}"
    IO_ERROR = "damaged", "met an I/O error on {tier}"
    SHORT_PREFIX = "not_admitted", "was kept off {tier}, because its prefix is under ssd.min_prefix_tokens"
    DECODE = "not_admitted", "was kept off {tier}, because ssd.admit_decode is off"
    WRITE_BUDGET = "not_admitted", "was kept off {tier}, because ssd.write_budget_per_day was spent"
    WRITE_BURST = "not_admitted", "was kept off {tier}, because it needs more than ssd.write_burst at once"
    FULL = "not_admitted", "found no room in {tier}"
    BUSY = "not_admitted", "was dropped, because {tier} was busy"


_FATES = list(Fate)


class History:
    """A ring of the latest million departures, nine bytes each. Writing is cheap, and asking is a scan."""

    def __init__(self) -> None:
        self._fingerprints = array("Q")
        self._fates = bytearray()
        self._next = 0
        self.complete = True
        """Whether nothing has been forgotten yet."""

    def note(self, fingerprints: Sequence[int], fate: Fate) -> None:
        while fingerprints:
            if self._next == _ENTRIES:
                self._next, self.complete = 0, False
            batch, fingerprints = fingerprints[: _ENTRIES - self._next], fingerprints[_ENTRIES - self._next :]
            where = slice(self._next, self._next + len(batch))
            self._fingerprints[where] = array("Q", batch)
            self._fates[where] = bytes([_FATES.index(fate)]) * len(batch)
            self._next = where.stop

    def note_keys(self, keys: Sequence[Key], fate: Fate) -> None:
        self.note([_fingerprint(key) for key in keys], fate)

    def latest(self, key: Key) -> Fate | None:
        found = np.flatnonzero(np.frombuffer(self._fingerprints, np.uint64) == np.uint64(_fingerprint(key))).tolist()
        return _FATES[self._fates[max(found, key=lambda at: (at < self._next, at))]] if found else None


def _fingerprint(key: Key) -> int:
    return int.from_bytes(key[:8], "little")

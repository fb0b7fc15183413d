"""The index: keys to slots, in flat arrays.

A dict of a million keys takes hundreds of bytes an entry and stops the event loop for a tenth of a second
whenever churn makes it rebuild. This is linear hashing with chains: it takes 24 bytes a key, grows one
bucket at a time, and leaves no tombstones, so it never rebuilds.
"""

import struct
import threading
from array import array
from collections.abc import Callable, Iterable

from kvtier.eviction.base import FIRST_SLOT
from kvtier.keys import Key

_HALVES = struct.Struct("<QQ")
_GROWTH = 1024


class KeyTable:
    """Keys are digests, so their low bits are the hash. One thread changes the table; others take `lock`."""

    def __init__(self, on_growth: Callable[[int], None]) -> None:
        self.lock = threading.Lock()
        self._on_growth = on_growth
        self._low = array("Q", [0] * FIRST_SLOT)
        self._high = array("Q", [0] * FIRST_SLOT)
        self._next = array("I", [0] * FIRST_SLOT)  # in a bucket's chain, or in the chain of spare slots
        self._spare = 0
        self._buckets = array("I", [0] * _GROWTH)
        self._mask = 2 * _GROWTH - 1  # a bucket that does not exist yet is the one with the top bit clear
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def key(self, slot: int) -> Key:
        return _HALVES.pack(self._low[slot], self._high[slot])

    def fingerprints(self, slots: Iterable[int]) -> list[int]:
        """Return the first half of each key."""
        return list(map(self._low.__getitem__, slots))

    def find(self, key: Key) -> int:
        """Return the key's slot, or 0."""
        low, high = _HALVES.unpack(key)
        buckets = self._buckets
        bucket = low & self._mask
        slot: int = buckets[bucket if bucket < len(buckets) else low & (self._mask >> 1)]
        while slot and (self._low[slot] != low or self._high[slot] != high):
            slot = self._next[slot]
        return slot

    def intern(self, keys: Iterable[Key]) -> list[int]:
        """Return the keys' slots, giving one to each key that has none."""
        lows, highs, following, buckets = self._low, self._high, self._next, self._buckets
        slots = []
        with self.lock:
            for key in keys:
                low, high = _HALVES.unpack(key)
                bucket = low & self._mask
                if bucket >= len(buckets):
                    bucket &= self._mask >> 1
                slot = buckets[bucket]
                while slot and (lows[slot] != low or highs[slot] != high):
                    slot = following[slot]
                if not slot:
                    slot = self._spare or self._grow()
                    self._spare = following[slot]
                    lows[slot], highs[slot], following[slot] = low, high, buckets[bucket]
                    buckets[bucket] = slot
                    self._count += 1
                    if self._count > len(buckets):
                        self._split()
                slots.append(slot)
        return slots

    def hide(self, slots: Iterable[int]) -> None:
        """Give these slots keys that nobody has. The half that picks the bucket stays."""
        with self.lock:
            for slot in slots:
                self._high[slot] = (self._high[slot] + 1) % 2**64

    def remove(self, slots: Iterable[int]) -> None:
        following, buckets = self._next, self._buckets
        with self.lock:
            for slot in slots:
                bucket = self._low[slot] & self._mask
                if bucket >= len(buckets):
                    bucket &= self._mask >> 1
                before = buckets[bucket]
                if before == slot:
                    buckets[bucket] = following[slot]
                else:
                    while following[before] != slot:
                        before = following[before]
                        assert before, "the slot is not in the table"
                    following[before] = following[slot]
                following[slot] = self._spare
                self._spare = slot
                self._count -= 1

    def _grow(self) -> int:
        first = len(self._next)
        self._low.frombytes(bytes(8 * _GROWTH))
        self._high.frombytes(bytes(8 * _GROWTH))
        self._next.extend(range(first + 1, first + _GROWTH))
        self._next.append(0)
        self._on_growth(_GROWTH)
        return first

    def _split(self) -> None:
        """Add one bucket, and move into it the keys of the bucket that stood in for it."""
        following, buckets, mask = self._next, self._buckets, self._mask
        old = len(buckets) & (mask >> 1)
        slot, buckets[old] = buckets[old], 0
        buckets.append(0)
        while slot:
            after, bucket = following[slot], self._low[slot] & mask
            following[slot], buckets[bucket] = buckets[bucket], slot
            slot = after
        if len(buckets) > mask:
            self._mask = 2 * mask + 1

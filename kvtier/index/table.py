"""A hash table from keys to slots, in flat arrays. A *slot* is a block's position in every column of its tier.

A dict of a million keys takes hundreds of bytes an entry and stops the event loop for a tenth of a second
whenever churn makes it rebuild. This is linear hashing with chains: it takes 24 bytes a key, grows by a
bucket for each key, and leaves no tombstones, so it never rebuilds.
"""

import struct
import threading
from array import array
from collections.abc import Callable, Iterable, Sequence
from operator import xor

from kvtier.columns import FIRST_SLOT, Column, column, extend, pick
from kvtier.keys import Key, fold_keys
from kvtier.native import with_c_version

_HALVES = struct.Struct("<QQ")
_GROWTH = 1024


class KeyTable:
    """Gives each key a slot. Only the event loop changes the table, and other threads take `lock` to read it.

    Keys are digests, so their low bits are the hash.
    """

    def __init__(self, on_growth: Callable[[int], None]) -> None:
        self.lock = threading.Lock()
        self._on_growth = on_growth
        self._low, self._high = column("Q"), column("Q")
        self._next = column("I")  # in a bucket's chain, or in the chain of spare slots, which starts at slot 0
        self._buckets = array("I", [0] * _GROWTH)
        self._mask = 2 * _GROWTH - 1  # if that bucket does not exist yet, the top bit is left out
        self._count = 0
        self.hidden: dict[int, Key] = {}
        """The slots whose keys `hide` has taken away, each with that key."""
        self.hidden_count = 0
        """How many slots have ever had their keys taken away by `hide`."""

    def __len__(self) -> int:
        return self._count

    def key(self, slot: int) -> Key:
        return _HALVES.pack(self._low[slot], self._high[slot])

    def packed_keys(self, slots: Sequence[int]) -> bytes:
        """Return the keys one after the other. Slot 0 has `NO_KEY`."""
        halves = [0] * (2 * len(slots))
        halves[::2], halves[1::2] = pick(self._low, slots), pick(self._high, slots)
        return struct.pack(f"<{len(halves)}Q", *halves)

    def original_key(self, slot: int) -> Key:
        """Return the key under which a slot was added, even if that is hidden now."""
        return self.hidden.get(slot) or self.key(slot)

    def fingerprints(self, slots: Iterable[int]) -> list[int]:
        """Return the first half of each key."""
        return pick(self._low, slots)

    def folded(self, slots: Sequence[int]) -> list[int]:
        """Return `fold_keys` of these slots' original keys."""
        if self.hidden and not self.hidden.keys().isdisjoint(slots):
            return fold_keys(list(map(self.original_key, slots)))
        return self._folded(slots)

    def find(self, key: Key) -> int:
        """Return the key's slot, or 0."""
        low, high = _HALVES.unpack(key)
        buckets = self._buckets
        bucket = low & self._mask
        slot: int = buckets[bucket if bucket < len(buckets) else low & (self._mask >> 1)]
        while slot and (self._low[slot] != low or self._high[slot] != high):
            slot = self._next[slot]
        return slot

    def find_fingerprint(self, low: int) -> int:
        """Return the slot of a key with this first half, or 0."""
        bucket = low & self._mask
        slot: int = self._buckets[bucket if bucket < len(self._buckets) else low & (self._mask >> 1)]
        while slot and (self._low[slot] != low or slot in self.hidden):
            slot = self._next[slot]
        return slot

    @with_c_version
    def find_all(self, keys: Sequence[Key], /) -> list[int]:
        return list(map(self.find, keys))

    @with_c_version
    def alike(self, keys: Sequence[Key], position: int, states: Column, /) -> list[int]:
        """Return the slots of the keys from `position` on, for as long as they have the state of the first."""
        slots: list[int] = []
        for slot in map(self.find, map(keys.__getitem__, range(position, len(keys)))):
            if slots and states[slot] != states[slots[0]]:
                break
            slots.append(slot)
        return slots

    def intern(self, keys: Sequence[Key]) -> list[int]:
        """Return the keys' slots, giving one to each key that has none."""
        with self.lock:
            if (short := FIRST_SLOT + self._count + len(keys) - len(self._next)) > 0:
                self._grow(max(short, _GROWTH))
            if (short := self._count + len(keys) - (first := len(self._buckets))) > 0:
                extend(short, self._buckets)
                self._mask = (1 << len(self._buckets).bit_length()) - 1
                self._split(first)
            slots, added = self._intern(keys)
            self._count += added
        return slots

    def hide(self, slots: Iterable[int]) -> None:
        """Change these slots' keys so that no lookup finds them. The half that picks the bucket stays."""
        with self.lock:
            for slot in slots:
                self.hidden.setdefault(slot, self.key(slot))
                self._high[slot] = (self._high[slot] + 1) % 2**64
                self.hidden_count += 1

    def remove(self, slots: Sequence[int]) -> None:
        with self.lock:
            self._remove(slots)
            self._count -= len(slots)
        for slot in slots if self.hidden else ():
            self.hidden.pop(slot, None)

    @with_c_version
    def _folded(self, slots: Sequence[int], /) -> list[int]:
        return list(map(xor, pick(self._low, slots), pick(self._high, slots)))

    @with_c_version
    def _intern(self, keys: Sequence[Key], /) -> tuple[list[int], int]:
        lows, highs, following, buckets, mask = self._low, self._high, self._next, self._buckets, self._mask
        slots, added = [], 0
        for low, high in map(_HALVES.unpack, keys):
            bucket = low & mask
            if bucket >= len(buckets):
                bucket &= mask >> 1
            slot = buckets[bucket]
            while slot and (lows[slot] != low or highs[slot] != high):
                slot = following[slot]
            if not slot:
                slot = following[0]
                following[0] = following[slot]
                lows[slot], highs[slot], following[slot] = low, high, buckets[bucket]
                buckets[bucket] = slot
                added += 1
            slots.append(slot)
        return slots, added

    @with_c_version
    def _remove(self, slots: Sequence[int], /) -> None:
        following, buckets = self._next, self._buckets
        for slot in slots:
            bucket = self._low[slot] & self._mask
            if bucket >= len(buckets):
                bucket &= self._mask >> 1
            before = buckets[bucket]
            if before == slot:
                buckets[bucket] = following[slot]
            else:
                while before and following[before] != slot:
                    before = following[before]
                if not before:
                    raise ValueError("the slot is not in the table")
                following[before] = following[slot]
            following[slot], following[0] = following[0], slot

    def _grow(self, extra: int) -> None:
        first = len(self._next)
        extend(extra, self._low, self._high)
        self._next.extend(range(first + 1, first + extra))
        self._next.append(self._next[0])
        self._next[0] = first
        self._on_growth(extra)

    @with_c_version
    def _split(self, first: int, /) -> None:
        """Move into each new bucket, from `first` on, its share of the keys of the one that stood in for it."""
        following, buckets = self._next, self._buckets
        for new in range(first, len(buckets)):
            top_bit = 1 << new.bit_length() - 1
            slot, buckets[new - top_bit] = buckets[new - top_bit], 0
            while slot:
                after, bucket = following[slot], new if self._low[slot] & top_bit else new - top_bit
                following[slot], buckets[bucket] = buckets[bucket], slot
                slot = after

"""Short-lived marks on parts of chains, by which ranks that make the same put at the same time find each other.

A mark is a lock on the board's file, with a byte for each position of a chain. So it is set atomically and without I/O,
and a kill removes it. The kind of the lock is the mark's one bit of content. A chain is known by a number, its *name*.
"""

import fcntl
import io
from collections import Counter
from enum import Enum
from typing import NamedTuple

from kvtier.limits import MAX_KEYS
from kvtier.runtime import clock
from kvtier.runtime.forks import keep_private
from kvtier.tiers.ssd.format.superblock import MARK_BYTES
from kvtier.tiers.ssd.sharing.locks import find_range, set_range

LIFE_S = 2.0
"""A chain's marks last at least so long after the latest was set. That covers the time by which ranks differ."""

_CHAIN_BYTES = 2 * MAX_KEYS
_MAX_CHAINS = 32  # each lock slows all others on the file


class MarkKind(Enum):
    """Any number of processes can have a shared mark on a position, or one an exclusive mark."""

    SHARED = fcntl.F_RDLCK
    EXCLUSIVE = fcntl.F_WRLCK


class Mark(NamedTuple):
    """A mark on some positions."""

    kind: MarkKind
    start: int
    stop: int


class Marks:
    """This process's marks of one purpose, in the locks from `first_byte` on."""

    def __init__(self, file: io.FileIO, first_byte: int) -> None:
        self._file, self._first_byte = file, first_byte
        self._set_s: dict[int, float] = {}  # by chain, when its latest mark was set. The oldest is first
        self._kept: Counter[int] = Counter()

    def set(self, name: int, mark: Mark) -> bool:
        """Set a mark, in place of this process's on those positions. Return False if another's is in the way."""
        base = self._base(name)
        if not set_range(keep_private(self._file), mark.kind.value, base + mark.start, base + mark.stop):
            return False
        self._set_s.pop(name, None)
        self._set_s[name] = clock.now_s()
        if len(self._set_s) > _MAX_CHAINS + len(self._kept):
            self._forget(next(own for own in self._set_s if own not in self._kept))
        return True

    def clear(self, name: int, start: int, stop: int) -> None:
        set_range(self._file, fcntl.F_UNLCK, self._base(name) + start, self._base(name) + stop)

    def in_the_way(self, name: int, mark: Mark) -> Mark | None:
        """Return one of the other processes' marks that keep this one from being set."""
        base = self._base(name)
        if (found := find_range(self._file, mark.kind.value, base + mark.start, base + mark.stop)) is None:
            return None
        return Mark(MarkKind(found[0]), found[1] - base, found[2] - base)

    def has(self, name: int) -> bool:
        """Whether this process's marks on a chain are still there."""
        return name in self._set_s

    def keep(self, name: int, change: int) -> None:
        """Count one reason why a chain's marks must not expire, or with a `change` of -1 its end."""
        self._kept[name] += change
        if not self._kept[name]:
            del self._kept[name]

    def expire(self) -> None:
        before_s = clock.now_s() - LIFE_S
        for name in [name for name, set_s in self._set_s.items() if set_s < before_s and name not in self._kept]:
            self._forget(name)

    def close(self) -> None:
        """The file stays open if a transfer is stuck, so its locks are not left to the kernel."""
        self._set_s.clear()
        set_range(self._file, fcntl.F_UNLCK, self._first_byte, self._first_byte + MARK_BYTES)

    def _forget(self, name: int) -> None:
        del self._set_s[name]
        self.clear(name, 0, _CHAIN_BYTES)

    def _base(self, name: int) -> int:
        return self._first_byte + name * _CHAIN_BYTES % MARK_BYTES

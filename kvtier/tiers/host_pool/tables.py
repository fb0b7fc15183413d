"""The layout of a pool's file: tables of numbers in the machine's byte order, and then the blocks' pages.

A pool never outlives a boot, so this is not a stored format. Change `MAGIC` with any change to it.
"""

import mmap
import threading
from enum import IntEnum
from typing import NamedTuple, Self, cast

from kvtier.columns import Column
from kvtier.keys import KEY_BYTES
from kvtier.memory.buffers import PAGE_BYTES, round_up

MAGIC = int.from_bytes(b"kvtpool1", "little")
SEATS = 64
"""How many caches can have a pool open at once."""
RULES, RULE_BYTES, SOURCES = 8192, 56, 256
MAX_CAPACITY_BYTES = ((1 << 32) - 2) * PAGE_BYTES

_FEW_ENTRIES, _MAX_ENTRIES, _PAGES_PER_ENTRY = 1 << 14, 1 << 22, 4
_JOURNAL_SIZES = 1 << 10, 1 << 16
_ITEM_BYTES = {"B": 1, "I": 4, "Q": 8}

_fence = threading.Lock()


class Word(IntEnum):
    """The numbers at the start of the file."""

    MAGIC = 0
    """Written last, when the pool has been made."""
    CAPACITY_BYTES = 1
    TURNS = 2
    """Grows when the lock is taken and when it is released. If it is odd while nobody has the lock, a holder died."""
    SERIAL = 3
    """The latest block's."""
    ENTRIES = 4
    """No entry beyond this one has been used."""
    SPARE_ENTRIES = 5
    USED_BYTES = 6
    """The cost of all entries, dead ones included."""
    CLEAN = 7
    """The first of the free ranges that hold only zeros."""
    RULES = 8
    """How many purge rules there have been."""
    APPLIED_RULES = 9
    """How many of those have had their blocks removed from the pool."""
    SOURCES = 10
    AGE_OFFSET_NS = 11
    """How far the age clock is ahead of the monotonic one, for the processes whose `BOOT` this is."""
    BOOT = 12


class PoolShape(NamedTuple):
    """The sizes that follow from a pool's capacity."""

    pages: int
    entries: int
    """The most blocks that it can hold."""

    @classmethod
    def of(cls, capacity_bytes: int) -> Self:
        pages = capacity_bytes // PAGE_BYTES
        return cls(pages, min(pages, max(-(-pages // _PAGES_PER_ENTRY), _FEW_ENTRIES), _MAX_ENTRIES))

    @property
    def capacity_bytes(self) -> int:
        return self.pages * PAGE_BYTES

    @property
    def min_cost_bytes(self) -> int:
        """What a small block counts for, so that the room runs out before the entries do."""
        return -(-self.pages // self.entries) * PAGE_BYTES

    @property
    def journal_size(self) -> int:
        return min(max(2 * self.entries, _JOURNAL_SIZES[0]), _JOURNAL_SIZES[1])

    @property
    def tables_bytes(self) -> int:
        return PoolTables(self, None).size_bytes


def fence() -> None:
    """Let no access to memory pass this point. A release that is followed by an acquire is a full barrier."""
    with _fence:
        pass
    with _fence:
        pass


class PoolTables:
    """Views of the mapped tables. Entries and pages are numbered from 1, and 0 stands for none."""

    def __init__(self, shape: PoolShape, mapped: mmap.mmap | None) -> None:
        """Without a mapping, this only works out `size_bytes`."""
        self.shape, self.size_bytes = shape, 0
        self._mapped, self._views = mapped, list[memoryview]()
        entries, pages, table = shape.entries + 1, shape.pages + 2, self._table
        self.words = table("Q", 16)

        # For each seat.
        self._heads_at = slice(self.size_bytes, self.size_bytes + 8 * SEATS)
        self.heads = table("Q", SEATS)
        """How many entries each seat has written to its journal."""
        self.taken = table("B", SEATS)
        self.died_ns = table("Q", SEATS)
        self.journals = [table("I", shape.journal_size) for _ in range(SEATS)]
        self.claims = [table("B", entries) for _ in range(SEATS)]

        # For each entry.
        self.serial = table("Q", entries)
        """0 while the entry is free. Otherwise an even number that no other block has had, plus 1 once it is dead."""
        self.is_stored = table("B", entries)
        self.used_ns, self.use = table("Q", entries), table("B", entries)
        """When the block last changed its place in the eviction order, and how."""
        self.size, self.first_page = table("I", entries), table("I", entries)
        self.keys, self.parents, self.roots = (self._bytes(KEY_BYTES * entries) for _ in range(3))
        self.scopes = self._bytes(2 * KEY_BYTES * entries)
        self.depth, self.ttl_cs = table("I", entries), table("I", entries)
        self.born_ns, self.until_ns = table("Q", entries), table("Q", entries)
        self.chunk_id, self.ranks = table("Q", entries), table("B", entries)
        """For a rank's shard of a chunk. The id is 0 for other blocks. Both are set before the block is stored."""
        self.spare_entries = table("I", entries)
        """A stack of the free entries."""

        # For each page. `heap` says what they mean.
        self.length, self.following, self.preceding, self.start_of = (table("I", pages) for _ in range(4))

        self.rules, self.sources = self._bytes(RULES * RULE_BYTES), self._bytes(SOURCES * KEY_BYTES)

    def all_heads(self) -> bytes:
        assert self._mapped is not None
        return self._mapped[self._heads_at]

    def close(self) -> None:
        for view in self._views:
            view.release()

    def _table(self, typecode: str, count: int) -> Column:
        start, size_bytes = self.size_bytes, count * _ITEM_BYTES[typecode]
        self.size_bytes = round_up(start + size_bytes, 64)
        whole = memoryview(bytes(0) if self._mapped is None else self._mapped)
        self._views.append(whole[start : start + size_bytes].cast(typecode))  # type: ignore[call-overload]
        return cast(Column, self._views[-1])

    def _bytes(self, size_bytes: int) -> bytearray:
        return cast(bytearray, self._table("B", size_bytes))

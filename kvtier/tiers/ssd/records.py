"""The bytes of a segment's index: records, each with a checksum of its own. No I/O."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvtier.devices.memory import PAGE_BYTES, Run
from kvtier.keys import NO_KEY, Key, Origin
from kvtier.tiers.ssd.checksums import CHECKSUM_BYTES, intact_rows

LEASE, EXTENT = 1, 2
PHASES = {"prefill": 0, "decode": 1}

# A record describes a block, and then places one of its extents.
_DESCRIPTION = struct.Struct("<16s 16s 16s 16s 16s Q I I I B 12s 16s")
_PLACE = struct.Struct("<B H H Q Q I I I I")
_RECORD = struct.Struct(f"{_DESCRIPTION.format} {_PLACE.format[1:]}")
RECORD_BYTES = _RECORD.size + CHECKSUM_BYTES
RECORDS_PER_PAGE = PAGE_BYTES // RECORD_BYTES


class Record(NamedTuple):
    """One extent of a block, or (kind LEASE) the start of a segment's new life."""

    key: Key
    parent: Key
    root: Key
    namespace: bytes
    tenant: bytes
    written_ns: int
    size_bytes: int
    depth: int
    purge_epoch: int
    phase: int
    nonce: bytes
    tag: bytes

    kind: int
    stream: int
    handle: int
    lease: int
    checksum: int
    block_page: int
    pages: int
    segment_page: int
    copy: int

    def description(self) -> bytes:
        """Return the part that stays the same when the block is moved."""
        return _RECORD.pack(*self)[: _DESCRIPTION.size]


_TYPES = [f"V{code[:-1]}" if code.endswith("s") else f"<{code}" for code in _RECORD.format[1:].split()]
_ROW = np.dtype({"names": Record._fields, "formats": _TYPES, "itemsize": RECORD_BYTES})


@dataclass(frozen=True, slots=True)
class Records:
    """Intact records, as a table: `records["key"]` is a column. Opening a store makes no object for each."""

    positions: NDArray[np.int64]
    """In the segment's index."""
    _rows: NDArray[np.void]

    @classmethod
    def decode(cls, pages: bytes, first_page: int, seed: int) -> "Records":
        used_bytes = RECORDS_PER_PAGE * RECORD_BYTES
        rows = b"".join([pages[start : start + used_bytes] for start in range(0, len(pages), PAGE_BYTES)])
        intact = np.array(intact_rows(rows, RECORD_BYTES, seed), np.int64)
        return cls(intact + first_page * RECORDS_PER_PAGE, np.frombuffer(rows, f"V{RECORD_BYTES}")[intact])

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, field: str) -> NDArray[Any]:
        return self._rows.view(_ROW)[field]

    def numbers(self, field: str) -> NDArray[np.int64]:
        """Return a column in a type that sums and products do not overflow."""
        return self[field].astype(np.int64)

    def pick(self, rows: NDArray[Any] | list[int]) -> "Records":
        """`rows` is a mask, or their numbers."""
        return Records(self.positions[rows], self._rows[rows])

    def extents(self) -> "Records":
        return self.pick((self["kind"] == EXTENT) & (self["pages"] > 0))

    def end_bytes(self) -> int:
        """Return how far into the segment they reach."""
        return int((self.numbers("segment_page") + self["pages"]).max(initial=0)) * PAGE_BYTES

    def each(self) -> list[Record]:
        return list(map(Record._make, self._rows.view(_ROW).tolist()))


class Lease(NamedTuple):
    """One life of a segment. Number 0 is a segment that was never written."""

    number: int = 0
    stream: int = 0
    handle: int = 0


Entry = tuple[bytes, int, Run, int, int]
"""What an extent's record is made of: description, checksum, extent, `block_page` and `copy`."""


class RecordWriter:
    """Encodes the records of one lease of one segment."""

    def __init__(self, seed: int, data_offset: int, lease: Lease) -> None:
        self._seed, self._data_offset, self._lease = seed, data_offset, lease

    def lease(self) -> list[bytes]:
        number, stream, handle = self._lease
        return self._sealed([bytes(_DESCRIPTION.size) + _PLACE.pack(LEASE, stream, handle, number, 0, 0, 0, 0, 0)])

    def extents(self, entries: Iterable[Entry]) -> list[bytes]:
        (number, stream, handle), pack, base = self._lease, _PLACE.pack, self._data_offset
        return self._sealed(
            description
            + pack(EXTENT, stream, handle, number, checksum, page, size // PAGE_BYTES, (at - base) // PAGE_BYTES, copy)
            for description, checksum, (at, size), page, copy in entries
        )

    def _sealed(self, bodies: Iterable[bytes]) -> list[bytes]:
        seed = self._seed
        return [body + xxh3_64_intdigest(body, seed).to_bytes(CHECKSUM_BYTES, "little") for body in bodies]


def describe(origin: Origin, sizes: Sequence[int], written_ns: int) -> list[bytes]:
    """Return the first part of the records of each of these new blocks."""
    chain, pack, phase, epoch = origin.chain, _DESCRIPTION.pack, PHASES[origin.phase], origin.epoch
    first, namespace, tenant = origin.first, chain.namespace, chain.tenant
    keys = chain.keys[first : first + len(sizes)]
    places: Iterable[tuple[Key, Key, int]] = ((NO_KEY, key, 0) for key in keys)
    if chain.linked:
        places = zip([chain.parent(first), *keys], repeat(chain.keys[0]), count(first))
    return [
        pack(key, parent, root, namespace, tenant, written_ns, size_bytes, depth, epoch, phase, b"", b"")
        for key, size_bytes, (parent, root, depth) in zip(keys, sizes, places, strict=False)
    ]


def index_image(encoded: list[bytes]) -> bytes:
    """Lay encoded records out as whole pages. No record spans two, so a lost page takes only its own."""
    return b"".join(
        b"".join(encoded[first : first + RECORDS_PER_PAGE]).ljust(PAGE_BYTES, b"\0")
        for first in range(0, len(encoded), RECORDS_PER_PAGE)
    )

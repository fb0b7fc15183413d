"""The bytes of a segment's index. No I/O.

The index is a list of records of one size, each with a checksum of its own. A record has three parts: the *description*
of a block, a header that names the segment's lease, and the place of one extent of the block. In an encrypted store the
description ends with the block's *seal*, which is its nonce and its authentication tag. The
nonce of a rank's shard begins with its chunk's id, also in a store that is not encrypted.
"""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count, groupby, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvtier.keys import KEY_BYTES, NO_KEY, Key, Origin, SideChain
from kvtier.memory.buffers import PAGE_BYTES, Run
from kvtier.native import with_c_version, with_c_version_if
from kvtier.stored_sizes import MAX_SAVING, stored_bytes, stored_column
from kvtier.tiers.checksums import CHECKSUM_BYTES, HAS_XXH3, intact_rows

LEASE, EXTENT, TOMBSTONE = 1, 2, 3
SEAL_BYTES = 28
PHASES = {"prefill": 0, "decode": 1}
SHARD, CHUNK_ID_BYTES = 0x80, 4
"""The bit in `Record.phase` which says that the nonce begins with a chunk's id, and that id's size."""
_SAVING_SHIFT = 1  # the six bits of `Record.phase` from this one on are the block's saving
MOVES = 256
"""`Record.copy` counts a block's moves modulo this. Its upper bytes are a random id if the copy has several extents."""

_DESCRIPTION = struct.Struct("<16s 16s 16s 16s 16s Q I I I I B 12s 16s")
_HEADER = struct.Struct("<B H H Q")
_PLACE = struct.Struct("<Q I I I I")
_RECORD = struct.Struct(f"{_DESCRIPTION.format} {_HEADER.format[1:]} {_PLACE.format[1:]}")
RECORD_BYTES = _RECORD.size + CHECKSUM_BYTES
RECORDS_PER_PAGE = PAGE_BYTES // RECORD_BYTES


class Record(NamedTuple):
    """One extent of a block (EXTENT), the start of a segment's lease (LEASE), or an erased extent (TOMBSTONE)."""

    key: Key
    parent: Key
    root: Key
    namespace: bytes
    tenant: bytes
    born_ns: int
    size_bytes: int
    depth: int
    purge_epoch: int
    ttl_cs: int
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

    @property
    def saving(self) -> int:
        return self.phase >> _SAVING_SHIFT & MAX_SAVING

    @property
    def stored_bytes(self) -> int:
        return stored_bytes(self.size_bytes, self.saving)

    def description(self) -> bytes:
        """Return the part that stays the same when the block is moved."""
        return _RECORD.pack(*self)[: _DESCRIPTION.size]


def next_move(moves: int) -> int:
    return (moves + 1) % MOVES


def is_later(moves: int, other: int) -> bool:
    """Whether a copy with so many `moves` is newer than another.

    Lease numbers cannot order a block's copies, since reclaim may move a block to a segment that was leased earlier.
    """
    return 0 < (moves - other) % MOVES < MOVES // 2


_TYPES = [f"V{code[:-1]}" if code.endswith("s") else f"<{code}" for code in _RECORD.format[1:].split()]
_ROW = np.dtype({"names": Record._fields, "formats": _TYPES, "itemsize": RECORD_BYTES})
_SCOPE = np.dtype({"names": ["scope"], "formats": ["V32"], "offsets": [48], "itemsize": RECORD_BYTES})
_PHASE = _DESCRIPTION.size - SEAL_BYTES - 1
_CHUNK_NAME = np.r_[_PHASE + 1 : _PHASE + 1 + CHUNK_ID_BYTES, 92:96, 64:72]  # the id, the depth, and half of the tenant


@dataclass(frozen=True, slots=True)
class Records:
    """Intact records as a table, in which `records["key"]` is a column. So opening a store makes no object for each."""

    positions: NDArray[np.int64]
    """Each record's position in its segment's index."""
    _rows: NDArray[np.void]

    @classmethod
    def decode(cls, pages: bytes, first_page: int, seed: int) -> "Records":
        used_bytes = RECORDS_PER_PAGE * RECORD_BYTES
        rows = b"".join([pages[start : start + used_bytes] for start in range(0, len(pages), PAGE_BYTES)])
        intact = np.array(intact_rows(rows, RECORD_BYTES, seed), np.int64)
        return cls(intact + first_page * RECORDS_PER_PAGE, np.frombuffer(rows, f"V{RECORD_BYTES}")[intact])

    @classmethod
    def described(cls, descriptions: Sequence[bytes]) -> "Records":
        """Return records that have only a description, for blocks that have no place yet."""
        rows = b"".join(description.ljust(RECORD_BYTES, b"\0") for description in descriptions)
        return cls(np.arange(len(descriptions)), np.frombuffer(rows, f"V{RECORD_BYTES}"))

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, field: str) -> NDArray[Any]:
        return self._table()[field]

    def numbers(self, field: str) -> NDArray[np.int64]:
        """Return a column in a type that sums and products do not overflow."""
        return self[field].astype(np.int64)

    def pick(self, rows: NDArray[np.bool_] | list[int] | slice) -> "Records":
        """Return some of the records. `rows` is a mask, a list of row numbers or a slice."""
        if isinstance(rows, np.ndarray) and rows.all():
            return self
        return Records(self.positions[rows], self._rows[rows])

    def extents(self) -> "Records":
        return self.pick((self["kind"] == EXTENT) & (self["pages"] > 0))

    def moves(self) -> list[int]:
        counts: list[int] = (self["copy"] % MOVES).tolist()
        return counts

    def savings(self) -> NDArray[np.uint8]:
        savings: NDArray[np.uint8] = self["phase"] >> _SAVING_SHIFT & MAX_SAVING
        return savings

    def stored_sizes(self) -> NDArray[np.int64]:
        return stored_column(self["size_bytes"], self.savings())

    def end_bytes(self) -> int:
        """Return the offset in the segment's payloads at which the last of these extents ends."""
        return int((self.numbers("segment_page") + self["pages"]).max(initial=0)) * PAGE_BYTES

    def covered_pages(self) -> int:
        return int(self.numbers("pages").sum())

    def scopes(self) -> list[bytes]:
        """Return each record's namespace and tenant, as one string of bytes."""
        scopes: list[bytes] = np.frombuffer(self._rows, _SCOPE)["scope"].tolist()
        return scopes

    def chunk_names(self) -> tuple[list[int], list[Key]]:
        """Return the rows that are of shards, and for each a digest that all shards of its chunk have."""
        if not (rows := np.flatnonzero(self["phase"] & SHARD)).size:
            return [], []
        names = np.frombuffer(self._rows, np.uint8).reshape(-1, RECORD_BYTES)[rows][:, _CHUNK_NAME]
        return rows.tolist(), np.frombuffer(names.tobytes(), f"V{KEY_BYTES}").tolist()

    def each(self) -> list[Record]:
        return list(map(Record._make, self._table().tolist()))

    def encoded(self) -> list[bytes]:
        rows: list[bytes] = self._rows.tolist()
        return rows

    def seals(self) -> list[bytes]:
        return [row[_DESCRIPTION.size - SEAL_BYTES : _DESCRIPTION.size] for row in self.encoded()]

    def _table(self) -> NDArray[np.void]:
        """Return the rows with their fields. They are stored without, because numpy selects those much faster."""
        return np.frombuffer(self._rows, _ROW)


class Lease(NamedTuple):
    """One use of a segment, from being taken by a writer until it is written over. Number 0 means never written."""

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
        return [_with_checksum(bytes(_DESCRIPTION.size) + self._header(LEASE) + bytes(_PLACE.size), self._seed)]

    def extents(self, entries: Iterable[Entry]) -> list[bytes]:
        return encode_extents(entries, self._header(EXTENT), self._data_offset, self._seed)

    def _header(self, kind: int) -> bytes:
        return _HEADER.pack(kind, self._lease.stream, self._lease.handle, self._lease.number)


@with_c_version_if(HAS_XXH3)
def encode_extents(entries: Iterable[Entry], header: bytes, data_offset: int, seed: int, /) -> list[bytes]:
    records = []
    for description, checksum, (offset, length), block_page, copy in entries:
        place = _PLACE.pack(checksum, block_page, length // PAGE_BYTES, (offset - data_offset) // PAGE_BYTES, copy)
        records.append(_with_checksum(description + header + place, seed))
    return records


def _with_checksum(body: bytes, seed: int) -> bytes:
    return body + xxh3_64_intdigest(body, seed).to_bytes(CHECKSUM_BYTES, "little")


def tombstone(record: Record, seed: int) -> bytes:
    """Return the record that replaces an erased extent's. A tombstone says only which pages are taken."""
    header = _HEADER.pack(TOMBSTONE, record.stream, record.handle, record.lease)
    return _with_checksum(
        bytes(_DESCRIPTION.size) + header + _PLACE.pack(0, 0, record.pages, record.segment_page, 0), seed
    )


def describe(origin: Origin, sizes: Sequence[int], born_ns: Sequence[int], ttl_cs: Sequence[int]) -> list[bytes]:
    """Return the description of each of these new blocks."""
    chain, phase, described = origin.chain, PHASES[origin.phase], list[bytes]()
    is_side = isinstance(chain, SideChain)
    apart = count() if is_side else repeat(0)  # a side block's place does not follow from that of the one before it
    for (born, ttl, _), same in groupby(zip(born_ns, ttl_cs, apart, strict=False)):
        done = len(described)
        at, own = origin.first + done, sizes[done : done + len(list(same))]
        names = NO_KEY, chain.parent(at), chain.root(at), chain.namespace, chain.tenant
        first = _DESCRIPTION.pack(*names, born, 0, chain.depth(at), origin.epoch, ttl, phase, b"", b"")
        described += describe_blocks(first, chain.keys[at : at + len(own)], own, chain.linked or is_side)
    if chain.shard is None:
        return described
    ids = (chain.chunk_id(origin.first + at).to_bytes(8, "little")[:CHUNK_ID_BYTES] for at in range(len(described)))
    flag = bytes([phase | SHARD])
    return [own[:_PHASE] + flag + chunk.ljust(SEAL_BYTES, b"\0") for own, chunk in zip(described, ids, strict=True)]


def nonce_starts(descriptions: Sequence[bytes]) -> bytes:
    """Return the parts of a batch's nonces that its descriptions dictate, one after the other."""
    are_shards = descriptions[0][_PHASE] & SHARD
    return b"".join([own[_PHASE + 1 : _PHASE + 1 + CHUNK_ID_BYTES] for own in descriptions]) if are_shards else b""


def with_encoding(descriptions: Sequence[bytes], savings: Sequence[int], seals: bytes) -> Sequence[bytes]:
    """Complete the descriptions of new blocks, now that they have been packed or encrypted."""
    if not (seals or any(savings)):
        return descriptions
    rows = np.frombuffer(bytearray().join(descriptions), np.uint8).reshape(-1, _DESCRIPTION.size)
    rows[:, _PHASE] |= np.array(savings, np.uint8) << _SAVING_SHIFT
    if seals:
        rows[:, -SEAL_BYTES:] = np.frombuffer(seals, np.uint8).reshape(-1, SEAL_BYTES)
    completed: list[bytes] = np.frombuffer(rows, f"V{_DESCRIPTION.size}").tolist()
    return completed


def savings_in(descriptions: Sequence[bytes]) -> list[int]:
    return [own[_PHASE] >> _SAVING_SHIFT & MAX_SAVING for own in descriptions]


@with_c_version
def describe_blocks(first: bytes, keys: list[Key], sizes: Sequence[int], linked: bool, /) -> list[bytes]:
    """Return the descriptions of consecutive blocks, given that of the `first` apart from its key and size."""
    _, parent, root, namespace, tenant, born_ns, _, depth, *rest = _DESCRIPTION.unpack(first)
    places = zip([parent, *keys], repeat(root), count(depth)) if linked else zip(repeat(parent), keys, repeat(depth))
    return [
        _DESCRIPTION.pack(key, parent, root, namespace, tenant, born_ns, size_bytes, depth, *rest)
        for key, size_bytes, (parent, root, depth) in zip(keys, sizes, places, strict=False)
    ]


def index_image(encoded: list[bytes]) -> bytes:
    """Lay encoded records out as whole pages. No record spans two, so a lost page takes only its own."""
    return b"".join(
        b"".join(encoded[first : first + RECORDS_PER_PAGE]).ljust(PAGE_BYTES, b"\0")
        for first in range(0, len(encoded), RECORDS_PER_PAGE)
    )

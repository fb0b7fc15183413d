"""The bytes of a store: its geometry, superblock and ledger, and the bytes that its locks are on. No I/O."""

import struct
from dataclasses import astuple, dataclass, replace
from typing import Self

from xxhash import xxh3_64_intdigest

from kvtier.errors import KVTierError, StoreUnavailable
from kvtier.memory.buffers import PAGE_BYTES, round_up
from kvtier.policy.admission import Spending
from kvtier.policy.reclaim import MIN_SEGMENTS
from kvtier.settings.units import GIB, KIB, MIB
from kvtier.tiers.ssd.format.records import RECORDS_PER_PAGE

FORMAT = 2
"""The format of new stores. Format 1 differs only in its purge rules."""
MAGIC = b"KVTIER\r\n"
SUPERBLOCK_OFFSETS = (0, 32 * KIB)
PROBE_OFFSET = 8 * KIB
LEDGER_OFFSETS = (16 * KIB, 48 * KIB)
RULES_OFFSETS, RULES_BYTES = (20 * KIB, 52 * KIB), 12 * KIB
CATALOG_OFFSETS = (4 * KIB, 12 * KIB), (36 * KIB, 40 * KIB)
"""The pages of each copy."""
LEDGER_LOCK = 1 << 40
"""Locks are on byte offsets of the store's file. Byte `n` stands for segment `n`, and all others lie far beyond."""
USERS_LOCK, DEVICE_LOCK, TAKING_LOCK, RULES_LOCK, WAITING_LOCK, USES_LOCK = range(LEDGER_LOCK + 1, LEDGER_LOCK + 7)
FIRST_HANDLE_LOCK = LEDGER_LOCK + (1 << 16)
CATALOG_LOCK, NOTES_LOCK = LEDGER_LOCK + 16, LEDGER_LOCK + 17
FIRST_ERASER_LOCK = 1 << 41
FIRST_CLEAN_WRITER_LOCK = 1 << 42
FIRST_EPOCH_LOCK = 1 << 43
FIRST_BOARD_LOCK = 1 << 44
MARK_BYTES = 1 << 60
FIRST_CLAIM_LOCK, FIRST_VERDICT_LOCK = MARK_BYTES, 2 * MARK_BYTES
FIRST_TTL_LOCK = 1 << 62
DEVICE_BOARD_OFFSET = 64 * KIB
"""Where a device's board begins. It goes through the page cache, so it must share no memory page with other data."""
ENCRYPTED = KNOWN_FEATURES = 1
BOARD_ENTRY_BYTES = 8
_SPARE_PAGE_OFFSET = 44 * KIB
_MIN_USES_BYTES, _MAX_USES_BYTES = 16 * KIB, 256 * KIB

# The envelope is the magic, the version, and a checksum of the rest of the page that is seeded with the version. Every
# format has the same, so that any release can tell a newer store from a damaged one.
_ENVELOPE = struct.Struct("<8sI4xQ")
_SUPERBLOCK = struct.Struct("<16sQQQIIQQ16sQ")
_LEDGER = struct.Struct("<QQQQ")  # sequence, time, debt, total

_CHECKSUM = struct.Struct("<Q")
RECLAIM_STREAM = 0xFFFF

RESET_ADVICE = "`kvtier store init --erase` starts afresh."
MAX_SMALL_SEGMENTS = 4096
"""The most segments that a store may have if they are under 1 GiB. A superblock with more is treated as damaged."""

_TARGET_SEGMENTS = 64
_MAX_CAPACITY_BYTES = 1 << 60
_MAX_IN_LEDGER = 1 << 63  # no real count comes near, and the next grant cannot overflow


@dataclass(frozen=True, slots=True)
class Superblock:
    """A store's identity and geometry: a header, then `segments` segments, each of index pages and then payloads."""

    store_id: bytes
    capacity_bytes: int
    header_bytes: int
    segment_bytes: int
    segments: int
    index_pages: int
    created_ns: int
    features: int = 0
    key_check: bytes = bytes(16)
    unit_bytes: int = 0
    """The size of a reclaim unit of the FDP drive that the store was made on, or 0."""
    version: int = FORMAT

    @classmethod
    def plan(cls, store_id: bytes, capacity_bytes: int, created_ns: int) -> Self:
        """Lay out a store so that all of its files fit in `capacity_bytes`."""
        header_bytes = round_up(min(max(capacity_bytes // 256, 64 * KIB), MIB))
        room_bytes = capacity_bytes - header_bytes - filesystem_bytes(capacity_bytes)  # the board fits in that too
        segment_bytes = _segment_bytes(room_bytes)
        segments, index_pages = room_bytes // _stride_bytes(segment_bytes), _index_pages(segment_bytes)
        return cls(store_id, capacity_bytes, header_bytes, segment_bytes, segments, index_pages, created_ns)

    @classmethod
    def plan_device(cls, store_id: bytes, capacity_bytes: int, created_ns: int, unit_bytes: int) -> Self:
        """Lay out a store on a device. With FDP a segment is one reclaim unit, or several if they are tiny."""
        segment_bytes = _segment_bytes(capacity_bytes - 2 * DEVICE_BOARD_OFFSET)
        if unit_bytes:
            segment_bytes = unit_bytes * -(-capacity_bytes // (unit_bytes * MAX_SMALL_SEGMENTS))
        board_bytes = board_size_bytes(capacity_bytes // segment_bytes) + _uses_bytes(capacity_bytes)
        notes_bytes = min(capacity_bytes // 4096, MIB) // DEVICE_BOARD_OFFSET * DEVICE_BOARD_OFFSET
        header_bytes = DEVICE_BOARD_OFFSET + round_up(board_bytes, DEVICE_BOARD_OFFSET) + notes_bytes
        segments = (capacity_bytes - header_bytes) // _stride_bytes(segment_bytes)
        geometry = header_bytes, segment_bytes, segments, _index_pages(segment_bytes)
        return cls(store_id, capacity_bytes, *geometry, created_ns, unit_bytes=unit_bytes)

    @classmethod
    def decode(cls, pages: list[bytes], where: object) -> Self:
        """Return the first of the copies that is intact and plausible. Raise `KVTierError` if none is."""
        claimed = [page.ljust(PAGE_BYTES, b"\0") for page in pages if page.startswith(MAGIC)]
        intact = [page for page in claimed if page == _envelop(page[_ENVELOPE.size :], _version(page))]
        if not claimed:
            raise StoreUnavailable(f"{where} is not a kvtier store: it has no superblock. It was left as it is.")
        if (version := max(map(_version, intact or claimed))) > FORMAT:
            raise KVTierError(
                f"{where} has format {version}, which is newer than format {FORMAT} of this kvtier. "
                "Upgrade kvtier, or choose another ssd.path."
            )
        for page in intact:
            # A migration may have stopped between the two copies, so the later format counts.
            found = replace(cls(*_SUPERBLOCK.unpack_from(page, _ENVELOPE.size)), version=version)
            # Features are checked first, since an unknown one may change what is plausible.
            if found.features & ~KNOWN_FEATURES:
                raise KVTierError(f"{where} uses features ({found.features:#x}) of a newer kvtier. Upgrade kvtier.")
            if found._plausible():
                return found
        raise StoreUnavailable(f"Both superblocks of {where} are damaged. {RESET_ADVICE}")

    def encode(self) -> bytes:
        *fields, version = astuple(self)
        return _envelop(_SUPERBLOCK.pack(*fields).ljust(PAGE_BYTES - _ENVELOPE.size, b"\0"), version)

    @property
    def stride_bytes(self) -> int:
        return self.index_pages * PAGE_BYTES + self.segment_bytes

    @property
    def file_bytes(self) -> int:
        return self.index_offset(self.segments)

    @property
    def records_per_segment(self) -> int:
        return self.index_pages * RECORDS_PER_PAGE

    def uses_bytes(self, *, on_device: bool) -> int:
        """Return the size of the board's ring of uses. On a device it has what the tokens leave of the header."""
        room_bytes = self.header_bytes - DEVICE_BOARD_OFFSET - board_size_bytes(self.segments)
        return (
            max(min(_uses_bytes(self.capacity_bytes), room_bytes), 0) if on_device else _uses_bytes(self.capacity_bytes)
        )

    def notes_extent(self, *, on_device: bool) -> tuple[int, int]:
        """Return the offset and size of the notes on reuse: the rest of the header, or else its one spare page."""
        board_bytes = board_size_bytes(self.segments) + self.uses_bytes(on_device=True) if on_device else 0
        start = DEVICE_BOARD_OFFSET + round_up(board_bytes, DEVICE_BOARD_OFFSET)
        room_bytes = min(self.header_bytes - start, MIB)
        return (start, room_bytes) if room_bytes > 0 else (_SPARE_PAGE_OFFSET, PAGE_BYTES)

    def cost_bytes(self, size_bytes: int) -> int:
        """Return how much of a segment a block uses up. Small ones run out of records before they run out of pages."""
        return max(round_up(size_bytes), self.segment_bytes // (self.records_per_segment - 1), PAGE_BYTES)

    def index_offset(self, segment: int) -> int:
        return self.header_bytes + segment * self.stride_bytes

    def data_offset(self, segment: int) -> int:
        return self.index_offset(segment) + self.index_pages * PAGE_BYTES

    def encode_ledger(self, sequence: int, spending: Spending) -> bytes:
        return self.seal(_LEDGER.pack(sequence, *spending), PAGE_BYTES, LEDGER_LOCK)

    def decode_ledger(self, page: bytes) -> tuple[int, Spending] | None:
        if not self.is_sealed(page, PAGE_BYTES, LEDGER_LOCK):
            return None
        sequence, *spending = _LEDGER.unpack_from(page)
        return (sequence, Spending(*spending)) if max(sequence, *spending) < _MAX_IN_LEDGER else None

    def seal(self, body: bytes, size_bytes: int, lock: int) -> bytes:
        """Pad a header page and end it with a checksum, seeded with the byte of the `lock` that guards the page."""
        body = body.ljust(size_bytes - _CHECKSUM.size, b"\0")
        return body + _CHECKSUM.pack(xxh3_64_intdigest(body, self.record_seed(lock)))

    def is_sealed(self, pages: bytes, size_bytes: int, lock: int) -> bool:
        return pages == self.seal(pages[: -_CHECKSUM.size], size_bytes, lock)

    def record_seed(self, segment: int) -> int:
        # A record that lands in another segment, or comes from another store, fails its check.
        return int.from_bytes(self.store_id[:8], "little") ^ segment

    def _plausible(self) -> bool:
        """Whether the fields agree. Opening takes time and memory for each segment, so their number is bounded."""
        return (
            self.version >= 1
            and self.header_bytes >= RULES_OFFSETS[-1] + RULES_BYTES
            and not (self.header_bytes | self.segment_bytes | self.unit_bytes) % PAGE_BYTES
            and self.segment_bytes > 0
            and not (self.unit_bytes and self.segment_bytes % self.unit_bytes)
            and self.index_pages == _index_pages(self.segment_bytes)
            and self.segments >= MIN_SEGMENTS
            and (self.segments <= MAX_SMALL_SEGMENTS or self.segment_bytes >= GIB)
            and self.file_bytes <= self.capacity_bytes <= _MAX_CAPACITY_BYTES
        )


def filesystem_bytes(capacity_bytes: int) -> int:
    """Return how much of the capacity is left to the filesystem, for the directory and the file's extent tree."""
    return round_up(32 * KIB + capacity_bytes // 65536)


def board_size_bytes(segments: int) -> int:
    """Return the size of a board: a token for each segment, and then one for the purge rules."""
    return (segments + 1) * BOARD_ENTRY_BYTES


def _uses_bytes(capacity_bytes: int) -> int:
    """In a directory, the ring takes at most half of what is left to the filesystem."""
    return min(_MIN_USES_BYTES + capacity_bytes // (512 * MIB) * PAGE_BYTES, _MAX_USES_BYTES)


def _envelop(body: bytes, version: int) -> bytes:
    return _ENVELOPE.pack(MAGIC, version, xxh3_64_intdigest(body, version)) + body


def _version(page: bytes) -> int:
    return int(_ENVELOPE.unpack_from(page)[1])


def _segment_bytes(room_bytes: int) -> int:
    """Return the size of a segment on a drive without reclaim units."""
    share_bytes = room_bytes // _TARGET_SEGMENTS
    step_bytes = 64 * KIB if share_bytes > 4 * MIB else PAGE_BYTES
    segment_bytes = (share_bytes - _index_pages(share_bytes) * PAGE_BYTES) // step_bytes * step_bytes
    return min(max(segment_bytes, 64 * KIB), GIB)


def _stride_bytes(segment_bytes: int) -> int:
    return segment_bytes + _index_pages(segment_bytes) * PAGE_BYTES


def _index_pages(segment_bytes: int) -> int:
    """Small segments get a record for every page, and large ones a record for every 16 KiB."""
    extents = min(segment_bytes // PAGE_BYTES, max(4096, segment_bytes // (16 * KIB)))
    return -(-(1 + extents) // RECORDS_PER_PAGE)

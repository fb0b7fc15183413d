"""A second reader of formats 1 and 2, written from docs/format.md. It shares no code with kvtier."""

import hmac
import json
import struct
import zlib
from collections import namedtuple

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from xxhash import xxh3_64_intdigest

KIB, PAGE = 1024, 4096
LEASE, EXTENT, TOMBSTONE = 1, 2, 3
_LEDGER_SEED, _RULES_SEED = 2**40, 2**40 + 4

_RECORD = struct.Struct("<16s 16s 16s 16s 16s Q IIII B 12s 16s B H H Q Q III B 3s Q")
Record = namedtuple(
    "Record",
    "key parent root namespace tenant born_ns size depth epoch ttl phase nonce tag kind stream handle lease "
    "payload_sum block_page pages segment_page moves copy record_sum segment",
)


def _number(data):
    return int.from_bytes(data, "little")


class Store:
    def __init__(self, directory, key=None):
        self._raw, self._key = (directory / "kvtier.store").read_bytes(), key
        page = self._raw[:PAGE]
        assert page == self._raw[32 * KIB :][:PAGE]
        magic, self.format, checksum = struct.unpack_from("<8sI4xQ", page)
        assert (magic, checksum) == (b"KVTIER\r\n", xxh3_64_intdigest(page[24:], self.format)) and self.format in (1, 2)
        self._id, self.capacity, self._header, self._payload_bytes, segments, self._index_pages = struct.unpack_from(
            "<16sQQQII", page, 24
        )
        marks = (1, self._derive(b"kvtier check")[:16]) if key else (0, bytes(16))
        assert struct.unpack_from("<Q16s", page, 80) == marks
        self.records = [record for segment in range(segments) for record in self._index(segment)]

    def granted_bytes(self):
        return struct.unpack_from("<4Q", self._latest((16 * KIB, 48 * KIB), PAGE, _LEDGER_SEED))[3]

    def rules(self):
        """Return the number of the latest rule that is erased, and each rule's kind, digest and number."""
        if pages := self.format == 2 and self._latest((20 * KIB, 52 * KIB), 12 * KIB, _RULES_SEED + 256):
            erased, count = struct.unpack_from("<II", pages, 16)
            rules = struct.iter_unpack("<B16s20xI8x", pages[2264:][: 49 * count])
            return erased, [(kind & 0x7F, digest, number) for kind, digest, number in rules]
        pages = self._latest((20 * KIB, 52 * KIB), 12 * KIB, _RULES_SEED)
        erased, count = struct.unpack_from("<II", pages, 16)
        return erased, list(struct.iter_unpack("<B4sI", pages[72:][: 9 * count]))

    def catalog(self):
        """Return the time since which adapters are tagged, the namespaces' entries, and the adapters' names."""
        pairs = (4 * KIB, 12 * KIB), (36 * KIB, 40 * KIB)
        copies = [b"".join(self._raw[offset : offset + PAGE] for offset in pair) for pair in pairs]
        copy = max((own for own in copies if self._is_intact(own, 2**40 + 16)), key=lambda own: _number(own[:4]))
        body = copy[8:][: _number(copy[4:8])]
        if self._key:
            body = AESGCM(self._derive(b"kvtier names")).decrypt(body[:12], body[12:], None)
        return json.loads(zlib.decompress(body))

    def extents(self, key):
        """Return the records of a block's latest copy, in order, whatever the rules say of it."""
        found = [record for record in self.records if record.kind == EXTENT and record.key == key]
        latest = max(((record.born_ns, record.moves, record.copy) for record in found), default=None)
        found = [record for record in found if (record.born_ns, record.moves, record.copy) == latest]
        return sorted(found, key=lambda record: record.block_page)

    def payload(self, key):
        """Return a block's bytes, or None if it has no record."""
        if not (extents := self.extents(key)):
            return None
        padded, first = b"".join(map(self.pages, extents)), extents[0]
        stored = padded[: first.size]
        assert not any(padded[first.size :])
        assert first.payload_sum == xxh3_64_intdigest(stored, _number(key[:8]) ^ _number(key[8:]))
        if not self._key:
            return stored
        cipher = AESGCM(hmac.digest(self._derive(b"kvtier payloads"), key, "sha256"))
        return cipher.decrypt(first.nonce, stored + first.tag, None)

    def offset(self, record):
        return self._start(record.segment) + (self._index_pages + record.segment_page) * PAGE

    def pages(self, record):
        return self._raw[self.offset(record) :][: record.pages * PAGE]

    def _start(self, segment):
        return self._header + segment * (self._index_pages * PAGE + self._payload_bytes)

    def _index(self, segment):
        pages = range(self._start(segment), self._start(segment) + self._index_pages * PAGE, PAGE)
        rows = [self._raw[page + row * 178 : page + (row + 1) * 178] for page in pages for row in range(23)]
        intact = [Record(*_RECORD.unpack(row), segment) for row in rows if self._is_intact(row, segment)]
        lease = max((record.lease for record in intact), default=None)
        return [record for record in intact if record.lease == lease]

    def _latest(self, offsets, size, segment):
        copies = [self._raw[offset : offset + size] for offset in offsets]
        intact = [copy for copy in copies if self._is_intact(copy, segment)]
        return max(intact, key=lambda copy: _number(copy[:8]), default=None)

    def _is_intact(self, data, segment):
        return _number(data[-8:]) == xxh3_64_intdigest(data[:-8], _number(self._id[:8]) ^ segment)

    def _derive(self, purpose):
        return hmac.digest(self._key, purpose + self._id, "sha256")

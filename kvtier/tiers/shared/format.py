"""The keys and values of a block on the server. No I/O. docs/format.md has the bytes.

A block is one metadata key, its *head*, and data keys, its *pieces*, whose names are unique to one write of it.
"""

import re
import struct
from binascii import hexlify, unhexlify
from collections.abc import Collection
from typing import NamedTuple, Self

from xxhash import xxh3_64_digest

from kvtier.index.digests import SHORT_BYTES
from kvtier.index.tags import TENANT, Scope
from kvtier.keys import KEY_BYTES, Key
from kvtier.limits import MAX_BLOCK_BYTES
from kvtier.policy.purge.rules import Kind, Target
from kvtier.stored_sizes import is_possible, stored_bytes

PIECE_BYTES = (256 << 10) - 64
"""The size of a full piece. With the server's own header, it just fills one of the allocator's size classes."""
MAX_KEY_TTL_MS = 7 * 86400 * 1000
"""Every block's keys get an expiry, so that `volatile-lru` may evict them but never the purge log, which has none."""
UNKNOWN_DEPTH = 2**32 - 1
SALT_PREFIX_BYTES = 8

_LABEL = struct.Struct("<12s I I Q")
_SHORT_HEAD = struct.Struct(f"{_LABEL.format} I Q Q I 16s 28s")  # a head in format 1
_HEAD = struct.Struct(f"{_SHORT_HEAD.format} 32s 16s I {SALT_PREFIX_BYTES}s B")
_LABEL_BYTES, _CHECKSUM_BYTES = _LABEL.size, 8
_HEAD_SIZES = _HEAD.size + _CHECKSUM_BYTES, _SHORT_HEAD.size + _CHECKSUM_BYTES
_CHECKSUM = slice(_LABEL_BYTES + 4, _LABEL_BYTES + 12)
_PIECE_NAME = re.compile(rb"(.*\{([0-9a-f]{32})\}):([0-9a-f]{%d}):[0-9]+" % (2 * _LABEL.size))
_DIGEST_AT = {Kind.TENANT: 0, Kind.NAMESPACE: 4, Kind.ROOT: 8}  # the offset of each short digest in a label
_NUMBERS = [b"%d" % number for number in range(-(-MAX_BLOCK_BYTES // PIECE_BYTES))]


class Head(NamedTuple):
    """The metadata of one write of a block. The first four fields are its *label*, which each piece's name has too."""

    short_digests: bytes
    """The first four bytes of its tenant, its namespace and its root."""
    epoch: int
    """The number of the last entry of the purge log that the writer had applied."""
    entry_checksum: int
    nonce: int
    size_bytes: int
    checksum: int
    born_wall_ns: int
    ttl_cs: int
    parent: Key
    seal: bytes
    scope: Scope
    root: Key
    depth: int
    salt_prefix: bytes
    """The first bytes of the purge log's salt."""
    saving: int = 0

    @property
    def stored_bytes(self) -> int:
        return stored_bytes(self.size_bytes, self.saving)

    def encode(self, key: Key) -> bytes:
        body = _HEAD.pack(*self)
        return body + xxh3_64_digest(key + body)

    @classmethod
    def decode(cls, key: Key, raw: object) -> Self | None:
        """Return None for anything but an intact head of this key."""
        if type(raw) is not bytes or len(raw) not in _HEAD_SIZES:
            return None
        if xxh3_64_digest(key + raw[:-_CHECKSUM_BYTES]) != raw[-_CHECKSUM_BYTES:]:
            return None
        head = cls.unpack(raw)
        return head if 0 < head.size_bytes <= MAX_BLOCK_BYTES and is_possible(head.size_bytes, head.saving) else None

    @classmethod
    def unpack(cls, raw: bytes) -> Self:
        """Decode a head that `decode` has accepted before."""
        return tuple.__new__(cls, _HEAD.unpack_from(raw)) if len(raw) > _HEAD.size else cls._short(raw)

    @classmethod
    def of_label(cls, raw: bytes) -> Self:
        """Return what the label at the start of these bytes tells. The block's time and parent are unknown."""
        return cls._short(raw[:_LABEL_BYTES].ljust(_SHORT_HEAD.size, b"\0"))

    @staticmethod
    def checksum_in(raw: bytes) -> int:
        return int.from_bytes(raw[_CHECKSUM], "little")

    @staticmethod
    def saving_in(raw: bytes) -> int:
        return raw[_HEAD.size - 1] if len(raw) > _HEAD.size else 0

    @classmethod
    def _short(cls, raw: bytes) -> Self:
        """Decode a head of format 1, in which short digests stand in for the full ones."""
        tenant, namespace, root = (raw[at : at + SHORT_BYTES].ljust(KEY_BYTES, b"\0") for at in _DIGEST_AT.values())
        return tuple.__new__(cls, (*_SHORT_HEAD.unpack_from(raw), namespace + tenant, root, UNKNOWN_DEPTH, b"", 0))


def short_digests(scope: Scope, root: Key) -> bytes:
    return scope[TENANT][:SHORT_BYTES] + scope[:SHORT_BYTES] + root[:SHORT_BYTES]


class Piece(NamedTuple):
    """What a piece's name tells."""

    head_name: bytes
    key: Key
    label: bytes

    @classmethod
    def named(cls, name: bytes) -> Self | None:
        match = _PIECE_NAME.fullmatch(name)
        return cls(match[1], unhexlify(match[2]), unhexlify(match[3])) if match else None


class KeyNames:
    """The names of keys under one prefix. A block's key is a hash tag, so all of the block lies on one primary."""

    def __init__(self, prefix: str) -> None:
        self.log = f"{prefix}:purges".encode()
        self.catalog = f"{prefix}:names".encode()
        self._start = f"{prefix}:{{".encode()
        self.heads_pattern = b"%b%b}" % (self._start, b"[0-9a-f]" * 2 * KEY_BYTES)

    def head(self, key: Key) -> bytes:
        return b"%b%b}" % (self._start, hexlify(key))

    def key_of_head(self, name: bytes) -> Key:
        return unhexlify(name[len(self._start) : -1])

    def pieces(self, key: Key, head: bytes, size_bytes: int) -> list[bytes]:
        stem = b"%b%b}:%b:" % (self._start, hexlify(key), hexlify(head[:_LABEL_BYTES]))
        if size_bytes <= PIECE_BYTES:
            return [stem + b"0"]
        return [stem + number for number in _NUMBERS[: -(-size_bytes // PIECE_BYTES)]]

    def pattern(self, targets: Collection[Target]) -> bytes:
        """Return a SCAN pattern that matches all pieces of these targets, and maybe others."""
        short, label = {target.shortened() for target in targets}, b""
        if len(short) == 1 and (only := short.pop()).kind in _DIGEST_AT:
            label = b"??" * _DIGEST_AT[only.kind] + hexlify(only.digest[:SHORT_BYTES])
        return b"%b%b}:%b*" % (self._start, b"?" * 32, label)


def piece_sizes(size_bytes: int) -> list[int]:
    whole, rest = divmod(size_bytes, PIECE_BYTES)
    return [PIECE_BYTES] * whole + [rest] * bool(rest)

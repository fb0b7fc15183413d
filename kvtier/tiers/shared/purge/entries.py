"""The entries of a fleet's purge log. No I/O. docs/format.md has the bytes.

Format 1 passes over every entry that begins with the magic, so all of format 2's do.
"""

import os
import struct
from contextlib import suppress
from typing import NamedTuple, Self

from xxhash import xxh32_intdigest

from kvtier.keys import KEY_BYTES
from kvtier.policy.purge.rules import EVERYTHING, Kind, LogPosition, Target

VERSION = 2
NO_STORE = NO_KEY_CHECK = bytes(16)

_MAGIC = b"kvtier"
_RULE_TAG, _RESTORED_TAG = _MAGIC + b"\x01\x80", _MAGIC + b"\x02\x80"
_OPENING = struct.Struct("<6s H 16s 16s")
_TRIMMED_OPENING = struct.Struct(f"{_OPENING.format} Q")
_RULE = struct.Struct("<8s B 16s 16s I Q 16s I 8s")
_SHORT_RULE = struct.Struct("<B 4s Q 16s I 8s")
_RESTORED = struct.Struct("<8s 16s I I 8s")
_REPEAT = 0x80  # in a rule's kind
_SHADOW = b"format 2"  # ends the short copy of a rule


class Opening(NamedTuple):
    """The first entry of a purge log."""

    version: int
    salt: bytes
    """Random, so it also tells this log from any other that the key has held."""
    key_check: bytes
    trimmed: int = 0
    """How many entries after this one have been deleted. Format 1 knows no such log."""

    def encode(self) -> bytes:
        return _TRIMMED_OPENING.pack(_MAGIC, *self) if self.version > 1 else _OPENING.pack(_MAGIC, *self[:3])

    @classmethod
    def decode(cls, raw: bytes) -> Self | None:
        if not raw.startswith(_MAGIC):
            return None
        return cls(*_TRIMMED_OPENING.unpack_from(raw.ljust(_TRIMMED_OPENING.size, b"\0"))[1:])


class PurgeEntry(NamedTuple):
    """One target of a purge."""

    target: Target
    wall_ns: int
    store_id: bytes = NO_STORE
    store_epoch: int = 0
    """The purging process's SSD store, and its latest rule before this purge."""
    is_repeat: bool = False
    """Whether it stands for an entry that the server has lost."""
    position: LogPosition | None = None
    """Where in the log this process heard it."""

    def encode(self) -> tuple[bytes, bytes]:
        """Return its entry, and a short copy. Nodes of format 1 may be in the fleet, and must hear of a purge too."""
        kind, *place = self.target
        short, flag = self.target.shortened(), _REPEAT * self.is_repeat
        return (
            _RULE.pack(_RULE_TAG, kind | flag, *place, *self[1:4], os.urandom(8)),
            _SHORT_RULE.pack(short.kind | flag, short.digest, *self[1:4], _SHADOW),
        )

    @classmethod
    def decode(cls, raw: bytes) -> Self | None:
        """Return None for an entry of another kind. What cannot be read covers everything."""
        with suppress(struct.error, ValueError):
            if raw.startswith(_RULE_TAG):
                _, kind, *place, wall_ns, store_id, store_epoch, _ = _RULE.unpack(raw)
            elif raw.startswith(_MAGIC) or raw.endswith(_SHADOW):
                return None
            else:
                kind, digest, wall_ns, store_id, store_epoch, _ = _SHORT_RULE.unpack(raw)
                place = [digest.ljust(KEY_BYTES, b"\0")]
            return cls(Target(Kind(kind & ~_REPEAT), *place), wall_ns, store_id, store_epoch, kind >= _REPEAT)
        return cls(EVERYTHING, 0)


class Restored(NamedTuple):
    """Says that a node followed a log until the server lost it, and has repeated its rules from `first` on."""

    salt: bytes
    first: int
    last: int

    def covers(self, position: LogPosition) -> bool:
        """Whether a node that had got so far can hear all that came after."""
        return position.salt == self.salt and self.first - 1 <= position.number <= self.last

    def encode(self) -> bytes:
        return _RESTORED.pack(_RESTORED_TAG, *self, os.urandom(8))

    @classmethod
    def decode(cls, raw: bytes) -> Self | None:
        is_one = raw.startswith(_RESTORED_TAG) and len(raw) == _RESTORED.size
        return cls(*_RESTORED.unpack(raw)[1:4]) if is_one else None


mark_of = xxh32_intdigest
"""Tells a log's entry from any other that has had its number, before a restart or a failover."""

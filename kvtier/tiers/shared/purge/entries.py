"""The entries of a fleet's purge log. No I/O. docs/format.md has the bytes.

Nodes of format 1 skip every entry that begins with the magic, so all entries of format 2 begin with it.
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
_HEADER = struct.Struct("<6s H 16s 16s")
_TRIMMED_HEADER = struct.Struct(f"{_HEADER.format} Q")
_RULE = struct.Struct("<8s B 16s 16s I Q 16s I 8s")
_SHORT_RULE = struct.Struct("<B 4s Q 16s I 8s")
_RESTORED = struct.Struct("<8s 16s I I 8s")
_REPEAT = 0x80  # a flag in a rule's kind
_SHORT_COPY = b"format 2"  # ends the short copy of a rule


class LogHeader(NamedTuple):
    """The first entry of a purge log."""

    version: int
    salt: bytes
    """Random, so it also tells this log from any earlier one under the same name."""
    key_check: bytes
    trimmed: int = 0
    """How many entries after this one have been deleted. Always 0 in format 1."""

    def encode(self) -> bytes:
        return _TRIMMED_HEADER.pack(_MAGIC, *self) if self.version > 1 else _HEADER.pack(_MAGIC, *self[:3])

    @classmethod
    def decode(cls, raw: bytes) -> Self | None:
        if not raw.startswith(_MAGIC):
            return None
        return cls(*_TRIMMED_HEADER.unpack_from(raw.ljust(_TRIMMED_HEADER.size, b"\0"))[1:])


class PurgeEntry(NamedTuple):
    """One target of a purge."""

    target: Target
    wall_ns: int
    store_id: bytes = NO_STORE
    store_epoch: int = 0
    """The purging process's SSD store, and its latest rule before this purge."""
    is_repeat: bool = False
    """Whether the entry repeats one that the server has lost."""
    position: LogPosition | None = None
    """Where in the log this process read the entry."""

    def encode(self) -> tuple[bytes, bytes]:
        """Return the entry, and a short copy of it for any nodes of format 1 in the fleet."""
        kind, *place = self.target
        short, flag = self.target.shortened(), _REPEAT * self.is_repeat
        return (
            _RULE.pack(_RULE_TAG, kind | flag, *place, *self[1:4], os.urandom(8)),
            _SHORT_RULE.pack(short.kind | flag, short.digest, *self[1:4], _SHORT_COPY),
        )

    @classmethod
    def decode(cls, raw: bytes) -> Self | None:
        """Return None for an entry that is not a rule. A rule that cannot be parsed is taken to cover everything."""
        with suppress(struct.error, ValueError):
            if raw.startswith(_RULE_TAG):
                _, kind, *place, wall_ns, store_id, store_epoch, _ = _RULE.unpack(raw)
            elif raw.startswith(_MAGIC) or raw.endswith(_SHORT_COPY):
                return None
            else:
                kind, digest, wall_ns, store_id, store_epoch, _ = _SHORT_RULE.unpack(raw)
                place = [digest.ljust(KEY_BYTES, b"\0")]
            return cls(Target(Kind(kind & ~_REPEAT), *place), wall_ns, store_id, store_epoch, kind >= _REPEAT)
        return cls(EVERYTHING, 0)


class Restored(NamedTuple):
    """An entry that says that a node has repeated all rules of a lost log, from number `first` to `last`."""

    salt: bytes
    first: int
    last: int

    def covers(self, position: LogPosition) -> bool:
        """Whether a node that had read the lost log up to `position` can now read every later rule."""
        return position.salt == self.salt and self.first - 1 <= position.number <= self.last

    def encode(self) -> bytes:
        return _RESTORED.pack(_RESTORED_TAG, *self, os.urandom(8))

    @classmethod
    def decode(cls, raw: bytes) -> Self | None:
        is_one = raw.startswith(_RESTORED_TAG) and len(raw) == _RESTORED.size
        return cls(*_RESTORED.unpack(raw)[1:4]) if is_one else None


checksum_of = xxh32_intdigest
"""An entry's checksum tells it from any other entry that had its number before a restart or a failover."""

"""The *header* that a cache with `note_bytes` puts in front of each block's bytes: the caller's own key, and a note.

A header is part of the payload. So it is encrypted, counted, moved, evicted, expired and erased with its block, in
every tier. It has a checksum of its own, so that it can be read without the rest. docs/format.md has the layout.
"""

import struct
from typing import NamedTuple, Self

from xxhash import xxh3_64_digest

from kvtier.errors import KVTierError
from kvtier.keys import Key, digest
from kvtier.memory.buffers import round_up

_CHECKSUM_BYTES = 8
_LENGTHS = struct.Struct("<5i?")
_ABSENT = -1
_KEYS_BYTES = 1024  # the least room for all that a header has besides its note


class Description(NamedTuple):
    """What the caller has said of a block."""

    name: bytes
    parent: bytes | None
    tenant: str | None
    part: str | bytes | None = None
    note: bytes | None = None

    def pack(self) -> bytes:
        part, tenant = self.part, self.tenant
        fields = self.name, self.parent, _encoded(tenant), _encoded(part), self.note
        lengths = [_ABSENT if field is None else len(field) for field in fields]
        return _LENGTHS.pack(*lengths, isinstance(part, str)) + b"".join(filter(None, fields))

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        *lengths, is_text = _LENGTHS.unpack_from(packed)
        fields, at = list[bytes | None](), _LENGTHS.size
        for length in lengths:
            fields.append(None if length == _ABSENT else packed[at : (at := at + length)])
        name, parent, tenant, part, note = fields
        return cls(name or b"", parent, _decoded(tenant), _decoded(part) if is_text else part, note)


class HeaderFormat:
    """The headers of one view's blocks."""

    def __init__(self, note_bytes: int, scope: bytes) -> None:
        """`scope` is what the view would hash its keys with if it had no headers."""
        self.size_bytes = round_up(note_bytes + _KEYS_BYTES)
        self.scope = self.mixed_into(scope)

    def mixed_into(self, scope: bytes) -> bytes:
        """Return what to hash keys with, so that a get never meets a block whose header has another size, or none."""
        return digest({"scope": scope, "header": self.size_bytes})

    def header(self, key: Key, packed: bytes) -> bytes:
        """Return the header for a packed description, less the zeros that fill it up."""
        if (size_bytes := _CHECKSUM_BYTES + len(packed)) > self.size_bytes:
            raise KVTierError(
                f"A block's note, key, parent, tenant and part take {size_bytes:,} bytes, and there is room for "
                f"{self.size_bytes:,}. Raise note_bytes."
            )
        return xxh3_64_digest(self.scope + key + packed) + packed

    def description(self, key: Key, header: bytes) -> bytes | None:
        """Return the packed description in a header, or None if that is damaged or is no header of this view's."""
        if len(header) < self.size_bytes:
            return None
        lengths = _LENGTHS.unpack_from(header, _CHECKSUM_BYTES)[:-1]
        packed = header[_CHECKSUM_BYTES : _CHECKSUM_BYTES + _LENGTHS.size + sum(max(own, 0) for own in lengths)]
        return packed if xxh3_64_digest(self.scope + key + packed) == header[:_CHECKSUM_BYTES] else None


def _encoded(text: str | bytes | None) -> bytes | None:
    return text.encode("utf-8", "surrogatepass") if isinstance(text, str) else text


def _decoded(encoded: bytes | None) -> str | None:
    return None if encoded is None else encoded.decode("utf-8", "surrogatepass")

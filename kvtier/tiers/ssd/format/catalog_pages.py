"""The bytes of a drive's catalog of names. No I/O."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from kvtier.memory.buffers import PAGE_BYTES
from kvtier.policy.catalog import Catalog
from kvtier.tiers.catalog import decode_catalog, encode_catalog
from kvtier.tiers.checksums import CHECKSUM_BYTES
from kvtier.tiers.secret import Secret
from kvtier.tiers.ssd.format.superblock import CATALOG_LOCK, CATALOG_OFFSETS, Superblock

CATALOG_BYTES = len(CATALOG_OFFSETS[0]) * PAGE_BYTES

_HEADER = struct.Struct("<I I")  # sequence, length
_ROOM_BYTES = CATALOG_BYTES - _HEADER.size - CHECKSUM_BYTES
_LAST_SEQUENCE = 2**32 - 1


class CatalogCopy(NamedTuple):
    """One of a drive's two copies."""

    sequence: int
    catalog: Catalog


class CatalogFormat:
    """Encodes and decodes the copies of one drive's catalog."""

    def __init__(self, layout: Superblock, secret: Secret | None) -> None:
        self._layout, self._key = layout, secret.derive(b"names", layout.store_id) if secret else None

    def fits(self, catalog: Catalog) -> bool:
        return len(encode_catalog(catalog, self._key)) <= _ROOM_BYTES

    def encode(self, copy: CatalogCopy) -> bytes:
        body = encode_catalog(copy.catalog, self._key)
        header = _HEADER.pack(min(copy.sequence, _LAST_SEQUENCE), len(body))
        return self._layout.seal(header + body, CATALOG_BYTES, CATALOG_LOCK)

    def is_intact_or_unused(self, pages: bytes) -> bool:
        """This needs no key."""
        return pages == bytes(CATALOG_BYTES) or self._layout.is_sealed(pages, CATALOG_BYTES, CATALOG_LOCK)

    def decode(self, pages: bytes) -> CatalogCopy | None:
        if not self._layout.is_sealed(pages, CATALOG_BYTES, CATALOG_LOCK):
            return None
        sequence, length = _HEADER.unpack_from(pages)
        catalog = decode_catalog(pages[_HEADER.size :][:length], self._key)
        return None if catalog is None else CatalogCopy(sequence, catalog)


def newest(copies: Iterable[CatalogCopy | None]) -> CatalogCopy | None:
    return max(filter(None, copies), key=lambda copy: copy.sequence, default=None)

"""A summary of a store's purges that no fleet was told of, and whose rules had to make room for later ones."""

from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from kvtier.index.digests import SHORT_BYTES

FILTER_BYTES = 2048

_BITS, _HASHES = 8 * FILTER_BYTES, 4


class Forgotten(NamedTuple):
    """A Bloom filter of what those purges named. A false match only keeps a node from fetching an old block."""

    latest_ns: int = 0
    """The time of the latest such purge."""
    bits: int = 0

    def with_name(self, kind: int, digest: bytes, time_ns: int) -> "Forgotten":
        return Forgotten(max(self.latest_ns, time_ns), self.bits | _mask(kind, digest))

    def may_name(self, kind: int, digest: bytes) -> bool:
        return self.bits & (mask := _mask(kind, digest)) == mask


def _mask(kind: int, digest: bytes) -> int:
    hashed = xxh3_64_intdigest(digest[:SHORT_BYTES], kind)
    return sum({1 << (hashed >> 16 * number) % _BITS for number in range(_HASHES)})

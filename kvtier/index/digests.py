"""Comparing the 128-bit digests that name tenants, namespaces and blocks.

Format 1 kept only the first four bytes of some digests. Such a *short* digest is padded with zeros, and stands for
every digest that starts with those bytes.
"""

import numpy as np
from numpy.typing import NDArray

from kvtier.keys import KEY_BYTES, NO_KEY

SHORT_BYTES = 4

Digests = NDArray[np.void]
"""An array of 16-byte items."""

_PADDING = bytes(KEY_BYTES - SHORT_BYTES)


def as_digests(packed: bytes | bytearray) -> Digests:
    return np.frombuffer(packed, f"V{KEY_BYTES}")


def shorten(digest: bytes) -> bytes:
    return digest[:SHORT_BYTES] + _PADDING


def is_short(digest: bytes) -> bool:
    """All zeros is not short: it stands for no tenant."""
    return digest[SHORT_BYTES:] == _PADDING and digest != NO_KEY


def same(one: bytes, other: bytes) -> bool:
    """Whether two digests may name the same thing."""
    return one == other or (one[:SHORT_BYTES] == other[:SHORT_BYTES] and (is_short(one) or is_short(other)))


def head(digest: bytes) -> int:
    """Return the first four bytes as a number. Digests that are the `same` have equal heads."""
    return int.from_bytes(digest[:SHORT_BYTES], "little")


def heads(digests: Digests) -> NDArray[np.uint32]:
    found: NDArray[np.uint32] = np.ascontiguousarray(digests).view("<u4")[:: KEY_BYTES // SHORT_BYTES]
    return found


def same_as(digests: Digests, digest: bytes) -> NDArray[np.bool_]:
    """Return `same` for each of many digests."""
    found: NDArray[np.bool_] = heads(digests) == head(digest)
    rests = np.ascontiguousarray(digests[found]).view("<u4").reshape(-1, KEY_BYTES // SHORT_BYTES)[:, 1:]
    if not is_short(digest):
        equal = (rests == np.frombuffer(digest, "<u4")[1:]).all(axis=1)
        found[found] = equal | (~rests.any(axis=1) & bool(head(digest)))
    return found

"""Comparing the 128-bit digests that name tenants, namespaces and blocks.

Format 1 kept only the first four bytes of some digests. Such a *short* digest is padded with zeros, and stands for
every digest that starts with those bytes.

A block's *namespace tag* is its namespace's digest. If the block was computed with an adapter, the second half of that
is replaced with the adapter's *id*. So namespaces are told apart by their first halves.
"""

import numpy as np
from numpy.typing import NDArray

from kvtier.keys import KEY_BYTES, NO_KEY, digest

SHORT_BYTES = 4

Digests = NDArray[np.void]
"""An array of 16-byte items."""

_PADDING = bytes(KEY_BYTES - SHORT_BYTES)
_HALF_BYTES = KEY_BYTES // 2
_ID_END = b"\xad\xad"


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


def namespace_start(tag: bytes) -> bytes:
    """Return the part of a namespace tag that all of the namespace's adapters have in common."""
    return tag[:_HALF_BYTES]


def same_namespace(one: bytes, other: bytes) -> bool:
    """Whether two namespace tags may belong to one namespace."""
    return one[:_HALF_BYTES] == other[:_HALF_BYTES] or same(one, other)


def adapter_id(adapter: str) -> bytes:
    return digest({"adapter": adapter})[: _HALF_BYTES - len(_ID_END)] + _ID_END


def adapter_in(tag: bytes) -> bytes | None:
    """Return the adapter's id in a namespace tag. One in 65,536 namespaces' own digests seems to have one."""
    return tag[_HALF_BYTES:] if tag.endswith(_ID_END) else None


def adapter_tag(namespace: bytes, adapter: str) -> bytes:
    return namespace_start(namespace) + adapter_id(adapter)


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

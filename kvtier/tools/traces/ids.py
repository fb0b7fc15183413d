"""Packs a trace's block ids into 64-bit numbers, so that a block takes 8 bytes whatever its id looks like."""

from array import array
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvtier.columns import Numbers

Ids: TypeAlias = "array[int]"

_SIGN = 1 << 63
_BLOCKS_AT_ONCE = 1 << 16


def pack(ids: Iterable[Hashable]) -> Ids:
    """Return the ids as 64-bit integers. An integer that fits is kept, and any other id is hashed."""
    if isinstance(ids, array):
        return ids
    raw = list(ids)
    with suppress(TypeError, OverflowError):
        return array("q", raw)  # type: ignore[arg-type]
    numbers = {name: name if type(name) is int and -_SIGN <= name < _SIGN else digest(name) for name in set(raw)}
    return array("q", map(numbers.__getitem__, raw))


def digest(name: Hashable) -> int:
    """Hash any id to a signed 64-bit integer."""
    return xxh3_64_intdigest(repr(name).encode()) - _SIGN


def merged(ids: Ids, count: int) -> Ids:
    """Combine each run of `count` ids into one id. An incomplete run at the end is dropped."""
    if count == 1:
        return ids
    view = memoryview(ids)
    return array("q", (xxh3_64_intdigest(view[end - count : end]) - _SIGN for end in range(count, len(ids) + 1, count)))


def prefix_hashes(ids: Ids, id_starts: Numbers, starts: Numbers) -> NDArray[np.uint64]:
    """Return a hash of each block's whole prefix: the sum of hash(id, position) over the prefix.

    Request `n` has its ids from `id_starts[n]` on, and gets `hashes[starts[n]:starts[n + 1]]`.
    """
    raw, hashes = np.frombuffer(ids, np.uint64), np.empty(len(ids), np.uint64)
    first = 0
    while first < len(id_starts):
        last = max(int(np.searchsorted(starts, starts[first] + _BLOCKS_AT_ONCE, "right")) - 1, first + 1)
        lengths = np.diff(starts[first : last + 1])
        own_start = np.repeat(starts[first:last] - starts[first], lengths)
        positions = np.arange(len(own_start)) - own_start
        terms = _mix(_mix(raw[np.repeat(id_starts[first:last], lengths) + positions]) + positions.view(np.uint64))
        sums = np.cumsum(terms)
        hashes[starts[first] : starts[last]] = sums - (sums - terms)[own_start]
        first = last
    return hashes


def _mix(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function, in which each bit of the input changes about half of the result's."""
    numbers = numbers + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers

"""Block ids as 64-bit numbers, so that a trace takes a few bytes for each block whatever its ids look like."""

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
    """An integer that fits stands for itself, and any other id for its hash."""
    if isinstance(ids, array):
        return ids
    raw = list(ids)
    with suppress(TypeError, OverflowError):
        return array("q", raw)  # type: ignore[arg-type]
    numbers = {name: name if type(name) is int and -_SIGN <= name < _SIGN else digest(name) for name in set(raw)}
    return array("q", map(numbers.__getitem__, raw))


def digest(name: Hashable) -> int:
    return xxh3_64_intdigest(repr(name).encode()) - _SIGN


def merged(ids: Ids, count: int) -> Ids:
    """Return an id for each whole run of `count` ids."""
    if count == 1:
        return ids
    view = memoryview(ids)
    return array("q", (xxh3_64_intdigest(view[end - count : end]) - _SIGN for end in range(count, len(ids) + 1, count)))


def prefix_hashes(ids: Ids, id_starts: Numbers, starts: Numbers) -> NDArray[np.uint64]:
    """Return a hash of each block's whole prefix: the sum of a hash of each id in it with its position.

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

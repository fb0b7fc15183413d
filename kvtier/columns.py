"""Flat arrays with an entry for each slot, read and written a batch at a time. A million blocks cost no objects."""

from array import array
from collections.abc import Iterable
from itertools import filterfalse
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kvtier.native import with_c_version

FIRST_SLOT = 8
"""Blocks are known by slot, a small integer. Slot 0 means none, and the rest below this are the eviction policy's."""

Numbers = NDArray[np.int64]

if TYPE_CHECKING:
    Column = array[int]
else:
    Column = array


def column(typecode: str) -> Column:
    return array(typecode, [0] * FIRST_SLOT)


def extend(extra: int, *columns: Column) -> None:
    for each in columns:
        each.frombytes(bytes(extra * each.itemsize))


@with_c_version
def pick(column: Column, slots: Iterable[int], /) -> list[int]:
    return [column[slot] for slot in slots]


@with_c_version
def extremes(column: Column, slots: Iterable[int], /) -> tuple[int, int]:
    """Return the least and the greatest of these slots' entries, or zeros."""
    entries = [column[slot] for slot in slots] or [0]
    return min(entries), max(entries)


@with_c_version
def fill(column: Column, slots: Iterable[int], value: int, /) -> None:
    for slot in slots:
        column[slot] = value


@with_c_version
def scatter(column: Column, slots: Iterable[int], values: Iterable[int], /) -> None:
    for slot, value in zip(slots, values, strict=True):
        column[slot] = value


@with_c_version
def bump(column: Column, slots: Iterable[int], change: int, /) -> list[int]:
    """Add to each slot's count. Return those that reach 0."""
    zeros = []
    for slot in slots:
        column[slot] = count = column[slot] + change
        if not count:
            zeros.append(slot)
    return zeros


@with_c_version
def having(column: Column, slots: Iterable[int], /) -> list[int]:
    """Return the slots whose entry is not 0."""
    return list(filter(column.__getitem__, slots))


@with_c_version
def lacking(column: Column, slots: Iterable[int], /) -> list[int]:
    """Return the slots whose entry is 0."""
    return list(filterfalse(column.__getitem__, slots))


@with_c_version
def pick_bytes(items: bytearray, width: int, slots: Iterable[int], /) -> bytes:
    """`items` has `width` bytes for each slot. Return those of these slots, one after the other."""
    return b"".join([items[slot * width : (slot + 1) * width] for slot in slots])


@with_c_version
def scatter_bytes(items: bytearray, width: int, slots: Iterable[int], values: bytes, /) -> None:
    """The reverse of `pick_bytes`. There may be more values than slots."""
    for position, slot in enumerate(slots):
        items[slot * width : (slot + 1) * width] = values[position * width : (position + 1) * width]

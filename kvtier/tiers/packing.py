"""Lossless packing of bfloat16 blocks, in numpy. The kernels in native/ give the same bytes, and far faster.

Values that are close together in a block have nearly the same exponent. So a value is kept as its offset from a base,
less five bits that are nearly always 0. The few offsets that need those bits get a patch. docs/format.md has the rest.
"""

import numpy as np
from numpy.typing import NDArray

from kvtier import native
from kvtier.stored_sizes import saving_for, stored_bytes

Bytes = bytes | bytearray | memoryview
Words = NDArray[np.uint16]

_KERNEL: str = native.MODULE.packing_kernels()[0] if native.MODULE else "plain"
VECTORS: str | None = None if _KERNEL == "plain" else _KERNEL
"""The vector instructions that the C module packs with on this CPU."""

_TILE_BYTES = 4096
_TILE_VALUES = _TILE_BYTES // 2
_GROUPS, _ROWS, _PACKED_ROWS, _COLUMNS = 4, 16, 11, 32
_ROW_WORDS = _GROUPS * _PACKED_ROWS * _COLUMNS
_FIXED_WORDS = _ROW_WORDS + _GROUPS
_KEPT_BITS, _PATCH_BITS, _SIGN_BIT, _PLACE_BITS = 0x83FF, 0x7C00, 0x8000, 0x07FF
_SIGN_SHIFTS = np.arange(5, 0, -1, dtype=np.uint16)[:, None]
_BELOW_PEAKS = 7 << 7
_MOST_FIRST_PATCHES = _ROWS * _COLUMNS // 2
_TILES_AT_ONCE = 64  # so that numpy's temporary arrays stay in the CPU's cache


def pack(plain: Bytes, raw_bytes: int) -> tuple[Bytes, int]:
    """Return the bytes to store and their saving, which is 0 if they are `plain` itself.

    The first `raw_bytes`, which are whole pages, stay as they are.
    """
    view = memoryview(plain).cast("B")
    size_bytes = len(view)
    tiles = np.frombuffer(view, np.uint16, size_bytes // _TILE_BYTES * _TILE_VALUES).reshape(-1, _TILE_VALUES)
    pieces = list(tiles[: raw_bytes // _TILE_BYTES])
    for first in range(len(pieces), len(tiles), _TILES_AT_ONCE):
        pieces += _pack_tiles(tiles[first : first + _TILES_AT_ONCE])
    lengths, tail = np.array([piece.nbytes for piece in pieces], np.uint16), view[tiles.nbytes :]
    packed_bytes = int(lengths.sum()) + len(tail) + lengths.nbytes
    if not size_bytes or not (saving := saving_for(size_bytes, packed_bytes)):
        return plain, 0
    padding = bytes(stored_bytes(size_bytes, saving) - packed_bytes)
    return b"".join([*(piece.data for piece in pieces), tail, padding, lengths.data]), saving


def unpack(stored: Bytes, size_bytes: int) -> Bytes | None:
    """Return the block, or None if `stored` is malformed. A block that has its own size is raw."""
    view = memoryview(stored).cast("B")
    if len(view) == size_bytes:
        return stored
    count, tail_bytes = divmod(size_bytes, _TILE_BYTES)
    if not 2 * count <= len(view) < size_bytes:
        return None
    lengths = np.frombuffer(view[len(view) - 2 * count :], np.uint16).astype(np.int64)
    end = int(lengths.sum())
    wrong = (lengths < 2 * _FIXED_WORDS) | (lengths > _TILE_BYTES) | (lengths % 2 == 1)
    if wrong.any() or end + tail_bytes + 2 * count > len(view):
        return None
    pieces = np.split(np.frombuffer(view[:end], np.uint16), np.cumsum(lengths // 2))[:-1]
    packed = np.flatnonzero(lengths < _TILE_BYTES)
    for first in range(0, len(packed), _TILES_AT_ONCE):
        numbers = packed[first : first + _TILES_AT_ONCE]
        for number, tile in zip(numbers, _unpack_tiles([pieces[number] for number in numbers]), strict=True):
            pieces[number] = tile
    return b"".join([*(piece.data for piece in pieces), view[end : end + tail_bytes]])


def _pack_tiles(tiles: Words) -> list[Words]:
    groups = tiles.reshape(-1, _ROWS, _COLUMNS)
    peaks = (groups & (_SIGN_BIT - 1)).max(axis=1)
    bases = (peaks // _COLUMNS).sum(axis=1, dtype=np.uint16) - _BELOW_PEAKS
    offsets = groups - bases[:, None, None]

    hosts, guests = (offsets & _KEPT_BITS), offsets[:, 2::3]
    rows = np.empty((len(groups), _PACKED_ROWS, _COLUMNS), np.uint16)
    rows[:, 0:-1:2] = hosts[:, 0:-1:3] | guests << 10 & _PATCH_BITS
    rows[:, 1:-1:2] = hosts[:, 1:-1:3] | guests << 5 & _PATCH_BITS
    rows[:, -1] = hosts[:, -1] | np.bitwise_or.reduce((guests & _SIGN_BIT) >> _SIGN_SHIFTS, axis=1)
    fixed = np.hstack([rows.reshape(len(tiles), -1), bases.reshape(len(tiles), -1)])

    rest = (offsets & _PATCH_BITS).reshape(tiles.shape)
    marks = rest != 0
    counts, first_counts = marks.sum(axis=1), marks[:, : _ROWS * _COLUMNS].sum(axis=1)
    shrinks = (_FIXED_WORDS + counts < _TILE_VALUES) & (first_counts <= _MOST_FIRST_PATCHES)
    places = np.flatnonzero(marks & shrinks[:, None])
    patches = rest.ravel()[places] << 1 | (places & _PLACE_BITS).astype(np.uint16)
    own_patches = np.split(patches, np.cumsum(counts * shrinks))
    return [np.concatenate([fixed[i], own_patches[i]]) if shrinks[i] else tile for i, tile in enumerate(tiles)]


def _unpack_tiles(pieces: list[Words]) -> Words:
    fixed = np.stack([piece[:_FIXED_WORDS] for piece in pieces])
    rows = fixed[:, :_ROW_WORDS].reshape(-1, _PACKED_ROWS, _COLUMNS)
    first, second, last = rows[:, 0:-1:2], rows[:, 1:-1:2], rows[:, -1:]
    groups = np.empty((len(rows), _ROWS, _COLUMNS), np.uint16)
    groups[:, 0::3], groups[:, 1::3] = rows[:, 0::2] & _KEPT_BITS, second & _KEPT_BITS
    groups[:, 2::3] = (first & _PATCH_BITS) >> 10 | (second & _PATCH_BITS) >> 5 | last << _SIGN_SHIFTS & _SIGN_BIT
    groups += fixed[:, _ROW_WORDS:].reshape(-1, 1, 1)

    patches = np.concatenate([piece[_FIXED_WORDS:] for piece in pieces])
    starts = np.repeat(np.arange(len(pieces)) * _TILE_VALUES, [len(piece) - _FIXED_WORDS for piece in pieces])
    np.add.at(groups.reshape(-1), starts + (patches & _PLACE_BITS), patches >> 1 & _PATCH_BITS)
    return groups.reshape(-1, _TILE_VALUES)

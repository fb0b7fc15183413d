"""`Regions`: a batch of blocks that the caller gives by address."""

import re
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvtier.errors import KVTierError
from kvtier.limits import MAX_BLOCK_BYTES, check_key_count
from kvtier.memory.pieces import Pieces

_MAX_PIECES = 1 << 26
_MAX_ADDRESS = 1 << 57  # the most that five levels of page tables can map


class Regions:
    """Blocks in memory, as arrays of addresses and lengths. No piece of memory costs a Python object.

    `addresses` has the shape [blocks], or [blocks, pieces] if each block lies in several pieces. `lengths` has the same
    shape, or one that broadcasts to it. `keep` is any object that keeps the memory alive while a call uses it.
    The memory is the host's, unless `device` names a GPU.
    Nothing can check that the addresses are the caller's own memory.
    """

    __slots__ = ("_device", "_pieces")

    def __init__(self, addresses: ArrayLike, lengths: ArrayLike, *, keep: object = None, device: Any = None) -> None:
        self._device = None if device is None else _checked_device(device)
        starts, spans = _integers(addresses, "addresses"), _integers(lengths, "lengths")
        if starts.ndim not in (1, 2):
            raise KVTierError(f"addresses must have the shape [blocks] or [blocks, pieces], not {list(starts.shape)}.")
        check_key_count(len(starts))
        if starts.size > _MAX_PIECES:
            raise KVTierError(f"There are more pieces than the limit of {_MAX_PIECES:,}. Pass a smaller batch.")
        vectors = np.empty((*starts.shape, 2), np.int64)
        try:
            vectors[..., 0], vectors[..., 1] = starts, np.broadcast_to(spans, starts.shape)
        except ValueError:
            raise KVTierError(
                f"lengths has the shape {list(spans.shape)}, which does not fit the addresses' {list(starts.shape)}."
            ) from None
        if starts.ndim == 1:
            vectors = vectors[:, None]
        self._pieces = Pieces(vectors, _checked_sizes(vectors[..., 0], vectors[..., 1]), keep)

    def __len__(self) -> int:
        return len(self._pieces.sizes)

    @property
    def sizes(self) -> list[int]:
        """The size of each block in bytes."""
        return list(self._pieces.sizes)


def _checked_device(device: Any) -> Any:
    from kvtier.memory.gpu import resolve_device  # imports torch

    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", str(device)):
        raise KVTierError(f"device is {device!r}, which is not 'cpu', 'cuda' or 'cuda:N'.")
    return resolve_device(device, "device")


def _integers(values: ArrayLike, name: str) -> NDArray[Any]:
    try:
        found = np.asarray(values)
    except (TypeError, ValueError, RuntimeError):
        raise KVTierError(f"{name} must be an array of integers, with as many pieces for every block.") from None
    if found.size and found.dtype.kind not in "iu":
        raise KVTierError(f"{name} must be integers of at most 64 bits, not {found.dtype.name} values.")
    return found


def _checked_sizes(addresses: NDArray[np.int64], lengths: NDArray[np.int64]) -> list[int]:
    """Return the size of each block, or raise for the first piece or block that cannot be right."""
    # Read as unsigned, a negative number is a huge one.
    bad_length = lengths.view(np.uint64) > MAX_BLOCK_BYTES
    if (bad := bad_length | (((addresses - 1).view(np.uint64) >= _MAX_ADDRESS) & (lengths != 0))).any():
        block, piece = np.argwhere(bad)[0]
        what = f"length {lengths[block, piece]}" if bad_length[block, piece] else f"address {addresses[block, piece]}"
        raise KVTierError(f"Piece {piece} of block {block} has the {what}, which is out of range.")
    sizes: list[int] = lengths.sum(axis=1).tolist()
    if sizes and not 0 < min(sizes) <= max(sizes) <= MAX_BLOCK_BYTES:
        block = next(at for at, size_bytes in enumerate(sizes) if not 0 < size_bytes <= MAX_BLOCK_BYTES)
        raise KVTierError(f"Block {block} has {sizes[block]} bytes. The limit on a block is from 1 byte to 1 GiB.")
    return sizes

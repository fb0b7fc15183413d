"""Turning a caller's buffers into runs of addresses, without importing torch."""

import ctypes
import re
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from kvtier.api.regions import Regions
from kvtier.errors import KVTierError
from kvtier.limits import MAX_BLOCK_BYTES, length
from kvtier.memory.buffers import Buffers, HostBuffers, Run, Runs
from kvtier.native import with_c_version

Block = Any
"""A contiguous buffer or CPU tensor, or a list of them."""
Blocks = Sequence[Block] | Regions

_SEQUENCES = (list, tuple)
_FIELD_NAME = re.compile(":[^:]*:")  # in the format of a structured buffer
_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer
_addressof = ctypes.addressof
_has_objects = attrgetter("dtype.hasobject")


def describe(blocks: Blocks, count: int, *, writable: bool) -> Buffers:
    """Check a caller's buffers for `count` keys, and return their addresses.

    The result holds a view of each buffer, so none can be freed or resized while the result lives.
    """
    if isinstance(blocks, str | bytes | bytearray | memoryview) or not hasattr(blocks, "__len__"):
        raise KVTierError(f"buffers must be a list with an entry for each key, not {type(blocks).__name__}.")
    if length(blocks) != count:
        raise KVTierError(f"There are {count} keys but {length(blocks)} buffers. Each key needs one entry.")
    if isinstance(blocks, Regions):
        return blocks._pieces
    blocks = tuple(blocks)
    plain = _keep_their_memory(blocks) and plain_runs(blocks, writable)
    if plain and min(plain[1]) > 0 and max(plain[1]) <= MAX_BLOCK_BYTES:
        return HostBuffers(*plain, blocks)
    runs: list[Runs] = []
    sizes: list[int] = []
    keep: list[object] = []
    pieces: Runs
    try:
        for block in blocks:
            if isinstance(block, _SEQUENCES):
                pieces = [run for piece in block if (run := _run(piece, writable, keep))[1]]
                size_bytes = sum([piece_bytes for _, piece_bytes in pieces])
            else:
                pieces = (_run(block, writable, keep),)
                size_bytes = pieces[0][1]
            if not 0 < size_bytes <= MAX_BLOCK_BYTES:
                raise KVTierError(f"has {size_bytes} bytes. The limit on a block is from 1 byte to 1 GiB.")
            runs.append(pieces)
            sizes.append(size_bytes)
    except KVTierError as error:
        raise KVTierError(f"buffers[{len(sizes)}] {error}") from None
    return HostBuffers(runs, sizes, keep)


def _keep_their_memory(blocks: tuple[Block, ...]) -> bool:
    """Whether the blocks are all numeric arrays or all bytes. A plain reference keeps those from being resized."""
    kinds = set(map(type, blocks))
    return kinds == {bytes} or (kinds == {np.ndarray} and not any(map(_has_objects, blocks)))


@with_c_version
def plain_runs(blocks: tuple[Block, ...], writable: bool, /) -> tuple[list[Runs], list[int]] | None:
    """Return the runs and sizes of contiguous buffers, or None if some buffer needs the slower checks of `_run`."""
    try:
        addresses = list(map(_addressof, map(_first_byte, blocks)))
    except (TypeError, ValueError):
        return None
    sizes = [block.nbytes for block in blocks]
    return list(zip(zip(addresses, sizes, strict=True))), sizes


def _run(buffer: Any, writable: bool, keep: list[object]) -> Run:
    if type(buffer) is np.ndarray and not buffer.dtype.hasobject:
        # An array keeps its own memory alive. Thousands of views of arrays would set off the garbage collector.
        try:
            address = _addressof(_first_byte(buffer))
        except (TypeError, ValueError):
            pass  # the array is read-only, empty or strided, which the memoryview below deals with
        else:
            keep.append(buffer)
            return address, buffer.nbytes
    elif hasattr(buffer, "data_ptr"):
        return _tensor_run(buffer, keep)
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError) as error:
        raise KVTierError(f"is a {type(buffer).__name__}, which is not a usable buffer: {error}.") from None
    if not view.c_contiguous:
        raise KVTierError("is not contiguous. Pass its contiguous pieces as a list.")
    if "O" in view.format and "O" in _FIELD_NAME.sub("", view.format):
        raise KVTierError("holds Python objects, not bytes.")
    keep.append(view)
    if not view.nbytes:
        return 0, 0
    if not view.readonly:
        return _addressof(_first_byte(view)), view.nbytes
    if writable:
        raise KVTierError(f"is a read-only {type(buffer).__name__}. A get needs a writable buffer.")
    return np.frombuffer(view, np.uint8).__array_interface__["data"][0], view.nbytes


def _tensor_run(tensor: Any, keep: list[object]) -> Run:
    if tensor.device.type != "cpu":
        raise KVTierError(f"is on the device {tensor.device}. A BlockCache takes host memory; use a KVCache.")
    if str(tensor.layout) != "torch.strided" or not tensor.is_contiguous():
        raise KVTierError("is not contiguous. Pass its contiguous pieces as a list.")
    keep.append(tensor.untyped_storage())
    return tensor.data_ptr(), tensor.nbytes

"""Turning a caller's buffers into runs of addresses, without importing torch unless they are on a GPU."""

import ctypes
import re
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from kvtier.api.regions import Regions
from kvtier.errors import KVTierError
from kvtier.limits import MAX_BLOCK_BYTES, check_after, length
from kvtier.memory.buffers import Buffers, HostBuffers, Run, Runs
from kvtier.memory.pieces import Pieces
from kvtier.native import with_c_version

if TYPE_CHECKING:
    from kvtier.memory.gpu import Gpu  # imports torch

Block = Any
"""A contiguous buffer or tensor, or a list of them."""
Blocks = Sequence[Block] | Regions

_SEQUENCES = (list, tuple)
_ONE_BUFFER = (str, bytes, bytearray, memoryview)
_FIELD_NAME = re.compile(":[^:]*:")  # in the format of a structured buffer
_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer
_addressof = ctypes.addressof
_has_objects = attrgetter("dtype.hasobject")


def describe(
    blocks: Blocks, count: int, hbm_device: Any, after: Any, *, writable: bool
) -> tuple[Buffers, "Gpu | None"]:
    """Check a caller's buffers for `count` keys. Return their addresses, and the GPU that they are on, if any.

    The result holds a view of each buffer, so none can be freed or resized while the result lives.
    """
    if isinstance(blocks, _ONE_BUFFER) or not hasattr(blocks, "__len__"):
        raise KVTierError(f"buffers must be a list with an entry for each key, not {type(blocks).__name__}.")
    if length(blocks) != count:
        raise KVTierError(f"There are {count} keys but {length(blocks)} buffers. Each key needs one entry.")
    found, device = (blocks._pieces, blocks._device) if isinstance(blocks, Regions) else _runs(tuple(blocks), writable)
    if device is not None:
        from kvtier.memory.gpu_buffers import GpuBuffers  # these import torch
        from kvtier.tensors.capture import CallerStream

        if fence := CallerStream.now(device, hbm_device, after).fence:
            runs = found.runs if isinstance(found, HostBuffers) else found.vectors.tolist()
            return GpuBuffers(runs, found.sizes, fence, found), fence.gpu
    if after is not None and count:
        check_after(after, on_gpu=False)
    return found, None


def _runs(blocks: tuple[Block, ...], writable: bool) -> tuple[HostBuffers | Pieces, Any]:
    """Return the blocks by address, and the device of those addresses unless they are the host's."""
    plain = _keep_their_memory(blocks) and plain_runs(blocks, writable)
    if plain and min(plain[1]) > 0 and max(plain[1]) <= MAX_BLOCK_BYTES:
        return HostBuffers(*plain, blocks), None
    runs: list[Runs] = []
    sizes: list[int] = []
    keep: list[object] = []
    devices: list[Any] = []
    pieces: Runs
    try:
        for block in blocks:
            if isinstance(block, _SEQUENCES):
                pieces = [run for piece in block if (run := _run(piece, writable, keep, devices))[1]]
                size_bytes = sum([piece_bytes for _, piece_bytes in pieces])
            else:
                pieces = (_run(block, writable, keep, devices),)
                size_bytes = pieces[0][1]
            if not 0 < size_bytes <= MAX_BLOCK_BYTES:
                raise KVTierError(f"has {size_bytes} bytes. The limit on a block is from 1 byte to 1 GiB.")
            runs.append(pieces)
            sizes.append(size_bytes)
    except KVTierError as error:
        raise KVTierError(f"buffers[{len(sizes)}] {error}") from None
    if not devices:
        return HostBuffers(runs, sizes, keep), None
    if len(devices) < len(keep) or len(set(devices)) > 1:
        raise KVTierError(f"Some of the buffers are on {devices[0]}, and some are not. All must be on one device.")
    return HostBuffers(runs, sizes, keep), devices[0]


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


def _run(buffer: Any, writable: bool, keep: list[object], devices: list[Any]) -> Run:
    """Add one entry to `keep`, and for a tensor on a GPU one to `devices`."""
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
        return _tensor_run(buffer, keep, devices)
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


def _tensor_run(tensor: Any, keep: list[object], devices: list[Any]) -> Run:
    if (device := tensor.device).type == "cuda":
        devices.append(device)
    elif device.type != "cpu":
        raise KVTierError(f"is on the device {device}. It must be on the CPU, or a CUDA or ROCm GPU.")
    if str(tensor.layout) != "torch.strided" or not tensor.is_contiguous():
        raise KVTierError("is not contiguous. Pass its contiguous pieces as a list.")
    keep.append(tensor.untyped_storage())
    return tensor.data_ptr(), tensor.nbytes

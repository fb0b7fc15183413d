"""Reducing bytes to a few numbers without leaving their GPU."""

from functools import cache

import numpy as np
import torch

SLICE_BYTES = 32 << 20
"""The most that `row_sums` is given. It needs twice this much scratch memory."""

_ROW_WORDS = 1 << 16
_PRODUCT_ROW_BYTES, _PRODUCT_COLUMNS, _PRODUCT_ALIGN_BYTES = 4096, 16, 16
_MIN_PRODUCT_BYTES = 17 * _PRODUCT_ROW_BYTES  # torch's product of bytes takes no fewer rows
_MAX_PRODUCT_BYTES = 512 << 20
_CONDENSED_BYTES = 8 << 20


class DeviceSums:
    """The `row_sums` of a series of byte tensors on one device.

    If it `condenses`, it first multiplies each 4 KiB, exactly, by a random matrix. That leaves a 64th of the bytes, is
    as fast as the GPU reads them, and hides a change far more rarely than `row_sums` does.
    """

    def __init__(self, *, condenses: bool) -> None:
        self._condenses = condenses
        self._sums: list[torch.Tensor] = []
        self._condensed: list[torch.Tensor] = []
        self._condensed_bytes = 0

    def add(self, data: torch.Tensor) -> None:
        if not self._condenses:
            self._sums += map(row_sums, torch.split(data, SLICE_BYTES))
            return
        is_aligned = not data.data_ptr() % _PRODUCT_ALIGN_BYTES
        max_bytes = _MAX_PRODUCT_BYTES if is_aligned else SLICE_BYTES  # the product then needs a copy
        for piece in torch.split(data, max_bytes) if data.numel() > max_bytes else (data,):
            self._condensed += (pieces := _condense(piece))
            self._condensed_bytes += sum(map(torch.numel, pieces))
            if self._condensed_bytes >= _CONDENSED_BYTES:
                self._sum_condensed()

    def result(self) -> torch.Tensor:
        self._sum_condensed()
        return torch.cat(self._sums)

    def _sum_condensed(self) -> None:
        if self._condensed:
            self._sums.append(row_sums(torch.cat(self._condensed)))
            self._condensed, self._condensed_bytes = [], 0


def row_sums(data: torch.Tensor) -> torch.Tensor:
    """Reduce bytes to 64 bits for each 256 KiB, without leaving their device.

    Each 32-bit word is multiplied by a random 64-bit number for its column, so words that change places, or changes
    that would cancel in a plain sum, go unseen about once in 2**31 times at worst. The order of adding does not matter.
    """
    if len(data) % 4 or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(-len(data) % 4)])
    words, factors = data.view(torch.int32), _factors(data.device)
    whole = len(words) - len(words) % _ROW_WORDS
    rows, rest = words[:whole].view(-1, _ROW_WORDS), words[whole:]
    return torch.cat([(rows * factors).sum(1), (rest * factors[: len(rest)]).sum(0, keepdim=True)])


def _condense(data: torch.Tensor) -> list[torch.Tensor]:
    """Return the product of the whole rows, and a copy of the bytes after them. A view would keep all of them alive."""
    if (size_bytes := data.numel()) < _MIN_PRODUCT_BYTES:
        return [data]
    odd_bytes = size_bytes % _PRODUCT_ROW_BYTES
    rows, *rest = torch.split(data, size_bytes - odd_bytes) if odd_bytes else (data,)
    rows = rows.clone() if rows.data_ptr() % _PRODUCT_ALIGN_BYTES else rows
    product = torch._int_mm(rows.view(torch.int8).view(-1, _PRODUCT_ROW_BYTES), _matrix(data.device))
    return [product.view(-1).view(torch.uint8), *map(torch.clone, rest)]


@cache
def multiplies_bytes(device: torch.device) -> bool:
    """Whether torch has a product of bytes for a device."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        _condense(torch.zeros(_MIN_PRODUCT_BYTES, dtype=torch.uint8, device=device))
    except RuntimeError:
        return False
    return True


@cache
def _matrix(device: torch.device) -> torch.Tensor:
    numbers = np.random.PCG64(1).random_raw(_PRODUCT_COLUMNS * _PRODUCT_ROW_BYTES // 8).view(np.int8)
    return torch.from_numpy(numbers).to(device).view(_PRODUCT_COLUMNS, _PRODUCT_ROW_BYTES).t()


@cache
def _factors(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.random.PCG64(0).random_raw(_ROW_WORDS).view(np.int64) | 1).to(device)

"""A checksum of every byte of some tensors, computed where they lie."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from xxhash import xxh3_128, xxh3_128_digest

_ROW_WORDS = 1 << 16
_SLICE_BYTES = 32 << 20  # a GPU needs twice this much scratch memory


def checksum(tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    """Cover each tensor's name, dtype, shape, device and contents. One on the meta device has no contents."""
    state, on_cpu, sums = xxh3_128(), [], defaultdict(list)
    for name, tensor in tensors:
        state.update(f"{name} {tensor.dtype} {list(tensor.shape)} {tensor.device.type}".encode())
        for data in _slices(tensor):
            if data.is_cpu:
                on_cpu.append(data.numpy().data)
            else:
                sums[data.device].append(row_sums(data))
    for on_device in sums.values():
        state.update(torch.cat(on_device).cpu().numpy().data)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        state.update(b"".join((pool.map if len(on_cpu) > 1 else map)(xxh3_128_digest, on_cpu)))
    return state.hexdigest()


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


def _slices(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):  # a quantised or distributed tensor, which only wraps plain ones
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from _slices(inner)
    elif tensor.numel() and not tensor.is_meta:
        data = tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
        yield from (data[start : start + _SLICE_BYTES] for start in range(0, len(data), _SLICE_BYTES))


@cache
def _factors(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.random.PCG64(0).random_raw(_ROW_WORDS).view(np.int64) | 1).to(device)

"""A checksum of every byte of some tensors, computed where they lie."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from xxhash import xxh3_128, xxh3_128_digest

from kvtier.integrations.transformers.device_sums import SLICE_BYTES, DeviceSums, multiplies_bytes


def checksum(tensors: Iterable[tuple[str, torch.Tensor]], *, quick: bool = False) -> str:
    """Cover each tensor's name, dtype, shape, device and contents. One on the meta device has no contents.

    A `quick` one depends on the kind of card too. It can show a change, but must not be part of a name.
    """
    state, on_cpu, on_devices = xxh3_128(), [], dict[torch.device, DeviceSums]()
    for name, tensor in tensors:
        state.update(f"{name} {tensor.dtype} {list(tensor.shape)} {tensor.device.type}".encode())
        for data in _contents(tensor):
            if data.is_cpu:
                on_cpu += [piece.numpy().data for piece in torch.split(data, SLICE_BYTES)]
                continue
            if data.device not in on_devices:
                on_devices[data.device] = DeviceSums(condenses=quick and multiplies_bytes(data.device))
            on_devices[data.device].add(data)
    for sums in on_devices.values():
        state.update(sums.result().cpu().numpy().data)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        state.update(b"".join((pool.map if len(on_cpu) > 1 else map)(xxh3_128_digest, on_cpu)))
    return state.hexdigest()


def _contents(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):  # a quantised or distributed tensor, which only wraps plain ones
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from _contents(inner)
    elif tensor.numel() and not tensor.is_meta:
        yield tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)

"""The controls of the stand-in runtime, and the results of the kernels that it does not run."""

import ctypes
import threading
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.support.gpu_callers import no_memory_left
from tests.system.cuda.environment import RUNTIME

_library = ctypes.CDLL(RUNTIME)
_library.stand_in_take_log.restype = ctypes.c_char_p
_start_thread = threading.Thread._bootstrap_inner

has_context = _library.stand_in_has_context
refuse_registrations = _library.stand_in_refuse_registrations


class Call(NamedTuple):
    name: str
    detail: str
    size_bytes: int


@contextmanager
def logged():
    """Yield a list, which afterwards has the runtime's calls."""
    _library.stand_in_take_log()
    yield (calls := [])
    rows = (line.split("\t") for line in _library.stand_in_take_log().decode().splitlines())
    calls += [Call(name, detail, int(size)) for name, detail, size in rows]


@contextmanager
def full():
    """Refuse every allocation. Torch's cache is emptied first, and the gaps in its segments are filled."""
    torch.cuda.empty_cache()
    _library.stand_in_set_full(1)
    try:
        with no_memory_left():
            yield
    finally:
        _library.stand_in_set_full(0)


def simulate_bus(bytes_per_s):
    """From now on, copies take time and move no bytes, and kernels have no results and cost what a launch does."""
    _library.stand_in_simulate_bus(ctypes.c_double(bytes_per_s))
    threading.Thread._bootstrap_inner = _start_thread
    _on_main_thread.__exit__(None, None, None)


def _on_cpu(item):
    """Return a CPU tensor over a device tensor's own addresses."""
    if isinstance(item, torch.device):
        return torch.device("cpu")
    if not (isinstance(item, torch.Tensor) and item.is_cuda):
        return item
    if not item.numel():
        return torch.empty(item.shape, dtype=item.dtype)
    items = 1 + sum((size - 1) * stride for size, stride in zip(item.shape, item.stride(), strict=True))
    memory = (ctypes.c_char * (items * item.itemsize)).from_address(item.data_ptr())
    return torch.frombuffer(memory, dtype=item.dtype).as_strided(item.shape, item.stride())


class _Kernels(TorchDispatchMode):
    """Runs an operation on the device, for torch's checks and launches, and then on the CPU, for its result."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs := kwargs or {}))
        is_on_device = any(getattr(leaf, "is_cuda", False) for leaf in tree_leaves((args, kwargs, result)))
        if not is_on_device or operation.is_view or operation.__name__.startswith(("empty", "is_pinned", "record_")):
            return result
        computed = operation(*tree_map(_on_cpu, args), **tree_map(_on_cpu, kwargs))
        if isinstance(result, list | tuple):
            return result
        if not isinstance(result, torch.Tensor):
            return computed
        if not operation._schema.is_mutable and result.data_ptr() != computed.data_ptr():
            _on_cpu(result).copy_(computed)
        return result


_on_main_thread = _Kernels()


def emulate_kernels():
    def start_thread(thread):
        with _Kernels():
            _start_thread(thread)

    threading.Thread._bootstrap_inner = start_thread
    _on_main_thread.__enter__()

"""All that a transformers model's KV depends on besides the tokens, read afresh at each call.

The *weights* are what a checkpoint would hold. The *setup* is the rest: the configuration, each
module's class, `forward`, attributes and unsaved buffers, and autocast. An adapter's scale and switch are attributes.
"""

import copy
import json
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from xxhash import xxh3_128_hexdigest

from kvtier.integrations.transformers.models import fingerprint
from kvtier.integrations.transformers.prefill import core_of
from kvtier.integrations.transformers.tensor_checksums import checksum

_TORCH_ATTRIBUTES = set(vars(torch.nn.Module())) - {"training"}
# Loading sets the first three. `rope_deltas` is the offset of positions that M-RoPE keeps from one step to the next.
_BOOKKEEPING = {"name_or_path", "all_tied_weights_keys", "warnings_issued", "rope_deltas"}
_EXACT_ATTENTION = ("eager", "sdpa", "flash_attention", "flex_attention")  # these differ only in rounding

_first_weights: WeakKeyDictionary[Any, dict[object, str]] = WeakKeyDictionary()
"""For each model, the checksum that its weights had when a revision first named them."""


class ModelState(NamedTuple):
    """The checksums of a model's weights and of its setup."""

    weights: str
    setup: str


class StateReader:
    """Computes one model's `ModelState`, and the name under which its blocks are stored."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.core = core_of(model)
        # An offloaded weight has contents only while its layer runs.
        self._offloaded = {name for name, tensor in _weights(model) if tensor.is_meta}

    def read(self) -> ModelState:
        weights = self._weights_checksum(quick=True)
        return ModelState(weights, _digest([self.core.config.to_dict(), self._runtime(), _modules(self.core)]))

    def name(self, state: ModelState, revision: str | None) -> str:
        """Return the name under which this model's blocks are shared.

        A model that is as its class builds it is named by its configuration, and its weights or revision. The name
        of a modified model also covers the modifications.
        """
        if revision:
            named = _first_weights.setdefault(self.core, {})
            if named.setdefault((revision, self.core.dtype, self.core.device), state.weights) != state.weights:
                return _digest([fingerprint(self._model, revision), [self._weights_checksum(), state.setup]])
        name, changes = fingerprint(self._model, revision), self._runtime() | _changes(self.core)
        return _digest([name, changes, revision and self._weights_checksum()]) if changes else name

    def _weights_checksum(self, *, quick: bool = False) -> str:
        return checksum((item for item in _weights(self._model) if item[0] not in self._offloaded), quick=quick)

    def _runtime(self) -> dict[str, Any]:
        found, device = {}, self.core.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            found["autocast"] = str(torch.get_autocast_dtype(device))
        if not (attention := self.core.config._attn_implementation or "eager").startswith(_EXACT_ATTENTION):
            found["attention"] = attention
        return found


def _weights(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    yield from model.named_parameters()
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(path, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                yield name, buffer


def _modules(model: Any) -> dict[str, dict[str, Any]]:
    """Describe each module by its path. Leave out the outermost, which adds the head, which comes after the KV."""
    described = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if path:
            own = {name: value for name, value in vars(module).items() if name not in _TORCH_ATTRIBUTES}
            if type(module).__module__.startswith(("torch.", "transformers.")):  # private means bookkeeping there
                own = {name: value for name, value in own.items() if name[0] != "_" and name not in _BOOKKEEPING}
            own |= _unsaved_buffers(module) | {"forward": module.forward}
            described[path] = {name: plain for name, value in own.items() if (plain := _plain(value)) is not None}
            described[path]["class"] = type(module).__qualname__
    return described


def _unsaved_buffers(module: Any) -> dict[str, torch.Tensor]:
    return {
        name: buffer for name in module._non_persistent_buffers_set if (buffer := getattr(module, name)) is not None
    }


def _plain(value: Any) -> Any:
    """Return a value as JSON data that is the same in every process, or None for an object that has no such form."""
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.Tensor):
        return checksum([("", value)])
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_plain(item)) for item in value)
    if isinstance(value, dict):
        return {str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, partial):
        return _plain([value.func, value.args, value.keywords])
    if isinstance(value, FunctionType | BuiltinFunctionType | MethodType):
        code = getattr(value, "__code__", None)
        return [getattr(value, "__qualname__", None), code and _code_digest(code)]
    return repr(value) if isinstance(value, Enum | torch.dtype | np.generic) else None


@lru_cache(1024)
def _code_digest(code: CodeType) -> str:
    return _digest([code.co_code.hex(), code.co_names, _plain(code.co_consts)])


def _changes(model: Any) -> dict[str, Any]:
    """Return the modules that are not as the model's class builds them from its configuration."""
    found, built = _modules(model), {}
    with suppress(Exception):  # a class that needs more than a configuration: all of its modules then count
        built = _modules(_rebuilt(model))
    changes = {path: found.get(path) for path in found.keys() | built.keys() if found.get(path) != built.get(path)}
    if getattr(model.config, "quantization_config", None) and not getattr(model, "peft_config", None):
        # The configuration already names the layers that a quantiser puts in place of the linear ones.
        replaced = tuple(f"{path}." for path, module in built.items() if module["class"] == "Linear")
        return {path: module for path, module in changes.items() if not f"{path}.".startswith(replaced)}
    return changes


def _rebuilt(model: Any) -> Any:
    """Return a new model of the same class and configuration, with no memory for its weights."""
    with torch.random.fork_rng([]):
        with torch.device("meta"):
            built = type(model)._from_config(copy.deepcopy(model.config)).eval()
        for module in built.modules():
            for name, buffer in _unsaved_buffers(module).items():
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        built.initialize_weights()
    if model.config.dtype != model.dtype:  # it was cast after loading, and its buffers with it
        built.to(model.dtype)
    own = dict(model.named_buffers())
    for path, module in built.named_modules():
        for name, buffer in _unsaved_buffers(module).items():
            # A GPU may have computed the model's own, and rounded otherwise.
            if (theirs := own.get(f"{path}.{name}")) is not None and _is_close(theirs, buffer):
                setattr(module, name, theirs)
    return built


def _is_close(left: torch.Tensor, right: torch.Tensor) -> bool:
    return (left.dtype, left.shape) == (right.dtype, right.shape) and torch.allclose(left.cpu(), right, 1e-6, 0)


def _digest(data: Any) -> str:
    return xxh3_128_hexdigest(json.dumps(data, sort_keys=True, default=str).encode())

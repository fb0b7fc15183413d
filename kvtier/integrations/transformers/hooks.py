"""Noticing a forward hook that changes what a model computes. A hook that only observes is allowed."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from kvtier import KVTierError
from kvtier.integrations.transformers.tensor_checksums import checksum

# The hooks of these packages only observe tensors, or move them between devices.
_LIBRARIES = ("torch.", "transformers.", "accelerate.", "kvtier.integrations.transformers.watched_cache")


@contextmanager
def refusing_hooks_that_edit(model: Any) -> Iterator[None]:
    """Make this thread's forward passes raise if a hook changes the input or the output of a module before the head."""
    with ExitStack() as stack:
        for path, module in getattr(model, "base_model", model).named_modules():
            for hooks, register in (
                (module._forward_pre_hooks, module.register_forward_pre_hook),
                (module._forward_hooks, module.register_forward_hook),
            ):
                if any(map(_is_foreign, list(hooks.values()))):
                    check = _EditDetector(path or type(module).__name__)
                    stack.enter_context(register(check.before, prepend=True, with_kwargs=True))
                    stack.enter_context(register(check.after, with_kwargs=True))
        yield


class _EditDetector:
    """Two hooks that run before and after a module's own, and compare the tensors that they are given."""

    def __init__(self, name: str) -> None:
        self._name, self._thread, self._seen = name, threading.get_ident(), ""

    # A forward hook is given the inputs and then the output. A pre-hook is given only the inputs.
    def before(self, _module: Any, *values: Any) -> None:
        if threading.get_ident() == self._thread:
            self._seen = checksum(_tensors(values))

    def after(self, _module: Any, *values: Any) -> None:
        if threading.get_ident() == self._thread and checksum(_tensors(values)) != self._seen:
            raise KVTierError(
                f"A forward hook on {self._name} edits its input or output, which changes the KV. "
                "Name what the hook does with adapter=, and change that name whenever it does something else."
            )


def _is_foreign(hook: Any) -> bool:
    return not (getattr(hook, "__module__", None) or "").startswith(_LIBRARIES)


def _tensors(value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield "", value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)

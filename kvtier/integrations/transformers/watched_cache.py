"""The transformers cache that a `PrefixCache` hands to the model."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from transformers import DynamicCache


class WatchedCache(DynamicCache):
    """A `DynamicCache` that knows in which states the model was when its KV was computed."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.model_states: set[Hashable] = set()
        self.adapter: str | bytes | None = None
        self.prompt_tokens = 0
        """The length of the prompt that `restore` was called with. `adapter` is that call's too."""
        self._read_state: Callable[[], Hashable] | None = None
        self._has_run = False

    def watch(self, read_state: Callable[[], Hashable]) -> None:
        """Record the model's state at the next forward pass and at each prefill. At each token it is too slow."""
        self._read_state, self._has_run = torch.compiler.disable(read_state), False  # type: ignore[no-untyped-call]

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *arguments: Any, **options: Any) -> Any:
        if self._read_state and layer_idx == 0 and (key_states.shape[-2] > 1 or not self._has_run):
            self._has_run = True
            self.model_states.add(self._read_state())
        return super().update(key_states, value_states, layer_idx, *arguments, **options)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the state reader, or a copy or a pickle would take the whole model along."""
        return vars(self) | {"_read_state": None}

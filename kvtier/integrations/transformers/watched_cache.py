"""The transformers cache that a `PrefixCache` hands to the model, and the hook that tells it where a step begins."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from transformers import DynamicCache

from kvtier.integrations.transformers.checkpoints import Checkpoints
from kvtier.integrations.transformers.layout import KEYS_AND_VALUES


class WatchedCache(DynamicCache):
    """A `DynamicCache` that keeps checkpoints, and knows in which states the model was when its KV was computed."""

    layers: list[Any]

    def __init__(self, checkpoints: Checkpoints) -> None:
        layout = checkpoints.layout
        super().__init__(config=layout.config)
        self.checkpoints = checkpoints
        self.model_states: set[Hashable] = set()
        self.adapter: str | bytes | None = None
        self.prompt_tokens = 0
        """The length of the prompt that `restore` was called with. `adapter` is that call's too."""
        self.step_ends: list[int] = []
        """The positions at which to end the steps of that prompt's prefill. The last is the prompt's length."""
        self.is_padded = False
        self.is_recording = layout.needs_checkpoints
        """False from the first step with several sequences on, since a checkpoint is of one."""
        self._first_layer = layout.fields[0].layers[0]
        self._has_keys = layout.fields[0].attribute == KEYS_AND_VALUES
        self._read_state: Callable[[], Hashable] | None = None
        self._has_run = False

    @property
    def length(self) -> int:
        """The number of tokens. `get_seq_length` asks layer 0, which may hold nothing or answer with its counter."""
        return int(self.layers[self._first_layer].get_seq_length())

    def watch(self, read_state: Callable[[], Hashable]) -> None:
        """Record the model's state at the next forward pass and at each prefill. At each token it is too slow."""
        self._read_state, self._has_run = torch.compiler.disable(read_state), False  # type: ignore[no-untyped-call]

    def begin_step(self, sequences: int, tokens: int) -> None:
        """Copy the states before a step changes them, unless the prompt has a better edge further on."""
        if not self._has_keys:
            self._note_step(tokens)
        wanted, length = self.checkpoints.wanted, self.length
        if sequences > 1 and self.is_recording:
            self._stop_recording(length)
        elif length in wanted or length > max(wanted, default=0):
            self.record_states()

    def record_states(self) -> None:
        # A layer that records its past for a rollback holds more than its state.
        if self.is_recording and not any(getattr(layer, "record_past", False) for layer in self.layers):
            self.checkpoints.record_states(self, self.length)

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *arguments: Any, **options: Any) -> Any:
        if layer_idx == self._first_layer:
            self._note_step(key_states.shape[-2])
        updated = super().update(key_states, value_states, layer_idx, *arguments, **options)
        if self.is_recording:
            self._record_rows(layer_idx, (key_states, value_states))
        return updated

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        # Without recording, the rows that replace the cropped ones never reach their chunk's copy.
        self.checkpoints.rewind(self.length - (0 if self.is_recording else self.length % self.checkpoints.chunk_tokens))

    def reset(self) -> None:
        super().reset()  # type: ignore[no-untyped-call]
        self.checkpoints.rewind(0)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the state reader, or a copy or a pickle would take the whole model along."""
        return vars(self) | {"_read_state": None}

    def _note_step(self, tokens: int) -> None:
        if self._read_state and (tokens > 1 or not self._has_run):
            self._has_run = True
            self.model_states.add(self._read_state())

    def _stop_recording(self, length: int) -> None:
        self.is_recording = False
        self.checkpoints.rewind(length - length % self.checkpoints.chunk_tokens)  # the open chunk will stay unfinished

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _record_rows(self, layer_number: int, rows: tuple[torch.Tensor, torch.Tensor]) -> None:
        layer = self.layers[layer_number]
        if len(rows[0]) > 1:
            self._stop_recording(layer.get_seq_length() - rows[0].shape[-2])
        elif getattr(layer, "is_sliding", False):
            self.checkpoints.record_rows(layer_number, rows, layer.get_seq_length())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def announce_step(_module: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """A forward pre-hook for a model with states. Kernels change a state in place, without a call to the cache."""
    for past in (*arguments, *options.values()):
        if isinstance(past, WatchedCache):
            given = (options.get("input_ids"), options.get("inputs_embeds"), *arguments)
            past.begin_step(*next(value for value in given if isinstance(value, torch.Tensor)).shape[:2])

"""Where the tensors of a transformers cache lie in a `KVSpec`, and how a cache is read and rebuilt.

A layer holds keys and values, compressed rows, and states, in any mix. Tensors of one kind and shape make one part.
Length counters are not stored, since they follow from the position at which a cache is rebuilt.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import cache_utils

from kvtier import KVSpec, KVTierError, Part

KEYS_AND_VALUES = "kv"
COMPRESSED_ROWS = "compressed_states"
STATES = ("conv_states", "recurrent_states", "compression_tails")
"""The attributes of a layer that hold states. Like `COMPRESSED_ROWS`, each is a dict of tensors."""
RESTORABLE_LAYERS = (
    cache_utils.DummyLayer,
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.DynamicCompressedLayer,
    cache_utils.DynamicSlidingWindowCompressedLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)
"""Their subclasses do not count: one may change its ways at a length that no probe reaches."""

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True, slots=True)
class CacheField:
    """One kind of tensor in a transformers cache, in the layers that have it in the same shape. It is one part."""

    attribute: str
    key: str | int | None
    """Which of the attribute's tensors it is. Keys and values have none."""
    shape: tuple[int, ...]
    """Without the batch: (heads, key width, value width), (width,) for compressed rows, or all of a state's."""
    dtype: torch.dtype
    every: int = 1
    window: int | None = None
    layers: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return ".".join(str(word) for word in (self.attribute, self.key, self.layers[0]) if word is not None)

    @property
    def is_state(self) -> bool:
        return self.attribute in STATES

    @property
    def part(self) -> Part:
        shape, dtype = self.shape, self.dtype
        if self.is_state:
            # A state may have any number of axes and any dtype, such as token ids for an n-gram embedding.
            shape, dtype = (torch.Size(shape).numel(),), dtype if dtype in _FLOATS else torch.uint8
            shape = (shape[0] * self.dtype.itemsize // dtype.itemsize,)
        elif self.attribute == KEYS_AND_VALUES:
            heads, key_dim, value_dim = shape
            shape = (heads * (key_dim + value_dim),) if self._is_joined else (2, heads, key_dim)
        name: Any = dtype
        return Part(self.name, len(self.layers), shape, name, every=self.every, window=self.window, state=self.is_state)

    def tensors(self, layer: Any) -> tuple[torch.Tensor, ...]:
        """Return a layer's own tensors, with their batch axis."""
        if self.attribute == KEYS_AND_VALUES:
            return layer.keys, layer.values
        return (getattr(layer, self.attribute)[self.key],)

    def fill(self, layer: Any, tensors: Sequence[torch.Tensor], length: int) -> None:
        """Give an empty layer a copy of `tensors`, as those of a cache of `length` tokens."""
        if self.attribute == KEYS_AND_VALUES:
            layer.update(*tensors)
            if self.window:
                layer.cumulative_length = length
        elif self.attribute == "conv_states":
            layer.update_conv_state(tensors[0], self.key)
            layer.cumulative_length_linear.fill_(length)
            layer.dtype = tensors[0].dtype  # a layer that has its keys already does not set it
        elif self.attribute == "recurrent_states":
            layer.update_recurrent_state(tensors[0], self.key)
        else:
            getattr(layer, self.attribute)[self.key] = tensors[0].clone()

    def to_part(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return the first sequence of one layer's rows as the part's planes, each [row, head, dim]."""
        if self.attribute == COMPRESSED_ROWS:
            return [tensors[0][0, :, None].detach()]
        planes = [tensor[0].transpose(0, 1).detach() for tensor in tensors]
        return [torch.cat(planes, -1).flatten(1)[:, None]] if self._is_joined else planes

    def from_part(self, stored: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return one layer of the part, which is a state or [kv, row, head, dim], as the layer's own tensors."""
        if self.is_state:
            return (stored.view(self.dtype).view(1, *self.shape),)
        if self.attribute == COMPRESSED_ROWS:
            return (stored[:, :, 0],)
        heads, *widths = self.shape
        planes = stored[0, :, 0].unflatten(1, (heads, -1)).split(widths, -1) if self._is_joined else stored  # type: ignore[no-untyped-call]
        return tuple(plane.transpose(0, 1)[None] for plane in planes)

    @property
    def _is_joined(self) -> bool:
        """Whether keys and values differ in width, as in MLA, and so are stored side by side as one row."""
        return self.shape[1] != self.shape[2]


@dataclass(frozen=True, slots=True)
class KVLayout:
    """The fields of one model's cache. Its methods give and take tensors by the name of the field's part."""

    config: Any
    fields: tuple[CacheField, ...]
    device: torch.device

    @property
    def rows(self) -> list[CacheField]:
        return [field for field in self.fields if not (field.window or field.is_state)]

    @property
    def windows(self) -> list[CacheField]:
        return [field for field in self.fields if field.window]

    @property
    def states(self) -> list[CacheField]:
        return [field for field in self.fields if field.is_state]

    @property
    def needs_checkpoints(self) -> bool:
        """Whether the cache has windows or states, so that it cannot be cut back to an earlier position."""
        return len(self.rows) < len(self.fields)

    @property
    def is_plain(self) -> bool:
        """Whether the cache is keys and values of one shape, which a spec describes without `parts`."""
        return [(field.attribute, field.window) for field in self.fields] == [(KEYS_AND_VALUES, None)]

    def spec(self, model: str, revision: str) -> KVSpec:
        parts = tuple(field.part for field in self.fields)
        if not self.is_plain:
            return KVSpec(model=model, revision=revision, parts=parts)
        shape = parts[0].shape
        sizes: dict[str, Any] = {"kv_heads": shape[1], "head_dim": shape[2]} if shape[1:] else {"latent_dim": shape[0]}
        return KVSpec(model=model, revision=revision, layers=parts[0].layers, dtype=parts[0].dtype, **sizes)

    def empty(self, field: CacheField, tokens: int) -> torch.Tensor:
        """Return a dense tensor with room for a field's state, or for its rows of this many tokens."""
        part = field.part
        shape = (part.layers, *part.shape) if part.state else part.dense_shape(tokens // part.every)
        return torch.empty(shape, dtype=getattr(torch, part.dtype), device=self.device)

    def read_rows(self, past: Any, tokens: int) -> dict[str, list[Any]]:
        """Return the rows of the first `tokens` of a cache's first sequence, as lists by layer."""
        found = {}
        for field in self.rows:
            # Compressed rows end with room for the group that is not complete yet.
            layers = [field.to_part(field.tensors(past.layers[number])) for number in field.layers]
            layers = [[plane[: tokens // field.every] for plane in planes] for planes in layers]
            found[field.name] = [tuple(planes) if planes[1:] else planes[0][:, 0] for planes in layers]
        return found

    def copy_states(self, past: Any) -> dict[str, torch.Tensor]:
        """Return a copy of the states of a cache's first sequence."""
        found = {}
        for field in self.states:
            stacked = torch.stack([field.tensors(past.layers[number])[0][0].detach() for number in field.layers])
            found[field.name] = stacked.reshape(len(stacked), -1).view(getattr(torch, field.part.dtype))
        return found

    def build(self, past: Any, stored: Mapping[str, torch.Tensor], length: int) -> None:
        """Fill an empty cache up to `length` from dense tensors. That of a window ends at `length`."""
        for field in self.fields if length else ():
            dense = stored[field.name]
            if not field.is_state:
                dense = dense[:, :, 1 - field.window :] if field.window else dense[:, :, : length // field.every]
            for number, layer in zip(field.layers, dense, strict=True):
                field.fill(past.layers[number], field.from_part(layer), length)

    def measure(self, past: Any) -> tuple[int, int]:
        """Return how many sequences and how many tokens a cache holds, or raise if it is not one of this layout."""
        layers = getattr(past, "layers", ())
        used = {number for number, layer in enumerate(layers) if not isinstance(layer, cache_utils.DummyLayer)}
        lengths = {int(layers[number].get_seq_length()) for number in used}
        is_filled = len(lengths) == 1 and 0 not in lengths and used == {n for own in self.fields for n in own.layers}
        if not (is_filled and all(self._fits(field, layers) for field in self.fields)):
            raise KVTierError(
                f"Only a filled DynamicCache of this model can be stored, not this {type(past).__name__}."
            )
        return len(self.fields[0].tensors(layers[self.fields[0].layers[0]])[0]), lengths.pop()

    @staticmethod
    def _fits(field: CacheField, layers: Sequence[Any]) -> bool:
        return all(
            type(layers[number]) in RESTORABLE_LAYERS
            and hasattr(layers[number], "keys" if field.attribute == KEYS_AND_VALUES else field.attribute)
            and (field.attribute != KEYS_AND_VALUES or getattr(layers[number], "sliding_window", None) == field.window)
            for number in field.layers
        )

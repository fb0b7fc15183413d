"""Where the tensors of a transformers cache lie in a `KVSpec`."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from kvtier import KVSpec, KVTierError
from kvtier.integrations.transformers.watched_cache import WatchedCache


@dataclass(frozen=True, slots=True)
class KVLayout:
    """The shape of a model's KV. Keys and values of different widths, as in MLA, are stored joined as one latent."""

    config: Any
    layers: int
    heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    device: torch.device

    def spec(self, model: str, revision: str) -> KVSpec:
        sizes = {"kv_heads": self.heads, "head_dim": self.key_dim}
        if self._is_latent:
            sizes = {"latent_dim": self.heads * (self.key_dim + self.value_dim)}
        return KVSpec.model_validate(
            {"model": model, "revision": revision, "layers": self.layers, "dtype": self.dtype, **sizes}
        )

    def empty(self, tokens: int) -> torch.Tensor:
        shape = self.spec("any", "").shape(tokens)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def read(self, past: Any) -> list[Any]:
        """Return a cache's first row as a list of per-layer tensors."""
        layers = getattr(past, "layers", ())
        if not layers or any(type(layer) is not DynamicLayer or not layer.get_seq_length() for layer in layers):
            raise KVTierError(f"Only a filled DynamicCache can be stored, not this {type(past).__name__}.")
        pairs = [(layer.keys[0].transpose(0, 1), layer.values[0].transpose(0, 1)) for layer in layers]
        return [torch.cat(pair, -1).flatten(1) for pair in pairs] if self._is_latent else list(pairs)

    def build(self, kv: torch.Tensor) -> WatchedCache:
        past = WatchedCache(config=self.config)
        for number, layer in enumerate(kv if kv.shape[2] else ()):
            if self._is_latent:
                keys, values = layer.view(kv.shape[2], self.heads, -1).split([self.key_dim, self.value_dim], -1)
            else:
                keys, values = layer
            past.update(keys.transpose(0, 1)[None], values.transpose(0, 1)[None], number)
        return past

    @property
    def _is_latent(self) -> bool:
        return self.key_dim != self.value_dim

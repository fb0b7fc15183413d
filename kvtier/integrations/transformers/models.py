"""What a transformers model keeps in its cache, whether that can be restored exactly, and how to name the model."""

import json
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from xxhash import xxh3_128

from kvtier import KVSpec, KVTierError

try:
    from transformers import DynamicCache
    from transformers.cache_utils import DynamicLayer
except ImportError as error:
    raise ImportError("This needs transformers. Install kvtier with its extra: kvtier[transformers].") from error

_PROBE_TOKENS = 8
_LAYER_KINDS = {
    "Sliding": "a sliding window, which forgets early tokens",
    "LinearAttention": "linear attention or a state space, which keeps no KV for each token",
    "Compressed": "compressed or indexed attention",
    "Quantized": "a quantised cache",
    "Dummy": "layers that keep no KV of their own",
}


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


def model_name(model: Any) -> str:
    """Name a model by its architecture and not its path, so that a copy of the same weights elsewhere hits."""
    return f"transformers/{model.config.model_type}"


def inspect_model(model: Any) -> KVLayout:
    """Read the configuration, then try a few tokens. Raise if a restored cache would differ from the real one."""
    if not (hasattr(model, "generate") and hasattr(model, "config")):
        raise KVTierError(f"A PrefixCache needs a transformers model that can generate, not {type(model).__name__}.")
    if problem := _configured_problem(model.config):
        raise _refusal(model, problem)
    adapters = getattr(model, "peft_config", None)
    for adapter in adapters.values() if isinstance(adapters, dict) else ():
        if getattr(adapter, "is_prompt_learning", False) or getattr(adapter, "alora_invocation_tokens", None):
            raise _refusal(model, "an adapter that adds tokens to the prompt, or acts on only a part of it")
    if model.training:
        raise KVTierError("The model is in training mode, where dropout changes the KV. Call model.eval().")
    tokens = torch.arange(1, _PROBE_TOKENS + 1, device=model.device)[None]
    past: Any = DynamicCache(config=model.config)
    _logits(model, tokens, past)
    if any(layer.get_seq_length() != _PROBE_TOKENS for layer in past.layers):
        raise _refusal(model, "layers that do not keep one entry for each token")
    kinds = {(t.shape[:-1], t.dtype, t.device) for layer in past.layers for t in (layer.keys, layer.values)}
    widths = {(layer.keys.shape[-1], layer.values.shape[-1]) for layer in past.layers}
    (shape, dtype, device), (key_dim, value_dim) = kinds.pop(), widths.pop()
    if kinds or widths or len(shape) != 3:
        raise _refusal(model, "layers whose KV differs in shape, dtype or device, as it may under autocast")
    layout = KVLayout(model.config, len(past.layers), shape[1], key_dim, value_dim, dtype, device)
    if problem := _observed_problem(model, layout, tokens, past):
        raise _refusal(model, problem)
    return layout


def fingerprint(model: Any, revision: str | None) -> str:
    """Hash the configuration and, unless the caller vouches for them with a revision, the weights."""
    config = model.config.to_dict()
    name = config.pop("_name_or_path", None)
    config.pop("transformers_version", None)
    state = xxh3_128(json.dumps([config, revision and [name, revision]], sort_keys=True, default=str).encode())
    for name, tensor in () if revision else model.state_dict().items():
        if isinstance(tensor, torch.Tensor):
            if tensor.is_meta:
                raise KVTierError(f"The weight {name} is offloaded, so it cannot be hashed. Pass revision=.")
            state.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            state.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()


def _configured_problem(config: Any) -> str | None:
    if config.is_encoder_decoder:
        return "an encoder, whose input the decoder's KV depends on"
    if getattr(config, "is_causal", None) is False:
        return "is_causal set to False, so a prefix's KV depends on what follows it"
    if config.get_text_config(decoder=True) is not config:
        return "inputs other than text"
    rope = json.dumps(getattr(config, "rope_parameters", None), default=str)
    if "dynamic" in rope or "longrope" in rope:
        return "dynamic or long RoPE, whose KV depends on the length of the whole prompt"
    for kind in {type(layer) for layer in DynamicCache(config=config).layers} - {DynamicLayer}:
        return next((text for word, text in _LAYER_KINDS.items() if word in kind.__name__), kind.__name__)
    return None


def _observed_problem(model: Any, layout: KVLayout, tokens: torch.Tensor, past: Any) -> str | None:
    def dense(cache: Any) -> torch.Tensor:
        layers = [torch.stack(layer) if isinstance(layer, tuple) else layer for layer in layout.read(cache)]
        return torch.stack(layers).reshape(layout.empty(_PROBE_TOKENS).shape)

    half, kv = _PROBE_TOKENS // 2, dense(past)
    other = DynamicCache(config=model.config)
    _logits(model, torch.cat([tokens[:, :half], tokens[:, half:] + _PROBE_TOKENS], 1), other)
    # Rounding may differ, because a mixture of experts batches each token with the others that chose its expert.
    head, other_head = kv[:, :, :half].float(), dense(other)[:, :, :half].float()
    if (head - other_head).norm() > 4 * torch.finfo(layout.dtype).eps * head.norm():
        return "attention to later tokens, so a prefix's KV depends on what follows it"
    if not torch.equal(_logits(model, tokens[:, :1], layout.build(kv)), _logits(model, tokens[:, :1], past)):
        return "state outside its keys and values"
    return None


def _logits(model: Any, tokens: torch.Tensor, past: Any) -> torch.Tensor:
    with torch.no_grad():
        logits: torch.Tensor = model(input_ids=tokens, cache=past, use_cache=True).logits
    return logits


def _refusal(model: Any, problem: str) -> KVTierError:
    name = model.config.name_or_path or model.config.model_type
    return KVTierError(f"The cache of {name} ({type(model).__name__}) cannot be restored exactly: it has {problem}.")

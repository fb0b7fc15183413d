"""What a transformers model keeps in its cache, and whether that can be restored exactly."""

import json
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from kvtier import KVTierError
from kvtier.integrations.transformers.layout import KVLayout

_PROBE_TOKENS = 8
_LAYER_KINDS = {
    "Sliding": "a sliding window, which forgets early tokens",
    "LinearAttention": "linear attention or a state space, which keeps no KV for each token",
    "Compressed": "compressed or indexed attention",
    "Quantized": "a quantised cache",
    "Dummy": "layers that keep no KV of their own",
}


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

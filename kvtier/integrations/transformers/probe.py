"""What a transformers model keeps in its cache, and whether that can be restored exactly.

Nothing here knows a model by name. The model runs on a few tokens, the parts are read from the cache that it filled,
and a cache that is rebuilt from them must equal that one and give the same logits.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from transformers import DynamicCache

from kvtier import KVTierError
from kvtier.integrations.transformers.batches import join
from kvtier.integrations.transformers.images import Image, media_token_ids
from kvtier.integrations.transformers.layout import (
    COMPRESSED_ROWS,
    KEYS_AND_VALUES,
    RESTORABLE_LAYERS,
    STATES,
    CacheField,
    KVLayout,
)
from kvtier.integrations.transformers.prefill import PromptPrefill, core_of, forget_position_offset, position_ids

_PROBE_TOKENS = 8
_PROBE_PADDING = 3
_FAR_STATE = 100
"""What is added to a state to see whether the model reads it."""
_FLOAT32_ROUNDING = 5e-5
"""The share of a tensor that rounding can change in float32, after recurrent layers have amplified it."""
_NOT_EXACT = "cannot be restored exactly"


class _Unsupported(Exception):
    """What a model has that rules it out, in words that follow "it has"."""


class _ProbeCache(DynamicCache):
    """A `DynamicCache` that notes how many tokens share each compressed row, which its layers do not keep."""

    layers: list[Any]

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.every: dict[tuple[int, str], int] = {}

    def update_compressed_states(
        self,
        states: Any,
        layer_idx: int,
        attention_mask: Any,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        *arguments: Any,
        **options: Any,
    ) -> Any:
        self.every[layer_idx, name] = group_size
        given: Any = (states, layer_idx, attention_mask, query_length, group_size, name, *arguments)
        return super().update_compressed_states(*given, **options)


def inspect_model(model: Any) -> KVLayout:
    """Read the configuration, then try a few tokens. Raise if a restored cache would differ from the real one."""
    if not (hasattr(model, "generate") and hasattr(model, "config")):
        raise KVTierError(f"A PrefixCache needs a transformers model that can generate, not {type(model).__name__}.")
    with _refusing(model, _NOT_EXACT):
        _check_configuration(model)
        if model.training:
            raise KVTierError("The model is in training mode, where dropout changes the KV. Call model.eval().")
        forget_position_offset(core_of(model))
        tokens, past = _tokens(model, _PROBE_TOKENS), _ProbeCache(model.config)
        _logits(model, tokens, past)
        layout = _read_layout(model.config, past)
        _check_causal(model, layout, tokens, past)
        # A cache is only ever rebuilt where each compressed row is complete.
        if (length := math.lcm(_PROBE_TOKENS, *(field.every for field in layout.fields))) > _PROBE_TOKENS:
            tokens, past = _tokens(model, length), _ProbeCache(model.config)
            _logits(model, tokens, past)
        _check_rebuilt(model, layout, tokens, past)
    return layout


def check_padding(model: Any, layout: KVLayout) -> None:
    """Raise unless a cache that is computed without padding, and then padded, is like one computed with padding."""
    tokens = _tokens(model, _PROBE_TOKENS + 1)
    mask = torch.nn.functional.pad(torch.ones_like(tokens), (_PROBE_PADDING, 0))
    padded = torch.nn.functional.pad(tokens, (_PROBE_PADDING, 0))
    single, joined, direct = (DynamicCache(config=model.config) for _ in range(3))
    with _refusing(model, "cannot be used with padding"):
        positions = position_ids(core_of(model), padded, {"attention_mask": mask})
        _logits(model, padded[:, :-1], direct, attention_mask=mask[:, :-1], position_ids=positions[..., :-1])
        PromptPrefill(model, tokens[0]).run(single, [_PROBE_TOKENS])
        join(layout, [single], joined, _PROBE_TOKENS + _PROBE_PADDING)
        # So few tokens give an indexer nothing to leave out, so its rows would not show in the logits.
        pairs = [
            [
                field.tensors(past.layers[field.layers[0]])[0][:, : _PROBE_TOKENS // field.every]
                for past in (direct, joined)
            ]
            for field in layout.fields
            if field.attribute == COMPRESSED_ROWS
        ]
        last = {"attention_mask": mask, "position_ids": positions[..., -1:]}
        pairs.append([_logits(model, padded[:, -1:], past, **last) for past in (direct, joined)])
        if not all(_is_alike(model, *pair) for pair in pairs):
            raise _Unsupported("layers whose results depend on the padding. Pass one prompt at a time")


def check_images(model: Any, tokens: torch.Tensor, image: Image) -> None:
    """Raise unless a prefill that is given this image's features equals the model's own, and can end inside it."""
    first, count = max(image.start - 1, 0), image.stop - image.start
    tokens, image = tokens[first : image.stop], replace(image, start=image.start - first, stop=image.stop - first)
    with _refusing(model, f"{_NOT_EXACT} with images"):
        whole, halved = (PromptPrefill(model, tokens, [image]) for _ in range(2))
        inputs = {name: tensor.to(model.device) for name, tensor in whole.whole_inputs().items()}
        forget_position_offset(core_of(model))
        own = _logits(model, tokens[None].to(model.device), DynamicCache(config=model.config), **inputs)[:, -count:]
        logits = whole.run(DynamicCache(config=model.config), [len(tokens)], logits=count)
        if not _is_close(own, logits, 4 * torch.finfo(model.dtype).eps):
            raise _Unsupported("a way of reading images that their features and positions alone do not give")
        assert halved.features
        halved.features.rows[count // 2 :] *= -1
        other = halved.run(DynamicCache(config=model.config), [len(tokens)], logits=count)
        if not _is_alike(model, logits[:, : count // 2], other[:, : count // 2]):
            raise _Unsupported("attention to later tokens of an image")


@contextmanager
def _refusing(model: Any, verdict: str) -> Iterator[None]:
    """Turn a failed check, or a model's own error in a probe, into an error that names the model."""
    subject = f"The cache of {model.config.name_or_path or model.config.model_type} ({type(model).__name__})"
    try:
        yield
    except _Unsupported as problem:
        raise KVTierError(f"{subject} {verdict}: it has {problem}.") from None
    except (AttributeError, LookupError, NotImplementedError, TypeError, ValueError) as error:
        raise KVTierError(f"{subject} {verdict}: a trial with a DynamicCache failed with {error!r}.") from error


def _check_configuration(model: Any) -> None:
    config, text = model.config, model.config.get_text_config(decoder=True)
    if config.is_encoder_decoder:
        raise _Unsupported("an encoder, whose input the decoder's KV depends on")
    if False in (getattr(config, "is_causal", None), getattr(text, "is_causal", None)):
        raise _Unsupported("is_causal set to False, so a prefix's KV depends on what follows it")
    if text is not config and not media_token_ids(config):
        raise _Unsupported("inputs other than text, which no token of the prompt stands for")
    rope = json.dumps(getattr(text, "rope_parameters", None), default=str)
    if "dynamic" in rope or "longrope" in rope:
        raise _Unsupported("dynamic or long RoPE, whose KV depends on the length of the whole prompt")
    adapters = getattr(model, "peft_config", None)
    for adapter in adapters.values() if isinstance(adapters, dict) else ():
        if getattr(adapter, "is_prompt_learning", False) or getattr(adapter, "alora_invocation_tokens", None):
            raise _Unsupported("an adapter that adds tokens to the prompt, or acts on only a part of it")
    for layer in DynamicCache(config=config).layers:
        if type(layer) not in RESTORABLE_LAYERS:
            raise _Unsupported(f"a kind of cache layer of its own, {type(layer).__name__}")


def _read_layout(config: Any, past: _ProbeCache) -> KVLayout:
    """Group a filled cache's tensors into fields. Those of keys and values come first."""
    layers, devices = defaultdict(list), set()
    for number, layer in enumerate(past.layers):
        for field in _fields(past, number):
            if layer.get_seq_length() != _PROBE_TOKENS:
                raise _Unsupported("layers that do not count each token once")
            layers[field].append(number)
            devices |= {tensor.device for tensor in field.tensors(layer)}
    if not layers:
        raise _Unsupported("state outside its cache")
    if len(devices) > 1:
        raise _Unsupported("layers on several devices")
    fields = [replace(field, layers=tuple(numbers)) for field, numbers in layers.items()]
    fields.sort(key=lambda field: field.attribute != KEYS_AND_VALUES)
    layout = KVLayout(config, tuple(fields), devices.pop())
    try:
        layout.measure(past)
    except KVTierError:
        raise _Unsupported("layers that do not keep one entry for each token") from None
    return layout


def _fields(past: _ProbeCache, number: int) -> Iterator[CacheField]:
    layer = past.layers[number]
    if (keys := getattr(layer, "keys", None)) is not None:
        values = layer.values
        if keys.ndim != 4 or (keys.shape[:-1], keys.dtype) != (values.shape[:-1], values.dtype):
            raise _Unsupported("keys and values that differ in shape or dtype, as they may under autocast")
        shape = (keys.shape[1], keys.shape[3], values.shape[3])
        yield CacheField(KEYS_AND_VALUES, None, shape, keys.dtype, window=getattr(layer, "sliding_window", None))
    for name, rows in getattr(layer, COMPRESSED_ROWS, {}).items():
        yield CacheField(COMPRESSED_ROWS, name, tuple(rows.shape[2:]), rows.dtype, every=past.every[number, name])
    for attribute in STATES:
        for key, state in getattr(layer, attribute, {}).items():
            if state is not None:
                yield CacheField(attribute, key, tuple(state.shape[1:]), state.dtype)


def _check_causal(model: Any, layout: KVLayout, tokens: torch.Tensor, past: Any) -> None:
    half, other = _PROBE_TOKENS // 2, DynamicCache(config=model.config)
    _logits(model, torch.cat([tokens[:, :half], tokens[:, half:] + _PROBE_TOKENS], 1), other)
    for field in layout.fields:
        if field.attribute == KEYS_AND_VALUES and (field.window or math.inf) > _PROBE_TOKENS:
            head, other_head = (_dense(field, own)[:, :, :half] for own in (past, other))
            # Rounding may differ: a mixture of experts batches each token with the others that chose its expert.
            if not _is_close(head, other_head, max(4 * torch.finfo(field.dtype).eps, _FLOAT32_ROUNDING)):
                raise _Unsupported("attention to later tokens, so a prefix's KV depends on what follows it")


def _check_rebuilt(model: Any, layout: KVLayout, tokens: torch.Tensor, past: Any) -> None:
    length = tokens.shape[1]
    stored = {field.name: _dense(field, past) for field in layout.fields if not field.is_state}
    stored |= layout.copy_states(past)

    def build(tensors: dict[str, torch.Tensor]) -> Any:
        layout.build(built := DynamicCache(config=model.config), tensors, length)
        return built

    rebuilt = build(stored)
    for layer, original in zip(rebuilt.layers, past.layers, strict=True):
        kept = {name: value for name, value in vars(original).items() if value is not None}
        if names := [name for name, value in kept.items() if not _is_equal(value, vars(layer).get(name))]:
            raise _Unsupported(f"cache layers whose {names[0]} cannot be rebuilt")
    steps: Sequence[torch.Tensor] = [tokens[:, :1]] if layout.is_plain else [tokens[:, :1], tokens[:, 1:4]]
    logits = [torch.cat([_logits(model, step, own) for step in steps], 1) for own in (rebuilt, past)]
    if not torch.equal(*logits):
        raise _Unsupported("state outside its cache")
    if not layout.is_plain:
        at_once = _logits(model, torch.cat([tokens, *steps], 1), DynamicCache(config=model.config))
        if not _is_alike(model, at_once[:, length:], logits[0]):
            raise _Unsupported("layers that give other results when a prompt is computed in several steps")
    # Some layers start a step of several tokens from a zero state. In bfloat16 that can pass for rounding.
    for field in layout.states:
        if field.attribute == "recurrent_states":
            other = stored | {field.name: stored[field.name] + _FAR_STATE}
            if torch.equal(*(_logits(model, steps[-1], build(tensors)) for tensors in (stored, other))):
                raise _Unsupported("layers that drop their state at a step of several tokens")


def _dense(field: CacheField, past: Any) -> torch.Tensor:
    """Return all the rows that a cache holds of a field, as [layer, kv, row, head, dim]."""
    return torch.stack([torch.stack(field.to_part(field.tensors(past.layers[number]))) for number in field.layers])


def _is_equal(left: Any, right: Any) -> bool:
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_is_equal(value, right[key]) for key, value in left.items())
    if isinstance(left, torch.Tensor):
        return isinstance(right, torch.Tensor) and left.dtype == right.dtype and torch.equal(left, right)
    return bool(left == right)


def _is_alike(model: Any, left: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether two ways to compute a tensor differ by no more than rounding in all of a model's layers explains."""
    eps = max(torch.finfo(dtype).eps for dtype in (model.dtype, left.dtype))
    return _is_close(left, right, 2 * math.sqrt(eps))


def _is_close(left: torch.Tensor, right: torch.Tensor, share: float) -> bool:
    return not (left.float() - right.float()).norm() > share * left.float().norm()


def _tokens(model: Any, count: int) -> torch.Tensor:
    return torch.arange(count, device=model.device)[None] % (2 * _PROBE_TOKENS) + 1


def _logits(model: Any, tokens: torch.Tensor, past: Any, **inputs: Any) -> torch.Tensor:
    with torch.no_grad():
        logits: torch.Tensor = model(input_ids=tokens, cache=past, use_cache=True, **inputs).logits
    return logits

"""Sizes a model from its config's fields alone, for when transformers cannot: only plain attention is certain that way.

Any key that hints at another kind of cache gets the config refused.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from kvtier.errors import KVTierError
from kvtier.tensors.spec import Part
from kvtier.tools.sizing.model import row_shape

_LAYER_LISTS = ("layer_types", "layers_block_type", "block_types", "attention_layers")
_FULL = {"full_attention", "attention", "global"}
_EVERY_LAYER_SLIDES = {"mistral", "mixtral", "phi3", "starcoder2"}
_LISTED_LAYERS_SLIDE = {"cohere2", "gemma2", "gemma3_text", "gpt_oss", "ministral", "olmo3", "qwen2", "qwen3"}
"""In other families, a layer with a window may also have other heads than the config states."""
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_HEADS = ("num_attention_heads", "n_head", "n_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads", "multi_query_group_num")
_HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels")
DIMENSION_KEYS = {*_LAYERS, *_HEADS, *_KV_HEADS, *_HEAD_DIM, "v_head_dim", "kv_lora_rank", "multi_query"}
_WINDOW_KEYS = ("sliding_window", "use_sliding_window", "_sliding_window_pattern")


class Hint(NamedTuple):
    """Config keys that suggest something beyond the same keys and values in every layer."""

    of: str
    keys: str
    """A regular expression that is found in those keys."""
    shows_in: Callable[[Part], bool]
    """Whether a part is of the kind that the keys suggest."""


_HINTS = (
    Hint("windows", "window|sliding|(^|_)swa(_|$)|local_att|attention_chunk", lambda part: part.window is not None),
    Hint(
        "states",
        "mamba|rwkv|lstm|recurren|lightning|linear_(att|num|key|conv|head)|state_size|(^|_)(ssm|kda|lru|conv|d_state)(_|$)",
        lambda part: part.state,
    ),
    Hint(
        "an indexer or compressed rows",
        "^index_|indexer|sparse_att|sparse_config|compress_ra|(^|_)[dn]sa(_|$)",
        lambda part: part.name.startswith(("indexer", "compressor")),
    ),
    Hint(
        "layers of several kinds",
        "hybrid|attn_layer|attn_type|attention_(type|other)|full_att|global_(head|key|att)|block_configs|attn_config|"
        "per_layer_config|mixer_types|gqa_layers|layer_group_size|heads_per_layer|attention_hidden",
        lambda part: not part.is_rows,
    ),
    Hint("shared keys or values", "kv_shar|shared_kv|share_kv|kv_reuse|use_cla$|k_eq_v", lambda _: False),
    Hint("cross-attention", "cross_(att|layer)|encoder_decoder", lambda _: False),
    # LongCat's layers attend twice, and only the key for its zero experts gives it away.
    Hint("layers that attend more than once", "loop|ut_steps|_cycles|zero_expert", lambda _: False),
)


def hints(config: dict[str, Any]) -> dict[str, Hint]:
    """Return the keys that hint at more than plain attention."""
    keys = [key for key, value in config.items() if value and not _is_inert(key, config)]
    return {key: hint for hint in reversed(_HINTS) for key in keys if re.search(hint.keys, key.lower())}


def _is_inert(key: str, config: dict[str, Any]) -> bool:
    """Whether a key that looks like a hint has a value that changes nothing."""
    value = config[key]
    return (
        key == "max_window_layers"
        or (key == "sliding_window" and not config.get("use_sliding_window", True))
        or (key == "attn_type_list" and isinstance(value, list) and all(kind == 1 for kind in value))  # 1 is full
        or (key.endswith("dtype") and value == "float32")  # as transformers holds recurrent states anyway
    )


def plain_parts(config: dict[str, Any], dtype: Any) -> tuple[Part, ...]:
    """Return the parts of a model with MHA, GQA or MLA. The error of a refusal holds only the cause."""
    layers = _needed(config, *_LAYERS)
    windowed = _windowed_layers(config, layers)
    for key, hint in hints(config).items():
        if key not in _WINDOW_KEYS:
            raise KVTierError(f"its key {key:.60} suggests {hint.of}")
    shape = _shape(config)
    rows = [Part("kv", layers - windowed, shape, dtype)] if windowed < layers else []
    if windowed:
        rows.append(Part("window", windowed, shape, dtype, window=_needed(config, "sliding_window")))
    return tuple(rows)


def _windowed_layers(config: dict[str, Any], layers: int) -> int:
    family = str(config.get("model_type"))
    for key in _LAYER_LISTS:
        if kinds := config.get(key):
            if not isinstance(kinds, list) or len(kinds) != layers:
                raise KVTierError(f"its {key} is not a list of {layers} layers")
            known = _FULL | {"sliding_attention"} if family in _LISTED_LAYERS_SLIDE else _FULL
            if others := sorted(set(map(str, kinds)) - known):
                raise KVTierError(f"it has layers of the kind {others[0]:.60}")
            return kinds.count("sliding_attention")
    if not (config.get("sliding_window") and config.get("use_sliding_window", True)):
        return 0
    if _stated(config, "sliding_window") >= _stated(config, "max_position_embeddings") > 0:
        return 0  # no prompt is long enough for it to slide
    if family not in _EVERY_LAYER_SLIDES:
        raise KVTierError("it does not say which layers have its sliding_window")
    return layers


def _shape(config: dict[str, Any]) -> tuple[int, ...]:
    if rank := _stated(config, "kv_lora_rank"):
        return (rank + _needed(config, "qk_rope_head_dim"),)
    heads = _needed(config, *_HEADS)
    kv_heads = _stated(config, *_KV_HEADS)
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    key_dim = _stated(config, *_HEAD_DIM)
    key_dim = key_dim or _needed(config, "hidden_size", "n_embd", "d_model", "dim") // heads
    return row_shape(kv_heads or heads, key_dim, _stated(config, "v_head_dim") or key_dim)


def _stated(config: dict[str, Any], *keys: str) -> int:
    """Return the first of these that is set, or 0."""
    for key in keys:
        if (value := config.get(key)) is not None:
            if type(value) is not int or value < 0:
                raise KVTierError(f"its {key} is {value!r:.60}, which is not a count")
            return value
    return 0


def _needed(config: dict[str, Any], *keys: str) -> int:
    if not (value := _stated(config, *keys)):
        raise KVTierError(f"it does not give {keys[0]}")
    return value

"""Works out a model's KV bytes per token, from its Hugging Face config or from its dimensions."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvtier.errors import KVTierError
from kvtier.settings import problems
from kvtier.settings.units import GIB, MIB, format_size
from kvtier.tensors.spec import KVSpec

DEFAULT_DTYPE = "bfloat16"

_MAX_CONFIG_BYTES = 16 * MIB
_NESTED_CONFIGS = ("text_config", "llm_config", "language_config", "thinker_config")
_WINDOWED = {"sliding_attention", "chunked_attention", "local"}
_PLAIN = {"full_attention", "attention", "global", *_WINDOWED}
_LAYER_LISTS = ("layer_types", "layers_block_type", "block_types", "attention_layers")
_HYBRID_KEYS = (
    *("mamba_", "ssm_", "linear_attn", "linear_num_", "state_size", "hybrid_override_pattern", "attn_layer_"),
    *("attn_type_list", "full_attention_interval", "full_attn_idxs", "num_kv_shared_layers", "cross_attention_layers"),
    *("global_head_dim", "compress_ratios", "block_configs", "is_encoder_decoder"),
)
"""Prefixes of config keys that mark a hybrid model: some layers keep no KV per token, or KV of another shape."""
_GIVE_DIMENSIONS = "Give --layers, with --kv-heads and --head-dim or with --latent-dim"


@dataclass(frozen=True, slots=True)
class ModelSize:
    """The KV dimensions of a whole model, summed over its tensor-parallel ranks."""

    name: str
    bytes_per_token: int
    layers: int
    kv_heads: int | None
    head_dim: int | None
    latent_dim: int | None
    dtype: str
    notes: tuple[str, ...] = ()
    """Caveats for the user, where `bytes_per_token` is only an approximation."""

    def __str__(self) -> str:
        shape = f"a latent of {self.latent_dim}" if self.latent_dim else f"{self.kv_heads} KV heads of {self.head_dim}"
        return f"{self.name} ({self.layers} layers, {shape}, {self.dtype}): {format_size(self.bytes_per_token)} a token"


def from_dimensions(
    name: str,
    layers: int | None,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    latent_dim: int | None = None,
    dtype: str | None = None,
    notes: tuple[str, ...] = (),
) -> ModelSize:
    """Size a model from its layers, and either its KV heads and their width or its MLA latent."""
    sizes = {"layers": layers, "kv_heads": kv_heads, "head_dim": head_dim, "latent_dim": latent_dim}
    if not layers or (kv_heads or head_dim if latent_dim else not (kv_heads and head_dim)):
        raise KVTierError(f"Those dimensions are not a model's. {_GIVE_DIMENSIONS}.")
    try:
        spec = KVSpec.model_validate({"model": "any", "dtype": dtype or DEFAULT_DTYPE, **sizes})
    except ValidationError as error:
        raise KVTierError(f"{problems(error)}, not {dtype!r}. Choose one with --dtype.") from None
    if spec.bytes_per_token > GIB:
        raise KVTierError(f"{name} would keep over 1 GiB of KV for each token, so its dimensions must be wrong.")
    return ModelSize(name, spec.bytes_per_token, layers, kv_heads, head_dim, latent_dim, str(spec.dtype), notes)


def default_model(dtype: str | None = None) -> ModelSize:
    return from_dimensions("Llama-3-8B", 32, 8, 128, dtype=dtype)


def from_config(path: Path, dtype: str | None = None) -> ModelSize:
    """Size a model from its config.json, or that file's folder. Give `dtype` if the KV's differs from the weights'."""
    config, stated = _read(path), None
    while True:
        stated = config.get("dtype") or config.get("torch_dtype") or stated
        if (inner := next((config[key] for key in _NESTED_CONFIGS if isinstance(config.get(key), dict)), None)) is None:
            break
        config = inner
    if sign := _hybrid_evidence(config):
        raise KVTierError(
            f"{path} has {sign}: its layers do not all keep the same KV for each token, so no one size fits them. "
            f"{_GIVE_DIMENSIONS}, for the attention layers alone. The other layers' state then comes on top."
        )
    notes = _caveats(config)
    if not (dtype or stated):
        notes += (f"The config names no dtype, so the KV is taken to be {DEFAULT_DTYPE}. --dtype changes that.",)
    return from_dimensions(str(path), **_dimensions(config, path), dtype=dtype or stated, notes=notes)


def _read(path: Path) -> dict[str, Any]:
    try:
        file_path = path / "config.json" if path.is_dir() else path
        with file_path.open("rb") as file:
            config = json.loads(file.read(_MAX_CONFIG_BYTES))
    except OSError as error:
        raise KVTierError(
            f"Cannot read the model's config {error.filename or path}: {error.strerror}. "
            "--model takes a Hugging Face config.json, or its folder. Nothing is downloaded."
        ) from None
    except (ValueError, RecursionError) as error:
        raise KVTierError(f"{path} is not a model's config.json: {error}.") from None
    if not isinstance(config, dict):
        raise KVTierError(f"{path} is not a model's config.json: it holds no JSON object.")
    return config


def _dimensions(config: dict[str, Any], path: Path) -> dict[str, int]:
    def stated(*keys: str) -> int:
        """Return the first of these that is set, or 0."""
        for key in keys:
            if (value := config.get(key)) is not None:
                if type(value) is not int or value < 0:
                    raise KVTierError(f"In {path}, {key} is {value!r:.60}, which is not a count. {_GIVE_DIMENSIONS}.")
                return value
        return 0

    def needed(*keys: str) -> int:
        if not (value := stated(*keys)):
            raise KVTierError(f"{path} does not give {keys[0]}. {_GIVE_DIMENSIONS}.")
        return value

    layers = needed("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    if rank := stated("kv_lora_rank"):
        return {"layers": layers, "latent_dim": rank + needed("qk_rope_head_dim")}
    heads = needed("num_attention_heads", "n_head", "n_heads")
    kv_heads = stated("num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads", "multi_query_group_num")
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    key_dim = stated("head_dim", "kv_channels") or needed("hidden_size", "n_embd", "d_model", "dim") // heads
    head_dim = -(-(key_dim + (stated("v_head_dim") or key_dim)) // 2)
    return {"layers": layers, "kv_heads": kv_heads or heads, "head_dim": head_dim}


def _layer_kinds(config: dict[str, Any]) -> set[str]:
    return {str(kind) for key in _LAYER_LISTS if isinstance(config.get(key), list) for kind in config[key]}


def _hybrid_evidence(config: dict[str, Any]) -> str | None:
    """Return what in the config shows that the layers do not all keep the same KV, if anything does."""
    if others := sorted(_layer_kinds(config) - _PLAIN):
        return f"layers of the kind {others[0]}"
    return next((key for key, value in config.items() if value and key.startswith(_HYBRID_KEYS)), None)


def _caveats(config: dict[str, Any]) -> tuple[str, ...]:
    kinds, notes = _layer_kinds(config), []
    window = config.get("sliding_window") and config.get("use_sliding_window", True)
    if kinds & _WINDOWED if kinds else window or config.get("attention_chunk_size"):
        notes.append(
            "The model has sliding-window layers. Each is counted in full, as if it kept every token, so sizes and "
            "traffic are upper bounds. kvtier serves such a model through SGLang, but not through transformers."
        )
    if config.get("index_head_dim"):
        notes.append("The model's sparse-attention indexer keeps keys of its own, which are not counted.")
    return tuple(notes)

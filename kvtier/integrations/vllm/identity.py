"""Naming everything that a row's bytes depend on, beyond what vLLM's block hashes cover.

Those cover the tokens, the salt, media, and an adapter's name and path. The digests that this module computes go into
stored keys, so a change to their fields makes every stored row miss.
"""

import dataclasses
import enum
import logging
import os
import re
from collections.abc import Mapping, Set
from typing import Any

from kvtier import digest
from kvtier.integrations import weights
from kvtier.integrations.about import short_fields
from kvtier.integrations.vllm.version import installed_version

# Each field of these sections of vLLM's configuration counts, but for those listed, which cannot change the KV. A
# field that is wrongly left in only keeps servers from sharing rows. Paths are left out: their files count by contents.
_SECTIONS = {
    "model_config": """model model_weights tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init seed revision
        hf_token hf_overrides hf_config_path served_model_name allowed_local_media_path allowed_media_domains
        enforce_eager max_logprobs logprobs_mode generation_config override_generation_config enable_sleep_mode
        logits_processors renderer_num_workers multimodal_config""",
    "cache_config": """gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks num_gpu_blocks_override
        num_cpu_blocks kv_cache_size_tokens kv_cache_max_concurrency user_specified_block_size kv_offloading_size""",
    "model_config.multimodal_config": "limit_per_prompt mm_shm_cache_buffer_name mm_processor_cache_gb",
    "speculative_config": """model revision target_model_config target_parallel_config draft_model_config
        draft_parallel_config""",
    "lora_config": "max_loras max_cpu_loras",
    "load_config": "download_dir use_tqdm_on_load",
    "attention_config": "",
    "mamba_config": "",
    "engram_config": "",
    "diffusion_config": "",
    "additional_config": "",
    "num_hash_lookahead_tokens": "",
}
_SHOWN = """model_config.dtype model_config.quantization model_config.max_model_len cache_config.cache_dtype
    cache_config.block_size"""
_PARALLEL = "world_size tp_size pp_size pcp_size dcp_size"
_ROW_LAYOUT = "groups cache worker_kv_bytes_per_block replicated_layout canonical_layout kv_cache_layout"
# Environment variables. Some of them scale or reorder a page's bytes, which nothing else would show.
_VARIABLES = re.compile(r"VLLM_\w*(LAYOUT|KV_CACHE|MLA|AITER|PP_LAYER)\w*|[QKV]_SCALE_CONSTANT")
_FORMATS_OF_LOCAL_FILES = """auto hf safetensors fastsafetensors instanttensor pt npcache mistral gguf bitsandbytes
    runai_streamer runai_streamer_sharded sharded_state"""

log = logging.getLogger("kvtier")


class ModelIdentity:
    """What an engine's rows were computed with. `weights_name` is the operator's, in place of their checksums."""

    def __init__(self, config: Any, kv_cache: Any, offloading: Any, device: str, weights_name: str | None) -> None:
        self._config = config
        self._started_s = (
            int(config.instance_id.partition("_dp")[0]) / 1e9
        )  # from the clock, before vLLM loads anything
        self.is_known = True
        """False if no other process may hit this one's rows, because its weights cannot be identified."""
        fields: dict[str, str | bytes | None] = {
            section: _text(_attribute(config, section), ignored.split()) for section, ignored in _SECTIONS.items()
        }
        fields |= {f"parallel {name}": _text(getattr(offloading.parallel, name)) for name in _PARALLEL.split()}
        fields |= {f"rows {name}": _text(getattr(offloading, name)) for name in _ROW_LAYOUT.split()}
        fields |= {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}
        # The workers choose the attention backend by the device, and some backends pack a page their own way.
        fields |= {"vllm": installed_version(), "device": device, "groups": _text(kv_cache.kv_cache_groups)}
        models = {"model": config.model_config, "draft": _attribute(config, "speculative_config.draft_model_config")}
        fields["draft config"] = _text(models["draft"], _SECTIONS["model_config"].split())
        for role, model in models.items():
            fields[f"{role} weights"] = model and (weights_name or self._checksum(model))
        self.namespace = f"vllm {digest(fields).hex()}"
        self.dtype = "bfloat16" if "torch.bfloat16" in str(fields["groups"]) else "uint8"
        """Rows are packed if any layer's cache is bfloat16. All others are plain bytes to kvtier."""
        self.about = _about(config, offloading.parallel, fields)
        """What `kvtier store` shows of the namespace."""

    def _checksum(self, model: Any) -> bytes:
        name, load = model.model_weights or model.model, self._config.load_config
        summed, doubt = weights.identify(name, model.revision, load.download_dir, self._started_s)
        if load.load_format not in _FORMATS_OF_LOCAL_FILES.split() or self._config.model_share_config is not None:
            doubt = f"The weights of {name} are not loaded from files here"
        if doubt:
            self.is_known = False
            log.warning(
                "%s, so what this server stores hits in no other, nor after a restart. "
                'Name them with "weights" beside "settings" in the tier\'s configuration.',
                doubt,
            )
        return summed


def _about(config: Any, parallel: Any, fields: Mapping[str, str | bytes | None]) -> dict[str, str | int | None]:
    """Return the arguments that operators change most, and then all that goes into the namespace, in short."""
    model, summed = config.model_config, fields["model weights"]
    weights_name = summed.hex()[:12] if isinstance(summed, bytes) else summed
    about: dict[str, str | int | None] = {"model": str(model.model), "revision": model.revision or weights_name}
    about |= {name: getattr(parallel, name) for name in _PARALLEL.split()}
    about |= {path.rpartition(".")[2]: str(_attribute(config, path)) for path in _SHOWN.split()}
    rest = {name: value for name, value in fields.items() if not name.startswith("parallel ") and value != "None"}
    return about | short_fields(rest)


def _attribute(thing: Any, path: str) -> Any:
    for name in path.split("."):
        thing = thing and getattr(thing, name)
    return thing


def _text(value: Any, ignored: Set[str] | list[str] = frozenset()) -> str:
    """Describe a value in the same way in every process. `ignored` names fields of the value itself."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif hasattr(value, "to_dict") and not isinstance(value, type):  # a configuration of transformers
        value = value.to_dict()
    if isinstance(value, Mapping):
        kept = (key for key in value if key not in ignored and key not in ("_name_or_path", "transformers_version"))
        return "{" + ", ".join(sorted(f"{key!r}: {_text(value[key])}" for key in kept)) + "}"
    if isinstance(value, list | tuple | Set):
        items = list(map(_text, value))
        return "[" + ", ".join(sorted(items) if isinstance(value, Set) else items) + "]"
    return value.name if isinstance(value, enum.Enum) else repr(value)

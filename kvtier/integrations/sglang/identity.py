"""All that a page's bytes depend on and SGLang's keys leave out. They cover only tokens, adapter id and salt."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import sglang
from sglang.srt import runtime_context

from kvtier.integrations.sglang import plugin, weights
from kvtier.keys import digest

# By the part of SGLang's configuration that holds them. One that a version lacks counts as unset.
_ARGUMENTS = {
    "model": """load_format revision model_impl json_model_override_args context_length dtype quantization
        quantization_param_path kv_cache_dtype indexer_kv_cache_dtype qsa_indexer_dtype modelopt_quant
        rl_quant_profile training_free_loop inkling2_loop_num_passes inkling2_loop_share_cache""",
    "spec": """speculative_algorithm speculative_draft_model_revision speculative_draft_kv_cache_dtype
        speculative_draft_model_quantization""",
    "serving": "weight_version",
}
_SHAPE = "tp_size pp_size attn_cp_size dcp_size is_mla_model"
_PLACE = "pp_rank attn_cp_rank dcp_rank"
_GEOMETRY = """layout page_size dtype size_per_token layer_num start_layer end_layer head_num head_dim v_head_dim
    kv_lora_rank qk_rope_head_dim conv_dtype temporal_dtype"""
_UPDATES = ("model_runner.update_model_fields", "scheduler.weight_version")
_NO_MODEL = (None, "dummy", "none")

_THIS_PROCESS = os.urandom(16)

log = logging.getLogger("kvtier")


def argument(part: str, name: str) -> Any:
    """Return one of the server's arguments, or None. Outside a server they are not there at all."""
    with suppress(Exception):
        return getattr(getattr(runtime_context, f"get_{part}")(), name)
    return None


def weight_updates() -> int:
    """Return a number that grows whenever this server's weights change while it runs."""
    logged = runtime_context.get_context().overrides_log()
    return plugin.NOTES.weight_updates + sum(source in _UPDATES for source, _ in logged)


class Identity:
    def __init__(self, config: Any, weights_name: str | None) -> None:
        self._config = config
        self.is_replicated = bool(getattr(config, "is_rank_replicated", config.is_mla_model))
        fields = {name: repr(argument(part, name)) for part, names in _ARGUMENTS.items() for name in names.split()}
        self.namespace = digest(
            {
                **fields,
                **_described(config, _SHAPE),
                "sglang": sglang.__version__,
                "name": config.model_name,
                "weights": weights_name or _weights(),
            }
        )
        """The same on every rank. It is what `clear` purges."""

    def of_pool(self, name: str, pool: Any, form: str) -> bytes:
        """Return the scope of one pool's keys, with the weights as they are now. `form` is the order of its bytes."""
        # Beside replicated KV, these are still split among the ranks.
        split = name == "mamba" or (name.startswith("draft") and hasattr(pool, "head_num"))
        # Nothing tells what the weights have been updated to, so what they compute is this process's alone.
        updates = weight_updates()
        return digest(
            {
                **_described(self._config, _PLACE),
                **_described(pool, _GEOMETRY),
                "namespace": self.namespace,
                "pool": name,
                "class": type(pool).__name__,
                "form": form,
                # A host pool holds every FP8 format as bytes. Newer versions put the real one in the name.
                "device_dtype": repr(getattr(getattr(pool, "device_pool", None), "dtype", None)),
                "tp_rank": self._config.tp_rank if split or not self.is_replicated else None,
                "updates": _THIS_PROCESS + b"%d" % updates if updates else None,
            }
        )


def _described(thing: Any, names: str) -> dict[str, str]:
    return {name: repr(getattr(thing, name, None)) for name in names.split()}


def _weights() -> bytes | None:
    if (path := argument("model", "model_path")) in _NO_MODEL:
        return None
    models = {"model": (path, argument("model", "revision"))}
    if draft := argument("spec", "speculative_draft_model_path"):
        models["draft"] = draft, argument("spec", "speculative_draft_model_revision")
    # These adapters' ids follow from their names and paths alone. One that is loaded later gets a random id.
    for adapter in argument("lora", "lora_paths") or ():
        models[f"adapter {adapter.lora_name}"] = adapter.lora_path, None
    return digest({role: _checksum(*source) for role, source in models.items()})


def _checksum(path: str, revision: str | None) -> bytes:
    is_local = os.path.exists(path)
    files = weights.model_files(Path(path) if is_local else _downloaded(path, revision))
    summed = weights.checksum(files)
    if files and not (is_local and weights.changed_since_start(files)):
        return summed
    log.warning(
        "The weights of %s %s, so what this server stores hits in no other, nor after a restart. "
        "Name them with kvtier_weights in the extra config.",
        path,
        "have changed since it started" if files else "are not in files here",
    )
    return summed + _THIS_PROCESS


def _downloaded(name: str, revision: str | None) -> Path:
    from huggingface_hub import try_to_load_from_cache

    for folder in (argument("model", "download_dir"), None):
        for marker in ("config.json", "adapter_config.json"):
            with suppress(ValueError):  # no name on the hub
                found = try_to_load_from_cache(name, marker, cache_dir=folder, revision=revision)
                if isinstance(found, str) and weights.model_files(Path(found).parent):
                    return Path(found).parent
    return Path(name)

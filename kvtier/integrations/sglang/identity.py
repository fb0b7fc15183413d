"""Naming everything that a page's bytes depend on, beyond the tokens, adapter id and salt that SGLang's keys cover.

The digests that this module computes go into stored keys. A change to their fields makes every stored page miss.
"""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import sglang
from sglang.srt import runtime_context

from kvtier import digest
from kvtier.integrations import weights
from kvtier.integrations.about import short_fields
from kvtier.integrations.sglang import plugin

# The arguments that change the KV, by their section of SGLang's configuration. Any that a version lacks count as unset.
_ARGUMENTS = {
    "model": """load_format revision model_impl json_model_override_args context_length dtype quantization
        quantization_param_path kv_cache_dtype indexer_kv_cache_dtype qsa_indexer_dtype modelopt_quant
        rl_quant_profile training_free_loop inkling2_loop_num_passes inkling2_loop_share_cache""",
    "spec": """speculative_algorithm speculative_draft_model_revision speculative_draft_kv_cache_dtype
        speculative_draft_model_quantization""",
    "serving": "weight_version",
    "server_args": """model_loader_extra_config decrypted_config_file dsv4_attn_backend forward_hooks
        enable_decoder_swa_bounded_replay""",
}
# Options that count only when they are set, so that adding one here changes no other server's keys.
_OPTIONS = """enable_fp4_indexer enable_dsa_fp4_indexer enable_deepseek_v4_fp4_indexer quantize_and_serve
    dllm_algorithm"""
# Arguments that name a file, which counts by its contents.
_FILES = """quantization_param_path rl_quant_profile decrypted_config_file decrypted_draft_config_file
    dllm_algorithm_config"""
_WEIGHTS_FROM_ELSEWHERE = "modelopt_checkpoint_restore_path kt_weight_path"
# Environment variables. Some of them reorder a page's bytes, which nothing else would show.
_VARIABLES = re.compile(r"SGLANG_\w*(LAYOUT|KV_CACHE|KVCACHE)\w*")
_SIZES = "tp_size pp_size attn_cp_size dcp_size"
_SHAPE = f"{_SIZES} is_mla_model"
_RANKS = "pp_rank attn_cp_rank dcp_rank"
_GEOMETRY = """layout page_size dtype size_per_token layer_num start_layer end_layer head_num head_dim v_head_dim
    kv_lora_rank qk_rope_head_dim conv_dtype temporal_dtype"""
_UPDATES = ("model_runner.update_model_fields", "scheduler.weight_version")
_NO_MODEL = (None, "dummy", "none")
_NAME_THE_WEIGHTS = "Name them with kvtier_weights in the extra config."

_THIS_PROCESS = os.urandom(16)

log = logging.getLogger("kvtier")


def argument(part: str, name: str) -> Any:
    """Return one of the server's arguments, or None if it is missing, as all are outside a server."""
    with suppress(Exception):
        return getattr(getattr(runtime_context, f"get_{part}")(), name)
    return None


def weight_updates() -> int:
    """Return a number that grows whenever this server's weights change while it runs."""
    logged = runtime_context.get_context().overrides_log()
    return plugin.HOOK_STATE.weight_updates + sum(source in _UPDATES for source, _ in logged)


class ServerIdentity:
    """The namespace of a server's pages, and the scope of the keys of each pool on one of its ranks."""

    _latest: ClassVar[dict[str, Any] | None] = None

    def __init__(self, config: Any, weights_name: str | None) -> None:
        self._config = config
        self.is_replicated = bool(getattr(config, "is_rank_replicated", config.is_mla_model))
        self._weights_are_known = True
        # After a weight update a new backend keeps the old namespace, so that `clear` covers the earlier pages too.
        ServerIdentity._latest = fields = (weight_updates() and ServerIdentity._latest) or self._fields(weights_name)
        self.namespace = digest(fields)
        """What `clear` purges. Every rank has the same namespace."""
        self._namespace_fields = fields

    @property
    def is_private(self) -> bool:
        """Whether no other process may hit this one's pages, because its weights cannot be identified."""
        return not self._weights_are_known or weight_updates() > 0

    def about(self, pool: Any) -> dict[str, str | int | None]:
        """Return what `kvtier store` shows of the namespace. `pool` is the KV's, whose layout is in the keys too."""
        fields, path = self._namespace_fields, argument("model", "model_path")
        rest = short_fields({name: value for name, value in fields.items() if value != "None"})
        return rest | {
            "model": str(fields["name"] if path in _NO_MODEL else path),
            "revision": argument("model", "revision") or rest.get("weights"),
            **{name: getattr(self._config, name, None) for name in _SIZES.split()},
            **{name: str(getattr(pool, name, "")) for name in ("page_size", "layout")},
        }

    def writer_rank(self) -> tuple[int, int]:
        """Return this rank's number among the server's ranks that write, and how many those are."""
        rank = self._config
        replica = argument("parallel", "dp_rank") or getattr(rank, "dp_rank", 0)
        replicas = (argument("parallel", "dp_size") or 1) * (argument("parallel", "attn_dp_size") or 1)
        axes = [(replica, max(replicas, replica + 1)), (rank.pp_rank, rank.pp_size)]
        # Without DP attention, tp_rank counts across the context-parallel groups. With it, it counts within one.
        if self.is_replicated or not rank.attn_cp_size <= rank.tp_size == argument("parallel", "tp_size"):
            axes.append((rank.attn_cp_rank, rank.attn_cp_size))
        if not self.is_replicated:
            axes.append((rank.tp_rank, rank.tp_size))
        number, count = 0, 1
        for own, size in axes:
            number, count = number * size + own, count * size
        return number, count

    def pool_scope(self, name: str, pool: Any, form: str) -> bytes:
        """Return the scope of one pool's keys, with the weights as they are now. `form` is the order of its bytes."""
        # Mamba and draft pools are split among the ranks even when the KV is replicated.
        split = name == "mamba" or (name.startswith("draft") and hasattr(pool, "head_num"))
        return digest(
            {
                **_attributes(self._config, _RANKS),
                **_attributes(pool, _GEOMETRY),
                "namespace": self.namespace,
                "pool": name,
                "class": type(pool).__name__,
                "form": form,
                # A host pool holds every FP8 format as bytes. Newer versions put the real format in the name.
                "device_dtype": repr(getattr(getattr(pool, "device_pool", None), "dtype", None)),
                "tp_rank": self._config.tp_rank if split or not self.is_replicated else None,
                "process": _THIS_PROCESS + b"%d" % weight_updates() if self.is_private else None,
            }
        )

    def shard_of(self, name: str, form: str) -> bytes | None:
        """Return what all ranks call one pool, if there are several. Replicated KV counts: states hang off it."""
        if all(getattr(self._config, size, 1) in (None, 1) for size in _SIZES.split()):
            return None
        return digest({"namespace": self.namespace, "pool": name, "form": form, "updates": weight_updates()})

    def _fields(self, weights_name: str | None) -> dict[str, Any]:
        fields = {name: repr(argument(part, name)) for part, names in _ARGUMENTS.items() for name in names.split()}
        fields |= {name: repr(value) for name, value in _set_arguments(_OPTIONS).items()}
        fields |= {name: self._contents(str(path)) for name, path in _set_arguments(_FILES).items()}
        fields |= {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}
        fields |= _attributes(self._config, _SHAPE) | {"sglang": sglang.__version__}
        return {**fields, "name": self._config.model_name, "weights": weights_name or self._weights()}

    def _contents(self, path: str) -> str:
        try:
            summed = weights.contents_checksum(Path(path))
            if weights.changed_since_start([Path(path)]):
                self._make_private(f"{path} has changed since the start", "Restart the server.")
        except OSError as error:
            self._make_private(f"{path} cannot be read ({error.strerror})", "Give the path of a file on this host.")
            return path
        return summed

    def _weights(self) -> bytes | None:
        if (path := argument("model", "model_path")) in _NO_MODEL:
            return None
        models = {"model": (path, argument("model", "revision"))}
        if draft := argument("spec", "speculative_draft_model_path"):
            models["draft"] = draft, argument("spec", "speculative_draft_model_revision")
        if draft_adapter := argument("spec", "uno_lora_path"):
            models["draft adapter"] = draft_adapter, None
        # The id of an adapter in --lora-paths covers only its name and path. One that is loaded later has a random id.
        for adapter in argument("lora", "lora_paths") or ():
            models[f"adapter {adapter.lora_name}"] = adapter.lora_path, None
        return digest({role: self._checksum(*source) for role, source in models.items()})

    def _checksum(self, path: str, revision: str | None) -> bytes:
        summed, doubt = weights.identify(path, revision, argument("model", "download_dir"))
        if _loads_from_elsewhere():
            doubt = f"The weights of {path} are not loaded from files here"
        if doubt:
            self._make_private(doubt, _NAME_THE_WEIGHTS)
        return summed

    def _make_private(self, why: str, remedy: str) -> None:
        self._weights_are_known = False
        log.warning("%s, so what this server stores hits in no other, nor after a restart. %s", why, remedy)


def _set_arguments(names: str) -> dict[str, Any]:
    """Return the named arguments that are set, as SGLang has resolved them."""
    found = {}
    for name in names.split():
        with suppress(ValueError):  # this SGLang lacks the argument, or no server is running
            found[name] = runtime_context.get_context().config_leaf(name)
    return {name: value for name, value in found.items() if value}


def _attributes(thing: Any, names: str) -> dict[str, str]:
    return {name: repr(getattr(thing, name, None)) for name in names.split()}


def _loads_from_elsewhere() -> bool:
    load_format = str(argument("model", "load_format"))
    remote = (
        "remote" in load_format or "expert_pack" in load_format or argument("model", "weight_cache_mode") == "client"
    )
    return remote or any(argument("server_args", name) for name in _WEIGHTS_FROM_ELSEWHERE.split())

"""From a settings file to vLLM's flags, and from what those flags say back to kvtier's settings."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvtier import KVTierError, Settings

DEFAULT_HOST_BYTES = 4 << 30
_SHUTDOWN_TIMEOUT_S = 10


def read_settings(given: object) -> Settings:
    """Read a file or a mapping of settings, and refuse those that cannot hold under vLLM."""
    if not isinstance(given, str | Path | Mapping):
        raise KVTierError(f"The tier's settings must be a mapping of settings or a file's path, not {given!r}.")
    settings, source = Settings.from_config(given), "The settings" if isinstance(given, Mapping) else given
    if settings.hbm is not None:
        raise KVTierError(f"{source}: vLLM keeps GPU memory for itself. Leave hbm out.")
    if settings.host is not None and settings.host.ttl is not None:
        raise KVTierError(f"{source}: the RAM tier is vLLM's, which has no time to live. Leave host.ttl out.")
    if settings.host is not None and settings.host.path is not None:
        raise KVTierError(f"{source}: the RAM tier is vLLM's, which no other server can share. Leave host.path out.")
    if settings.ssd is None and settings.shared is None:
        raise KVTierError(f"{source}: there is no store. Set ssd.path and ssd.capacity, or shared.url.")
    return settings


def for_engine(settings: Settings, replica: int, replicas: int, chunk_tokens: int) -> Settings:
    """Return one engine's settings. `worker` stands for the whole server, so its replicas subdivide it."""
    server = settings.worker
    worker = server.model_copy(update={"rank": server.rank * replicas + replica, "count": server.count * replicas})
    trace = None if replica else settings.trace
    return settings.model_copy(update={"host": None, "chunk_tokens": chunk_tokens, "worker": worker, "trace": trace})


def host_bytes(settings: Settings) -> int:
    """Return the size of vLLM's RAM tier."""
    return settings.host.capacity if settings.host else DEFAULT_HOST_BYTES


def stays_on_one_host(executor: object, *, has_ranks: bool) -> bool:
    """Whether an executor keeps an engine on one host, unless `--nnodes` spreads it. `has_ranks` means several."""
    return executor in ("mp", "uni") or (executor == "external_launcher" and not has_ranks)


def transfer_config(path: Path) -> dict[str, Any]:
    """Return the value of `--kv-transfer-config`, which `vllm.LLM` takes as `kv_transfer_config`."""
    settings = read_settings(path)
    extra = {
        "spec_name": "TieringOffloadingSpec",
        "cpu_bytes_to_use": host_bytes(settings),
        "offload_prompt_only": not any(tier.admit_decode for tier in (settings.ssd, settings.shared) if tier),
        "self_describing_kv_events": True,  # gives the RAM tier's events their tokens, and is idle while events are off
        "secondary_tiers": [
            {"type": "KVTier", "module_path": __package__, "settings": os.path.abspath(path.expanduser())}
        ],
    }
    if "chunk_tokens" in settings.model_fields_set:
        extra["block_size"] = settings.chunk_tokens
    return {
        "kv_connector": "OffloadingConnector",
        "kv_connector_module_path": __package__,
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": extra,
    }


def flags(path: Path) -> list[str]:
    # Without a timeout, SIGTERM kills the engine at once, and its RAM tier stays in /dev/shm.
    found = ["--kv-transfer-config", json.dumps(transfer_config(path)), "--shutdown-timeout", str(_SHUTDOWN_TIMEOUT_S)]
    settings = read_settings(path)
    if "eviction" in settings.model_fields_set and settings.eviction != "lru":
        found += ["--scheduler-cls", f"{__package__}.{settings.eviction.title()}Scheduler"]
    return found

"""kvtier under vLLM's KV offloading. `kvtier vllm-flags` prints what loads it."""

from importlib import import_module
from typing import Any

_MODULES = {
    "KVTier": "tier",
    "OffloadingConnector": "connector",
    "AutoScheduler": "eviction.schedulers",
    "ArcScheduler": "eviction.schedulers",
    "LearnedScheduler": "eviction.schedulers",
    "AutoCachePolicy": "eviction.ram_tier",
    "ArcCachePolicy": "eviction.ram_tier",
    "LearnedCachePolicy": "eviction.ram_tier",
}


def __getattr__(name: str) -> Any:
    """Import a class on first use, so that the flags can be printed without vLLM. An unknown vLLM is refused here."""
    if name not in _MODULES:
        raise AttributeError(name)
    import_module(f"{__name__}.version").check_version()
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

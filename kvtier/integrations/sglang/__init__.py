"""kvtier as SGLang's storage backend. `kvtier sglang-flags` prints what loads it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvtier.integrations.sglang.storage import KVTierStorage

__all__ = ["KVTierStorage"]


def __getattr__(name: str) -> Any:
    """Import the backend on first use, so that the flags and the plug-in can be imported without SGLang."""
    if name != "KVTierStorage":
        raise AttributeError(name)
    from kvtier.integrations.sglang.storage import KVTierStorage

    return KVTierStorage

"""Checks, at start, the parts of vLLM that are not a public interface."""

import inspect

from kvtier import KVTierError


def require(owner: object, *attributes: str, **methods: tuple[str, ...]) -> None:
    """Refuse an object that lacks one of these attributes, or whose method does not start with these parameters."""
    kind = type(owner).__name__
    for name in (*attributes, *methods):
        if not hasattr(owner, name):
            raise _unknown(f"has no {kind}.{name}")
    for name, expected in methods.items():
        found = tuple(inspect.signature(getattr(owner, name)).parameters)
        if found[: len(expected)] != expected:
            raise _unknown(f"has {kind}.{name}({', '.join(found)}), and not one that starts with {', '.join(expected)}")


def _unknown(difference: str) -> KVTierError:
    return KVTierError(
        f"This vLLM {difference}, so kvtier cannot order its block pool. "
        "Leave out --scheduler-cls, or install the vLLM that kvtier supports."
    )

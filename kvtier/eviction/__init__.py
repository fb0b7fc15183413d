"""Eviction algorithms, one to a file."""

from collections.abc import Callable

from kvtier.eviction.arc import Arc
from kvtier.eviction.base import Eviction
from kvtier.eviction.lru import Lru

POLICIES: dict[str, Callable[[int], Eviction]] = {"arc": Arc, "lru": Lru}
"""Each takes the tier's capacity in bytes."""

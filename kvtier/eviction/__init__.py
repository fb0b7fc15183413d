"""Eviction algorithms, one to a file."""

from kvtier.eviction.arc import Arc
from kvtier.eviction.auto import Auto
from kvtier.eviction.base import Policy
from kvtier.eviction.learned import Learned
from kvtier.eviction.lru import Lru

POLICIES: dict[str, Policy] = {"auto": Auto, "arc": Arc, "lru": Lru, "learned": Learned}

"""What a run is asked to do, and the unit that it is done in."""

import re
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kvtier.settings.units import KIB, MIB

BLOCK_SIZES = (16 * KIB, 192 * KIB, 2 * MIB, 32 * MIB)
ROUNDS = {
    "throughput": 8,
    "real": 3,
    "first": 5,
    "short": 5,
    "latency": 3,
    "host": 5,
    "paged": 3,
    "hybrid": 3,
    "stalls": 3,
    "scaling": 3,
    "steady": 2,
    "opening": 1,
    "node": 3,
    "shared": 5,
}
"""Each suite, which is a module of `suites`, with its rounds in a full run."""

Figures = dict[str, float]
"""By names that carry their units."""


@dataclass(frozen=True)
class Plan:
    parent: str = "."
    suites: list[str] = field(default_factory=lambda: list(ROUNDS))
    block_sizes: list[int] = field(default_factory=lambda: list(BLOCK_SIZES))
    contenders: str = ""
    cases: str = ""
    rounds: int | None = None
    scale: float = 1.0
    peers: bool = True
    brief: bool = False
    trace: str | None = None

    def scaled(self, full: int, least: int = 1) -> int:
        return max(round(full * self.scale), least)

    def wants_contender(self, name: str) -> bool:
        return bool(re.search(self.contenders, name, re.IGNORECASE))

    def wants_case(self, name: str) -> bool:
        return bool(re.search(self.cases, name, re.IGNORECASE))


@dataclass(frozen=True)
class Case:
    """Work that several contenders do one after the other, in a new order each round, each in an empty directory."""

    name: str
    contenders: dict[str, Callable[[Path], Awaitable[Figures]]]
    """A name is a family, or `family: variant`."""


Cases = Iterator[Case]


def family(contender: str) -> str:
    return contender.partition(":")[0]

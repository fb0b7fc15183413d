"""Counters. The event loop's thread writes them; any thread may read.

Every key of a dict here is present from the start, so that a reader never sees one change size.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field

from kvtier.errors import Reason

LATENCY_BOUNDS_S = tuple(digit * 10.0**power for power in range(-4, 2) for digit in (1, 2.5, 5))
MAX_KINDS = 16
MAX_KIND_CHARACTERS = 64


def _zeros(*names: str) -> Callable[[], dict[str, int]]:
    return lambda: {str(name): 0 for name in names}


@dataclass(slots=True)
class CallCounters:
    """Totals for one kind of call."""

    calls: int = 0
    asked_blocks: int = 0
    blocks: int = 0
    declined_blocks: int = 0
    """Held, but slower to load than to recompute."""
    zero_copy_fallbacks: int = 0
    """Batches that were staged after all, because the caller's memory was not whole pages."""
    stopped: dict[str, int] = field(default_factory=_zeros(*Reason))


@dataclass(slots=True)
class TierCounters:
    """Totals for one tier. All but the `_bytes` fields count blocks."""

    hits: int = 0
    writes: int = 0
    decode_writes: int = 0
    damaged: int = 0
    io_errors: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    saved_bytes: int = 0
    """The part of `written_bytes` that packing has kept off the drive or the server."""
    joined_reads: int = 0
    """Served by a read that another call had begun."""
    damped_promotions: int = 0
    evictions: dict[str, int] = field(
        default_factory=_zeros("capacity", "finished", "reclaim", "quota", "expired", "discarded", "spare")
    )
    dropped_writes: dict[str, int] = field(
        default_factory=_zeros("busy", "full", "io_error", "out_of_service", "abandoned")
    )
    """Admitted, and then not written."""
    declined_writes: dict[str, int] = field(
        default_factory=_zeros("short_prefix", "decode", "write_budget", "write_burst")
    )


@dataclass(slots=True)
class Histogram:
    """How many durations fell into each bucket, and their sum."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS_S) + 1))
    """Up to each of `LATENCY_BOUNDS_S` from the one before, and then above the last."""
    sum_s: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(LATENCY_BOUNDS_S, seconds)] += 1
        self.sum_s += seconds


class Kinds:
    """Keeps the label values that callers choose to a bounded set."""

    def __init__(self) -> None:
        self._known = {""}

    def label(self, kind: str) -> str:
        if len(self._known) <= MAX_KINDS:
            self._known.add(kind)
        return kind if kind in self._known else "other"

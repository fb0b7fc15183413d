"""Counters. The event loop's thread writes them; any thread may read."""

from dataclasses import dataclass, field

from kvtier.errors import Reason


@dataclass(slots=True)
class CallCounters:
    """Totals for one kind of call."""

    calls: int = 0
    blocks: int = 0
    zero_copy_fallbacks: int = 0
    """Batches that were staged after all, because the caller's memory was not whole pages."""
    # Every reason is present from the start, so that a reader never sees the dict change size.
    stopped: dict[str, int] = field(default_factory=lambda: {reason.value: 0 for reason in Reason})


@dataclass(slots=True)
class TierCounters:
    """Totals for one tier. All but the `_bytes` fields count blocks."""

    hits: int = 0
    writes: int = 0
    evictions: int = 0
    dropped_writes: int = 0
    damaged: int = 0
    io_errors: int = 0
    read_bytes: int = 0
    written_bytes: int = 0

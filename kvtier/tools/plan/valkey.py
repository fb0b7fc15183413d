"""Sizing rules for the Valkey servers behind a shared tier."""

import math
from dataclasses import dataclass

from kvtier.settings.units import GIB
from kvtier.tiers.shared.format import piece_sizes

CLIENT_BYTES_PER_S = GIB
"""The rate at which one process's Python client uses up a core."""
LATENCY_S = 0.002
MAX_SERVERS = 1000
"""The largest cluster that Valkey's specification suggests."""
MAX_SERVER_BYTES = 256 * GIB
MIN_PRIMARIES = 3
"""The smallest cluster. A single server needs no cluster."""
DEFAULT_MAXCLIENTS = 10_000
WHOLE_SHARE = 0.7
"""The share of a full server's keys that belong to unbroken prefixes.

Valkey evicts the oldest of five sampled keys, so it also takes blocks from the middle of a prefix.
"""

_HEAD_BYTES = 110
_STRING_BYTES = 10  # a large value's header and terminator
_KEY_BYTES = 200  # a key's name, its expiry and its entries in the hash tables


@dataclass(frozen=True, slots=True)
class ClusterSize:
    """The Valkey deployment that a shared tier needs, and its load."""

    primaries: int
    primaries_for_bandwidth: int
    servers: int
    """Primaries and replicas together."""
    maxmemory_bytes: int
    """Each server's `maxmemory` setting."""
    ram_bytes: int
    """The RAM of all servers together."""
    mean_bytes_per_s: float
    """The traffic between all nodes and all primaries, in both directions together."""
    peak_bytes_per_s: float
    """The same traffic if every node has its busiest minute at once."""
    purge_reads_per_s: float
    """Reads of the purge log, all of which go to one primary."""


def stored_bytes(block_bytes: int) -> int:
    """Return what one process's block adds to a server's `used_memory`."""
    return sum(map(_key_bytes, (_HEAD_BYTES, *piece_sizes(block_bytes))))


def primaries(for_bandwidth: int, memory_bytes: int) -> int:
    """Return how many primaries are needed for both the bandwidth and the memory."""
    count = max(for_bandwidth, math.ceil(memory_bytes / MAX_SERVER_BYTES), 1)
    return count if count == 1 else max(count, MIN_PRIMARIES)


def _key_bytes(value_bytes: int) -> int:
    """Return the memory that one key takes. jemalloc rounds its value up to one of four sizes per doubling."""
    size_bytes = value_bytes + _STRING_BYTES
    step = 1 << max((size_bytes - 1).bit_length() - 3, 4)
    return -(-size_bytes // step) * step + _KEY_BYTES

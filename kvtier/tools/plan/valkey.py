"""What a shared tier takes of Valkey: memory, primaries and clusters."""

import math
from dataclasses import dataclass

from kvtier.settings.units import GIB
from kvtier.tiers.shared.format import piece_sizes

CLIENT_BYTES_PER_S = GIB
"""What one process moves before the Python client has used up a core."""
LATENCY_S = 0.002
MAX_SERVERS = 1000
"""In one cluster, as Valkey's specification suggests."""
MAX_SERVER_BYTES = 256 * GIB
MIN_PRIMARIES = 3
"""Of a cluster. One server needs none."""
DEFAULT_MAXCLIENTS = 10_000
WHOLE_SHARE = 0.7
"""Of a full server's keys, those in prefixes that have lost none. It evicts the oldest of five that it samples."""

_HEAD_BYTES = 110
_STRING_BYTES = 10  # a large value's header and terminator
_KEY_BYTES = 200  # its name, its expiry and its place in the tables


@dataclass(frozen=True, slots=True)
class ClusterSize:
    primaries: int
    primaries_for_bandwidth: int
    servers: int
    """With the replicas."""
    maxmemory_bytes: int
    """Of each server."""
    ram_bytes: int
    """Of all together."""
    mean_bytes_per_s: float
    """Between all nodes and all primaries, both ways together."""
    peak_bytes_per_s: float
    """If every node has its busiest minute at once."""
    purge_reads_per_s: float
    """These all go to one primary."""


def stored_bytes(block_bytes: int) -> int:
    """Return what one process's block adds to a server's `used_memory`."""
    return sum(map(_key_bytes, (_HEAD_BYTES, *piece_sizes(block_bytes))))


def primaries(for_bandwidth: int, memory_bytes: int) -> int:
    count = max(for_bandwidth, math.ceil(memory_bytes / MAX_SERVER_BYTES), 1)
    return count if count == 1 else max(count, MIN_PRIMARIES)


def _key_bytes(value_bytes: int) -> int:
    """jemalloc has four sizes for each doubling."""
    size_bytes = value_bytes + _STRING_BYTES
    step = 1 << max((size_bytes - 1).bit_length() - 3, 4)
    return -(-size_bytes // step) * step + _KEY_BYTES

"""The upper bound on any eviction policy's hits: Belady's algorithm, which knows the future."""

import heapq

import numpy as np

from kvtier.columns import Numbers
from kvtier.tools.traces.trace import Trace


def optimum(trace: Trace, capacity_blocks: int) -> Numbers:
    """Return each request's hits under the optimal policy. Unlike the cache, that policy may decline to store a block.

    A block is needed no later than its children, so the blocks kept for a future request are always a prefix of it, and
    a count describes them. When room runs out, those kept for the furthest request are evicted first.
    """
    owners, users, counts = (column.tolist() for column in _next_uses(trace))
    kept, furthest, total, at = [0] * len(trace), list[int](), 0, 0
    for request in range(len(trace)):
        total -= kept[request]
        while at < len(owners) and owners[at] == request:
            if not kept[users[at]]:
                heapq.heappush(furthest, -users[at])
            kept[users[at]] += counts[at]
            total, at = total + counts[at], at + 1
        while total > capacity_blocks:
            user = -furthest[0]
            dropped = min(total - capacity_blocks, kept[user])
            kept[user], total = kept[user] - dropped, total - dropped
            if not kept[user]:
                heapq.heappop(furthest)
    return np.array(kept, np.int64)


def _next_uses(trace: Trace) -> tuple[Numbers, Numbers, Numbers]:
    """Return three sorted columns: a request, a later one, and how many of the first's blocks the later uses next."""
    requests = np.repeat(np.arange(len(trace)), trace.lengths)
    order = np.argsort(trace.blocks, kind="stable")
    again = np.flatnonzero(np.diff(trace.blocks[order]) == 0)
    pairs, counts = np.unique(requests[order[again]] * len(trace) + requests[order[again + 1]], return_counts=True)
    return pairs // len(trace), pairs % len(trace), counts

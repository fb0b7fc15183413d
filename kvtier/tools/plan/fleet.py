"""A fleet of any size from the replay of one node.

Each node has a copy of the trace for its traffic. The copies have the trace's popular prefixes in common, and all else
is their own. The nodes are then alike, so one stands for all. So does one copy in the shared tier, where each of its
own blocks takes the room of one for every node.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kvtier.policy.recompute import Stretch, worth_loading
from kvtier.tools.plan.node import NodeSpec
from kvtier.tools.plan.replay import ReplayResult
from kvtier.tools.traces.trace import Trace, by_first_use

POPULAR_CONTINUATIONS = 8
"""A conversation goes on in one way, or in a few if it is edited. A system prompt or a document goes on in many."""


def common_blocks(trace: Trace) -> NDArray[np.bool_]:
    """Return, by a block's number, whether it is part of a popular prefix."""
    asking = trace.lengths > 0
    parents = np.zeros(trace.unique_blocks + 1, np.int64)
    parents[trace.blocks[1:]] = trace.blocks[:-1]
    parents[trace.blocks[trace.starts[:-1][asking]]] = 0
    # A prompt that ends within the next block goes on too, in a way that only its length tells from others.
    endings = np.unique([trace.blocks[trace.starts[1:][asking] - 1], trace.input_tokens[asking]], axis=1)[0]
    continuations = np.bincount(np.concatenate((parents[1:], endings)), minlength=len(parents))
    common = np.zeros(len(parents), np.bool_)
    for block in np.flatnonzero(continuations >= POPULAR_CONTINUATIONS).tolist():
        while block and not common[block]:
            common[block], block = True, parents[block]
    return common


class FleetModel:
    def __init__(self, trace: Trace, node: NodeSpec) -> None:
        assert node.shared
        self._trace, self._node, self._kind = trace, node, node.shared
        self._common = common_blocks(trace)
        self._copies = np.where(self._common, 1, node.assumed.nodes)
        min_tokens = node.break_even_tokens(self._kind)
        self._admitted = trace.lengths * trace.block_tokens >= (min_tokens or np.inf)
        self.common_tokens = int(self._common.sum()) * trace.block_tokens
        self.common_share = trace.token_share(self._common[trace.blocks].astype(np.int64))
        admitted_blocks = np.unique(trace.blocks[np.repeat(self._admitted, trace.lengths)])
        self.admitted_bytes = int(self._copies[admitted_blocks].sum()) * node.block_bytes

    def routed(self) -> Trace:
        """Return what one node is asked: requests of its own copy, and in place of those that stray, any copy's."""
        trace, assumed, rng = self._trace, self._node.assumed, np.random.default_rng(0)
        copies = rng.integers(assumed.nodes, size=len(trace)) * (rng.random(len(trace)) >= assumed.affinity)
        names = np.repeat(copies, trace.lengths) * ~self._common[trace.blocks] * len(self._common) + trace.blocks
        _, ranks = np.unique(names, return_inverse=True)
        return replace(trace, blocks=by_first_use((ranks + 1).astype(np.uint32)))

    def add_shared_tier(self, local: ReplayResult, size_bytes: int) -> ReplayResult:
        """Add a shared tier under a node's replay. That stays as it is: a node keeps a block however it came by it."""
        trace, nodes = self._trace, self._node.assumed.nodes
        servers = _SharedLru(size_bytes // self._node.block_bytes, self._copies, len(trace))
        # Of the nodes that are about to ask for a popular prefix, one comes first and computes it for the others.
        first = np.random.default_rng(1).integers(nodes, size=len(trace)) == 0
        served, put, filled_s = np.zeros(len(trace), np.int64), np.zeros(len(trace), np.int64), None
        requests = zip(trace.requests(), local.served.sum(axis=1).tolist(), strict=True)
        for number, (blocks, had) in enumerate(requests):
            result = servers.holds(blocks) | self._common[blocks] & (self._admitted[number] and not first[number])
            served[number] = self._loaded(had, had + int(np.argmin(np.append(result[had:], False))))
            # A put touches the blocks that the servers have already.
            used = blocks if self._admitted[number] else blocks[had : had + served[number]]
            put[number] = np.count_nonzero(~result) * self._admitted[number]
            if servers.use(used, number) and filled_s is None:
                filled_s = float(trace.arrival_s[number])
        return ReplayResult(
            [*local.specs, self._kind],
            np.column_stack((local.served, served)),
            np.column_stack((local.put, put)),
            local.rewritten,
            [*local.filled_s, filled_s],
        )

    def _loaded(self, start: int, stop: int) -> int:
        node = self._node
        stretches = [Stretch(stop, (stop - start) * node.chunk_tokens, self._kind.reads)] if stop > start else []
        return worth_loading(start, stretches, node.prefill, node.chunk_tokens, node.link_s).stop - start


class _SharedLru:
    """LRU that knows nothing of prefixes. What one request was the last to use is evicted together."""

    def __init__(self, capacity_blocks: int, copies: NDArray[np.int64], requests: int) -> None:
        self._free, self._copies, self._oldest = capacity_blocks, copies, 0
        self._last_user, self._kept_for = np.full(len(copies), -1), np.zeros(requests, np.int64)

    def holds(self, blocks: NDArray[np.uint32]) -> NDArray[np.bool_]:
        return self._last_user[blocks] >= self._oldest

    def use(self, blocks: NDArray[np.uint32], request: int) -> bool:
        """Return whether that evicted anything."""
        users, copies = self._last_user[blocks], self._copies[blocks]
        kept = users >= self._oldest
        np.subtract.at(self._kept_for, users[kept], copies[kept])
        self._last_user[blocks], self._kept_for[request] = request, copies.sum()
        self._free -= int(copies[~kept].sum())
        full = self._free < 0
        while self._free < 0:
            self._free += int(self._kept_for[self._oldest])
            self._oldest += 1
        return full

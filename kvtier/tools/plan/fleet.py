"""Predicts a fleet of any size from the replay of one node.

Each node's traffic is a copy of the trace. The copies share the trace's popular prefixes, and all other blocks are
private to one copy. The nodes are then alike, so one node stands for all. Likewise, only one copy is replayed on the
shared tier, where each private block takes the room of one block for every node.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kvtier.policy.recompute import Stretch, worth_loading
from kvtier.tools.plan.node import NodeSpec
from kvtier.tools.plan.replay import ReplayResult
from kvtier.tools.traces.trace import Trace, by_first_use

POPULAR_CONTINUATIONS = 8
"""A prefix is popular if it is continued in at least this many ways.

A conversation has one continuation, or a few if it is edited. A system prompt or a document has many.
"""


def common_blocks(trace: Trace) -> NDArray[np.bool_]:
    """Return a mask, indexed by block number, of the blocks that are part of a popular prefix."""
    asking = trace.lengths > 0
    parents = np.zeros(trace.unique_blocks + 1, np.int64)
    parents[trace.blocks[1:]] = trace.blocks[:-1]
    parents[trace.blocks[trace.starts[:-1][asking]]] = 0
    # A partial last block is a continuation too. It has no id, so such endings are told apart by the prompt's length.
    endings = np.unique([trace.blocks[trace.starts[1:][asking] - 1], trace.input_tokens[asking]], axis=1)[0]
    continuations = np.bincount(np.concatenate((parents[1:], endings)), minlength=len(parents))
    common = np.zeros(len(parents), np.bool_)
    for block in np.flatnonzero(continuations >= POPULAR_CONTINUATIONS).tolist():
        while block and not common[block]:
            common[block], block = True, parents[block]
    return common


class FleetModel:
    """A fleet of identical nodes that share one Valkey tier."""

    def __init__(self, trace: Trace, node: NodeSpec) -> None:
        assert node.shared
        self._trace, self._node, self._kind = trace, node, node.shared
        self._common = common_blocks(trace)
        self._copies = np.where(self._common, 1, node.assumed.nodes)
        min_tokens = node.break_even_tokens(self._kind)
        self._admitted = trace.lengths * trace.block_tokens >= (min_tokens or np.inf)
        self.common_tokens = int(self._common.sum()) * trace.block_tokens
        """The distinct tokens in popular prefixes."""
        self.common_share = trace.token_share(self._common[trace.blocks].astype(np.int64))
        """The share of the input tokens that lie in popular prefixes."""
        admitted_blocks = np.unique(trace.blocks[np.repeat(self._admitted, trace.lengths)])
        self.admitted_bytes = int(self._copies[admitted_blocks].sum()) * node.block_bytes
        """What a shared tier that never evicts would come to hold."""

    def routed(self) -> Trace:
        """Return the trace that one node receives.

        A share `affinity` of its requests come from the node's own copy of the trace, and the rest from a random copy.
        """
        trace, assumed, rng = self._trace, self._node.assumed, np.random.default_rng(0)
        copies = rng.integers(assumed.nodes, size=len(trace)) * (rng.random(len(trace)) >= assumed.affinity)
        names = np.repeat(copies, trace.lengths) * ~self._common[trace.blocks] * len(self._common) + trace.blocks
        _, ranks = np.unique(names, return_inverse=True)
        return replace(trace, blocks=by_first_use((ranks + 1).astype(np.uint32)))

    def add_shared_tier(self, local: ReplayResult, size_bytes: int) -> ReplayResult:
        """Add a shared tier beneath a node's replay.

        The local tiers need no new replay, because a node caches a block in the same way whether it loaded the block or
        computed it.
        """
        trace, nodes = self._trace, self._node.assumed.nodes
        servers = _SharedLru(size_bytes // self._node.block_bytes, self._copies, len(trace))
        # The first node to need a popular prefix computes it for the others. This node is first once in `nodes` times.
        first = np.random.default_rng(1).integers(nodes, size=len(trace)) == 0
        served, put, filled_s = np.zeros(len(trace), np.int64), np.zeros(len(trace), np.int64), None
        requests = zip(trace.requests(), local.served.sum(axis=1).tolist(), strict=True)
        for number, (blocks, had) in enumerate(requests):
            result = servers.holds(blocks) | self._common[blocks] & (self._admitted[number] and not first[number])
            served[number] = self._loaded(had, had + int(np.argmin(np.append(result[had:], False))))
            # A put also refreshes the blocks that the servers have already.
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
        """Return how many of the blocks from `start` to `stop` are faster to load than to recompute."""
        node = self._node
        stretches = [Stretch(stop, (stop - start) * node.chunk_tokens, self._kind.reads)] if stop > start else []
        return worth_loading(start, stretches, node.prefill, node.chunk_tokens, node.link_s).stop - start


class _SharedLru:
    """The Valkey servers, as one LRU cache that knows nothing of prefixes.

    Blocks that were last used by the same request are evicted together. `copies` is the room that each block takes.
    """

    def __init__(self, capacity_blocks: int, copies: NDArray[np.int64], requests: int) -> None:
        self._free, self._copies, self._oldest = capacity_blocks, copies, 0
        self._last_user, self._kept_for = np.full(len(copies), -1), np.zeros(requests, np.int64)

    def holds(self, blocks: NDArray[np.uint32]) -> NDArray[np.bool_]:
        return self._last_user[blocks] >= self._oldest

    def use(self, blocks: NDArray[np.uint32], request: int) -> bool:
        """Store or refresh these blocks for a request. Return whether that evicted anything."""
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

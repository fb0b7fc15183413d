"""Predicts a fleet of any size from the replay of one node.

Each node's traffic is a copy of the trace. The copies share the trace's popular prefixes, and all other blocks are
private to one copy. The nodes are then alike, so one node stands for all. Likewise, only one copy is replayed on the
shared tier, where each private block takes the room of one block for every node.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kvtier.columns import Numbers
from kvtier.policy.hits import needed, restorable
from kvtier.policy.recompute import Stretch
from kvtier.tools.plan.demand import demand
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
        self.admitted_bytes = int(self._copies[admitted_blocks].sum()) * node.stored.chunk_bytes
        """What a shared tier that never evicts would come to hold."""
        self._sides = node.layout.sides
        if self._sides and min_tokens:
            self.admitted_bytes += node.assumed.nodes * demand(trace, node.stored, min_tokens).checkpoint_bytes
        # Block numbers stand for the rows. Each side's blocks have the same numbers again, in a further range.
        sizes = [[layout.chunk_bytes, *layout.side_bytes] for layout in (node.layout, node.stored)]
        self._sizes = np.repeat(sizes, len(self._common), axis=1)  # indexed by [raw or stored, block]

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
        trace, nodes, kinds = self._trace, self._node.assumed.nodes, 1 + len(self._sides)
        servers = _SharedLru(size_bytes, np.tile(self._copies, kinds) * self._sizes[1], len(trace))
        common, ranges = np.tile(self._common, kinds), np.arange(kinds)[:, None] * len(self._common)
        # The first node to need a popular prefix computes it for the others. This node is first once in `nodes` times.
        first = np.random.default_rng(1).integers(nodes, size=len(trace)) == 0
        served, filled_s = np.zeros(len(trace), np.int64), None
        read_bytes, written_bytes = np.zeros((2, 2, len(trace)), np.int64)  # indexed by [raw or stored, request]
        requests = zip(trace.requests(), local.served.sum(axis=1).tolist(), strict=True)
        for number, (chain, had) in enumerate(requests):
            blocks, admitted = chain + ranges, self._admitted[number]  # indexed by [rows or side, position]
            held = servers.holds(blocks) | common[blocks] & (admitted and not first[number])
            matched = had + int(np.argmin(np.append(held[0, had:], False)))
            end = self._last_hit(held, had, had + self._loaded(had, self._last_hit(held, had, matched)))
            used = self._needed(blocks.shape, had, end)
            served[number], read_bytes[:, number] = end - had, self._sizes[:, blocks[used]].sum(axis=1)
            if admitted:  # a put also refreshes the blocks that the servers have already
                used |= self._put(blocks.shape, end, matched)
                written_bytes[:, number] = self._sizes[:, blocks[used & ~held]].sum(axis=1)
            if servers.use(blocks[used], number) and filled_s is None:
                filled_s = float(trace.arrival_s[number])
        return ReplayResult(
            [*local.specs, self._kind],
            np.column_stack((local.served, served)),
            np.column_stack((local.read_bytes, read_bytes[0])),
            np.column_stack((local.written_bytes, written_bytes[0])),
            np.column_stack((local.stored_read_bytes, read_bytes[1])),
            np.column_stack((local.stored_written_bytes, written_bytes[1])),
            local.rewritten_bytes,
            [*local.filled_s, filled_s],
        )

    def _last_hit(self, held: NDArray[np.bool_], start: int, stop: int) -> int:
        """Return the last position up to `stop` whose checkpoint is held, or `start`, which the node has reached."""
        ends: Sequence[int] = range(start + 1, stop + 1)
        for side, own in zip(self._sides, held[1:], strict=True):
            ends = restorable(ends, side.span, set(np.flatnonzero(own).tolist()), start)
        return ends[-1] if ends else start

    def _needed(self, shape: tuple[int, ...], start: int, end: int) -> NDArray[np.bool_]:
        """Return a mask of the blocks that a hit needs, to get from `start` to `end`."""
        mask = np.zeros(shape, np.bool_)
        mask[0, start:end] = True
        for side, own in zip(self._sides, mask[1:], strict=True):
            own[needed([end], side.span, start)] = True
        return mask

    def _put(self, shape: tuple[int, ...], hit: int, matched: int) -> NDArray[np.bool_]:
        """Return a mask of what a request puts: checkpoints where it branches and ends, and the windows between."""
        mask = self._needed(shape, 0, shape[1]) | self._needed(shape, 0, matched)
        for side, own in zip(self._sides, mask[1:], strict=True):
            own[hit:] |= bool(side.tokens)
        return mask

    def _loaded(self, start: int, stop: int) -> int:
        """Return how many of the blocks from `start` to `stop` are faster to load than to recompute."""
        node = self._node
        stretches = [Stretch(stop, (stop - start) * node.layout.chunk_bytes, self._kind.reads)] * (stop > start)
        return node.worth_loading(start, stretches) - start


class _SharedLru:
    """The Valkey servers, as one LRU cache that knows nothing of prefixes.

    Blocks that were last used by the same request are evicted together. `room` has the bytes that each block takes.
    """

    def __init__(self, capacity_bytes: int, room: Numbers, requests: int) -> None:
        self._free, self._room, self._oldest = capacity_bytes, room, 0
        self._last_user, self._kept_for = np.full(len(room), -1), np.zeros(requests, np.int64)

    def holds(self, blocks: Numbers) -> NDArray[np.bool_]:
        return self._last_user[blocks] >= self._oldest

    def use(self, blocks: Numbers, request: int) -> bool:
        """Store or refresh these blocks for a request. Return whether that evicted anything."""
        users, room = self._last_user[blocks], self._room[blocks]
        kept = users >= self._oldest
        np.subtract.at(self._kept_for, users[kept], room[kept])
        self._last_user[blocks], self._kept_for[request] = request, room.sum()
        self._free -= int(room[~kept].sum())
        full = self._free < 0
        while self._free < 0:
            self._free += int(self._kept_for[self._oldest])
            self._oldest += 1
        return full

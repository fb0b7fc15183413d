"""Replays a trace on simulated tiers, whose transfers take no time.

The simulator decides nothing itself. Which tier serves, takes or drops a block comes from `kvtier.policy`, as it does
in the engine.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Protocol

import numpy as np

from kvtier.columns import Numbers
from kvtier.eviction.base import Policy
from kvtier.index.block_index import BlockIndex, Space
from kvtier.keys import Chain, Origin, Phase
from kvtier.policy.tiering import ChainAllocator, Traits, plan_get, plan_put, survey
from kvtier.tools.traces.trace import Trace

Progress = Callable[[int], object]
"""A callback that is told how many more requests have been replayed."""

PROGRESS_STEP = 256


class SimTier(Protocol):
    """A simulated tier: an index of blocks with no data behind it. The defaults describe a persistent tier."""

    blocks: BlockIndex
    traits: Traits = Traits(persistent=True)
    reservations: None = None
    in_service: bool = True

    def write(self, slots: list[int], origin: Origin) -> None:
        """Store the newly allocated blocks in `slots`: commit those that find room, and drop the rest."""


class SimMemory(SimTier, Space):
    """A simulated HBM or host RAM tier. It is its own `Space`, in which blocks need no place."""

    traits = Traits(addressable=True)

    def __init__(self, capacity_blocks: int, policy: Policy, block_bytes: int = 1) -> None:
        self.blocks = BlockIndex(capacity_blocks * block_bytes, policy, self)

    def write(self, slots: list[int], origin: Origin) -> None:
        self.blocks.commit(slots)


class SimCache:
    """A simulated cache, which carries out the engine's get and put plans instantly.

    Promotions are never damped, just as they are not for a request in the real cache.
    """

    def __init__(self, tiers: Sequence[SimTier], block_bytes: int = 1) -> None:
        """`tiers` are in order, fastest first."""
        self.tiers, self._block_bytes = tiers, block_bytes

    def get(self, chain: Chain) -> list[int]:
        """Load the chain's cached prefix, and return how many blocks each tier served."""
        served, position, allocator = [0] * len(self.tiers), 0, ChainAllocator[SimTier](chain)
        while position < len(chain.keys) and (plan := plan_get(survey(self.tiers, chain.keys[position:]))):
            count = len(plan.serving.slots)
            self._write(allocator, plan.promote_to, Origin(chain, position), count)
            for tier, _, slots in (plan.serving, *plan.other_copies):
                tier.blocks.touch(slots)
            served[self.tiers.index(plan.serving.tier)] += count
            position += count
        return served

    def put(self, chain: Chain, phase: Phase = "prefill", prompt_id: int | None = None, *, flash: bool = True) -> None:
        """Store a chain. With `flash=False`, skip the last tier, as when its admission policy refuses the chain."""
        tiers, position, allocator = self.tiers if flash else self.tiers[:-1], 0, ChainAllocator[SimTier](chain)
        while tiers and position < len(chain.keys):
            plan = plan_put(runs := survey(tiers, chain.keys[position:]))
            for tier, _, slots in plan.revive:
                tier.blocks.revive(slots[-1:])
            self._write(allocator, plan.targets, Origin(chain, position, phase, prompt_id), len(runs[0].slots))
            position += len(runs[0].slots)

    def _write(self, allocator: ChainAllocator[SimTier], targets: list[SimTier], origin: Origin, count: int) -> None:
        for tier in targets:
            if slots := allocator.allocate(
                tier, origin.first, [self._block_bytes] * count, origin.chain.parent(origin.first)
            ):
                tier.write(slots, origin)
                tier.blocks.unpin(slots)


def chains(trace: Trace, progress: Progress | None = None) -> Iterator[Chain]:
    """Yield each request's chain, and report progress every `PROGRESS_STEP` requests and at the end."""
    for number, keys in enumerate(trace.chains(), 1):
        yield Chain(keys, b"", b"")
        if progress and not (number % PROGRESS_STEP and number < len(trace)):
            progress((number - 1) % PROGRESS_STEP + 1)


def serve(cache: SimCache, requests: Iterable[Chain], batch: int = 1) -> Iterator[list[int]]:
    """Get and then put each request, and yield how many blocks each tier served it.

    The requests of a batch all get before any of them puts, and their blocks stay pinned until the batch ends.
    """
    waiting = iter(requests)
    while together := list(islice(waiting, batch)):
        served, pins = [], []
        for chain in together:
            served.append(cache.get(chain))
            if batch > 1:
                pins.append(_pin(cache, chain))
        for chain in together:
            cache.put(chain)
        for slots in pins:
            cache.tiers[0].blocks.unpin(slots)
        yield from served


def replay(trace: Trace, cache: SimCache, progress: Progress | None = None, batch: int = 1) -> Numbers:
    """Replay the whole trace. Return the counts of blocks served, indexed by [request, tier]."""
    return np.array(list(serve(cache, chains(trace, progress), batch)), np.int64).reshape(-1, len(cache.tiers))


def _pin(cache: SimCache, chain: Chain) -> list[int]:
    blocks = cache.tiers[0].blocks
    blocks.pin(slots := blocks.table.intern(chain.keys))
    return slots

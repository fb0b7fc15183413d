"""Replaying a trace on tiers whose transfers take no time. Every decision is the engine's own, from `kvtier.policy`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Protocol

import numpy as np

from kvtier.columns import Column, Numbers
from kvtier.eviction.base import Policy
from kvtier.index.block_index import BlockIndex
from kvtier.keys import Chain, Origin, Phase
from kvtier.policy.tiering import ChainAllocator, Traits, plan_get, plan_put, survey
from kvtier.tools.traces.trace import Trace

Progress = Callable[[int], object]
"""Called with how many more requests are done."""

PROGRESS_STEP = 256


class SimTier(Protocol):
    """A tier without bytes. The defaults are those of a drive."""

    blocks: BlockIndex
    traits: Traits = Traits(persistent=True)
    reservations: None = None
    in_service: bool = True

    def write(self, slots: list[int], origin: Origin) -> None:
        """Give these pending blocks their place, and commit or drop them."""


class SimMemory(SimTier):
    """HBM or host RAM. It is its own `Space`, in which blocks need no place."""

    traits = Traits(addressable=True)
    keeps_evicted = False

    def __init__(self, capacity_blocks: int, policy: Policy, block_bytes: int = 1) -> None:
        self.blocks = BlockIndex(capacity_blocks * block_bytes, policy, self)

    def write(self, slots: list[int], origin: Origin) -> None:
        self.blocks.commit(slots)

    def cost(self, size_bytes: int) -> int:
        return size_bytes

    def grow(self, extra: int) -> None:
        pass

    def mark_live(self, slots: Sequence[int], sizes: Column) -> None:
        pass

    mark_evicted = mark_live


class SimCache:
    """Carries out the plans of gets and puts at once. As for a request, promotions are never damped."""

    def __init__(self, tiers: Sequence[SimTier], block_bytes: int = 1) -> None:
        """The tiers come fastest first."""
        self.tiers, self._block_bytes = tiers, block_bytes

    def get(self, chain: Chain) -> list[int]:
        """Return how many blocks each tier served."""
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
        """Without `flash`, the chain is one that admission keeps off the last tier."""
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
    for number, keys in enumerate(trace.chains(), 1):
        yield Chain(keys, b"", b"")
        if progress and not (number % PROGRESS_STEP and number < len(trace)):
            progress((number - 1) % PROGRESS_STEP + 1)


def serve(cache: SimCache, requests: Iterable[Chain], batch: int = 1) -> Iterator[list[int]]:
    """Yield what `SimCache.get` returns for each request. All in a batch get before any puts, and pin what they got."""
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
    """Return the blocks that were served, as [request, tier]."""
    return np.array(list(serve(cache, chains(trace, progress), batch)), np.int64).reshape(-1, len(cache.tiers))


def _pin(cache: SimCache, chain: Chain) -> list[int]:
    blocks = cache.tiers[0].blocks
    blocks.pin(slots := blocks.table.intern(chain.keys))
    return slots

"""A get and a put as the engine makes them, on tiers whose transfers take no time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from kvtier.columns import Column, Numbers
from kvtier.eviction.base import Policy
from kvtier.index.block_index import ABSENT, STORED, BlockIndex
from kvtier.keys import Chain, Key, Origin, Phase
from kvtier.tools.traces.trace import Trace

Progress = Callable[[int], object]
"""Is told how many more requests are done."""

REQUESTS_A_REPORT = 256


class SimTier(Protocol):
    blocks: BlockIndex

    def write(self, slots: list[int], origin: Origin) -> None:
        """Give these pending blocks their place, and commit or drop them."""


class Memory:
    """HBM or host RAM."""

    keeps_evicted = False

    def __init__(self, capacity_blocks: int, policy: Policy, block_bytes: int = 1) -> None:
        self.blocks = BlockIndex(capacity_blocks * block_bytes, policy, self)

    def write(self, slots: list[int], origin: Origin) -> None:
        self.blocks.commit(slots)

    def cost(self, size_bytes: int) -> int:
        return size_bytes

    def grow(self, extra: int) -> None:
        """A block has no place."""

    def mark_live(self, slots: Sequence[int], sizes: Column) -> None:
        """Nor does it need one."""

    mark_evicted = mark_live


class _Found(NamedTuple):
    tier: SimTier
    state: int
    slots: list[int]


class SimCache:
    """The tiers come fastest first. As for a request, promotions are never damped."""

    def __init__(self, tiers: Sequence[SimTier], block_bytes: int = 1) -> None:
        self.tiers, self._block_bytes = tiers, block_bytes

    def get(self, chain: Chain) -> list[int]:
        """Return how many blocks each tier served."""
        served, position, full = [0] * len(self.tiers), 0, set[SimTier]()
        while position < len(chain.keys):
            found, level = self._survey(chain.keys[position:], self.tiers)
            if level is None:
                break
            count = len(found[0].slots)
            for tier, _, _ in reversed(found[:level]):
                self._store(tier, Origin(chain, position), count, full)
            for tier, state, slots in found[level:]:
                if state == STORED:
                    tier.blocks.touch(slots)
            served[level] += count
            position += count
        return served

    def put(self, chain: Chain, phase: Phase = "prefill", prompt_id: int | None = None, *, flash: bool = True) -> None:
        """Without `flash`, the chain is one that admission keeps off the last tier."""
        tiers, position, full = self.tiers if flash else self.tiers[:-1], 0, set[SimTier]()
        while tiers and position < len(chain.keys):
            found, level = self._survey(chain.keys[position:], tiers)
            count = len(found[0].slots)
            for tier, state, slots in found[level:]:
                if state == ABSENT:
                    self._store(tier, Origin(chain, position, phase, prompt_id), count, full)
                else:
                    tier.blocks.revive(slots[-1:])
            position += count

    def _survey(self, keys: list[Key], tiers: Sequence[SimTier]) -> tuple[list[_Found], int | None]:
        """Describe as many leading keys as fare alike in all tiers, and name the first tier that has them."""
        runs, level = [], None
        for number, tier in enumerate(tiers):
            state, slots = tier.blocks.run(keys)
            keys = keys[: len(slots)]
            runs.append((tier, state, slots))
            if level is None and state == STORED:
                level = number
        return [_Found(tier, state, slots[: len(keys)]) for tier, state, slots in runs], level

    def _store(self, tier: SimTier, origin: Origin, count: int, full: set[SimTier]) -> None:
        """`full` collects the tiers that have run out of room in this call."""
        keys, parent = origin.chain.keys[origin.first : origin.first + count], origin.chain.parent(origin.first)
        blocks, slots = tier.blocks, []
        if not blocks.lacks(parent) or (
            tier not in full
            and blocks.takes_without_parent(
                parent, origin.first, blocks.held_until(origin.chain.keys, 0), self._block_bytes
            )
        ):
            slots = blocks.allocate(keys, [self._block_bytes] * count, parent, True)
        if slots:
            tier.write(slots, origin)
            blocks.unpin(slots)
        if len(slots) < count:
            full.add(tier)


def chains(trace: Trace, progress: Progress | None = None) -> Iterator[Chain]:
    for number, keys in enumerate(trace.chains(), 1):
        yield Chain(keys, b"", b"")
        if progress and not (number % REQUESTS_A_REPORT and number < len(trace)):
            progress((number - 1) % REQUESTS_A_REPORT + 1)


def serve(cache: SimCache, requests: Iterable[Chain], batch: int = 1) -> Iterator[list[int]]:
    """Yield what `SimCache.get` does for each request. All in a batch get before any puts, and pin what they got."""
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

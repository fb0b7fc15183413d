"""Replays a trace on simulated tiers, whose transfers take no time.

The simulator decides nothing itself. Which tier serves, takes or drops a block comes from `kvtier.policy`, as it does
in the engine.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Protocol

import numpy as np

from kvtier.columns import Numbers, pick
from kvtier.eviction.base import Policy
from kvtier.index.block_index import BlockIndex, Space
from kvtier.index.tags import BlockTags
from kvtier.keys import SIDE_BLOCK, Chain, Key, Origin, Phase, SideChain, side_keys
from kvtier.policy.checkpoints import kept_at, note_checkpoint, note_short_hit, occasion_of, side_runs
from kvtier.policy.hits import SideKeys, hit_ends, needed
from kvtier.policy.tiering import ChainAllocator, Traits, plan_get, plan_put, survey
from kvtier.tensors.layout import BlockLayout
from kvtier.tools.sizing.blocks import ReplicaLayout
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

    def share_use(self, slots: Sequence[int], *, is_hit: bool) -> None:
        """Tell the tier's other processes, if it has any, that these blocks have been read or put again."""
        return


_Allocator = ChainAllocator[SimTier]


class SimMemory(SimTier, Space):
    """A simulated HBM or host RAM tier. It is its own `Space`, in which blocks need no place."""

    traits = Traits(addressable=True)

    def __init__(self, capacity_blocks: int, policy: Policy, block_bytes: int = 1) -> None:
        self.blocks = BlockIndex(capacity_blocks * block_bytes, policy, self)

    def write(self, slots: list[int], origin: Origin) -> None:
        self.blocks.commit(slots)


class SimCache:
    """A simulated cache, which carries out the engine's get and put plans instantly.

    Promotions are never damped, just as they are not for a request in the real cache. Each tier's `blocks.counters`
    has the bytes that it has served and taken, side blocks included.
    """

    def __init__(self, tiers: Sequence[SimTier], blocks: int | BlockLayout = 1) -> None:
        """`tiers` are in order, fastest first. `blocks` is the size of all blocks in bytes, or a model's layout."""
        self.tiers, self._indexes = tiers, [tier.blocks for tier in tiers]
        self._block_bytes = blocks if isinstance(blocks, int) else blocks.chunk_bytes
        self._layouts = () if isinstance(blocks, int) else blocks.sides
        self._has_states = not all(layout.tokens for layout in self._layouts)
        self.offers_every_chunk = not self._has_states
        """Whether a put has a checkpoint for each chunk that it computed. Only a model without states does."""
        self._hits: set[Key] = set()  # the last key of each hit. No window before one is taken as spare
        self._side_bytes = [layout.size_bytes for layout in self._layouts]
        if isinstance(blocks, ReplicaLayout):
            self._side_bytes = blocks.side_bytes
        self.saved_read_bytes = 0
        """The part of the bytes served that packing has saved."""

    def held(self, chain: Chain) -> int:
        """Return how many of the chain's leading blocks some tier has."""
        position, before = 0, -1
        while position > before:
            before = position
            for tier in self.tiers:
                position = tier.blocks.held_until(chain.keys, position)
        return position

    def last_hit(self, chain: Chain) -> int:
        """Return the last position at which the chain can be restored, or 0."""
        stop, count, sides = self.held(chain), 2, self._sides(chain)
        while stop > 0:  # most hits are near the end, so the earlier side keys are seldom hashed
            if ends := hit_ends(range(max(stop - count, 0) + 1, stop + 1), sides, self._are_held):
                return ends[-1]
            stop, count = stop - count, 8 * count
        return 0

    def get(self, chain: Chain) -> list[int]:
        """Load the chain's longest prefix that can be restored, and return how many of its blocks each tier served."""
        if not self._layouts:
            return self._get(chain)
        end = self.last_hit(chain)
        note_short_hit(self._indexes, chain.keys, end, self.held(chain))
        self._hits.update(chain.keys[end - 1 : end] if end else ())
        served = self._get(replace(chain, keys=chain.keys[:end]))
        self._get(*self._side_chain(chain, [needed([end], layout.span) for layout in self._layouts]))
        return served

    def put(self, chain: Chain, phase: Phase = "prefill", prompt_id: int | None = None, *, flash: bool = True) -> None:
        """Store a chain. With `flash=False`, skip the last tier, as when its admission policy refuses the chain.

        The caller of a hybrid model is taken to follow the manual: it ends a step, and puts, at `Hit.matched` too.
        """
        tiers = self.tiers if flash else self.tiers[:-1]
        if not self._layouts:
            self._put(tiers, chain, phase, prompt_id)
            return
        if 0 < (matched := self.held(chain)) < len(chain.keys) and not self._allows(chain, matched):
            self.save(tiers, Origin(replace(chain, keys=chain.keys[:matched]), 0, phase, prompt_id))
        self.save(tiers, Origin(chain, 0, phase, prompt_id))

    def save(self, tiers: Sequence[SimTier], origin: Origin) -> None:
        """Do one put of a hybrid model, as the engine's `Saver` does."""
        chain, end = origin.chain, len(origin.chain.keys)
        computed_from = self.held(chain)
        passed = (at for at, key in enumerate(chain.keys[computed_from:], computed_from + 1) if key in self._hits)
        computed_from = max(passed, default=computed_from)
        self._put(tiers, chain, origin.phase, origin.prompt_id)
        held = self.held(chain)
        kept, at_end = kept_at(end, self._sides(chain), computed_from, has_states=self._has_states)
        at_end = [own if held == end else [] for own in at_end]
        if any(at_end):
            occasion = occasion_of(self._indexes, chain.keys, 0 if origin.phase == "decode" else None)
            self._put_sides(tiers, origin, at_end)
            if self._allows(chain, end):
                note_checkpoint(self._indexes, chain.keys, kept, occasion)
        if self.offers_every_chunk:
            earlier = [range(computed_from, min(own, default=held)) for own in at_end]
            self._put_sides(tiers, origin, earlier, spare=True)

    def _sides(self, chain: Chain) -> list[SideKeys]:
        return [SideKeys(layout.span, partial(side_keys, layout.name, chain.keys)) for layout in self._layouts]

    def _are_held(self, keys: list[Key]) -> Iterable[bool]:
        states = [pick(tier.blocks.state, tier.blocks.table.find_all(keys)) for tier in self.tiers]
        return map(any, zip(*states, strict=True))

    def _allows(self, chain: Chain, end: int) -> bool:
        return bool(hit_ends([end], self._sides(chain), self._are_held))

    def _side_chain(self, chain: Chain, positions: Sequence[Sequence[int]]) -> tuple[SideChain, list[int]]:
        """Return each side's blocks at its positions, and their sizes."""
        keys, places, sizes = list[Key](), list[int](), list[int]()
        for side, size_bytes, own in zip(self._sides(chain), self._side_bytes, positions, strict=True):
            keys += side.at(own)
            places += own
            sizes += [size_bytes] * len(own)
        parents, depths = [chain.keys[at] for at in places], [at + 1 | SIDE_BLOCK for at in places]
        roots = chain.keys[:1] * len(keys)
        return SideChain(keys, chain.namespace, chain.tenant, parents=parents, roots=roots, depths=depths), sizes

    def _get(self, chain: Chain, sizes: Sequence[int] = ()) -> list[int]:
        """`sizes` are given for side blocks only."""
        served, position, allocator = [0] * len(self.tiers), 0, _Allocator(chain)
        while position < len(chain.keys) and (plan := plan_get(survey(self.tiers, chain.keys[position:]))):
            count = len(plan.serving.slots)
            own = sizes[position : position + count] or [self._block_bytes] * count
            if plan.promote_to:
                self._write(allocator, plan.promote_to, Origin(chain, position), own)
            for tier, _, slots in (plan.serving, *plan.other_copies):
                tier.blocks.touch(slots)
                tier.share_use(slots, is_hit=True)
            plan.serving.tier.blocks.counters.read_bytes += sum(own)
            if plan.serving.tier.blocks.counters.saved_bytes:
                self.saved_read_bytes += sum(own) - sum(plan.serving.tier.blocks.stored_sizes(plan.serving.slots))
            served[self.tiers.index(plan.serving.tier)] += count
            position += count
        return served

    def _put_sides(
        self, tiers: Sequence[SimTier], origin: Origin, positions: Sequence[Sequence[int]], *, spare: bool = False
    ) -> None:
        chain, sizes = self._side_chain(origin.chain, positions)
        position, allocator = 0, _Allocator(chain := replace(chain, spare=True) if spare else chain)
        while tiers and position < len(chain.keys):
            runs = survey(tiers, chain.keys[position:])
            runs, count = side_runs(runs, chain, chain.parents[position:], sizes[position:])
            if runs:
                own = sizes[position : position + count]
                plan = plan_put(runs)
                for tier, _, slots in plan.revive:
                    tier.blocks.revive(slots)
                    tier.share_use(slots, is_hit=False)
                self._write(allocator, plan.targets, Origin(chain, position, prompt_id=origin.prompt_id), own)
            position += count

    def _put(self, tiers: Sequence[SimTier], chain: Chain, phase: Phase, prompt_id: int | None) -> None:
        position, allocator = 0, _Allocator(chain)
        while tiers and position < len(chain.keys):
            plan = plan_put(runs := survey(tiers, chain.keys[position:]))
            for tier, _, slots in plan.revive:
                tier.blocks.revive(slots[-1:])
                tier.share_use(slots[-1:], is_hit=False)
            if plan.targets:
                sizes = [self._block_bytes] * len(runs[0].slots)
                self._write(allocator, plan.targets, Origin(chain, position, phase, prompt_id), sizes)
            position += len(runs[0].slots)

    def _write(self, allocator: _Allocator, targets: list[SimTier], origin: Origin, sizes: Sequence[int]) -> None:
        chain, first = origin.chain, origin.first
        # Only a block's tags tell whether it is a side block.
        block_tags = BlockTags.new(chain, first, len(sizes), 0, 0) if self._layouts and targets else None
        for tier in targets:
            if slots := allocator.allocate(tier, first, sizes, chain.parent(first), block_tags):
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

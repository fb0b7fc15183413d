"""Which tier serves, takes or keeps which block. The engine and the simulator both decide by these functions.

Tiers are listed fastest first: those in memory, then those on this node's drives, then the remote ones. They are
inclusive: a block is in every tier that has had room for it, so evicting it from one tier moves nothing.

- A get is served by the fastest tier that has the block, and copies it into the faster tiers in memory, and
  to the fastest drive that lacks it.
- A put writes the caller's bytes only if no local tier has the block. Otherwise it copies the stored block to the
  slower tiers that lack it. So the first writer wins, and all local tiers agree on a block's bytes.
- A local persistent tier takes a block only behind its parent, so its part of a chain is whole from the root.

A tier says what it is like in its `Traits`. Only this module reads them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, NamedTuple, Protocol, TypeVar

from kvtier.index.block_index import ABSENT, PENDING, STORED, BlockIndex
from kvtier.index.reservations import Reservations
from kvtier.index.tags import BlockTags, scope_of
from kvtier.keys import NO_KEY, Chain, Key, SideChain
from kvtier.policy.states import Home


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    """What kind of storage a tier is."""

    addressable: bool = False
    """Its blocks lie in memory that a copy can reach. The other tiers are read and written by I/O."""
    persistent: bool = False
    """Its blocks outlive the process, so a flush waits for it."""
    remote: bool = False
    """Other nodes write to it too. Its index knows only the keys that it was lately asked for."""
    home: Home | None = None
    """Requests keep their blocks here while they are in a state with this home."""


class TierView(Protocol):
    """As much of a tier, real or simulated, as a decision needs."""

    @property
    def traits(self) -> Traits: ...

    @property
    def blocks(self) -> BlockIndex: ...

    @property
    def reservations(self) -> Reservations | None: ...

    @property
    def in_service(self) -> bool: ...


T = TypeVar("T", bound=TierView)


class TierRoles(Generic[T]):
    """A cache's tiers, grouped by their use, fastest first. A *drive* is any tier behind I/O on this node."""

    def __init__(self, tiers: Sequence[T]) -> None:
        self.memory = [tier for tier in tiers if tier.traits.addressable]
        self.drives = [tier for tier in tiers if not (tier.traits.addressable or tier.traits.remote)]
        self.remote = [tier for tier in tiers if tier.traits.remote]
        self.local = self.memory + self.drives
        self.persistent = [tier for tier in tiers if tier.traits.persistent]
        self.homes = {tier.traits.home: tier for tier in tiers if tier.traits.home}
        self.is_in_order = self.local + self.remote == list(tiers)


class TierRun(NamedTuple, Generic[T]):
    """Neighbouring keys of a chain that are all in one state in one tier."""

    tier: T
    state: int
    slots: list[int]


def survey(tiers: Sequence[T], keys: Sequence[Key]) -> list[TierRun[T]]:
    """Return each tier's run of the leading keys, up to the first key at which any tier's state changes.

    A tier that is out of service counts as empty.
    """
    runs = []
    for tier in tiers:
        state, slots = tier.blocks.run(keys) if tier.in_service else (ABSENT, [0] * len(keys))
        keys = keys[: len(slots)]
        runs.append((tier, state, slots))
    return [TierRun(tier, state, slots[: len(keys)]) for tier, state, slots in runs]


def shortened(runs: Sequence[TierRun[T]], count: int) -> list[TierRun[T]]:
    return [TierRun(tier, state, slots[:count]) for tier, state, slots in runs]


def starting_at(runs: Sequence[TierRun[T]], fastest: T) -> list[TierRun[T]]:
    """Leave out the tiers that are faster than this one."""
    return list(runs[[run.tier for run in runs].index(fastest) :])


def holders(runs: Sequence[TierRun[T]]) -> list[TierRun[T]]:
    return [run for run in runs if run.state == STORED]


class GetPlan(NamedTuple, Generic[T]):
    """What a get does with one run of blocks."""

    serving: TierRun[T]
    """The fastest tier that has them."""
    other_copies: list[TierRun[T]]
    """The slower tiers that have them too. The hit counts for these as well, so that they keep what is in use."""
    promote_to: list[T]
    """The faster tiers in memory that lack them, slowest first. The blocks pass through these on their way."""
    backfill: T | None
    """A faster drive that lacks them. It gets them in the background, if it admits them."""
    needs_read: bool
    """Whether they come by I/O."""
    is_remote: bool
    """Whether they come from another node. A process on this one may have stored them since the last refresh."""


def plan_get(runs: Sequence[TierRun[T]]) -> GetPlan[T] | None:
    """Return None for a miss."""
    promote_to: list[T] = []
    backfill = None
    for level, run in enumerate(runs):
        traits = run.tier.traits
        if run.state == STORED:
            others = holders(runs[level + 1 :])
            return GetPlan(run, others, promote_to[::-1], backfill, not traits.addressable, traits.remote)
        if run.state == ABSENT and traits.addressable:
            promote_to.append(run.tier)
        elif run.state == ABSENT and not traits.remote and backfill is None and run.tier.in_service:
            backfill = run.tier
    return None


class PutAction(Enum):
    """What a put does with one run of blocks."""

    WRITE = auto()
    """Write the caller's bytes to the targets."""
    COPY_DOWN = auto()
    """Copy the blocks from the fastest tier that has them to the targets, if there are any."""
    SKIP_REMOTE = auto()
    """Pass over blocks that only remote tiers have. No drive can take the chain beyond them."""
    WAIT = auto()
    """Wait for another call, which is writing the blocks and may yet fail."""
    MISSING_PREFIX = auto()
    """Stop: no tier has the blocks, and the caller has not given their bytes."""


class PutPlan(NamedTuple, Generic[T]):
    """The action for one run of blocks, and the tiers that it concerns."""

    action: PutAction
    held: TierRun[T] | None
    """The fastest tier that has the blocks."""
    targets: list[T]
    """The tiers to write to, fastest first. Each may still refuse."""
    revive: list[TierRun[T]]
    """The persistent tiers that have the blocks. A log may have evicted them, and should now keep them."""


def plan_put(runs: Sequence[TierRun[T]], *, has_bytes: bool = True, after_remote: bool = False) -> PutPlan[T]:
    """`has_bytes` is False for the prefix before the caller's own blocks. `after_remote` follows a SKIP_REMOTE."""
    stored = holders(runs)
    held = stored[0] if stored else None
    if held is not None and not held.tier.traits.remote:
        action, runs = PutAction.COPY_DOWN, runs[runs.index(held) :]
    elif held is not None and (not has_bytes or len(stored) == len(runs)):
        return PutPlan(PutAction.SKIP_REMOTE, held, [], [])
    elif any(run.state == PENDING for run in runs):
        return PutPlan(PutAction.WAIT, held, [], [])
    elif has_bytes:
        action, stored = PutAction.WRITE, []
    else:
        return PutPlan(PutAction.MISSING_PREFIX, None, [], [])
    targets = [tier for tier, state, _ in runs if state == ABSENT and not (after_remote and needs_parent(tier))]
    return PutPlan(action, held, targets, [run for run in stored if run.tier.traits.persistent])


def needs_parent(tier: TierView) -> bool:
    """Whether a tier takes a block only if it has the block's parent."""
    return tier.traits.persistent and not tier.traits.remote


def lacking_below(tiers: Sequence[T], having: Sequence[T], *, after_remote: bool) -> list[T]:
    """Return the tiers that a put would copy a block down to, given those that have it."""
    below = tiers[tiers.index(having[0]) + 1 :]
    return [tier for tier in below if tier not in having and not (after_remote and needs_parent(tier))]


def may_preempt(tiers: Sequence[T], tier: T) -> bool:
    """Whether a full tier should give up requests' reservations. It should not while write-backs will free room."""
    below = tiers[tiers.index(tier) + 1 :]
    return not below or below[0].blocks.pending_bytes < tier.blocks.capacity_bytes // 4


def allocate(
    blocks: BlockIndex,
    chain: Chain,
    position: int,
    sizes: Sequence[int],
    parent: Key,
    block_tags: BlockTags | None,
    preempt: Callable[[], bool] | None = None,
) -> list[int]:
    """Call `BlockIndex.allocate` for a chain's blocks from `position` on. Side blocks go each under its own parent."""
    keys = chain.keys[position : position + len(sizes)]
    if not isinstance(chain, SideChain):
        return blocks.allocate(keys, sizes, parent, chain.linked, block_tags=block_tags, preempt=preempt)
    parents = chain.parents[position : position + len(sizes)]
    block_tags = block_tags or BlockTags.new(chain, position, len(sizes), 0, 0)
    preempt = None if chain.spare else preempt
    return blocks.allocate_sides(keys, sizes, parents, block_tags, spare=chain.spare, preempt=preempt)


class ChainAllocator(Generic[T]):
    """Allocates room for one call's chain, so that its later blocks never push out its earlier ones."""

    def __init__(self, chain: Chain, head_blocks: Callable[[T], int] | None = None) -> None:
        """`head_blocks` says how many leading blocks a tier has, for a caller that knows without a lookup."""
        self._chain, self._head_blocks = chain, head_blocks
        self._full_from: dict[T, int] = {}  # the position at which each tier ran out of room

    def allocate(
        self,
        tier: T,
        position: int,
        sizes: Sequence[int],
        parent: Key,
        block_tags: BlockTags | None = None,
        *,
        preempt: bool = False,
    ) -> list[int]:
        """Make room for as many of the blocks from `position` on as the tier takes. Return their pending slots."""
        slots = []
        if self._may_continue(tier, position, parent, sizes[0]):
            give_way = tier.reservations.preempt_one if preempt and tier.reservations else None
            slots = allocate(tier.blocks, self._chain, position, sizes, parent, block_tags, give_way)
        if slots:
            self._full_from.pop(tier, None)
            if (shard := self._chain.shard) is not None:
                chunk_ids = map(self._chain.chunk_id, range(position, position + len(slots)))
                tier.blocks.note_shards(slots, chunk_ids, shard.ranks)
        if len(slots) < len(sizes):
            self._full_from.setdefault(tier, position + len(slots))
        return slots

    def room_will_come(self, tier: T, position: int, size_bytes: int) -> bool:
        """Whether a tier that has just refused a block would take it once no transfer pins anything."""
        parent = self._chain.parent(position)
        may_continue = self._may_continue(tier, position, parent, size_bytes)
        if isinstance(self._chain, SideChain) and tier.blocks.lacks(parent):
            parent = NO_KEY
        return may_continue and tier.blocks.has_room(parent, size_bytes, scope_of(self._chain))

    def _may_continue(self, tier: T, position: int, parent: Key, size_bytes: int) -> bool:
        """A tier in memory may take the later part of a chain whose head is only in a slower tier."""
        blocks, chain = tier.blocks, self._chain
        if not tier.in_service:
            return False
        if tier.traits.remote or not blocks.lacks(parent):
            return True
        if isinstance(chain, SideChain):
            return True  # `checkpoints.side_runs` has chosen the tiers
        if needs_parent(tier) or position > self._full_from.get(tier, position):
            return False
        head_blocks = self._head_blocks(tier) if self._head_blocks else blocks.held_until(chain.keys, 0)
        return blocks.takes_without_parent(parent, position, head_blocks, size_bytes, scope_of(chain))

"""Asking the tiers at which positions a chain can be restored, and where its side blocks hang."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from kvtier.chunk_ids import beside
from kvtier.engine.expiry import Expiry
from kvtier.keys import SIDE_BLOCK, Chain, Key, SideChain
from kvtier.policy.hits import SideKeys, hit_ends, needed
from kvtier.runtime import clock
from kvtier.tiers.stack import TierStack

SideSpan = tuple[SideKeys, Sequence[int]]
"""A side, and some positions in its chain."""


class Reach(NamedTuple):
    """How much of a chain is held, in blocks."""

    matched: int
    """How far the chain's own blocks reach."""
    ends: Sequence[int]
    """The positions that can be restored, in rising order."""

    @property
    def last(self) -> int:
        return self.ends[-1] if self.ends else 0


class Find(Protocol):
    """`Engine.find`."""

    async def __call__(
        self, keys: Sequence[Key], timeout_s: float | None, first: int = 0, *, linked: bool = True
    ) -> int: ...


class SideLookup:
    """Applies the hit rule to what a cache's tiers hold. Any thread may call `allowed` and `held`."""

    def __init__(self, tiers: TierStack, expiry: Expiry, find: Find) -> None:
        self._tiers, self._expiry, self._find = tiers, expiry, find

    def allowed(self, ends: Sequence[int], sides: Iterable[SideKeys], first: int = 0) -> list[int]:
        """Return those of the rising `ends` whose checkpoints are held, as far as this process knows."""
        return hit_ends(ends, sides, self._sizes, first)

    def held(self, keys: Sequence[Key], sides: Sequence[SideKeys], *, in_memory: bool = False) -> int:
        """Return the last position that could be restored, as far as this process knows, or without any I/O."""
        tiers, due_ns = self._tiers.in_memory() if in_memory else self._tiers, self._expiry.due_ns()
        matched = tiers.held_until(keys, 0, due_ns)
        if not sides:
            return matched
        return max(hit_ends(range(1, matched + 1), sides, partial(tiers.sizes, expired_ns=due_ns)), default=0)

    async def find(
        self, keys: Sequence[Key], sides: Sequence[SideKeys], timeout_s: float | None, first: int = 0
    ) -> Reach:
        """Return a chain's reach beyond `first`, after asking other processes. Give the sparsest side first."""
        began_s, matched = clock.now_s(), await self._find(keys, timeout_s, first)
        ends: Sequence[int] = range(first + 1, matched + 1)
        # The first side rules out most positions. The others are then asked for together, in one round trip.
        for group in (sides[:1], sides[1:]):
            if group and ends:
                left_s = None if timeout_s is None else timeout_s - (clock.now_s() - began_s)
                wanted = [key for side in group for key in side.at(needed(ends, side.span, first))]
                await self._find(wanted, left_s, linked=False)
                ends = self.allowed(ends, group, first)
        return Reach(matched, ends)

    def last_checkpoint(self, keys: Sequence[Key], sides: Sequence[SideKeys]) -> list[Key]:
        """Return the keys of the side blocks that a get of this chain would load, as far as this process knows."""
        end = self.held(keys, sides) if sides else 0
        return [key for side in sides for key in side.at(needed([end], side.span))]

    def missing(self, sides: Sequence[SideKeys], end: int) -> list[Key]:
        """Return the keys of the side blocks that a hit at `end` needs, and no tier has."""
        keys = [key for side in sides for key in side.at(needed([end], side.span))]
        return [key for key, size_bytes in zip(keys, self._sizes(keys), strict=True) if size_bytes is None]

    def is_local(self, keys: Sequence[Key]) -> bool:
        """Whether none of these blocks has to come from another node."""
        return not any(self._tiers.lacking_above(tier, keys) for tier in self._tiers.roles.remote[:1])

    def sizes_outside_memory(self, keys: Sequence[Key]) -> list[int]:
        """Return the sizes of those blocks that only tiers behind I/O have."""
        memory = self._tiers.roles.memory
        return list(filter(None, self._sizes([k for k in keys if not any(t.blocks.stored([k]) for t in memory)])))

    def checkpoint(self, chain: Chain, sides: Sequence[SideKeys], end: int, first: int = 0) -> SideChain:
        """Return the side blocks that a hit at `end` needs, side by side."""
        return self.attach(chain, [(side, needed([end], side.span, first)) for side in sides])

    def attach(self, chain: Chain, spans: Iterable[SideSpan]) -> SideChain:
        """Return the side blocks at these positions of a chain.

        They take their place from their parents as those are held, since a caller's keys may begin in mid-chain.
        """
        keys, positions, side_spans = list[Key](), list[int](), list[int]()
        for side, own in spans:
            keys += side.at(own)
            positions += own
            side_spans += [side.span] * len(own)
        places = {position: self._place(chain, position) for position in set(positions)}
        return SideChain(
            keys,
            chain.namespace,
            chain.tenant,
            shard=beside(chain, positions, side_spans),
            contents=chain.contents,
            parents=[chain.keys[position] for position in positions],
            roots=[places[position][0] for position in positions],
            depths=[(places[position][1] + 1) | SIDE_BLOCK for position in positions],
        )

    def _place(self, chain: Chain, position: int) -> tuple[Key, int]:
        for blocks in self._tiers.indexes():
            if blocks.state[slot := blocks.table.find(chain.keys[position])]:
                return blocks.tags.root_at(slot), blocks.tags.depth[slot]
        return chain.root(position), chain.depth(position)

    def _sizes(self, keys: Sequence[Key]) -> list[int | None]:
        return self._tiers.sizes(keys, self._expiry.due_ns())

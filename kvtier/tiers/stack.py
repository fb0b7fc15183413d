"""The tiers of an open cache, and the questions that are asked of them all."""

import copy
from collections.abc import Callable, Iterator, Sequence

from kvtier.columns import having, pick
from kvtier.index.block_index import STORED, BlockIndex
from kvtier.keys import Key
from kvtier.policy.tiering import TierRoles, TierRun, may_preempt, survey
from kvtier.runtime.link_queue import LinkQueue
from kvtier.tiers.base import Purpose, Tier
from kvtier.tiers.purge_log import PurgeLog


class TierStack:
    """A cache's tiers, fastest first. Lists of tiers are replaced, never changed, so any thread may read them."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[list[Key] | None], None]] = []
        """Each is told the keys of the blocks that may have come to or left a local tier. None means any block."""
        self._set([])

    def __iter__(self) -> Iterator[Tier]:
        return iter(self.all)

    def append(self, tier: Tier) -> None:
        self._set([*self.all, tier])

    def replace(self, old: Tier, new: Tier) -> None:
        """Put a tier that was opened anew in the place of its former self, which must be empty."""
        self._set([new if tier is old else tier for tier in self.all])
        for listener in self.listeners:
            listener(None)

    def in_memory(self) -> "TierStack":
        """Return a stack of only the tiers in memory, to ask what those hold."""
        stack = copy.copy(self)
        stack.all = self.roles.memory
        return stack

    def below(self, tier: Tier) -> list[Tier]:
        return self.all[self.all.index(tier) + 1 :]

    def indexes(self) -> list[BlockIndex]:
        return [tier.blocks for tier in self.all]

    def survey(self, keys: Sequence[Key]) -> list[TierRun[Tier]]:
        return survey(self.all, keys)

    def may_preempt(self, tier: Tier) -> bool:
        return may_preempt(self.all, tier)

    def held_until(self, keys: Sequence[Key], position: int, expired_ns: int) -> int:
        """Return the position of the first key, from `position` on, that no tier has. Any thread may ask.

        Blocks whose life has ended by `expired_ns` do not count.
        """
        tiers, passed, turn = self.all, 0, 0
        while passed < len(tiers) and position < len(keys):
            tier = tiers[turn % len(tiers)]
            reached = tier.blocks.held_until(keys, position, expired_ns) if tier.in_service else position
            passed = 1 if reached > position else passed + 1
            position, turn = reached, turn + 1
        return position

    def sizes(self, keys: Sequence[Key], expired_ns: int) -> list[int | None]:
        """Return each block's size in the fastest tier that has it, or None. Otherwise it is like `held_until`."""
        sizes: list[int | None] = [None] * len(keys)
        for blocks in (tier.blocks for tier in reversed(self.all) if tier.in_service):
            with blocks.table.lock:
                for position, slot in enumerate(blocks.table.find_all(keys)):
                    if blocks.state[slot] == STORED and not (expired_ns and blocks.tags.until_ns[slot] <= expired_ns):
                        sizes[position] = blocks.size[slot]
        return sizes

    def holds_any(self, keys: Sequence[Key]) -> bool:
        """Whether some tier has, or is getting, one of these blocks. Any thread may ask."""
        for tier in self.all:
            with tier.blocks.table.lock:
                if having(tier.blocks.state, tier.blocks.table.find_all(keys)):
                    return True
        return False

    def lacking_above(self, slower: Tier, keys: Sequence[Key]) -> Sequence[Key]:
        """Return the keys that none of the tiers has that are faster than this one."""
        for tier in self.all[: self.all.index(slower)]:
            if tier.in_service and (keys := keys[tier.blocks.held_until(keys, 0) :]):
                states = pick(tier.blocks.state, tier.blocks.table.find_all(keys))
                keys = [key for key, state in zip(keys, states, strict=True) if state != STORED]
        return keys

    async def refresh(self) -> bool:
        """Learn what other processes on this node have stored. Return whether there was anything."""
        news = [await tier.refresh() for tier in self.all]
        return any(news)

    async def look_up(self, keys: Sequence[Key], purpose: Purpose, timeout_s: float | None, *, linked: bool) -> None:
        """Ask the remote tiers for these keys. Each gets an equal part of the time."""
        remote = self.roles.remote
        for tier in remote:
            await tier.look_up(keys, purpose, timeout_s and timeout_s / len(remote), linked=linked)

    def _set(self, tiers: list[Tier]) -> None:
        self.all, self.roles = tiers, TierRoles(tiers)
        for tier in self.roles.local:
            tier.blocks.listeners = self.listeners
        self.purge_logs: dict[str, PurgeLog] = {tier.name: tier.purge_log for tier in tiers if tier.purge_log}


def link_queues(tiers: Sequence[Tier]) -> dict[str, LinkQueue]:
    """Return these tiers' own links, under the names that the metrics give them."""
    linked = [(name, links._asdict()) for tier in tiers for name, links in tier.link_sets.items()]
    return {f"{name}_{direction}": queue for name, links in linked for direction, queue in links.items()}


def leading_sizes(tiers: Sequence[Tier], keys: Sequence[Key], position: int) -> list[int]:
    """Return the sizes of the blocks from `position` on, up to the first that none of these tiers has."""
    sizes: list[int] = []
    for blocks in (tier.blocks for tier in tiers if tier.in_service):
        start = position + len(sizes)
        sizes += blocks.sizes(blocks.stored(keys[start : blocks.held_until(keys, start)]))
    return sizes

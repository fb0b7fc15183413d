"""Telling a subscriber, in its own keys, of the blocks that are stored in and removed from each local tier.

An index reports only which keys may have changed. In a later turn of the event loop, a feed compares the state of each
such key in each tier with what it last announced. So these hold however a block comes or goes:

- For one block in one tier, events alternate between stored and removed, and the first is stored.
- Replaying the events gives exactly the named blocks that each tier holds.
- A feed keeps a block's name only while some local tier has or is getting the block.

Hashing loses the caller's keys, here called *names*. An `EventFeed` learns them from each call, when the call
ends. The feed in `listing` reads them from the blocks.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from operator import not_
from typing import Literal

from kvtier.columns import pick
from kvtier.engine.block_headers import Description
from kvtier.index.block_index import ABSENT, STORED
from kvtier.keys import NO_KEY, Key
from kvtier.tiers.stack import TierStack

log = logging.getLogger("kvtier")


@dataclass(frozen=True, slots=True)
class BlockEvent:
    """Consecutive blocks of one chain have been stored in one tier, or removed from it."""

    kind: Literal["stored", "removed"]
    tier: str
    keys: list[bytes]
    """The caller's own keys, in chain order."""
    parent: bytes | None
    """The key before `keys[0]`. None at the start of a chain, after a gap, and if no call has named the parent."""
    tenant: str | None
    """As given by the call that first named the blocks."""
    sizes: list[int]
    """Of each block, in bytes."""
    part: str | bytes | None = None
    """The window or state whose blocks these are, or None for the chain's own."""
    notes: list[bytes] = field(default_factory=list)
    """Each block's note. The list is empty for a `BlockCache` without `note_bytes`."""


@dataclass(slots=True)
class _NamedBlock:
    """A block whose name a feed knows."""

    said: Description
    depth: int
    announced: list[int]
    """For each local tier, the size with which the block was announced as stored, or 0."""


class Feed(ABC):
    """One subscription. Its methods run on the cache's event loop."""

    def __init__(self, tiers: TierStack, callback: Callable[[BlockEvent], object]) -> None:
        self._tiers, self._callback = tiers, callback
        self._logged: set[type] = set()
        self._is_open = True
        tiers.listeners.append(self._note_changed)

    def stop(self) -> None:
        """Make no more callbacks. Any thread may call this. Unless the cache is closed, `close` is needed too."""
        self._is_open = False

    def close(self) -> None:
        self.stop()
        self._tiers.listeners.remove(self._note_changed)

    def deliver(self, events: Iterable[BlockEvent]) -> None:
        for event in events:
            try:
                if self._is_open:
                    self._callback(event)
            except Exception as error:
                self._log_once(error, "A subscriber's callback failed, and may have missed an event.")

    def _log_once(self, error: Exception, what: str) -> None:
        if type(error) not in self._logged:
            self._logged.add(type(error))
            log.error("%s More like it are not logged.", what, exc_info=error)

    @abstractmethod
    def _note_changed(self, keys: Iterable[Key] | None) -> None:
        """Learn that these blocks may have come or gone. None stands for every key."""


class EventFeed(Feed):
    """A subscription to the blocks that calls have named since it began."""

    def __init__(self, tiers: TierStack, callback: Callable[[BlockEvent], object]) -> None:
        super().__init__(tiers, callback)
        self._loop = asyncio.get_running_loop()
        self._blocks: dict[Key, _NamedBlock] = {}
        self._changed: dict[Key, None] = {}

    def close(self) -> None:
        super().close()
        self._blocks, self._changed = {}, {}

    def learn(
        self,
        keys: Sequence[Key],
        names: Sequence[bytes],
        tenant: str | None,
        first: int,
        *,
        is_chain: bool,
        note: Callable[[int], bytes] | None = None,
    ) -> None:
        """Learn the names of those of a call's keys that some local tier has or is getting.

        The keys before `first` are a prefix, which is skipped if both of its ends are known. `is_chain` says that each
        key is the parent of the next. Without it the indexes are asked, since a read may begin anywhere in a chain.
        `note` makes the note of the block at a position.
        """
        known = self._blocks
        start = first if first and keys[0] in known and keys[first - 1] in known else 0
        positions = {key: at for at, key in enumerate(keys[start:], start)}
        lacking, tiers = [key for key in positions if key not in known], self._tiers.roles.local
        for blocks in (tier.blocks for tier in tiers):
            slots = blocks.table.find_all(lacking)
            for key, slot in compress(zip(lacking, slots, strict=True), pick(blocks.state, slots)):
                at, parent_key = positions[key], blocks.parent_key(slot)
                parent: bytes | None = None
                if is_chain and at and parent_key != NO_KEY:
                    parent = names[at - 1]
                elif parent_key in positions:
                    parent = names[positions[parent_key]]
                elif parent_key in known:
                    parent = known[parent_key].said.name
                said = Description(names[at], parent, tenant, None, note(at) if note else None)
                known[key] = _NamedBlock(said, blocks.tags.depth[slot], [0] * len(tiers))
            self._note_changed(lacking)
            lacking = [key for key in lacking if key not in known]

    def learn_sides(self, keys: Sequence[Key], descriptions: Sequence[Description]) -> None:
        """Do what `learn` does, for the blocks of a window or a state."""
        tiers = self._tiers.roles.local
        for blocks in (tier.blocks for tier in tiers):
            for key, slot, said in zip(keys, blocks.table.find_all(keys), descriptions, strict=True):
                if blocks.state[slot] and key not in self._blocks:
                    self._blocks[key] = _NamedBlock(said, blocks.tags.depth[slot], [0] * len(tiers))
        self._note_changed(keys)

    def _note_changed(self, keys: Iterable[Key] | None) -> None:
        was_idle = not self._changed
        self._changed.update(dict.fromkeys(self._blocks if keys is None else filter(self._blocks.__contains__, keys)))
        if was_idle and self._changed:
            self._loop.call_soon(self._publish)

    def _publish(self) -> None:
        keys, self._changed = sorted(self._changed, key=lambda key: self._blocks[key].depth), {}
        named, is_held = [self._blocks[key] for key in keys], [False] * len(keys)
        removed: list[BlockEvent] = []
        stored: list[BlockEvent] = []
        for level, tier in enumerate(self._tiers.roles.local):
            index, left, came = tier.blocks, [], []
            for at, (block, slot) in enumerate(zip(named, index.table.find_all(keys), strict=True)):
                is_held[at] |= index.state[slot] != ABSENT
                before, now = block.announced[level], index.size[slot] if index.state[slot] == STORED else 0
                if before != now:
                    block.announced[level] = now
                    # A block that was put after a gap gets its parent when a call on the whole chain copies it here.
                    is_orphan = now and block.said.parent is None and block.said.part is None
                    if is_orphan and (parent := self._blocks.get(index.parent_key(slot))):
                        block.said = block.said._replace(parent=parent.said.name)
                    left += [(block.said, before)] if before else []
                    came += [(block.said, now)] if now else []
            removed += as_events("removed", tier.name, left)
            stored += as_events("stored", tier.name, came)
        for key in compress(keys, map(not_, is_held)):
            del self._blocks[key]
        self.deliver(removed + stored)  # in this order, because a block may have come back with another size


def as_events(
    kind: Literal["stored", "removed"], tier: str, blocks: Iterable[tuple[Description, int]]
) -> list[BlockEvent]:
    """Group blocks and their sizes, which come parents first, into runs of one chain. Parts come after the chains."""
    events: list[BlockEvent] = []
    by_last: dict[tuple[object, ...], BlockEvent] = {}
    for (name, parent, tenant, part, note), size_bytes in blocks:
        if (event := by_last.pop((parent, tenant, part), None)) is None:
            events.append(event := BlockEvent(kind, tier, [], parent, tenant, [], part))
        event.keys.append(name)
        event.sizes.append(size_bytes)
        if note is not None:
            event.notes.append(note)
        by_last[name, tenant, part] = event
    return sorted(events, key=lambda event: event.part is not None)

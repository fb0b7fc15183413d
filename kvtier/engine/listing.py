"""Listing the blocks of a cache with headers, and telling a subscriber of them, whoever put them and whenever.

The names come from the blocks' own headers, so no call has to name a block first. Besides what `events` promises:

- A block is announced after its parent, if the tier has or is getting that. If the parent comes later, the block
  is announced as removed and as stored again, since a router may have ignored it without its parent.
- Reading headers pins nothing and counts as no use, so it changes nothing about what is evicted.
- What a feed keeps for each block is bytes, which the garbage collector never has to visit.
"""

import asyncio
import struct
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from kvtier.engine.block_headers import Description, HeaderFormat
from kvtier.engine.events import BlockEvent, Feed, as_events
from kvtier.index.block_index import PENDING, STORED, BlockIndex
from kvtier.index.digests import heads, same_namespace
from kvtier.index.tags import NAMESPACE
from kvtier.keys import SIDE_BLOCK, Key
from kvtier.runtime.waiting import Tasks
from kvtier.runtime.workers import run_alone
from kvtier.tiers.base import Tier
from kvtier.tiers.stack import TierStack

_BATCH_BLOCKS = 64
_BATCH_BYTES = 4 << 20
_PAUSE_S = 0.005  # between two batches of the blocks that were there before the subscription
_REFRESH_S = 1.0  # how often an idle feed looks for what other processes have changed
_PLACE = struct.Struct("<II")  # a block's depth and its size without the header


class Listing:
    """Finds one view's blocks in the local tiers, and reads their descriptions."""

    def __init__(self, tiers: TierStack, namespace: bytes, headers: HeaderFormat) -> None:
        self.tiers, self.headers, self._namespace = tiers, headers, namespace
        self.batch_blocks = max(min(_BATCH_BLOCKS, _BATCH_BYTES // headers.size_bytes), 1)

    async def held(self) -> list[BlockEvent]:
        events = []
        for tier in self.tiers.roles.local:
            async for keys in self.batches(tier):
                found = await self.read(tier, keys)
                blocks = [(Description.unpack(own), self.size_bytes(tier, key)) for key, own in found.items()]
                events += as_events("stored", tier.name, blocks)
                await asyncio.sleep(0)
        return events

    async def batches(self, tier: Tier) -> AsyncIterator[list[Key]]:
        """Yield the keys of the namespace's blocks that a tier has now, chain by chain and parents first."""
        blocks = tier.blocks
        slots = await run_alone(_in_chain_order, *self._places(blocks))
        for start in range(0, len(slots), self.batch_blocks):
            own = slots[start : start + self.batch_blocks].tolist()
            yield [blocks.table.key(slot) for slot in own if self.may_be_own(blocks, slot)]

    def may_be_own(self, blocks: BlockIndex, slot: int) -> bool:
        """Whether a block is stored, and could be the view's. Only its header can tell."""
        is_large = blocks.state[slot] == STORED and blocks.size[slot] > self.headers.size_bytes
        return is_large and same_namespace(blocks.tags.scope_at(slot)[NAMESPACE], self._namespace)

    def size_bytes(self, tier: Tier, key: Key) -> int:
        return tier.blocks.size[tier.blocks.table.find(key)] - self.headers.size_bytes

    async def read(self, tier: Tier, keys: Sequence[Key]) -> dict[Key, bytes]:
        """Return, in order, the packed descriptions of those blocks that have one and are still stored."""
        found = await self._read(tier, keys)
        if len(found) < len(keys) and tier.in_service:  # another process may have moved the others
            await tier.refresh()
            found |= await self._read(tier, [key for key in keys if key not in found])
        return {key: found[key] for key in self._stored(tier, keys) if key in found}

    async def _read(self, tier: Tier, keys: Sequence[Key]) -> dict[Key, bytes]:
        if not (keys := self._stored(tier, keys)) or not tier.in_service:
            return {}
        headers = await tier.read_headers(keys, self.headers.size_bytes)
        return {key: own for key, header in headers.items() if (own := self.headers.description(key, header))}

    def _stored(self, tier: Tier, keys: Sequence[Key]) -> list[Key]:
        slots = tier.blocks.table.find_all(keys)
        return [key for key, slot in zip(keys, slots, strict=True) if self.may_be_own(tier.blocks, slot)]

    def _places(self, blocks: BlockIndex) -> tuple[NDArray[np.intp], NDArray[np.uint32], NDArray[np.uint32]]:
        """Return the stored slots, with copies of their roots' first bytes and of their depths."""
        slots = np.flatnonzero(np.frombuffer(blocks.state, np.uint8) == STORED)
        return slots, heads(blocks.tags.roots())[slots], np.frombuffer(blocks.tags.depth, np.uint32)[slots]


class ListingFeed(Feed):
    """One subscription to a view with headers. A task compares the tiers with what it has announced."""

    def __init__(self, listing: Listing, tasks: Tasks, callback: Callable[[BlockEvent], object]) -> None:
        super().__init__(listing.tiers, callback)
        self._listing = listing
        # By tier, each block's place and description. A block without a valid header has no bytes, and no events.
        self._announced: dict[str, dict[Key, bytes]] = {tier.name: {} for tier in self._tiers.roles.local}
        self._offered: dict[Key, bytes] = {}
        self._changed: dict[Key, None] = {}
        self._deferred: dict[Key, None] = {}  # the blocks that wait for a parent, or for their drive
        self._is_relisting = True
        self._wake = asyncio.Event()
        self._task = tasks.spawn(self._run())

    def close(self) -> None:
        super().close()
        self._task.cancel()
        self._announced = {name: {} for name in self._announced}

    @contextmanager
    def putting(self, keys: Sequence[Key], descriptions: Sequence[bytes]) -> Iterator[None]:
        """Surround a put, so that its new blocks' headers need not be read back."""
        by_key = dict(zip(keys, descriptions, strict=True))
        self._offered |= {key: by_key[key] for key in self._absent(keys)}
        try:
            yield
        finally:
            self._note_changed([key for key in keys if key in self._offered])

    def _note_changed(self, keys: Iterable[Key] | None) -> None:
        if keys is None:
            self._is_relisting, keys = True, (key for own in self._announced.values() for key in own)
        self._changed.update(dict.fromkeys(keys))
        self._wake.set()

    async def _run(self) -> None:
        while True:
            try:
                await self._announce_next()
            except Exception as error:  # if the task ended, the subscriber would silently hear no more
                self._log_once(error, "Blocks could not be listed for a subscriber, which is tried again.")
                await asyncio.sleep(_REFRESH_S)
                self._note_changed(None)

    async def _announce_next(self) -> None:
        if self._is_relisting:
            self._is_relisting = False
            await self._announce_held()
        try:
            async with asyncio.timeout(_REFRESH_S):
                await self._wake.wait()
        except TimeoutError:
            with suppress(TimeoutError):
                async with asyncio.timeout(_REFRESH_S):
                    await self._tiers.refresh()
        await self._announce_changes()

    async def _announce_held(self) -> None:
        for tier in self._tiers.roles.local:
            async for keys in self._listing.batches(tier):
                if tier in self._tiers.roles.local:  # a tier whose store was removed has been replaced
                    await self._announce_stored(tier, keys)
                await self._announce_changes()
                await asyncio.sleep(_PAUSE_S)

    async def _announce_changes(self) -> None:
        self._wake.clear()
        waiting, self._changed, self._deferred = iter(self._changed | self._deferred), {}, {}
        while keys := list(islice(waiting, 4 * _BATCH_BLOCKS)):
            for tier in self._tiers.roles.local:
                self._announce_removed(tier, keys)
            for tier in self._tiers.roles.local:
                await self._announce_stored(tier, keys)
            for key in self._absent([key for key in keys if key in self._offered]):
                del self._offered[key]
            await asyncio.sleep(0)

    def _announce_removed(self, tier: Tier, keys: list[Key], *, even_stored: bool = False) -> None:
        blocks, announced, left = tier.blocks, self._announced[tier.name], []
        for key, slot in zip(keys, blocks.table.find_all(keys), strict=True):
            if (known := announced.get(key)) is None:
                continue
            depth, size_bytes = _PLACE.unpack_from(known) if known else (0, 0)
            is_same = (
                blocks.state[slot] == STORED and blocks.size[slot] == size_bytes + self._listing.headers.size_bytes
            )
            if even_stored or not is_same:
                del announced[key]
                left += [(depth, Description.unpack(known[_PLACE.size :]), size_bytes)] if known else []
        left.sort(key=lambda block: block[0])
        self.deliver(as_events("removed", tier.name, (block[1:] for block in left)))

    async def _announce_stored(self, tier: Tier, keys: list[Key]) -> None:
        listing, blocks = self._listing, tier.blocks
        wanted = self._with_ancestors(tier, keys)
        for start in range(0, len(wanted), listing.batch_blocks):
            batch = wanted[start : start + listing.batch_blocks]
            found = {key: own for key in batch if (own := self._known(key))}
            if unknown := [key for key in batch if key not in found]:
                found |= await listing.read(tier, unknown)
            announced, came = self._announced[tier.name], []
            self._withdraw_orphans(tier, list(found))
            for key, slot in zip(batch, blocks.table.find_all(batch), strict=True):
                if not listing.may_be_own(blocks, slot):
                    continue
                if key in found:
                    size_bytes = blocks.size[slot] - listing.headers.size_bytes
                    announced[key] = _PLACE.pack(blocks.tags.depth[slot], size_bytes) + found[key]
                    came.append((Description.unpack(found[key]), size_bytes))
                elif tier.in_service:
                    announced[key] = b""
                else:
                    self._deferred[key] = None
            self.deliver(as_events("stored", tier.name, came))

    def _withdraw_orphans(self, tier: Tier, parents: list[Key]) -> None:
        """Take back what was announced under these blocks before they came, and have it announced again."""
        blocks, announced = tier.blocks, self._announced[tier.name]
        slots = blocks.tree.descendants(blocks.stored(parents), lambda slot: announced.get(blocks.table.key(slot)))
        if orphans := list(map(blocks.table.key, slots)):
            self._announce_removed(tier, orphans, even_stored=True)
            self._note_changed(orphans)

    def _with_ancestors(self, tier: Tier, keys: list[Key]) -> list[Key]:
        """Return the blocks to announce now, parents first. Those behind a pending block are deferred."""
        blocks, announced = tier.blocks, self._announced[tier.name]
        wanted, waiting = dict[int, Key](), set[int]()
        for slot in blocks.table.find_all(keys):
            path: list[tuple[int, Key]] = []
            while slot not in wanted and slot not in waiting and self._listing.may_be_own(blocks, slot):
                if (key := blocks.table.key(slot)) in announced:
                    break
                path.append((slot, key))
                slot = blocks.tree.parent[slot]
            if slot in waiting or blocks.state[slot] == PENDING:
                waiting.update(own for own, _ in path)
                self._deferred.update((key, None) for _, key in path)
            else:
                wanted.update(reversed(path))
        return list(wanted.values())

    def _known(self, key: Key) -> bytes | None:
        """Return a block's packed description, if a put or another tier has shown it."""
        if offered := self._offered.pop(key, None):
            return offered
        return next((known[_PLACE.size :] for own in self._announced.values() if (known := own.get(key))), None)

    def _absent(self, keys: Sequence[Key]) -> Sequence[Key]:
        """Return the keys that no local tier has or is getting."""
        for blocks in (tier.blocks for tier in self._tiers.roles.local):
            keys = [key for key, slot in zip(keys, blocks.table.find_all(keys), strict=True) if not blocks.state[slot]]
        return keys


def _in_chain_order(slots: NDArray[np.intp], roots: NDArray[np.uint32], depths: NDArray[np.uint32]) -> NDArray[np.intp]:
    return slots[np.argsort(roots.astype(np.uint64) << np.uint64(32) | depths & np.uint32(SIDE_BLOCK - 1))]

"""Copying to a local drive what a get fetches from a slower tier."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import replace

from kvtier.engine.calls.batch import Batch
from kvtier.engine.calls.call import Call
from kvtier.engine.calls.write_back import WriteBack
from kvtier.index.digests import as_digests, namespace_start, same
from kvtier.index.history import MissCause
from kvtier.index.tags import NAMESPACE, TENANT, BlockTags
from kvtier.keys import NO_KEY, Origin
from kvtier.memory.buffers import Buffers
from kvtier.policy.tiering import allocate
from kvtier.tiers.admission import PutInfo
from kvtier.tiers.base import Pin, Tier


class Backfill:
    """One get's writes to one drive. They are admitted as a put's are, but take only the room that there is at once."""

    def __init__(self, get: Call, drive: Tier) -> None:
        self._get, self._drive, self._chain = get, drive, get.chain
        held = get.tiers.held_until(get.chain.keys, get.first, get.expiry.due_ns())
        whole = held if get.chain.linked else math.inf
        put = PutInfo(get.settings, get.tiers.roles, get.chain.linked, whole, None, get.timeout_s, True, get.chain)
        self._admission = drive.admission(put)
        self._has_gap = False  # whether a batch was left out, so that later ones would lack their parent

    async def decide(self, position: int, sizes: Sequence[int]) -> bool:
        """Ask the drive's admission policy about some blocks. Return True if that took a wait."""
        return await self._admission.decide(position, sizes)

    def allocate(self, batch: Batch, sizes: Sequence[int]) -> Batch | None:
        """Return the room on the drive for a get's batch. It is released with that, unless `write` takes it over."""
        first, blocks, stored = batch.first, batch.pins[0].tier.blocks, batch.pins[0].slots
        count = min(self._admission.affordable(sizes), batch.count)
        if self._admission.refusal is not None or not count:
            return None
        block_tags = blocks.tags.read(stored[:count], self._get.expiry.now_ns())
        if self._chain.tenant == NO_KEY:  # a get whose keys are the same for all tenants may name none
            self._chain = replace(self._chain, tenant=block_tags.scopes[0][TENANT])
        if namespace_start(tag := block_tags.scopes[0][NAMESPACE]) == namespace_start(self._get.chain.namespace):
            self._chain = replace(self._chain, namespace=tag)  # a get of a `BlockCache` names no adapter
        chain = self._chain
        # The drive records each block's owner and place in its chain. A get that begins mid-chain has these wrong.
        own = BlockTags.new(chain, first, count, 0, 0)
        if not _agree(own, block_tags) or blocks.parent_key(stored[0]) != chain.parent(first):
            return None
        if self._drive.blocks.lacks(chain.parent(first)):
            return None
        block_tags = block_tags._replace(scopes=own.scopes, roots=own.roots, depths=own.depths)
        if not (slots := allocate(self._drive.blocks, chain, first, sizes[:count], chain.parent(first), block_tags)):
            return None
        room = Batch(self._get.transfers, first, len(slots))
        room.pins = [Pin(self._drive, slots, pending=True)]
        batch.cleanups.append(lambda: None if room.task else room.release())
        if settle := self._admission.admit(sizes[: room.count]):
            room.cleanups.append(settle)
        return room

    async def write(self, batch: Batch, room: Batch, in_memory: Pin | None, arrived: Buffers) -> None:
        """Write a landed batch's blocks up to its first fault, from their copy in memory or else through staging."""
        get = self._get
        room.shorten(min(batch.faults or [room.count]))
        if self._has_gap or not room.count:
            return
        if in_memory is None:
            arrived = arrived.cut(0, room.count)
            if (staged := await room.stage(self._drive, arrived.sizes, get.flow, read=False, wait=False)) is None:
                self._has_gap, self._admission.refusal = get.chain.linked, MissCause.BUSY
                return
            await get.transfers.copier.copy(arrived, staged, get.flow)
        above = in_memory or batch.pins[0]
        room.pins.insert(0, Pin(above.tier, above.slots[: room.count]))
        task = WriteBack(get.transfers, room, Origin(self._chain, room.first), get.epochs or {}, get.flow).start()
        batch.release()
        await asyncio.wait([task])  # a flush that began earlier waits only for the get's task


def _agree(own: BlockTags, theirs: BlockTags) -> bool:
    """Whether two batches have the same owners and roots. Blocks that format 1 stored have shortened digests."""
    if (own.scopes, own.roots) == (theirs.scopes, theirs.roots):
        return True
    owners = (same(own.scopes[0][part], scope[part]) for scope in set(theirs.scopes) for part in (NAMESPACE, TENANT))
    return all(owners) and all(map(same, as_digests(own.roots).tolist(), as_digests(theirs.roots).tolist()))

"""Copying to flash what a get fetches from the fleet."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from kvtier.engine.calls.batch import Batch
from kvtier.engine.calls.call import Call
from kvtier.engine.calls.doors import FlashDoor
from kvtier.engine.calls.write_back import WriteBack
from kvtier.engine.parts import Found
from kvtier.index.digests import as_digests, same
from kvtier.index.history import MissCause
from kvtier.index.tags import NAMESPACE, TENANT, BlockTags
from kvtier.keys import NO_KEY, Origin
from kvtier.memory.buffers import Buffers
from kvtier.tiers.base import Pin, Tier


class ToFlash:
    """It is admitted as a put would be, and takes only room that there is at once."""

    def __init__(self, call: Call, ssd: Tier) -> None:
        self._call, self._parts, self._ssd = call, call.parts, ssd
        held = call.parts.held_until(call.chain.keys, call.args.first)
        self.door = FlashDoor(call.parts, ssd, call.args, None, held)
        self.door.hurry()
        self._chain, self._has_gap = call.chain, False

    def plan(self, batch: Batch, source: Found, sizes: Sequence[int]) -> Batch | None:
        """Set room aside for a step's blocks. It is given back with the step, unless `write` has taken it over."""
        first, blocks = batch.first, source.tier.blocks
        count = min(self.door.affordable(sizes), batch.count)
        if self.door.refusal is not None or not count:
            return None
        block_tags = blocks.tags.read(source.slots[:count], self._parts.ages.now_ns())
        if self._chain.tenant == NO_KEY:  # SGLang names none on a read
            self._chain = replace(self._chain, tenant=block_tags.scopes[0][TENANT])
        chain = self._chain
        # A record says whose its block is and where it stands, which a caller who begins mid-chain cannot tell.
        own = BlockTags.new(chain, first, count, 0, 0)
        if not _agree(own, block_tags) or blocks.parent_key(source.slots[0]) != chain.parent(first):
            return None
        block_tags = block_tags._replace(scopes=own.scopes, roots=own.roots, depths=own.depths)
        keys = chain.keys[first : first + count]
        if not (
            slots := self._ssd.blocks.allocate(
                keys, sizes[:count], chain.parent(first), chain.linked, block_tags=block_tags
            )
        ):
            return None
        down = Batch(self._parts, first, len(slots))
        down.pins = [Pin(self._ssd, slots, reserved=True)]
        batch.undo.append(lambda: None if down.task else down.release())
        self.door.let_in(down, sizes[: down.count])
        return down

    async def write(self, batch: Batch, down: Batch, in_ram: Pin | None, arrived: Buffers) -> None:
        """Take over a step that has landed. Its sound blocks go from their copy in RAM, or else through staging."""
        call, parts = self._call, self._parts
        down.shorten(min(batch.faults or [down.count]))
        if self._has_gap or not down.count:
            return
        if in_ram is None:
            arrived = arrived.cut(0, down.count)
            if (staged := await down.stage(self._ssd, arrived.sizes, call.flow, read=False, wait=False)) is None:
                self._has_gap, self.door.refusal = call.chain.linked, MissCause.BUSY
                return
            await parts.copier.copy(arrived, staged, call.flow)
        above = in_ram or batch.pins[0]
        down.pins.insert(0, Pin(above.tier, above.slots[: down.count], reserved=False))
        task = WriteBack(parts, down, Origin(self._chain, down.first, epoch=call.epoch or 0), call.flow).start()
        batch.release()
        await asyncio.wait([task])  # a flush that waits for the step knows of no other task


def _agree(own: BlockTags, theirs: BlockTags) -> bool:
    """Whether two batches have the same owners and roots. The fleet's blocks of format 1 have short digests."""
    if (own.scopes, own.roots) == (theirs.scopes, theirs.roots):
        return True
    owners = (same(own.scopes[0][part], scope[part]) for scope in set(theirs.scopes) for part in (NAMESPACE, TENANT))
    return all(owners) and all(map(same, as_digests(own.roots).tolist(), as_digests(theirs.roots).tolist()))

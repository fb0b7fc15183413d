"""Writing a batch to the slower tiers in the background, after its put has returned."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from kvtier.engine.calls.batch import Batch
from kvtier.engine.calls.transfers import Transfers
from kvtier.errors import Faults, Reason
from kvtier.index.history import MissCause
from kvtier.keys import Origin
from kvtier.memory.buffers import Buffers
from kvtier.memory.relay import StagingBuffers
from kvtier.tiers.base import Pin, Tier
from kvtier.transfer.flow import Flow, Priority

_FAILURES = {Reason.FULL: MissCause.FULL, Reason.PURGED: MissCause.PURGED}


class WriteBack:
    """Copies a batch from the tier of its first pin to the tiers of the others.

    Tiers in memory are filled one from the other, and each is unpinned as soon as it has been read. Tiers behind I/O
    are written side by side, so that none waits for another. A write to one of those is cancelled if it goes offline.
    """

    def __init__(
        self, transfers: Transfers, batch: Batch, origin: Origin, epochs: Mapping[str, int], flow: Flow
    ) -> None:
        """`epochs` has the latest purge of each tier's log when the call began."""
        self._transfers, self._batch, self._origin, self._epochs = transfers, batch, origin, epochs
        self._flow = Flow(Priority.BACKGROUND, flow.size_bytes, flow.tenant, flow.label)

    def start(self) -> asyncio.Task[None]:
        self._transfers.note_write(task := self._batch.start(self.run()))
        return task

    async def run(self) -> None:
        transfers, batch, beside = self._transfers, self._batch, []
        assert batch.task is not None
        try:
            while len(batch.pins) > 1:
                above, below = batch.pins[:2]
                if below.tier.staging:
                    while len(batch.pins) > 2:
                        beside.append(self._split_off())
                    if not below.tier.in_service:
                        break
                    transfers.write_backs[batch.task] = below.tier
                if (source := await self._source(above, below)) is None:
                    break
                for reason in (await self.write(below, source, self._flow)).values():
                    if reason is not Reason.PURGED:
                        below.tier.blocks.counters.dropped_writes["full" if reason is Reason.FULL else "io_error"] += 1
                batch.pins.pop(0).release()
                transfers.released.pulse()
        except Exception:
            transfers.lost_puts += 1
            raise
        finally:
            transfers.write_backs.pop(batch.task, None)
            self.abandon()
        if beside:  # a flush that began earlier waits only for this task
            await asyncio.wait(beside)

    def abandon(self) -> None:
        """Give up the writes that are left."""
        for pin in self._batch.pins[1:]:
            pin.tier.blocks.counters.dropped_writes["abandoned"] += len(pin)
        self._batch.release()

    async def write(self, pin: Pin, source: Buffers, flow: Flow) -> Faults:
        """Write the batch to one tier, and make it visible there."""
        origin, blocks = self._origin, pin.tier.blocks
        if epoch := self._epochs.get(pin.tier.name):
            origin = replace(origin, epoch=epoch)
        faults = await pin.tier.write(pin.slots, source, origin, flow)
        writes = blocks.counters.writes
        pin.commit(faults)
        blocks.counters.decode_writes += (origin.phase == "decode") * (blocks.counters.writes - writes)
        for position, reason in faults.items():
            key = origin.chain.keys[origin.first + position]
            blocks.history.note_keys([key], _FAILURES.get(reason, MissCause.IO_ERROR))
        return faults

    async def fill(
        self,
        tier: Tier,
        staged: StagingBuffers,
        source: Buffers,
        loan: Callable[[], AbstractContextManager[object]],
        flow: Flow,
    ) -> StagingBuffers:
        """Copy blocks into a tier's staging, or leave that to the tier if it can do so as it encodes them."""
        if tier.fills_staging and (empty := staged.standing_for(source, loan)):
            return empty
        with loan():
            await self._transfers.copier.copy(source, staged, flow)
        return staged

    def _split_off(self) -> asyncio.Task[None]:
        """Give the last pin a write-back of its own."""
        batch = self._batch
        other = Batch(self._transfers, batch.first, batch.count)
        other.pins = [Pin(batch.pins[0].tier, batch.pins[0].slots), batch.pins.pop()]
        return WriteBack(self._transfers, other, self._origin, self._epochs, self._flow).start()

    async def _source(self, above: Pin, below: Pin) -> Buffers | None:
        """Return the blocks in a form that the tier below takes, or None if they cannot be had."""
        batch, in_memory = self._batch, above.tier.memory(above.slots)
        if batch.staged is not None:
            return batch.staged
        if in_memory is not None and (not below.tier.staging or in_memory.lend() is not None):
            return in_memory
        staged = await batch.stage(below.tier, above.tier.blocks.sizes(above.slots), self._flow, read=False)
        if staged is None:
            return None
        if in_memory is not None:
            return await self.fill(below.tier, staged, in_memory, nullcontext, self._flow)
        if not above.tier.in_service or await above.tier.read(above.slots, staged, self._flow):
            return None
        return staged

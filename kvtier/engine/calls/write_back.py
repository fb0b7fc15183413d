"""Writing a step's blocks on down the tiers, behind the caller's back."""

import asyncio

from kvtier.engine.calls.batch import Batch
from kvtier.engine.parts import Parts
from kvtier.errors import Faults, Reason
from kvtier.index.history import MissCause
from kvtier.keys import Origin
from kvtier.memory.buffers import Buffers
from kvtier.tiers.base import Pin
from kvtier.transfer.flow import Flow, Priority

_FAILURES = {Reason.FULL: MissCause.FULL, Reason.PURGED: MissCause.PURGED}


class WriteBack:
    """A step's holds are its source, and then the tiers that are to get its blocks."""

    def __init__(self, parts: Parts, batch: Batch, origin: Origin, flow: Flow) -> None:
        self._parts, self._batch, self._origin = parts, batch, origin
        self._flow = Flow(Priority.BACKGROUND, flow.size_bytes, flow.tenant, flow.label)

    def start(self) -> asyncio.Task[None]:
        self._parts.note_writing(task := self._batch.start(self.run()))
        return task

    async def run(self) -> None:
        """Fill each hold from the one above it, letting go of that one as soon as it has been read."""
        parts, batch, beside = self._parts, self._batch, None
        assert batch.task is not None
        try:
            while len(batch.pins) > 1:
                above, below = batch.pins[:2]
                if below.tier.durable:
                    if len(batch.pins) > 2:
                        beside = self._branch_off()
                    if not below.tier.in_service:
                        break
                    parts.leaving[batch.task] = below.tier
                if (source := await self._source(above, below)) is None:
                    break
                for reason in (await self.fill(below, source, self._flow)).values():
                    if reason is not Reason.PURGED:
                        below.tier.blocks.counters.dropped_writes["full" if reason is Reason.FULL else "io_error"] += 1
                batch.pins.pop(0).release()
                parts.released.pulse()
        except Exception:
            parts.lost_puts += 1
            raise
        finally:
            parts.leaving.pop(batch.task, None)
            self.abandon()
        if beside is not None:  # a flush that waits for this task knows of no other
            await asyncio.wait([beside])

    def abandon(self) -> None:
        for pin in self._batch.pins[1:]:
            pin.tier.blocks.counters.dropped_writes["abandoned"] += len(pin)
        self._batch.release()

    async def fill(self, pin: Pin, source: Buffers, flow: Flow) -> Faults:
        origin, blocks = self._origin, pin.tier.blocks
        faults = await pin.tier.write(pin.slots, source, origin, flow)
        pin.commit(faults)
        blocks.counters.decode_writes += (origin.phase == "decode") * (len(pin) - len(faults))
        for position, reason in faults.items():
            blocks.history.note_keys(
                [origin.chain.keys[origin.first + position]], _FAILURES.get(reason, MissCause.IO_ERROR)
            )
        return faults

    def _branch_off(self) -> asyncio.Task[None]:
        """Give the last hold a step of its own, so that neither the drive nor the server waits for the other."""
        batch = self._batch
        other = Batch(self._parts, batch.first, batch.count)
        other.pins = [Pin(batch.pins[0].tier, batch.pins[0].slots, reserved=False), batch.pins.pop()]
        return WriteBack(self._parts, other, self._origin, self._flow).start()

    async def _source(self, above: Pin, below: Pin) -> Buffers | None:
        """Return the blocks in a form that the tier below takes, or None if they cannot be had."""
        batch, source = self._batch, above.tier.memory(above.slots)
        if batch.staged_buffers is not None:
            return batch.staged_buffers
        if source is not None and (not below.tier.durable or source.lend() is not None):
            return source
        staged = await batch.stage(below.tier, above.tier.blocks.sizes(above.slots), self._flow, read=False)
        if staged is None:
            return None
        if source is not None:
            await self._parts.copier.copy(source, staged, self._flow)
        elif not above.tier.in_service or await above.tier.read(above.slots, staged, self._flow):
            return None
        return staged

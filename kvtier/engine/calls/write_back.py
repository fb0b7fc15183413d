"""Writing a step's blocks on down the tiers, behind the caller's back."""

import asyncio

from kvtier.engine.calls.batch import Step
from kvtier.engine.parts import Parts
from kvtier.errors import Faults, Reason
from kvtier.index.history import Fate
from kvtier.keys import Origin
from kvtier.memory.buffers import Buffers
from kvtier.tiers.base import Hold
from kvtier.transfer.flow import Flow, Priority

_FAILURES = {Reason.FULL: Fate.FULL, Reason.PURGED: Fate.PURGED}


class Descent:
    """A step's holds are its source, and then the tiers that are to get its blocks."""

    def __init__(self, parts: Parts, step: Step, origin: Origin, flow: Flow) -> None:
        self._parts, self._step, self._origin = parts, step, origin
        self._flow = Flow(Priority.BACKGROUND, flow.size_bytes, flow.tenant, flow.label)

    def start(self) -> asyncio.Task[None]:
        self._parts.note_writing(task := self._step.start(self.run()))
        return task

    async def run(self) -> None:
        """Fill each hold from the one above it, letting go of that one as soon as it has been read."""
        parts, step, beside = self._parts, self._step, None
        assert step.task is not None
        try:
            while len(step.holds) > 1:
                above, below = step.holds[:2]
                if below.tier.durable:
                    if len(step.holds) > 2:
                        beside = self._branch_off()
                    if not below.tier.in_service:
                        break
                    parts.leaving[step.task] = below.tier
                if (source := await self._source(above, below)) is None:
                    break
                for reason in (await self.fill(below, source, self._flow)).values():
                    if reason is not Reason.PURGED:
                        below.tier.blocks.counters.dropped_writes["full" if reason is Reason.FULL else "io_error"] += 1
                step.holds.pop(0).release()
                parts.released.pulse()
        except Exception:
            parts.lost_puts += 1
            raise
        finally:
            parts.leaving.pop(step.task, None)
            self.abandon()
        if beside is not None:  # a flush that waits for this task knows of no other
            await asyncio.wait([beside])

    def abandon(self) -> None:
        for hold in self._step.holds[1:]:
            hold.tier.blocks.counters.dropped_writes["abandoned"] += len(hold)
        self._step.release()

    async def fill(self, hold: Hold, source: Buffers, flow: Flow) -> Faults:
        origin, blocks = self._origin, hold.tier.blocks
        faults = await hold.tier.write(hold.slots, source, origin, flow)
        hold.commit(faults)
        blocks.counters.decode_writes += (origin.phase == "decode") * (len(hold) - len(faults))
        for position, reason in faults.items():
            blocks.history.note_keys([origin.chain.keys[origin.first + position]], _FAILURES.get(reason, Fate.IO_ERROR))
        return faults

    def _branch_off(self) -> asyncio.Task[None]:
        """Give the last hold a step of its own, so that neither the drive nor the server waits for the other."""
        step = self._step
        other = Step(self._parts, step.first, step.count)
        other.holds = [Hold(step.holds[0].tier, step.holds[0].slots, reserved=False), step.holds.pop()]
        return Descent(self._parts, other, self._origin, self._flow).start()

    async def _source(self, above: Hold, below: Hold) -> Buffers | None:
        """Return the blocks in a form that the tier below takes, or None if they cannot be had."""
        step, source = self._step, above.tier.memory(above.slots)
        if step.staged_buffers is not None:
            return step.staged_buffers
        if source is not None and (not below.tier.durable or source.lend() is not None):
            return source
        staged = await step.stage(below.tier, above.tier.blocks.sizes(above.slots), self._flow, read=False)
        if staged is None:
            return None
        if source is not None:
            await self._parts.copier.copy(source, staged, self._flow)
        elif not above.tier.in_service or await above.tier.read(above.slots, staged, self._flow):
            return None
        return staged

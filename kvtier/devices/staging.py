"""A fixed pool of kvtier's own memory, between a drive and anything that the drive must not touch."""

from collections.abc import Sequence

from kvtier.devices.arena import Arena
from kvtier.devices.memory import HostBuffers, round_up
from kvtier.devices.waiting import Gate
from kvtier.transfer.link import Priority

STAGING_BYTES = 128 << 20


class Staging:
    """A batch larger than the pool waits until it is alone, and gets memory of its own for the while."""

    def __init__(self) -> None:
        self.arena = Arena(STAGING_BYTES)
        self.gate = Gate(STAGING_BYTES)

    async def take(self, sizes: Sequence[int], priority: Priority, *, wait: bool = True) -> HostBuffers | None:
        """Return buffers, to `give` back, or None if there are none now and `wait` is off."""
        total_bytes = sum(map(round_up, sizes))
        if wait:
            await self.gate.enter(total_bytes, priority)
        elif not self.gate.link.try_start(total_bytes):
            return None
        try:
            fits = total_bytes <= self.arena.pages.capacity_bytes
            return (self.arena if fits else Arena(total_bytes)).take(sizes)
        except OSError:
            self.gate.leave(total_bytes)
            return None

    def give(self, buffers: HostBuffers) -> None:
        if buffers.keep is self.arena:
            for runs in buffers.runs:
                self.arena.pages.give(runs)
        self.gate.leave(sum(map(round_up, buffers.sizes)))

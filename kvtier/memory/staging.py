"""A fixed pool of kvtier's own memory, between a drive and anything that the drive must not touch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvtier.memory.arena import Arena
from kvtier.memory.buffers import merge, padded_bytes, round_up, zero
from kvtier.memory.relay import StagingBuffers
from kvtier.runtime.link_queue import LinkQueue, Permit
from kvtier.transfer.flow import Flow

SHARES = {"write": 96 << 20, "read": 96 << 20, "short_read": 16 << 20}
"""The shares of staging. Writes that wait for their rate cannot hold up reads, nor long reads short ones.

A large share is the drive's window and two batches, so the drive stays busy while those are checked and copied.
"""

SMALL_SHARES = {"write": 32 << 20, "read": 32 << 20, "short_read": 8 << 20}
"""For a drive behind a pool of RAM, and for a remote tier. That has its own, so that it never holds up a drive."""

SHORT_READ_BYTES = 4 << 20


class Staged(NamedTuple):
    """Buffers that were taken from a `Staging`, and what it needs to take them back."""

    buffers: StagingBuffers
    queue: LinkQueue
    turn: Permit
    scrubs: int
    """How many scrubs had begun when the buffers were taken."""


class Staging:
    """An arena in shares. A batch larger than its share waits until it is alone there, and gets memory of its own."""

    def __init__(self, shares: Mapping[str, int] | None = None) -> None:
        shares = shares or SHARES
        self.arena = Arena(sum(shares.values()))
        self.queues = {name: LinkQueue.of(size_bytes) for name, size_bytes in shares.items()}
        self._scrubs = 0

    async def take(self, sizes: Sequence[int], flow: Flow, *, read: bool, wait: bool = True) -> Staged | None:
        """Return buffers, to `give` back, or None if there are none now and `wait` is off."""
        if not wait:
            return self.try_take(sizes, flow, read=read)
        queue = self._share(flow, read)
        return self._buffers(sizes, queue, await queue.enter(padded_bytes(sizes), flow))

    def try_take(self, sizes: Sequence[int], flow: Flow, *, read: bool) -> Staged | None:
        queue = self._share(flow, read)
        turn = queue.try_enter(padded_bytes(sizes), flow)
        return None if turn is None else self._buffers(sizes, queue, turn)

    async def scrub(self) -> None:
        """Clear the free buffers, and those that are in use when they come back."""
        self._scrubs += 1
        await self.arena.pages.scrub()

    def give(self, staged: Staged) -> None:
        if staged.buffers.keep is self.arena:
            if staged.scrubs != self._scrubs:
                zero([(start, round_up(length)) for runs in staged.buffers.runs for start, length in runs])
            self.arena.pages.give(merge(staged.buffers.runs))
        staged.queue.leave([staged.turn])

    def _share(self, flow: Flow, read: bool) -> LinkQueue:
        return self.queues["write" if not read else "read" if flow.size_bytes > SHORT_READ_BYTES else "short_read"]

    def _buffers(self, sizes: Sequence[int], queue: LinkQueue, turn: Permit) -> Staged | None:
        try:
            arena = self.arena if turn.size_bytes <= queue.link.window.widest_bytes else Arena(turn.size_bytes)
            return Staged(StagingBuffers(arena.pages.take_all(sizes), sizes, arena, True), queue, turn, self._scrubs)
        except Exception as error:
            queue.leave([turn])
            if isinstance(error, OSError):  # no memory for a batch of its own
                return None
            raise

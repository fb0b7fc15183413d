"""Making ranges of a store read as zeros, by deallocating them or by writing over them."""

from collections.abc import Iterator

import numpy as np

from kvtier.io.drive import Command
from kvtier.io.slices import Slices
from kvtier.memory.arena import Arena
from kvtier.memory.buffers import MEMORY, PAGE_BYTES, Run
from kvtier.runtime.waiting import wait_uninterrupted
from kvtier.tiers.ssd.log.payloads import SsdPayloads
from kvtier.transfer.flow import Flow, Priority

_BATCH_BYTES, _PIECE_BYTES, _BATCH_PIECES = 4 << 20, 1 << 20, 64
_MIN_FILE_DISCARD_BYTES = 1 << 20  # smaller holes would grow the file's extent tree beyond the room that it has


class Wiper:
    """Wipes ranges in the background. It writes zeros only over the pages that do not read as zeros already."""

    def __init__(self, payloads: SsdPayloads, segment_bytes: int, *, discards: bool, is_file: bool) -> None:
        """With `discards`, ranges are deallocated first. Only in a file are they then sure to read as zeros."""
        self.erased_bytes = self.batches = 0
        self._payloads, self._discards, self._is_file = payloads, discards, is_file
        self._flow = Flow(Priority.BACKGROUND, segment_bytes)

    async def wipe(self, ranges: list[Run]) -> bool:
        """Return whether the ranges are now durably zero."""
        left = await self._discard(ranges) if self._discards else ranges
        arena = Arena(2 * _BATCH_BYTES)
        for batch in _batches(left):
            if not await self._zero(batch, arena):
                return False
            self.batches += 1
        if is_durable := await self.sync():
            self.erased_bytes += sum(length for _, length in ranges)
        return is_durable

    async def sync(self) -> bool:
        return await self._payloads.sync()

    async def _discard(self, ranges: list[Run]) -> list[Run]:
        """Deallocate ranges. Return those that may still hold something."""
        min_bytes = _MIN_FILE_DISCARD_BYTES if self._is_file else 0
        if commands := [Command(offset, [], length) for offset, length in ranges if length >= min_bytes]:
            await wait_uninterrupted(self._payloads.drive.discard(commands))
        done = {command.offset for command in commands if command.complete and self._is_file}
        return [run for run in ranges if run[0] not in done]

    async def _zero(self, pieces: list[Run], arena: Arena) -> bool:
        """Read pieces into the arena's first half, and write over what they hold from its second, which is zeros."""
        payloads, reads, at = self._payloads, list[Command](), arena.address
        for offset, length in pieces:
            reads.append(Command(offset, [(at, length)], length))
            at += length
        await Slices(payloads.reads, payloads.drive.read, reads, arena, self._flow).wait()
        zeros = arena.address + _BATCH_BYTES
        writes = [Command(offset, [(zeros, length)], length) for read in reads for offset, length in _nonzero(read)]
        try:
            await Slices(payloads.writes, payloads.drive.write, writes, arena, self._flow).wait()
        finally:
            payloads.meter.count(sum(command.done_bytes for command in writes), 0)
            payloads.meter.note_errors(writes)
        return all(command.complete for command in writes)


def _nonzero(read: Command) -> list[Run]:
    """Return the pages that may hold something. The others may be holes, which a full disk has no room to fill."""
    address, length = read.runs[0]
    if not read.complete:
        return [(read.offset, length)]
    pages = np.frombuffer(MEMORY[address : address + length], np.uint64).reshape(length // PAGE_BYTES, -1)
    edges = np.flatnonzero(np.diff(pages.max(axis=1) > 0, prepend=False, append=False)) * PAGE_BYTES
    return [(read.offset + start, end - start) for start, end in edges.reshape(-1, 2).tolist()]


def _batches(ranges: list[Run]) -> Iterator[list[Run]]:
    batch: list[Run] = []
    batch_bytes = 0
    for offset, length in ranges:
        for start in range(offset, offset + length, _PIECE_BYTES):
            if batch_bytes + _PIECE_BYTES > _BATCH_BYTES or len(batch) == _BATCH_PIECES:
                yield batch
                batch, batch_bytes = [], 0
            batch.append((start, min(_PIECE_BYTES, offset + length - start)))
            batch_bytes += batch[-1][1]
    if batch:
        yield batch

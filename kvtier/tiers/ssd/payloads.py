"""Moving payloads between memory and the log: merged commands, with checksums beside them."""

import asyncio
import errno
import logging
import os
from collections.abc import Callable, Sequence

from kvtier.devices.drive import MAX_RUNS, Command, Drive
from kvtier.devices.gate import Gate
from kvtier.devices.memory import PAGE_BYTES, HostBuffers, Runs, merge, pair, round_up, zero
from kvtier.devices.slices import Slices
from kvtier.devices.waiting import outlast
from kvtier.devices.workers import Workers, stays_on_the_loop
from kvtier.errors import Faults, Reason
from kvtier.keys import Key
from kvtier.settings import TransferSettings
from kvtier.tiers.ssd.format import payload_checksums
from kvtier.tiers.ssd.index import Index
from kvtier.transfer.flow import Flow
from kvtier.transfer.link import Link
from kvtier.transfer.window import Window

COMMAND_BYTES = 2 << 20
WIDEST_BYTES = 32 << 20
NARROWEST_BYTES = 4 << 20

_REASONS = {0: Reason.DAMAGED, errno.ENOSPC: Reason.FULL, errno.EDQUOT: Reason.FULL}

log = logging.getLogger("kvtier")


class Payloads:
    def __init__(
        self, drive: Drive, index: Index, cpu: Workers, settings: TransferSettings, on_write: Callable[[int], None]
    ) -> None:
        window = Window(WIDEST_BYTES, narrowest_bytes=NARROWEST_BYTES, spare_bytes=NARROWEST_BYTES)
        self.reads = Gate(Link(window, settings.ssd_read_rate))
        self.writes = Gate(Link(window, settings.ssd_write_rate, yields_to=self.reads.link))
        self.commands = 0
        self._drive, self._index, self._cpu, self._on_write = drive, index, cpu, on_write
        self._reported: set[int] = set()

    async def write(
        self, keys: Sequence[Key], extents: Sequence[Runs], source: HostBuffers, flow: Flow
    ) -> tuple[list[int], Faults]:
        """Return each block's checksum, which is worked out while the drive writes."""
        padded = _padded(source)
        for runs, whole in zip(source.runs, padded, strict=True):
            if whole is not runs:  # the rest of the last page holds some earlier block, maybe another tenant's
                zero([(sum(runs[-1]), whole[-1][1] - runs[-1][1])])
        commands = self._plan(extents, padded, self.writes)
        slices = Slices(self.writes, self._drive.write, commands, source, flow)
        try:
            checksums = await self._checksums(keys, source, flow)
        finally:
            try:
                await slices.wait()
            finally:
                self._on_write(sum(command.done_bytes for command in commands))
        return checksums, self._faults(commands, extents)

    async def read(self, slots: Sequence[int], dest: HostBuffers, flow: Flow) -> Faults:
        """Read and verify pinned blocks. The buffer of one that fails is zeroed, as is that of one that has left."""
        index, faults = self._index, {}
        extents = [index.extents(slot) for slot in slots]
        sizes = list(map(index.blocks.size.__getitem__, slots))
        if not all(extents) or sizes != list(dest.sizes):
            faults = {p: Reason.MISS for p in range(len(slots)) if not extents[p] or sizes[p] != dest.sizes[p]}
        expected = list(map(index.checksum.__getitem__, slots))
        present = [position for position in range(len(slots)) if position not in faults]
        memory = _padded(dest.pick(present) if faults else dest)
        commands = self._plan([extents[p] for p in present], memory, self.reads)
        try:
            await Slices(self.reads, self._drive.read, commands, dest, flow).wait()
        except asyncio.CancelledError:
            if not dest.padded and any(command.done_bytes for command in commands):
                zero(merge(dest.runs))  # a caller's own memory never keeps bytes that were not verified
            raise
        faults = self._faults(commands, extents) | faults
        checksums = await self._checksums([index.blocks.table.key(slot) for slot in slots], dest, flow)
        if checksums != expected:
            faults = {p: Reason.DAMAGED for p in present if checksums[p] != expected[p]} | faults
        for position in faults:
            zero(dest.runs[position])
        return faults

    async def _checksums(self, keys: Sequence[Key], blocks: HostBuffers, flow: Flow) -> list[int]:
        if stays_on_the_loop(sum(blocks.sizes), flow.size_bytes):
            return payload_checksums(keys, blocks.runs)
        return await outlast(self._cpu.run(lambda: payload_checksums(keys, blocks.runs)))

    def _plan(self, extents: Sequence[Runs], memory: Sequence[Runs], gate: Gate) -> list[Command]:
        """Make one command of each stretch that is contiguous on the drive, however it lies in memory."""
        most_bytes = round_up(gate.link.slice_bytes(COMMAND_BYTES))
        commands: list[Command] = []
        command = Command(-1, [], 0)
        for offset, address, length in pair(merge(extents), merge(memory)):
            while length:
                if (
                    offset != command.offset + command.size_bytes
                    or command.size_bytes == most_bytes
                    or len(command.runs) == MAX_RUNS
                ):
                    commands.append(command := Command(offset, [], 0))
                step = min(length, most_bytes - command.size_bytes)
                command.runs.append((address, step))
                command.size_bytes += step
                offset, address, length = offset + step, address + step, length - step
        self.commands += len(commands)
        return commands

    def _faults(self, commands: list[Command], extents: Sequence[Runs]) -> Faults:
        """Blame each block that overlaps what a command left undone."""
        faults = {}
        for command in commands:
            if command.complete:
                continue
            if command.errno and command.errno not in self._reported:
                self._reported.add(command.errno)
                log.warning("An SSD command failed: %s. Further ones are only counted.", os.strerror(command.errno))
            start, end = command.offset + command.done_bytes, command.offset + command.size_bytes
            for position, runs in enumerate(extents):
                if any(offset < end and start < offset + length for offset, length in runs):
                    faults[position] = _REASONS.get(command.errno, Reason.IO_ERROR)
        return faults


def _padded(blocks: HostBuffers) -> Sequence[Runs]:
    """Stretch each block to the end of its last page."""
    return [
        (*runs[:-1], (runs[-1][0], runs[-1][1] + -size % PAGE_BYTES)) if size % PAGE_BYTES else runs
        for runs, size in zip(blocks.runs, blocks.sizes, strict=True)
    ]

"""Moving payloads between memory and the log: merged commands, with checksums beside them."""

import asyncio
import errno
from collections.abc import Callable, Sequence

from kvtier.columns import pick
from kvtier.devices.drive import MAX_RUNS, Command, Drive, cut_commands
from kvtier.devices.gate import Gate
from kvtier.devices.memory import PAGE_BYTES, HostBuffers, Runs, merge, padded_bytes, round_up, zero
from kvtier.devices.slices import Slices
from kvtier.devices.waiting import outlast
from kvtier.devices.workers import Workers, stays_on_the_loop
from kvtier.errors import Faults, Reason
from kvtier.keys import Key, fold_keys
from kvtier.settings import TransferSettings
from kvtier.tiers.ssd.checksums import payload_checksums
from kvtier.tiers.ssd.index import Index
from kvtier.tiers.ssd.meter import Meter
from kvtier.transfer.flow import Flow
from kvtier.transfer.link import Link
from kvtier.transfer.window import Window

COMMAND_BYTES = 2 << 20
WIDEST_BYTES = 32 << 20
NARROWEST_BYTES = 4 << 20

_REASONS = {errno.ENOSPC: Reason.FULL, errno.EDQUOT: Reason.FULL}


class Write:
    """A batch's commands, which go out a segment at a time. Checksums are worked out while the drive writes."""

    def __init__(
        self, payloads: "Payloads", keys: Sequence[Key], extents: Sequence[Runs], source: HostBuffers, flow: Flow
    ) -> None:
        padded = _padded(source)
        for runs, whole in zip(source.runs, padded, strict=True) if padded is not source.runs else ():
            if whole is not runs:  # the rest of the last page holds some earlier block, maybe another tenant's
                zero([(sum(runs[-1]), whole[-1][1] - runs[-1][1])])
        self.checksums: list[int] = []
        self._payloads, self._extents, self._source, self._flow = payloads, extents, source, flow
        self._seeds = fold_keys(keys)
        self._commands = payloads.plan(extents, padded, payloads.writes)

    async def send(self, chosen: Callable[[int], bool], hint: int, handle: int) -> None:
        """Write the commands whose offsets are `chosen`."""
        payloads = self._payloads
        commands = [command for command in self._commands if chosen(command.offset)]
        for command in commands:
            command.hint = hint
        slices = Slices(payloads.writes, payloads.drive.write, commands, self._source, self._flow)
        try:
            self.checksums = self.checksums or await payloads.checksums(self._seeds, self._source, self._flow)
        finally:
            try:
                await slices.wait()
            finally:
                payloads.meter.count(sum(command.done_bytes for command in commands), handle)
                payloads.meter.note_errors(commands)

    def faults(self) -> Faults:
        """What was not written, or never sent."""
        return _faults(self._commands, self._extents, Reason.IO_ERROR)


class Payloads:
    def __init__(
        self, drive: Drive, index: Index, cpu: Workers, settings: TransferSettings, meter: Meter, most_bytes: int | None
    ) -> None:
        """`most_bytes` is the drive's limit on a command. Keeping to it lets the parts of a large one run at once."""
        window = Window(WIDEST_BYTES, narrowest_bytes=NARROWEST_BYTES, spare_bytes=NARROWEST_BYTES)
        self.reads = Gate(Link(window, settings.ssd_read_rate))
        self.writes = Gate(Link(window, settings.ssd_write_rate, yields_to=self.reads.link))
        self.commands = 0
        self.drive, self.meter = drive, meter
        self._index, self._cpu, self._most_bytes = index, cpu, min(most_bytes or COMMAND_BYTES, COMMAND_BYTES)

    async def read(self, slots: Sequence[int], dest: HostBuffers, flow: Flow) -> Faults:
        """Read and verify pinned blocks. The buffer of one that fails is zeroed, as is that of one that has left."""
        index, faults = self._index, {}
        extents, sizes = index.extents(slots), index.blocks.sizes(slots)
        expected, present = pick(index.checksum, slots), list(range(len(slots)))
        if not all(extents) or sizes != list(dest.sizes):
            faults = {p: Reason.MISS for p in present if not extents[p] or sizes[p] != dest.sizes[p]}
            present = [position for position in present if position not in faults]
            commands = self.plan([extents[p] for p in present], _padded(dest.pick(present)), self.reads)
        else:
            commands = self.plan(extents, _padded(dest), self.reads)
        try:
            await Slices(self.reads, self.drive.read, commands, dest, flow).wait()
        except asyncio.CancelledError:
            if not dest.padded and any(command.done_bytes for command in commands):
                zero(merge(dest.runs))  # a caller's own memory never keeps bytes that were not verified
            raise
        self.meter.note_errors(commands)
        faults = _faults(commands, extents, Reason.DAMAGED) | faults
        checksums = await self.checksums(index.blocks.table.folded(slots), dest, flow)
        if checksums != expected:
            faults = {p: Reason.DAMAGED for p in present if checksums[p] != expected[p]} | faults
        for position in faults:
            zero(dest.runs[position])
        return faults

    async def read_again(self, slots: Sequence[int], dest: HostBuffers, flow: Flow, faults: Faults) -> Faults:
        """Give the blocks that failed a second read. Return those that fail it too.

        They go one at a time, or the kernel would merge them, and one bad sector would fail them all again.
        """
        again = {position: await self.read([slots[position]], dest.pick([position]), flow) for position in faults}
        return {position: failed[0] for position, failed in again.items() if failed}

    async def checksums(self, seeds: Sequence[int], blocks: HostBuffers, flow: Flow) -> list[int]:
        if stays_on_the_loop(sum(blocks.sizes), flow.size_bytes):
            return payload_checksums(seeds, blocks.runs)
        return await outlast(self._cpu.run(lambda: payload_checksums(seeds, blocks.runs)))

    def plan(self, extents: Sequence[Runs], memory: Sequence[Runs], gate: Gate) -> list[Command]:
        most_bytes = round_up(gate.link.slice_bytes(self._most_bytes))
        commands = [Command(*command) for command in cut_commands(extents, memory, most_bytes, MAX_RUNS)]
        self.commands += len(commands)
        return commands


def _faults(commands: list[Command], extents: Sequence[Runs], if_cut_short: Reason) -> Faults:
    """Blame each block that overlaps what a command left undone."""
    faults = {}
    for command in commands:
        if command.complete:
            continue
        reason = _REASONS.get(command.errno, Reason.IO_ERROR) if command.errno else if_cut_short
        start, end = command.offset + command.done_bytes, command.offset + command.size_bytes
        for position, runs in enumerate(extents):
            if any(offset < end and start < offset + length for offset, length in runs):
                faults[position] = reason
    return faults


def _padded(blocks: HostBuffers) -> Sequence[Runs]:
    """Stretch each block to the end of its last page."""
    if padded_bytes(blocks.sizes) == sum(blocks.sizes):
        return blocks.runs
    return [
        (*runs[:-1], (runs[-1][0], runs[-1][1] + -size % PAGE_BYTES)) if size % PAGE_BYTES else runs
        for runs, size in zip(blocks.runs, blocks.sizes, strict=True)
    ]

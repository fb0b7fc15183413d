"""Moving payloads between memory and the log, in merged commands, with their checksums.

A read of whole blocks verifies each, and zeroes the buffer of one that fails, so no caller ever sees unverified bytes.
"""

import asyncio
import errno
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate

from kvtier.columns import fill, pick
from kvtier.errors import Faults, Reason
from kvtier.io.drive import Command, cut_commands
from kvtier.io.health import MonitoredDrive
from kvtier.io.slices import Slices
from kvtier.keys import Key
from kvtier.memory.buffers import (
    MEMORY,
    PAGE_BYTES,
    HostBuffers,
    Runs,
    leading_runs,
    merge,
    padded_sizes,
    round_up,
    zero,
)
from kvtier.memory.relay import Places
from kvtier.runtime import clock
from kvtier.runtime.libc import MAX_RUNS
from kvtier.runtime.link_queue import LinkQueue
from kvtier.runtime.waiting import wait_uninterrupted
from kvtier.runtime.workers import stays_on_the_loop
from kvtier.settings import TransferSettings
from kvtier.tiers.base import IssuedRead, Links
from kvtier.tiers.codec.batches import Codec, Encoding, stored_part
from kvtier.tiers.ssd.index.extents import ExtentMap
from kvtier.tiers.ssd.store.meter import WriteMeter
from kvtier.transfer.flow import Flow
from kvtier.transfer.link import Link
from kvtier.transfer.window import InFlightWindow

WIDEST_BYTES = 64 << 20
NARROWEST_BYTES = 4 << 20

_MIN_COMMAND_BYTES = 2 << 20
_COMMANDS_PER_WINDOW = 8
# Two commands, so that the drive has one while the next is issued.
_MIN_TAPERED_BYTES = 2 * WIDEST_BYTES // _COMMANDS_PER_WINDOW

_REASONS = {errno.ENOSPC: Reason.FULL, errno.EDQUOT: Reason.FULL}


def drive_links(settings: TransferSettings) -> Links:
    """Return the queues of a drive's reads and writes. They share one window, and writes give way to reads."""
    window = InFlightWindow(WIDEST_BYTES, narrowest_bytes=NARROWEST_BYTES, spare_bytes=NARROWEST_BYTES)
    reads = LinkQueue(Link(window, settings.ssd_read_rate))
    return Links(reads, LinkQueue(Link(window, settings.ssd_write_rate, yields_to=reads.link)))


class PayloadWrite:
    """The commands of one batch, sent a segment at a time. Checksums are computed while the drive writes."""

    def __init__(
        self, payloads: "SsdPayloads", keys: Sequence[Key], places: Sequence[Runs], source: HostBuffers, flow: Flow
    ) -> None:
        padded = _padded(source)
        for runs, whole in zip(source.runs, padded, strict=True) if padded is not source.runs else ():
            if whole is not runs:  # the rest of the last page holds bytes of an earlier block, maybe another tenant's
                zero([(sum(runs[-1]), whole[-1][1] - runs[-1][1])])
        self.checksums: list[int] = []
        self._payloads, self._keys, self._source, self._flow = payloads, keys, source, flow
        self._commands = payloads.plan(places, padded, payloads.writes)

    async def send(self, chosen: Callable[[int], bool], hint: int, handle: int) -> None:
        """Write the commands whose offsets are `chosen`."""
        payloads = self._payloads
        commands = [command for command in self._commands if chosen(command.offset)]
        for command in commands:
            command.hint = hint
        slices = Slices(payloads.writes, payloads.drive.write, commands, self._source, self._flow)
        try:
            self.checksums = self.checksums or await payloads.codec.checksums(self._keys, self._source, self._flow)
        finally:
            try:
                await slices.wait()
            finally:
                payloads.meter.count(sum(command.done_bytes for command in commands), handle)
                payloads.meter.note_errors(commands)

    def faults(self) -> Faults:
        """Return the blocks whose commands failed or were never sent."""
        return _faults(self._commands, self._source.sizes, Reason.IO_ERROR)


class SsdPayloads:
    """Reads payloads, and cuts the commands for reads and writes to a size that suits their queue."""

    def __init__(
        self,
        drive: MonitoredDrive,
        extents: ExtentMap,
        codec: Codec,
        links: Links,
        meter: WriteMeter,
        max_bytes: int | None,
    ) -> None:
        """`max_bytes` is the drive's limit on a command. Keeping to it lets the parts of a large one run at once."""
        self.reads, self.writes = links
        self.commands = 0
        self.drive, self.meter, self.codec = drive, meter, codec
        self._extents, self._max_bytes = extents, max_bytes or WIDEST_BYTES

    async def read(self, slots: Sequence[int], dest: HostBuffers, flow: Flow, *, as_stored: bool = False) -> Faults:
        """Read, verify and restore pinned blocks, or leave them `as_stored`. One that fails or has left is zeroed."""
        extents, blocks, asked = self._extents, self._extents.blocks, dest
        sizes = blocks.stored_sizes(slots) if as_stored else blocks.sizes(slots)
        placed, present = extents.placed(slots), list(range(len(slots)))
        if not all(placed) or sizes != list(dest.sizes):
            present = [position for position in present if placed[position] and sizes[position] == dest.sizes[position]]
            slots, dest = [slots[position] for position in present], dest.pick(present)
        encoding = Encoding(pick(extents.checksum, slots), [0] * len(slots)) if as_stored else self._encoding(slots)
        stored = stored_part(dest, encoding.savings)
        commands = self.plan([extents.runs_of(slots)], _padded(stored), self.reads)
        flow.found_bytes += sum(asked.sizes)
        try:
            await Slices(self.reads, self.drive.read, commands, dest, flow, _tapered(commands, flow)).wait()
            self.meter.note_errors(commands)
            if failed := _faults(commands, stored.sizes, Reason.DAMAGED):
                dest = dest.cut(0, len(slots))  # which withdraws an offer of delivery
            names = partial(map, blocks.table.original_key, slots)
            damaged: list[int] = []
            if len(failed) < len(slots):
                damaged = await self.codec.decode(blocks.table.folded(slots), names, encoding, dest, flow)
        except (asyncio.CancelledError, Exception):
            if not dest.padded and any(command.done_bytes for command in commands):
                zero(merge(dest.runs))  # a caller's own memory never keeps bytes that were not verified
            raise
        if not (damaged or failed) and dest is asked:
            return {}
        failed = dict.fromkeys(damaged, Reason.DAMAGED) | failed
        faults: Faults = dict.fromkeys(range(len(asked.sizes)), Reason.MISS)
        for at, position in enumerate(present):
            if at in failed:
                # The index does not follow a removed block, which may have been moved or erased since.
                if slots[at] not in extents.blocks.table.hidden:
                    faults[position] = failed[at]
            else:
                del faults[position]
        for position in faults:
            zero(asked.runs[position])
        return faults

    def issue_read(self, slots: list[int], room: HostBuffers, flow: Flow) -> IssuedRead | None:
        """Give the drive a read of placed, pinned blocks as one move, if the link lets that start at once."""
        # A lone read of a few MiB ends sooner on the loop. Several at once are better off on the threads.
        is_alone = not self.reads.link.in_flight_bytes
        if not (stays_on_the_loop(sum(room.sizes), flow.size_bytes) or (is_alone and self.codec.is_native)):
            return None
        extents, table, encoding = self._extents, self._extents.blocks.table, self._encoding(slots)
        places, memory = extents.runs_of(slots), _padded(stored_part(room, encoding.savings))
        size_bytes = sum([length for _, length in places])
        if self.reads.link.slice_bytes(size_bytes) < size_bytes or not (turn := self.reads.try_enter(size_bytes, flow)):
            return None
        try:
            ended = self.drive.read(commands := self.plan([places], memory, self.reads), room)
        except BaseException:
            self.reads.leave([turn])
            raise
        ended.add_done_callback(lambda _: self.reads.leave([turn]))

        def copy_out(onward: Places) -> bool:
            if sum([command.done_bytes for command in commands]) < size_bytes:
                self.meter.note_errors(commands)
                return False
            names = map(table.original_key, slots)
            if is_intact := self.codec.decode_at_once(table.folded(slots), names, encoding, room, onward):
                fill(extents.unchecked, slots, 0)
            return is_intact

        return IssuedRead(ended, copy_out)

    async def read_again(
        self, slots: Sequence[int], dest: HostBuffers, flow: Flow, faults: Faults, *, as_stored: bool = False
    ) -> Faults:
        """Read the blocks that failed once more. Return those that fail again.

        They are read one at a time. The kernel would merge them otherwise, and one bad sector would fail them all.
        """
        again: Faults = {}
        for position in faults:
            if failed := await self.read([slots[position]], dest.pick([position]), flow, as_stored=as_stored):
                again[position] = failed[0]
        # If the drive has gone out of service, the blocks may be intact when it comes back, so they only miss.
        return again if self.drive.in_service else dict.fromkeys(again, Reason.MISS)

    async def read_headers(self, keys: Sequence[Key], dest: HostBuffers, flow: Flow) -> dict[Key, bytes]:
        """Return the unverified start of each block that is placed, by way of buffers that all have that size."""
        extents, size_bytes = self._extents, dest.sizes[0]
        slots = extents.blocks.table.find_all(keys)
        placed = {key: slot for key, slot in zip(keys, slots, strict=True) if extents.offset_of(slot)}
        seals = [extents.seals[slot] for slot in placed.values()] if extents.seals else []
        places = [leading_runs(extents.runs_of([slot]), size_bytes) for slot in placed.values()]
        dest = dest.cut(0, len(placed))
        commands = self.plan(places, dest.runs, self.reads)
        await Slices(self.reads, self.drive.read, commands, dest, flow).wait()
        self.meter.note_errors(commands)
        failed, headers = _faults(commands, dest.sizes, Reason.DAMAGED), {}
        for at, key in enumerate(placed):
            if at not in failed:
                header = b"".join(MEMORY[start : start + length] for start, length in dest.runs[at])
                headers[key] = self.codec.decrypt_start(key, seals[at], header) if seals else header
        return headers

    async def sync(self) -> bool:
        """Make all finished writes durable. Return whether that worked."""
        return await wait_uninterrupted(self.drive.sync()) == 0

    async def discard(self, command: Command) -> None:
        await wait_uninterrupted(self.drive.discard([command]))
        self.meter.note_errors([command])

    def plan(self, places: Sequence[Runs], memory: Sequence[Runs], queue: LinkQueue) -> list[Command]:
        """Cut a transfer into commands. Each costs the loop about 50 µs, so they are large unless others wait."""
        share_bytes = max(queue.link.window.width_bytes(clock.now_s()) // _COMMANDS_PER_WINDOW, _MIN_COMMAND_BYTES)
        if queue is self.writes and self.reads.link.in_flight_bytes:
            share_bytes = _MIN_COMMAND_BYTES
        max_bytes = round_up(queue.link.slice_bytes(min(share_bytes, self._max_bytes)))
        commands = [Command(*command) for command in cut_commands(places, memory, max_bytes, MAX_RUNS)]
        self.commands += len(commands)
        return commands

    def _encoding(self, slots: Sequence[int]) -> Encoding:
        extents = self._extents
        seals = b"".join([extents.seals[slot] for slot in slots]) if extents.seals else b""
        return Encoding(pick(extents.checksum, slots), pick(extents.blocks.saving, slots), seals)


def _tapered(commands: list[Command], flow: Flow) -> Iterator[float]:
    """Yield each command's bound on the bytes in flight: twice what its get will read after it.

    Some drives, virtual ones above all, report all their commands at once. A get would then be left with a whole window
    to check, while the drive had nothing more to do for it.
    """
    later_bytes = flow.size_bytes - flow.found_bytes if flow.tapers else math.inf
    later_bytes += sum([command.size_bytes for command in commands])
    for command in commands:
        later_bytes -= command.size_bytes
        yield max(2 * later_bytes, _MIN_TAPERED_BYTES)


def _faults(commands: list[Command], sizes: Sequence[int], if_cut_short: Reason) -> Faults:
    """Blame each block that overlaps what a command left undone. The commands cover the blocks in order."""
    if all(command.complete for command in commands):
        return {}
    faults: Faults = {}
    ends, start = list(accumulate(padded_sizes(sizes))), 0
    for command in commands:
        if not command.complete:
            reason = _REASONS.get(command.errno, Reason.IO_ERROR) if command.errno else if_cut_short
            first, last = bisect_right(ends, start + command.done_bytes), bisect_left(ends, start + command.size_bytes)
            faults |= dict.fromkeys(range(first, last + 1), reason)
        start += command.size_bytes
    return faults


def _padded(blocks: HostBuffers) -> Sequence[Runs]:
    """Return each block's memory, extended to the end of its last page."""
    if padded_sizes(blocks.sizes) is blocks.sizes:
        return blocks.runs
    return [
        (*runs[:-1], (runs[-1][0], runs[-1][1] + -size % PAGE_BYTES)) if size % PAGE_BYTES else runs
        for runs, size in zip(blocks.runs, blocks.sizes, strict=True)
    ]

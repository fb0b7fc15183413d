"""Appending blocks: each stream fills one open segment after another."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from kvtier.devices.drive import Drive
from kvtier.devices.memory import PAGE_BYTES, HostBuffers, Run, round_up
from kvtier.devices.waiting import outlast
from kvtier.errors import Faults, Reason
from kvtier.tiers.ssd.format import Record
from kvtier.tiers.ssd.leases import Leases
from kvtier.tiers.ssd.payloads import Payloads
from kvtier.tiers.ssd.segment import OpenSegment, Store
from kvtier.transfer.link import Priority

IDLE_S = 1.0
"""A stream that has not written for this long gives its segment back, so any number of writers can share."""


@dataclass(slots=True)
class _Stream:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    open: OpenSegment | None = None
    leasing: asyncio.Task[None] | None = None
    idle: asyncio.TimerHandle | None = None


class Log:
    def __init__(self, store: Store, drive: Drive, payloads: Payloads, clean: Callable[[], Awaitable[bool]]) -> None:
        self._store, self._drive, self._payloads = store, drive, payloads
        self._leases = Leases(store, clean)
        self._streams: dict[int, _Stream] = {}
        self._segments: dict[int, OpenSegment] = {}  # those that may have records on their way

    async def append(
        self,
        stream: int,
        slots: Sequence[int],
        records: Sequence[Record],
        source: HostBuffers,
        priority: Priority,
        still_wanted: Callable[[int], bool] | None = None,
    ) -> Faults:
        """Write blocks, then point the index at them and queue their records. `records` lack only the place."""
        used: dict[int, OpenSegment] = {}
        try:
            extents = await self._allocate(stream, source.sizes, used)
            count = len(extents)
            if not all([await segment.begun() for segment in used.values()]):
                return dict.fromkeys(range(len(slots)), Reason.IO_ERROR)
            keys = [record.key for record in records[:count]]
            checksums, faults = await self._payloads.write(keys, extents, source.cut(0, count), priority)
            for position, runs in enumerate(extents):
                if position not in faults and (still_wanted is None or still_wanted(position)):
                    self._record(slots[position], records[position], checksums[position], runs, used)
            return faults | dict.fromkeys(range(count, len(slots)), Reason.FULL)
        finally:
            for segment in used.values():
                segment.let_go()

    async def sync(self) -> bool:
        """Write the records that are queued now, and make all that was written durable."""
        for _ in range(2):  # the write in flight, then the one that was queued behind it
            if committing := [s.committing for s in self._segments.values() if s.committing]:
                await asyncio.wait(committing)
        return not await outlast(self._drive.sync())

    def close(self) -> None:
        for stream in self._streams.values():
            self._retire(stream)

    async def _allocate(self, number: int, sizes: Sequence[int], used: dict[int, OpenSegment]) -> list[list[Run]]:
        """Return the extents of the leading blocks for which there is room, and hold their segments."""
        stream = self._streams.get(number) or self._streams.setdefault(number, _Stream())
        blocks: list[list[Run]] = []
        async with stream.turn:
            for size_bytes in sizes:
                left_bytes, extents = round_up(size_bytes), []
                while left_bytes:
                    if stream.open is None or not stream.open.has_room:
                        # In a task of its own: a caller's cancel must not stop a lease half way.
                        stream.leasing = stream.leasing or self._store.tasks.spawn(self._lease(number, stream))
                        await asyncio.shield(stream.leasing)
                        if stream.open is None:
                            return blocks
                    if stream.open.segment.number not in used:
                        used[stream.open.segment.number] = stream.open
                        stream.open.hold()
                    extents.append(stream.open.take(left_bytes))
                    left_bytes -= extents[-1][1]
                blocks.append(extents)
            self._watch(stream)
        return blocks

    async def _lease(self, number: int, stream: _Stream) -> None:
        try:
            self._retire(stream)
            stream.open = await self._leases.acquire(number)
        finally:
            stream.leasing = None
        if stream.open is not None:
            self._segments = {n: s for n, s in self._segments.items() if n in self._store.locks.held}
            self._segments[stream.open.segment.number] = stream.open
            self._watch(stream)

    def _watch(self, stream: _Stream) -> None:
        if stream.idle is not None:
            stream.idle.cancel()
        stream.idle = asyncio.get_running_loop().call_later(IDLE_S, self._retire, stream)

    def _retire(self, stream: _Stream) -> None:
        if stream.idle is not None:
            stream.idle.cancel()
        if stream.open is not None:
            stream.open.let_go()
        stream.open = stream.idle = None

    def _record(
        self, slot: int, record: Record, checksum: int, extents: list[Run], used: dict[int, OpenSegment]
    ) -> None:
        index = self._store.index
        index.place(slot, extents, checksum, record.written_ns)
        copy = int.from_bytes(os.urandom(4)) if len(extents) > 1 else 0
        block_page = 0
        for offset, length in extents:
            target = used[index.segment_at(offset).number]
            placed = record._replace(
                lease=target.segment.lease,
                stream=target.segment.stream,
                checksum=checksum,
                block_page=block_page,
                pages=length // PAGE_BYTES,
                segment_page=(offset - target.data_offset) // PAGE_BYTES,
                copy=copy,
            )
            target.append(slot, placed)
            block_page += placed.pages

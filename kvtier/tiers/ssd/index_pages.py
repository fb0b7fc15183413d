"""Reading and writing a segment's index pages."""

import asyncio
from collections.abc import AsyncIterator, Callable

from kvtier import native
from kvtier.devices.drive import Command, Drive
from kvtier.devices.memory import PAGE_BYTES, aligned
from kvtier.devices.waiting import outlast
from kvtier.tiers.ssd.format import MAX_BLOCK_BYTES, Superblock
from kvtier.tiers.ssd.meter import Meter
from kvtier.tiers.ssd.records import RECORD_BYTES, RECORDS_PER_PAGE, Lease, Records, index_image

_FIRST_READ_PAGES, _MOST_READ_PAGES = 4, 128
_RECORDS_A_TURN = 1024 if native.MODULE else 256  # taking them in costs the event loop a millisecond or two
_END_PAGES = 2  # so many pages without a record end the index. One may just be damaged


class IndexPages:
    def __init__(
        self, drive: Drive, layout: Superblock, meter: Meter, hint: Callable[[int], int] = lambda _: 0
    ) -> None:
        """Index pages do not queue behind payloads, but are counted all the same. `hint` is for a segment's."""
        self._drive, self._layout, self._meter, self._hint = drive, layout, meter, hint

    async def lease(self, segment: int) -> Lease:
        if not (found := await self._records(segment, 0, _END_PAGES)):
            return Lease()
        pages = found.positions // RECORDS_PER_PAGE
        found = found.pick(pages == pages[0])
        return Lease(*max(zip(*(found[field].tolist() for field in ("lease", "stream", "handle")), strict=True)))

    async def scan(self, segment: int, lease: int, start: int = 0) -> AsyncIterator[Records]:
        """Yield the lease's records, a few pages at a time, from position `start` on."""
        page = last_page = start // RECORDS_PER_PAGE
        count = _FIRST_READ_PAGES
        while page < self._layout.index_pages and page <= last_page + _END_PAGES:
            found = await self._records(segment, page, count)
            if found := found.pick((found["lease"] == lease) & (found.positions >= start)):
                last_page = int(found.positions[-1]) // RECORDS_PER_PAGE
                for first in range(0, len(found), _RECORDS_A_TURN):
                    if first:
                        await asyncio.sleep(0)
                    yield found.pick(slice(first, first + _RECORDS_A_TURN))
            page, count = page + count, min(2 * count, _MOST_READ_PAGES)

    async def scan_all(self) -> AsyncIterator[tuple[int, Lease, Records]]:
        """Yield the same for each segment that has been written, with its number and its lease."""
        for segment in range(self._layout.segments):
            if (lease := await self.lease(segment)).number:
                async for found in self.scan(segment, lease.number):
                    yield segment, lease, found

    async def tail(self, segment: int, end: int) -> list[bytes]:
        """Return the encoded records that share a page with position `end`, and come before it."""
        page, count = divmod(end, RECORDS_PER_PAGE)
        raw = await self._read(segment, page, 1)
        return [raw[at * RECORD_BYTES : (at + 1) * RECORD_BYTES] for at in range(count)]

    async def write(self, segment: int, page: int, encoded: list[bytes]) -> bool:
        image = index_image(encoded)
        buffer = aligned(len(image))
        buffer[:] = image
        self._meter.count_index(len(image))
        command = self._command(segment, page, buffer)
        command.hint = self._hint(segment)
        await outlast(self._drive.write([command], buffer))
        self._meter.note_errors([command])
        return command.complete

    async def _records(self, segment: int, page: int, count: int) -> Records:
        found = Records.decode(await self._read(segment, page, count), page, self._layout.record_seed(segment))
        inside = found.numbers("segment_page") + found["pages"] <= self._layout.segment_bytes // PAGE_BYTES
        return found.pick(inside & (found["size_bytes"] <= MAX_BLOCK_BYTES))

    async def _read(self, segment: int, page: int, count: int) -> bytes:
        """What cannot be read comes back as zeros, which is no record."""
        buffer = aligned(min(count, self._layout.index_pages - page) * PAGE_BYTES)
        command = self._command(segment, page, buffer)
        await outlast(self._drive.read([command], buffer))
        self._meter.note_errors([command])
        return bytes(buffer)

    def _command(self, segment: int, page: int, buffer: memoryview) -> Command:
        return Command.over(self._layout.index_offset(segment) + page * PAGE_BYTES, buffer)

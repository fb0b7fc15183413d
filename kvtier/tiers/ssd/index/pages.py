"""Reading and writing a segment's index pages."""

import asyncio
from collections.abc import AsyncIterator, Callable

from kvtier import native
from kvtier.io.drive import Command, Drive
from kvtier.limits import MAX_BLOCK_BYTES
from kvtier.memory.buffers import PAGE_BYTES, aligned, round_up
from kvtier.runtime.clock import LATEST_NS
from kvtier.runtime.shutdown import hidden_generator
from kvtier.runtime.waiting import wait_uninterrupted
from kvtier.tiers.ssd.format.records import RECORD_BYTES, RECORDS_PER_PAGE, Lease, Records, index_image
from kvtier.tiers.ssd.format.superblock import Superblock
from kvtier.tiers.ssd.store.meter import WriteMeter

_FIRST_READ_PAGES, _MAX_READ_PAGES = 4, 128
_RECORDS_PER_YIELD = 1024 if native.MODULE else 256  # indexing so many blocks the event loop for a millisecond or two
_TRIES = 2
_END_PAGES = 2  # the index ends at so many pages without a record. A single one may just be damaged


def lease_of(found: Records) -> Lease:
    """Return a segment's lease, given the records from its first page on."""
    if not found or (pages := found.positions // RECORDS_PER_PAGE)[0] >= _END_PAGES:
        return Lease()
    found = found.pick(pages == pages[0])
    return Lease(*max(zip(*(found[field].tolist() for field in ("lease", "stream", "handle")), strict=True)))


class IndexPages:
    """The index pages of all segments. Their commands bypass the payloads' queues, but their writes are metered."""

    def __init__(
        self, drive: Drive, layout: Superblock, meter: WriteMeter, hint: Callable[[int], int] = lambda _: 0
    ) -> None:
        """`hint` gives the placement hint for the index pages of a segment."""
        self.doubtful: set[int] = set()
        """Segments that may hold more than was read: a read failed, or their first pages have bytes but no lease."""
        self._drive, self._layout, self._meter, self._hint = drive, layout, meter, hint

    async def lease(self, segment: int) -> Lease:
        raw, _ = await self._read(segment, 0, _END_PAGES)
        if not (lease := lease_of(self.decode(segment, raw, 0))).number and raw != bytes(len(raw)):
            self.doubtful.add(segment)
        return lease

    @hidden_generator
    async def scan(self, segment: int, lease: int, start: int = 0) -> AsyncIterator[Records]:
        """Yield the lease's records, a few pages at a time, from position `start` on."""
        page = last_page = start // RECORDS_PER_PAGE
        count = _FIRST_READ_PAGES
        while page < self._layout.index_pages and page <= last_page + _END_PAGES:
            found = await self._records(segment, page, count)
            if found := found.pick((found["lease"] == lease) & (found.positions >= start)):
                last_page = int(found.positions[-1]) // RECORDS_PER_PAGE
                for first in range(0, len(found), _RECORDS_PER_YIELD):
                    if first:
                        await asyncio.sleep(0)
                    yield found.pick(slice(first, first + _RECORDS_PER_YIELD))
            page, count = page + count, min(2 * count, _MAX_READ_PAGES)

    async def scan_all(self) -> AsyncIterator[tuple[int, Lease, Records]]:
        """Yield the records of every segment that has been written, with the segment's number and its lease."""
        for segment in range(self._layout.segments):
            if (lease := await self.lease(segment)).number:
                async for found in self.scan(segment, lease.number):
                    yield segment, lease, found

    async def tail(self, segment: int, end: int) -> list[bytes] | None:
        """Return the encoded records before position `end` in the same page, or None if the page cannot be read."""
        page, count = divmod(end, RECORDS_PER_PAGE)
        raw, whole = await self._read(segment, page, 1)
        return [raw[at * RECORD_BYTES : (at + 1) * RECORD_BYTES] for at in range(count)] if whole else None

    async def image(self, segment: int) -> bytes | None:
        """Return the pages that hold anything, of whichever lease, or None if one cannot be read."""
        image, count, end = b"", _FIRST_READ_PAGES, bytes(_END_PAGES * PAGE_BYTES)
        while len(image) < self._layout.index_pages * PAGE_BYTES and not image.endswith(end):
            raw, whole = await self._read(segment, len(image) // PAGE_BYTES, count)
            if not whole:
                return None
            image, count = image + raw, min(2 * count, _MAX_READ_PAGES)
        return image[: round_up(len(image.rstrip(b"\0")))]

    def decode(self, segment: int, raw: bytes, page: int) -> Records:
        """Return the records in these pages that are intact and plausible."""
        found = Records.decode(raw, page, self._layout.record_seed(segment))
        inside = found.numbers("segment_page") + found["pages"] <= self._layout.segment_bytes // PAGE_BYTES
        if found.savings().any():
            inside &= (found.savings() == 0) | (found.stored_sizes() < found["size_bytes"])
        return found.pick(inside & (found["size_bytes"] <= MAX_BLOCK_BYTES) & (found["born_ns"] <= LATEST_NS))

    async def write(self, segment: int, page: int, encoded: list[bytes]) -> bool:
        image = index_image(encoded)
        buffer = aligned(len(image))
        buffer[:] = image
        self._meter.count_index(len(image))
        command = self._command(segment, page, buffer)
        command.hint = self._hint(segment)
        await wait_uninterrupted(self._drive.write([command], buffer))
        self._meter.note_errors([command])
        return command.complete

    async def _records(self, segment: int, page: int, count: int) -> Records:
        return self.decode(segment, (await self._read(segment, page, count))[0], page)

    async def _read(self, segment: int, page: int, count: int) -> tuple[bytes, bool]:
        """Return pages, and whether the drive could read them all. Unread pages are zeros, and so hold no record."""
        buffer = aligned(min(count, self._layout.index_pages - page) * PAGE_BYTES)
        for _ in range(_TRIES):
            await wait_uninterrupted(self._drive.read([command := self._command(segment, page, buffer)], buffer))
            self._meter.note_errors([command])
            if not command.errno:
                break
        else:
            self.doubtful.add(segment)
        return bytes(buffer), not command.errno

    def _command(self, segment: int, page: int, buffer: memoryview) -> Command:
        return Command.over(self._layout.index_offset(segment) + page * PAGE_BYTES, buffer)

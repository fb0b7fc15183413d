"""Reading and writing a segment's index pages."""

from collections.abc import AsyncIterator, Callable

from kvtier.devices.drive import Command, Drive
from kvtier.devices.memory import PAGE_BYTES, aligned
from kvtier.devices.waiting import outlast
from kvtier.tiers.ssd.format import RECORD_BYTES, RECORDS_PER_PAGE, Lease, Record, Superblock, index_image
from kvtier.tiers.ssd.meter import Meter

_FIRST_READ_PAGES = 4
_MOST_READ_PAGES = 8  # about a millisecond of the event loop's time, once the records are taken in
_END_PAGES = 2  # so many pages without a record end the index. One may just be damaged


class IndexPages:
    def __init__(
        self, drive: Drive, layout: Superblock, meter: Meter, hint: Callable[[int], int] = lambda _: 0
    ) -> None:
        """Index pages do not queue behind payloads, but are counted all the same. `hint` is for a segment's."""
        self._drive, self._layout, self._meter, self._hint = drive, layout, meter, hint

    async def lease(self, segment: int) -> Lease:
        records = self._layout.decode_records(segment, await self._read(segment, 0, _END_PAGES))
        for start in range(0, len(records), RECORDS_PER_PAGE):
            if leases := [(r.lease, r.stream, r.handle) for r in records[start : start + RECORDS_PER_PAGE] if r]:
                return Lease(*max(leases))
        return Lease()

    async def scan(self, segment: int, lease: int, start: int = 0) -> AsyncIterator[dict[int, Record]]:
        """Yield the lease's records by position, a few pages at a time, from position `start` on."""
        page = last_page = start // RECORDS_PER_PAGE
        count = _FIRST_READ_PAGES
        while page < self._layout.index_pages and page <= last_page + _END_PAGES:
            records = self._layout.decode_records(segment, await self._read(segment, page, count))
            positions = enumerate(records, page * RECORDS_PER_PAGE)
            if found := {at: r for at, r in positions if r and r.lease == lease and at >= start}:
                last_page = max(found) // RECORDS_PER_PAGE
                yield found
            page, count = page + count, _MOST_READ_PAGES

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

    async def _read(self, segment: int, page: int, count: int) -> bytes:
        """What cannot be read comes back as zeros, which is no record."""
        buffer = aligned(min(count, self._layout.index_pages - page) * PAGE_BYTES)
        command = self._command(segment, page, buffer)
        await outlast(self._drive.read([command], buffer))
        self._meter.note_errors([command])
        return bytes(buffer)

    def _command(self, segment: int, page: int, buffer: memoryview) -> Command:
        return Command.over(self._layout.index_offset(segment) + page * PAGE_BYTES, buffer)

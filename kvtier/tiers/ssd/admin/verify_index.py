"""Finding damage in a segment's index.

A lease's records lie one after the other from the start, and the rest of their last page is zeros. Later pages may
hold anything: an earlier lease's records or, on a device, whatever a discard left.
"""

from collections.abc import Iterator

from kvtier.memory.buffers import PAGE_BYTES
from kvtier.tiers.ssd.admin.verify_reader import StoreReader
from kvtier.tiers.ssd.admin.verify_report import Damage
from kvtier.tiers.ssd.format.records import RECORD_BYTES, RECORDS_PER_PAGE, Records
from kvtier.tiers.ssd.index.pages import IndexPages

_READ_PAGES = 128

Flaws = set[tuple[Damage, int, int]]
"""Each flaw is a kind of damage, a lease, and the position of a record or the number of a page."""


async def index_flaws(reader: StoreReader, pages: IndexPages, segment: int, *, on_device: bool) -> Flaws:
    """Return the flaws that one read of a segment's index shows. A write that is in flight may look like one."""
    unreadable: list[int] = []
    lease, positions, emptied = 0, set[int](), set[bool]()
    for found in _intact(reader, segment, unreadable):
        if (newest := int(found["lease"].max())) > lease:
            lease, positions, emptied = newest, set(), set()
        positions.update((found := found.pick(found["lease"] == lease)).positions.tolist())
        if extents := found.extents():
            emptied.add(reader.is_emptied(extents))
    flaws = {(Damage.UNREADABLE_INDEX, 0, page) for page in unreadable}
    if emptied == {True}:
        return flaws

    # A record is lost unless a cache would reach it when it opens the store.
    reached: set[int] = set()
    if lease and (await pages.lease(segment)).number == lease:
        async for found in pages.scan(segment, lease):
            reached.update(found.positions.tolist())
    end = max(positions, default=-1) + 1
    lost = set(range(end)) - reached | _garbage_at_end(reader, segment, lease, end, on_device)
    return flaws | {(Damage.RECORDS, lease, position) for position in lost}


def _intact(reader: StoreReader, segment: int, unreadable: list[int]) -> Iterator[Records]:
    layout, offset = reader.layout, reader.layout.index_offset(segment)
    for first in range(0, layout.index_pages, _READ_PAGES):
        numbers = range(first, min(first + _READ_PAGES, layout.index_pages))
        if (raw := reader.read(offset + first * PAGE_BYTES, len(numbers) * PAGE_BYTES)) is None:
            each = {page: reader.read(offset + page * PAGE_BYTES, PAGE_BYTES) for page in numbers}
            unreadable += [page for page, content in each.items() if content is None]
            raw = b"".join(content or bytes(PAGE_BYTES) for content in each.values())
        if raw != bytes(len(raw)) and (found := Records.decode(raw, first, layout.record_seed(segment))):
            yield found


def _garbage_at_end(reader: StoreReader, segment: int, lease: int, end: int, on_device: bool) -> set[int]:
    """Return the positions from `end` to the end of its page that hold something other than a record or zeros."""
    layout, (page, first) = reader.layout, divmod(end, RECORDS_PER_PAGE)
    if page >= layout.index_pages:
        return set()
    raw = reader.read(layout.index_offset(segment) + page * PAGE_BYTES, PAGE_BYTES) or bytes(PAGE_BYTES)
    if on_device and not first and not (lease and lease.to_bytes(8, "little") in raw):
        return set()  # nothing shows that the page was ever written
    rows = [row for row in range(first, RECORDS_PER_PAGE) if any(raw[row * RECORD_BYTES : (row + 1) * RECORD_BYTES])]
    intact = Records.decode(raw, page, layout.record_seed(segment)).positions.tolist()
    return {page * RECORDS_PER_PAGE + row for row in rows}.difference(intact)

"""Checking every live payload against its checksum, while writers may be replacing or erasing any of them.

A first pass reads ahead, and so may see stale bytes. A block that fails it is reported only if it fails a fresh read,
no later copy has replaced it, and its records are still valid after that. This is sound because a process that removes
a payload either invalidates its records first, or holds the segment's erase lock until they are gone.
"""

from collections.abc import AsyncIterator, Container
from typing import NamedTuple

from xxhash import xxh3_64

from kvtier.keys import Key, fold_keys
from kvtier.memory.buffers import PAGE_BYTES, round_up
from kvtier.tiers.ssd.admin.verify_reader import StoreReader
from kvtier.tiers.ssd.admin.verify_report import Damage, DamageReport
from kvtier.tiers.ssd.format.records import MOVES, Record, is_later
from kvtier.tiers.ssd.index.pages import IndexPages

_MAX_SUSPECTS = 1 << 16  # judging each batch of suspects costs a pass over the index


class _Extent(NamedTuple):
    """An extent's record, and where in the store that record is."""

    segment: int
    position: int
    record: Record
    ahead_to: int
    """The offset at which the payloads of the records around this one end."""


_Copy = list[_Extent]


async def check_payloads(reader: StoreReader, pages: IndexPages, report: DamageReport) -> None:
    suspects: list[tuple[_Copy, Damage]] = []
    async for copy in _copies(reader, pages):
        report.checked_blocks += 1
        report.checked_bytes += copy[0].record.stored_bytes
        if _fault(reader, copy, ahead=True) and (fault := _fault(reader, copy, ahead=False)):
            suspects.append((copy, fault))
        if len(suspects) == _MAX_SUSPECTS:
            await _judge(reader, pages, suspects, report)
            suspects = []
    if suspects:
        await _judge(reader, pages, suspects, report)


async def _copies(reader: StoreReader, pages: IndexPages, keys: Container[Key] | None = None) -> AsyncIterator[_Copy]:
    """Yield each copy of a block of which all extents are live."""
    partial: dict[tuple[Key, int], _Copy] = {}  # only a block at a segment's edge is split
    async for segment, _, found in pages.scan_all():
        found = reader.live(found)
        if keys is not None:
            found = found.pick([row for row, key in enumerate(found["key"].tolist()) if key in keys])
        ahead_to = reader.layout.data_offset(segment) + found.end_bytes()
        for position, record in zip(found.positions.tolist(), found.each(), strict=True):
            extent, whole_pages = (
                _Extent(segment, position, record, ahead_to),
                round_up(record.stored_bytes) // PAGE_BYTES,
            )
            if record.pages == whole_pages:
                yield [extent]
                continue
            (copy := partial.setdefault((record.key, record.copy), [])).append(extent)
            if sum(part.record.pages for part in copy) == whole_pages:
                yield sorted(partial.pop((record.key, record.copy)), key=lambda part: part.record.block_page)


def _fault(reader: StoreReader, copy: _Copy, *, ahead: bool) -> Damage | None:
    first = copy[0].record
    checksum, left_bytes = xxh3_64(seed=fold_keys([first.key])[0]), first.stored_bytes
    for segment, _, record, ahead_to in copy:
        offset = reader.layout.data_offset(segment) + record.segment_page * PAGE_BYTES
        for piece in reader.stream(offset, min(record.pages * PAGE_BYTES, left_bytes), ahead_to * ahead):
            checksum.update(piece)
            left_bytes -= len(piece)
    if left_bytes:
        return Damage.UNREADABLE_PAYLOADS
    return None if checksum.intdigest() == first.checksum else Damage.PAYLOADS


async def _judge(
    reader: StoreReader, pages: IndexPages, suspects: list[tuple[_Copy, Damage]], report: DamageReport
) -> None:
    latest = {copy[0].record.key: copy for copy, _ in suspects}
    async for copy in _copies(reader, pages, latest):
        if _replaces(copy[0], latest[copy[0].record.key][0]):
            latest[copy[0].record.key] = copy
    reader.load_rules()
    by_segment: dict[int, list[_Extent]] = {}
    for copy, _ in suspects:
        for extent in copy:
            by_segment.setdefault(extent.segment, []).append(extent)
    still_valid: set[_Extent] = set()
    for segment, extents in by_segment.items():
        if reader.is_being_erased(segment):
            continue
        expected = {(extent.position, extent.record): extent for extent in extents}
        async for found in pages.scan(segment, (await pages.lease(segment)).number):
            found = reader.live(found)
            still_valid.update(
                filter(None, map(expected.get, zip(found.positions.tolist(), found.each(), strict=True)))
            )
    for copy, fault in suspects:
        if still_valid.issuperset(copy) and not _replaces(latest[copy[0].record.key][0], copy[0]):
            report.add(fault, copy[0].segment)


def _replaces(extent: _Extent, other: _Extent) -> bool:
    """Whether a cache would prefer one copy to the `other`: by the later put, the later move, the later write."""
    ours, theirs = extent.record, other.record
    if ours.born_ns != theirs.born_ns:
        return ours.born_ns > theirs.born_ns
    if (ours.copy - theirs.copy) % MOVES:
        return is_later(ours.copy, theirs.copy)
    return (ours.lease, extent.segment, extent.position) > (theirs.lease, other.segment, other.position)

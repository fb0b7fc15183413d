"""Finding another process's copies of blocks that are pending here, among the records that were set aside."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvtier.keys import Key
from kvtier.memory.buffers import PAGE_BYTES, Run, Runs, round_up
from kvtier.tiers.ssd.format.records import Record, Records
from kvtier.tiers.ssd.index.extents import ExtentMap, Segment


class Copy(NamedTuple):
    """A whole copy of a block: one of its records, and its extents."""

    record: Record
    runs: Runs


def identity(record: Record) -> tuple[Key, int, int, int]:
    """Return what the records of one copy have in common."""
    return record.key, record.born_ns, record.copy, record.checksum


def whole_copies(extents: ExtentMap, found: Iterable[tuple[Segment, Records]], slots: Sequence[int]) -> dict[int, Copy]:
    """Return by slot the copies that have all their extents, and the block's own size, owner and place in its chain."""
    blocks, copies = extents.blocks, dict[int, Copy]()
    wanted = dict(zip(map(blocks.table.key, slots), slots, strict=True))
    parts: dict[object, dict[int, Run]] = defaultdict(dict)
    for segment, records in found:
        start = extents.layout.data_offset(segment.number)
        for record in records.pick([row for row, key in enumerate(records["key"].tolist()) if key in wanted]).each():
            slot, own = wanted[record.key], parts[identity(record)]
            own[record.block_page] = start + record.segment_page * PAGE_BYTES, record.pages * PAGE_BYTES
            said = record.size_bytes, record.namespace + record.tenant, record.root, record.parent
            known = blocks.size[slot], blocks.tags.scope_at(slot), blocks.tags.root_at(slot), blocks.parent_key(slot)
            if said == known and (runs := joined(own, record.stored_bytes)):
                copies[slot] = Copy(record, runs)
    return copies


def joined(parts: dict[int, Run], size_bytes: int) -> Runs:
    """Given a copy's extents by their first page in the block, return them in order, or none if one is missing."""
    runs, page = [], 0
    while page in parts:
        runs.append(parts[page])
        page += parts[page][1] // PAGE_BYTES
    return runs if page * PAGE_BYTES == round_up(size_bytes) else ()

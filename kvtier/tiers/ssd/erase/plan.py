"""What has to be erased in a segment, worked out from its index pages. No I/O."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvtier.memory.buffers import PAGE_BYTES, Run
from kvtier.tiers.ssd.format.records import RECORD_BYTES, RECORDS_PER_PAGE, Records, index_image, tombstone
from kvtier.tiers.ssd.format.superblock import Superblock


class ErasePlan(NamedTuple):
    """The writes that erase one segment."""

    ranges: list[Run]
    """The store's bytes to erase: purged and expired payloads, and pages without a record that may not be clean."""
    first_page: int
    rows: list[bytes]
    """The records to write to the index from `first_page` on, once the ranges are erased."""

    @classmethod
    def of(cls, layout: Superblock, number: int, image: bytes, kept: Records, gone: Records, is_clean: bool) -> Self:
        """`kept` and `gone` are the lease's records in `image`, which is empty if the segment was never written."""
        pages = layout.segment_bytes // PAGE_BYTES if image else 0
        erased = _taken(gone, pages) if is_clean else _taken(gone, pages) | ~_taken(kept, pages)
        edges = np.flatnonzero(np.diff(erased, prepend=False, append=False))
        starts, stops = (edges.reshape(-1, 2).T * PAGE_BYTES + layout.data_offset(number)).tolist()

        rows = [bytes(RECORD_BYTES)] * (len(image) // PAGE_BYTES * RECORDS_PER_PAGE)
        tombstones = [tombstone(record, layout.record_seed(number)) for record in gone.each()]
        for position, row in zip([*kept.positions, *gone.positions], kept.encoded() + tombstones, strict=True):
            rows[position] = row
        old, new = (np.frombuffer(raw, f"V{PAGE_BYTES}") for raw in (image, index_image(rows)))
        changed = np.flatnonzero(old != new).tolist()
        first, stop = (changed[0], changed[-1] + 1) if changed else (0, 0)
        ranges = [(start, end - start) for start, end in zip(starts, stops, strict=True)]
        return cls(ranges, first, rows[first * RECORDS_PER_PAGE : stop * RECORDS_PER_PAGE])


def _taken(found: Records, pages: int) -> NDArray[np.bool_]:
    starts = found.numbers("segment_page")
    steps = np.zeros(pages + 1, np.int32)
    np.add.at(steps, starts, 1)
    np.add.at(steps, starts + found["pages"], -1)
    taken: NDArray[np.bool_] = np.cumsum(steps)[:pages] > 0
    return taken

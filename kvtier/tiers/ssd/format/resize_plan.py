"""The geometry of a store at another capacity. No I/O."""

from dataclasses import replace

from kvtier.memory.buffers import PAGE_BYTES, round_up
from kvtier.settings.units import GIB
from kvtier.tiers.ssd.format.superblock import (
    BOARD_ENTRY_BYTES,
    DEVICE_BOARD_OFFSET,
    MAX_SMALL_SEGMENTS,
    Superblock,
    board_size_bytes,
    filesystem_bytes,
)

_MANY_SEGMENTS = 1024  # beyond this, larger segments are better: each lease takes time for every segment


def max_on_device_bytes(layout: Superblock) -> int:
    """Return how far a store on a device can grow in place. Its board lies before the segments, and cannot grow."""
    segments = (layout.header_bytes - DEVICE_BOARD_OFFSET - PAGE_BYTES) // BOARD_ENTRY_BYTES - 1  # a page for the uses
    if layout.segment_bytes < GIB:
        segments = min(segments, MAX_SMALL_SEGMENTS)
    return layout.index_offset(max(segments, layout.segments) + 1) - 1


def same_segments_on_device(layout: Superblock, capacity_bytes: int) -> Superblock:
    """Return the layout with more or fewer segments of the same size, and everything else where it is."""
    return _with_segments(layout, capacity_bytes, capacity_bytes)


def same_segments_in_file(layout: Superblock, capacity_bytes: int) -> Superblock:
    """Return the layout with more or fewer segments of the same size, and room for the board and the filesystem."""
    board_bytes = round_up(board_size_bytes(capacity_bytes // layout.stride_bytes))
    return _with_segments(layout, capacity_bytes, capacity_bytes - board_bytes - filesystem_bytes(capacity_bytes))


def reshaped(layout: Superblock, fresh: Superblock) -> Superblock:
    """Return a `fresh` geometry with the old store's identity, to which its key, rules and ledger are tied."""
    identity = "store_id", "created_ns", "features", "key_check", "version"
    return replace(fresh, **{name: getattr(layout, name) for name in identity})


def needs_copy(old: Superblock, extended: Superblock, fresh: Superblock) -> bool:
    """Whether growing a store means copying it into larger segments.

    That is so if it would have more small segments than the format allows, or if it would have very many and its blocks
    are sure to fit in the larger ones.
    """
    if extended.segments > MAX_SMALL_SEGMENTS and old.segment_bytes < GIB:
        return True
    by_records = (fresh.records_per_segment - 1) // (old.records_per_segment - 1)
    each = min(fresh.segment_bytes // old.segment_bytes, by_records)
    return extended.segments > _MANY_SEGMENTS and each > 1 and 4 * old.segments <= each * fresh.segments


def is_better_copied(in_place: Superblock, fresh: Superblock) -> bool:
    """Whether a store that shrinks should get smaller segments. With few segments, less of a store can be used."""
    return 4 * in_place.segments < 3 * fresh.segments


def _with_segments(layout: Superblock, capacity_bytes: int, room_bytes: int) -> Superblock:
    segments = (room_bytes - layout.header_bytes) // layout.stride_bytes
    segments = (max if capacity_bytes >= layout.capacity_bytes else min)(segments, layout.segments)
    return replace(layout, capacity_bytes=capacity_bytes, segments=segments)

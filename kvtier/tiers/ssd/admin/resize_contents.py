"""What a resize does to a store's segments: erase them, or copy them into larger ones. Everything here blocks."""

import asyncio
import io
import os
import stat
from contextlib import closing
from dataclasses import replace

from kvtier.errors import KVTierError
from kvtier.io import block
from kvtier.io.drive import Command
from kvtier.io.threads import ThreadDrive
from kvtier.memory.buffers import PAGE_BYTES
from kvtier.policy.purge.rules import EVERYTHING
from kvtier.runtime.libc import fallocate
from kvtier.settings.units import exact_size
from kvtier.tiers.ssd.format.records import Entry, Lease, Record, RecordWriter, index_image
from kvtier.tiers.ssd.format.rule_pages import decode_rules, encode_rules, latest, max_rules
from kvtier.tiers.ssd.format.superblock import RECLAIM_STREAM, RULES_BYTES, RULES_OFFSETS, Superblock
from kvtier.tiers.ssd.index.pages import IndexPages
from kvtier.tiers.ssd.store import header
from kvtier.tiers.ssd.store.meter import WriteMeter

_PIECE_BYTES = 4 << 20
_PUNCH_HOLE = 0x3  # with KEEP_SIZE


def empty(fd: int, layout: Superblock) -> None:
    """Zero all but the header. A purge of everything is recorded first, so that all blocks vanish in one step."""
    copies = [decode_rules(layout, os.pread(fd, RULES_BYTES, offset)) for offset in RULES_OFFSETS]
    if (found := latest(copies)) is not None:  # a store without rules does not open, so it needs no purge
        # A number is skipped, since a damaged copy may have held a rule that some records name.
        rules = replace(found.rules, epoch=found.rules.epoch + 1).with_rules([EVERYTHING], max_rules(layout.version))
        purged = found._replace(sequence=found.sequence + 2, rules=rules)
        # The newest copy is written last, so that a power cut never tears the only good one.
        for offset, _ in sorted(zip(RULES_OFFSETS, copies, strict=True), key=lambda copy: copy[1] is found):
            write_all(fd, encode_rules(layout, purged), offset)
            os.fsync(fd)
    clear(fd, header.FIXED_BYTES, layout.file_bytes)


def copy_header(fd: int, source_fd: int) -> None:
    """Give a file of zeros a store's rules and ledger. The caller replaces the superblocks."""
    write_all(fd, os.pread(source_fd, header.FIXED_BYTES, 0), 0)


def copy_into(fd: int, new: Superblock, source: io.FileIO, old: Superblock) -> None:
    """Copy all of a store's segments into a file of zeros, which has larger ones."""
    meter = WriteMeter()
    with closing(ThreadDrive(source)) as drive:
        asyncio.run(_copy_segments(fd, new, source.fileno(), old, IndexPages(drive, old, meter)))
    if errors := meter.stats()["drive_errors"]:
        raise KVTierError(
            f"The store's index cannot be read ({', '.join(errors)}), so a copy would lose blocks. It was left as it "
            "is. `kvtier store verify` tells more."
        )


async def _copy_segments(fd: int, new: Superblock, source_fd: int, old: Superblock, pages: IndexPages) -> None:
    """Copy the segments oldest first, so that of two copies of a block the same one wins as before."""
    leases = [((await pages.lease(segment)).number, segment) for segment in range(old.segments)]
    target, used_bytes, encoded = -1, 0, list[bytes]()
    for number, segment in sorted(pair for pair in leases if pair[0]):
        if not (parts := [extents async for found in pages.scan(segment, number) if (extents := found.extents())]):
            continue
        count, end_bytes = sum(map(len, parts)), max(found.end_bytes() for found in parts)
        if not encoded or used_bytes + end_bytes > new.segment_bytes or len(encoded) + count > new.records_per_segment:
            if encoded:
                write_all(fd, index_image(encoded), new.index_offset(target))
            if (target := target + 1) == new.segments:
                raise KVTierError(
                    f"At {exact_size(new.capacity_bytes)} the store needs larger segments, and its blocks do not fit "
                    "in those. Ask for a larger capacity. It was left as it is."
                )
            writer = RecordWriter(new.record_seed(target), 0, Lease(number, RECLAIM_STREAM))
            used_bytes, encoded = 0, writer.lease()
        for found in parts:
            encoded += writer.extents(_moved(record, used_bytes) for record in found.each())
        for start in range(0, end_bytes, _PIECE_BYTES):
            piece = os.pread(source_fd, min(_PIECE_BYTES, end_bytes - start), old.data_offset(segment) + start)
            write_all(fd, piece, new.data_offset(target) + used_bytes + start)
        used_bytes += end_bytes
    if encoded:
        write_all(fd, index_image(encoded), new.index_offset(target))


def _moved(record: Record, by_bytes: int) -> Entry:
    extent = by_bytes + record.segment_page * PAGE_BYTES, record.pages * PAGE_BYTES
    return record.description(), record.checksum, extent, record.block_page, record.copy


def clear(fd: int, start: int, end: int) -> None:
    """Zero a range for good: by punching a hole if possible, and else by a discard and then writes where needed."""
    if not _punch(fd, start, end - start):
        _overwrite(fd, start, end)
    os.fsync(fd)
    header.uncache(fd, end)


def _overwrite(fd: int, start: int, end: int) -> None:
    if stat.S_ISBLK(os.fstat(fd).st_mode):
        block.discard(fd, [Command(start, [], end - start)])
    for offset in range(start, end, _PIECE_BYTES):
        piece = os.pread(fd, min(_PIECE_BYTES, end - offset), offset)
        if piece != (zeros := bytes(len(piece))):
            write_all(fd, zeros, offset)


def _punch(fd: int, offset: int, size_bytes: int) -> bool:
    return not fallocate(fd, _PUNCH_HOLE, offset, size_bytes)


def write_all(fd: int, content: bytes | memoryview, offset: int) -> None:
    done_bytes = 0
    while done_bytes < len(content):
        done_bytes += os.pwrite(fd, content[done_bytes:], offset + done_bytes)

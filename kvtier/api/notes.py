"""Putting headers in front of a caller's buffers, for a `BlockCache` with `note_bytes`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kvtier.engine.block_headers import HeaderFormat
from kvtier.engine.calls.args import CallArgs
from kvtier.engine.listing import ListingFeed
from kvtier.errors import KVTierError
from kvtier.keys import Key
from kvtier.limits import MAX_BLOCK_BYTES, MAX_NOTE_BYTES, length, whole_number
from kvtier.memory.buffers import MEMORY, PAGE_BYTES, HostBuffers, round_up
from kvtier.memory.pieces import Pieces
from kvtier.settings import Settings


@dataclass(frozen=True, slots=True)
class PutHeaders:
    """The keys of a put's batch, and the packed description that each of its blocks gets."""

    keys: Sequence[Key]
    descriptions: Sequence[bytes]

    @contextmanager
    def offered_to(self, feeds: Sequence[ListingFeed]) -> Iterator[None]:
        with ExitStack() as stack:
            for feed in feeds:
                stack.enter_context(feed.putting(self.keys, self.descriptions))
            yield


def checked_note_bytes(note_bytes: int | None, settings: Settings) -> int | None:
    if note_bytes is None:
        return None
    if (size_bytes := whole_number(note_bytes, "note_bytes")) > MAX_NOTE_BYTES:
        raise KVTierError(f"note_bytes is {size_bytes:,}, more than the limit of {MAX_NOTE_BYTES:,}.")
    if settings.hbm is not None:
        raise KVTierError("note_bytes cannot go with an HBM tier, whose pages are used in place. Leave hbm out.")
    return size_bytes


def checked_notes(notes: Any, count: int) -> list[bytes]:
    if notes is None:
        return [b""] * count
    if not isinstance(notes, list | tuple) or not all(isinstance(note, bytes | bytearray) for note in notes):
        raise KVTierError("notes must be a list of bytes objects, with one for each key.")
    if length(notes) != count:
        raise KVTierError(f"There are {count} keys but {length(notes)} notes. Each key needs one.")
    return list(map(bytes, notes))


def with_headers(args: CallArgs, headers: HeaderFormat, put: PutHeaders | None = None) -> CallArgs:
    """Give each block whole pages in front, so that zero copy still works. A put's are filled in."""
    blocks, size_bytes = args.buffers, headers.size_bytes
    assert blocks is not None
    if max(blocks.sizes, default=0) + size_bytes > MAX_BLOCK_BYTES:
        raise KVTierError(f"A block and its {size_bytes:,} bytes for a note must together be at most 1 GiB.")
    room = np.zeros(len(blocks.sizes) * size_bytes + PAGE_BYTES, np.uint8)
    starts = range(first := round_up(room.ctypes.data), first + len(blocks.sizes) * size_bytes, size_bytes)
    for start, key, packed in zip(starts, put.keys, put.descriptions, strict=True) if put else ():
        header = headers.header(key, packed)
        MEMORY[start : start + len(header)] = header
    sizes, keep = [size_bytes + own for own in blocks.sizes], (room, blocks)
    if isinstance(blocks, Pieces):
        vectors = np.array([(start, size_bytes) for start in starts], np.int64).reshape(-1, 1, 2)
        return replace(args, buffers=Pieces(np.concatenate([vectors, blocks.vectors], axis=1), sizes, keep))
    if not isinstance(blocks, HostBuffers):  # they are on a GPU
        from kvtier.memory.composite import Joined  # imports torch

        own = HostBuffers([[(start, size_bytes)] for start in starts], [size_bytes] * len(starts), room)
        return replace(args, buffers=Joined([own, blocks]))
    runs = [((start, size_bytes), *own) for start, own in zip(starts, blocks.runs, strict=True)]
    return replace(args, buffers=HostBuffers(runs, sizes, keep))

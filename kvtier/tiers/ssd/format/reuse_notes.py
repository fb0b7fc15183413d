"""The bytes of a drive's notes on reuse. They name blocks by their places, so they hold nothing of any key."""

import struct
import zlib
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier.memory.buffers import round_up
from kvtier.tiers.ssd.format.superblock import NOTES_LOCK, Superblock

TIP = np.dtype([("offset", "<u8"), ("lease", "<u8"), ("idle_bytes", "<u8")])
"""The last block of a chain that was used again: its place, its segment's lease, and what was stored since its use."""
MAX_TIPS = 1 << 14

_HEAD = struct.Struct("<II")  # the sizes of the compressed tips and of the compressed lessons
_CHECKSUM_BYTES = 8
_MAX_LESSONS_BYTES = 4 << 20


class ReuseNotes(NamedTuple):
    """What a process has learned of the blocks on one drive."""

    tips: NDArray[np.void]
    """The most recently used first."""
    lessons: bytes
    """What the eviction policy has learned, in its own form."""

    def encode(self, layout: Superblock, room_bytes: int) -> bytes:
        """If the room is short, leave out the lessons, and then the oldest tips."""
        lessons, count = zlib.compress(self.lessons, 1), MAX_TIPS
        lessons = lessons if 2 * len(lessons) <= room_bytes else zlib.compress(b"")
        while True:
            tips = zlib.compress(self.tips[:count].tobytes(), 1)
            body = _HEAD.pack(len(tips), len(lessons)) + tips + lessons
            if (size_bytes := round_up(len(body) + _CHECKSUM_BYTES)) <= room_bytes:
                return layout.seal(body, size_bytes, NOTES_LOCK)
            count = min(count, len(self.tips)) * 3 // 4


def decode(layout: Superblock, pages: bytes) -> ReuseNotes | None:
    """Return None for notes that were never written, or are torn or damaged."""
    tips_bytes, lessons_bytes = _HEAD.unpack_from(pages)
    size_bytes = round_up(_HEAD.size + tips_bytes + lessons_bytes + _CHECKSUM_BYTES)
    if size_bytes <= len(pages) and layout.is_sealed(pages[:size_bytes], size_bytes, NOTES_LOCK):
        with suppress(zlib.error, ValueError):
            tips = zlib.decompressobj().decompress(pages[_HEAD.size :], MAX_TIPS * TIP.itemsize)
            lessons = zlib.decompressobj().decompress(pages[_HEAD.size + tips_bytes :], _MAX_LESSONS_BYTES)
            return ReuseNotes(np.frombuffer(tips, TIP), lessons)
    return None

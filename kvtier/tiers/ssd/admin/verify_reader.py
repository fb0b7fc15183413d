"""Reading a store for `kvtier store verify`, through buffers of a fixed size. Everything here blocks."""

import io
import os
from collections.abc import Iterator

from kvtier.index.tags import CENTISECOND_NS
from kvtier.memory.buffers import aligned, round_up
from kvtier.policy.purge.rules import EVERYTHING
from kvtier.runtime.clock import AgeClock
from kvtier.tiers.ssd.format.records import Records
from kvtier.tiers.ssd.format.rule_pages import RulePages, decode_rules, latest
from kvtier.tiers.ssd.format.superblock import RULES_BYTES, RULES_OFFSETS, USERS_LOCK, Superblock
from kvtier.tiers.ssd.sharing.erase_lock import erasing_lock
from kvtier.tiers.ssd.sharing.locks import is_locked_elsewhere
from kvtier.tiers.ssd.sharing.retention import branches_since, on_branches, purged_by_digest

_WINDOW_BYTES = 4 << 20


class StoreReader:
    """Reads a store that may be in use, and tells by its purge rules which records are still valid."""

    def __init__(self, file: io.FileIO, layout: Superblock) -> None:
        self.layout, self._file = layout, file
        self._pages, self._ages = RulePages(), AgeClock()
        self._window, self._start, self._end = aligned(_WINDOW_BYTES), 0, 0

    @property
    def is_in_use(self) -> bool:
        return is_locked_elsewhere(self._file, USERS_LOCK)

    def read(self, offset: int, size_bytes: int) -> bytes | None:
        """Return these pages as they are now, with zeros for what lies beyond the end, or None if the drive fails."""
        buffer = aligned(size_bytes)
        return None if self._fill(buffer, offset) is None else bytes(buffer)

    def stream(self, offset: int, size_bytes: int, ahead_to: int = 0) -> Iterator[memoryview]:
        """Yield a range in pieces, or only its start if the rest cannot be read.

        With `ahead_to`, this reads ahead up to that offset and reuses earlier reads, so the bytes may be stale.
        """
        end = offset + size_bytes
        while offset < end:
            if not (ahead_to and self._start <= offset < self._end):
                read_bytes = min(round_up(max(end, ahead_to)) - offset, _WINDOW_BYTES)
                self._start, self._end = offset, offset + (self._fill(self._window[:read_bytes], offset) or 0)
                if self._end < min(end, offset + read_bytes):
                    self._end = self._start
                    return
            piece = self._window[offset - self._start : min(end, self._end) - self._start]
            offset += len(piece)
            yield piece

    def load_rules(self) -> int:
        """Read the latest purge rules. Return how many of their copies are intact."""
        copies = [decode_rules(self.layout, self.read(offset, RULES_BYTES) or b"") for offset in RULES_OFFSETS]
        self._pages = latest([self._pages, *copies]) or self._pages
        self._pages.advance(self._ages)
        return len(copies) - copies.count(None)

    def live(self, found: Records) -> Records:
        """Return the extents that a cache would serve. The payloads of the others may have been erased."""
        found, rules = found.extents(), self._pages.rules
        lives_ns = found.numbers("ttl_cs") * CENTISECOND_NS
        expired = (lives_ns > 0) & (found.numbers("born_ns") + lives_ns <= self._ages.now_ns())
        return found.pick(
            ~(purged_by_digest(found, rules) | on_branches(found, branches_since(rules, rules.erased), None) | expired)
        )

    def is_emptied(self, found: Records) -> bool:
        """Whether these are extents from before the whole store was purged, as a resize does before it erases."""
        return bool(found) and bool((found["purge_epoch"] < self._pages.rules.numbers.get(EVERYTHING, 0)).all())

    def is_being_erased(self, segment: int) -> bool:
        return is_locked_elsewhere(self._file, erasing_lock(segment))

    def _fill(self, buffer: memoryview, offset: int) -> int | None:
        try:
            return os.preadv(self._file.fileno(), [buffer], offset)
        except OSError:
            return None

"""The ring of uses, by which a hit in one process counts for eviction in all.

It follows the board's tokens, in the page cache: a count of all entries so far, and then the latest entries. They are
only hints. One that is torn, lost or left from an earlier boot names no block or the wrong one, so the ring has no
checksums and needs no recovery. A reader that falls a whole ring behind misses the oldest.
"""

import asyncio
import fcntl
import os
import struct
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from kvtier.policy.uses import BlockUse
from kvtier.runtime import clock
from kvtier.runtime.workers import Workers
from kvtier.tiers.ssd.format.superblock import USES_LOCK
from kvtier.tiers.ssd.sharing.board import ChangeBoard
from kvtier.tiers.ssd.sharing.locks import set_range

_ENTRY = struct.Struct("<Q4sHH")  # fingerprint, author, blocks, 1 for a hit
_COUNT = struct.Struct("<Q8x")
# A post wakes a thread. After a burst of posts, the uses of each interval go out together.
_BURST, _INTERVAL_S = 16, 0.005
_LOCK_TRIES, _LOCK_POLL_S = 20, 0.001


class UseRing:
    """Posts this process's uses, and reads those of the others."""

    def __init__(self, board: ChangeBoard) -> None:
        self._board, self._author = board, os.urandom(4)
        self._entries = max(board.uses_bytes // _ENTRY.size - 1, 0)
        self._seen = self._count() if self._entries else 0
        self._unposted: deque[BlockUse] = deque(maxlen=self._entries)
        self._writer = Workers("uses", 1)  # a buffered write can wait for the filesystem's journal
        self._due_s = 0.0  # when the posts so far would have ended, at one in each interval
        self._timer: asyncio.TimerHandle | None = None
        self._lock_tries = _LOCK_TRIES
        self._is_closed = False

    def post(self, uses: Iterable[BlockUse]) -> None:
        self._unposted.extend(uses)
        if self._timer is None and self._unposted and not self._is_closed:
            self._due_s = max(self._due_s, now_s := clock.now_s()) + _INTERVAL_S
            if (wait_s := self._due_s - now_s - _BURST * _INTERVAL_S) > 0:
                self._timer = asyncio.get_running_loop().call_later(wait_s, self._start_writing)
            else:
                self._start_writing()

    def read(self) -> list[BlockUse]:
        """Return the others' uses since the last read. One that several ranks have made counts once."""
        if not self._entries or (count := self._count()) == self._seen:
            return []
        first, self._seen = max(min(self._seen, count), count - self._entries), count
        raw = b"".join(self._board.read_uses(offset, size_bytes) for offset, size_bytes in self._spans(first, count))
        theirs = (entry for entry in _ENTRY.iter_unpack(raw) if entry[1] != self._author and entry[2])
        return list(
            dict.fromkeys(BlockUse(fingerprint, blocks, bool(is_hit)) for fingerprint, _, blocks, is_hit in theirs)
        )

    async def wipe(self) -> bool:
        """Zero the entries, since they have parts of keys. Return whether that worked."""
        self._unposted.clear()
        size_bytes = self._entries * _ENTRY.size
        with suppress(OSError):
            if self._board.read_uses(_COUNT.size, size_bytes) != bytes(size_bytes):
                await self._writer.run_uninterrupted(self._board.write_uses, _COUNT.size, bytes(size_bytes))
            return True
        return False

    def close(self, *, idle: bool) -> None:
        """Post what is left. Call it before the board is closed."""
        if self._timer is not None:
            self._timer.cancel()
            self._start_writing()
        self._is_closed = True
        self._writer.shutdown(wait=idle)

    def _start_writing(self) -> None:
        self._timer = None
        self._writer.submit(self._write)

    def _write(self) -> None:
        """On the thread. If a stuck process has the lock, go on without it: a race costs only a few entries."""
        if not self._unposted:
            return
        file, is_locked = self._board.file, False
        for tried in range(self._lock_tries):
            if tried:
                time.sleep(_LOCK_POLL_S)
            if is_locked := set_range(file, fcntl.F_WRLCK, USES_LOCK, USES_LOCK + 1):
                break
        self._lock_tries = _LOCK_TRIES if is_locked else 1
        try:
            with suppress(OSError, IndexError):  # a wipe may empty the queue meanwhile
                self._append([self._unposted.popleft() for _ in range(len(self._unposted))])
        finally:
            set_range(file, fcntl.F_UNLCK, USES_LOCK, USES_LOCK + 1)

    def _append(self, uses: list[BlockUse]) -> None:
        uses, first = list(dict.fromkeys(uses)), self._count()
        raw = b"".join(_ENTRY.pack(fingerprint, self._author, blocks, is_hit) for fingerprint, blocks, is_hit in uses)
        for offset, size_bytes in self._spans(first, first + len(uses)):
            self._board.write_uses(offset, raw[:size_bytes])
            raw = raw[size_bytes:]
        self._board.write_uses(0, _COUNT.pack(first + len(uses)))

    def _count(self) -> int:
        return int(_COUNT.unpack(self._board.read_uses(0, _COUNT.size))[0]) % 2**62  # so that garbage cannot overflow

    def _spans(self, first: int, stop: int) -> list[tuple[int, int]]:
        """Return the offsets and sizes of some entries, which may wrap around."""
        start = first % self._entries
        before_end = min(stop - first, self._entries - start)
        spans = (start, before_end), (0, stop - first - before_end)
        return [(_COUNT.size + at * _ENTRY.size, count * _ENTRY.size) for at, count in spans if count]

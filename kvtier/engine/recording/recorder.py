"""Turning the journal's lines into text on the loop, and writing it from a thread."""

import asyncio
import logging
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Self

from kvtier.engine.recording.file import TraceFile
from kvtier.engine.recording.journal import Journal, Line
from kvtier.keys import Key, scoped_keys
from kvtier.runtime import clock
from kvtier.runtime.workers import Workers, run_alone
from kvtier.settings import TraceSettings
from kvtier.settings.units import KIB, MIB
from kvtier.tiers.stack import TierStack

_BATCH_BYTES, _MAX_BACKLOG_BYTES = 64 * KIB, 16 * MIB
_SWEEP_PERIOD_S, _LINES_A_TURN = 1.0, 64
_CLOSE_TIMEOUT_S = 5.0
_SPARE_BITS = 11  # ids have 53 bits, so that tools which read numbers as doubles keep them

log = logging.getLogger("kvtier")


class Recorder:
    """Writes a cache's requests to its trace file. If the disk fails or falls behind, recording stops."""

    def __init__(
        self,
        file: TraceFile,
        salt: bytes,
        block_tokens: int,
        tiers: TierStack,
        held_until: Callable[[Sequence[Key]], int],
    ) -> None:
        self.journal: Journal | None = Journal(block_tokens, tiers, held_until, self._write)
        """None once recording has stopped."""
        self._file, self._salt, self._block_tokens = file, salt, block_tokens
        self._epoch_s = clock.wall_ns() / 1e9 - clock.now_s()
        self._writer = Workers("trace", 1)
        self._batch = bytearray()
        self._sent_bytes = 0
        self._done_bytes, self._failed = 0, False  # only the writing thread changes these
        self._first_stop = threading.Lock()
        self._timer = asyncio.get_running_loop().call_later(_SWEEP_PERIOD_S, self._sweep)

    @classmethod
    async def open(
        cls, settings: TraceSettings, block_tokens: int, tiers: TierStack, held_until: Callable[[Sequence[Key]], int]
    ) -> Self:
        file = TraceFile(settings, block_tokens)
        return cls(file, await run_alone(file.prepare), block_tokens, tiers, held_until)

    async def close(self) -> None:
        self._timer.cancel()
        if (journal := self.journal) is not None:
            self.journal = None
            journal.close()
            self._send()
        drained = self._writer.run(lambda: None)
        self._writer.shutdown(wait=False)
        await asyncio.wait([drained], timeout=_CLOSE_TIMEOUT_S)
        if not drained.done():
            self._stop("the disk does not answer, so the last requests may be missing")

    def _sweep(self) -> None:
        if (journal := self.journal) is None:
            return
        idle = journal.idle()
        for line in idle[:_LINES_A_TURN]:
            journal.retire(line)
        if not (more := len(idle) > _LINES_A_TURN):
            self._send()
        self._timer = asyncio.get_running_loop().call_later(0 if more else _SWEEP_PERIOD_S, self._sweep)

    def _write(self, line: Line) -> None:
        # The text is made on the loop. Another thread would keep the GIL from the loop for a whole switch interval.
        words = struct.unpack(f"<{2 * len(line.keys)}Q", b"".join(scoped_keys(self._salt, line.keys)))
        ids, prompt = [b"%d" % (word >> _SPARE_BITS) for word in words[::2]], line.input_tokens // self._block_tokens
        self._batch += b'%b"timestamp":%d,"input_length":%d,"output_length":%d,"hash_ids":[%b]%b}\n' % (
            self._file.opening,
            (self._epoch_s + line.arrival_s) * 1000,
            line.input_tokens,
            line.tokens - line.input_tokens,
            b",".join(ids[:prompt]),
            b',"output_hash_ids":[%b]' % b",".join(ids[prompt:]) if len(ids) > prompt else b"",
        )
        if len(self._batch) >= _BATCH_BYTES:
            self._send()

    def _send(self) -> None:
        lines, self._batch = bytes(self._batch), bytearray()
        if self._sent_bytes - self._done_bytes > _MAX_BACKLOG_BYTES:
            self._stop("the disk does not keep up")
        elif lines and not self._first_stop.locked():
            self._sent_bytes += len(lines)
            self._writer.submit(self._append, lines)

    def _append(self, lines: bytes) -> None:
        try:
            if not self._failed:
                self._file.append(lines)
        except OSError as error:
            self._failed = True
            self._stop(error.strerror or str(error))
        self._done_bytes += len(lines)

    def _stop(self, cause: str) -> None:
        """Either thread may call this."""
        self.journal = None
        if self._first_stop.acquire(blocking=False):
            log.warning("Recording to %s has stopped: %s. The cache is not affected.", self._file.path, cause)

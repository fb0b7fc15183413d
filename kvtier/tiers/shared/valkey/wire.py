"""Large values to and from a socket, without the copies that asyncio and libvalkey would make of them.

Nothing here parses the protocol. The sizes of a fetch's values are known, and so is every byte of its reply around
them. A reply that differs in any way goes to the library's parser, from its first byte.
"""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from kvtier.tiers.shared.valkey.buffers import WireBuffers

_MAX_CHUNKS = 1024  # Linux's limit for one writev
_WAKING_BYTES = 1 << 10


class Fetch(tuple[Any, ...]):
    """A GET or an MGET of values whose sizes are known. Each may come back as a view of `buffers`, or as bytes."""

    sizes: Sequence[int]
    buffers: WireBuffers

    @classmethod
    def of(cls, command: Sequence[Any], sizes: Sequence[int], buffers: WireBuffers) -> Self:
        fetch = cls(command)
        fetch.sizes, fetch.buffers = sizes, buffers
        return fetch


class Receiver(asyncio.BufferedProtocol):
    """Stands in for a connection's protocol while the replies to some fetches arrive in one pooled buffer."""

    def __init__(self, transport: asyncio.Transport, fetches: Sequence[Fetch]) -> None:
        self._transport, self._fetches = transport, fetches
        self._usual: Any = transport.get_protocol()
        self._frames = _frames(fetches)
        last_start, last = self._frames[-1]
        self._view = fetches[0].buffers.take(last_start + len(last)).data
        self._filled_bytes = self._checked = 0
        self._is_as_expected: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

    async def replies(self) -> list[Any] | None:
        """Return the replies, or None if they are left to the usual protocol."""
        self._transport.set_protocol(self)
        if not await self._is_as_expected:
            return None
        starts = (start + len(frame) for start, frame in self._frames)
        replies: list[memoryview | list[memoryview]] = []
        for fetch in self._fetches:
            values = [self._view[at : at + size] for size, at in zip(fetch.sizes, starts, strict=False)]
            replies.append(values if fetch[0] == "MGET" else values[0])
        return replies

    def get_buffer(self, sizehint: int) -> Any:
        # A TLS transport that is closing may still deliver bytes, after the end.
        return bytearray(_WAKING_BYTES) if self._is_as_expected.done() else self._view[self._filled_bytes :]

    def buffer_updated(self, nbytes: int) -> None:
        if self._is_as_expected.done():
            return
        self._filled_bytes += nbytes
        filled = self._view[: self._filled_bytes]
        for start, frame in self._frames[self._checked :]:
            if (arrived := filled[start : start + len(frame)].tobytes()) != frame:
                if not frame.startswith(arrived):
                    self._end(is_as_expected=False)
                    self._usual.data_received(filled.tobytes())
                return
            self._checked += 1
        self._end(is_as_expected=True)

    def eof_received(self) -> Any:
        self._end(is_as_expected=False)
        return self._usual.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(is_as_expected=False)
        self._usual.connection_lost(exc)

    def _end(self, *, is_as_expected: bool) -> None:
        if not self._is_as_expected.done():
            self._is_as_expected.set_result(is_as_expected)
            if not self._transport.is_closing():
                self._transport.set_protocol(self._usual)


def _frames(fetches: Sequence[Fetch]) -> list[tuple[int, bytes]]:
    """Return the bytes before each value and after the last, with their offsets, in replies that have every value."""
    frames, start, frame = [], 0, b""
    for fetch in fetches:
        if fetch[0] == "MGET":
            frame += b"*%d\r\n" % len(fetch.sizes)
        for size_bytes in fetch.sizes:
            frames.append((start, frame := frame + b"$%d\r\n" % size_bytes))
            start, frame = start + len(frame) + size_bytes, b"\r\n"
    return [*frames, (start, frame)]


async def send(writer: asyncio.StreamWriter, chunks: list[Any]) -> None:
    """Write the chunks to a socket without TLS, from where they lie. The transport's high-water mark must be 0.

    Whenever the socket is full or has failed, a few bytes go through the transport, which then waits or raises.
    """
    transport, descriptor, at = writer.transport, writer.get_extra_info("socket").fileno(), 0
    while True:
        if not (transport.is_closing() or transport.get_write_buffer_size()):
            sent_bytes = 0
            with suppress(OSError):
                sent_bytes = os.writev(descriptor, chunks[at : at + _MAX_CHUNKS])
            while at < len(chunks) and sent_bytes >= len(chunks[at]):
                sent_bytes, at = sent_bytes - len(chunks[at]), at + 1
            if at == len(chunks):
                return
            rest = memoryview(chunks[at])[sent_bytes:]
            transport.write(bytes(rest[:_WAKING_BYTES]))
            chunks[at] = rest[_WAKING_BYTES:]
        await writer.drain()

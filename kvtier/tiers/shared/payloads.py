"""Moving payloads between memory and their pieces on the server.

The Valkey client only ever touches buffers that are not reused while anything refers to them, because a request may
outlive its call.
"""

import asyncio
import ctypes
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

from kvtier.errors import Faults, Reason
from kvtier.keys import Contents, Key, fold_keys
from kvtier.memory.buffers import HostBuffers, Runs
from kvtier.memory.relay import StagingBuffers
from kvtier.runtime.link_queue import LinkQueue
from kvtier.stored_sizes import stored_sizes
from kvtier.tiers.base import Links
from kvtier.tiers.codec.batches import Codec, Encoding
from kvtier.tiers.context import TierContext
from kvtier.tiers.shared.format import Head, piece_sizes
from kvtier.tiers.shared.valkey.buffers import WireBuffers
from kvtier.tiers.shared.valkey.client import ValkeyClient
from kvtier.tiers.shared.valkey.replies import Refusal, Unavailable
from kvtier.tiers.shared.valkey.server import Lane, Server
from kvtier.transfer.flow import Flow
from kvtier.transfer.link import Link
from kvtier.transfer.window import InFlightWindow

REQUEST_BYTES = 2 << 20
WINDOW_BYTES = 8 << 20

_VALUES = {bytes, memoryview}
_address_of_bytes: Callable[[bytes], int] = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyBytes_AsString", ctypes.pythonapi)
)


class Outgoing(NamedTuple):
    """A batch's payloads as they are sent."""

    bodies: list[memoryview]
    encoding: Encoding


class SharedPayloads:
    """Sends and fetches payloads in requests of bounded size, through the tier's read and write queues."""

    def __init__(self, server: Server, context: TierContext, key: bytes | None) -> None:
        settings = context.settings.transfer
        # Each direction has a window of its own, since a network carries both at once.
        self.reads, self.writes = (
            LinkQueue(
                Link(InFlightWindow(WINDOW_BYTES, narrowest_bytes=2 * REQUEST_BYTES, spare_bytes=REQUEST_BYTES), rate)
            )
            for rate in (settings.shared_read_rate, settings.shared_write_rate)
        )
        self._server = server
        self.codec = Codec(context.copier, context.new_compression([Links(self.reads, self.writes)]), key)
        self._sent, self._received = self.buffers = WireBuffers(), WireBuffers()

    async def encode(self, keys: Sequence[Key], source: HostBuffers, contents: Contents, flow: Flow) -> Outgoing:
        starts = [0, *accumulate(source.sizes)]
        copy = self._sent.take(starts[-1])
        address, view = copy.ctypes.data, copy.data
        runs = [((address + start, size),) for start, size in zip(starts, source.sizes, strict=False)]
        room = StagingBuffers(runs, source.sizes, copy, source=source.runs, source_owner=source)
        if isinstance(source, StagingBuffers) and source.source is not None:
            room.source, room.loan = source.source, source.loan
        raw_bytes = contents.header_bytes if self.codec.packs(contents) else None
        encoding = await self.codec.encode(keys, room, raw_bytes, flow)
        sizes = stored_sizes(source.sizes, encoding.savings)
        return Outgoing([view[start : start + size] for start, size in zip(starts, sizes, strict=False)], encoding)

    async def send(
        self, names: Sequence[list[bytes]], bodies: Sequence[memoryview], ttls_ms: Sequence[int], flow: Flow
    ) -> dict[int, Refusal]:
        """Store each block's pieces. Return the blocks of which some were refused."""
        commands: list[Any] = []
        owners: list[int] = []
        for position, (pieces, body, ttl_ms) in enumerate(zip(names, bodies, ttls_ms, strict=True)):
            ends = [0, *accumulate(piece_sizes(len(body)))]
            commands += [("SET", name, body[ends[at] : ends[at + 1]], "PX", ttl_ms) for at, name in enumerate(pieces)]
            owners += [position] * len(pieces)
        sizes = [len(command[2]) for command in commands]
        replies = await self._move("write", sizes, flow, lambda part, client: client.run_on_blocks(commands[part]))
        return {owner: reply for owner, reply in zip(owners, replies, strict=True) if isinstance(reply, Refusal)}

    async def fetch(
        self, keys: Sequence[Key], heads: Sequence[bytes], names: Sequence[list[bytes]], dest: HostBuffers, flow: Flow
    ) -> Faults:
        """Read, verify and restore blocks. The buffer of one that fails may be left with any bytes."""
        every_name = [name for pieces in names for name in pieces]
        sizes = stored_sizes(dest.sizes, list(map(Head.saving_in, heads)))
        if len(every_name) > len(names):
            sizes = [size for size_bytes in sizes for size in piece_sizes(size_bytes)]
        values = await self._move(
            "read", sizes, flow, lambda part, client: client.fetch(every_name[part], sizes[part], self._received)
        )
        faults, runs = _locate(values, sizes, list(map(len, names)))
        found = list(runs)
        if faults:
            keys, heads, dest = [keys[at] for at in found], [heads[at] for at in found], dest.pick(found)
        encoding = Encoding(list(map(Head.checksum_in, heads)), list(map(Head.saving_in, heads)))
        if self.codec.key is not None:
            encoding = encoding._replace(seals=b"".join([Head.unpack(head).seal for head in heads]))
        source = list(runs.values()), values
        damaged = await self.codec.decode(fold_keys(keys), lambda: keys, encoding, dest, flow, source)
        return faults | {found[at]: Reason.DAMAGED for at in damaged}

    async def _move(
        self,
        lane: Lane,
        sizes: Sequence[int],
        flow: Flow,
        request: Callable[[slice, ValkeyClient], Awaitable[list[Any]]],
    ) -> list[Any]:
        """Make a request for every few pieces. One that has begun keeps its permit to its end, even on a cancel."""
        queue, requests = self.reads if lane == "read" else self.writes, []
        for part, size_bytes in _parts(sizes, queue.link.slice_bytes(REQUEST_BYTES)):
            permit = await queue.enter(size_bytes, flow)
            requests.append(self._server.send(lane, partial(request, part)))
            requests[-1].add_done_callback(partial(lambda permit, _: queue.leave([permit]), permit))
            if not self._server.in_service:
                break
        replies = []
        for sent in requests:
            if (some := await asyncio.shield(sent)) is None:
                break
            replies += some
        if len(replies) < len(sizes):
            raise Unavailable("it does not answer")
        return replies


def _parts(sizes: Sequence[int], max_bytes: int) -> Iterator[tuple[slice, int]]:
    start = total_bytes = 0
    for at, size_bytes in enumerate(sizes):
        if total_bytes and total_bytes + size_bytes > max_bytes:
            yield slice(start, at), total_bytes
            start, total_bytes = at, 0
        total_bytes += size_bytes
    if total_bytes:
        yield slice(start, len(sizes)), total_bytes


def _address_of(value: Any) -> int:
    return _address_of_bytes(value) if type(value) is bytes else ctypes.addressof(ctypes.c_char.from_buffer(value))


def _locate(values: list[Any], sizes: list[int], counts: list[int]) -> tuple[Faults, dict[int, Runs]]:
    """Return the blocks that lack a piece or have one of the wrong size, and where the others lie in memory."""
    if (types := set(map(type, values))) <= _VALUES and list(map(len, values)) == sizes:
        addresses = map(_address_of_bytes if types == {bytes} else _address_of, values)
        located, ends = list(zip(addresses, sizes, strict=True)), [0, *accumulate(counts)]
        return {}, {position: located[start:stop] for position, (start, stop) in enumerate(pairwise(ends))}
    faults: Faults = {}
    runs: dict[int, Runs] = {}
    pieces = zip(values, sizes, strict=True)
    for position, count in enumerate(counts):
        own = list(islice(pieces, count))
        found = [(_address_of(value), size) for value, size in own if type(value) in _VALUES and len(value) == size]
        if len(found) == count:
            runs[position] = found
        else:
            faults[position] = Reason.DAMAGED if all(type(value) in _VALUES for value, _ in own) else Reason.MISS
    return faults, runs

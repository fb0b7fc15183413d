"""Publishing a cache's events over ZMQ, as vLLM publishes its own."""

import json
import logging
import time
from collections import deque
from typing import Any, Self

from xxhash import xxh3_64_intdigest

from kvtier import BlockCache, BlockEvent, BlockingBlockCache, BlockingKVCache, KVCache, KVTierError, digest
from kvtier.integrations.routers.stream import MEDIUMS, HashedBlocks, MessageBuilder, SenderThread, until_full

_GROUP = {"group_idx": 0, "kv_cache_spec_kind": "full_attention"}
_QUEUED_MESSAGES = 10_000  # for each subscriber, and for replay
_END_OF_REPLAY = b"\xff" * 8
_LINGER_MS = 1000

log = logging.getLogger("kvtier")


class EventPublisher:
    """Tells routers what an open cache holds, until `close`. Use it in `with`, wherever `subscribe` may be called.

    It binds `endpoint`, or with `connect` it connects to a router that has bound it. At `replay_endpoint`, a router
    can ask for the messages that it has missed.
    """

    def __init__(
        self,
        cache: KVCache | BlockCache | BlockingKVCache | BlockingBlockCache,
        endpoint: str,
        *,
        topic: str = "",
        connect: bool = False,
        replay_endpoint: str | None = None,
    ) -> None:
        try:
            import msgspec
            import zmq
        except ImportError as error:
            raise KVTierError(f"Publishing events needs {error.name}. Install kvtier[routers].") from None
        if not isinstance(cache, KVCache | BlockCache | BlockingKVCache | BlockingBlockCache):
            raise KVTierError(f"cache must be a KVCache or a BlockCache, not {type(cache).__name__}.")
        if isinstance(cache, BlockCache | BlockingBlockCache) and cache.note_bytes is None:
            raise KVTierError("Routers need each block's tokens. Make the BlockCache with note_bytes=, and put notes=.")
        if not all(isinstance(text, str) for text in (endpoint, topic, replay_endpoint or "")):
            raise KVTierError("endpoint, topic and replay_endpoint must be text.")
        self._encode, self._topic, self._context = msgspec.msgpack.encode, topic.encode(), zmq.Context()
        self._events: deque[BlockEvent] = deque()
        self._sent: deque[tuple[int, bytes]] = deque(maxlen=_QUEUED_MESSAGES if replay_endpoint else 0)
        self._sequence, self._has_warned = 0, False
        try:
            self._socket = self._open(zmq.PUB, endpoint, connect=connect)
            self._replay: Any = replay_endpoint and self._open(zmq.ROUTER, replay_endpoint, connect=False)
            self._unsubscribe = cache.subscribe(self._events.append)
        except BaseException:
            self._context.destroy(linger=0)
            raise
        self._sender = SenderThread(self._send)

    def close(self) -> None:
        """Send what has been heard, and close the sockets. Safe to repeat."""
        self._unsubscribe()
        self._sender.stop()
        self._context.destroy(linger=_LINGER_MS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self, kind: int, endpoint: str, *, connect: bool) -> Any:
        import zmq

        socket = self._context.socket(kind)
        socket.sndhwm = 2 * _QUEUED_MESSAGES
        try:
            (socket.connect if connect else socket.bind)(endpoint)
        except zmq.ZMQError as error:
            raise KVTierError(f"Cannot {'connect to' if connect else 'bind'} {endpoint!r}: {error}.") from None
        return socket

    def _send(self) -> bool:
        message = MessageBuilder()
        for event in until_full(self._events, message):
            if event.part is None and event.tier in MEDIUMS:
                self._add(event, message)
        if message.events:
            payload = self._encode([time.time(), message.events, 0])
            self._socket.send_multipart([self._topic, self._sequence.to_bytes(8), payload])
            self._sent.append((self._sequence, payload))
            self._sequence += 1
        while self._replay and self._replay.poll(0):
            self._answer(self._replay.recv_multipart())
        return bool(self._events)

    def _answer(self, request: list[bytes]) -> None:
        """A request for a replay is the router's address, an empty frame, and the first sequence number it wants."""
        if len(request) == 3:
            first = int.from_bytes(request[2])
            replies = [[self._topic, number.to_bytes(8), payload] for number, payload in self._sent if number >= first]
            for reply in [*replies, [b"", _END_OF_REPLAY, b""]]:
                self._replay.send_multipart([request[0], b"", *reply])

    def _add(self, event: BlockEvent, message: MessageBuilder) -> None:
        # Tenants may have the same keys, and a router must not take one's removal for the other's.
        medium, tenant = MEDIUMS[event.tier], digest({"tenant": event.tenant})
        parent = None if event.parent is None else xxh3_64_intdigest(tenant + event.parent)
        for key, note in zip(event.keys, event.notes, strict=True):
            block_hash = xxh3_64_intdigest(tenant + key)
            blocks = _hashed_blocks(block_hash, parent, event.tenant, note)
            if blocks is None and not self._has_warned:
                self._has_warned = True
                log.warning('Routers hear nothing of a block whose note is not JSON such as {"tokens": [1, 2]}.')
            if blocks is not None and event.kind == "stored":
                message.add_stored(blocks, medium, _GROUP)
            elif blocks is not None:
                message.add_removed(block_hash, medium, 0)
            parent = block_hash


def _hashed_blocks(block_hash: int, parent: int | None, tenant: str | None, note: bytes) -> HashedBlocks | None:
    """Read a note, or return None if it is malformed. The extra keys are in vLLM's order."""
    try:
        said = json.loads(note)
        tokens, adapter = said["tokens"], said.get("adapter")
        media = [(str(medium), int(offset)) for medium, offset in said.get("media", ())]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    if not (isinstance(tokens, list) and isinstance(adapter, str | None) and set(map(type, tokens)) == {int}):
        return None
    if not 0 <= min(tokens) <= max(tokens) < 2**32:
        return None
    extra_keys = [*([adapter] if adapter else []), *media, *([tenant] if tenant and parent is None else [])]
    return HashedBlocks([block_hash], parent, tokens, len(tokens), [extra_keys or None], lora_name=adapter)

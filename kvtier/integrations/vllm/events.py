"""Adding what flash holds to vLLM's stream of KV events.

vLLM collects a connector's events only while it steps, and describes them from running requests. So these go straight
to the scheduler's publisher, from a thread of their own. Replaying the stream gives the rows that this engine can hit:

- A row of other weights, or of an adapter's earlier files, is not announced, or is announced as removed.
- Routers take `AllBlocksCleared`, which a reset of the GPU's cache sends, for all tiers. Flash is then announced anew.
- Chunks may have their first blocks in common. Such a block is announced with the first, and removed with the last.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import msgspec
from vllm.distributed.kv_events import AllBlocksCleared, EventPublisherFactory, KVEventBatch
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from kvtier import BlockCache, BlockEvent
from kvtier.integrations.routers.stream import MEDIUMS, MESSAGE_BLOCKS, MessageBuilder, SenderThread, until_full
from kvtier.integrations.vllm.adapters import Adapter
from kvtier.integrations.vllm.loop_thread import LoopThread
from kvtier.integrations.vllm.notes import RowNote, RowNotes
from kvtier.integrations.vllm.rows import GROUP_BYTES

_MEDIUM = MEDIUMS["ssd"]


def are_on(config: Any) -> bool:
    events = config.kv_events_config
    return bool(events and events.enable_kv_cache_events and events.publisher != "null")


@dataclass(slots=True)
class _AnnouncedRows:
    """The announced rows of the base model or of one adapter."""

    name_end: bytes
    counts: dict[bytes, int] = field(default_factory=dict)
    """By vLLM's key for each block, how many rows have it."""


class FlashEvents:
    """Stands in for the scheduler's publisher, and adds the cache's events to those that pass through."""

    def __init__(
        self,
        config: Any,
        cache: BlockCache,
        thread: LoopThread,
        notes: RowNotes,
        generation: Callable[[], bytes],
        adapters: Mapping[str, Adapter],
    ) -> None:
        """It starts when the scheduler makes its publisher. `adapters` has those that the engine knows, by path."""
        self._cache, self._thread, self._groups = cache, thread, notes.groups
        self._generation, self._adapters = generation, adapters
        self._lock = threading.Lock()  # a publisher need not expect two threads
        self._was_cleared = False
        # The rest belongs to the sender's thread.
        self._events: deque[BlockEvent] = deque()
        self._unsubscribe: Callable[[], None] | None = None
        self._announced: dict[str | None, _AnnouncedRows] = {}
        self._withdrawn: dict[bytes, int] = {}
        self._unused_adapters: dict[str, Adapter] = {}  # those of which only flash has told so far
        _take_next_publisher(config.kv_events_config, self._start)

    def publish(self, batch: Any) -> None:
        with self._lock:
            self._publisher.publish(batch)
            self._was_cleared |= AllBlocksCleared in map(type, batch.events)

    def get_publisher_config(self) -> Any:
        return self._publisher.get_publisher_config()

    def shutdown(self) -> None:
        self._sender.stop()
        self._publisher.shutdown()

    def _start(self, publisher: Any) -> "FlashEvents":
        self._publisher, self._sender = publisher, SenderThread(self._send)
        return self

    def _send(self) -> bool:
        with self._lock:
            is_anew, self._was_cleared = self._was_cleared or self._unsubscribe is None, False
        for path, rows in list(self._announced.items()):
            if is_anew or rows.name_end != self._name_end(path):
                self._withdrawn |= self._announced.pop(path).counts
        if is_anew:
            self._thread.submit(self._subscribe()).result()
        message = MessageBuilder()
        while self._withdrawn and message.blocks < MESSAGE_BLOCKS:
            _add_removed(message, self._withdrawn.popitem()[0])
        for event in until_full(self._events, message):
            for name, note in zip(event.keys, event.notes, strict=True):
                if note:
                    self._add(message, event.kind, name, RowNote.decode(note))
        if message.events:
            self.publish(msgspec.convert([time.time(), message.events], KVEventBatch))
        return bool(self._withdrawn or self._events)

    def _name_end(self, path: str | None) -> bytes:
        """Return what now follows vLLM's key in the names of the rows of an adapter, or of the base model."""
        if path is None:
            return self._generation()
        if (adapter := self._adapters.get(path) or self._unused_adapters.get(path)) is None:
            adapter = self._unused_adapters[path] = Adapter(path)
        return self._generation() + (adapter.name or adapter.read_name())

    async def _subscribe(self) -> None:
        if self._unsubscribe is not None:
            self._unsubscribe()
        self._events.clear()
        self._unsubscribe = self._cache.subscribe(self._events.append)

    def _add(self, message: MessageBuilder, kind: str, name: bytes, note: RowNote) -> None:
        blocks, path, tag = note.blocks, note.adapter_path, note.group_index.to_bytes(GROUP_BYTES)
        hashes: list[Any] = blocks.hashes
        name_end = name[len(hashes[-1]) + GROUP_BYTES :]
        if (rows := self._announced.get(path)) is None:
            rows = self._announced[path] = _AnnouncedRows(self._name_end(path))
        if name_end != rows.name_end:
            if name_end != self._name_end(path):
                return
            # The weights or the adapter have changed while this message was being filled.
            for key in rows.counts:
                _add_removed(message, key)
            rows = self._announced[path] = _AnnouncedRows(name_end)
        keys, counts = [block_hash + tag for block_hash in hashes], rows.counts
        if kind == "removed":
            for key in filter(counts.__contains__, keys):
                counts[key] -= 1
                if not counts[key]:
                    del counts[key]
                    _add_removed(message, key)
            return
        known = sum(key in counts for key in keys)  # a hash covers all before it, so these are the first
        counts |= {key: counts.get(key, 0) + 1 for key in keys}
        if known < len(keys):
            parent = hashes[known - 1] if known else blocks.parent
            blocks = blocks._replace(
                hashes=list(map(maybe_convert_block_hash, hashes[known:])),
                parent=parent and maybe_convert_block_hash(parent),
                tokens=blocks.tokens[known * blocks.block_size :],
                extra_keys=blocks.extra_keys and blocks.extra_keys[known:],
                lookahead=blocks.lookahead and blocks.lookahead[known:],
            )
            message.add_stored(blocks, _MEDIUM, self._groups[note.group_index])


def _add_removed(message: MessageBuilder, key: bytes) -> None:
    message.add_removed(maybe_convert_block_hash(key[:-GROUP_BYTES]), _MEDIUM, int.from_bytes(key[-GROUP_BYTES:]))


def _take_next_publisher(events_config: Any, replace: Callable[[Any], Any]) -> None:
    """Have the next publisher for this configuration replaced. vLLM gives a connector no way to reach it."""
    original, create = vars(EventPublisherFactory)["create"], EventPublisherFactory.create

    @wraps(create)
    def create_once(config: Any, *arguments: Any, **options: Any) -> Any:
        if config is not events_config:
            return create(config, *arguments, **options)
        EventPublisherFactory.create = original
        return replace(create(config, *arguments, **options))

    EventPublisherFactory.create = staticmethod(create_once)

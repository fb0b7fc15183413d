"""The events of vLLM's stream as plain maps, and the thread that sends a cache's events on. Nothing here needs vLLM."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from kvtier import BlockEvent

Hash = int | bytes
Message = list[dict[str, Any]]

MEDIUMS = {"hbm": "GPU", "host": "CPU", "ssd": "STORAGE"}
MESSAGE_BLOCKS = 4096
"""A message is closed once it has so many blocks."""

_START_S = 1.0  # a subscriber that has yet to connect hears nothing, so the first message waits for those that are up
_PERIOD_S = 0.1  # a replay buffer counts messages, so they are few and large

log = logging.getLogger("kvtier")


class HashedBlocks(NamedTuple):
    """The consecutive blocks of the stream for which one block of the cache stands."""

    hashes: list[Hash]
    parent: Hash | None
    tokens: list[int]
    block_size: int
    extra_keys: list[Any] | None
    """For each hash, what else it covers, or None."""
    lookahead: list[list[int]] | None = None
    lora_id: int | None = None
    lora_name: str | None = None


class MessageBuilder:
    """Collects events in order, and joins each to the last where a router could not tell the difference."""

    def __init__(self) -> None:
        self.events: Message = []
        self.blocks = 0
        self._alike: tuple[object, ...] = ()  # what the next event must have in common with the last to join it

    def add_stored(self, blocks: HashedBlocks, medium: str, group: Mapping[str, Any]) -> None:
        """`group` has the event's fields that describe its KV cache group. The lists of `blocks` are taken over."""
        alike = medium, group, blocks.block_size, blocks.lora_id, blocks.lora_name
        lists = {
            "block_hashes": blocks.hashes,
            "token_ids": blocks.tokens,
            "extra_keys": blocks.extra_keys,
            "lookahead_token_ids": blocks.lookahead,
        }
        lists = {name: own for name, own in lists.items() if own is not None}
        # A state's event has no tokens, and stands for its one position.
        if blocks.tokens and self._alike == (*alike, blocks.parent):
            for name, own in lists.items():
                self.events[-1][name] += own
        else:
            fields = {"parent_block_hash": blocks.parent, "block_size": blocks.block_size, "medium": medium}
            lora = {"lora_id": blocks.lora_id, "lora_name": blocks.lora_name}
            self.events.append({"type": "BlockStored", **lists, **fields, **lora, **group})
        self._alike = (*alike, blocks.hashes[-1])
        self.blocks += len(blocks.hashes)

    def add_removed(self, block_hash: Hash, medium: str, group_index: int) -> None:
        if self._alike != (alike := (medium, group_index)):
            self.events.append({"type": "BlockRemoved", "block_hashes": [], "medium": medium, "group_idx": group_index})
        self.events[-1]["block_hashes"].append(block_hash)
        self._alike = alike
        self.blocks += 1


class SenderThread:
    """Calls `send` ten times a second, and once more at `stop`. Neither the cache's loop nor an engine waits for it.

    `send` sends one message at most, and returns whether it has more, in which case it is called again at once.
    """

    def __init__(self, send: Callable[[], bool]) -> None:
        self._send, self._stopping, self._logged = send, threading.Event(), set[type]()
        self._thread = threading.Thread(target=self._run, name="kvtier-events", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        self._stopping.wait(_START_S)
        while True:
            is_last = self._stopping.is_set()
            try:
                while self._send():
                    pass
            except Exception as error:
                if type(error) not in self._logged:
                    self._logged.add(type(error))
                    log.exception("KV events could not be sent, so routers miss some. More like it are not logged.")
            if is_last:
                return
            self._stopping.wait(_PERIOD_S)


def until_full(events: deque[BlockEvent], message: MessageBuilder) -> Iterator[BlockEvent]:
    """Take a cache's events from their queue, for as long as the message has room."""
    while events and message.blocks < MESSAGE_BLOCKS:
        yield events.popleft()

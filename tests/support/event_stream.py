"""A router's end of a stream of KV events: a real ZMQ subscriber, and the index that replaying its messages gives."""

import time
from contextlib import contextmanager
from typing import NamedTuple

import msgspec
import zmq


class Announced(NamedTuple):
    """What the stream says of one block."""

    parent: object
    tokens: list
    extra_keys: object
    block_size: int
    lora_name: object
    kind: str
    window: object


class Listener:
    def __init__(self, socket):
        self._socket, self.messages = socket, []
        self.blocks = {}
        """By medium, group and hash."""
        self.orphans = []
        """The group and hash of each block that came before its parent. Windows and states are left out."""

    def held(self, medium):
        return {(group, block_hash): said for (own, group, block_hash), said in self.blocks.items() if own == medium}

    def until(self, condition):
        deadline_s = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline_s, f"the stream ended at {self.blocks.keys()}"
            if self._socket.poll(20):
                self.messages.append(self._socket.recv_multipart())
                for event in msgspec.msgpack.decode(self.messages[-1][2])[1]:
                    self._apply(event)

    def listen(self, seconds):
        end_s = time.monotonic() + seconds
        self.until(lambda: time.monotonic() > end_s)

    def _apply(self, event):
        if event["type"] == "AllBlocksCleared":
            self.blocks.clear()
            return
        medium, group, hashes = event["medium"], event["group_idx"], event["block_hashes"]
        if event["type"] == "BlockRemoved":
            for block_hash in hashes:
                self.blocks.pop((medium, group, block_hash), None)
            return
        size, parents, kind = event["block_size"], [event["parent_block_hash"], *hashes], event["kv_cache_spec_kind"]
        if kind == "full_attention" and parents[0] and (medium, group, parents[0]) not in self.blocks:
            self.orphans.append((group, hashes[0]))
        for at, block_hash in enumerate(hashes):
            assert medium != "STORAGE" or (medium, group, block_hash) not in self.blocks, "announced twice"
            self.blocks[medium, group, block_hash] = Announced(
                parents[at],
                event["token_ids"][at * size : (at + 1) * size],
                event["extra_keys"][at] if event.get("extra_keys") else None,
                size,
                event["lora_name"],
                kind,
                event.get("kv_cache_spec_sliding_window"),
            )


@contextmanager
def listening(endpoint, *, bind=False):
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.linger = 0
        socket.subscribe(b"")
        (socket.bind if bind else socket.connect)(endpoint)
        yield Listener(socket)


def replayed(endpoint, first):
    """Return the messages that a publisher's replay socket has from this sequence number on."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 20_000
        socket.connect(endpoint)
        socket.send_multipart([b"", first.to_bytes(8)])
        return list(iter(lambda: socket.recv_multipart()[1:], [b"", b"\xff" * 8, b""]))

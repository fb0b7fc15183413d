"""The note that each row is stored with while KV events are on. It has all that the row's event needs."""

import logging
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.events import get_offloading_event_group_spec
from vllm.v1.core import kv_cache_utils

from kvtier.integrations.routers.stream import HashedBlocks
from kvtier.integrations.vllm.rows import Group

_TOKEN_BYTES = 5  # at most, in msgpack
_BLOCK_BYTES = 200  # a hash, an adapter's name and a medium's
_ROW_BYTES = 1024  # a salt and an adapter's path
_SPARE_BYTES = 700  # what the cache's room for keys has left for a tenant, besides vLLM's

log = logging.getLogger("kvtier")


class RowNote(NamedTuple):
    """A row's note. Its hashes are vLLM's whole ones, which an event may shorten."""

    group_index: int
    adapter_path: str | None
    blocks: HashedBlocks

    @classmethod
    def decode(cls, note: bytes) -> "RowNote":
        group_index, adapter_path, blocks = msgspec.msgpack.decode(note)
        return cls(group_index, adapter_path, HashedBlocks(*blocks))


class RowNotes:
    """Makes the notes of one engine's rows. They say what the events of vLLM's GPU cache say of the same blocks."""

    def __init__(self, config: Any, kv_cache: Any, offloading: Any) -> None:
        self._hash_tokens, self._lookahead = offloading.cache.tokens_per_hash, config.num_hash_lookahead_tokens
        self._block_tokens = {group.group_id: group.tokens_per_block for group in offloading.groups}
        self.groups: dict[int, dict[str, Any]] = {}
        """By its index, the fields with which events describe a group."""
        for index in self._block_tokens:
            fields = get_offloading_event_group_spec(kv_cache.kv_cache_groups[index])._asdict()
            self.groups[index] = {"group_idx": index, **fields}
        tokens = max(self._block_tokens.values()) + self._lookahead
        self.size_bytes = offloading.cache.blocks_per_chunk * (tokens * _TOKEN_BYTES + _BLOCK_BYTES) + _ROW_BYTES

    def of(self, request: Any, group: Group, positions: Sequence[int]) -> list[bytes]:
        """Return the notes of the rows that end with the request's hashes at these positions, or -1 for none.

        The note of a row that cannot be described is empty, and routers hear nothing of that row.
        """
        index, lora = int.from_bytes(group.tag), request.lora_request
        room_bytes = self.size_bytes + _SPARE_BYTES - len((request.cache_salt or "").encode())
        notes = []
        for position in positions:
            blocks = None if position < 0 else self._blocks(request, index, group.stride, position)
            note = msgspec.msgpack.encode(RowNote(index, lora and lora.lora_path, blocks)) if blocks else b""
            if len(note) > room_bytes:
                _warn_of_size()
            notes.append(note if len(note) <= room_bytes else b"")
        return notes

    def _blocks(self, request: Any, index: int, stride: int, position: int) -> HashedBlocks:
        # The positions count hashes. A row that ends within a chunk stands for its last hash alone, as on the GPU.
        stop, is_state = position + 1, self.groups[index]["kv_cache_spec_kind"] == "mamba"
        step = 1 if stop % stride else self._block_tokens[index] // self._hash_tokens
        start = stop - (step if stop % stride or is_state else stride)
        hashes, lora, size = request.block_hashes, request.lora_request, step * self._hash_tokens
        blocks = HashedBlocks(
            hashes[start + step - 1 : stop : step], hashes[start - 1] if start else None, [], size, None
        )
        if lora is not None:
            blocks = blocks._replace(lora_id=lora.adapter_id, lora_name=lora.name)
        if is_state:  # vLLM's RAM tier announces a state without tokens, since it holds at one position only
            return blocks
        tokens, ahead = request.all_token_ids, self._lookahead
        ends = range(start * self._hash_tokens + size, stop * self._hash_tokens + 1, size)
        extra = [kv_cache_utils.generate_block_hash_extra_keys(request, end - size, end + ahead, 0)[0] for end in ends]
        return blocks._replace(
            tokens=tokens[ends[0] - size : ends[-1]],
            extra_keys=kv_cache_utils.to_event_extra_keys(extra),
            lookahead=[tokens[end : end + ahead] for end in ends] if ahead else None,
        )


@cache
def _warn_of_size() -> None:
    log.warning("Routers hear nothing of a row whose salt, adapter and media have names too long to store with it.")

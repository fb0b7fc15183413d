"""Finding the bytes of a row that a KV cache group leaves unwritten.

All groups' rows have one size, and a state or a group with fewer layers does not fill it. The rest keeps the bytes of
the row's earlier use, which may be another tenant's KV. They must not be stored, since no purge would reach them.
"""

from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata


@dataclass
class RowPadding(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """What one worker tells the scheduler of its own share of each row."""

    by_group: list[list[tuple[int, int]]]
    """For each offloaded group, the start and the stop of each range that the worker never writes."""


def row_padding(endpoint: Any) -> RowPadding | None:
    """Read a worker's padding off the views through which it copies. Return None if it has none that is its alone."""
    if endpoint.canonical_layout:
        return None
    by_group = []
    for layers in endpoint.layer_refs_per_group:
        ranges = []
        for number, view in enumerate(endpoint._cpu_tensors):  # noqa: SLF001
            used = max((layer.page_size_bytes for layer in layers if layer.tensor_idx == number), default=0)
            first, page_bytes = view.storage_offset(), view.shape[1] // endpoint.blocks_per_chunk
            pages = range(first, first + view.shape[1], page_bytes) if used < page_bytes else ()
            ranges += [(page + used, page + page_bytes) for page in pages]
        by_group.append(ranges)
    return RowPadding(by_group) if any(by_group) else None

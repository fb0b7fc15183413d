"""A caller's rows as the destination of a load that goes layer by layer. In a block, each layer is contiguous."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from kvtier.memory.buffers import Buffers
from kvtier.memory.composite import bytes_within
from kvtier.tensors.chunks import Chunks


class RowLayers:
    """A `LayerDest`. Its layer `n` is layer `n` of each part that has so many."""

    def __init__(self, parts: Sequence[Chunks]) -> None:
        """`parts` are in the order in which a block holds them."""
        self._parts, self._gpu = parts, parts[0].stream.gpu
        self.layers = max(own.block.shape[0] for own in parts)
        self._latest: dict[object, Any] = {}  # each lane's last event, which also covers its earlier layers

    def queue(self, layers: range, sources: Sequence[tuple[int, Buffers]]) -> Sequence[Any]:
        with ExitStack() as stack:
            events = stack.enter_context(self._gpu.copying(wait=False)) if self._gpu else {}
            offset = 0
            for part in self._parts:
                count, size_bytes = part.block.shape[0], part.block.size_bytes
                for position, blocks in sources if (own := range(count)[layers.start : layers.stop]) else ():
                    dest = replace(
                        part.cut(position - part.first, position - part.first + len(blocks.sizes)), layers=own
                    )
                    dest.copy_from(bytes_within(blocks, offset + own.start * size_bytes // count, dest.sizes))
                offset += size_bytes
        self._latest.update(events.items())
        return list(self._latest.values())

    def finish(self, events: Sequence[Any]) -> None:
        if self._gpu is not None:
            self._gpu.synchronize(events)

    def order_after(self, events: Sequence[Any]) -> None:
        if self._gpu is not None:
            self._gpu.make_stream_wait(events)

"""Copies of a cache's windows and states at chunk edges, taken while the model runs and before it overwrites them.

A checkpoint is kept at each position that was asked for, and at the latest edge that the cache has passed. A window's
rows are copied as the model hands them to the cache, in steps of any size. A state exists only between two steps, so
it is copied only where a step ends at an edge.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from kvtier import Paged
from kvtier.integrations.transformers.layout import CacheField, KVLayout


class Checkpoints:
    """The checkpoints of one sequence."""

    def __init__(self, layout: KVLayout, chunk_tokens: int, wanted: Iterable[int] = ()) -> None:
        self.layout, self.chunk_tokens = layout, chunk_tokens
        self.wanted = sorted(set(wanted) - {0})
        self.states: dict[int, dict[str, torch.Tensor]] = {}
        """By position."""
        self._chunks: dict[CacheField, dict[int, torch.Tensor]] = {field: {} for field in layout.windows}
        """Each window's rows, by the chunk's number. Rows beyond the cache's length are not valid."""
        self._places = {number: (field, at) for field in layout.windows for at, number in enumerate(field.layers)}

    def record_rows(self, layer_number: int, rows: Sequence[torch.Tensor], end: int) -> None:
        """Copy those of a layer's new keys and values that a checkpoint needs. `end` is its length with them."""
        field, at = self._places[layer_number]
        chunks, size, start = self._chunks[field], self.chunk_tokens, end - rows[0].shape[-2]
        ends, span = [*self.wanted, *self.states], _span(field, size)

        def is_needed(chunk: int) -> bool:
            return chunk >= end // size - span or any(0 < own // size - chunk <= span for own in ends)

        if at == 0 and start // size != end // size:
            for chunk in [chunk for chunk in chunks if not is_needed(chunk)]:
                del chunks[chunk]
        for chunk in range(start // size, -(-end // size)):
            first, last = max(chunk * size, start), min((chunk + 1) * size, end)
            if chunk not in chunks and first % size == 0 and is_needed(chunk):
                with torch.inference_mode(False):  # a later step may write to it outside inference mode
                    chunks[chunk] = self.layout.empty(field, size)
            if chunk in chunks:
                planes = field.to_part([tensor[:, :, first - start : last - start] for tensor in rows])
                for target, plane in zip(chunks[chunk][at], planes, strict=True):
                    target[first - chunk * size : last - chunk * size] = plane

    def record_states(self, past: Any, length: int) -> None:
        """Copy the states of a cache that is between two steps, if `length` is an edge."""
        if self.layout.states and length and length % self.chunk_tokens == 0 and length not in self.states:
            self.states = {end: states for end, states in self.states.items() if end in self.wanted}
            self.states[length] = self.layout.copy_states(past)

    def rewind(self, length: int) -> None:
        """Forget what lies beyond `length`, since other tokens may follow there."""
        self.states = {end: states for end, states in self.states.items() if end <= length}
        for chunks in self._chunks.values():
            for chunk in [chunk for chunk in chunks if chunk * self.chunk_tokens >= length]:
                del chunks[chunk]

    def adopt(self, loaded: Mapping[str, Any], length: int) -> dict[str, torch.Tensor]:
        """Keep the checkpoint that a get wrote to `room`, and return the tensors that `KVLayout.build` takes."""
        dense = dict(loaded)
        if length and self.layout.states:
            self.states[length] = {field.name: loaded[field.name] for field in self.layout.states}
        for field in self.layout.windows if length else ():
            paged = loaded[field.name]
            for chunk in _needed(field, self.chunk_tokens, [length]):
                self._chunks[field][chunk] = paged.pool[paged.block_table[chunk]]
            dense[field.name] = torch.cat(list(self._chunks[field].values()), 2)
        return dense

    def at(self, end: int, start: int) -> dict[str, Any] | None:
        """Return the windows and states for a put from `start` to the edge `end`, or None unless all are kept."""
        if self.layout.states and end not in self.states:
            return None
        found: dict[str, Any] = dict(self.states.get(end, {}))
        for field, chunks in self._chunks.items():
            numbers = _needed(field, self.chunk_tokens, [end])
            if not numbers or any(chunk not in chunks for chunk in numbers):
                return None
            numbers = [chunk for chunk in numbers if chunk * self.chunk_tokens >= start]
            pool = torch.stack([chunks[chunk] for chunk in numbers])
            found[field.name] = _paged(pool, numbers, end // self.chunk_tokens)
        return found


def room(layout: KVLayout, chunk_tokens: int, tokens: int, ends: Sequence[int]) -> dict[str, Any]:
    """Return the `out` of a get of `tokens`. Its windows have pages only for hits at `ends`."""
    out: dict[str, Any] = {field.name: layout.empty(field, tokens) for field in layout.fields if not field.window}
    for field in layout.windows:
        numbers, page = _needed(field, chunk_tokens, ends), layout.empty(field, chunk_tokens)
        pool = page.new_empty((len(numbers) or 1, *page.shape))
        out[field.name] = _paged(pool, numbers, tokens // chunk_tokens)
    return out


def _paged(pool: torch.Tensor, numbers: Sequence[int], chunks: int) -> Paged:
    """Return a window of `chunks` chunks, of which `pool` has those with these numbers."""
    pages = {chunk: page for page, chunk in enumerate(numbers)}
    return Paged(pool, [pages.get(chunk, -1) for chunk in range(chunks)], axes="page layer kv token head dim")


def _needed(field: CacheField, chunk_tokens: int, ends: Iterable[int]) -> list[int]:
    """Return the numbers of the chunks that hold a window at any of these edges."""
    span, edges = _span(field, chunk_tokens), [end // chunk_tokens for end in ends]
    return sorted({chunk for edge in edges for chunk in range(max(edge - span, 0), edge)})


def _span(field: CacheField, chunk_tokens: int) -> int:
    """Return how many chunks before an edge hold the `window - 1` tokens that the next token attends to."""
    assert field.window
    return -(-(field.window - 1) // chunk_tokens)

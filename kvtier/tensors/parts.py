"""A caller's `kv` or `out` as a whole: a view of each part, and the blocks of the chain that its rows make."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from kvtier.errors import KVTierError
from kvtier.limits import MAX_TOKENS
from kvtier.memory.buffers import Buffers, HostBuffers
from kvtier.memory.composite import joined
from kvtier.tensors import views
from kvtier.tensors.capture import CallerStream
from kvtier.tensors.chunks import Chunks
from kvtier.tensors.layout import BlockLayout
from kvtier.tensors.paged import KV
from kvtier.tensors.views import KVView


@dataclass(frozen=True, slots=True)
class PartViews:
    """The checked tensors of one call."""

    layout: BlockLayout
    by_name: dict[str, KVView]
    """A put may leave out windows and states."""

    @classmethod
    def of(cls, kv: KV, layout: BlockLayout, name: str, *, writable: bool) -> Self:
        """`name` is the argument's, for errors. Views of an attached pool have been checked already."""
        if isinstance(kv, cls):
            return kv
        if not layout.is_named:
            (part,) = layout.parts
            return cls(layout, {part.name: views.view_of(kv, part, name, writable=writable)})
        _check_names(kv, layout, name, writable)
        given = [part for part in layout.parts if kv[part.name] is not None]
        found = {p.name: views.view_of(kv[p.name], p, f"{name}[{p.name!r}]", writable=writable) for p in given}
        return cls.on_one_device(layout, found)

    @classmethod
    def on_one_device(cls, layout: BlockLayout, found: dict[str, KVView]) -> Self:
        first, *others = found.values()
        if other := next((view for view in others if view.device != first.device), None):
            raise KVTierError(
                f"{first.name} is on the device {first.device}, and {other.name} on {other.device}. "
                "All parts must be on one."
            )
        return cls(layout, found)

    @property
    def device(self) -> torch.device:
        return next(iter(self.by_name.values())).device

    @property
    def has_sides(self) -> bool:
        return len(self.by_name) > len(self.layout.rows)

    @property
    def tokens(self) -> int:
        """How many tokens the parts that a whole prefix needs have room for."""
        return min(
            (self.by_name[own.part.name].tokens * own.part.every for own in self.layout.rows), default=MAX_TOKENS
        )

    def check_pages(self, start: int, stop: int, *, writable: bool) -> None:
        for part in self.layout.parts:
            if part.is_rows:
                self.by_name[part.name].check_pages(start // part.every, stop // part.every, writable=writable)
            elif part.window and part.name in self.by_name:
                self.by_name[part.name].check_window_pages(start, stop)

    def chunks(self, stream: CallerStream, start: int, stop: int) -> Buffers:
        """Return the chain's blocks that hold tokens `start` to `stop`, which is the end of a chunk."""
        if self.layout.rows:
            return joined(self.chunks_by_part(stream, start, stop))
        count = max(stop // self.layout.chunk_tokens - start // self.layout.chunk_tokens, 0)
        marks = np.zeros(count, np.uint8)
        return HostBuffers([[(marks.ctypes.data + at, 1)] for at in range(count)], [1] * count, marks)

    def chunks_by_part(self, stream: CallerStream, start: int, stop: int) -> list[Chunks]:
        first = start // self.layout.chunk_tokens
        count = max(stop // self.layout.chunk_tokens - first, 0)
        return [
            Chunks(self.by_name[own.part.name], own, own.rows, first, count, start // own.part.every, stream)
            for own in self.layout.rows
        ]


def leading(kv: KV, layout: BlockLayout, tokens: int) -> KV:
    """Return a view of the first tokens, arranged as `kv` is. An attached pool has none."""
    if isinstance(kv, PartViews):
        return None
    if not layout.is_named:
        return views.leading(kv, layout.parts[0], tokens)
    parts = {part.name: part for part in layout.parts}
    return {name: views.leading(own, parts[name], tokens) for name, own in kv.items()}


def allocate(layout: BlockLayout, stream: CallerStream, tokens: int, start: int) -> KV:
    """Return dense tensors for a get of up to `tokens`, or None if the GPU is full. What a hit may leave is zero."""
    kv = {}
    for part in layout.parts:
        rows = 1 if part.state else tokens // part.every
        try:
            tensor = stream.allocate(part, rows, start // part.every if part.is_rows else rows)
        except torch.cuda.OutOfMemoryError:
            return None
        kv[part.name] = tensor.view(part.layers, *part.shape) if part.state else tensor
    return kv if layout.is_named else kv[layout.parts[0].name]


def _check_names(kv: KV, layout: BlockLayout, name: str, writable: bool) -> None:
    names = [part.name for part in layout.parts]
    listed = ", ".join(map(repr, names))
    if not isinstance(kv, Mapping):
        raise KVTierError(f"{name} must map each part's name ({listed}) to its tensors, but is a {type(kv).__name__}.")
    if unknown := [key for key in kv if key not in names]:
        raise KVTierError(f"{name} has a part {unknown[0]!r}, which the spec lacks. Its parts are {listed}.")
    for part in layout.parts:
        may_be_none = not (writable or part.is_rows)
        if part.name not in kv or (kv[part.name] is None and not may_be_none):
            advice = " Give None for it if there is none to store here." if may_be_none else ""
            raise KVTierError(f"{name} lacks the part {part.name!r}.{advice}")
    for together in layout.checkpoint_parts:
        given, left_out = ([p.name for p in together if (kv[p.name] is None) == none] for none in (False, True))
        if given and left_out:
            raise KVTierError(f"{name} has {given[0]!r} without {left_out[0]!r}. They are stored together.")
    if all(own is None for own in kv.values()):
        raise KVTierError(f"Every part of {name} is None, so there is nothing to store.")

"""A caller's windows and states, as the memory of side blocks."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import ClassVar

import numpy as np

from kvtier.errors import KVTierError
from kvtier.keys import Key, side_keys
from kvtier.memory.buffers import Buffers, HostBuffers, copy, merge
from kvtier.memory.composite import Concatenated, joined
from kvtier.policy.hits import SideKeys
from kvtier.runtime.waiting import wait_uninterrupted
from kvtier.runtime.workers import run_alone
from kvtier.tensors.capture import CallerStream
from kvtier.tensors.chunks import Chunks
from kvtier.tensors.layout import PartSlice, SideLayout
from kvtier.tensors.parts import PartViews
from kvtier.tensors.views import KVView


def sides_along(layouts: Sequence[SideLayout], keys: Sequence[Key]) -> list[SideKeys]:
    return [SideKeys(layout.span, partial(side_keys, layout.name, keys)) for layout in layouts]


def check_end(tensors: PartViews, position: int, stop: int) -> None:
    """Check that a put's windows and states suit it. It has KV up to `position`, and stores up to `stop`."""
    chunk_tokens = tensors.layout.chunk_tokens
    for part in tensors.layout.parts:
        if part.is_rows or (view := tensors.by_name.get(part.name)) is None:
            continue
        if part.state and position % chunk_tokens:
            raise KVTierError(
                f"{view.name} is the state after {position} tokens, which is no multiple of chunk_tokens, "
                f"{chunk_tokens}. End a step at a chunk's edge and pass that as stop=, or give None for the state."
            )
        if part.state and stop < position:
            raise KVTierError(
                f"{view.name} is the state after {position} tokens, but the tokens or the rows end before that. "
                "Pass the state's position as stop=."
            )
        if part.window and view.tokens < stop:
            raise KVTierError(
                f"{view.name} ends at token {view.tokens}, before the put's end at {stop}. A window too counts from "
                "the first token. If you have only its last rows, pass a Paged with -1 for the pages before them."
            )


def check_room(tensors: PartViews, stop: int) -> None:
    """Check that a get's dense windows reach as far as its rows."""
    for layout in tensors.layout.windows if tensors.layout.rows else ():
        for view in (tensors.by_name[own.part.name] for own in layout.slices):
            if view.table is None and view.tokens < stop:
                raise KVTierError(
                    f"{view.name} ends at token {view.tokens}, but the rows have room for {stop}. A window too counts "
                    "from the first token. To have room for only its last rows, pass a Paged with -1 for the others."
                )


class _SideTensors:
    """What a put's and a get's windows and states have in common."""

    def __init__(self, tensors: PartViews, stream: CallerStream, keys: Sequence[Key]) -> None:
        self._views, self._stream, self._chunk_tokens = tensors.by_name, stream, tensors.layout.chunk_tokens
        self._layouts = [own for own in tensors.layout.sides if own.slices[0].part.name in self._views]
        self.sides = sides_along(self._layouts, keys)

    def _states(self) -> list[Buffers]:
        """Return the blocks of the states. Contiguous ones in host memory go by address, which is much less work."""
        layouts = [own for own in self._layouts if not own.tokens]
        parts = {own.part.name: own.part for layout in layouts for own in layout.slices}
        found = {name: self._views[name].state_addresses() for name in parts}
        addresses = {name: own for name, own in found.items() if own is not None}
        if self._stream.gpu is not None or len(addresses) < len(parts):
            return [joined([self._state_slice(own) for own in layout.slices]) for layout in layouts]
        runs = {name: [(at, part.layer_bytes) for at in addresses[name]] for name, part in parts.items()}
        blocks = [
            merge([runs[own.part.name][own.layers.start : own.layers.stop] for own in layout.slices])
            for layout in layouts
        ]
        return [HostBuffers(blocks, [layout.size_bytes for layout in layouts], self._views)]

    def _state_slice(self, own: PartSlice) -> Chunks:
        return Chunks(self._views[own.part.name].of_layers(own.layers), own, 1, 0, 1, 0, self._stream)

    def _window(self, layout: SideLayout, first: int, stop: int, start: int = 0) -> Buffers:
        step = self._chunk_tokens
        return joined(
            [
                Chunks(self._views[own.part.name], own, step, first, stop - first, start, self._stream)
                for own in layout.slices
            ]
        )

    def _has(self, layout: SideLayout, start: int, stop: int) -> bool:
        return all(view.has(start, stop) for view in self._views_of(layout))

    def _views_of(self, layout: SideLayout) -> list[KVView]:
        return [self._views[own.part.name] for own in layout.slices]

    def _concatenated(self, members: Sequence[Buffers]) -> Concatenated:
        return Concatenated(members, self._stream.gpu is not None)


class SideSource(_SideTensors):
    """A put's `CheckpointSource`. Its states are at the position `end` of the prompt.

    It has windows for the put's own chunks, and for `earlier_chunks` before them.
    """

    def __init__(
        self, tensors: PartViews, stream: CallerStream, prompt: Sequence[Key], end: int, earlier_chunks: int = 0
    ) -> None:
        super().__init__(tensors, stream, prompt)
        self._earlier_chunks = earlier_chunks
        self.is_whole, self.prompt, self._end = len(self._layouts) == len(tensors.layout.sides), prompt, end
        self.are_windows = [bool(own.tokens) for own in self._layouts]
        self.has_states = bool(tensors.layout.states)

    def given(self, first: int, stop: int) -> list[list[int]]:
        at_end = [stop - 1] if stop == self._end > 0 else []
        first -= self._earlier_chunks
        return [list(self._whole_chunks(own, first, stop)) if own.tokens else at_end for own in self._layouts]

    def buffers(self, positions: Sequence[Sequence[int]]) -> Buffers:
        spans = list(zip(self._layouts, positions, strict=True))
        states = self._states() if any(own for layout, own in spans if not layout.tokens) else []
        runs = [(layout, run) for layout, own in spans if layout.tokens for run in _runs(own)]
        return self._concatenated(states + [self._window(layout, run[0], run[-1] + 1) for layout, run in runs])

    def _whole_chunks(self, layout: SideLayout, first: int, stop: int) -> Iterator[int]:
        for position in range(first, stop):
            end = (position + 1) * self._chunk_tokens
            if self._has(layout, end - layout.slices[0].rows, end):
                yield position


class SideDest(_SideTensors):
    """A get's `CheckpointDest`. The caller has the tokens before `start`, and the state there."""

    def __init__(self, tensors: PartViews, stream: CallerStream, keys: Sequence[Key], start: int) -> None:
        super().__init__(tensors, stream, keys)
        self._start, self._windows = start, [own for own in self._layouts if own.tokens]
        self._state = _Watched(self._concatenated(self._states()), threading.Event())
        self._before: HostBuffers | None = None

    def has_room(self, end: int) -> bool:
        stop = end * self._chunk_tokens
        return all(self._has(layout, max(stop - layout.tokens, self._start), stop) for layout in self._windows)

    def buffers(self, end: int) -> Buffers:
        members: list[Buffers] = [self._state]
        for layout in self._windows:
            first, stop = max(end - layout.span, self._start // self._chunk_tokens), end * self._chunk_tokens
            # The first chunk is filled whole if its pages are there, since a later put would take it for whole.
            start = max((first + 1) * self._chunk_tokens - layout.slices[0].rows, self._start)
            if not self._has(layout, start, stop):
                start = max(stop - layout.tokens, self._start)
            members.append(self._window(layout, first, end, start))
        return self._concatenated(members)

    async def keep_state(self) -> None:
        """Before the first token there is no state to keep: it is all zeros."""
        if self._start and self._state.sizes:
            self._before = _zeros(self._state.sizes)
            await _copy(self._state, self._before)

    async def put_state_back(self) -> None:
        if self._state.written.is_set():
            await _copy(self._before or _zeros(self._state.sizes), self._state)


@dataclass(frozen=True, slots=True)
class _Watched:
    """Buffers that note whether anything may have been written to them. Every `cut` shares `written`."""

    inner: Buffers
    written: threading.Event

    rank: ClassVar[int] = Concatenated.rank

    @property
    def sizes(self) -> Sequence[int]:
        return self.inner.sizes

    @property
    def on_gpu(self) -> bool:
        return self.inner.on_gpu

    def cut(self, start: int, stop: int) -> "_Watched":
        return _Watched(self.inner.cut(start, stop), self.written)

    def lend(self) -> HostBuffers | None:
        self.written.set()
        return self.inner.lend()

    async def ready(self) -> None:
        await self.inner.ready()

    def copy_to(self, other: Buffers) -> None:
        copy(self.inner, other)

    def copy_from(self, other: Buffers) -> None:
        self.written.set()
        copy(other, self.inner)


def _runs(positions: Sequence[int]) -> Iterator[list[int]]:
    """Group rising positions into runs without a gap."""
    for _, run in groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
        yield [position for _, position in run]


def _zeros(sizes: Sequence[int]) -> HostBuffers:
    blocks = [np.zeros(size_bytes, np.uint8) for size_bytes in sizes]
    return HostBuffers([[(block.ctypes.data, block.nbytes)] for block in blocks], sizes, blocks)


async def _copy(source: Buffers, dest: Buffers) -> None:
    """Copy on a thread of its own, which works even if the cache is being closed."""
    await source.ready()
    await dest.ready()
    await wait_uninterrupted(run_alone(copy, source, dest))

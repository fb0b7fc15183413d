"""Which blocks hold a spec's parts. Stores outlive releases, so nothing here may change what a block contains.

- The rows of all parts that a whole prefix needs make one block for each chunk. Those blocks are the chain.
- The parts that have the same window make one *side block* for each chunk, which hangs off that chunk's block.
- The states at a position are cut between layers into side blocks, so that their reads, checks and copies overlap.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kvtier.errors import KVTierError
from kvtier.keys import digest
from kvtier.limits import MAX_BLOCK_BYTES, MAX_STATE_BYTES
from kvtier.settings.units import MIB, format_size
from kvtier.tensors.spec import Part

_STATE_BLOCK_BYTES = 4 * MIB
_WIDEST_WORD_BYTES = 16


@dataclass(frozen=True)
class PartSlice:
    """Some layers of one part, as they lie in a block: [layer, kv, token, head, dim]."""

    part: Part
    layers: range
    rows: int

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return len(self.layers), *self.part.dense_shape(self.rows)[1:]

    @cached_property
    def size_bytes(self) -> int:
        return len(self.layers) * self.rows * self.part.layer_bytes


class SideLayout(NamedTuple):
    """What one kind of side block contains."""

    name: bytes
    """Tells its keys from those of other sides."""
    span: int
    """How many blocks before a position a hit there needs."""
    slices: list[PartSlice]
    tokens: int
    """How many tokens before a position a window keeps, or 0 for a state."""

    @property
    def size_bytes(self) -> int:
        return sum(own.size_bytes for own in self.slices)


class BlockLayout:
    """The blocks of some parts, at one chunk size."""

    def __init__(self, parts: Sequence[Part], chunk_tokens: int, *, is_named: bool = True) -> None:
        """`is_named` is False for the one part that a spec without `parts` stands for."""
        self.parts = parts = sorted(parts, key=lambda part: part.name)
        self.chunk_tokens, self.is_named = chunk_tokens, is_named
        for part in parts:
            if chunk_tokens % part.every:
                raise KVTierError(
                    f"The part {part.name!r} has a row for every {part.every} tokens, which does not divide "
                    f"chunk_tokens, {chunk_tokens}. Make chunk_tokens a multiple of {part.every}."
                )
        self.rows = _aligned(_whole(part, chunk_tokens // part.every) for part in parts if part.is_rows)
        self.chunk_bytes = sum(own.size_bytes for own in self.rows) or 1
        """The size of a block of the chain. Without rows it is one byte, for the side blocks to hang off."""
        self.states = _states([part for part in parts if part.state])
        windows = sorted({part.window for part in parts if part.window})
        self.windows = [_window(parts, window, chunk_tokens) for window in windows]
        self.sides = self.states + self.windows
        self.checkpoint_parts = [[part for part in parts if part.state]]
        """The groups of parts that share side blocks."""
        self.checkpoint_parts += [[own.part for own in layout.slices] for layout in self.windows]
        if (chunk_bytes := max(self.chunk_bytes, *(own.size_bytes for own in self.windows), 0)) > MAX_BLOCK_BYTES:
            raise KVTierError(
                f"A chunk would take {format_size(chunk_bytes)}, more than the limit of 1 GiB. Lower chunk_tokens."
            )


def _whole(part: Part, rows: int) -> PartSlice:
    return PartSlice(part, range(part.layers), rows)


def _aligned(slices: Iterable[PartSlice]) -> list[PartSlice]:
    """Order a block's slices so that each starts at a multiple of the words in which it is copied."""
    return sorted(slices, key=lambda own: -math.gcd(own.size_bytes, _WIDEST_WORD_BYTES))


def _window(parts: Sequence[Part], window: int, chunk_tokens: int) -> SideLayout:
    """Hits end at a chunk's edge, so of a window that is shorter than a chunk only the chunk's last rows are kept."""
    # The next token attends to `window - 1` earlier ones. An even count keeps the rows in whole pages of a pool.
    span = -(-(window - 1) // chunk_tokens)
    tokens = min(window - window % 2, span * chunk_tokens)
    slices = _aligned(_whole(part, min(tokens, chunk_tokens)) for part in parts if part.window == window)
    return SideLayout(digest({"window": window}), span, slices, tokens)


def _states(parts: Sequence[Part]) -> list[SideLayout]:
    if sum(part.row_bytes for part in parts) > MAX_STATE_BYTES:
        raise KVTierError(f"The state parts take more than the limit of {format_size(MAX_STATE_BYTES)} together.")
    blocks: list[list[PartSlice]] = []
    room_bytes = 0
    for part in parts:
        if part.layer_bytes > MAX_BLOCK_BYTES:
            raise KVTierError(f"One layer of the part {part.name!r} takes more than the limit of 1 GiB.")
        first = 0
        while first < part.layers:
            if room_bytes < part.layer_bytes:
                blocks.append([])
                room_bytes = max(_STATE_BLOCK_BYTES, part.layer_bytes)
            layers = range(first, min(first + room_bytes // part.layer_bytes, part.layers))
            blocks[-1].append(PartSlice(part, layers, 1))
            first, room_bytes = layers.stop, room_bytes - len(layers) * part.layer_bytes
    return [SideLayout(digest({"state": at}), 1, _aligned(own), 0) for at, own in enumerate(blocks)]

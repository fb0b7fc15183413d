"""`ReplicaLayout`: what a model's chunks and checkpoints take, over all the ranks of one copy of the model."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self

from kvtier.limits import MAX_BLOCK_BYTES
from kvtier.policy.compression import PACKED_DTYPE
from kvtier.settings.units import format_size
from kvtier.stored_sizes import MAX_SAVING, is_possible, saving_for, stored_bytes
from kvtier.tensors.layout import BlockLayout, PartSlice
from kvtier.tensors.spec import Part
from kvtier.tools.sizing.model import ModelSize, kv_heads

PACKING_RATIO = 1.39
"""The raw bytes of bfloat16 KV for each stored byte, as measured on real models. docs/performance.md has the table."""
MAX_PACKING_RATIO = 1.95

Savings = dict[tuple[bool, int], int]
"""Each kind of block's saving, as `kvtier.stored_sizes` has it, by whether it is a side block and by its raw size."""


class ReplicaLayout(BlockLayout):
    """The cache's own layout for one rank, in which `chunk_bytes` and each of `sides` is summed over the ranks.

    It refuses what a cache would refuse, such as a chunk that is no multiple of a part's `every`.
    """

    def __init__(self, model: ModelSize, chunk_tokens: int, ranks: int = 1) -> None:
        super().__init__([_share(part, ranks) for part in model.parts], chunk_tokens)
        # With more ranks than heads, several ranks hold copies of one head.
        rows = [(part, -(-ranks // _heads(part))) for part in model.parts if part.is_rows]
        rows_bytes = sum(part.row_bytes * (chunk_tokens // part.every) * copies for part, copies in rows)
        self.chunk_bytes = rows_bytes or self.chunk_bytes * ranks
        self.sides = [side._replace(slices=side.slices * ranks) for side in self.sides]
        self.side_bytes = [side.size_bytes for side in self.sides]
        self.savings: Savings = {}
        self.packing_ratio = 1.0
        """The ratio that was assumed for bfloat16, or 1 if no block is packed."""
        self._ranks, self._real_sides = ranks, self.sides
        self.largest_block_bytes = max([self.chunk_bytes, *self.side_bytes])
        """The largest block that the ranks store together, which `join_states` leaves as it is."""

    def join_states(self) -> None:
        """Make one side block of a position's states, which come and go together. That makes a replay much quicker."""
        states = [side for side in self.sides if not side.tokens]
        if states and sum(side.size_bytes for side in states) <= MAX_BLOCK_BYTES:
            joined = states[0]._replace(slices=[own for side in states for own in side.slices])
            self.sides = [joined, *(side for side in self.sides if side.tokens)]
            self.side_bytes = [side.size_bytes for side in self.sides]

    def packed(self, ratio: float) -> Self:
        """Return this layout with the sizes that flash and the shared tier store, if bfloat16 shrinks by `ratio`."""
        stored, savings = copy(self), Savings()

        def shrink(is_side: bool, size_bytes: int, slices: Sequence[PartSlice]) -> int:
            saving = savings.setdefault((is_side, size_bytes), _saving(size_bytes, slices, self._ranks, ratio))
            return stored_bytes(size_bytes, saving)

        stored.chunk_bytes = shrink(False, self.chunk_bytes, self.rows)
        stored.side_bytes = [shrink(True, side.size_bytes, side.slices) for side in self.sides]
        real_bytes = [shrink(True, side.size_bytes, side.slices) for side in self._real_sides]
        stored.largest_block_bytes = max([stored.chunk_bytes, *real_bytes])
        if any(savings.values()):
            stored.savings, stored.packing_ratio = savings, ratio
        return stored

    def checkpoint_bytes(self, chunks: int) -> int:
        """Return the size of the windows and states that a hit after this many chunks needs."""
        return sum(size * min(side.span, chunks) for side, size in zip(self.sides, self.side_bytes, strict=True))

    def prefix_bytes(self, chunks: int) -> int:
        """Return the size of this many chunks, with the checkpoint at their end."""
        return chunks * self.chunk_bytes + self.checkpoint_bytes(chunks)


def packing_json(raw: ReplicaLayout, stored: ReplicaLayout) -> dict[str, Any]:
    return {"ratio": stored.packing_ratio, "chunk_bytes": raw.chunk_bytes, "stored_chunk_bytes": stored.chunk_bytes}


def describe_packing(raw: ReplicaLayout, stored: ReplicaLayout) -> str:
    if not stored.savings:
        return "None, so blocks are stored at their own size."
    sizes = (format_size(layout.prefix_bytes(1)) for layout in (raw, stored))
    chunk = "a chunk with its checkpoint" if raw.sides else "a chunk"
    return "bfloat16 is taken to shrink {:g} times, so {}, of {}, is stored in {}.".format(
        stored.packing_ratio, chunk, *sizes
    )


def writers(model: ModelSize, ranks: int) -> int:
    """Return how many ranks store blocks of their own. With MLA alone, all have the same bytes and share one copy."""
    is_latent = model.main_part.is_rows and kv_heads(model.main_part) is None
    return 1 if is_latent and all(_heads(part) == 1 for part in model.parts) else ranks


def _saving(size_bytes: int, slices: Sequence[PartSlice], ranks: int, ratio: float) -> int:
    """Return the saving of what the ranks store together. Only bfloat16 shrinks, and each rank saves whole pages."""
    packed_bytes = sum(own.size_bytes for own in slices if own.part.dtype == PACKED_DTYPE)
    share = packed_bytes / max(sum(own.size_bytes for own in slices), 1)
    each_saving = min(round(128 * share * (1 - 1 / ratio)), MAX_SAVING)
    each_bytes = -(-size_bytes // ranks)
    if not (each_saving and is_possible(each_bytes, each_saving)):
        return 0
    saving = saving_for(size_bytes, ranks * stored_bytes(each_bytes, each_saving))
    return saving if is_possible(size_bytes, saving) else 0


def _heads(part: Part) -> int:
    """Return into how many pieces ranks can split a part. A state is split along its first axis."""
    return part.shape[0] if part.state else kv_heads(part) or 1


def _share(part: Part, ranks: int) -> Part:
    if _heads(part) == 1:
        return part
    shape = list(part.shape)
    shape[0 if part.state else -2] = -(-_heads(part) // ranks)
    return replace(part, shape=tuple(shape))

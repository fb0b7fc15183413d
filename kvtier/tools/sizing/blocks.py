"""`ReplicaLayout`: what a model's chunks and checkpoints take, over all the ranks of one copy of the model."""

from dataclasses import replace

from kvtier.limits import MAX_BLOCK_BYTES
from kvtier.tensors.layout import BlockLayout
from kvtier.tensors.spec import Part
from kvtier.tools.sizing.model import ModelSize, kv_heads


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
        self._spans = [(side.span, side.size_bytes) for side in self.sides]
        self.largest_block_bytes = max([self.chunk_bytes, *(size_bytes for _, size_bytes in self._spans)])
        """The largest block that the ranks store together, which `join_states` leaves as it is."""

    def join_states(self) -> None:
        """Make one side block of a position's states, which come and go together. That makes a replay much quicker."""
        states = [side for side in self.sides if not side.tokens]
        if states and sum(side.size_bytes for side in states) <= MAX_BLOCK_BYTES:
            joined = states[0]._replace(slices=[own for side in states for own in side.slices])
            self.sides = [joined, *(side for side in self.sides if side.tokens)]

    def checkpoint_bytes(self, chunks: int) -> int:
        """Return the size of the windows and states that a hit after this many chunks needs."""
        return sum(size_bytes * min(span, chunks) for span, size_bytes in self._spans)

    def prefix_bytes(self, chunks: int) -> int:
        """Return the size of this many chunks, with the checkpoint at their end."""
        return chunks * self.chunk_bytes + self.checkpoint_bytes(chunks)


def writers(model: ModelSize, ranks: int) -> int:
    """Return how many ranks store blocks of their own. With MLA alone, all have the same bytes and share one copy."""
    is_latent = model.main_part.is_rows and kv_heads(model.main_part) is None
    return 1 if is_latent and all(_heads(part) == 1 for part in model.parts) else ranks


def _heads(part: Part) -> int:
    """Return into how many pieces ranks can split a part. A state is split along its first axis."""
    return part.shape[0] if part.state else kv_heads(part) or 1


def _share(part: Part, ranks: int) -> Part:
    if _heads(part) == 1:
        return part
    shape = list(part.shape)
    shape[0 if part.state else -2] = -(-_heads(part) // ranks)
    return replace(part, shape=tuple(shape))

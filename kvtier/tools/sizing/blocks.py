"""`BlockSizes`: what a model's chunks and checkpoints take in a tier, over all the ranks of one copy of the model."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from kvtier.tensors.layout import BlockLayout
from kvtier.tensors.spec import Part
from kvtier.tools.sizing.model import ModelSize, kv_heads


class SideSize(NamedTuple):
    """The size of one kind of side block, and how many of them a hit needs."""

    name: bytes
    span: int
    size_bytes: int


@dataclass(frozen=True, slots=True)
class BlockSizes:
    """The sizes of the blocks that the cache's own `BlockLayout` gives a model, each summed over the ranks."""

    chunk_bytes: int
    """The rows of one chunk. A model without rows has one byte there for each rank."""
    sides: tuple[SideSize, ...] = ()

    @classmethod
    def of(cls, model: ModelSize, chunk_tokens: int, ranks: int = 1) -> Self:
        """Return the sizes in memory, where each rank keeps its share. Raise if a cache would refuse the chunk size."""
        layout = BlockLayout([_share(part, ranks) for part in model.parts], chunk_tokens)
        # With more ranks than heads, several ranks hold copies of one head.
        rows = [(part, -(-ranks // _heads(part))) for part in model.parts if part.is_rows]
        chunk_bytes = sum(part.row_bytes * (chunk_tokens // part.every) * copies for part, copies in rows)
        sides = (SideSize(side.name, side.span, side.size_bytes * ranks) for side in layout.sides)
        return cls(chunk_bytes or layout.chunk_bytes * ranks, tuple(sides))

    @classmethod
    def persistent(cls, model: ModelSize, chunk_tokens: int, ranks: int = 1) -> Self:
        """Return the sizes in a tier that the ranks share."""
        return cls.of(model, chunk_tokens, writers(model, ranks))

    def checkpoint_bytes(self, chunks: int) -> int:
        """Return the size of the windows and states that a hit after this many chunks needs."""
        return sum(side.size_bytes * min(side.span, chunks) for side in self.sides)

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

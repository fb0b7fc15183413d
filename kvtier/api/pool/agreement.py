"""Making the ranks of one model see the same loads end, with the same hits, and the same pages come free.

Every rank has the same list of things that it waits for. One all-reduce of their figures settles them all.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kvtier.errors import KVTierError

AllReduce = Callable[[Any], object]
"""Replaces each entry of an int64 tensor on the CPU with its minimum over all ranks, in place or in a new tensor."""

_MAX_FINGERPRINT = 1 << 40


class Figures(NamedTuple):
    """How a load has ended, on one rank or on all. Pages that have come free count as a load of no tokens."""

    shortest: int
    longest: int
    matched: int


def agreed(
    all_reduce: AllReduce, ids: Sequence[tuple[int, ...]], own: Sequence[Figures | None]
) -> list[Figures | None]:
    """Return the figures over all ranks, or None for what has not ended on every one. `ids` tell the entries apart."""
    import torch

    fingerprint = hash(tuple(ids)) % _MAX_FINGERPRINT + 1  # integers hash alike in every process
    rows = [(fingerprint, -fingerprint, 0), *((f.shortest, -f.longest, f.matched) if f else (-1, 0, 0) for f in own)]
    mine = torch.tensor(rows, dtype=torch.int64, device="cpu").view(-1)
    result = all_reduce(values := mine.clone())
    values = result.cpu() if isinstance(result, torch.Tensor) else values
    if values.shape != mine.shape or not values[:2].equal(mine[:2]) or (values > mine).any():
        raise KVTierError(
            "The ranks cannot agree. all_reduce must take the minimum, and every rank must load, preempt and release "
            "the same requests in the same order between two polls."
        )
    return [
        Figures(low, -high, matched) if low >= 0 else None for low, high, matched in values.view(-1, 3)[1:].tolist()
    ]

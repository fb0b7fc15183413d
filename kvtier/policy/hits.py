"""The hit rule: at which positions a prefix can be restored. Every cache, integration and simulator decides by it.

A model keeps rows for every token, and perhaps windows and states. The rows are the chain. A window's or a state's
blocks are *side blocks*: each hangs off one block of the chain, so losing it never cuts the chain. A prefix of `end`
blocks can be restored if

1. the chain has all blocks before `end`, and
2. each side has its blocks at the `span` positions before `end`. A state's span is 1.

The side blocks that one position needs are its *checkpoint*. A hit at one position implies none below it. So a caller
cannot shorten a hit afterwards, and ranks have to agree on a set of positions.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from itertools import compress
from typing import NamedTuple

from kvtier.keys import Key


class SideKeys(NamedTuple):
    """One kind of side block, along one chain."""

    span: int
    """How many blocks before a position a hit there needs."""
    at: Callable[[Sequence[int]], list[Key]]
    """Returns the keys of those that hang off the chain's blocks at some positions."""


def needed(ends: Iterable[int], span: int, first: int = 0) -> list[int]:
    """Return the positions of a side's blocks that hits at the rising `ends` need, from `first` on."""
    positions: list[int] = []
    for end in ends:
        positions += range(max(end - span, first), end)
        first = max(first, end)
    return positions


def restorable(ends: Sequence[int], span: int, held: Container[int], first: int = 0) -> list[int]:
    """Return those of the rising `ends` that a side allows, given the positions at which its blocks are held."""
    allowed, whole_from = [], first  # the side has no gap from `whole_from` on, as far as it was looked at
    looked_to = first
    for end in ends:
        for position in range(max(end - span, looked_to), end):
            if position not in held:
                whole_from = position + 1
        looked_to = max(looked_to, end)
        if whole_from <= max(end - span, first):
            allowed.append(end)
    return allowed


def hit_ends(
    ends: Sequence[int], sides: Iterable[SideKeys], are_held: Callable[[list[Key]], Iterable[object]], first: int = 0
) -> list[int]:
    """Return those of the rising `ends` that all sides allow. The chain must reach each of them."""
    for side in sides:
        positions = needed(ends, side.span, first)
        ends = restorable(ends, side.span, set(compress(positions, are_held(side.at(positions)))), first)
    return list(ends)

"""What is known of a run when it is used, as one number.

A request's blocks are *new*, or its conversation's *own* from earlier turns, or *shared*: used more often than
one conversation explains, as a system prompt is. Counts and gaps go by powers of two.
"""

import math
from dataclasses import dataclass, field

from kvtier.eviction.learned.runs import Runs

_NEW, _OWN, _SHARED = 0, 1, 2  # shared blocks have a role from here on, by their uses

_TURNS, _SIZES, _GAPS, _USES = 5, 8, 13, 6

SHAPES = ((_SIZES, _USES + 1), (_USES, _GAPS), (2, 2, _TURNS, _SIZES, _GAPS))
"""The features of a first turn's new blocks, of shared blocks, and of a later turn's. Kinds count through them."""

_FIRST_SHARED = math.prod(SHAPES[0])
_FIRST_LATER = _FIRST_SHARED + math.prod(SHAPES[1])


@dataclass(slots=True)
class TreeWalk:
    """One request's way down the prefix tree, so far."""

    runs: list[tuple[int, int, int]] = field(default_factory=list)
    """The runs on the way, each with its role and the time at which it began."""
    new_blocks: int = 0
    turn: int = 0
    gap: int = 0
    branches: bool = False
    """Whether it leaves the last turn's path, rather than going on from its end."""
    under: int = _OWN
    """The role of the last shared blocks."""

    def adds(self, count: int) -> tuple[int, int, int]:
        """Return the role, uses and gap of blocks that are not known."""
        self.new_blocks += count
        return _NEW, 1, 0

    def passes(self, runs: Runs, source: int, count: int) -> tuple[int, int, int]:
        """Return the role, uses and gap of blocks of an earlier run. The gap between uses is smoothed."""
        uses, age = runs.uses[source] + 1, runs.age(source)
        gap = math.isqrt(age * (runs.gap[source] or age))
        if uses > runs.turn[source] + 2:
            self.turn, self.under = 0, _SHARED + min((uses - 1).bit_length() - 2, _USES - 1)
            return self.under, uses, gap
        self.turn, self.gap = runs.turn[source] + 1, gap
        self.branches = count < runs.left[source] or not runs.last[source]
        return _OWN, uses, gap

    def ends_in(self, run: int, role: int) -> bool:
        return bool(run and self.runs) and self.runs[-1][:2] == (run, role)

    def label(self, runs: Runs) -> list[int]:
        """Set the kind of each of the walk's runs from what is now known. Return those runs that still have blocks."""
        self.runs = [(run, role, born) for run, role, born in self.runs if runs.left[run] and runs.born[run] == born]
        size = min(self.new_blocks.bit_length(), _SIZES - 1)
        turn = min((self.turn - 1).bit_length(), _TURNS - 1)
        for run, role, _ in self.runs:
            if role >= _SHARED:
                kind = _FIRST_SHARED + (role - _SHARED) * _GAPS + _gap_class(runs.gap[run])
            elif self.turn:
                kind = (((role * 2 + self.branches) * _TURNS + turn) * _SIZES + size) * _GAPS
                kind += _FIRST_LATER + _gap_class(self.gap)
            else:
                kind = size * (_USES + 1) + self.under - _OWN
            runs.kind[run], runs.turn[run], runs.last[run] = kind, self.turn, run == self.runs[-1][0]
        return [run for run, _, _ in self.runs]


def _gap_class(gap: int) -> int:
    return min((gap >> 3).bit_length(), _GAPS - 1)

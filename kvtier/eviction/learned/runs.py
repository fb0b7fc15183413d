"""Which run each block is in, resident or remembered, and how long runs have waited to be used again."""

from array import array
from collections.abc import Sequence
from itertools import compress, groupby

import numpy as np
from numpy.typing import NDArray

from kvtier.columns import Column, Numbers, column, extend, fill, pick
from kvtier.eviction.learned.hazards import Waits

WINDOW = 2048
"""No scan looks at more runs than this, so none is a long stall."""

SCALES = 0.5, 1, 2, 4
"""The sizes for which hits are estimated, in times the tier's own. `sizes` explains a run's level among them."""


class Runs:
    """All runs, as columns. Run 0 stands for none."""

    def __init__(self) -> None:
        self.now = 0
        self.of = column("I")
        """Each slot's run. The other columns are indexed by run."""
        self.born = array("Q", [0])
        self.kind, self.size, self.left, self.uses, self.turn, self.gap = (array("Q", [0]) for _ in range(6))
        self.last, self.ready = array("B", [0]), array("B", [0])
        """Whether a run ended its request, and whether it may have an evictable block."""
        self.level = array("B", [0])
        self.blocks_at, self.reuses_at = [0] * (len(SCALES) + 1), [0] * (len(SCALES) + 1)
        """By level: the blocks that are there, and those that have been used again from there."""
        self.members: dict[int, Column] = {}
        """Each run's resident slots, head first. The lists have stale entries too."""
        self._counted = array("Q", [0])  # the age up to which its wait has been reported
        self._spare: list[int] = []
        self._ended = array("q")  # rows of `Waits`
        self._scans = 0

    def __len__(self) -> int:
        return len(self.born)

    def grow(self, extra: int) -> None:
        extend(extra, self.of)

    def age(self, run: int) -> int:
        return self.now - self.born[run]

    @property
    def samples(self) -> int:
        """How many samples cover all runs."""
        return -(-len(self) // WINDOW)

    def sample(self, flags: NDArray[np.integer], number: int) -> Numbers:
        """Return the flagged runs among every so many. Neighbours would be a poor sample, since they are of one age."""
        first = number % (step := self.samples)
        return first + step * np.flatnonzero(flags[first::step])

    def begin(self, uses: int) -> int:
        if not self._spare:
            self._spare.append(len(self))
            extend(1, self.born, self.kind, self.size, self.left, self.uses, self.turn, self.gap)
            extend(1, self.last, self.ready, self.level, self._counted)
        run = self._spare.pop()
        self.born[run], self.uses[run], self.size[run], self._counted[run] = self.now, uses, 0, 0
        self.level[run] = 0
        return run

    def begin_beside(self, slots: Sequence[int], parent: int, *, reused: bool) -> int:
        """Put side blocks in a new run. Its size stays 0, so that its waits are not evidence beside the chain's own."""
        run = self.begin(1 + reused)
        self.move(slots, 0, run)
        self.kind[run], self.size[run] = self.kind[self.of[parent]], 0
        return run

    def move(self, slots: Sequence[int], source: int, run: int) -> None:
        """These blocks are used, and so leave the run that they were in, if any."""
        fill(self.of, slots, run)
        self.members.setdefault(run, array("I")).extend(slots)
        self.size[run] += len(slots)
        self.left[run] += len(slots)
        self.blocks_at[self.level[run]] += len(slots)
        if source:
            self._end(source, len(slots), reused=True)

    def forget(self, slots: Sequence[int]) -> None:
        sources = pick(self.of, slots)
        fill(self.of, slots, 0)
        for run, group in groupby(sources):
            self._end(run, len(list(group)), reused=False)

    def waits(self) -> Waits:
        """Return the waits that have ended since the last call, and those of some runs that still wait."""
        self._scans += 1
        runs = self.sample(view(self.left), self._scans)
        kinds, since, left, sizes = (view(each)[runs] for each in (self.kind, self._counted, self.left, self.size))
        view(self._counted)[runs] = ages = self.now - view(self.born)[runs]
        ended, self._ended = np.reshape(self._ended, (-1, len(Waits._fields))).T, array("q")
        waits = Waits(*np.concatenate((ended, (kinds, since, ages, left, sizes, np.zeros_like(runs))), axis=1))
        return waits if waits.size.all() else Waits(*(each[waits.size > 0] for each in waits))

    def skip_waits(self) -> Waits:
        """Count all waits so far as reported, and return none."""
        view(self._counted)[:], self._ended = self.now - view(self.born), array("q")
        return Waits(*np.zeros((len(Waits._fields), 0), np.int64))

    def _end(self, run: int, count: int, *, reused: bool) -> None:
        self._ended.extend((self.kind[run], self._counted[run], self.age(run), count, self.size[run], reused))
        self.blocks_at[level := self.level[run]] -= count
        self.reuses_at[level] += count * reused
        self.left[run] = left = self.left[run] - count
        if not left:
            self.ready[run] = False
            self.members.pop(run, None)
            self._spare.append(run)
        elif len(members := self.members.get(run, ())) > 2 * left:
            self.members[run] = array("I", dict.fromkeys(compress(members, map(run.__eq__, pick(self.of, members)))))


def view(numbers: Column) -> Numbers:
    """The column cannot grow while this lives."""
    return np.frombuffer(numbers, np.int64)

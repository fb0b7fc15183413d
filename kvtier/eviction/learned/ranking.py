"""The run with the lowest score. Scores move with age, so runs are ranked afresh every few requests."""

import heapq
import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from kvtier.columns import Numbers
from kvtier.eviction.learned.hazards import HazardModel
from kvtier.eviction.learned.runs import Runs, view

_RANKINGS_PER_TURNOVER = 32
_MIN_CANDIDATES, _CANDIDATE_SHARE = 16, 8
_OLDEST_DISCOUNT = 0.85
"""Scales the oldest run's score, and fades out over the older half. Where scores differ only by chance, that is LRU."""


class Ranking:
    """A heap of the lowest-scoring runs that may have a block to evict."""

    def __init__(self, runs: Runs, model: HazardModel) -> None:
        self._runs, self._model = runs, model
        self._heap: list[tuple[float, int, int, int]] = []  # score, birth, kind, run
        self._bar = -math.inf  # the heap has every ready run that scores less
        self._offered: set[int] = set()
        self._due = self._scans = 0

    def offer(self, runs: Iterable[int]) -> None:
        """Learn that these runs may now have an evictable block, or another kind."""
        for run in filter(None, set(runs)):
            self._runs.ready[run] = True
            self._offered.add(run)

    def park(self, run: int) -> None:
        """Pass over a run that has no evictable block, until it is offered again."""
        self._runs.ready[run] = False

    def lowest(self) -> int:
        """Return a run that is not parked, or 0."""
        runs, heap = self._runs, self._heap
        if runs.now >= self._due:
            heap.clear()
        for run in self._offered if heap else ():
            if runs.ready[run] and (score := self._model.score(runs.kind[run], runs.age(run))) < self._bar:
                heapq.heappush(heap, (score, runs.born[run], runs.kind[run], run))
        self._offered.clear()
        while heap or self._rank():
            _, born, kind, run = heap[0]
            if runs.ready[run] and runs.born[run] == born and runs.kind[run] == kind:
                return run
            heapq.heappop(heap)
        return 0

    def _rank(self) -> bool:
        """Fill the heap. If there are very many runs, only a sample is ranked."""
        runs = self._runs
        for _ in range(runs.samples):
            self._scans += 1
            if len(ready := runs.sample(np.frombuffer(runs.ready, np.uint8), self._scans)):
                break
        else:
            return False
        born, kinds = view(runs.born)[ready], view(runs.kind)[ready]
        scores = scores_of(runs, self._model, ready)
        lowest = np.argsort(scores)[: max(len(ready) // _CANDIDATE_SHARE, _MIN_CANDIDATES)]
        self._heap[:] = sorted(zip(*(each[lowest].tolist() for each in (scores, born, kinds, ready)), strict=True))
        self._bar = self._heap[-1][0] if len(lowest) < len(ready) or runs.samples > 1 else math.inf
        self._due = runs.now + max(len(ready) // _RANKINGS_PER_TURNOVER, 2)
        return True


def scores_of(runs: Runs, model: HazardModel, among: Numbers) -> NDArray[np.float64]:
    born = view(runs.born)[among]
    scores = model.scores(view(runs.kind)[among], runs.now - born)
    oldest = np.argsort(born, kind="stable")[: len(among) // 2 + 1]
    scores[oldest] *= _OLDEST_DISCOUNT + np.arange(len(oldest)) * ((1 - _OLDEST_DISCOUNT) / len(oldest))
    return scores

"""Estimates of the hits that the tier would have at other sizes, from the runs that it remembers.

Each run has a *level*: the number of the smallest size at which it would still be held. A run begins at level 0, and
rises when it has one of the lowest scores in a size that is over its room. A use hits at that size and all larger ones.
"""

from itertools import accumulate

import numpy as np

from kvtier.eviction.learned.hazards import HazardModel
from kvtier.eviction.learned.ranking import scores_of
from kvtier.eviction.learned.runs import SCALES, Runs, view

_TRIMS_PER_TURNOVER = 12


class SizeEstimates:
    """Raises the levels of runs as new blocks come."""

    def __init__(self, runs: Runs, model: HazardModel) -> None:
        self._runs, self._model = runs, model
        self._uses = self._scans = 0
        self._trimmed_blocks = 0.0  # what level 0 held after the last trim

    def note_uses(self, count: int, capacity_bytes: int, remembered_bytes: int) -> None:
        """Call it after the blocks have moved to their new runs."""
        self._uses += count
        blocks_at = self._runs.blocks_at
        capacity_blocks = capacity_bytes * sum(blocks_at) / max(remembered_bytes, 1)
        # One trim looks at a sample of the runs, so it must not take much of what those have.
        step_blocks = capacity_blocks / self._runs.samples / _TRIMS_PER_TURNOVER
        if blocks_at[0] > max(self._trimmed_blocks + step_blocks, SCALES[0] * capacity_blocks):
            self._trim(capacity_blocks, step_blocks)
            self._trimmed_blocks = blocks_at[0]

    def stats(self) -> dict[str, int]:
        hits = zip(SCALES, accumulate(self._runs.reuses_at), strict=False)
        return {"uses": self._uses} | {f"hits_at_{scale:g}x": count for scale, count in hits}

    def _trim(self, capacity_blocks: float, step_blocks: float) -> None:
        """Bring each size to half a step under its room, so that it is right on average."""
        runs, blocks_at = self._runs, self._runs.blocks_at
        self._scans += 1
        levels, sample = np.frombuffer(runs.level, np.uint8), runs.sample(view(runs.left), self._scans)
        if not len(held := sample[levels[sample] < len(SCALES)]):
            return
        scores = scores_of(runs, self._model, held)
        scores[view(runs.born)[held] == runs.now] = np.inf  # a tier of any size takes the latest request in
        order = held[np.argsort(scores)]
        blocks, before = view(runs.left)[order], levels[order]
        after, total_blocks = before.copy(), 0
        for level, scale in enumerate(SCALES):
            total_blocks += blocks_at[level]
            if (excess := total_blocks - scale * capacity_blocks + step_blocks / 2) > 0:
                inside = np.flatnonzero(before <= level)
                leaving = inside[: np.searchsorted(blocks[inside].cumsum() - blocks[inside] / 2, excess)]
                after[leaving] = level + 1
        change = np.bincount(after, blocks, len(blocks_at)) - np.bincount(before, blocks, len(blocks_at))
        blocks_at[:] = (blocks_at + change).astype(int).tolist()
        levels[order] = after

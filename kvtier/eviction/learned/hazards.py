"""How likely a run of each kind is to be used at each age, and so what keeping it is worth.

The *hazard* is the rate of reuse among runs that have waited so long. Most kinds are rare, so it is not estimated
for each: it is one curve over age, times a factor for each of the kind's features, fitted to reuses and to waiting
time by iterative scaling. A run's *score* is the most hits per unit of room and time that keeping it can give, over
any horizon.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier.columns import Numbers

Table = NDArray[np.float32]

_BINS, _BINS_PER_DOUBLING = 40, 2
_LAST_PLACE = _BINS - 1.001
_WIDTHS = np.diff(2 ** (np.arange(_BINS + 1) / _BINS_PER_DOUBLING)).astype(np.float32)[:, None]

_HALF_LIFE = 8000  # requests
_SCORING_STEPS = 2
_MAX_EVIDENCE = 60_000  # what a float16 can hold
_FIRST_HAZARD = 0.05  # the same in every bin is LRU
_CURVE_PRIOR, _FACTOR_PRIOR = 2.0, 4.0  # how many runs, and reuses, the default is worth
_NEARNESS = (np.exp(-0.2 * np.subtract.outer(np.arange(_BINS), np.arange(_BINS)) ** 2) + 0.02).astype(np.float32)
"""How much what happens at one age says of a factor at another."""


class Waits(NamedTuple):
    """Waits for reuse, as columns. In each row, some `blocks` of a run of some `size` waited between two ages."""

    kind: Numbers
    since: Numbers
    until: Numbers
    blocks: Numbers
    size: Numbers
    reused: Numbers


class HazardModel:
    """The fitted hazards and their scores. Its tables are indexed by kind and age bin."""

    def __init__(self, shapes: Sequence[tuple[int, ...]]) -> None:
        edges = list(accumulate(map(math.prod, shapes), initial=0))
        self._families = [(slice(*kinds), _Family(shape)) for kinds, shape in zip(pairwise(edges), shapes, strict=True)]
        self._reuses, self._waited = np.zeros((2, edges[-1], _BINS), np.float32)
        self._scores = _scores(np.full_like(self._reuses, _FIRST_HAZARD))
        self._fitted_at = 0

    def score(self, kind: int, age: int) -> float:
        place = min(math.log2(age + 1) * _BINS_PER_DOUBLING, _LAST_PLACE)
        young, old = self._scores.item(kind, int(place)), self._scores.item(kind, int(place) + 1)
        return young + (old - young) * (place % 1)

    def scores(self, kinds: Numbers, ages: Numbers) -> NDArray[np.float64]:
        bins = (places := _places(ages)).astype(int)
        young, old = self._scores[kinds, bins], self._scores[kinds, bins + 1]
        scores: NDArray[np.float64] = young + (old - young) * (places - bins)
        return scores

    def fit(self, waits: Waits, now: int) -> Iterator[None]:
        """Yield between the steps, each of which is short enough for an event loop. The scores change at the last."""
        yield
        kept, self._fitted_at = 0.5 ** ((now - self._fitted_at) / _HALF_LIFE), now
        self._reuses *= kept
        self._waited *= kept
        if len(waits.kind):
            yield from self._count(waits)
        yield
        hazards = []
        for kinds, family in self._families:
            hazards.append((yield from family.fit(self._reuses[kinds], self._waited[kinds])))
        scores = []
        for part in np.array_split(np.concatenate(hazards), _SCORING_STEPS):
            yield
            scores.append(_scores(part))
        self._scores = np.concatenate(scores)

    def evidence(self) -> bytes:
        return np.stack((self._reuses, self._waited)).clip(0, _MAX_EVIDENCE).astype("<f2").tobytes()

    def restore(self, evidence: bytes, now: int) -> bool:
        """Put earlier `evidence` in the place of all that was seen. Return False if it is of another shape."""
        if len(evidence) != 2 * 2 * self._waited.size:
            return False
        tables = np.nan_to_num(np.frombuffer(evidence, "<f2").astype(np.float32)).clip(0, _MAX_EVIDENCE)
        self._reuses, self._waited = tables.reshape(2, *self._waited.shape)
        self._fitted_at = now
        return True

    def _count(self, waits: Waits) -> Iterator[None]:
        """A long run is more evidence than a short one, but not in proportion, since its blocks go together."""
        roots = np.sqrt(waits.size)
        weights = waits.blocks / roots / roots.mean()
        places = _places(np.concatenate((np.maximum(waits.until, 0.5), waits.since)))
        bins, signed = places.astype(int), np.concatenate((weights, -weights))
        cells = np.tile(waits.kind, 2) * _BINS + bins
        ends, within = (self._sum(cells, each) for each in (signed, signed * (places - bins)))
        yield
        self._waited += np.maximum(within - ends.cumsum(axis=1), 0)
        self._reuses += self._sum(cells[: len(weights)], weights * waits.reused)

    def _sum(self, cells: Numbers, weights: NDArray[np.float64]) -> Table:
        return np.bincount(cells, weights, self._waited.size).astype(np.float32).reshape(self._waited.shape)


class _Family:
    """Kinds that have the same features."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        alone = np.where(np.eye(len(shape), dtype=bool), shape, 1)  # each feature's axis, with the others at 1
        self._factors = [np.ones((*axes, _BINS), np.float32) for axes in alone]

    def fit(self, reuses: Table, waited: Table) -> Generator[None, None, Table]:
        """Do one sweep of iterative scaling, from the last fit. A bin without evidence is like the one before it."""
        reuses, waited = reuses.reshape(*self._shape, _BINS), waited.reshape(*self._shape, _BINS)
        axes, curve = tuple(range(len(self._shape))), [_FIRST_HAZARD]
        hazards: Table = reduce(np.multiply, self._factors, np.ones(_BINS, np.float32))
        for seen, time in zip(reuses.sum(axes).tolist(), (waited * hazards).sum(axes).tolist(), strict=True):
            curve.append((seen + _CURVE_PRIOR * curve[-1] + 1e-4) / (time + _CURVE_PRIOR))
        hazards *= np.array(curve[1:], np.float32)
        for axis, factor in enumerate(self._factors):
            yield
            others = axes[:axis] + axes[axis + 1 :]
            seen, expected = reuses.sum(others), (waited * hazards).sum(others) / factor.reshape(-1, _BINS)
            fitted = (_smooth(seen) + _FACTOR_PRIOR) / (_smooth(expected) + _FACTOR_PRIOR)
            hazards *= fitted.reshape(factor.shape) / factor
            factor[:] = fitted.reshape(factor.shape)
        return hazards.reshape(-1, _BINS)


def _smooth(counts: Table) -> Table:
    """Blur counts over nearby ages. `@` would wake the BLAS library's threads and leave them spinning."""
    smooth: Table = np.einsum("va,ab->vb", counts, _NEARNESS)
    return smooth


def _places(ages: NDArray[np.number]) -> NDArray[np.float64]:
    places: NDArray[np.float64] = np.minimum(np.log2(ages + 1.0) * _BINS_PER_DOUBLING, _LAST_PLACE)
    return places


def _scores(hazards: Table) -> Table:
    """Work from the oldest bin back. A run is kept into the next bin if that is better than this bin alone."""
    hazards = np.ascontiguousarray(hazards.T).clip(1e-9, 5)
    hits = -np.expm1(-hazards)
    stays, room = 1 - hits, hits / hazards * _WIDTHS
    for age in range(_BINS - 2, -1, -1):
        goes_on = stays[age] * (hits[age + 1] * room[age] > hits[age] * room[age + 1])
        hits[age] += goes_on * hits[age + 1]
        room[age] += goes_on * room[age + 1]
    scores: Table = (hits / room).T.astype(np.float32, copy=False)
    return scores

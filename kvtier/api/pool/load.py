"""A load into a pool, from its start until all ranks have the same hit.

Rows can simply be cut to the shortest hit. Windows and states are valid only where their hit ended, so a rank that went
further loads again, up to the shortest, until all end alike. Each round ends lower than the one before.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kvtier.api.pool.agreement import Figures
from kvtier.api.pool.jobs import PoolJob
from kvtier.api.pool.tracker import Awaited
from kvtier.api.results import Hit
from kvtier.errors import Reason

if TYPE_CHECKING:
    from kvtier.tensors.parts import PartViews  # imports torch


class PoolLoad(Awaited):
    """`begin(stop)` starts a get. `on_end(hit)` tells the request, and returns its owner."""

    def __init__(
        self,
        views: "PartViews",
        start: int,
        stop: int,
        begin: Callable[[int], PoolJob[Hit]],
        on_end: Callable[[Hit], Any],
    ) -> None:
        from kvtier.tensors.state_copies import StateCopy, clear_states

        self._views, self._start, self._begin, self._on_end = views, start, begin, on_end
        self._reset_states: Callable[[PartViews], None] = clear_states
        if start and views.layout.states:
            (kept := StateCopy(views.layout, views.device)).take(views)
            self._reset_states = kept.put_back
        self.id, self._job = (start, stop), begin(stop)
        self._matched = 0  # as far as the first round found rows on all ranks

    def figures(self) -> Figures | None:
        if not self._job.has_ended:
            return None
        hit = self._hit()
        return Figures(hit.tokens, hit.tokens, hit.matched)

    def report(self, figures: Figures, loaded: list[tuple[Any, Hit]], free: list[Any]) -> bool:
        hit, tokens = self._hit(), figures.shortest
        self._matched = self._matched or figures.matched
        if self._job.result is None or hit.tokens > tokens:
            self._reset_states(self._views)
        if self._views.layout.sides and self._start < tokens < figures.longest:
            if hit.tokens > tokens:
                self._job = self._begin(tokens)
            return False
        hit = replace(_cut(hit, tokens), matched=max(self._matched, tokens))
        loaded.append((self._on_end(hit), hit))
        return True

    def _hit(self) -> Hit:
        return self._job.result or Hit(self._start, None, {}, Reason.IO_ERROR, self._start)


def _cut(hit: Hit, tokens: int) -> Hit:
    if not (extra := hit.tokens - tokens):
        return hit
    by_tier = dict(hit.by_tier)
    while extra > 0:
        tier, count = by_tier.popitem()
        if (extra := extra - count) < 0:
            by_tier[tier] = -extra
    return replace(hit, tokens=tokens, by_tier=by_tier, reason=Reason.MISS)

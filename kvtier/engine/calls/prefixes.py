"""Which parts of a long chain each tier holds, remembered from one put to the next.

A put behind a prefix must know that the prefix is held, and copy down what slower tiers lack of it. Looking up every
key would make each appended block cost as much as the whole chain. So a put leaves a note of the runs of blocks that it
saw in each tier. Blocks leave a tier tail first, so a run is still whole if its last block is there. Whatever can break
that order (damage, expiry, a purge) changes the index's version, and its runs are then looked up again.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from kvtier.index.block_index import ABSENT, PENDING, STORED
from kvtier.keys import Key
from kvtier.tiers.base import Tier
from kvtier.tiers.stack import TierStack

MIN_NOTED_BLOCKS = 256
"""Chains of up to this length get no note, since they are as quick to look up whole."""

_MAX_NOTES = 4096
_SCAN_BLOCKS = 1024


class _NotedRuns(NamedTuple):
    """The runs of a chain that one tier had at some version of its index."""

    version: tuple[int, ...]
    spans: list[tuple[int, int]]
    """The (start, stop) of each run, in order."""


class PrefixNotes:
    """The latest notes, each under a chain's first key, last key and length."""

    def __init__(self) -> None:
        self._notes: OrderedDict[tuple[Key, Key, int], dict[Tier, _NotedRuns]] = OrderedDict()

    def knows(self, root: Key, last: Key, count: int) -> bool:
        """Whether a recent put has seen this prefix. Any thread may ask."""
        return (root, last, count) in self._notes

    def read(self, keys: Sequence[Key], count: int) -> dict[Tier, _NotedRuns]:
        return dict(self._notes.get((keys[0], keys[count - 1], count), ())) if count else {}

    def write(self, keys: Sequence[Key], count: int, runs: dict[Tier, _NotedRuns]) -> None:
        name = keys[0], keys[count - 1], count
        self._notes[name] = {
            tier: _NotedRuns(version, [(start, min(stop, count)) for start, stop in spans if start < count])
            for tier, (version, spans) in runs.items()
        }
        self._notes.move_to_end(name)
        if len(self._notes) > _MAX_NOTES:
            self._notes.popitem(last=False)


class HeldPrefix:
    """One put's view of its chain. A run may include blocks that are still being copied from a tier that has them."""

    def __init__(self, tiers: TierStack, notes: PrefixNotes, keys: Sequence[Key], first: int) -> None:
        self._tiers, self._notes, self._keys, self._first = tiers, notes, keys, first
        self._runs = notes.read(keys, first)

    def noted_head(self, tier: Tier) -> int:
        """Return how many leading blocks a tier is known to have, without looking for more."""
        return _stop_of(self._checked(tier), 0)

    def look_up(self, limit: int) -> int:
        """Bring the runs up to date as far as `limit`. Return how many leading blocks some tier has."""
        spans = {tier: self._checked(tier) for tier in self._tiers if tier.in_service}
        held, before = _held_until(list(spans.values())), -1
        while before < held:
            before = held
            for tier, own in spans.items():
                for start in sorted({0, held, *(stop for _, stop in own)}):
                    if start < limit and _stop_of(own, start) == start:
                        _add(own, start, self._scan(tier, start, limit, held))
                held = _held_until(list(spans.values()))
            if held >= limit:
                break
        return min(held, limit)

    def next_stretch(self, position: int) -> tuple[list[Tier], int]:
        """Return the tiers that had the block at `position` at the last `look_up`, and where that set changes."""
        runs = [(tier, span) for tier in self._tiers if tier.in_service for span in self._runs[tier].spans]
        edges = [edge for _, span in runs for edge in span if edge > position]
        return [tier for tier, (start, stop) in runs if start <= position < stop], min(edges, default=position)

    def save(self, held: int) -> None:
        """Leave notes for a put that goes on from this one, and for another behind the same prefix."""
        for count in {self._first, held}:
            if MIN_NOTED_BLOCKS <= count <= held:
                self._notes.write(self._keys, count, self._runs)

    def _checked(self, tier: Tier) -> list[tuple[int, int]]:
        """Return a tier's runs, without the blocks that have left it since they were seen."""
        version, spans = tier.blocks.version, []

        def is_gone(position: int) -> bool:
            if (state := _state(tier, key := self._keys[position])) == PENDING:
                return all(_state(other, key) != STORED for other in self._tiers)
            return state == ABSENT

        if (before := self._runs.get(tier)) is not None and before.version == version:
            for start, stop in before.spans:
                if is_gone(stop - 1):
                    stop = bisect_left(range(stop), True, start, key=is_gone)
                if stop > start:
                    spans.append((start, stop))
        self._runs[tier] = _NotedRuns(version, spans)
        return spans

    def _scan(self, tier: Tier, position: int, limit: int, held: int) -> int:
        """Return the end of a tier's run from `position` on. Pending blocks count only before `held`."""
        while position < limit and (state := _state(tier, self._keys[position])) != ABSENT:
            if position >= (stop := limit if state == STORED else min(limit, held)):
                break
            position += len(tier.blocks.run(self._keys[position : min(position + _SCAN_BLOCKS, stop)])[1])
        return position


def _state(tier: Tier, key: Key) -> int:
    return tier.blocks.state[tier.blocks.table.find(key)]


def _stop_of(spans: Sequence[tuple[int, int]], position: int) -> int:
    """Return the end of the run that has this position, or else the position."""
    for start, stop in spans:
        if start <= position < stop:
            return stop
    return position


def _held_until(spans_by_tier: Sequence[Sequence[tuple[int, int]]]) -> int:
    held = 0
    for start, stop in sorted(span for spans in spans_by_tier for span in spans):
        if start <= held:
            held = max(held, stop)
    return held


def _add(spans: list[tuple[int, int]], start: int, stop: int) -> None:
    """Add a run, joining it with those that it touches."""
    if start < stop:
        touched = [span for span in spans if span[0] <= stop and start <= span[1]]
        joined = min([start, *(span[0] for span in touched)]), max([stop, *(span[1] for span in touched)])
        spans[:] = sorted([joined, *(span for span in spans if span not in touched)])

"""Learns from the tier's own traffic what kinds of blocks come back, and when. It evicts those that promise least.

Blocks that one request used together are a *run*, and have one *kind* and one age. Time is counted in requests, so
the simulator and the cache decide alike. docs/eviction.md has the method and its results.
"""

from array import array
from collections.abc import Iterator, Sequence
from itertools import groupby

from kvtier.columns import having, lacking, pick
from kvtier.eviction.base import EvictionView
from kvtier.eviction.learned.hazards import HazardModel
from kvtier.eviction.learned.kinds import SHAPES, TreeWalk
from kvtier.eviction.learned.ranking import Ranking
from kvtier.eviction.learned.runs import Runs
from kvtier.eviction.learned.sizes import SizeEstimates
from kvtier.eviction.queues import OUT, Queues, route

_RESIDENT, _EVICTED = 1, 2
_IN, _REMEMBER = route({}, _RESIDENT), route({}, _EVICTED)

_HISTORY = 4  # times the capacity
_MAX_HISTORY_BLOCKS = 1 << 20  # unless the tier itself holds more
_MAX_OPEN_WALKS = 1024
_SAME_AGE = 16  # requests
_SWEEPS_AT_RECALL = 4
_MIN_FIT_EVERY, _MAX_FIT_EVERY = 24, 192  # requests. A fit has fewer steps than that


class Learned:
    """The `learned` policy."""

    def __init__(self, capacity_bytes: int, view: EvictionView) -> None:
        self._capacity_bytes, self._view = capacity_bytes, view
        self._queues, self._runs, self._model = Queues(), Runs(), HazardModel(SHAPES)
        self._ranking, self._sizes = Ranking(self._runs, self._model), SizeEstimates(self._runs, self._model)
        self.remembered = self._queues.where
        self._walks: dict[int, TreeWalk] = {}  # by the last slot that each has reached
        self._fit_at = _MIN_FIT_EVERY
        self._fitting: Iterator[None] = iter(())  # each request takes it one step further

    def grow(self, extra: int) -> None:
        self._queues.grow(extra)
        self._runs.grow(extra)

    def expect(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        """The blocks that are coming do not change the order."""

    def evict(self, need_bytes: int) -> list[int]:
        victims: list[int] = []
        while need_bytes > 0 and (run := self._ranking.lowest()):
            before_bytes = self._queues.total[_RESIDENT]
            self._queues.push(taken := self._take(run, need_bytes), _REMEMBER, None)
            victims += taken
            need_bytes -= before_bytes - self._queues.total[_RESIDENT]
            if need_bytes > 0:
                self._ranking.park(run)
        return victims

    def insert(self, slots: Sequence[int], costs: Sequence[int]) -> list[int]:
        if not slots:
            return []
        queues, capacity_bytes = self._queues, self._capacity_bytes
        queues.push(slots, _IN, costs)
        self.touch(slots)
        history_bytes = min(_HISTORY * capacity_bytes, max(_MAX_HISTORY_BLOCKS * max(costs), capacity_bytes))
        if forgotten := queues.forget(_EVICTED, queues.total[_EVICTED] - history_bytes):
            self._runs.forget(forgotten)
        return forgotten

    def insert_sides(self, slots: Sequence[int], costs: Sequence[int], *, reused: bool) -> None:
        """Side blocks get a run of their own, of the kind of their parent's. They are no part of any request's walk."""
        self._queues.push(slots, _IN, costs)
        self._ranking.offer([self._runs.begin_beside(slots, self._view.parents[slots[-1]], reused=reused)])

    def resize(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        self._queues.resize(slots, costs)

    def touch(self, slots: Sequence[int]) -> None:
        if not slots:
            return
        runs, walk, first = self._runs, self._walk(slots), 0
        for source, group in groupby(pick(runs.of, slots)):
            piece = slots[first : first + len(list(group))]
            first += len(piece)
            role, uses, gap = walk.passes(runs, source, len(piece)) if source else walk.adds(len(piece))
            run = runs.of[self._view.parents[piece[0]]]
            if not (walk.ends_in(run, role) and runs.age(run) < _SAME_AGE):
                run = runs.begin(uses)
                walk.runs.append((run, role, runs.now))
            runs.move(piece, source, run)
            runs.gap[run] = gap
        self._ranking.offer(walk.label(runs))
        self._sizes.note_uses(len(slots), self._capacity_bytes, sum(self._queues.total))

    def renew(self, slots: Sequence[int]) -> None:
        """Ages count from a request's arrival. How long requests run is part of what is learned."""

    def wake(self, slots: Sequence[int]) -> None:
        self._ranking.offer(pick(self._runs.of, slots))

    def remove(self, slots: Sequence[int]) -> None:
        self._queues.push(slots, OUT, None)
        self._runs.forget(slots)
        if slots and slots[-1] in self._walks:  # a batch was cut short, and its call goes on from before these
            walk = self._walks.pop(slots[-1])
            if parent := self._view.parents[slots[0]]:
                self._walks[parent] = walk

    def retire(self, slots: Sequence[int]) -> None:
        self._queues.push(slots, _REMEMBER, None)

    def reused(self, slots: Sequence[int]) -> list[bool]:
        return [uses > 1 for uses in pick(self._runs.uses, pick(self._runs.of, slots))]

    def lessons(self) -> bytes:
        return self._model.evidence()

    def recall(self, lessons: bytes) -> None:
        """The blocks of a restart all come at once, so their waits until now are no evidence."""
        runs = self._runs
        if self._model.restore(lessons, runs.now):
            no_waits = runs.skip_waits()
            self._fitting = iter(())
            for _ in range(_SWEEPS_AT_RECALL):
                list(self._model.fit(no_waits, runs.now))

    def stats(self) -> dict[str, int]:
        return {"history_bytes": self._queues.total[_EVICTED]} | self._sizes.stats()

    def _walk(self, slots: Sequence[int]) -> TreeWalk:
        """Return a batch's walk. A batch that starts where an earlier one ended continues that one's walk."""
        walks, runs = self._walks, self._runs
        if (walk := walks.pop(self._view.parents[slots[0]], None)) is None:
            walk = TreeWalk()
            runs.now += 1
            next(self._fitting, None)
            if runs.now >= self._fit_at:
                self._fitting = self._model.fit(runs.waits(), runs.now)
                self._fit_at += min(max(runs.now // 4, _MIN_FIT_EVERY), _MAX_FIT_EVERY)
        walks[slots[-1]] = walk
        if len(walks) > _MAX_OPEN_WALKS:
            del walks[next(iter(walks))]
        return walk

    def _take(self, run: int, need_bytes: int) -> list[int]:
        """Return a run's free blocks, tail first, until they are enough."""
        (refs, parents), run_of, where, cost = self._view, self._runs.of, self._queues.where, self._queues.cost
        members, taken = self._runs.members.get(run), dict[int, None]()
        while members and need_bytes > 0:
            slot = members.pop()
            if run_of[slot] != run or where[slot] != _RESIDENT or slot in taken:
                continue
            if refs[slot]:  # in a chain, all the others are then referenced too
                members.append(slot)
                if not (free := lacking(refs, members)):
                    break
                members[:] = array("I", having(refs, members) + free)
                continue
            taken[slot] = None
            need_bytes -= cost[slot]
            if parent := parents[slot]:
                refs[parent] -= 1
                if run_of[parent] != run and not refs[parent]:
                    self._ranking.offer([run_of[parent]])
        if not members:
            self._runs.members.pop(run, None)
        return list(taken)

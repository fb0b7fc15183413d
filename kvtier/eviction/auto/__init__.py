"""Runs ARC, LRU and the learned policy side by side on keys alone, and evicts as the one that has lately missed least.

Each of the three has a *shadow*: the blocks that the tier would hold under it. The tier evicts those blocks that the
*leader's* shadow no longer has, so it comes to hold what that shadow does. A change of leader moves nothing.
"""

import math
import struct
from collections.abc import Sequence

from kvtier.columns import column, extend, extremes, fill, having, lacking, pick
from kvtier.eviction.arc import Arc
from kvtier.eviction.auto.shadow import Shadow
from kvtier.eviction.base import EvictionView, Policy
from kvtier.eviction.learned import Learned
from kvtier.eviction.lru import Lru
from kvtier.eviction.queues import OUT, SAME, Queues, route

CANDIDATES: dict[str, Policy] = {"arc": Arc, "learned": Learned, "lru": Lru}
"""The first leads until another has missed less."""

_LESSONS = struct.Struct("<B3d8s")  # the leader, the recent misses and ARC's lessons. The learned policy's follow

_QUEUED = 1
_IN = route({}, _QUEUED)

_HALF_LIFE = 8  # of a miss, in times that the tier has been filled since


class Auto:
    """The `auto` policy."""

    def __init__(self, capacity_bytes: int, view: EvictionView) -> None:
        self._view, self._half_life_bytes = view, _HALF_LIFE * max(capacity_bytes, 1)
        self._resident = Queues()  # by recency, for when the leader wants every block that may go
        self._shadows = [Shadow(policy, capacity_bytes, self._resident, view) for policy in CANDIDATES.values()]
        self._arc, self._learned, _ = self._shadows
        self._leader, self._recent_misses = 0, [0.0] * len(self._shadows)
        self.remembered = column("B")
        self._let_go: list[int] = []  # slots that the tier or some shadow has stopped remembering
        self._hits: list[int] = []  # the latest, which the shadows get together with the put that usually follows
        self._arriving_bytes = self._repeated_hits = 0
        self._admissions, self._hit_at = 1, column("I")

    def grow(self, extra: int) -> None:
        extend(extra, self.remembered, self._hit_at)
        self._resident.grow(extra)
        for shadow in self._shadows:
            shadow.grow(extra)

    def expect(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        self._arriving_bytes = sum(costs)
        self._expect(*self._behind_hits(slots, costs))

    def evict(self, need_bytes: int) -> list[int]:
        resident = self._resident
        self._make_room(resident.total[_QUEUED] - need_bytes + self._arriving_bytes)
        victims: list[int] = []
        for queues in self._shadows[self._leader].unwanted, resident:
            if need_bytes > 0 and (taken := queues.evict(need_bytes, (_QUEUED, _QUEUED), 0, OUT, *self._view)):
                need_bytes -= sum(pick(resident.cost, taken))
                self.retire(taken)
                self.wake(lacking(self._view.refs, having(resident.where, pick(self._view.parents, taken))))
                victims += taken
        return victims

    def insert(self, slots: Sequence[int], costs: Sequence[int]) -> list[int]:
        if slots:
            self._admit(slots, costs)
            self._use(*self._behind_hits(slots, costs))
        let_go, self._let_go = self._let_go, []
        return self._forget(let_go)

    def insert_sides(self, slots: Sequence[int], costs: Sequence[int], *, reused: bool) -> None:
        self._show_hits()
        self._admit(slots, costs)
        for shadow in self._shadows:
            shadow.insert_sides(slots, costs, reused=reused)

    def resize(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        self._resident.resize(slots, costs)
        for shadow in self._shadows:
            shadow.resize(slots)

    def touch(self, slots: Sequence[int]) -> None:
        """Between two admissions, only a block's first hit is shown to the shadows. So reading alone costs little."""
        self._resident.push(slots, SAME, None)
        if slots and extremes(self._hit_at, slots) != (self._admissions, self._admissions):
            fill(self._hit_at, slots, self._admissions)
            self._show_hits()
            self._hits = list(slots)
        else:
            self._repeated_hits += len(slots)

    def renew(self, slots: Sequence[int]) -> None:
        self._show_hits()
        self._resident.push(slots, SAME, None)
        for shadow in self._shadows:
            shadow.renew(slots)

    def wake(self, slots: Sequence[int]) -> None:
        self._resident.wake(slots)
        for shadow in self._shadows:
            shadow.unwanted.wake(slots)

    def remove(self, slots: Sequence[int]) -> None:
        """A block that the tier has evicted already stays in the shadows, which are judged by their own choices."""
        self._show_hits()
        self.retire(slots := having(self._resident.where, slots))
        for shadow in self._shadows:
            shadow.remove(slots)
        self._forget(slots)

    def retire(self, slots: Sequence[int]) -> None:
        self._resident.push(slots, OUT, None)
        for shadow in self._shadows:
            shadow.unwanted.push(slots, OUT, None)
        self._let_go += lacking(self._learned.policy.remembered, slots)

    def reused(self, slots: Sequence[int]) -> list[bool]:
        self._show_hits()
        return self._learned.policy.reused(slots)

    def lessons(self) -> bytes:
        arc, learned = self._arc.policy.lessons(), self._learned.policy.lessons()
        return _LESSONS.pack(self._leader, *self._recent_misses, arc) + learned

    def recall(self, lessons: bytes) -> None:
        self._show_hits()
        if len(lessons) != len(self.lessons()):
            return
        leader, *misses, arc = _LESSONS.unpack_from(lessons)
        if leader < len(self._shadows) and all(map(math.isfinite, misses)):
            self._leader, self._recent_misses = leader, misses
        self._arc.policy.recall(arc)
        self._learned.policy.recall(lessons[_LESSONS.size :])

    def stats(self) -> dict[str, int]:
        """The sizes of ARC's lists are those in its shadow."""
        found = self._arc.policy.stats() | self._learned.policy.stats()
        found |= {name: count + self._repeated_hits for name, count in found.items() if not name.endswith("_bytes")}
        for number, (name, shadow) in enumerate(zip(CANDIDATES, self._shadows, strict=True)):
            found |= {f"{name}_missed_bytes": shadow.missed_bytes, f"{name}_leads": int(number == self._leader)}
        return found

    def _admit(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        self._resident.push(slots, _IN, costs)
        fill(self.remembered, slots, 1)
        self._arriving_bytes, self._admissions = 0, self._admissions % 0xFFFFFFFF + 1

    def _behind_hits(self, slots: Sequence[int], costs: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        """Return the whole chain, if these blocks go on from the latest hits."""
        if not (self._hits and slots and self._view.parents[slots[0]] == self._hits[-1]):
            self._show_hits()
            return slots, costs
        hits = having(self._resident.where, self._hits)
        return [*hits, *slots], [*pick(self._resident.cost, hits), *costs]

    def _show_hits(self) -> None:
        if self._hits and (hits := having(self._resident.where, self._hits)):
            self._expect(hits, costs := pick(self._resident.cost, hits))
            self._use(hits, costs)
        self._hits = []

    def _expect(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        if not (slots and any(misses := [shadow.expect(slots, costs) for shadow in self._shadows])):
            return
        kept = 0.5 ** (min(misses) / self._half_life_bytes)
        self._recent_misses = recent = [kept * old + new for old, new in zip(self._recent_misses, misses, strict=True)]
        if min(recent) < recent[self._leader]:
            self._leader = recent.index(min(recent))

    def _make_room(self, limit_bytes: int) -> None:
        """A shadow has as much room as the policy has in the real tier, where other things may take some."""
        remembered = self._learned.policy.remembered
        for shadow in self._shadows:
            if victims := shadow.make_room(limit_bytes):
                self._let_go += lacking(remembered, victims)

    def _use(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        self._hits = []
        self._make_room(self._resident.total[_QUEUED])
        for shadow in self._shadows:
            self._let_go += shadow.use(slots, costs)

    def _forget(self, slots: Sequence[int]) -> list[int]:
        """Return those of the slots that nothing here remembers any more."""
        for held in (*(shadow.policy.remembered for shadow in self._shadows), self._resident.where):
            slots = slots and lacking(held, slots)
        fill(self.remembered, slots := having(self.remembered, dict.fromkeys(slots)), 0)
        return slots

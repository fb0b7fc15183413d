"""The order in which a tier with side blocks evicts. `policy.hits` says what those are.

Blocks leave in this order:

1. *Dead* rows: the end of a chain that has lost its last kept checkpoint, with the spare blocks on it.
2. *Spare* side blocks, oldest first, down to their `SpareShare`.
3. The rows and the *kept* side blocks, as the tier's eviction policy orders them.
4. The other spare blocks.

The policy never sees a spare block, and remembers no evicted side block: a conversation that comes back has moved on.
`policy.checkpoints` decides which side blocks are spare.
"""

from collections.abc import Callable, Sequence
from itertools import groupby, islice, takewhile

from kvtier.columns import Column, column, extend, extremes, having, lacking, pick
from kvtier.eviction.base import Eviction
from kvtier.eviction.queues import OUT, Queues, route
from kvtier.index.spare_share import SpareShare
from kvtier.index.table import KeyTable
from kvtier.index.tree import Tree
from kvtier.keys import SIDE_BLOCK

# The bits of `SideOrder.marks`.
SPARE = 1
"""On a side block: no hit is expected there."""
END = 2
"""On a side block: a prompt or a hit ended there."""
USED = 4
"""On a side block: a get has loaded it since it was last put."""
OLDEST = 8
"""On a side block: its chain has no older kept checkpoint after its last fork."""
FORK = 16
"""On a block of a chain: prompts have parted after it, even if only one of them is still here."""
ANSWER = 32
"""On a block of a chain: it was put as part of an answer."""

_QUEUED = 1
_IN = route({}, _QUEUED)


class SideOrder:
    """An `Eviction` that adds those rules to another. An index takes it up with its first side block."""

    def __init__(
        self,
        policy: Eviction,
        capacity_bytes: int,
        table: KeyTable,
        tree: Tree,
        columns: tuple[Column, Column, Column],
        costs: Callable[[Sequence[int]], list[int]],
    ) -> None:
        """`columns` are the index's depth tags, its live flags and its counts of references."""
        self._policy, self._table, self._tree = policy, table, tree
        self._depth, self._live, self._refs = columns
        self.remembered = policy.remembered
        self.marks, self._costs = column("B"), costs
        self.share = SpareShare(capacity_bytes)
        self._spares = Queues()
        self._arriving_spare_bytes = 0
        self._dead_ends: dict[int, None] = {}
        self._leaving: set[int] = set()  # the victims of the running `evict`, which the index still shows as live
        self._grow_own(len(self._refs) - len(self.marks))

    def grow(self, extra: int) -> None:
        self._policy.grow(extra)
        self._grow_own(extra)

    def expect(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        rows, kept, spare = self._sorted(slots)
        self._arriving_spare_bytes = sum(self._costs(spare))
        if rows:
            self.share.note_arrivals(self._table.fingerprints(rows), *self._costs(rows[:1]))
        if ordered := rows + kept:
            self._policy.expect(ordered, self._costs(ordered))

    def evict(self, need_bytes: int) -> list[int]:
        victims: list[int] = []
        freed_bytes, self._leaving = 0, set()
        while (left_bytes := need_bytes - freed_bytes) > 0:
            excess_bytes = self._spares.total[_QUEUED] + self._arriving_spare_bytes - self.share.size_bytes
            # The policy is asked for little at first, since each checkpoint that it gives up may leave dead rows.
            if not (
                taken := self._evict_dead(left_bytes)
                or self._evict_spare(min(left_bytes, excess_bytes))
                or self._evict_kept(min(left_bytes, freed_bytes + 1))
                or self._evict_spare(left_bytes)
            ):
                break
            victims += taken
            self._leaving.update(taken)
            freed_bytes += sum(self._costs(taken))
        return victims

    def insert(self, slots: Sequence[int], costs: Sequence[int]) -> list[int]:
        rows, kept, spare = self._sorted(slots)
        forgotten = self._policy.insert(rows, self._costs(rows)) if rows else []
        if kept:
            parent = self._tree.parent[kept[-1]]
            self.insert_sides(kept, self._costs(kept), reused=self.reused([parent])[0])
        self._queue(spare)
        return forgotten

    def insert_sides(self, slots: Sequence[int], costs: Sequence[int], *, reused: bool) -> None:
        self._policy.insert_sides(slots, costs, reused=reused)

    def resize(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        self._policy.resize(slots, costs)
        self._spares.resize(slots, costs)

    def touch(self, slots: Sequence[int]) -> None:
        rows, kept, spare = self._sorted(slots)
        self._policy.touch(rows)
        self._forget_dead_ends(rows)
        if sides := kept + spare:
            self.keep(sides, reused=True)

    def renew(self, slots: Sequence[int]) -> None:
        self._policy.renew(lacking(self._spares.where, slots))

    def wake(self, slots: Sequence[int]) -> None:
        self._policy.wake(slots)
        self._spares.wake(slots)

    def remove(self, slots: Sequence[int]) -> None:
        self._policy.remove(lacking(self._spares.where, slots))
        self._spares.push(slots, OUT, None)
        self._forget_dead_ends(slots)

    def retire(self, slots: Sequence[int]) -> None:
        self._policy.retire(slots)

    def reused(self, slots: Sequence[int]) -> list[bool]:
        return self._policy.reused(slots)

    def lessons(self) -> bytes:
        return self._policy.lessons()

    def recall(self, lessons: bytes) -> None:
        self._policy.recall(lessons)

    def stats(self) -> dict[str, int]:
        own = {"spare_bytes": self._spares.total[_QUEUED], "spare_target_bytes": self.share.size_bytes}
        return self._policy.stats() | own

    def note_use(self, slots: Sequence[int]) -> None:
        """Mark the side blocks among those that a get has loaded. They may be reclaimable, and about to be revived."""
        if extremes(self._depth, slots)[1] & SIDE_BLOCK:
            for slot in filter(self.is_side, slots):
                self.marks[slot] = self.marks[slot] & OLDEST | END | USED

    def keep(self, slots: Sequence[int], *, reused: bool) -> None:
        """Have the policy order these live side blocks, as just used. One that counts as reused stays so."""
        flags = self.reused(slots)
        self.remove(slots)
        for flag, group in groupby(zip(slots, flags, strict=True), lambda pair: reused or pair[1]):
            own = [slot for slot, _ in group]
            self.insert_sides(own, self._costs(own), reused=flag)
        for slot in slots:
            self.marks[slot] &= ~SPARE

    def demote(self, slots: Sequence[int]) -> None:
        """Make these live side blocks spare."""
        self.remove(slots)
        self._queue(slots)
        for slot in slots:
            self.marks[slot] = SPARE

    def spare(self, slots: Sequence[int]) -> list[int]:
        """Return those of the blocks that are spare."""
        return [slot for slot in slots if self.marks[slot] & SPARE]

    def is_side(self, slot: int) -> bool:
        return bool(self._depth[slot] & SIDE_BLOCK)

    def _sorted(self, slots: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
        """Return the rows, the kept side blocks and the spare ones."""
        if not extremes(self._depth, slots)[1] & SIDE_BLOCK:
            return list(slots), [], []
        depth, marks = self._depth, self.marks
        rows, kept, spare = groups = list[int](), list[int](), list[int]()
        for slot in slots:
            (rows if not depth[slot] & SIDE_BLOCK else spare if marks[slot] & SPARE else kept).append(slot)
        return groups

    def _queue(self, spare: Sequence[int]) -> None:
        """The later blocks of a chain count as younger: a prompt that is edited is mostly edited near its end."""
        if spare:
            self._spares.push(spare[::-1], _IN, self._costs(spare[::-1]))

    def _evict_spare(self, need_bytes: int) -> list[int]:
        if victims := self._spares.evict(need_bytes, (_QUEUED, _QUEUED), 0, OUT, self._refs, self._tree.parent):
            parents = pick(self._tree.parent, victims)
            self._policy.wake(free := lacking(self._refs, filter(None, parents)))
            self._dead_ends.update(dict.fromkeys(having(self._live, free)))
            self.share.spares.add(self._table.fingerprints(parents), self._costs(victims))
        return victims

    def _evict_kept(self, need_bytes: int) -> list[int]:
        victims = self._policy.evict(need_bytes)
        if sides := list(filter(self.is_side, victims)):
            self._policy.remove(sides)
            for slot in victims:  # children come before their parents
                if (self.is_side(slot) or slot in self._dead_ends) and self._live[parent := self._tree.parent[slot]]:
                    self._dead_ends[parent] = None
        return self._note_lost(victims)

    def _evict_dead(self, need_bytes: int) -> list[int]:
        """Evict one dead end and its ancestors, up to a block that is pinned or has a kept child."""
        refs, rows, spare = self._refs, list[int](), list[int]()
        while self._dead_ends and not rows:
            slot, _ = self._dead_ends.popitem()
            while self._live[slot] and len(own := self._spares_on(slot)) == refs[slot]:
                if need_bytes <= 0:
                    self._dead_ends[slot] = None
                    break
                rows.append(slot)
                self._leaving.add(slot)
                spare += own
                need_bytes -= sum(self._costs([slot, *own]))
                refs[slot] = 0
                if slot := self._tree.parent[slot]:
                    refs[slot] -= 1
            if rows and slot and not refs[slot]:
                self._policy.wake([slot])
        self._spares.push(spare, OUT, None)
        self._policy.retire(rows)
        return self._note_lost(spare + rows)

    def _spares_on(self, slot: int) -> list[int]:
        """Return the unpinned spare children of a block, up to the first other one that keeps the block here."""
        refs, queued, live, leaving = self._refs, self._spares.where, self._live, self._leaving
        staying = (child for child in self._tree.children(slot) if live[child] and child not in leaving)
        return list(takewhile(lambda child: queued[child] and not refs[child], islice(staying, refs[slot])))

    def _note_lost(self, victims: list[int]) -> list[int]:
        self._forget_dead_ends(victims)
        rows = [self._tree.parent[slot] if self.is_side(slot) else slot for slot in victims]
        self.share.others.add(self._table.fingerprints(rows), self._costs(victims))
        return victims

    def _forget_dead_ends(self, slots: Sequence[int]) -> None:
        for slot in self._dead_ends.keys() & slots if self._dead_ends else ():
            del self._dead_ends[slot]

    def _grow_own(self, extra: int) -> None:
        extend(extra, self.marks)
        self._spares.grow(extra)

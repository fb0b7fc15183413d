"""What a tier would hold under one policy. It sees the real tier's uses, and has no bytes behind its slots."""

from collections.abc import Sequence

from kvtier.columns import bump, column, extend, fill, having, lacking, pick, scatter
from kvtier.eviction.base import EvictionView, Policy
from kvtier.eviction.queues import OUT, Queues, route

_QUEUED = 1
_IN = route({}, _QUEUED)


class Shadow:
    """A policy with a tier of its own, in which nothing is pinned but the chain that is being used."""

    def __init__(self, policy: Policy, capacity_bytes: int, real: Queues, view: EvictionView) -> None:
        """`real` has the real tier's blocks with their costs, and `view` is that tier's."""
        self._live, self._cost, self._refs, self._parents = column("B"), column("I"), column("I"), column("I")
        self.policy = policy(capacity_bytes, EvictionView(self._refs, self._parents))
        self.used_bytes = self.missed_bytes = 0
        self.unwanted = Queues()
        """The blocks that have been evicted here and that the real tier still has, in the order of their eviction."""
        self._real, self._view = real, view
        self._coming_bytes = self._spared = 0

    def grow(self, extra: int) -> None:
        extend(extra, self._live, self._cost, self._refs, self._parents)
        self.policy.grow(extra)
        self.unwanted.grow(extra)

    def expect(self, chain: Sequence[int], costs: Sequence[int]) -> int:
        """Learn of the next use. Return how many of its bytes miss here."""
        missing, costs = self._missing(chain, costs)
        self._coming_bytes = missed_bytes = sum(costs)
        self._spared = self._view.parents[missing[0]] if missing else chain[-1]
        if missing:
            self.policy.expect(missing, costs)
            self.missed_bytes += missed_bytes
        return missed_bytes

    def make_room(self, limit_bytes: int) -> list[int]:
        """Evict until the expected use fits within a limit. Return the victims."""
        if (need_bytes := self.used_bytes + self._coming_bytes - limit_bytes) <= 0:
            return []
        refs, spared = self._refs, self._spared
        refs[spared] += 1
        victims = self.policy.evict(need_bytes)
        refs[spared] -= 1
        if self._live[spared] and not refs[spared]:
            self.policy.wake([spared])
        self._leave(victims)
        if kept := having(self._real.where, reversed(victims)):
            self.unwanted.push(kept, _IN, pick(self._real.cost, kept))
        return victims

    def use(self, chain: Sequence[int], costs: Sequence[int]) -> list[int]:
        """Take in a chain, or count a use of it. Return the slots that the policy no longer remembers."""
        self._enter(*self._missing(chain, costs))
        return self.policy.insert(chain, costs)

    def insert_sides(self, slots: Sequence[int], costs: Sequence[int], *, reused: bool) -> None:
        self.remove(slots)
        self._enter(slots, costs)
        self.policy.insert_sides(slots, costs, reused=reused)

    def resize(self, slots: Sequence[int]) -> None:
        """Take over the real tier's costs."""
        self.unwanted.resize(slots, pick(self._real.cost, slots))
        costs = pick(self._real.cost, slots := having(self._live, slots))
        self.used_bytes += sum(costs) - sum(pick(self._cost, slots))
        scatter(self._cost, slots, costs)
        self.policy.resize(slots, costs)

    def renew(self, slots: Sequence[int]) -> None:
        self.policy.renew(having(self._live, slots))

    def remove(self, slots: Sequence[int]) -> None:
        """Take blocks out from the leaves up. One with a descendant that stays is left to be evicted in its turn."""
        refs, parents, chosen, leaving = self._refs, self._parents, set(having(self._live, slots)), []
        for slot in lacking(refs, having(self._live, slots)):
            while slot in chosen and not refs[slot]:
                chosen.remove(slot)
                leaving.append(slot)
                if slot := parents[slot]:
                    refs[slot] -= 1
            if slot and not refs[slot] and self._live[slot]:
                self.policy.wake([slot])
        self._leave(leaving)
        self.policy.remove(lacking(self._live, having(self.policy.remembered, slots)))

    def _missing(self, chain: Sequence[int], costs: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        missing = lacking(self._live, chain)
        if not missing or chain[-len(missing)] == missing[0]:  # as in any chain: all that follow a miss are misses
            return missing, costs[len(costs) - len(missing) :]
        return missing, [cost for slot, cost in zip(chain, costs, strict=True) if not self._live[slot]]

    def _enter(self, slots: Sequence[int], costs: Sequence[int]) -> None:
        self._coming_bytes = 0
        if not slots:
            return
        live, parents = self._live, pick(self._view.parents, slots)
        fill(live, slots, 1)
        scatter(self._cost, slots, costs)
        present = having(live, parents)
        if len(present) + parents.count(0) < len(parents):
            parents = [parent * live[parent] for parent in parents]
        scatter(self._parents, slots, parents)
        bump(self._refs, present, 1)
        self.used_bytes += sum(costs)
        self.unwanted.push(slots, OUT, None)

    def _leave(self, slots: Sequence[int]) -> None:
        fill(self._live, slots, 0)
        self.used_bytes -= sum(pick(self._cost, slots))

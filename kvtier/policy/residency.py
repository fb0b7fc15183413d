"""What one tier holds, and what it gives up to take more.

A key's slot is ABSENT, PENDING (room is set aside and the bytes are on their way) or STORED. Apart from
that it may be *wanted*, which means that it counts against the capacity and the eviction policy orders it.
In RAM a block leaves as soon as it is unwanted. In a log it *lingers*, readable, until its segment is
reused, and a hit makes it wanted again.

A block is *held* by each pin and by each wanted child, and a held block is never a victim. That one rule
keeps buffers alive under transfers, and keeps every prefix whole from its root.

An ABSENT slot keeps its key for as long as the policy remembers it, or a pin or a child points to it.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from kvtier.eviction.base import FIRST_SLOT, Eviction
from kvtier.keys import NO_KEY, Key
from kvtier.metrics import TierCounters
from kvtier.policy.damping import Damper
from kvtier.policy.history import Fate, History
from kvtier.policy.table import KeyTable
from kvtier.policy.tree import Tree

ABSENT, PENDING, STORED = 0, 1, 2


class Space(Protocol):
    """The tier's side: where the bytes of each slot are."""

    lingers: bool

    def cost(self, size_bytes: int) -> int:
        """Return what a block of this size takes from the capacity."""

    def grow(self, extra: int) -> None:
        """Make room for `extra` more slots."""

    def want(self, slots: Sequence[int], sizes: Sequence[int]) -> None:
        """These blocks now count against the capacity. `sizes` is indexed by slot."""

    def unwant(self, slots: Sequence[int], sizes: Sequence[int]) -> None:
        """These blocks no longer do."""


class Residency:
    """Only `held_until` may be called from another thread."""

    def __init__(self, capacity_bytes: int, policy: Eviction, space: Space) -> None:
        self.capacity_bytes = capacity_bytes
        self.counters = TierCounters()
        self.used_bytes = self.pending_bytes = 0
        self.stored_count = 0
        self.pin_count = 0
        self.policy = policy
        self.table = KeyTable(self._grow)
        self.tree = Tree()
        self.history, self.damper = History(), Damper()
        self.relent: Callable[[], bool] = lambda: False
        """Gives up one request's claim when there is no other victim, if it can."""
        self.firm: dict[int, int] = {}
        """Slots that running requests pin for as long as they like, with how many do."""
        self.firm_bytes = 0
        self.finished: set[int] = set()
        """Blocks whose conversation is over. They are victims before any other."""
        self._leaving: dict[int, None] = {}  # those of them that were last seen without a hold
        self.state = array("B", [ABSENT] * FIRST_SLOT)
        self.wanted = array("B", [0] * FIRST_SLOT)
        self.size = array("I", [0] * FIRST_SLOT)
        self.scope = array("Q", [0] * FIRST_SLOT)
        """Whose each block is, for a purge. 0 for one that has been through a purge."""
        self._pins = array("I", [0] * FIRST_SLOT)
        self._holds = array("I", [0] * FIRST_SLOT)
        self._space = space
        self.cost = space.cost

    def held_until(self, keys: Sequence[Key], position: int) -> int:
        """Return the position of the first key, from `position` on, that is not stored here."""
        find, state = self.table.find, self.state
        with self.table.lock:
            while position < len(keys) and state[find(keys[position])] == STORED:
                position += 1
        return position

    def run(self, keys: Sequence[Key]) -> tuple[int, list[int]]:
        """Return the first key's state, and the slots of the leading keys that share it."""
        find, state = self.table.find, self.state
        slots = [find(keys[0])]
        shared = state[slots[0]]
        for key in keys[1:]:
            slot = find(key)
            if state[slot] != shared:
                break
            slots.append(slot)
        return shared, slots

    def stored(self, keys: Iterable[Key]) -> list[int]:
        """Return the slots of those keys that are stored."""
        state = self.state
        return [slot for slot in map(self.table.find, keys) if state[slot] == STORED]

    def parent_key(self, slot: int) -> Key:
        parent = self.tree.parent[slot]
        return self.table.key(parent) if parent else NO_KEY

    def has_room(self, parent_key: Key, size_bytes: int) -> bool:
        """Whether a block could go under this parent once no transfer holds anything."""
        lineage = self.tree.lineage(self.table.find(parent_key))
        if parent_key != NO_KEY and not (lineage and self.state[lineage[0]]):
            return False
        sizes = [size_bytes, *(self.size[slot] for slot in lineage if self.state[slot] and slot not in self.firm)]
        return self.firm_bytes + sum(map(self.cost, sizes)) <= self.capacity_bytes

    def reserve(
        self,
        keys: Sequence[Key],
        sizes: Sequence[int],
        parent_key: Key,
        linked: bool,
        *,
        scope: int = 0,
        insist: bool = True,
    ) -> list[int]:
        """Make room for the leading absent keys, as many as fit. Return their slots, PENDING and pinned.

        Linked keys hang one under the other, the first under `parent_key`, which must be here. Unless
        the caller is to `insist`, no request's claim gives way.
        """
        state, size, scopes, attach = self.state, self.size, self.scope, self.tree.attach
        parent = self.table.find(parent_key)
        if parent_key != NO_KEY:
            self.keep([parent])
            if not self.wanted[parent]:
                return []
        named = self.table.intern(keys)
        slots = []
        for slot, size_bytes in zip(named, sizes, strict=True):
            if state[slot]:
                break
            state[slot], size[slot], scopes[slot] = PENDING, size_bytes, scope
            slots.append(slot)
            if parent:
                attach(slot, parent)
            if linked:
                parent = slot
        self._recycle(named[len(slots) :])
        taken = slots[: self._admit(slots, insist)]
        self.pending_bytes += sum(sizes[: len(slots)])
        self.pin(taken)
        if len(taken) < len(slots):
            self._clear(slots[len(taken) :])
        return taken

    def commit(self, slots: Sequence[int]) -> None:
        """The bytes of these pending blocks have arrived."""
        for slot in slots:
            self.state[slot] = STORED
        self.stored_count += len(slots)
        self.counters.writes += len(slots)
        size_bytes = sum(map(self.size.__getitem__, slots))
        self.counters.written_bytes += size_bytes
        self.pending_bytes -= size_bytes

    def adopt(self, keys: Sequence[Key], sizes: Sequence[int], parent_keys: Sequence[Key]) -> list[int]:
        """Record absent blocks that turned out to be stored, in any order. The caller then `keep`s them."""
        slots = self.table.intern(keys)
        parents = iter(self.table.intern(key for key in parent_keys if key != NO_KEY))
        for slot, size_bytes, parent_key in zip(slots, sizes, parent_keys, strict=True):
            self.state[slot], self.size[slot] = STORED, size_bytes
            if parent_key != NO_KEY:
                self.tree.attach(slot, next(parents))
        self.stored_count += len(slots)
        return slots

    def keep(self, slots: Iterable[int]) -> None:
        """Want any of these blocks that only linger, and their ancestors. Others are left as they are."""
        state, wanted, parent = self.state, self.wanted, self.tree.parent
        returning: dict[int, None] = {}
        for slot in slots:
            if wanted[slot]:
                continue
            path = []
            while state[slot] == STORED and not wanted[slot] and slot not in returning:
                path.append(slot)
                slot = parent[slot]
            if path:
                returning.update(dict.fromkeys(reversed(path)))
        if returning:
            self._admit(list(returning))

    def touch(self, slots: Sequence[int]) -> None:
        """Count one use of each of these stored blocks."""
        wanted = self.wanted
        self.policy.touch([slot for slot in slots if wanted[slot]])
        self.finished.difference_update(slots)
        if self._space.lingers:
            self.keep(slots)

    def finish(self, slots: Iterable[int]) -> None:
        """Put these blocks first in line to leave. Lingering is free, so from a log they go at once."""
        wanted = [slot for slot in slots if self.wanted[slot]]
        self.finished.update(wanted)
        self._leaving.update((slot, None) for slot in wanted if not self._holds[slot])
        if self._space.lingers:
            self._evict_finished(0)

    def pin(self, slots: Sequence[int]) -> None:
        pins, holds = self._pins, self._holds
        for slot in slots:
            pins[slot] += 1
            holds[slot] += 1
        self.pin_count += len(slots)

    def unpin(self, slots: Sequence[int]) -> None:
        pins, state = self._pins, self.state
        for slot in slots:
            pins[slot] -= 1
        self.pin_count -= len(slots)
        self._let_go(slots)
        if gone := [slot for slot in slots if not state[slot]]:
            self._recycle(gone)

    def pinned(self, slot: int) -> bool:
        return self._pins[slot] > 0

    def drop(self, slots: Sequence[int], fate: Fate | None = None) -> None:
        """Remove blocks that the policy did not choose: abandoned, damaged or overwritten ones."""
        if fate is not None:
            self.history.note(self.table.fingerprints(slots), fate)
        leaving = [slot for slot in slots if self.wanted[slot]]
        for slot in leaving:
            self.policy.remove(slot)
            self._unwant(slot)
        self._space.unwant(leaving, self.size)
        self._clear(slots)

    def _admit(self, slots: Sequence[int], insist: bool = True) -> int:
        """Want the leading slots, evicting for them. Return how many fit."""
        costs = [self.cost(self.size[slot]) for slot in slots]
        count = fitting(costs, self.capacity_bytes)
        if not count:
            return 0
        slots, costs = slots[:count], costs[:count]
        holds, parent = self._holds, self.tree.parent
        for slot in slots:
            holds[parent[slot]] += 1
        self.policy.expect(slots, costs)
        down_to_bytes = self.capacity_bytes - sum(costs)
        while not self._evict(down_to_bytes) and insist and self.used_bytes > self.firm_bytes and self.relent():
            pass
        count = fitting(costs, self.capacity_bytes - self.used_bytes)
        self._let_go([parent[slot] for slot in slots[count:]])
        slots, costs = slots[:count], costs[:count]
        for slot in slots:
            self.wanted[slot] = 1
        if self.firm:
            self.firm_bytes += sum(cost for slot, cost in zip(slots, costs, strict=True) if slot in self.firm)
        self.used_bytes += sum(costs)
        self._space.want(slots, self.size)
        self._recycle(self.policy.insert(slots, costs))
        return count

    def _evict(self, down_to_bytes: int) -> bool:
        self._evict_finished(down_to_bytes)
        victims = []
        while self.used_bytes > down_to_bytes and (victim := self.policy.evict(self._holds)):
            self._unwant(victim)
            victims.append(victim)
        self._send_off(victims, "capacity", Fate.EVICTED)
        return self.used_bytes <= down_to_bytes

    def _evict_finished(self, down_to_bytes: int) -> None:
        victims = []
        while self._leaving and self.used_bytes > down_to_bytes:
            victim, _ = self._leaving.popitem()
            if victim in self.finished and not self._holds[victim]:
                self.policy.remove(victim)
                self._unwant(victim)
                victims.append(victim)
        self._send_off(victims, "finished", Fate.FINISHED)

    def _send_off(self, victims: list[int], reason: str, fate: Fate) -> None:
        if victims:
            self.counters.evictions[reason] += len(victims)
            self._space.unwant(victims, self.size)
            if not self._space.lingers:
                self.history.note(self.table.fingerprints(victims), fate)
                self._clear(victims)

    def _unwant(self, slot: int) -> None:
        self.wanted[slot] = 0
        self.finished.discard(slot)
        self.used_bytes -= (cost := self.cost(self.size[slot]))
        if slot in self.firm:
            self.firm_bytes -= cost
        self._let_go((self.tree.parent[slot],))

    def _let_go(self, slots: Iterable[int]) -> None:
        holds = self._holds
        for slot in slots:
            holds[slot] -= 1
            if not holds[slot] and self.wanted[slot]:
                self.policy.wake(slot)
                if slot in self.finished:
                    self._leaving[slot] = None

    def _clear(self, slots: Sequence[int]) -> None:
        """Make unwanted blocks ABSENT."""
        state = self.state
        for slot in slots:
            if state[slot] == STORED:
                self.stored_count -= 1
            elif state[slot]:
                self.pending_bytes -= self.size[slot]
            state[slot] = ABSENT
        self.damper.reset(slots)
        self._recycle([*slots, *map(self.tree.detach, slots)])

    def _recycle(self, slots: Iterable[int]) -> None:
        """Free those slots that nothing refers to any more."""
        state, child, pins, remembers = self.state, self.tree.child, self._pins, self.policy.remembers
        unused = {slot for slot in slots if slot and not (state[slot] or child[slot] or pins[slot] or remembers(slot))}
        if unused:
            self.table.remove(unused)

    def _grow(self, extra: int) -> None:
        for column in (self.state, self.wanted, self.size, self.scope, self._pins, self._holds):
            column.frombytes(bytes(extra * column.itemsize))
        for part in (self.tree, self.policy, self.damper, self._space):
            part.grow(extra)


def fitting(costs: Sequence[int], room_bytes: int) -> int:
    """Return how many of the leading costs fit."""
    if sum(costs) > room_bytes:
        for count, cost in enumerate(costs):
            room_bytes -= cost
            if room_bytes < 0:
                return count
    return len(costs)

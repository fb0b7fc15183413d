"""What one tier holds, and what it evicts to take more.

A key's slot is ABSENT, PENDING (room is allocated and the bytes are on their way) or STORED. A block is *live* while it
counts against the capacity and the eviction policy orders it. In memory, a block leaves as soon as it is evicted. In a
log, an evicted block is *reclaimable*: it stays readable until its segment is reused, and a hit revives it.

Invariants:

- Each pin and each live child is a *reference* to a block, and a referenced block is never evicted. That one rule keeps
  buffers alive under transfers, and keeps every prefix whole from its root.
- A tier in memory may also hold a later part of a chain whose head is only in a slower tier. The first block of that
  part has an ABSENT parent. So may a side block in any tier, since some engines put it before its parent.
- An ABSENT slot keeps its key for as long as the policy remembers it, or a pin or a child points to it.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress, filterfalse, takewhile
from typing import Protocol

from kvtier.columns import Column, bump, column, extend, extremes, fill, having, lacking, pick, scatter
from kvtier.eviction.base import EvictionView, Policy
from kvtier.index.damping import Damper
from kvtier.index.finished import Finished
from kvtier.index.history import History, MissCause
from kvtier.index.quotas import Quotas, Shares
from kvtier.index.sides import SPARE, SideOrder
from kvtier.index.table import KeyTable
from kvtier.index.tags import NO_SCOPE, BlockTags, Scope, TagColumns
from kvtier.index.tree import Tree
from kvtier.keys import NO_KEY, SIDE_BLOCK, Key
from kvtier.metrics import TierCounters

ABSENT, PENDING, STORED = 0, 1, 2


class Space(Protocol):
    """The tier's side of an index: it gives live blocks their room, and takes it back. Inherit for the defaults."""

    keeps_evicted: bool = False
    """Whether an evicted block stays readable, as in a log."""

    def cost(self, size_bytes: int) -> int:
        """Return what a block of this size takes from the capacity."""
        return size_bytes

    def grow(self, extra: int) -> None:
        """Make room for `extra` more slots."""
        return

    def mark_live(self, slots: Sequence[int], sizes: Column) -> None:
        """Learn that these blocks now count against the capacity."""
        return

    def mark_evicted(self, slots: Sequence[int], sizes: Column) -> None:
        """Learn that these blocks no longer count against the capacity."""
        return


class BlockIndex:
    """One tier's blocks. It belongs to the event loop: only `held_until` may be called from another thread."""

    def __init__(self, capacity_bytes: int, policy: Policy, space: Space) -> None:
        self.capacity_bytes = capacity_bytes
        self.counters = TierCounters()
        self.used_bytes = self.pending_bytes = 0
        self.stored_count = 0
        self.pin_count = 0
        self.gap_count = 0
        """Grows whenever a block may have come to be here without its parent."""
        self.table = KeyTable(self._grow)
        self.tree = Tree()
        self.history, self.damper = History(capacity_bytes), Damper()
        self.hard_pins: dict[int, int] = {}
        """The slots that running requests have pinned for an unbounded time, each with the number of those requests."""
        self.hard_pinned_bytes = 0
        self.state, self.live, self.size = column("B"), column("B"), column("I")
        self.tags = TagColumns()
        self.quotas: Quotas | None = None
        self._pins, self._refs = column("I"), column("I")
        self.policy = policy(capacity_bytes, EvictionView(self._refs, self.tree.parent))
        self.sides: SideOrder | None = None
        """The same object as `policy`, once the tier has had a side block."""
        self.finished = Finished(self._refs, self.tree.parent, lambda slot: self.costs([slot])[0])
        self._space = space
        self.cost = space.cost
        self.listeners: Sequence[Callable[[list[Key]], None]] = ()
        """Each is told the keys of blocks that become stored or absent. It must not change the index."""

    def set_quotas(self, shares: Shares) -> None:
        """Turn quotas on. Call it while the index is empty."""
        if shares.limit_anyone:
            view = EvictionView(self._refs, self.tree.parent)
            self.quotas = Quotas(shares, self.capacity_bytes, self.tags, self.live, view, self.costs)

    @property
    def free_bytes(self) -> int:
        return self.capacity_bytes - self.used_bytes

    @property
    def version(self) -> tuple[int, ...]:
        """Changes whenever blocks may have left in another order than from the tail of their chains."""
        return self.gap_count, self.table.hidden_count, self.counters.evictions["expired"]

    def held_until(self, keys: Sequence[Key], position: int, now_ns: int = 0) -> int:
        """Return the position of the first key, from `position` on, that is not stored here, or has expired by then."""
        with self.table.lock:
            if position < len(keys) and self.state[self.table.find(keys[position])] == STORED:
                slots = self.table.alike(keys, position, self.state)
                if self.tags.next_ns <= now_ns:
                    slots = list(takewhile(lambda slot: self.tags.until_ns[slot] > now_ns, slots))
                position += len(slots)
        return position

    def run(self, keys: Sequence[Key]) -> tuple[int, list[int]]:
        """Return the first key's state, and the slots of the leading keys that share it."""
        slots = self.table.alike(keys, 0, self.state)
        return self.state[slots[0]], slots

    def stored(self, keys: Sequence[Key]) -> list[int]:
        """Return the slots of those keys that are stored."""
        state = self.state
        return [slot for slot in self.table.find_all(keys) if state[slot] == STORED]

    def sizes(self, slots: Sequence[int]) -> list[int]:
        low, high = extremes(self.size, slots)
        return [low] * len(slots) if low == high else pick(self.size, slots)

    def stored_sizes(self, slots: Sequence[int]) -> list[int]:
        """Return the bytes that the blocks take in the tier, which are fewer if they are packed."""
        return self.sizes(slots)

    def costs(self, slots: Sequence[int]) -> list[int]:
        low, high = extremes(self.size, slots)
        return [self.cost(low)] * len(slots) if low == high else list(map(self.cost, self.sizes(slots)))

    def parent_key(self, slot: int) -> Key:
        parent = self.tree.parent[slot]
        return self.table.key(parent) if parent else NO_KEY

    def are_roots(self, slots: Sequence[int]) -> bool:
        return not any(pick(self.tree.parent, slots))

    def lacks(self, parent_key: Key) -> bool:
        """Whether a block under this parent would be here without it."""
        return parent_key != NO_KEY and not self.state[self.table.find(parent_key)]

    def takes_without_parent(
        self, parent_key: Key, position: int, head_blocks: int, size_bytes: int, scope: Scope = NO_SCOPE
    ) -> bool:
        """Whether a RAM tier should take a chain from `position` on, although the block before is only elsewhere.

        It should not if the chain's head needs all the room: the `head_blocks` here, or all of it if a running request
        has pinned its keys, and so may ask for it in place.
        """
        if self.table.find(parent_key) in self.hard_pins:
            head_blocks = position
        room_bytes = self.quotas.limit_bytes(scope) if self.quotas else self.capacity_bytes
        return (head_blocks + 1) * self.cost(size_bytes) <= room_bytes

    def has_room(self, parent_key: Key, size_bytes: int, scope: Scope = NO_SCOPE) -> bool:
        """Whether a block could go under this parent once no transfer pins anything."""
        lineage = self.tree.lineage(self.table.find(parent_key))
        if self._space.keeps_evicted and self.lacks(parent_key):
            return False
        if self.quotas and not self.quotas.could_take(scope, self.cost(size_bytes), lineage):
            return False
        staying = [slot for slot in lineage if self.state[slot] and slot not in self.hard_pins]
        return self.hard_pinned_bytes + self.cost(size_bytes) + sum(self.costs(staying)) <= self.capacity_bytes

    def allocate(
        self,
        keys: Sequence[Key],
        sizes: Sequence[int],
        parent_key: Key,
        linked: bool,
        *,
        block_tags: BlockTags | None = None,
        preempt: Callable[[], bool] | None = None,
    ) -> list[int]:
        """Make room for the leading absent keys, as many as fit. Return their slots, PENDING and pinned.

        Linked keys hang one under the other, the first under `parent_key`, which a log must have. When
        there is no other victim, `preempt` is called to give up a request's reservation, until it returns False.
        """
        parent = self.table.find(parent_key)
        if parent_key != NO_KEY:
            self.revive([parent])
            if not self.live[parent]:
                needs_parent = self._space.keeps_evicted and not (block_tags and block_tags.depths[0] & SIDE_BLOCK)
                if needs_parent or not keys or self.state[self.table.find(keys[0])]:
                    return []
                (parent,) = self.table.intern([parent_key])
                self.gap_count += 1
        return self._allocate(keys, sizes, [parent] * (1 if linked else len(keys)), block_tags, preempt)

    def allocate_sides(
        self,
        keys: Sequence[Key],
        sizes: Sequence[int],
        parent_keys: Sequence[Key],
        block_tags: BlockTags,
        *,
        spare: bool = False,
        preempt: Callable[[], bool] | None = None,
    ) -> list[int]:
        """Do what `allocate` does for side blocks, each under its own parent. The parents need not be here."""
        self.pin(parents := self.table.intern(parent_keys))  # or reviving one of them could evict another
        self.pin(named := self.table.intern(keys))
        try:
            self.revive(parents)
            self.gap_count += bool(lacking(self.live, parents))
            fill(self._order_sides().marks, lacking(self.state, named), SPARE * spare)
            return self._allocate(keys, sizes, parents, block_tags, preempt)
        finally:
            self.unpin(named + parents)

    def _allocate(
        self,
        keys: Sequence[Key],
        sizes: Sequence[int],
        parents: list[int],
        block_tags: BlockTags | None,
        preempt: Callable[[], bool] | None,
    ) -> list[int]:
        """`parents` are those of the leading keys. Each of the other keys hangs under the one before it."""
        slots = named = self.table.intern(keys)
        if any(pick(self.state, named)) or len(set(named)) < len(named):
            slots = named[: next(at for at, slot in enumerate(named) if self.state[slot] or slot in named[:at])]
            sizes = sizes[: len(slots)]
        fill(self.state, slots, PENDING)
        if block_tags is not None:
            self.tags.write(slots, block_tags)
        elif self.sides is not None:  # a slot's last block may have been a side block
            fill(self.tags.depth, slots, 0)
        scatter(self.size, slots, sizes)
        self.tree.attach(slots, (parents + slots)[: len(slots)])
        self._recycle(named[len(slots) :])
        self.pending_bytes += sum(sizes)
        try:
            taken = slots[: self._admit(slots, preempt)]
        except Exception:  # if they stayed pending, every later put of these keys would wait for them
            self._clear(slots)
            raise
        self.pin(taken)
        if len(taken) < len(slots):
            self._clear(slots[len(taken) :])
        return taken

    def note_shards(self, slots: Sequence[int], chunk_ids: Iterable[int], ranks: int) -> None:
        """Learn that these pending blocks are one rank's shards of chunks. Only a pool has other ranks' too."""

    def commit(self, slots: Sequence[int]) -> None:
        """Make pending blocks stored, now that their bytes have arrived."""
        fill(self.state, slots, STORED)
        self._tell_listeners(slots)
        self.stored_count += len(slots)
        size_bytes = sum(self.sizes(slots))
        self.pending_bytes -= size_bytes
        self._count_writes(slots, size_bytes)

    def adopt(
        self, keys: Sequence[Key], sizes: Sequence[int], parent_keys: Sequence[Key], *, state: int = STORED
    ) -> list[int]:
        """Record absent blocks that turned out to be stored, in any order. The caller must then `revive` them."""
        slots, has_parent = self.table.intern(keys), list(map(NO_KEY.__ne__, parent_keys))
        fill(self.state, slots, state)
        self._tell_listeners(slots)
        scatter(self.size, slots, sizes)
        parents = self.table.intern(list(compress(parent_keys, has_parent)))
        self.tree.attach(list(compress(slots, has_parent)), parents)
        self.gap_count += bool(lacking(self.state, parents))
        if state == STORED:
            self.stored_count += len(slots)
        else:
            self.pending_bytes += sum(sizes)
        return slots

    def revive(self, slots: Sequence[int]) -> None:
        """Make these blocks and their ancestors live again, as far as they are stored and reclaimable."""
        if returning := self.tree.paths(slots, self.state, STORED, self.live):
            if extremes(self.tags.depth, returning)[1] & SIDE_BLOCK:
                self._order_sides()
            for own in self.quotas.by_scope(returning).values() if self.quotas else (returning,):
                self._admit(own)

    def touch(self, slots: Sequence[int]) -> None:
        """Count one use of each of these stored blocks."""
        self.policy.touch(live := having(self.live, slots))
        if self.sides is not None:
            self.sides.note_use(slots)
        if self.quotas is not None:
            self.quotas.touch(live)
        if self.finished:
            self.finished.difference_update(slots)
        if len(live) < len(slots):
            self.revive(slots)

    def finish(self, slots: Iterable[int]) -> None:
        """Make these blocks the first to be evicted. A log evicts them at once, since they stay readable there."""
        self.finished.update(live := having(self.live, slots))
        self.finished.note_unreferenced(lacking(self._refs, live))
        if self.quotas is not None:
            self.quotas.finish(live)
        if self._space.keeps_evicted:
            self._evict_finished(0)

    def keep(self, slots: Sequence[int], *, reused: bool) -> None:
        """Give these side blocks their place in the policy's order anew, even if they were spare."""
        self._order_sides().keep(live := having(self.live, slots), reused=reused)
        if self.quotas is not None:
            self.quotas.touch(live)

    def demote(self, slots: Sequence[int]) -> None:
        """Make these side blocks spare."""
        self._order_sides().demote(live := having(self.live, slots))
        if self.quotas is not None:
            self.quotas.finish(live)

    def spare_room_bytes(self, scope: Scope) -> int:
        """Return how much the tier takes of new spare blocks. Within a quota, they get only free room."""
        room_bytes = max(self.capacity_bytes - self.used_bytes, self.sides.share.size_bytes if self.sides else 0)
        return min(room_bytes, self.quotas.room_bytes(scope)) if self.quotas else room_bytes

    def pin(self, slots: Sequence[int]) -> None:
        bump(self._pins, slots, 1)
        bump(self._refs, slots, 1)
        self.pin_count += len(slots)

    def unpin(self, slots: Sequence[int]) -> None:
        unpinned = bump(self._pins, slots, -1)
        self.pin_count -= len(slots)
        self._unref(slots)
        self._recycle(unpinned)

    def reserve(self, slots: Sequence[int], change: int) -> None:
        """Pin slots for a request's reservation, which uses no block's memory. A `change` of -1 ends it."""
        (self.pin if change > 0 else self.unpin)(slots)

    def pinned(self, slot: int) -> bool:
        return self._pins[slot] > 0

    def drop(self, slots: Sequence[int], cause: MissCause | None = None) -> None:
        """Remove blocks that the policy did not choose: abandoned, damaged or overwritten ones."""
        if cause is not None:
            self.history.note(self.table.fingerprints(slots), cause)
        if leaving := having(self.live, slots):
            self._remove(leaving)
        self._clear(slots)

    def hide(self, slots: Sequence[int]) -> None:
        """Take these blocks' keys away, so that no lookup finds them. Their slots and their room stay in use."""
        self._tell_listeners(slots)
        self.table.hide(slots)

    def _count_writes(self, slots: Sequence[int], size_bytes: int) -> None:
        self.counters.writes += len(slots)
        self.counters.written_bytes += size_bytes

    def _order_sides(self) -> SideOrder:
        if self.sides is None:
            columns = self.tags.depth, self.live, self._refs
            self.sides = SideOrder(self.policy, self.capacity_bytes, self.table, self.tree, columns, self.costs)
            self.policy = self.sides
        return self.sides

    def _tell_listeners(self, slots: Sequence[int]) -> None:
        for listener in self.listeners:
            listener(list(map(self.table.key, slots)))

    def _admit(self, slots: Sequence[int], preempt: Callable[[], bool] | None = None) -> int:
        """Make the leading slots live, and evict to make room for them. Return how many fit."""
        costs, quotas = self.costs(slots), self.quotas
        scope = self.tags.scope_at(slots[0]) if quotas and slots else NO_SCOPE
        count = fitting(costs, quotas.limit_bytes(scope) if quotas else self.capacity_bytes)
        if not count:
            return 0
        slots, costs = slots[:count], costs[:count]
        bump(self._refs, self._parents(slots), 1)
        if quotas is not None:
            for branch in quotas.victims(scope, sum(costs)):
                self._remove(branch)
                self._note_evicted(branch, "quota", MissCause.OVER_QUOTA)
            slots, costs = self._cut(slots, costs, quotas.room_bytes(scope))
            if not slots:
                return 0
        try:
            self.policy.expect(slots, costs)
            down_to_bytes = self.capacity_bytes - sum(costs)
            while not self._evict(down_to_bytes) and preempt and self.used_bytes > self.hard_pinned_bytes and preempt():
                pass
            slots, costs = self._cut(slots, costs, self.free_bytes)
            self._space.mark_live(slots, self.size)
            self._set_live(slots, costs, True)
            self._recycle(self.policy.insert(slots, costs))
            if quotas is not None and self.sides is not None:
                quotas.finish(self.sides.spare(slots))
        except Exception:
            self._mark_evicted(having(self.live, slots))
            self._unref(self._parents(slots))
            raise
        return len(slots)

    def _cut(self, slots: Sequence[int], costs: list[int], room_bytes: int) -> tuple[Sequence[int], list[int]]:
        """Turn away those of the blocks being admitted that do not fit."""
        if (count := fitting(costs, room_bytes)) == len(slots):
            return slots, costs
        self._unref(self._parents(slots[count:]))
        return slots[:count], costs[:count]

    def _evict(self, down_to_bytes: int) -> bool:
        self._evict_finished(down_to_bytes)
        if self.used_bytes > down_to_bytes:
            victims = self.policy.evict(self.used_bytes - down_to_bytes)
            self._mark_evicted(victims)
            if self.finished:
                self.finished.note_unreferenced(lacking(self._refs, self._parents(victims)))
            if self.sides is not None and (spare := self.sides.spare(victims)):
                victims = list(filterfalse(set(spare).__contains__, victims))
                self._note_evicted(spare, "spare", MissCause.EVICTED)
            self._note_evicted(victims, "capacity", MissCause.EVICTED)
        return self.used_bytes <= down_to_bytes

    def _evict_finished(self, down_to_bytes: int) -> None:
        while self.finished and (branch := self.finished.branch(self.used_bytes - down_to_bytes)):
            self._remove(branch)
            self._note_evicted(branch, "finished", MissCause.FINISHED)

    def _note_evicted(self, victims: list[int], reason: str, cause: MissCause) -> None:
        self.counters.evictions[reason] += len(victims)
        if not self._space.keeps_evicted:
            self.history.note(self.table.fingerprints(victims), cause)
            self._clear(victims)

    def _remove(self, slots: list[int]) -> None:
        self.policy.remove(slots)
        self._mark_evicted(slots)
        self._unref(self._parents(slots))

    def _mark_evicted(self, slots: list[int]) -> None:
        self._set_live(slots, self.costs(slots), False)
        if self.finished:
            self.finished.difference_update(slots)
        self._space.mark_evicted(slots, self.size)

    def _set_live(self, slots: Sequence[int], costs: Sequence[int], live: bool) -> None:
        fill(self.live, slots, live)
        sign = 1 if live else -1
        self.used_bytes += sign * sum(costs)
        if self.quotas is not None:
            self.quotas.count(slots, sign)
            self.quotas.touch(slots)
        if self.hard_pins:
            self.hard_pinned_bytes += sign * sum(compress(costs, map(self.hard_pins.__contains__, slots)))

    def _parents(self, slots: Sequence[int]) -> list[int]:
        return list(filter(None, pick(self.tree.parent, slots)))

    def _unref(self, slots: Sequence[int]) -> None:
        if free := bump(self._refs, slots, -1):
            self.policy.wake(free)
            self.finished.note_unreferenced(free)

    def _clear(self, slots: Sequence[int]) -> None:
        """Make blocks that are not live ABSENT."""
        states = pick(self.state, slots)
        self.stored_count -= states.count(STORED)
        if PENDING in states:
            self.pending_bytes -= sum(compress(self.sizes(slots), map(PENDING.__eq__, states)))
        fill(self.state, slots, ABSENT)
        self._tell_listeners(slots)
        self.damper.reset(slots)
        if self.sides is not None:
            fill(self.sides.marks, slots, 0)
        parents = self.tree.detach(slots)
        self.gap_count += bool(having(self.tree.child, slots))
        self._recycle([*slots, *parents])

    def _recycle(self, slots: Sequence[int]) -> None:
        """Free those slots that nothing refers to any more."""
        for referrers in (self.state, self.policy.remembered, self.tree.child, self._pins):
            if not (slots := slots and lacking(referrers, slots)):
                return
        self.table.remove(list(dict.fromkeys(slots)))

    def _grow(self, extra: int) -> None:
        extend(extra, self.state, self.live, self.size, self._pins, self._refs)
        for part in (self.tree, self.policy, self.damper, self.tags, self.quotas, self._space):
            if part is not None:
                part.grow(extra)


def fitting(costs: Sequence[int], room_bytes: int) -> int:
    """Return how many of the leading costs fit."""
    if sum(costs) > room_bytes:
        for count, cost in enumerate(costs):
            room_bytes -= cost
            if room_bytes < 0:
                return count
    return len(costs)

"""The eviction policies for a cache that is not kvtier's: keys go in, and the keys to evict come out.

Invariants:

- A key has a slot for as long as it is resident, pinned, or remembered by the policy as evicted.
- Only resident keys are in the tree. Each pin and each child is a reference, and a referenced key is never evicted.
"""

from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import compress, repeat
from operator import ne, not_
from typing import Generic, TypeVar, cast

from kvtier.columns import FIRST_SLOT, bump, column, extend, fill, having, lacking, pick
from kvtier.errors import KVTierError
from kvtier.eviction import POLICIES
from kvtier.eviction.base import EvictionView
from kvtier.index.tree import Tree
from kvtier.limits import whole_number

K = TypeVar("K", bound=Hashable)

_GROWTH = 1024
_MAX_SIZE = 2**32 - 1


class EvictionOrder(Generic[K]):
    """Chooses which blocks leave a cache of some capacity. It holds only keys, and is not thread-safe.

    A *chain* is one request's keys, head first. A key's parent is the key before it in the latest chain that had it.
    """

    def __init__(self, policy: str, capacity: int) -> None:
        if not isinstance(policy, str) or policy not in POLICIES:
            raise KVTierError(f"policy must be one of {', '.join(map(repr, POLICIES))}, not {policy!r}.")
        self._policy_type, self._capacity = POLICIES[policy], whole_number(capacity, "capacity")
        self.clear()

    def __len__(self) -> int:
        return self._count

    def __contains__(self, key: K) -> bool:
        return bool(self._resident[self._slots.get(key, 0)])

    def clear(self) -> None:
        """Forget every key, every pin, and all that the policy has learned."""
        self._slots: dict[K, int] = {}
        self._keys: list[K | None] = [None] * FIRST_SLOT
        self._spare: list[int] = []
        self._resident, self._pins, self._refs = column("B"), column("I"), column("I")
        self._tree, self._count = Tree(), 0
        self._policy = self._policy_type(self._capacity, EvictionView(self._refs, self._tree.parent))

    def use(self, keys: Sequence[K], *, sizes: Sequence[int] | None = None) -> None:
        """Count one request's use of a chain, and add the keys that are not resident. Nothing is evicted.

        `sizes` has each block's size, in the unit of the capacity. The default is 1.
        """
        size_of = dict.fromkeys(keys, 1) if sizes is None else dict(zip(keys, _checked(sizes, len(keys)), strict=True))
        if not (slots := self._intern(size_of)):
            return
        costs, is_new = list(size_of.values()), list(map(not_, pick(self._resident, slots)))
        fill(self._resident, new := list(compress(slots, is_new)), 1)
        self._count += len(new)
        self._link(slots)
        if new:
            self._policy.expect(new, list(compress(costs, is_new)))
        self._recycle(self._policy.insert(slots, costs))

    def pin(self, keys: Sequence[K]) -> None:
        """Keep these keys, and so their ancestors, from eviction. Pins are counted. A key need not be resident yet."""
        bump(self._pins, slots := self._intern(dict.fromkeys(keys)), 1)
        bump(self._refs, slots, 1)

    def unpin(self, keys: Sequence[K]) -> None:
        """Take one pin off each key."""
        slots = list(dict.fromkeys(self._find(keys)))
        if lacking(self._pins, slots):
            key = next(key for key in keys if not self._pins[self._slots.get(key, 0)])
            raise KVTierError(f"The key {key!r} is not pinned. Each unpin needs a pin before it.")
        unpinned = bump(self._pins, slots, -1)
        self._unref(slots)
        self._recycle(unpinned)

    def evict(self, size: int) -> list[K]:
        """Remove keys until their sizes add up to `size`, or pins keep the rest. Return them, children first."""
        self._tree.detach(victims := self._policy.evict(whole_number(size, "size")))
        fill(self._resident, victims, 0)
        self._count -= len(victims)
        keys = cast(list[K], list(map(self._keys.__getitem__, victims)))
        self._recycle(victims)
        return keys

    def discard(self, keys: Iterable[K]) -> None:
        """Forget keys whose blocks left for another reason. Each one's children pass to its parent. Pins stay."""
        tree, slots = self._tree, having(self._resident, dict.fromkeys(self._find(keys)))
        self._policy.remove(slots)
        fill(self._resident, slots, 0)
        self._count -= len(slots)
        for slot in slots:
            children = list(tree.children(slot))
            self._move(children, [tree.parent[slot]] * len(children))
            self._unref(tree.detach([slot]))
        self._recycle(slots)

    def _find(self, keys: Iterable[K]) -> list[int]:
        return list(map(self._slots.get, keys, repeat(0)))

    def _intern(self, keys: Collection[K]) -> list[int]:
        """Return the slots of distinct keys, giving one to each key that has none."""
        if (short := len(keys) - len(self._spare)) > 0:
            self._grow(max(short, _GROWTH))
        table, names, spare, slots = self._slots, self._keys, self._spare, []
        for key in keys:
            if (slot := table.setdefault(key, spare[-1])) == spare[-1]:
                names[spare.pop()] = key
            slots.append(slot)
        return slots

    def _grow(self, extra: int) -> None:
        self._spare[:0] = reversed(range(len(self._keys), len(self._keys) + extra))
        self._keys += [None] * extra
        extend(extra, self._resident, self._pins, self._refs)
        self._tree.grow(extra)
        self._policy.grow(extra)

    def _link(self, slots: list[int]) -> None:
        parents = [0, *slots[:-1]]
        if (old := pick(self._tree.parent, slots)) != parents:
            moves = list(map(ne, old, parents))
            self._move(list(compress(slots, moves)), list(compress(parents, moves)))

    def _move(self, slots: list[int], parents: list[int]) -> None:
        """Give each slot another parent, or make it a root."""
        left = self._tree.detach(slots)
        self._tree.attach(slots, parents)
        bump(self._refs, list(filter(None, parents)), 1)
        self._unref(left)

    def _unref(self, slots: list[int]) -> None:
        if free := having(self._resident, bump(self._refs, slots, -1)):
            self._policy.wake(free)

    def _recycle(self, slots: list[int]) -> None:
        """Free the slots among these that neither the policy nor a pin still needs."""
        table, names = cast(dict[K | None, int], self._slots), self._keys
        for slot in (slots := lacking(self._pins, lacking(self._policy.remembered, slots))):
            del table[names[slot]]
            names[slot] = None
        self._spare += slots


def _checked(sizes: Sequence[int], count: int) -> Sequence[int]:
    if len(sizes) != count:
        raise KVTierError(f"sizes has {len(sizes)} entries for {count} keys.")
    for size in set(sizes):
        if not 0 < whole_number(size, "Each of sizes") <= _MAX_SIZE:
            raise KVTierError(f"Each of sizes must be from 1 to {_MAX_SIZE:,}, not {size!r}.")
    return list(map(int, sizes))

"""Limits on each tenant's and each namespace's share of a tier.

An owner that has reached its share makes room by evicting its own blocks, so it never pushes out anyone else's.
"""

import heapq
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier.columns import Column, bump, column, extend, extremes, fill, having, lacking, pick
from kvtier.eviction.base import EvictionView
from kvtier.index.digests import namespace_start
from kvtier.index.tags import NO_SCOPE, TENANT, Scope, TagColumns
from kvtier.keys import tenant_digest

_MIN_COMPACT_SLOTS = 256


class Shares(NamedTuple):
    """The fractions of a tier that owners may fill. `by_tenant` has the exceptions to `tenant`."""

    tenant: float
    by_tenant: Mapping[str, float]
    namespace: float

    @property
    def limit_anyone(self) -> bool:
        return min(self.tenant, self.namespace, *self.by_tenant.values()) < 1


class _Owner(NamedTuple):
    """A tenant or a namespace."""

    is_tenant: bool
    digest: bytes

    def owns(self, scope: Scope) -> bool:
        return scope != NO_SCOPE and (scope[TENANT] if self.is_tenant else namespace_start(scope)) == self.digest


class Quotas:
    """One tier's usage by owner. Within a share the least recently used block goes first, whatever the policy."""

    def __init__(
        self,
        shares: Shares,
        capacity_bytes: int,
        tags: TagColumns,
        live: Column,
        view: EvictionView,
        costs: Callable[[Sequence[int]], list[int]],
    ) -> None:
        """The columns are the tier's index's. `costs` gives what each of some blocks takes from the capacity."""
        self._capacity_bytes, self._tags, self._live, self._costs = capacity_bytes, tags, live, costs
        self._refs, self._parents = view
        self._shares = shares
        self._own_shares = {_Owner(True, tenant_digest(name)): share for name, share in shares.by_tenant.items()}
        self._used_bytes: dict[_Owner, int] = {}
        self._reserved_bytes: dict[_Owner, int] = {}  # the part of the used bytes that requests have reserved
        self._reservations = column("I")  # how many each slot has
        # Each owner's slots, and the length at which that list is compacted. It has stale entries until then.
        self._members: dict[_Owner, tuple[Column, int]] = {}
        self._used_at, self._now = column("Q"), 0
        # For each owner: the time of the last scan for its leaves, and a heap of those, by their last use.
        self._leaves: dict[_Owner, tuple[int, list[tuple[int, int]]]] = {}
        self.grow(len(live) - len(self._used_at))

    def grow(self, extra: int) -> None:
        extend(extra, self._used_at, self._reservations)

    def touch(self, slots: Sequence[int]) -> None:
        self._now += 1
        fill(self._used_at, slots, self._now)

    def finish(self, slots: Sequence[int]) -> None:
        """Make these blocks the first that their owners evict."""
        fill(self._used_at, slots, 0)
        for slot in lacking(self._refs, slots):
            for owner, _ in self._limits(self._tags.scope_at(slot)):
                if owner in self._leaves:
                    heapq.heappush(leaves := self._leaves[owner][1], (0, slot))
                    if len(leaves) > len(self._used_at):  # most of them are stale
                        del self._leaves[owner]

    def count(self, slots: Sequence[int], sign: int) -> None:
        """Add these blocks to their owners' usage, or with a `sign` of -1 take them off."""
        for scope, own in self.by_scope(slots).items():
            size_bytes = sign * sum(self._costs(own))
            for owner, _ in self._limits(scope):
                self._used_bytes[owner] = self._used_bytes.get(owner, 0) + size_bytes
                if sign > 0:
                    self._add_members(owner, own)
                if not self._used_bytes[owner]:
                    del self._used_bytes[owner]
                    self._members.pop(owner, None)
                    self._leaves.pop(owner, None)
        self._count_reserved(having(self._reservations, slots), sign)

    def reserve(self, slots: Sequence[int], change: int) -> None:
        """Count one request's reservation of these slots, or with a `change` of -1 its end."""
        first = lacking(self._reservations, slots)
        last = bump(self._reservations, slots, change)
        self._count_reserved(having(self._live, first if change > 0 else last), change)

    def by_scope(self, slots: Sequence[int]) -> dict[Scope, Sequence[int]]:
        numbers, scopes = self._tags.scope, self._tags.scopes.by_number
        lowest, highest = extremes(numbers, slots)
        if lowest == highest:
            return {scopes[lowest]: slots}
        groups: dict[Scope, list[int]] = {}
        for slot, number in zip(slots, pick(numbers, slots), strict=True):
            groups.setdefault(scopes[number], []).append(slot)
        return dict(groups)

    def limit_bytes(self, scope: Scope) -> int:
        return min((limit_bytes for _, limit_bytes in self._limits(scope)), default=self._capacity_bytes)

    def room_bytes(self, scope: Scope) -> int:
        left = (limit_bytes - self._used_bytes.get(owner, 0) for owner, limit_bytes in self._limits(scope))
        return min(left, default=self._capacity_bytes)

    def could_take(self, scope: Scope, cost: int, staying: Sequence[int]) -> bool:
        """Whether a block would fit if its owners evicted all but the `staying` blocks and the reserved ones."""
        kept = self._bytes_by_owner(lacking(self._reservations, having(self._live, staying)))
        return all(
            cost + kept.get(owner, 0) + self._reserved_bytes.get(owner, 0) <= limit_bytes
            for owner, limit_bytes in self._limits(scope)
        )

    def victims(self, scope: Scope, size_bytes: int) -> Iterator[list[int]]:
        """Yield branches to evict, leaf first, until `size_bytes` more fit or none is left. The caller removes each."""
        for owner, limit_bytes in self._limits(scope):
            while (need_bytes := self._used_bytes.get(owner, 0) + size_bytes - limit_bytes) > 0:
                if not (branch := self._branch(owner, need_bytes)):
                    self._find_leaves(owner)
                    if not (branch := self._branch(owner, need_bytes)):
                        size_bytes -= need_bytes  # less will be stored, so the other share needs less room too
                        break
                yield branch

    def _limits(self, scope: Scope) -> Iterator[tuple[_Owner, int]]:
        if scope == NO_SCOPE:
            return
        tenant, namespace = _Owner(True, scope[TENANT]), _Owner(False, namespace_start(scope))
        for owner, usual in (tenant, self._shares.tenant), (namespace, self._shares.namespace):
            if (share := self._own_shares.get(owner, usual)) < 1:
                yield owner, int(share * self._capacity_bytes)

    def _bytes_by_owner(self, slots: Sequence[int]) -> dict[_Owner, int]:
        totals: dict[_Owner, int] = {}
        for scope, own in self.by_scope(slots).items():
            for owner, _ in self._limits(scope):
                totals[owner] = totals.get(owner, 0) + sum(self._costs(own))
        return totals

    def _count_reserved(self, slots: Sequence[int], sign: int) -> None:
        for owner, size_bytes in self._bytes_by_owner(slots).items() if slots else ():
            if total_bytes := self._reserved_bytes.pop(owner, 0) + sign * size_bytes:
                self._reserved_bytes[owner] = total_bytes

    def _add_members(self, owner: _Owner, slots: Sequence[int]) -> None:
        members, compact_at = self._members.setdefault(owner, (array("I"), _MIN_COMPACT_SLOTS))
        members.extend(slots)
        if len(members) >= compact_at:
            members = array("I", np.unique(self._slots_of(owner)).tobytes())
            self._members[owner] = members, max(2 * len(members), _MIN_COMPACT_SLOTS)

    def _slots_of(self, owner: _Owner) -> NDArray[np.uint32]:
        """Return the slots of an owner's blocks, some more than once. The cost does not depend on other owners'."""
        slots = np.frombuffer(self._members[owner][0] if owner in self._members else b"", np.uint32)
        numbers, scopes = np.frombuffer(self._tags.scope, np.uint32)[slots], self._tags.scopes.by_number
        is_own = np.isin(numbers, [number for number in np.unique(numbers).tolist() if owner.owns(scopes[number])])
        own: NDArray[np.uint32] = slots[is_own & np.frombuffer(self._live, np.bool_)[slots]]
        return own

    def _find_leaves(self, owner: _Owner) -> None:
        """Scan for an owner's evictable blocks. One scan lasts until they have all been used again or evicted."""
        own = self._slots_of(owner)
        if slots := np.unique(own[np.frombuffer(self._refs, np.uint32)[own] == 0]).tolist():
            self._leaves[owner] = self._now, sorted(zip(pick(self._used_at, slots), slots, strict=True))

    def _branch(self, owner: _Owner, need_bytes: int) -> list[int]:
        used_at = self._used_at
        found_at, leaves = self._leaves.get(owner, (0, []))
        branch: list[int] = []

        def may_go(slot: int) -> bool:
            is_own = self._live[slot] and owner.owns(self._tags.scope_at(slot))
            return bool(is_own) and used_at[slot] <= found_at and self._refs[slot] == bool(branch)

        while leaves and not branch:
            for slot in takewhile(may_go, _upwards(self._parents, heapq.heappop(leaves)[1])):
                if branch and (need_bytes <= 0 or (leaves and used_at[slot] > leaves[0][0])):
                    heapq.heappush(leaves, (used_at[slot], slot))
                    break
                branch.append(slot)
                need_bytes -= self._costs([slot])[0]
        return branch


def _upwards(parents: Column, slot: int) -> Iterator[int]:
    while slot:
        yield slot
        slot = parents[slot]

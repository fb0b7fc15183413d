"""Limits on one tenant's, and one namespace's, share of a tier. Whoever is at theirs makes room among their own."""

import heapq
from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier.columns import Column, bump, column, extend, extremes, fill, having, lacking, pick
from kvtier.index.tags import NAMESPACE, NO_SCOPE, TENANT, Scope
from kvtier.keys import tenant_digest

if TYPE_CHECKING:
    from kvtier.index.block_index import BlockIndex

_MIN_WEED_SLOTS = 256


class Shares(NamedTuple):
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
        return scope != NO_SCOPE and scope[TENANT if self.is_tenant else NAMESPACE] == self.digest


class Quotas:
    """Within a share, the block that has been unused for longest goes first, whatever the tier's policy."""

    def __init__(self, blocks: "BlockIndex", refs: Column, shares: Shares) -> None:
        self._blocks, self._refs = blocks, refs
        self._shares = shares
        self._own_shares = {_Owner(True, tenant_digest(name)): share for name, share in shares.by_tenant.items()}
        self._used_bytes: dict[_Owner, int] = {}
        self._claimed_bytes: dict[_Owner, int] = {}  # the part of that which requests have claimed
        self._claims = column("I")
        # Each owner's slots, among some that are no longer its own, and the length at which those are weeded out.
        self._members: dict[_Owner, tuple[Column, int]] = {}
        self._used_at, self._now = column("Q"), 0
        # For each owner: when its leaves were last looked for, and those that are left, by their last use.
        self._leaves: dict[_Owner, tuple[int, list[tuple[int, int]]]] = {}
        self.grow(len(refs) - len(self._used_at))

    def grow(self, extra: int) -> None:
        extend(extra, self._used_at, self._claims)

    def touch(self, slots: Sequence[int]) -> None:
        self._now += 1
        fill(self._used_at, slots, self._now)

    def finish(self, slots: Sequence[int]) -> None:
        """Put these blocks first in line to leave their shares."""
        fill(self._used_at, slots, 0)
        for slot in lacking(self._refs, slots):
            for owner, _ in self._limits(self._blocks.tags.scope_at(slot)):
                if owner in self._leaves:
                    heapq.heappush(leaves := self._leaves[owner][1], (0, slot))
                    if len(leaves) > len(self._used_at):  # most of them are stale
                        del self._leaves[owner]

    def count(self, slots: Sequence[int], sign: int) -> None:
        for scope, own in self.by_scope(slots).items():
            size_bytes = sign * sum(self._blocks.costs(own))
            for owner, _ in self._limits(scope):
                self._used_bytes[owner] = self._used_bytes.get(owner, 0) + size_bytes
                if sign > 0:
                    self._add_members(owner, own)
                if not self._used_bytes[owner]:
                    del self._used_bytes[owner]
                    self._members.pop(owner, None)
                    self._leaves.pop(owner, None)
        self._count_claimed(having(self._claims, slots), sign)

    def reserve(self, slots: Sequence[int], change: int) -> None:
        """Count one request's claim on these slots, or with -1 the end of it."""
        first = lacking(self._claims, slots)
        last = bump(self._claims, slots, change)
        self._count_claimed(having(self._blocks.live, first if change > 0 else last), change)

    def by_scope(self, slots: Sequence[int]) -> dict[Scope, Sequence[int]]:
        numbers, scopes = self._blocks.tags.scope, self._blocks.tags.scopes.by_number
        least, most = extremes(numbers, slots)
        if least == most:
            return {scopes[least]: slots}
        groups: dict[Scope, list[int]] = {}
        for slot, number in zip(slots, pick(numbers, slots), strict=True):
            groups.setdefault(scopes[number], []).append(slot)
        return dict(groups)

    def limit_bytes(self, scope: Scope) -> int:
        return min((limit_bytes for _, limit_bytes in self._limits(scope)), default=self._blocks.capacity_bytes)

    def room_bytes(self, scope: Scope) -> int:
        left = (limit_bytes - self._used_bytes.get(owner, 0) for owner, limit_bytes in self._limits(scope))
        return min(left, default=self._blocks.capacity_bytes)

    def could_take(self, scope: Scope, cost: int, staying: Sequence[int]) -> bool:
        """Whether a block would fit if all of its owners' blocks left but these, and those that requests claim."""
        kept = self._bytes_by_owner(lacking(self._claims, having(self._blocks.live, staying)))
        return all(
            cost + kept.get(owner, 0) + self._claimed_bytes.get(owner, 0) <= limit_bytes
            for owner, limit_bytes in self._limits(scope)
        )

    def victims(self, scope: Scope, size_bytes: int) -> Iterator[list[int]]:
        """Yield branches, tip first, until so much more fits or none is left. The caller removes each."""
        for owner, limit_bytes in self._limits(scope):
            while (need_bytes := self._used_bytes.get(owner, 0) + size_bytes - limit_bytes) > 0:
                if not (branch := self._branch(owner, need_bytes)):
                    self._find_leaves(owner)
                    if not (branch := self._branch(owner, need_bytes)):
                        size_bytes -= need_bytes  # so the other share need not make room for more either
                        break
                yield branch

    def _limits(self, scope: Scope) -> Iterator[tuple[_Owner, int]]:
        if scope == NO_SCOPE:
            return
        tenant, namespace = _Owner(True, scope[TENANT]), _Owner(False, scope[NAMESPACE])
        for owner, usual in (tenant, self._shares.tenant), (namespace, self._shares.namespace):
            if (share := self._own_shares.get(owner, usual)) < 1:
                yield owner, int(share * self._blocks.capacity_bytes)

    def _bytes_by_owner(self, slots: Sequence[int]) -> dict[_Owner, int]:
        totals: dict[_Owner, int] = {}
        for scope, own in self.by_scope(slots).items():
            for owner, _ in self._limits(scope):
                totals[owner] = totals.get(owner, 0) + sum(self._blocks.costs(own))
        return totals

    def _count_claimed(self, slots: Sequence[int], sign: int) -> None:
        for owner, size_bytes in self._bytes_by_owner(slots).items() if slots else ():
            if total_bytes := self._claimed_bytes.pop(owner, 0) + sign * size_bytes:
                self._claimed_bytes[owner] = total_bytes

    def _add_members(self, owner: _Owner, slots: Sequence[int]) -> None:
        members, weed_at = self._members.setdefault(owner, (array("I"), _MIN_WEED_SLOTS))
        members.extend(slots)
        if len(members) >= weed_at:
            members = array("I", np.unique(self._slots_of(owner)).tobytes())
            self._members[owner] = members, max(2 * len(members), _MIN_WEED_SLOTS)

    def _slots_of(self, owner: _Owner) -> NDArray[np.uint32]:
        """Return the slots of an owner's blocks, some more than once. The cost does not depend on other owners'."""
        slots = np.frombuffer(self._members[owner][0] if owner in self._members else b"", np.uint32)
        numbers, scopes = np.frombuffer(self._blocks.tags.scope, np.uint32)[slots], self._blocks.tags.scopes.by_number
        is_own = np.isin(numbers, [number for number in np.unique(numbers).tolist() if owner.owns(scopes[number])])
        own: NDArray[np.uint32] = slots[is_own & np.frombuffer(self._blocks.live, np.bool_)[slots]]
        return own

    def _find_leaves(self, owner: _Owner) -> None:
        """One scan does until the owner's blocks have all been used again, or evicted."""
        own = self._slots_of(owner)
        if slots := np.unique(own[np.frombuffer(self._refs, np.uint32)[own] == 0]).tolist():
            self._leaves[owner] = self._now, sorted(zip(pick(self._used_at, slots), slots, strict=True))

    def _branch(self, owner: _Owner, need_bytes: int) -> list[int]:
        blocks, used_at = self._blocks, self._used_at
        found_at, leaves = self._leaves.get(owner, (0, []))
        branch: list[int] = []

        def may_go(slot: int) -> bool:
            is_own = blocks.live[slot] and owner.owns(blocks.tags.scope_at(slot))
            return bool(is_own) and used_at[slot] <= found_at and self._refs[slot] == bool(branch)

        while leaves and not branch:
            for slot in takewhile(may_go, _upwards(blocks.tree.parent, heapq.heappop(leaves)[1])):
                if branch and (need_bytes <= 0 or (leaves and used_at[slot] > leaves[0][0])):
                    heapq.heappush(leaves, (used_at[slot], slot))
                    break
                branch.append(slot)
                need_bytes -= blocks.cost(blocks.size[slot])
        return branch


def _upwards(parents: Column, slot: int) -> Iterator[int]:
    while slot:
        yield slot
        slot = parents[slot]

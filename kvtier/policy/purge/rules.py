"""What a purge names, and the numbered rules by which a store remembers that."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, reduce
from itertools import starmap
from operator import or_
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier.index.digests import Digests, head, heads, same, same_namespace, shorten
from kvtier.index.tags import NAMESPACE, TENANT, Scope
from kvtier.keys import NO_KEY, Key
from kvtier.policy.purge.forgotten import Forgotten


class Kind(IntEnum):
    """What a purge names. The numbers are stored."""

    EVERYTHING = 0
    NAMESPACE = 1
    TENANT = 2
    ROOT = 3
    """Every chain that begins with one key."""
    BRANCH = 4
    """One block in the middle of a chain, and all that follow it in any chain."""
    ADAPTER = 5
    """The blocks of one namespace that were computed with one adapter."""


_LISTED_UNDER = {Kind.BRANCH: Kind.ROOT, Kind.ADAPTER: Kind.NAMESPACE}


class Target(NamedTuple):
    """The blocks that one purge rule covers."""

    kind: Kind
    digest: bytes = NO_KEY
    """The namespace's or the tenant's digest, an adapter's namespace tag, or the key of the first block to go."""
    root: Key = NO_KEY
    """For a branch: the first key of its chain."""
    depth: int = 0
    """For a branch: how many blocks of its chain come before it."""

    def shortened(self) -> "Target":
        """Return the narrowest target of format 1 that covers all that this one does."""
        digest = self.root if self.kind is Kind.BRANCH else self.digest
        return Target(_LISTED_UNDER.get(self.kind, self.kind), shorten(digest))

    def names(self, digest: bytes) -> bool:
        return (same_namespace if self.kind is Kind.NAMESPACE else same)(self.digest, digest)


EVERYTHING = Target(Kind.EVERYTHING)


class LogPosition(NamedTuple):
    """How far a node has followed its fleet's purge log."""

    salt: bytes
    """The random number that identifies the log."""
    number: int
    checksum: int
    """A hash of the entry of that number."""


class TargetIndex:
    """Targets, each with a number above 0, arranged to find those that cover a block.

    Whether a block is on a branch depends on its ancestors, so `branches` are left to a `Lineage`.
    """

    def __init__(self, numbers: Mapping[Target, int]) -> None:
        self.everything = 0
        self.branches: dict[Target, int] = {}
        self._by_head: dict[Kind, dict[int, dict[Target, int]]] = {Kind.NAMESPACE: {}, Kind.TENANT: {}, Kind.ROOT: {}}
        for target, number in numbers.items():
            self.add(target, number)

    @classmethod
    def of(cls, targets: Collection[Target]) -> "TargetIndex":
        return cls(dict.fromkeys(targets, 1))

    def add(self, target: Target, number: int) -> None:
        if target.kind is Kind.EVERYTHING:
            self.everything = max(self.everything, number)
            return
        if target.kind is Kind.BRANCH:
            self.branches[target] = max(self.branches.get(target, 0), number)
        # A caller may also have put a branch's first block as the start of a chain of its own.
        kind = _LISTED_UNDER.get(target.kind, target.kind)
        numbers = self._by_head[kind].setdefault(head(target.digest), {})
        numbers[target] = max(numbers.get(target, 0), number)

    def __bool__(self) -> bool:
        return bool(self.everything or any(self._by_head.values()))

    def number(self, target: Target) -> int:
        """Return a target's own number, or 0."""
        if target.kind is Kind.EVERYTHING:
            return self.everything
        return self.naming(_LISTED_UNDER.get(target.kind, target.kind), target.digest).get(target, 0)

    def heads(self, kind: Kind) -> NDArray[np.uint32]:
        return np.fromiter(self._by_head[kind], np.uint32)

    def covering(self, scope: Scope, root: Key) -> dict[Target, int]:
        """Return the targets that cover a block."""
        found = {EVERYTHING: self.everything} if self.everything else {}
        for kind, digest in (Kind.NAMESPACE, scope[NAMESPACE]), (Kind.TENANT, scope[TENANT]), (Kind.ROOT, root):
            found |= self.naming(kind, digest)
        return found

    def highest_each(self, kind: Kind, digests: Digests) -> NDArray[np.int64]:
        """Return the highest number among the targets of one kind, for each of many digests."""
        numbers = np.zeros(len(digests), np.int64)
        if self._by_head[kind]:
            rows = np.flatnonzero(np.isin(heads(digests), self.heads(kind)))
            candidates = digests[rows].tolist()
            found = {digest: max(self.naming(kind, digest).values(), default=0) for digest in set(candidates)}
            numbers[rows] = list(map(found.__getitem__, candidates))
        return numbers

    def naming(self, kind: Kind, digest: bytes) -> dict[Target, int]:
        """Return the targets of one kind that name a digest. Branches count as roots, and adapters as namespaces."""
        numbers = self._by_head[kind].get(head(digest), {})
        return {target: number for target, number in numbers.items() if target.names(digest)}


@dataclass(frozen=True)
class Rules:
    """A store's purges. A block carries the `epoch` at which its put began, and is purged if a later rule covers it."""

    epoch: int = 0
    """The number of the latest rule."""
    floor: int = 0
    """The number of the latest rule that was forgotten for want of room."""
    numbers: Mapping[Target, int] = field(default_factory=dict)
    """The number of each target's latest rule."""
    erased: int = 0
    """The number of the latest rule whose blocks have been erased from the store, with those of all earlier rules."""
    local_ns: Mapping[Target, int] = field(default_factory=dict)
    """The time of each rule that no fleet was told of. A shared tier may still have older blocks that it covers."""
    forgotten: Forgotten = field(default_factory=Forgotten)
    """A summary of those local rules that were forgotten."""
    times_ns: Mapping[Target, int] = field(default_factory=dict)
    """The time of each rule, which is the same on all drives of a store. Rules of format 1 have none."""
    floor_ns: int = 0
    """The time of the latest rule that was forgotten."""

    @cached_property
    def latest_ns(self) -> int:
        return max([self.floor_ns, *self.times_ns.values()])

    @cached_property
    def stamps(self) -> Mapping[Target, int]:
        """What tells each rule from an earlier one for its target, on every drive."""
        return {target: self.times_ns.get(target, number) for target, number in self.numbers.items()}

    @cached_property
    def local_index(self) -> TargetIndex:
        return TargetIndex(self.local_ns)

    def may_have_purged(self, scope: Scope, root: Key, born_ns: int) -> bool:
        """Whether a local rule that is forgotten may have covered a block."""
        names = {Kind.EVERYTHING: NO_KEY, Kind.NAMESPACE: scope[NAMESPACE], Kind.TENANT: scope[TENANT], Kind.ROOT: root}
        return born_ns < self.forgotten.latest_ns and any(starmap(self.forgotten.may_name, names.items()))

    def follows(self, earlier: "Rules") -> bool:
        """Whether these rules can have grown out of the earlier ones. If not, a backup was copied over the store."""
        return self.epoch >= earlier.epoch and all(
            (earlier.numbers.get(target), earlier.local_ns.get(target)) == (number, self.local_ns.get(target))
            for target, number in self.numbers.items()
            if 0 < number <= earlier.epoch
        )

    @cached_property
    def index(self) -> TargetIndex:
        """A rule that was forgotten before it was erased is taken to cover everything. Format 1 allowed that."""
        index = TargetIndex(self.numbers)
        if self.floor > self.erased:
            index.add(EVERYTHING, self.floor)
        return index

    def room(self, max_rules: int) -> int:
        """Return how many targets can be added so that only rules which have been erased are forgotten."""
        return max(max_rules - sum(number > self.erased for number in self.numbers.values()), 0)

    def with_rules(
        self, targets: Collection[Target], max_rules: int, now_ns: int = 0, *, is_local: bool = False
    ) -> "Rules":
        """Targets that are purged together share a number and a time, which is later than any before."""
        times_ns = dict.fromkeys(targets, now_ns and max(now_ns, self.latest_ns + 1))
        return self._with(times_ns, targets if is_local else (), max_rules)

    def lacking(self, others: Sequence["Rules"]) -> dict[Target, int]:
        """Return the rules of a store's other drives that this drive has yet to get, with their times."""
        pairs = sorted((time_ns, target) for other in others for target, time_ns in other.times_ns.items())
        return {target: time_ns for time_ns, target in pairs if time_ns > self.times_ns.get(target, self.floor_ns)}

    def must_be_emptied(self, others: Sequence["Rules"], max_rules: int) -> bool:
        """Whether this drive has missed rules that the others have forgotten, or more than it has room for."""
        return any(other.floor_ns > self.latest_ns for other in others) or len(self.lacking(others)) > self.room(
            max_rules
        )

    def caught_up(self, others: Sequence["Rules"], max_rules: int) -> "Rules":
        """Return these rules with all that the others have. A floor that is not erased yet empties the drive."""
        own, everyone = self, [self, *others]
        if self.must_be_emptied(others, max_rules):
            summaries = [rules.forgotten for rules in everyone]
            forgotten = Forgotten(max(own.latest_ns for own in summaries), reduce(or_, (own.bits for own in summaries)))
            floor_ns = max(rules.floor_ns for rules in everyone)
            own = Rules(self.epoch + 1, self.epoch + 1, {}, self.erased, {}, forgotten, {}, floor_ns)
        if not (times_ns := own.lacking(everyone)):
            return own
        local = [t for t, time_ns in times_ns.items() if any(rules.local_ns.get(t) == time_ns for rules in everyone)]
        return own._with(times_ns, local, max_rules)

    def _with(self, new_ns: Mapping[Target, int], local: Collection[Target], max_rules: int) -> "Rules":
        """Add rules under the next number. The oldest make room."""
        numbers, floor = dict(self.numbers) | dict.fromkeys(new_ns, self.epoch + 1), self.floor
        times_ns, floor_ns, forgotten = {**self.times_ns, **new_ns}, self.floor_ns, self.forgotten
        local_ns = {**self.local_ns, **dict.fromkeys(new_ns, 0), **{target: new_ns[target] for target in local}}
        oldest = sorted(numbers, key=lambda target: (numbers[target], times_ns.get(target, 0)))
        for target in oldest[: max(len(numbers) - max_rules, 0)]:
            floor, floor_ns = max(floor, numbers.pop(target)), max(floor_ns, times_ns.pop(target, 0))
            if time_ns := local_ns.pop(target, 0):
                forgotten = forgotten.with_name(*target.shortened()[:2], time_ns)
        local_ns, times_ns = ({target: ns for target, ns in own.items() if ns} for own in (local_ns, times_ns))
        return Rules(self.epoch + 1, floor, numbers, self.erased, local_ns, forgotten, times_ns, floor_ns)

    def since(self, epoch: int) -> list[Target]:
        """Return the targets of the later rules that are still known. Some are not, if `epoch` is below `floor`."""
        targets = [target for target, number in self.numbers.items() if number > epoch]
        return [EVERYTHING] if max(epoch, self.erased) < self.floor else targets

    def voids(
        self, namespaces: Digests, tenants: Digests, roots: Digests, epochs: NDArray[np.integer]
    ) -> NDArray[np.bool_]:
        """Tell for each of these blocks whether a later rule covers it, branches aside."""
        void: NDArray[np.bool_] = epochs < self.index.everything
        for kind, digests in (Kind.NAMESPACE, namespaces), (Kind.TENANT, tenants), (Kind.ROOT, roots):
            void |= epochs < self.index.highest_each(kind, digests)
        return void

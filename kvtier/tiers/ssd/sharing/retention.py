"""Which of a store's records are still valid, by the purge rules and by their age.

A block has the time to live that its writer gave it. A process with a shorter one applies that too, but only in the
namespaces that it serves. It erases by its own time to live only where no running process would serve for longer.
"""

from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import NDArray

from kvtier.index.digests import head, namespace_start, same_as
from kvtier.index.tags import CENTISECOND_NS, NEVER, BlockTags
from kvtier.policy.purge.lineage import Lineage
from kvtier.policy.purge.rules import Rules, Target
from kvtier.runtime.clock import AgeClock
from kvtier.tiers.ssd.format.records import Records
from kvtier.tiers.ssd.format.superblock import FIRST_TTL_LOCK
from kvtier.tiers.ssd.sharing.locks import Locks
from kvtier.tiers.ssd.sharing.rule_store import RuleStore

Mask = NDArray[np.bool_]

_SKEW_NS = 10**9  # how far the age clocks of two processes may differ
_NO_TTL_CS = 1 << 32
_LOCK_GROUPS = 1 << 28
_MAX_NAMESPACE_LOCKS = 64  # each lock slows all others on the file, so further namespaces share one extra group


class Retention:
    """Tells which records have expired or been purged, as this process sees it."""

    def __init__(self, rule_store: RuleStore, locks: Locks, ages: AgeClock, ttl_cs: int) -> None:
        self.rule_store, self.ages, self.ttl_cs = rule_store, ages, ttl_cs
        self.namespaces: set[bytes] = set()
        """The namespaces that this process serves."""
        self._locks = locks

    def add_namespace(self, namespace: bytes) -> None:
        """Serve one more namespace, and show the other processes by a lock for how long its blocks are served here."""
        self.namespaces.add(namespace)
        group = head(namespace) % _LOCK_GROUPS if len(self.namespaces) <= _MAX_NAMESPACE_LOCKS else _LOCK_GROUPS
        self._locks.share(_ttl_lock(group, self.ttl_cs or _NO_TTL_CS), True)

    def is_served(self, namespace: bytes) -> bool:
        """Whether a running process serves a namespace, as one of its first 64."""
        group = head(namespace) % _LOCK_GROUPS
        return namespace in self.namespaces or self._locks.any_elsewhere(_ttl_lock(group, 0), _ttl_lock(group + 1, 0))

    def namespaces_to_erase(self) -> set[bytes]:
        """Return the namespaces whose blocks no running process serves for longer than this one's time to live."""

        def served_longer(group: int) -> bool:
            return self._locks.any_elsewhere(_ttl_lock(group, self.ttl_cs + 1), _ttl_lock(group, _NO_TTL_CS + 1))

        if not self.ttl_cs or served_longer(_LOCK_GROUPS):
            return set()
        return {namespace for namespace in self.namespaces if not served_longer(head(namespace) % _LOCK_GROUPS)}

    def ttls_cs(self, found: Records, namespaces: Collection[bytes]) -> NDArray[np.int64]:
        """Return each record's time to live: its writer's, or in these namespaces this process's if that is shorter."""
        theirs, own = found.numbers("ttl_cs"), self.ttl_cs
        if not own or not (longer := (theirs == 0) | (theirs > own)).any():
            return theirs
        starts = set(map(namespace_start, namespaces))
        ours = np.fromiter(
            (namespace_start(tag) in starts for tag in found["namespace"].tolist()), np.bool_, len(found)
        )
        return np.where(longer & ours, own, theirs)

    def expires_ns(self, found: Records, namespaces: Collection[bytes]) -> NDArray[np.int64]:
        ttls_cs = self.ttls_cs(found, namespaces)
        return np.where(ttls_cs > 0, found.numbers("born_ns") + ttls_cs * CENTISECOND_NS, NEVER)

    def dead(self, found: Records, namespaces: Collection[bytes], lineage: Lineage | None) -> Mask:
        """Tell which records have expired or been purged. Without a `lineage`, purges of branches are left out."""
        rules = self.rule_store.rules
        dead = (self.expires_ns(found, namespaces) <= self.ages.now_ns()) | purged_by_digest(found, rules)
        return dead if lineage is None else dead | on_branches(found, branches_since(rules, rules.erased), lineage)

    def learn_time(self, found: Records, *, at_open: bool) -> None:
        """Advance the age clock past the newest of these records.

        A record from the future shows that the clock has stepped back. A process that is just opening the store cannot
        know how much time has passed since, so it advances the clock until all such blocks have expired.
        """
        if (ttls_cs := self.ttls_cs(found, self.namespaces)).any():
            born_ns = int(found["born_ns"][ttls_cs > 0].max())
            if at_open and born_ns > self.ages.now_ns() + _SKEW_NS:
                born_ns += max(int(ttls_cs.max()), self.rule_store.pages.longest_cs) * CENTISECOND_NS
            self.ages.reach(born_ns)

    def block_tags(self, found: Records) -> BlockTags:
        ttls_cs, depths = self.ttls_cs(found, self.namespaces).tolist(), found["depth"].tolist()
        return BlockTags(found.scopes(), found["root"].tobytes(), depths, found["born_ns"].tolist(), ttls_cs, 0)


def purged_by_digest(found: Records, rules: Rules) -> Mask:
    """Tell which records a later rule covers by their namespace, tenant or root."""
    if not (older := found["purge_epoch"] < rules.epoch).any():
        return older
    return rules.voids(found["namespace"], found["tenant"], found["root"], found["purge_epoch"])


def branches_since(rules: Rules, epoch: int) -> dict[Target, int]:
    return {branch: number for branch, number in rules.index.branches.items() if number > epoch}


def on_branches(found: Records, branches: Mapping[Target, int], lineage: Lineage | None) -> Mask:
    """Tell which records a later rule for one of these branches covers, or without a `lineage`, might cover."""
    covered = np.zeros(len(found), np.bool_)
    for branch, number in branches.items():
        deep_enough = (found["purge_epoch"] < number) & (found["depth"] >= branch.depth)
        rows = np.flatnonzero(deep_enough & same_as(found["root"], branch.root))
        places = zip(*(found[field][rows].tolist() for field in ("key", "parent", "depth")), strict=True)
        covered[rows] |= np.array([lineage is None or lineage.is_on(branch, *place) for place in places], np.bool_)
    return covered


def _ttl_lock(group: int, ttl_cs: int) -> int:
    return FIRST_TTL_LOCK + (group << 33) + ttl_cs

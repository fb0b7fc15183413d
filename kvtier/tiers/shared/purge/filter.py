"""Telling which of the server's blocks have been purged, although their keys may still be there."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from kvtier.index.block_index import BlockIndex
from kvtier.index.digests import same
from kvtier.index.tags import NEVER
from kvtier.keys import Key
from kvtier.policy.purge.lineage import Lineage
from kvtier.policy.purge.rules import Rules, Target, TargetIndex
from kvtier.tiers.shared.format import Head
from kvtier.tiers.shared.purge.log import ServerLog


class LocalIndexes(Protocol):
    """What the filter needs to know of this process's tiers."""

    def indexes(self) -> Sequence[BlockIndex]: ...

    def store_rules(self) -> Rules:
        """Return the rules of this node's store, among them the purges that no fleet was told of."""


class PurgeFilter:
    """Judges heads by the fleet's purge log, by purges that are not in it yet, and by the rules of the local store."""

    def __init__(self, log: ServerLog, local: LocalIndexes) -> None:
        self._log, self._local = log, local
        self._unannounced_targets, self._unannounced_index = set[Target](), TargetIndex({})

    def lineage(self, heads: Mapping[Key, Head]) -> Lineage:
        return Lineage(self._local.indexes(), {key: head.parent for key, head in heads.items() if any(head.parent)})

    def purged_in_fleet(self, heads: Mapping[Key, Head]) -> list[Key]:
        """Return the blocks that were written under another log, or that a purge of the fleet has covered since."""
        window, unannounced = self._log.window, self._unannounced()
        _, latest, latest_checksum = window.position
        older = {key: head for key, head in heads.items() if unannounced or head[1:3] != (latest, latest_checksum)}
        lineage = self.lineage(heads if older and (window.rules.branches or unannounced.branches) else {})
        return [
            key
            for key, head in older.items()
            if not window.has(head.epoch, head.entry_checksum, head.salt_prefix)
            or highest(window.rules, key, head, lineage) > head.epoch
            or highest(unannounced, key, head, lineage)
        ]

    def purged_anywhere(self, heads: Mapping[Key, Head]) -> list[Key]:
        """Return the blocks that are purged in the fleet, and those that were purged from this node's store alone."""
        purged = self.purged_in_fleet(heads)
        rules = self._local.store_rules()
        if rules.local_ns or rules.forgotten.latest_ns:
            lineage = self.lineage(heads)
            purged += [key for key, head in heads.items() if _purged_here(rules, key, head, lineage)]
        return purged

    def _unannounced(self) -> TargetIndex:
        if self._unannounced_targets != self._log.unannounced:
            self._unannounced_targets = self._log.unannounced.copy()
            self._unannounced_index = TargetIndex(dict.fromkeys(self._unannounced_targets, NEVER))
        return self._unannounced_index


def _purged_here(rules: Rules, key: Key, head: Head, lineage: Lineage) -> bool:
    """Whether a local purge covers a block.

    The server still has a branch that was purged only here, so a block whose ancestors are unknown counts as on it.
    """
    born_ns, local = head.born_wall_ns, rules.local_index
    return (
        any(born_ns < time_ns for time_ns in local.covering(head.scope, head.root).values())
        or rules.may_have_purged(head.scope, head.root, born_ns)
        or any(
            born_ns < time_ns and same(head.root, branch.root) and lineage.is_on(branch, key, head.parent, head.depth)
            for branch, time_ns in local.branches.items()
        )
    )


def highest(targets: TargetIndex, key: Key, head: Head, lineage: Lineage) -> int:
    """Return the highest number among the targets that are known to cover a block, or 0."""
    if not targets:
        return 0
    named = max(targets.covering(head.scope, head.root).values(), default=0)
    return max(named, lineage.highest_above(targets, key)) if targets.branches else named

"""What a purge covers, and the numbered rules by which a store remembers that."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier.columns import fill
from kvtier.policy.history import Fate
from kvtier.policy.residency import ABSENT, Residency

_HALF = 0xFFFFFFFF


class Kind(IntEnum):
    EVERYTHING = 0
    """Never stored as a rule. It stands in for rules that are not known."""
    NAMESPACE = 1
    TENANT = 2


def scope_of(namespace: bytes, tenant: bytes) -> int:
    """Return what a tier keeps of whose a block is. Two that collide only make a purge take more."""
    return int.from_bytes(tenant[:4] + namespace[:4], "little")


def scopes_of(namespaces: NDArray[np.void], tenants: NDArray[np.void]) -> list[int]:
    """Return `scope_of` for columns of digests."""
    heads = [digests.astype("V4").view("<u4").astype(np.uint64) for digests in (tenants, namespaces)]
    scopes: list[int] = (heads[0] | heads[1] << np.uint64(32)).tolist()
    return scopes


class Target(NamedTuple):
    kind: Kind
    digest: bytes = b""

    @property
    def pattern(self) -> tuple[int, int]:
        """A mask, and what it leaves of the scopes that are covered."""
        mask = {Kind.EVERYTHING: 0, Kind.NAMESPACE: _HALF << 32, Kind.TENANT: _HALF}[self.kind]
        return mask, scope_of(self.digest, self.digest) & mask

    def covers(self, scope: int) -> bool:
        mask, value = self.pattern
        return scope & mask == value


EVERYTHING = Target(Kind.EVERYTHING)


class Rules(NamedTuple):
    """A block carries the `epoch` of when its put began, and is void if a later rule covers it."""

    epoch: int = 0
    """The number of the latest rule."""
    floor: int = 0
    """That of the latest which was forgotten for want of room. It is taken to have covered everything."""
    numbers: Mapping[Target, int] = {}
    """Each target's latest."""

    def with_rule(self, target: Target, most_rules: int) -> "Rules":
        numbers = dict(self.numbers) | {target: self.epoch + 1}
        floor = numbers.pop(min(numbers, key=numbers.__getitem__)) if len(numbers) > most_rules else self.floor
        return Rules(self.epoch + 1, floor, numbers)

    def since(self, epoch: int) -> list[Target]:
        if epoch < self.floor:
            return [EVERYTHING]
        return [target for target, number in self.numbers.items() if number > epoch]

    def voids(self, namespace: bytes, tenant: bytes, epoch: int) -> bool:
        if epoch >= self.epoch:
            return False
        find = self.numbers.get
        return epoch < max(self.floor, find(Target(Kind.NAMESPACE, namespace), 0), find(Target(Kind.TENANT, tenant), 0))


def covered_by(blocks: Residency, target: Target, among: Sequence[int] | None = None) -> list[int]:
    """Return the stored and pending slots that a purge covers."""
    chosen = slice(None) if among is None else list(among)
    scopes, states = np.frombuffer(blocks.scope, np.uint64)[chosen], np.frombuffer(blocks.state, np.uint8)[chosen]
    mask, value = map(np.uint64, target.pattern)
    found: list[int] = np.flatnonzero((scopes & mask == value) & (scopes != 0) & (states != ABSENT)).tolist()
    return found if among is None else [among[position] for position in found]


def disown(blocks: Residency, slots: Sequence[int]) -> None:
    """Purge blocks whose room is in use. They lose their keys now, and are the first to leave once free."""
    blocks.history.note(blocks.table.fingerprints(slots), Fate.PURGED)
    blocks.table.hide(slots)
    fill(blocks.scope, slots, 0)
    blocks.finish(slots)

"""Each block's owner, place in its chain and time to live. These *tags* go with it from tier to tier."""

from collections.abc import Sequence
from operator import sub
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvtier.columns import Column, column, extend, extremes, fill, pick, pick_bytes, scatter, scatter_bytes
from kvtier.index.digests import Digests, as_digests
from kvtier.keys import KEY_BYTES, Chain, Key

NEVER = 2**63 - 1
CENTISECOND_NS = 10**7

Scope = bytes
"""A block's owners: the digest of its namespace, and then that of its tenant."""
NO_SCOPE = bytes(2 * KEY_BYTES)
NAMESPACE, TENANT = slice(KEY_BYTES), slice(KEY_BYTES, None)
"""The two parts of a scope."""

_SWEEPS_PER_LIFE, _MAX_LEAD_NS = 50, 2 * 10**9
_MIN_SCOPES_TO_COLLECT = 1024


def scope_of(chain: Chain) -> Scope:
    return chain.namespace + chain.tenant


def centiseconds(ttl_s: float | None) -> int:
    """Return a time to live in centiseconds, rounded down. 0 stands for none."""
    return int(ttl_s * 100 + 1e-6) if ttl_s else 0


def shorter_life(one_cs: int, other_cs: int) -> int:
    return min(one_cs, other_cs) or one_cs or other_cs


class BlockTags(NamedTuple):
    """The tags of a batch of blocks, with an entry for each block in every field but `now_ns`."""

    scopes: Sequence[Scope]
    roots: bytes
    """The first key of each block's chain, one after the other."""
    depths: Sequence[int]
    """How many blocks come before each in its chain, with `SIDE_BLOCK` set for those that only hang off it."""
    born_ns: Sequence[int]
    """When the put began that brought each block into the cache."""
    ttl_cs: Sequence[int]
    now_ns: int

    @classmethod
    def new(cls, chain: Chain, first: int, count: int, now_ns: int, ttl_cs: int) -> Self:
        roots, depths = chain.places(first, count)
        return cls([scope_of(chain)] * count, roots, depths, [now_ns] * count, [ttl_cs] * count, now_ns)


class Scopes:
    """Numbers for the scopes of a tier's blocks, so that a block takes four bytes for its own. 0 is `NO_SCOPE`."""

    def __init__(self, in_use: Column) -> None:
        """A scope keeps its number for as long as that is anywhere in `in_use`."""
        self.by_number = [NO_SCOPE]
        self._numbers = {NO_SCOPE: 0}
        self._in_use, self._spare = in_use, list[int]()
        self._collect_at = _MIN_SCOPES_TO_COLLECT

    def number(self, scope: Scope) -> int:
        if (number := self._numbers.get(scope)) is None:
            if not self._spare:
                self._spare.append(len(self.by_number))
                self.by_number.append(NO_SCOPE)
            number = self._numbers[scope] = self._spare.pop()
            self.by_number[number] = scope
        return number

    def collect(self) -> None:
        """Forget the scopes that no block has any more, if there may be many."""
        if len(self._numbers) < self._collect_at:
            return
        used = np.zeros(len(self.by_number), np.bool_)
        used[np.frombuffer(self._in_use, np.uint32)] = True
        self._spare = np.flatnonzero(~used).tolist()
        for number in self._spare:
            if (scope := self.by_number[number]) != NO_SCOPE:
                del self._numbers[scope]
                self.by_number[number] = NO_SCOPE
        self._collect_at = max(2 * len(self._numbers), _MIN_SCOPES_TO_COLLECT)

    def digests(self) -> tuple[Digests, Digests]:
        """Return the namespace and the tenant of each number."""
        both = as_digests(b"".join(self.by_number))
        return both[::2], both[1::2]


class TagColumns:
    """The tags of all of a tier's blocks, by slot."""

    def __init__(self) -> None:
        self.scope = column("I")
        """Each block's number in `scopes`. It is 0 for a block that was removed while it was pinned."""
        self.scopes = Scopes(self.scope)
        self.depth, self.born_ns, self.ttl_cs = column("I"), column("Q"), column("I")
        self._roots = bytearray(KEY_BYTES * len(self.scope))
        self.until_ns = column("Q")
        """When each copy expires. It is kept up only once the tier has had a block with a time to live."""
        self.stay_cs = 0
        """The tier's own limit on how long a copy stays, or 0."""
        self.next_ns = NEVER
        """No block expires before this time."""
        self._shortest_ns = NEVER

    @property
    def lead_ns(self) -> int:
        """How long before its expiry a block may be removed, so that one sweep removes many."""
        return min(self._shortest_ns // _SWEEPS_PER_LIFE, _MAX_LEAD_NS)

    @property
    def shortest_cs(self) -> int:
        """The shortest limit that any block here has had, or 0."""
        return self._shortest_ns // CENTISECOND_NS if self._shortest_ns < NEVER else 0

    def grow(self, extra: int) -> None:
        extend(extra, self.scope, self.depth, self.born_ns, self.ttl_cs)
        self._roots += bytes(KEY_BYTES * extra)
        self.until_ns.extend([NEVER] * extra)

    def scope_at(self, slot: int) -> Scope:
        return self.scopes.by_number[self.scope[slot]]

    def root_at(self, slot: int) -> Key:
        return bytes(self._roots[KEY_BYTES * slot : KEY_BYTES * (slot + 1)])

    def roots(self) -> Digests:
        """Return a view of every slot's root. The tier cannot grow while it exists."""
        return as_digests(self._roots)

    def read(self, slots: Sequence[int], now_ns: int) -> BlockTags:
        by_number, (low, high) = self.scopes.by_number, extremes(self.scope, slots)
        scopes = [by_number[low]] * len(slots) if low == high else [by_number[n] for n in pick(self.scope, slots)]
        roots = pick_bytes(self._roots, KEY_BYTES, slots)
        return BlockTags(
            scopes, roots, pick(self.depth, slots), pick(self.born_ns, slots), pick(self.ttl_cs, slots), now_ns
        )

    def write(self, slots: Sequence[int], block_tags: BlockTags) -> None:
        """Give these slots the leading entries of `block_tags`."""
        if not (count := len(slots)):
            return
        self.scopes.collect()
        if (scopes := block_tags.scopes).count(scopes[0]) == len(scopes):
            fill(self.scope, slots, self.scopes.number(scopes[0]))
        else:
            scatter(self.scope, slots, list(map(self.scopes.number, scopes[:count])))
        scatter_bytes(self._roots, KEY_BYTES, slots, block_tags.roots)
        scatter(self.depth, slots, block_tags.depths[:count])
        scatter(self.born_ns, slots, block_tags.born_ns[:count])
        if self._shortest_ns < NEVER or self.stay_cs or any(block_tags.ttl_cs):
            self._limit(slots, block_tags.born_ns[:count], block_tags.ttl_cs[:count], block_tags.now_ns)

    def shorten_lives(self, slots: Sequence[int], ttl_cs: int) -> None:
        """Give these blocks this time to live, unless their own is shorter. The tier must have no `stay_cs`."""
        if slots:
            lives_cs = [shorter_life(own_cs, ttl_cs) for own_cs in pick(self.ttl_cs, slots)]
            self._limit(slots, pick(self.born_ns, slots), lives_cs, 0)

    def end_by(self, slots: Sequence[int], until_ns: Sequence[int]) -> None:
        """Have these copies expire no later than these times."""
        scatter(self.until_ns, slots, list(map(min, pick(self.until_ns, slots), until_ns)))
        self.next_ns = min(self.next_ns, *until_ns)
        self._shortest_ns = min(self._shortest_ns, max(min(map(sub, until_ns, pick(self.born_ns, slots))), 1))

    def ended(self, by_ns: int, present: NDArray[np.bool_]) -> list[int]:
        """Return the `present` slots that expire by then. If there is none, bring `next_ns` up to date."""
        until_ns = np.frombuffer(self.until_ns, np.int64)
        slots: list[int] = np.flatnonzero(present & (until_ns <= by_ns)).tolist()
        if not slots:
            self.next_ns = int(until_ns.min(where=present, initial=NEVER))
        return slots

    def _limit(self, slots: Sequence[int], born_ns: Sequence[int], ttl_cs: Sequence[int], now_ns: int) -> None:
        leaves_ns = now_ns + self.stay_cs * CENTISECOND_NS if self.stay_cs else NEVER
        pairs = zip(born_ns, ttl_cs, strict=True)
        until_ns = [min(born + ttl * CENTISECOND_NS, leaves_ns) if ttl else leaves_ns for born, ttl in pairs]
        scatter(self.ttl_cs, slots, ttl_cs)
        scatter(self.until_ns, slots, until_ns)
        self.next_ns = min(self.next_ns, *until_ns)
        if limits_cs := {self.stay_cs, *ttl_cs} - {0}:
            self._shortest_ns = min(self._shortest_ns, min(limits_cs) * CENTISECOND_NS)

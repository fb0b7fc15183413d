"""What this process knows the fleet to hold: the heads that it has lately read or written.

The server evicts without telling, so an entry here is only a hint. A read finds out whether the block is still there.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter

from kvtier.columns import Column, column, extend, fill, pick
from kvtier.eviction import POLICIES
from kvtier.index.block_index import ABSENT, STORED, BlockIndex
from kvtier.index.history import MissCause
from kvtier.index.tags import CENTISECOND_NS, NO_SCOPE, BlockTags, Scope, shorter_life
from kvtier.keys import NO_KEY, Key
from kvtier.policy.purge.coverage import evict
from kvtier.runtime import clock
from kvtier.runtime.clock import AgeClock
from kvtier.tiers.shared.format import Head

ENTRIES = 1 << 17

_TRUST_S = 10.0
_TAGGED = attrgetter("scope", "root", "depth", "born_wall_ns", "ttl_cs")

StoredHead = tuple[bytes, Head]
"""A head's bytes on the server, and the same decoded."""


class _Entries:
    """The lookup cache's `Space`. It counts entries and not bytes, since the server manages its own memory."""

    keeps_evicted = False

    def __init__(self) -> None:
        self.heads = [b""] * len(column("B"))
        self.whole_at_ms = column("Q")
        """When all of a block's pieces were last seen on the server, or 0."""

    def cost(self, size_bytes: int) -> int:
        return 1

    def grow(self, extra: int) -> None:
        self.heads += [b""] * extra
        extend(extra, self.whole_at_ms)

    def mark_live(self, slots: Sequence[int], sizes: Column) -> None:
        fill(self.whole_at_ms, slots, 0)

    def mark_evicted(self, slots: Sequence[int], sizes: Column) -> None:
        for slot in slots:
            self.heads[slot] = b""


class LookupCache(BlockIndex):
    """The shared tier's block index. It has no prefix tree, since the server may evict any part of a prefix."""

    def __init__(self, ages: AgeClock, life_cs: int) -> None:
        self._entries, self._ages, self.life_cs = _Entries(), ages, life_cs
        self.heads = self._entries.heads
        super().__init__(ENTRIES, POLICIES["lru"], self._entries)

    @property
    def version(self) -> tuple[int, ...]:
        """The version also changes with time, since the server keeps only the blocks that it is asked for."""
        return *super().version, int(clock.now_s() // _TRUST_S)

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
        return super().allocate(keys, sizes, NO_KEY, False, block_tags=block_tags)

    def allocate_sides(
        self, keys: Sequence[Key], sizes: Sequence[int], parent_keys: Sequence[Key], block_tags: BlockTags, **_: object
    ) -> list[int]:
        return self.allocate(keys, sizes, NO_KEY, False, block_tags=block_tags)

    def spare_room_bytes(self, scope: Scope) -> int:
        """The server evicts by age alone, so there a spare block would push out any other."""
        return 0

    def has_room(self, parent_key: Key, size_bytes: int, scope: Scope = NO_SCOPE) -> bool:
        return True

    def parent_key(self, slot: int) -> Key:
        return Head.unpack(self.heads[slot]).parent if self.heads[slot] else NO_KEY

    def are_roots(self, slots: Sequence[int]) -> bool:
        return all(self.parent_key(slot) == NO_KEY for slot in slots)

    def unsure(self, keys: Sequence[Key], within_s: float) -> list[Key]:
        """Return the keys that were not seen with all their pieces within this time, and are not being written."""
        slots, since_ms = self.table.find_all(keys), _now_ms() - int(within_s * 1000)
        known = zip(keys, pick(self.state, slots), pick(self._entries.whole_at_ms, slots), strict=True)
        return [
            key for key, state, at_ms in known if state == ABSENT or (state == STORED and at_ms <= max(since_ms, 0))
        ]

    def is_alive(self, head: Head, wall_ns: int) -> bool:
        ttl_cs = shorter_life(head.ttl_cs, self.life_cs)
        return not ttl_cs or wall_ns < head.born_wall_ns + ttl_cs * CENTISECOND_NS

    def learn(self, asked: Sequence[Key], found: Mapping[Key, StoredHead], *, whole: bool) -> None:
        """Record the result of a lookup. With `whole`, the pieces were checked too."""
        new, same, gone = [], [], []
        for key, slot in zip(asked, self.table.find_all(asked), strict=True):
            if self.state[slot] == STORED and key in found and found[key][0] == self.heads[slot]:
                same.append(slot)
            elif self.state[slot] in (STORED, ABSENT):
                gone += [slot] * (self.state[slot] == STORED)
                new += [key] * (key in found)
        evict(self, gone, MissCause.EVICTED)
        self.touch(same)
        fill(self._entries.whole_at_ms, same if whole else (), _now_ms())
        sizes = [found[key][1].size_bytes for key in new]
        if slots := new and self.allocate(new, sizes, NO_KEY, False):
            self.record_heads(slots, [found[key] for key in new[: len(slots)]], whole=whole)
            fill(self.state, slots, STORED)  # not `commit`, which counts them as written
            self.stored_count += len(slots)
            self.pending_bytes -= sum(sizes[: len(slots)])
            self.unpin(slots)

    def record_heads(self, slots: Sequence[int], found: Sequence[StoredHead], *, whole: bool = True) -> None:
        """Give pending slots their heads, and the tags that those carry."""
        for slot, (raw, _) in zip(slots, found, strict=True):
            self.heads[slot] = raw
        if not found:
            return
        scopes, roots, depths, walls_ns, lives_cs = zip(*(_TAGGED(head) for _, head in found), strict=True)
        now_ns = self._ages.now_ns()
        ahead_ns = now_ns - clock.wall_ns()
        born_ns = {wall_ns: max(min(wall_ns + ahead_ns, now_ns), 0) for wall_ns in set(walls_ns)}
        ttls_cs = {life_cs: shorter_life(life_cs, self.life_cs) for life_cs in set(lives_cs)}
        lives = [born_ns[at] for at in walls_ns], [ttls_cs[cs] for cs in lives_cs]
        self.tags.write(slots, BlockTags(scopes, b"".join(roots), depths, *lives, now_ns))
        fill(self._entries.whole_at_ms, slots, _now_ms() if whole else 0)

    def forget_all(self) -> None:
        evict(self, [slot for slot, head in enumerate(self.heads) if head and self.tags.scope[slot]], MissCause.EVICTED)

    def _note_evicted(self, victims: list[int], reason: str, cause: MissCause) -> None:
        """Forgetting a head does not count as an eviction, since the block stays on the server."""
        self._clear(victims)


def _now_ms() -> int:
    return int(clock.now_s() * 1000) + 1

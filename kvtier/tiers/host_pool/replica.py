"""A process's copy of a pool's index, and the reading half of keeping it true.

Each copy has its own eviction policy. They agree because each entry says when and how its block was last used, and
every copy applies those uses in the order of their times.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import compress, groupby
from mmap import MAP_ANONYMOUS, MAP_PRIVATE, mmap
from operator import eq, ne
from typing import cast

import numpy as np

from kvtier.columns import Column, bump, column, extend, extremes, fill, having, lacking, pick, scatter
from kvtier.eviction.base import EvictionView, Policy
from kvtier.index.block_index import PENDING, STORED, BlockIndex, Space
from kvtier.index.digests import as_digests
from kvtier.index.history import MissCause
from kvtier.index.sides import SPARE
from kvtier.index.tags import NEVER
from kvtier.keys import SIDE_BLOCK
from kvtier.policy.purge.coverage import disown
from kvtier.runtime.clock import AgeClock
from kvtier.tiers.host_pool.entries import DEAD, Described, PoolEntries
from kvtier.tiers.host_pool.lives import Lives
from kvtier.tiers.host_pool.seat import Seat
from kvtier.tiers.host_pool.shards import Shards
from kvtier.tiers.host_pool.tables import Word, fence

_MAX_BATCHES = 64  # beyond so many at once, neighbours in time are applied together


class Use(IntEnum):
    """What last set a block's place in the eviction order."""

    PUT = 0
    HIT = 1
    FINISHED = 2
    SPARE = 3
    KEPT = 4
    KEPT_AS_REUSED = 5


class Replica(BlockIndex, Space):
    """A `BlockIndex` whose slots are *bound* to a pool's entries, and which follows what other processes do to them."""

    def __init__(self, entries: PoolEntries, seat: Seat, policy: Policy, ages: AgeClock) -> None:
        self._entries, self._tables, self._seat, self._ages = entries, entries.tables, seat, ages
        # By slot: its entry, with that entry's serial number and time of use when last seen.
        self._entry, self._serial, self._used_ns = column("I"), column("Q"), column("Q")
        self._held = column("B")
        """Whether this process holds the slot's entry."""
        self._foreign = column("B")
        """Another process's claim on it, which counts as a reference."""
        untouched = mmap(-1, 4 * len(self._tables.serial), MAP_PRIVATE | MAP_ANONYMOUS)
        self._slot = cast(Column, memoryview(untouched).cast("I"))
        self._dead: set[int] = set()
        """Entries that may be dead, and not yet free."""
        self._reclaimed: set[int] = set()
        """Entries on which the others' claims may have changed."""
        self._foreign_pending: dict[int, int] = {}
        """The slots that other processes are filling, each with the time at which that began."""
        super().__init__(self._tables.shape.capacity_bytes, policy, self)
        self.cost, self.lives = entries.cost, Lives(self)
        self._shards = Shards(self.tags, EvictionView(self._refs, self.tree.parent), self._unref)

    def grow(self, extra: int) -> None:
        extend(extra, self._entry, self._serial, self._used_ns, self._held, self._foreign)
        self._shards.grow(extra)

    def touch(self, slots: Sequence[int]) -> None:
        for own in self._shards.hits(slots) if self._shards else (slots,):
            super().touch(having(self.live, own))

    def pinned(self, slot: int) -> bool:
        """A request's reservation does not use a block's memory, so only a held block must stay where it is."""
        return bool(self._held[slot])

    def changed_entries(self) -> list[int]:
        """Return the entries that others have changed since the last call. Pass them to `compare`."""
        if (entries := self._seat.read_news()) is not None:
            return list(dict.fromkeys(entries))
        tables, count = self._tables, self._tables.words[Word.ENTRIES] + 1
        slots = np.frombuffer(self._slot, np.uint32, count)
        serials, used_ns = (np.frombuffer(own, np.uint64, count) for own in (tables.serial, tables.used_ns))
        differs = serials != np.frombuffer(self._serial, np.uint64)[slots]
        differs |= (used_ns != np.frombuffer(self._used_ns, np.uint64)[slots]) & (slots > 0)
        differs |= np.frombuffer(self._foreign, np.uint8)[slots] > 0
        differs[pick(self._entry, self._foreign_pending)] = True
        for number in self._seat.others():
            differs |= np.frombuffer(tables.claims[number], np.uint8, count) > 0
        found = np.flatnonzero(differs)
        in_order: list[int] = found[np.lexsort((serials[found], used_ns[found]))].tolist()
        return in_order

    def compare_held(self) -> None:
        """A lookup does not check a block that is held already, and its remover may have stopped before announcing."""
        self.compare(pick(self._entry, np.flatnonzero(np.frombuffer(self._held, np.uint8)).tolist()))

    def compare(self, entries: Sequence[int]) -> None:
        """Make the index agree with these entries."""
        tables = self._tables
        slots, serials = pick(self._slot, entries), pick(tables.serial, entries)
        new: list[int] = []
        if serials != (known := pick(self._serial, slots)):
            differs = list(map(ne, serials, known))
            self._lose(list(filter(None, compress(slots, differs))))
            changed = [pair for pair in compress(zip(entries, serials, strict=True), differs) if pair[1]]
            self._dead.update(entry for entry, serial in changed if serial & DEAD)
            if alive := {entry: serial for entry, serial in changed if not serial & DEAD}:
                new = self._adopt(alive)
            slots = pick(self._slot, entries)
        self._reclaimed.update(entries)
        if self._foreign_pending:
            pending = list(filter(self._foreign_pending.__contains__, slots))
            self._note_stored(list(compress(pending, pick(tables.is_stored, pick(self._entry, pending)))))
        self._apply_uses(list(filter(None, slots)), set(new))
        # The call that is looking for news has swept already.
        if new and (expired := self.lives.ended(new, self._ages.now_ns())):
            self.counters.evictions["expired"] += len(expired)
            self.drop(expired, MissCause.EXPIRED)

    def _lose(self, slots: list[int]) -> None:
        """Take out the blocks that another process has removed. Their entries may be other blocks' by now."""
        held, free = having(self._held, slots), lacking(self._held, slots)
        if held:
            scatter(self._serial, held, [serial | DEAD for serial in pick(self._serial, held)])
            disown(self, having(self.tags.scope, held), MissCause.EVICTED)
        if free:
            self._unbind(free)
            self._retire(free)
            now_ns = self._ages.now_ns() + self.tags.lead_ns
            for has_expired, own in groupby(free, lambda slot: self.tags.until_ns[slot] <= now_ns):
                self.history.note(self.table.fingerprints(own), MissCause.EXPIRED if has_expired else MissCause.EVICTED)
            self._clear(free)

    def _retire(self, slots: list[int]) -> None:
        """Treat blocks as evicted, although this policy did not choose them. The caller clears them."""
        sides = list(filter(self.sides.is_side, slots)) if self.sides else []
        self.policy.remove(sides)
        self.policy.retire([slot for slot in slots if not self.tags.depth[slot] & SIDE_BLOCK] if sides else slots)
        self._mark_evicted(slots)
        self._unref(self._parents(slots))

    def _unbind(self, slots: Sequence[int]) -> None:
        if self._shards:
            self._shards.leave(slots)
        fill(self._slot, pick(self._entry, slots), 0)
        bump(self._refs, having(self._foreign, slots), -1)
        for own in (self._entry, self._serial, self._used_ns, self._held, self._foreign):
            fill(own, slots, 0)
        for slot in self._foreign_pending.keys() & slots if self._foreign_pending else ():
            del self._foreign_pending[slot]

    def _bind(self, slots: Sequence[int], entries: Sequence[int], serials: Sequence[int]) -> None:
        scatter(self._entry, slots, entries)
        scatter(self._serial, slots, serials)
        scatter(self._slot, entries, slots)

    def _adopt(self, serials: dict[int, int]) -> list[int]:
        """Add the blocks of these entries, as pending and not yet live. Return their slots."""
        if not (blocks := self._read_steadily(serials, now_ns := self._ages.now_ns())):
            return []
        keys, parents = as_digests(blocks.keys).tolist(), as_digests(blocks.parents).tolist()
        # A key gets a new entry only after its old one has died.
        self._lose(having(self._entry, self.table.find_all(keys)))
        slots = self.adopt(keys, blocks.sizes, parents, state=PENDING)
        self._bind(slots, list(serials), list(serials.values()))
        self.tags.write(slots, blocks.tags)
        if min(blocks.until_ns) < NEVER:
            self.tags.end_by(slots, blocks.until_ns)
        self.lives.limit(slots)
        self._foreign_pending.update(dict.fromkeys(slots, now_ns))
        return slots

    def _read_steadily(self, serials: dict[int, int], now_ns: int) -> Described | None:
        """Read entries. Those that change meanwhile are taken out of `serials`, and will be announced again.

        The rest were all alive at one moment, so no two have the same key.
        """
        while entries := list(serials):
            fence()
            blocks = self._entries.read(entries, now_ns)
            fence()
            steady = list(map(eq, pick(self._tables.serial, entries), serials.values()))
            if all(steady):
                return blocks
            for entry, is_steady in zip(entries, steady, strict=True):
                if not is_steady:
                    self._dead.add(entry)
                    del serials[entry]
        return None

    def _note_stored(self, slots: list[int]) -> None:
        for slot in slots:
            del self._foreign_pending[slot]
        fill(self.state, slots, STORED)
        fence()
        entries = pick(self._entry, slots)
        if any(chunk_ids := pick(self._tables.chunk_id, entries)):
            self._shards.join(slots, chunk_ids, extremes(self._tables.ranks, entries)[1], self._ages.now_ns())
        self._tell_listeners(slots)
        self.stored_count += len(slots)
        self.pending_bytes -= sum(self.sizes(slots))

    def _apply_uses(self, slots: list[int], new: set[int]) -> None:
        times_ns = pick(self._tables.used_ns, pick(self._entry, slots))
        used = {
            slot: time_ns
            for slot, time_ns, known_ns in zip(slots, times_ns, pick(self._used_ns, slots), strict=True)
            if time_ns != known_ns or slot in new
        }
        scatter(self._used_ns, used, used.values())
        for batch in _batches(used):
            self._enter(list(filter(new.__contains__, batch)))
            uses = pick(self._tables.use, pick(self._entry, batch))
            for use in set(uses):
                self._apply(Use(use), list(compress(batch, map(use.__eq__, uses))))

    def _enter(self, slots: list[int]) -> None:
        """Make blocks live. Their writer has made the room, within its quotas."""
        if not slots:
            return
        if extremes(self.tags.depth, slots)[1] & SIDE_BLOCK:
            marks, uses = self._order_sides().marks, pick(self._tables.use, pick(self._entry, slots))
            scatter(marks, slots, [SPARE * (use == Use.SPARE) for use in uses])
        costs = self.costs(slots)
        bump(self._refs, self._parents(slots), 1)
        self.policy.expect(slots, costs)
        self._set_live(slots, costs, True)
        self._recycle(self.policy.insert(slots, costs))

    def _apply(self, use: Use, slots: list[int]) -> None:
        match use:
            case Use.HIT:
                Replica.touch(self, slots)
            case Use.FINISHED:
                BlockIndex.finish(self, slots)
            case Use.SPARE if self.sides:
                BlockIndex.demote(self, list(filter(self.sides.is_side, slots)))
            case Use.KEPT | Use.KEPT_AS_REUSED if self.sides:
                BlockIndex.keep(self, list(filter(self.sides.is_side, slots)), reused=use is Use.KEPT_AS_REUSED)


def _batches(times_ns: dict[int, int]) -> Iterator[list[int]]:
    """Yield the slots that were used together, the oldest first. Within a batch the first counts as the youngest."""
    groups = [list(own) for _, own in groupby(sorted(times_ns, key=times_ns.__getitem__), times_ns.__getitem__)]
    step = -(-len(groups) // _MAX_BATCHES) or 1
    for start in range(0, len(groups), step):
        yield [slot for group in reversed(groups[start : start + step]) for slot in group]

"""Where each block lies in the log, and what each segment is still good for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, compress

import numpy as np
from numpy.typing import NDArray

from kvtier.columns import column, extend, extremes, fill, having, pick, scatter
from kvtier.errors import Faults, Reason
from kvtier.eviction import POLICIES
from kvtier.index.block_index import PENDING, STORED
from kvtier.index.history import MissCause
from kvtier.index.tags import NEVER
from kvtier.keys import Key
from kvtier.memory.buffers import PAGE_BYTES, Run, Runs, merge, padded_sizes, round_up
from kvtier.policy.locations import BlockLocations, SegmentUsage
from kvtier.policy.purge.coverage import covered_by, disown
from kvtier.policy.purge.lineage import Lineage
from kvtier.policy.purge.rules import TargetIndex
from kvtier.policy.reclaim import SegmentFacts
from kvtier.tiers.ssd.format.records import MOVES, Lease, Record, Records, is_later
from kvtier.tiers.ssd.format.superblock import ENCRYPTED, Superblock
from kvtier.tiers.ssd.index import stale
from kvtier.tiers.ssd.sharing.retention import Retention, branches_since, on_branches


@dataclass(slots=True)
class Segment(SegmentUsage):
    """What this process knows of a segment in its present lease. Lease 0 is a segment never written."""

    lease: int = 0
    stream: int = 0
    handle: int = 0
    records: int = 0
    """The position after the last record."""
    unread: int = 0
    """The first position that may hold a record that was not seen yet."""
    used_bytes: int = 0
    covered_pages: int = 0
    """How many payload pages its records take, erased ones too."""
    fragments: dict[tuple[Key, int], bytes] = field(default_factory=dict)
    """Copies of which only part is known, each with its note as in `leftovers`."""
    leftovers: bytearray = field(default_factory=bytearray)
    """Notes on the payloads here that the index does not lead to."""
    expires_ns: int = NEVER
    """When the first of the payloads here expires, whether or not the index still leads to it."""
    tidied_ns: int = 0
    """When the pages that no record covers were last erased."""


class ExtentMap(BlockLocations[Segment]):
    """The log's `Space`. Extents are (offset in the file, whole pages in bytes)."""

    def __init__(self, layout: Superblock, eviction: str, retention: Retention) -> None:
        self.checksum, self.moves = column("Q"), column("B")
        self.unchecked = column("B")
        """Set for a block that was found at open and has not been read since. A power cut may have torn it."""
        self.seals: list[bytes] | None = [b""] * len(self.checksum) if layout.features & ENCRYPTED else None
        self._fragments: dict[tuple[Key, int], dict[int, Run]] = {}  # and those of which only part is known yet
        self._put_off: list[tuple[Segment, Records]] = []  # others' copies of blocks that had no record here yet
        self._undecided: list[tuple[Segment, Records]] = []  # records that may be on a branch which is being purged
        self.unrecorded: dict[int, list[int]] = {}
        """By segment, the slots whose records this process has queued and the drive has not taken yet."""
        self.stand_ins: set[int] = set()
        """The segments that hold other copies of those, or of pending blocks. They are needed if ours never land."""
        self._layout, self._retention = layout, retention
        self._min_cost = layout.cost_bytes(0)
        super().__init__(layout, [Segment(number) for number in range(layout.segments)], POLICIES[eviction])

    def cost(self, size_bytes: int) -> int:
        return size_bytes + -size_bytes % PAGE_BYTES if size_bytes > self._min_cost else self._min_cost

    def grow(self, extra: int) -> None:
        super().grow(extra)
        extend(extra, self.checksum, self.moves, self.unchecked)
        if self.seals is not None:
            self.seals += [b""] * extra

    def placed(self, slots: Sequence[int]) -> list[bool]:
        return [True] * len(slots) if extremes(self._offset, slots)[0] else list(map(bool, pick(self._offset, slots)))

    def extents(self, slots: Sequence[int]) -> Runs:
        """Return where these placed blocks lie, one after the other. Blocks that were put together are one run."""
        offsets, lengths = pick(self._offset, slots), padded_sizes(self.blocks.sizes(slots))
        if not self._split.keys().isdisjoint(slots):
            return merge(map(self._split.get, slots, zip(zip(offsets, lengths, strict=True))))
        if offsets and offsets == list(accumulate(lengths[:-1], initial=offsets[0])):
            return [(offsets[0], sum(lengths))]
        return list(zip(offsets, lengths, strict=True))

    def has_room(self, segment: Segment) -> bool:
        layout = self._layout
        return segment.used_bytes < layout.segment_bytes and 0 < segment.records < layout.records_per_segment

    def unfinished(self) -> list[Segment]:
        """Return the segments in which a writer can carry on. A handle has left all but its latest behind."""
        latest: dict[int, int] = {}
        for segment in self.segments:
            if segment.handle:
                latest[segment.handle] = max(segment.lease, latest.get(segment.handle, 0))
        return [s for s in self.segments if self.has_room(s) and s.lease == latest.get(s.handle, s.lease)]

    def facts(self) -> list[SegmentFacts]:
        room = {segment.number: self._layout.segment_bytes - segment.used_bytes for segment in self.unfinished()}
        return [SegmentFacts(s.live_bytes, room.get(s.number, 0), s.lease, s.number) for s in self.segments]

    def residents(self, segment: Segment, among: Iterable[int]) -> list[int]:
        """Return the stored slots that have an extent in the segment."""
        return self.by_segment(self._stored(among)).get(segment.number, [])

    def place(
        self, slots: Sequence[int], extents: Sequence[Runs], checksums: Sequence[int], seals: Sequence[bytes]
    ) -> None:
        """Record where each block's one valid copy is. Only an encrypted store has seals."""
        self._describe(slots, self.locate(slots, extents), checksums, seals)

    def unplace(self, slots: Sequence[int], *, reused: Segment | None = None) -> None:
        """Forget where these blocks are: they have moved or left, or they are pending and will not be committed.

        Their payloads stay behind as leftovers, but for those in a segment of theirs that is being `reused`.
        """
        if placed := having(self._offset, slots):
            self._note_leftovers(placed if reused is None else list(self._split.keys() & placed), reused)
            super().unplace(placed)

    def drop(self, slots: Iterable[int], cause: MissCause | None, *, reused: Segment | None = None) -> None:
        """Forget those of these blocks that are stored."""
        self.blocks.drop(stored := self._stored(slots), cause)
        self.unplace(stored, reused=reused)

    def remove(self, slots: Sequence[int], cause: MissCause) -> None:
        """See that no key leads to these blocks, stored or pending."""
        self.drop(slots, cause)
        pending = having(self.blocks.state, slots)
        self._note_leftovers(having(self._offset, pending), None)
        disown(self.blocks, pending, cause)

    def segments_of(self, slots: Sequence[int]) -> list[Segment]:
        return [self.segments[number] for number in self.by_segment(having(self._offset, slots))]

    def segments_with(self, targets: TargetIndex) -> set[int]:
        """Return the segments that may hold a payload which a purge covers, among those that have a record."""
        indexed = self.segments_of(covered_by(self.blocks, targets, self.lineage()))
        return self.segments_with_leftovers(targets) | {segment.number for segment in indexed}

    def segments_with_leftovers(self, targets: TargetIndex) -> set[int]:
        return stale.matching([s.leftovers + b"".join(s.fragments.values()) for s in self.segments], targets)

    def unindexed(self, number: int, found: Records) -> Records:
        """Return those of a segment's extents that the index does not lead to."""
        slots = self.blocks.table.find_all(found["key"].tolist())
        offsets = (self._layout.data_offset(number) + found.numbers("segment_page") * PAGE_BYTES).tolist()
        places = enumerate(zip(slots, offsets, pick(self._offset, slots), strict=True))
        return found.pick(
            [row for row, (slot, at, known) in places if at != known and at not in dict(self._split.get(slot, ()))]
        )

    def lineage(self) -> Lineage:
        return Lineage([self.blocks])

    def drop_failed(self, slots: Sequence[int], faults: Faults) -> None:
        """Count and forget the blocks that a read could not deliver."""
        rule_store, tags = self._retention.rule_store, self.blocks.tags
        # What another process has just erased is no damage.
        purged, now_ns = (
            rule_store.has_changed or rule_store.rules.erased < rule_store.rules.epoch,
            self._retention.ages.now_ns(),
        )
        for position, reason in faults.items():
            if reason is Reason.DAMAGED and (purged or tags.until_ns[slots[position]] <= now_ns):
                self.drop([slots[position]], MissCause.PURGED if purged else MissCause.EXPIRED)
                continue
            self.blocks.counters.damaged += reason is Reason.DAMAGED
            self.blocks.counters.io_errors += reason is Reason.IO_ERROR
            if reason is not Reason.MISS:
                self.drop([slots[position]], MissCause.DAMAGED if reason is Reason.DAMAGED else MissCause.IO_ERROR)

    def renew(self, segment: Segment, lease: Lease) -> None:
        """Start a segment's new lease. Its residents must have been dropped."""
        for copy in segment.fragments:
            self._fragments.pop(copy, None)
        self.segments[segment.number] = Segment(segment.number, *lease)

    def adopt(self, segment: Segment, found: Records) -> None:
        """Take in records that were read from a segment. Of two copies of a block, the later one counts."""
        retention, rules = self._retention, self._retention.rule_store.rules
        segment.used_bytes = max(segment.used_bytes, found.end_bytes())
        if not retention.rule_store.is_known:
            segment.leftovers += stale.ANYONE
            self._put_off.append((segment, found))
            return
        retention.learn_time(found := found.extents())
        segment.expires_ns = int(retention.expires_ns(found, retention.namespaces).min(initial=segment.expires_ns))
        branches = branches_since(rules, rules.erased)
        if branches and (undecided := on_branches(found, branches, None)).any():
            segment.leftovers += stale.of_records(found.pick(undecided))
            self._undecided.append((segment, found.pick(undecided)))
            found = found.pick(~undecided)
        self._adopt(segment, found, retention.dead(found, retention.namespaces, None))

    def adopt_undecided(self) -> None:
        """Take in the records that turn out not to be on a purged branch. Their ancestors have been read by now."""
        waiting, self._undecided, retention = self._undecided, [], self._retention
        pairs = (zip(found["key"].tolist(), found["parent"].tolist(), strict=True) for _, found in waiting)
        lineage = Lineage([self.blocks], dict(chain.from_iterable(pairs)))
        for segment, found in waiting:
            if self.segments[segment.number] is segment:
                purged = on_branches(found, retention.rule_store.rules.index.branches, lineage)
                self._adopt(segment, found, purged | retention.dead(found, retention.namespaces, None))

    def adopt_put_off(self) -> None:
        """Or this process would take those copies for waste, and their writers would think the same of its own."""
        waiting, self._put_off, self.stand_ins = self._put_off, [], set()
        for segment, found in waiting:
            if self.segments[segment.number] is segment:
                self.adopt(segment, found)

    def _adopt(self, segment: Segment, found: Records, dead: NDArray[np.bool_]) -> None:
        blocks, retention = self.blocks, self._retention
        if dead.any():
            segment.leftovers += stale.of_records(found.pick(dead))
            found = found.pick(~dead)
        keys = found["key"].tolist()
        odd = found["pages"] != -(-found.numbers("size_bytes") // PAGE_BYTES)
        if having(blocks.state, known := blocks.table.find_all(keys)):
            odd |= (states := np.array(pick(blocks.state, known))) > 0
            unrecorded = np.isin(known, list(chain.from_iterable(self.unrecorded.values()))) & (states == STORED)
            if (unsure := unrecorded | (states == PENDING)).any():
                self.stand_ins.add(segment.number)
                self._put_off.append((segment, found.pick(unsure)))
        moved: list[int] = []
        assembled: dict[Key, Runs] = {}
        irregular = None
        if (has_c_versions := len(set(keys)) < len(keys)) or odd.any():
            irregular = found if has_c_versions else found.pick(odd)
            plain = np.flatnonzero(~odd).tolist()
            fresh = dict(zip(map(keys.__getitem__, plain), plain, strict=True))  # each key's row
            for row, record in zip(np.flatnonzero(odd).tolist(), found.pick(odd).each(), strict=True):
                if extents := self._reconcile(segment, record, moved):
                    fresh[record.key], assembled[record.key] = row, extents
            found, keys = found.pick(list(fresh.values())), list(fresh)
        slots = blocks.adopt(keys, found["size_bytes"].tolist(), found["parent"].tolist())
        blocks.tags.write(slots, retention.block_tags(found))
        offsets = (self._layout.data_offset(segment.number) + found.numbers("segment_page") * PAGE_BYTES).tolist()
        split = {}
        for key, extents in assembled.items():
            if len(extents) > 1:
                position = keys.index(key)
                offsets[position], split[slots[position]] = extents[0][0], extents
        self._describe(
            slots, self._locate(slots, offsets, split), found["checksum"].tolist(), found.seals() if self.seals else ()
        )
        scatter(self.moves, slots, found.moves())
        fill(self.unchecked, moved + slots, retention.opening)
        blocks.revive(moved + slots)
        if irregular is not None:
            self._note_unindexed(segment, irregular)

    def _reconcile(self, segment: Segment, record: Record, moved: list[int]) -> Runs:
        """Take in part of a block, or a copy of a known one. Return its extents if that leaves a new block to adopt."""
        slot = self.blocks.table.find(record.key)
        if (state := self.blocks.state[slot]) == PENDING:
            return ()
        offset = self._layout.data_offset(segment.number) + record.segment_page * PAGE_BYTES
        extents: Runs = ((offset, record.pages * PAGE_BYTES),)
        if extents[0][1] != round_up(record.size_bytes):
            extents = self._assemble(segment, record, extents[0])
        born_ns = self.blocks.tags.born_ns[slot]
        if not extents or (state and record.born_ns < born_ns):
            return ()
        if state and (self.blocks.size[slot], born_ns) == (record.size_bytes, record.born_ns):
            if self._replaces(slot, record.copy % MOVES, extents):
                self.place([slot], [extents], [record.checksum], [record.nonce + record.tag])
                self.moves[slot] = record.copy % MOVES
                moved.append(slot)
            return ()
        self.drop([slot], None)
        return extents

    def _replaces(self, slot: int, moves: int, extents: Runs) -> bool:
        """All processes must choose alike, or each could write over the copy that another counts on."""
        if not self._offset[slot]:
            return True
        if moves != self.moves[slot]:
            return is_later(moves, self.moves[slot])
        new, old = extents[0][0], self._offset[slot]  # two processes can give their leases the same number
        return (self.segment_at(new).lease, new) >= (self.segment_at(old).lease, old)

    def _assemble(self, segment: Segment, record: Record, extent: Run) -> Runs:
        """Return a block's extents once all of them are known."""
        copy = record.key, record.copy
        parts = self._fragments.setdefault(copy, {})
        parts[record.block_page] = extent
        segment.fragments[copy] = note = stale.of_records(Records.described([record.description()]))
        extents, page = [], 0
        while page in parts:
            extents.append(parts[page])
            page += parts[page][1] // PAGE_BYTES
        if page * PAGE_BYTES != round_up(record.size_bytes):
            return ()
        del self._fragments[copy]
        for offset, _ in extents:
            self.segment_at(offset).fragments.pop(copy, None)
        if self.blocks.state[self.blocks.table.find(record.key)]:  # one of the two copies will be left over
            for offset, _ in extents:
                self.segment_at(offset).leftovers += note
        return extents

    def _note_unindexed(self, segment: Segment, found: Records) -> None:
        """Parts of a copy that is still incomplete have their notes in `fragments`."""
        copies = zip(found["key"].tolist(), found["copy"].tolist(), strict=True)
        whole = found.pick([row for row, copy in enumerate(copies) if copy not in segment.fragments])
        segment.leftovers += stale.of_records(self.unindexed(segment.number, whole))

    def _note_leftovers(self, slots: Sequence[int], reused: Segment | None) -> None:
        for number, own in self.by_segment(slots).items() if slots else ():
            if (segment := self.segments[number]) is not reused:
                segment.leftovers += stale.of_slots(self.blocks.tags, own)

    def _describe(
        self, slots: Sequence[int], by_segment: dict[int, list[int]], checksums: Sequence[int], seals: Sequence[bytes]
    ) -> None:
        scatter(self.checksum, slots, checksums)
        fill(self.unchecked, slots, 0)
        if self.seals is not None:
            for slot, seal in zip(slots, seals, strict=True):
                self.seals[slot] = seal
        for number, own in by_segment.items():
            segment = self.segments[number]
            if not extremes(self.blocks.tags.scope, own)[0]:  # it was purged on its way here, and has lost its tags
                segment.leftovers += stale.ANYONE
            segment.expires_ns = min(segment.expires_ns, extremes(self.blocks.tags.until_ns, own)[0])

    def _stored(self, slots: Iterable[int]) -> list[int]:
        distinct = list(dict.fromkeys(slots))
        return list(compress(distinct, map(STORED.__eq__, pick(self.blocks.state, distinct))))

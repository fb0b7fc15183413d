"""What this process knows of the log: where each block lies, and what each segment holds.

- A stored block has one valid copy, with the checksum that its bytes must match.
- A payload that the index stops leading to stays on the drive, so its segment gets a note in `Segment.stale`. Purges
  rely on that to find every copy of a block.
- A discarded block leaves its place in its chain in `Segment.discarded`, until it is erased or the segment is reused.
  So a purge that names the block covers what it would have covered without the discard.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, compress, filterfalse, islice

import numpy as np
from numpy.typing import NDArray

from kvtier.columns import Numbers, column, extend, extremes, fill, having, pick, scatter
from kvtier.index.block_index import PENDING, STORED
from kvtier.index.history import MissCause
from kvtier.index.tags import NEVER
from kvtier.keys import Key
from kvtier.memory.buffers import PAGE_BYTES, Runs, merge, padded_sizes
from kvtier.policy.aging import LogBlockIndex
from kvtier.policy.locations import BlockLocations, SegmentUsage
from kvtier.policy.purge.coverage import covered_by, disown, only_present
from kvtier.policy.purge.lineage import Lineage, Place
from kvtier.policy.purge.rules import TargetIndex
from kvtier.policy.reclaim import SegmentFacts
from kvtier.tiers.ssd.format.records import SEAL_BYTES, Records, savings_in
from kvtier.tiers.ssd.format.superblock import ENCRYPTED, Superblock
from kvtier.tiers.ssd.index import stale

_MAX_ORPHANED = 1 << 14


@dataclass(slots=True)
class Segment(SegmentUsage):
    """What this process knows of a segment in its present lease. Lease 0 is a segment that was never written."""

    lease: int = 0
    stream: int = 0
    handle: int = 0
    records: int = 0
    """The position after the last known record."""
    unread: int = 0
    """The first position that may hold a record which this process has not read."""
    records_at_open: int = 0
    """The position after the last record that was there at open. A power cut may have torn the payloads up to it."""
    used_bytes: int = 0
    covered_pages: int = 0
    """How many payload pages its records cover, those of tombstones too."""
    fragments: dict[tuple[Key, int], bytes] = field(default_factory=dict)
    """The copies of which only some extents are known, each with a note like those in `stale`."""
    stale: bytearray = field(default_factory=bytearray)
    """Notes on the payloads here that the index does not lead to."""
    discarded: dict[Key, tuple[Place, ...]] = field(default_factory=dict)
    """The discarded blocks that lie here. A key has several places if it was put again in another chain."""
    expires_ns: int = NEVER
    """When the first of its payloads expires, stale or not."""
    cleaned_ns: int = 0
    """When the pages that no record covers were last erased."""

    def forget_discarded(self, erased: Records, kept: Records) -> None:
        """Forget the places of the discarded blocks of which no copy is left here."""

        def named(found: Records) -> set[tuple[Key, Key]]:
            return set(zip(found["key"].tolist(), found["root"].tolist(), strict=True))

        for key, root in named(erased) - named(kept) if self.discarded else ():
            if left := tuple(place for place in self.discarded.pop(key, ()) if place.root != root):
                self.discarded[key] = left


class ExtentMap(BlockLocations[Segment]):
    """The extents of the blocks on one drive. An extent is an offset and a length of whole pages."""

    def __init__(self, layout: Superblock, blocks: LogBlockIndex, drives: Sequence["ExtentMap"]) -> None:
        """`drives` are the maps of all drives that share `blocks`, this one too."""
        self.layout, self._drives = layout, drives
        self.checksum, self.moves = column("Q"), column("B")
        self.unchecked = column("B")
        """Set for a block that was found at open and has not been read since. A power cut may have torn it."""
        self.seals: list[bytes] | None = [b""] * len(self.checksum) if layout.features & ENCRYPTED else None
        self.unrecorded: dict[int, list[int]] = {}
        """By segment, the slots whose records this process has queued and has not finished writing."""
        self.fallback_segments: set[int] = set()
        """Segments with another process's copy of an unrecorded or pending block. It is needed if ours never lands."""
        super().__init__(layout, [Segment(number) for number in range(layout.segments)], blocks)

    def grow(self, extra: int) -> None:
        super().grow(extra)
        extend(extra, self.checksum, self.moves, self.unchecked)
        if self.seals is not None:
            self.seals += [b""] * extra

    def placed(self, slots: Sequence[int]) -> list[bool]:
        return [True] * len(slots) if extremes(self._offset, slots)[0] else list(map(bool, pick(self._offset, slots)))

    def placed_slots(self) -> list[int]:
        slots: list[int] = np.flatnonzero(np.frombuffer(self._offset, np.uint64)).tolist()
        return slots

    def unchecked_here(self, slots: Sequence[int]) -> list[int]:
        found = having(self.unchecked, slots)
        return found and having(self._offset, found)

    def drive_of(self, slot: int) -> "ExtentMap | None":
        return next((drive for drive in self._drives if drive.offset_of(slot)), None)

    def offset_of(self, slot: int) -> int:
        """Return where a block begins, or 0 if it is not placed."""
        return self._offset[slot]

    def leases_at(self, offsets: Numbers) -> NDArray[np.uint64]:
        """Return the lease of the segment at each offset. An offset outside the log gets the nearest one's."""
        numbers = (offsets.astype(np.int64) - self.layout.header_bytes) // self.layout.stride_bytes
        return np.array([segment.lease for segment in self.segments], np.uint64).take(numbers, mode="clip")

    def runs_of(self, slots: Sequence[int]) -> Runs:
        """Return where these placed blocks lie, one after the other. Blocks that were put together are one run."""
        offsets, lengths = pick(self._offset, slots), padded_sizes(self.blocks.stored_sizes(slots))
        if not self._split.keys().isdisjoint(slots):
            return merge(map(self._split.get, slots, zip(zip(offsets, lengths, strict=True))))
        if offsets and offsets == list(accumulate(lengths[:-1], initial=offsets[0])):
            return [(offsets[0], sum(lengths))]
        return list(zip(offsets, lengths, strict=True))

    def has_room(self, segment: Segment) -> bool:
        layout = self.layout
        return segment.used_bytes < layout.segment_bytes and 0 < segment.records < layout.records_per_segment

    def unfinished(self) -> list[Segment]:
        """Return the segments in which a writer can carry on. Of those on a placement handle, only the latest can."""
        latest: dict[int, int] = {}
        for segment in self.segments:
            if segment.handle:
                latest[segment.handle] = max(segment.lease, latest.get(segment.handle, 0))
        return [s for s in self.segments if self.has_room(s) and s.lease == latest.get(s.handle, s.lease)]

    def facts(self) -> list[SegmentFacts]:
        room = {segment.number: self.layout.segment_bytes - segment.used_bytes for segment in self.unfinished()}
        return [SegmentFacts(s.live_bytes, room.get(s.number, 0), s.lease, s.number) for s in self.segments]

    def is_current(self, segment: Segment) -> bool:
        """Whether the segment has not been leased again since this object was taken from `segments`."""
        return self.segments[segment.number] is segment

    def residents(self, segment: Segment, among: Iterable[int]) -> list[int]:
        """Return the stored slots that have an extent in the segment."""
        return self.by_segment(self._stored(among)).get(segment.number, [])

    def place(
        self, slots: Sequence[int], extents: Sequence[Runs], checksums: Sequence[int], descriptions: Sequence[bytes]
    ) -> None:
        """Record where each block's one valid copy is."""
        self._unplace_elsewhere(slots)
        if (savings := savings_in(descriptions)) != pick(self.blocks.saving, slots):
            self.unplace(slots)
            self.blocks.resize(slots, savings)
        seals = [description[-SEAL_BYTES:] for description in descriptions] if self.seals else ()
        self._describe(slots, self.locate(slots, extents), checksums, seals)

    def place_records(self, slots: Sequence[int], number: int, found: Records, split: dict[int, Runs]) -> None:
        """Place new blocks by their records in one segment. `split` has, by row, the extents of those with several."""
        offsets = self._offsets(number, found)
        scatter(self.blocks.saving, slots, found.savings().tolist())
        for row, extents in split.items():
            offsets[row] = extents[0][0]
        by_segment = self._locate(slots, offsets, {slots[row]: extents for row, extents in split.items()})
        self._describe(slots, by_segment, found["checksum"].tolist(), found.seals() if self.seals else ())
        scatter(self.moves, slots, found.moves())

    def join_chunks(self, slots: Sequence[int], found: Records) -> None:
        """Learn from each block's record of which chunk it is a shard, if of any."""
        rows, names = found.chunk_names()
        if rows:
            self.blocks.chunks.join([slots[row] for row in rows], names)

    def unplace(self, slots: Sequence[int], *, reused: Segment | None = None) -> None:
        """Forget where these blocks are: they have moved or left, or they are pending and will not be committed.

        Their payloads become stale, except in a segment that is being `reused`.
        """
        if placed := having(self._offset, slots):
            self._note_stale(placed if reused is None else list(self._spanning(placed)), reused)
            super().unplace(placed)

    def drop(self, slots: Iterable[int], cause: MissCause | None, *, reused: Segment | None = None) -> None:
        """Forget those of these blocks that are stored, on whichever drive."""
        self.blocks.drop(stored := self._stored(slots), cause)
        self.unplace(stored, reused=reused)
        self._unplace_elsewhere(stored)

    def drop_orphans(self, slots: Sequence[int]) -> None:
        """Forget the shards of broken chunks, so that not even a move which is under way brings them back."""
        blocks = self.blocks
        blocks.orphaned.update(zip(map(blocks.table.key, slots), pick(blocks.tags.born_ns, slots), strict=True))
        for key in list(islice(blocks.orphaned, max(len(blocks.orphaned) - _MAX_ORPHANED, 0))):
            del blocks.orphaned[key]
        self.drop(slots, MissCause.OVERWRITTEN)

    def remove(self, slots: Sequence[int], cause: MissCause) -> None:
        """Make sure that no key leads to these blocks, stored or pending.

        A discarded block stays readable while it is pinned, since a write-back to a slower tier may depend on it.
        """
        for drive in self._drives if cause is MissCause.DISCARDED else ():
            drive._note_discarded(slots)
        self.drop(filterfalse(self.blocks.pinned, slots) if cause is MissCause.DISCARDED else slots, cause)
        in_use = having(self.blocks.state, slots)
        for drive in self._drives:
            drive._note_stale(having(drive._offset, in_use), None)
        disown(self.blocks, in_use, cause)

    def lose(self, slots: list[int], cause: MissCause) -> None:
        """Forget blocks that lie on this drive. Some may be pending, since their batch waits for another drive."""
        self.drop(slots, cause)
        if pending := only_present(self.blocks, list(dict.fromkeys(slots))):
            self.remove(pending, cause)

    def drop_disowned(self) -> None:
        """Forget the removed blocks whose transfers have ended. Reclaim could not move them out of a segment."""
        self.drop(filterfalse(self.blocks.pinned, self.blocks.table.hidden), None)

    def segments_of(self, slots: Sequence[int]) -> list[Segment]:
        return [self.segments[number] for number in self.by_segment(slots)]

    def segments_with(self, targets: TargetIndex) -> set[int]:
        """Return the segments that may have a record of a payload which these targets cover."""
        indexed = self.by_segment(covered_by(self.blocks, targets, self.lineage()))
        return self.segments_with_stale(targets) | indexed.keys()

    def segments_with_stale(self, targets: TargetIndex) -> set[int]:
        return stale.matching([s.stale + b"".join(s.fragments.values()) for s in self.segments], targets)

    def unindexed(self, number: int, found: Records) -> Records:
        """Return those of a segment's extents that the index does not lead to."""
        slots = self.blocks.table.find_all(found["key"].tolist())
        places = enumerate(zip(slots, self._offsets(number, found), pick(self._offset, slots), strict=True))
        return found.pick(
            [row for row, (slot, at, known) in places if at != known and at not in dict(self._split.get(slot, ()))]
        )

    def discarded(self, keys: set[Key]) -> list[Place]:
        """Return the places of the discarded blocks with these keys that still lie on any drive."""
        noted = (segment.discarded for drive in self._drives for segment in drive.segments if segment.discarded)
        return [place for own in noted for key in own.keys() & keys for place in own[key]]

    def removed_while_pending(self, keys: set[Key]) -> list[Place]:
        """Return the places of the removed blocks with these keys that are still on their way to the log."""
        blocks = self.blocks
        slots = [slot for slot, key in blocks.table.hidden.items() if key in keys and blocks.state[slot] == PENDING]
        return [Place.of(blocks, slot) for slot in slots]

    def lineage(self) -> Lineage:
        return Lineage([self.blocks], discarded=self.discarded)

    def _unplace_elsewhere(self, slots: Sequence[int]) -> None:
        for drive in self._drives:
            if drive is not self:
                drive.unplace(slots)

    def _offsets(self, number: int, found: Records) -> list[int]:
        offsets: list[int] = (self.layout.data_offset(number) + found.numbers("segment_page") * PAGE_BYTES).tolist()
        return offsets

    def _note_stale(self, slots: Sequence[int], reused: Segment | None) -> None:
        for number, own in self.by_segment(slots).items() if slots else ():
            if (segment := self.segments[number]) is not reused:
                segment.stale += stale.of_slots(self.blocks.tags, own)

    def _note_discarded(self, slots: Sequence[int]) -> None:
        for number, own in self.by_segment(slots).items() if slots else ():
            noted = self.segments[number].discarded
            for place in (Place.of(self.blocks, slot) for slot in own):
                noted[place.key] = tuple({place, *noted.get(place.key, ())})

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
            if not extremes(self.blocks.tags.scope, own)[0]:  # a block removed during its write has no owner
                segment.stale += stale.ANYONE
                self._note_discarded([slot for slot in own if slot in self.blocks.table.hidden])
            segment.expires_ns = min(segment.expires_ns, extremes(self.blocks.tags.until_ns, own)[0])

    def _stored(self, slots: Iterable[int]) -> list[int]:
        distinct = list(dict.fromkeys(slots))
        return list(compress(distinct, map(STORED.__eq__, pick(self.blocks.state, distinct))))

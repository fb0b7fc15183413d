"""Where each block lies in the log, and what each segment is still good for."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from kvtier.devices.memory import PAGE_BYTES, Run, Runs, round_up
from kvtier.errors import Faults, Reason
from kvtier.eviction import POLICIES
from kvtier.eviction.base import FIRST_SLOT
from kvtier.keys import Key
from kvtier.policy.history import Fate
from kvtier.policy.purge import Rules, scope_of
from kvtier.policy.reclaim import SegmentFacts, wanted_capacity_bytes
from kvtier.policy.residency import PENDING, STORED, Residency
from kvtier.tiers.ssd.format import EXTENT, Lease, Record, Superblock


@dataclass(slots=True)
class Segment:
    """What this process knows of a segment in its present lease. Lease 0 is a segment never written."""

    number: int
    lease: int = 0
    stream: int = 0
    handle: int = 0
    records: int = 0
    """The position after the last record."""
    unread: int = 0
    """The first position that may hold a record that was not seen yet."""
    used_bytes: int = 0
    wanted_bytes: int = 0
    members: "array[int]" = field(default_factory=lambda: array("I"))
    """Every slot that was placed here. Some have moved or left since."""
    fragments: list[tuple[Key, int]] = field(default_factory=list)


class Index:
    """The log's `Space`. Extents are (offset in the file, whole pages in bytes)."""

    lingers = True

    def __init__(self, layout: Superblock, eviction: str, rules: Callable[[], Rules]) -> None:
        self.segments = [Segment(number) for number in range(layout.segments)]
        self.checksum = array("Q", [0] * FIRST_SLOT)
        self._written_ns = array("Q", [0] * FIRST_SLOT)
        self._offset = array("Q", [0] * FIRST_SLOT)  # 0 for a slot that is not placed
        self._split: dict[int, Runs] = {}  # blocks that span segments
        self._fragments: dict[tuple[Key, int], dict[int, Run]] = {}  # and those of which only part is known yet
        self._layout, self._rules = layout, rules
        self._header_bytes, self._stride_bytes = layout.header_bytes, layout.stride_bytes
        # Small blocks run out of records before they run out of pages.
        self._least_cost = max(layout.segment_bytes // (layout.records_per_segment - 1), PAGE_BYTES)
        capacity_bytes = wanted_capacity_bytes(layout.segments, layout.segment_bytes)
        self.blocks = Residency(capacity_bytes, POLICIES[eviction](capacity_bytes), self)

    def cost(self, size_bytes: int) -> int:
        return size_bytes + -size_bytes % PAGE_BYTES if size_bytes > self._least_cost else self._least_cost

    def grow(self, extra: int) -> None:
        for column in (self.checksum, self._written_ns, self._offset):
            column.frombytes(bytes(extra * column.itemsize))

    def want(self, slots: Sequence[int], sizes: Sequence[int]) -> None:
        self._count(slots, 1)

    def unwant(self, slots: Sequence[int], sizes: Sequence[int]) -> None:
        self._count(slots, -1)

    def extents(self, slot: int) -> Runs:
        """Return where a block lies, or nothing."""
        offset = self._offset[slot]
        return self._split.get(slot) or (((offset, round_up(self.blocks.size[slot])),) if offset else ())

    def segment_at(self, offset: int) -> Segment:
        return self.segments[(offset - self._header_bytes) // self._stride_bytes]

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
        return [SegmentFacts(s.wanted_bytes, room.get(s.number, 0), s.lease, s.number) for s in self.segments]

    def residents(self, segment: Segment, among: Iterable[int]) -> list[int]:
        """Return the stored slots that have an extent in the segment."""
        state = self.blocks.state
        return [
            slot
            for slot in dict.fromkeys(among)
            if state[slot] == STORED and any(self.segment_at(at) is segment for at, _ in self.extents(slot))
        ]

    def place(self, slot: int, extents: Runs, checksum: int, written_ns: int) -> None:
        """Record where a block's one valid copy is."""
        wanted = self.blocks.wanted[slot]
        if self._offset[slot]:
            self._count((slot,), -wanted)
            self._split.pop(slot, None)
        self._offset[slot], self.checksum[slot], self._written_ns[slot] = extents[0][0], checksum, written_ns
        if len(extents) > 1:
            self._split[slot] = extents
        cost = self.cost(self.blocks.size[slot]) if wanted else 0
        for offset, _ in extents:
            segment = self.segment_at(offset)
            segment.members.append(slot)
            segment.wanted_bytes += cost

    def unplace(self, slots: Iterable[int]) -> None:
        """Forget where these pending blocks are, since they will not be committed."""
        for slot in slots:
            self._count((slot,), -self.blocks.wanted[slot])
            self._offset[slot] = 0
            self._split.pop(slot, None)

    def drop(self, slots: Iterable[int], fate: Fate | None) -> None:
        """Forget those of these blocks that are stored."""
        stored = [slot for slot in dict.fromkeys(slots) if self.blocks.state[slot] == STORED]
        self.blocks.drop(stored, fate)
        for slot in stored:
            self._offset[slot] = 0
            self._split.pop(slot, None)

    def drop_failed(self, slots: Sequence[int], faults: Faults) -> None:
        """Count and forget the blocks that a read could not deliver."""
        for position, reason in faults.items():
            self.blocks.counters.damaged += reason is Reason.DAMAGED
            self.blocks.counters.io_errors += reason is Reason.IO_ERROR
            if reason is not Reason.MISS:
                self.drop([slots[position]], Fate.DAMAGED if reason is Reason.DAMAGED else Fate.IO_ERROR)

    def renew(self, segment: Segment, lease: Lease) -> None:
        """Start a segment's new lease. Its residents must have been dropped."""
        for copy in segment.fragments:
            self._fragments.pop(copy, None)
        self.segments[segment.number] = Segment(segment.number, *lease)

    def adopt(self, segment: Segment, records: Iterable[Record]) -> None:
        """Take in records that were read from a segment. Of two copies of a block, the later one counts."""
        blocks, base = self.blocks, self._layout.data_offset(segment.number)
        fresh: dict[Key, tuple[Record, Runs]] = {}
        moved, rules = [], self._rules()
        for record in records:
            if record.kind != EXTENT or not record.pages:
                continue
            start, length = record.segment_page * PAGE_BYTES, record.pages * PAGE_BYTES
            segment.used_bytes = max(segment.used_bytes, start + length)
            if record.purge_epoch < rules.epoch and rules.voids(record.namespace, record.tenant, record.purge_epoch):
                continue
            extents: Runs = ((base + start, length),)
            if length != round_up(record.size_bytes):
                extents = self._assemble(segment, record, extents[0])
            slot = blocks.table.find(record.key)
            state = blocks.state[slot]
            if not extents or state == PENDING or (state and record.written_ns < self._written_ns[slot]):
                continue
            if state and blocks.size[slot] == record.size_bytes:
                self.place(slot, extents, record.checksum, record.written_ns)
                moved.append(slot)
            else:
                if state:
                    self.drop((slot,), None)
                fresh[record.key] = record, extents
        found = [record for record, _ in fresh.values()]
        slots = blocks.adopt(list(fresh), [r.size_bytes for r in found], [r.parent for r in found])
        for slot, (record, extents) in zip(slots, fresh.values(), strict=True):
            blocks.scope[slot] = scope_of(record.namespace, record.tenant)
            self.place(slot, extents, record.checksum, record.written_ns)
        blocks.keep(moved + slots)

    def _assemble(self, segment: Segment, record: Record, extent: Run) -> Runs:
        """Return a block's extents once all of them are known."""
        copy = record.key, record.copy
        parts = self._fragments.setdefault(copy, {})
        parts[record.block_page] = extent
        segment.fragments.append(copy)
        extents, page = [], 0
        while page in parts:
            extents.append(parts[page])
            page += parts[page][1] // PAGE_BYTES
        if page * PAGE_BYTES != round_up(record.size_bytes):
            return ()
        del self._fragments[copy]
        return extents

    def _count(self, slots: Iterable[int], sign: int) -> None:
        """A block weighs in full on each of its segments, since reclaiming any of them moves all of it."""
        sizes = self.blocks.size
        for slot in slots:
            if self._offset[slot]:
                cost = sign * self.cost(sizes[slot])
                for offset, _ in self._split.get(slot) or ((self._offset[slot], 0),):
                    self.segment_at(offset).wanted_bytes += cost

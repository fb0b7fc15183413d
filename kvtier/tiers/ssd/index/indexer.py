"""Adding the records that were read from a store to the index.

- Of two copies of a block, every process chooses the same: the later put, then the later move, then the later lease.
  If they chose differently, each could write over the copy that another relies on.
- A block that spans segments is indexed only when all extents of one copy are known.
- A record that has expired or been purged is never indexed. Its payload is noted as stale.
"""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from kvtier.columns import fill, having, pick, scatter
from kvtier.index.block_index import PENDING, STORED
from kvtier.keys import Key
from kvtier.memory.buffers import PAGE_BYTES, Run, Runs, round_up
from kvtier.policy.purge.lineage import Lineage
from kvtier.tiers.ssd.format.records import MOVES, Lease, Record, Records, is_later
from kvtier.tiers.ssd.index import stale
from kvtier.tiers.ssd.index.copies import Copy, identity, joined, whole_copies
from kvtier.tiers.ssd.index.extents import ExtentMap, Segment
from kvtier.tiers.ssd.sharing.retention import Mask, Retention, branches_since, on_branches


class RecordIndexer:
    """Turns records into blocks of the index, and keeps those that cannot be judged yet."""

    def __init__(self, extents: ExtentMap, retention: Retention) -> None:
        self._extents, self._retention = extents, retention
        self._fragments: dict[tuple[Key, int], dict[int, Run]] = {}  # by copy, its known extents by their first page
        self._deferred: list[tuple[Segment, Records]] = []
        self._undecided: list[tuple[Segment, Records]] = []  # records that may be on a branch which is being purged

    def renew(self, segment: Segment, lease: Lease) -> Segment:
        """Start a segment's new lease, and return its new state. Its residents must have been dropped."""
        for copy in segment.fragments:
            self._fragments.pop(copy, None)
        renewed = self._extents.segments[segment.number] = Segment(segment.number, *lease)
        return renewed

    def add(self, segment: Segment, found: Records, *, at_open: bool = False) -> None:
        """Index records of one segment. Call `add_undecided` after the last."""
        retention, rules = self._retention, self._retention.rule_store.rules
        segment.used_bytes = max(segment.used_bytes, found.end_bytes())
        if at_open:
            segment.records_at_open = max(segment.records_at_open, int(found.positions.max(initial=-1)) + 1)
        if not retention.rule_store.is_known:
            segment.stale += stale.ANYONE
            self._deferred.append((segment, found))
            return
        retention.learn_time(found := found.extents(), at_open=at_open)
        segment.expires_ns = int(retention.expires_ns(found, retention.namespaces).min(initial=segment.expires_ns))
        branches = branches_since(rules, rules.erased)
        if branches and (undecided := on_branches(found, branches, None)).any():
            segment.stale += stale.of_records(found.pick(undecided))
            self._undecided.append((segment, found.pick(undecided)))
            found = found.pick(~undecided)
        self._add(segment, found, retention.dead(found, retention.namespaces, None))

    def is_ahead(self, found: Records) -> bool:
        """Whether some of these records were put after a purge that this process has yet to apply."""
        return bool((found["purge_epoch"] > self._retention.rule_store.applied).any())

    def add_undecided(self) -> None:
        """Index the records that turn out not to be on a purged branch, now that their ancestors have been read."""
        waiting, self._undecided, retention = self._undecided, [], self._retention
        pairs = (zip(found["key"].tolist(), found["parent"].tolist(), strict=True) for _, found in waiting)
        lineage = Lineage([self._extents.blocks], dict(chain.from_iterable(pairs)))
        for segment, found in waiting:
            if self._extents.is_current(segment):
                purged = on_branches(found, retention.rule_store.rules.index.branches, lineage)
                self._add(segment, found, purged | retention.dead(found, retention.namespaces, None))

    def add_deferred(self) -> None:
        """Judge again the records that came while the rules were unknown, or while this process wrote the same block.

        Two processes that each kept only their own copy of a block would each reclaim the other's.
        """
        waiting, self._deferred, self._extents.fallback_segments = self._deferred, [], set()
        for segment, found in waiting:
            if self._extents.is_current(segment):
                self.add(segment, found)

    def copies(self, slots: Sequence[int]) -> dict[int, Copy]:
        """Return the copies of these pending blocks that other processes have written, and that may be served."""
        extents, retention = self._extents, self._retention
        current = (pair for pair in self._deferred if retention.rule_store.is_known and extents.is_current(pair[0]))
        judged = ((segment, found.extents()) for segment, found in current)
        alive = (
            (s, found.pick(~retention.dead(found, retention.namespaces, extents.lineage()))) for s, found in judged
        )
        return whole_copies(extents, alive, slots)

    def take(self, copies: Mapping[int, Copy]) -> None:
        """Place pending blocks at those copies. The caller must have them committed before the loop's next turn."""
        if not copies:
            return
        extents, slots, records = self._extents, list(copies), [copy.record for copy in copies.values()]
        described = Records.described(descriptions := [record.description() for record in records])
        extents.blocks.tags.write(slots, self._retention.block_tags(described))
        extents.place(slots, [own.runs for own in copies.values()], [own.checksum for own in records], descriptions)
        scatter(extents.moves, slots, [record.copy % MOVES for record in records])
        extents.join_chunks(slots, described)
        extents.blocks.written_elsewhere.update(slots)
        taken = set(map(identity, records))
        left = (
            (segment, found.pick([row for row, record in enumerate(found.each()) if identity(record) not in taken]))
            for segment, found in self._deferred
        )
        self._deferred = [(segment, found) for segment, found in left if found]

    def _add(self, segment: Segment, found: Records, dead: Mask) -> None:
        """Index whole new blocks in bulk. Parts of blocks and copies of known ones are `special`, and go one by one."""
        extents, blocks = self._extents, self._extents.blocks
        if blocks.orphaned and any(found.moves()):
            puts = zip(found["key"].tolist(), found["born_ns"].tolist(), strict=True)
            dead = dead | [blocks.orphaned.get(key) == born_ns for key, born_ns in puts]
        if dead.any():
            segment.stale += stale.of_records(found.pick(dead))
            found = found.pick(~dead)
        keys = found["key"].tolist()
        may_be_torn = bool(keys) and int(found.positions.min()) < segment.records_at_open  # also when read again
        special = found["pages"] != -(-found.stored_sizes() // PAGE_BYTES)
        if having(blocks.state, known := blocks.table.find_all(keys)):
            special |= (states := np.array(pick(blocks.state, known))) > 0
            unrecorded = np.isin(known, list(chain.from_iterable(extents.unrecorded.values()))) & (states == STORED)
            if (being_written := unrecorded | (states == PENDING)).any():
                extents.fallback_segments.add(segment.number)
                self._deferred.append((segment, found.pick(being_written)))
        moved: list[int] = []
        assembled: dict[Key, Runs] = {}
        maybe_stale = None
        if (has_duplicates := len(set(keys)) < len(keys)) or special.any():
            maybe_stale = found if has_duplicates else found.pick(special)
            plain = np.flatnonzero(~special).tolist()
            rows = dict(zip(map(keys.__getitem__, plain), plain, strict=True))
            for row, record in zip(np.flatnonzero(special).tolist(), found.pick(special).each(), strict=True):
                if runs := self._reconcile(segment, record, moved):
                    rows[record.key], assembled[record.key] = row, runs
            found, keys = found.pick(list(rows.values())), list(rows)
        slots = blocks.adopt(keys, found["size_bytes"].tolist(), found["parent"].tolist())
        blocks.tags.write(slots, self._retention.block_tags(found))
        extents.join_chunks(slots, found)
        split = {keys.index(key): runs for key, runs in assembled.items() if len(runs) > 1}
        extents.place_records(slots, segment.number, found, split)
        fill(extents.unchecked, moved + slots, may_be_torn)
        blocks.revive(moved + slots)
        if maybe_stale is not None:
            self._note_unindexed(segment, maybe_stale)

    def _reconcile(self, segment: Segment, record: Record, moved: list[int]) -> Runs:
        """Take part of a block, or a copy of a known one. Return its extents if that leaves a new block to index."""
        extents, blocks = self._extents, self._extents.blocks
        slot = blocks.table.find(record.key)
        if (state := blocks.state[slot]) == PENDING:
            return ()
        offset = extents.layout.data_offset(segment.number) + record.segment_page * PAGE_BYTES
        runs: Runs = ((offset, record.pages * PAGE_BYTES),)
        if runs[0][1] != round_up(record.stored_bytes):
            runs = self._assemble(segment, record, runs[0])
        born_ns = blocks.tags.born_ns[slot]
        if not runs or (state and record.born_ns < born_ns):
            return ()
        if state and (blocks.size[slot], born_ns) == (record.size_bytes, record.born_ns):
            if self._replaces(slot, record.copy % MOVES, runs[0][0]):
                extents.place([slot], [runs], [record.checksum], [record.description()])
                extents.moves[slot] = record.copy % MOVES
                moved.append(slot)
            return ()
        extents.drop([slot], None)
        return runs

    def _replaces(self, slot: int, moves: int, offset: int) -> bool:
        """Whether the copy at this offset wins over the indexed copy of the same put."""
        extents = self._extents
        if not (old := extents.offset_of(slot)):  # a block that is written again while its drive is out goes to another
            other = extents.drive_of(slot)
            return other is None or extents.layout.store_id > other.layout.store_id
        if moves != extents.moves[slot]:
            return is_later(moves, extents.moves[slot])
        # The offset breaks a tie, since two processes can give their leases the same number.
        return (extents.segment_at(offset).lease, offset) >= (extents.segment_at(old).lease, old)

    def _assemble(self, segment: Segment, record: Record, extent: Run) -> Runs:
        """Note one extent of a block. Return all of them once they are known."""
        copy, blocks = (record.key, record.copy), self._extents.blocks
        parts = self._fragments.setdefault(copy, {})
        parts[record.block_page] = extent
        segment.fragments[copy] = note = stale.of_records(Records.described([record.description()]))
        if not (runs := joined(parts, record.stored_bytes)):
            return ()
        del self._fragments[copy]
        for spanned in (self._extents.segment_at(offset) for offset, _ in runs):
            spanned.fragments.pop(copy, None)
            if blocks.state[blocks.table.find(record.key)]:  # one of the block's two copies will be stale
                spanned.stale += note
        return runs

    def _note_unindexed(self, segment: Segment, found: Records) -> None:
        """Note as stale the records that the index does not lead to. Incomplete copies have notes in `fragments`."""
        copies = zip(found["key"].tolist(), found["copy"].tolist(), strict=True)
        whole = found.pick([row for row, copy in enumerate(copies) if copy not in segment.fragments])
        segment.stale += stale.of_records(self._extents.unindexed(segment.number, whole))

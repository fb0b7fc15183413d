"""Bringing the index up to date with the store.

Opening after a kill and following another process are the same job: read the records that are new.

- A segment counts as seen only after its records have been read, so a change during the read is found the next time.
- Segments are read oldest lease first, so a block that reclaim has moved is at its new place before the old one goes.
- The purges that a record's writer had applied are applied here before the record is indexed. Applied later, they would
  also remove the blocks that were put after them.
- Other processes' hits are counted before a segment is chosen, since every such choice follows the store first.
- A shard counts as lost only after one more look at the board, which would show where reclaim has moved it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import compress

import numpy as np

from kvtier.columns import having, lacking, pick
from kvtier.index.history import MissCause
from kvtier.policy.purge.rules import Kind, Target, TargetIndex
from kvtier.policy.reclaim import stranded
from kvtier.policy.shards import LostShard, lost_shards, orphans
from kvtier.runtime import clock
from kvtier.runtime.shutdown import start_task
from kvtier.runtime.waiting import Tasks
from kvtier.tiers.ssd.format.records import Lease, Records
from kvtier.tiers.ssd.index.board_view import BoardView
from kvtier.tiers.ssd.index.extents import ExtentMap, Segment
from kvtier.tiers.ssd.index.indexer import RecordIndexer
from kvtier.tiers.ssd.index.pages import IndexPages
from kvtier.tiers.ssd.index.shared_uses import SharedUses

_SLICE = 256  # how many blocks or segments are handled before the event loop gets a turn


class LogTailer:
    """Reads new records from the segments' index pages into the index, and drops the blocks that were written over."""

    def __init__(
        self,
        extents: ExtentMap,
        indexer: RecordIndexer,
        pages: IndexPages,
        board: BoardView,
        uses: SharedUses,
        tasks: Tasks,
        apply_up_to: Callable[[int], Awaitable[None]],
    ) -> None:
        """`apply_up_to` applies the store's purges up to an epoch. `load` does not call it."""
        self.lock = asyncio.Lock()
        """Held by whoever reads a segment's records into the index, or starts a lease."""
        self._extents, self._indexer, self._pages, self._board = extents, indexer, pages, board
        self._uses, self._tasks, self._apply_up_to = uses, tasks, apply_up_to
        self._lost_shards: list[LostShard] = []
        self._queued: asyncio.Task[None] | None = None

    @property
    def has_news(self) -> bool:
        return bool(self._board.changes() or self._lost_shards)

    async def load(self) -> None:
        """Read all records, as the store opens or after `unload`."""
        async with self.lock:
            self._board.reset()
            for segment in self._extents.segments:
                segment.unread = 0
            await self.catch_up(range(len(self._extents.segments)), at_open=True)

    async def unload(self) -> None:
        """Take all of the drive's blocks out of the index. Their descendants on other drives stay."""
        slots = self._extents.placed_slots()
        for start in range(0, len(slots), _SLICE):
            some = slots[start : start + _SLICE]
            self._extents.lose(list(compress(some, self._extents.placed(some))), MissCause.DRIVE_OUT)
            await asyncio.sleep(0)

    async def refresh(self) -> bool:
        """Index all that was announced before this call. Return whether there was anything."""
        if not self.has_news:
            return False
        self._queued = self._queued or self._tasks.spawn(self._refresh_under_lock())
        await asyncio.shield(self._queued)
        return True

    async def follow(self) -> None:
        """Do what `refresh` does, for a caller that holds `lock`."""
        self._indexer.add_deferred()
        await self._uses.follow()
        for _ in range(2):
            lost, changes = self._lost_shards[:], self._board.changes()
            await self.catch_up(list(changes))
            self._board.mark_seen(changes)
            for start in range(0, len(lost), _SLICE):
                self._extents.drop_orphans(orphans(self._extents.blocks, lost[start : start + _SLICE]))
                await asyncio.sleep(0)
            del self._lost_shards[: len(lost)]
            if changes:
                self._uses.retry()
                await self._uses.follow()
            if not self._lost_shards:
                break

    async def catch_up(self, numbers: Sequence[int], *, at_open: bool = False) -> None:
        """Read the new records of these segments, whatever the board says."""
        leases: list[Lease] = []
        for start in range(0, len(numbers), _SLICE):
            leases += await asyncio.gather(*map(start_task, map(self._pages.lease, numbers[start : start + _SLICE])))
        for lease, number in zip(leases, numbers, strict=True):  # first, since new records would hide some losses
            if lease.number and lease.number != (segment := self._extents.segments[number]).lease:
                await self._note_lost_shards(segment, lease.number)
        lost: list[bytes] = []
        for lease, number in sorted(zip(leases, numbers, strict=True)):
            segment = self._extents.segments[number]
            if lease.number and lease.number != segment.lease:
                lost += await self._vacate(segment)
                segment = self._indexer.renew(segment, lease)
            if lease.number:
                await self._read_new_records(segment, at_open)
        self._indexer.add_undecided()
        await self._drop_stranded(lost, even_live=False)

    async def start_lease(self, old: Segment, stream: int, handle: int) -> Segment:
        """Drop a locked segment's blocks and their descendants, and return its state under a new lease."""
        await self._note_lost_shards(old, clock.wall_ns())
        await self._drop_stranded(await self._vacate(old), even_live=True)
        # Lease numbers only grow: the clock ensures that across a power cut, and the maximum across a clock step.
        # A number that no clock could have given is ignored, since its successor might not fit in a record.
        later = (known.lease + 1 for known in self._extents.segments if known.lease < 1 << 63)
        return self._indexer.renew(old, Lease(max([clock.wall_ns(), *later]), stream, handle))

    async def recheck(self, segment: Segment, cause: MissCause) -> None:
        """Drop the segment's blocks whose records another process has erased."""
        extents, blocks = self._extents, self._extents.blocks
        slots = extents.residents(segment, set(segment.members).difference(extents.unrecorded.get(segment.number, ())))
        unconfirmed = dict(zip(map(blocks.table.key, slots), pick(blocks.tags.born_ns, slots), strict=True))
        if unconfirmed:
            async for found in self._pages.scan(segment.number, segment.lease):
                for key, born_ns in zip(found["key"].tolist(), found["born_ns"].tolist(), strict=True):
                    if unconfirmed.get(key) == born_ns:
                        del unconfirmed[key]
        known = zip(blocks.table.find_all(list(unconfirmed)), unconfirmed.values(), strict=True)
        erased = [slot for slot, born_ns in known if blocks.tags.born_ns[slot] == born_ns]
        extents.drop(extents.residents(segment, erased), cause)

    async def stale_copies(self, slots: list[int]) -> list[tuple[Segment, Records]]:
        """Return the records of those copies of some blocks that the index does not lead to."""
        extents, copies = self._extents, []
        keys = set(map(extents.blocks.table.key, slots))
        roots = TargetIndex.of({Target(Kind.ROOT, extents.blocks.tags.root_at(slot)) for slot in slots})
        for segment in [extents.segments[number] for number in sorted(extents.segments_with_stale(roots))]:
            async for found in self._pages.scan(segment.number, segment.lease):
                if own := found.pick([row for row, key in enumerate(found["key"].tolist()) if key in keys]):
                    copies.append((segment, extents.unindexed(segment.number, own)))
        return copies

    def restore(self, copies: Iterable[tuple[Segment, Records]]) -> None:
        """Index earlier copies of blocks again, because the copies that had replaced them are lost."""
        for segment, found in copies:
            if self._extents.is_current(segment):
                self._indexer.add(segment, found)
        self._indexer.add_undecided()

    async def _refresh_under_lock(self) -> None:
        async with self.lock:
            self._queued = None
            await self.follow()

    async def _read_new_records(self, segment: Segment, at_open: bool) -> None:
        known, gap, has_moves, is_ahead = segment.records, None, False, False
        async for found in self._pages.scan(segment.number, segment.lease, segment.unread):
            if at_open:
                is_ahead = is_ahead or self._indexer.is_ahead(found)
            else:
                await self._apply_up_to(int(found["purge_epoch"].max()))
            self._indexer.add(segment, found, at_open=at_open)
            has_moves = has_moves or any(found.moves())
            if (new := (fresh := found.pick(found.positions >= segment.records)).positions).size:
                segment.covered_pages += fresh.covered_pages()
                if gap is None and (late := np.flatnonzero(new - np.arange(len(new)) > segment.records)).size:
                    gap = segment.records + int(late[0])
                segment.records = int(new[-1]) + 1
        # A new gap among the records may be a write in flight, so it is read once more. An old gap is damage.
        segment.unread = max(known, segment.records if gap is None else gap)
        if is_ahead:  # to apply that purge will take these later blocks too, so they are read again after it
            segment.unread = 0
            self._board.count_as_changed(segment.number)
        # A writer may have been killed before it announced moved blocks. This process would then reclaim their old
        # copies, and the others their new ones.
        if has_moves and self._board.has_unannounced_records(segment):
            await self._board.ask_all_to_reread(segment)

    async def _note_lost_shards(self, segment: Segment, at_ns: int) -> None:
        extents = self._extents
        for start in range(0, len(segment.members), _SLICE) if extents.blocks.chunks else ():
            if start:
                await asyncio.sleep(0)
            slots = extents.residents(segment, segment.members[start : start + _SLICE])
            self._lost_shards += lost_shards(extents.blocks, slots, at_ns)

    async def _vacate(self, segment: Segment) -> list[bytes]:
        """Drop a segment's blocks. Return the keys of those that leave children behind."""
        blocks, parents = self._extents.blocks, list[bytes]()
        while segment.members:
            slots = self._extents.residents(segment, segment.members[-_SLICE:])
            del segment.members[-_SLICE:]
            self._extents.drop(slots, MissCause.OVERWRITTEN, reused=segment)
            parents += map(blocks.table.key, having(blocks.tree.child, slots))
            if segment.members:
                await asyncio.sleep(0)
        return parents

    async def _drop_stranded(self, keys: list[bytes], *, even_live: bool) -> None:
        blocks = self._extents.blocks
        for start in range(0, len(keys), _SLICE):
            gone = list(filter(None, lacking(blocks.state, blocks.table.find_all(keys[start : start + _SLICE]))))
            self._extents.drop(stranded(blocks, gone, even_live=even_live), MissCause.OVERWRITTEN)
            await asyncio.sleep(0)

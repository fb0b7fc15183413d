"""Bringing the index up to date with the store.

Opening after a kill and following another process are the same job: read the records that are new.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from kvtier.columns import having, lacking, pick
from kvtier.index.history import MissCause
from kvtier.policy.purge.rules import Kind, Target, TargetIndex
from kvtier.policy.reclaim import stranded
from kvtier.runtime.shutdown import start_task
from kvtier.runtime.waiting import Tasks
from kvtier.tiers.ssd.format.records import Lease, Records
from kvtier.tiers.ssd.format.superblock import BOARD_ENTRY_BYTES
from kvtier.tiers.ssd.index.extents import ExtentMap, Segment
from kvtier.tiers.ssd.index.pages import IndexPages
from kvtier.tiers.ssd.sharing.board import ChangeBoard
from kvtier.tiers.ssd.sharing.clean import CleanTracker, SegmentState
from kvtier.tiers.ssd.sharing.locks import Locks

_SLICE = 256  # blocks, or segments, between two turns of the event loop


class LogTailer:
    def __init__(
        self,
        index: ExtentMap,
        pages: IndexPages,
        board: ChangeBoard,
        tidiness: CleanTracker,
        locks: Locks,
        tasks: Tasks,
    ) -> None:
        self.busy = asyncio.Lock()
        """Held by whoever reads a segment's records into the index, or starts a lease."""
        self.apply_up_to: Callable[[int], Awaitable[None]] | None = None
        """Carries out the purges up to an epoch. Later they would also take the blocks that were put after them."""
        self._index, self._pages, self._board, self._locks, self._tasks = index, pages, board, locks, tasks
        self._tidiness = tidiness
        self._seen = bytearray()  # the board, as far as the index has caught up with it
        self._queued: asyncio.Task[None] | None = None

    async def load(self) -> None:
        self._seen = bytearray(self._board.read())
        await self.catch_up(range(len(self._index.segments)))

    async def refresh(self) -> bool:
        """Take in all that was announced before this call. Return whether there was anything."""
        if not self._changed(self._board.read()):
            return False
        self._queued = self._queued or self._tasks.spawn(self._refresh_in_turn())
        await asyncio.shield(self._queued)
        return True

    async def follow(self) -> None:
        """`refresh`, for one who holds `busy`."""
        self._index.adopt_put_off()
        board = self._board.read()
        changed = self._changed(board)
        await self.catch_up(changed)
        for number in changed:
            self._seen[_entry(number)] = board[_entry(number)]

    def invalidate(self) -> None:
        """Look at every segment again: while the drive was failing, some changes may have gone unread."""
        self._seen = bytearray(os.urandom(len(self._seen)))

    def is_current(self, number: int) -> bool:
        return self._board.read_token(number) == self._seen[_entry(number)]

    async def announce(self, segment: Segment, state: SegmentState) -> bool:
        """Tell the others that a segment of ours has new records, or a new state. Return whether that worked."""
        token = self._tidiness.token(segment.records, segment.lease, segment.covered_pages, state)
        self._seen[_entry(segment.number)] = token
        return await self._board.post(segment.number, token)

    async def ask_all_to_reread(self, segment: Segment) -> None:
        """Make every user, this one too, look for records in a segment that nobody has announced."""
        await self._board.post(segment.number, self._tidiness.token(segment.records, 0, 0, SegmentState.DIRTY))

    async def recheck(self, segment: Segment, cause: MissCause) -> None:
        """Drop the segment's blocks whose records another process has erased."""
        index, blocks = self._index, self._index.blocks
        slots = index.residents(segment, set(segment.members).difference(index.unrecorded.get(segment.number, ())))
        unconfirmed = dict(zip(map(blocks.table.key, slots), pick(blocks.tags.born_ns, slots), strict=True))
        if unconfirmed:
            async for found in self._pages.scan(segment.number, segment.lease):
                for key, born_ns in zip(found["key"].tolist(), found["born_ns"].tolist(), strict=True):
                    if unconfirmed.get(key) == born_ns:
                        del unconfirmed[key]
        known = zip(blocks.table.find_all(list(unconfirmed)), unconfirmed.values(), strict=True)
        index.drop(
            index.residents(segment, [slot for slot, born_ns in known if blocks.tags.born_ns[slot] == born_ns]), cause
        )

    async def other_copies(self, slots: list[int]) -> list[tuple[Segment, Records]]:
        """Return the records of those copies of some blocks that the index does not lead to."""
        index, copies = self._index, []
        keys = set(map(index.blocks.table.key, slots))
        roots = TargetIndex.of({Target(Kind.ROOT, index.blocks.tags.root_at(slot)) for slot in slots})
        for segment in [index.segments[number] for number in sorted(index.segments_with_leftovers(roots))]:
            async for found in self._pages.scan(segment.number, segment.lease):
                if own := found.pick([row for row, key in enumerate(found["key"].tolist()) if key in keys]):
                    copies.append((segment, index.unindexed(segment.number, own)))
        return copies

    async def catch_up(self, numbers: Sequence[int]) -> None:
        leases: list[Lease] = []
        for start in range(0, len(numbers), _SLICE):
            leases += await asyncio.gather(*map(start_task, map(self._pages.lease, numbers[start : start + _SLICE])))
        lost: list[bytes] = []
        # Oldest first, so that a block that reclaim moved is at its new place before its old one goes.
        for lease, number in sorted(zip(leases, numbers, strict=True)):
            segment = self._index.segments[number]
            if lease.number and lease.number != segment.lease:
                lost += await self._vacate(segment)
                self._index.renew(segment, lease)
            if lease.number:
                await self._read_on(self._index.segments[number])
        self._index.adopt_undecided()
        await self._drop_stranded(lost, even_live=False)

    async def evict(self, segment: Segment) -> None:
        """Drop a segment's blocks, and with them those that nothing would lead to any more."""
        await self._drop_stranded(await self._vacate(segment), even_live=True)

    async def _refresh_in_turn(self) -> None:
        async with self.busy:
            self._queued = None
            await self.follow()

    def _changed(self, board: bytes) -> list[int]:
        if board == self._seen:
            return []
        differing = np.flatnonzero(np.frombuffer(board, np.uint64) != np.frombuffer(self._seen, np.uint64))
        return [number for number in differing.tolist() if number not in self._locks.held]

    async def _read_on(self, segment: Segment) -> None:
        known, gap, has_moves = segment.records, None, False
        async for found in self._pages.scan(segment.number, segment.lease, segment.unread):
            if self.apply_up_to is not None:
                await self.apply_up_to(int(found["purge_epoch"].max()))
            self._index.adopt(segment, found)
            has_moves = has_moves or any(found.moves())
            if (new := (fresh := found.pick(found.positions >= segment.records)).positions).size:
                segment.covered_pages += fresh.covered_pages()
                if gap is None and (late := np.flatnonzero(new - np.arange(len(new)) > segment.records)).size:
                    gap = segment.records + int(late[0])
                segment.records = int(new[-1]) + 1
        # A new gap may be a write that is still landing, so it gets one more look. An old one is damage.
        segment.unread = max(known, segment.records if gap is None else gap)
        # A writer that was killed may not have announced them. Only this process would then know that the old copies
        # can go, and the others would take the new ones for waste.
        if has_moves and self._tidiness.announced_records(segment.number) < segment.records:
            await self.ask_all_to_reread(segment)

    async def _vacate(self, segment: Segment) -> list[bytes]:
        """Drop a segment's blocks. Return the keys of those that leave children behind."""
        blocks, parents = self._index.blocks, list[bytes]()
        while segment.members:
            slots = self._index.residents(segment, segment.members[-_SLICE:])
            del segment.members[-_SLICE:]
            self._index.drop(slots, MissCause.OVERWRITTEN, reused=segment)
            parents += map(blocks.table.key, having(blocks.tree.child, slots))
            if segment.members:
                await asyncio.sleep(0)
        return parents

    async def _drop_stranded(self, keys: list[bytes], *, even_live: bool) -> None:
        blocks = self._index.blocks
        for start in range(0, len(keys), _SLICE):
            gone = list(filter(None, lacking(blocks.state, blocks.table.find_all(keys[start : start + _SLICE]))))
            self._index.drop(stranded(blocks, gone, even_live=even_live), MissCause.OVERWRITTEN)
            await asyncio.sleep(0)


def _entry(number: int) -> slice:
    return slice(number * BOARD_ENTRY_BYTES, (number + 1) * BOARD_ENTRY_BYTES)

"""Reading blocks from the log, and deciding what a failed read means.

Reads take no lock, so another process may move, erase or write over a block while it is read. The checksum catches
that. A block counts as damaged only if it fails again with an up-to-date index, and no purge or expiry explains it.
"""

from collections.abc import Sequence

from kvtier.columns import fill, having
from kvtier.errors import Faults, Reason
from kvtier.index.history import MissCause
from kvtier.index.tags import CENTISECOND_NS
from kvtier.keys import Key
from kvtier.memory.buffers import HostBuffers
from kvtier.tiers.base import IssuedRead
from kvtier.tiers.ssd.index.extents import ExtentMap
from kvtier.tiers.ssd.index.tailer import LogTailer
from kvtier.tiers.ssd.log.payloads import SsdPayloads
from kvtier.tiers.ssd.sharing.retention import Retention
from kvtier.transfer.flow import Flow


class LogReader:
    """Reads pinned blocks with retries, and drops from the index those that cannot be read."""

    def __init__(
        self,
        payloads: SsdPayloads,
        extents: ExtentMap,
        tailer: LogTailer,
        retention: Retention,
    ) -> None:
        self._payloads, self._extents, self._tailer = payloads, extents, tailer
        self._retention = retention

    async def read(self, slots: list[int], dest: HostBuffers, flow: Flow) -> Faults:
        if faults := await self._payloads.read(slots, dest, flow):
            if self._payloads.drive.in_service and self._retention.rule_store.is_known:
                await self._tailer.refresh()
            await self._drop_expired_elsewhere([slots[position] for position in faults])
            faults = await self._payloads.read_again(slots, dest, flow, faults)
            if restored := await self._drop_or_restore(slots, faults):
                again = await self._payloads.read_again(slots, dest, flow, restored)
                self._drop_failed(slots, again)
                faults = {position: reason for position, reason in faults.items() if position not in restored} | again
        fill(self._extents.unchecked, [s for p, s in enumerate(slots) if p not in faults] if faults else slots, 0)
        return faults

    def issue(self, slots: list[int], room: HostBuffers, flow: Flow) -> IssuedRead | None:
        """Give the drive a short read now, if it has all these blocks and nothing is queued for it."""
        return self._payloads.issue_read(slots, room, flow) if all(self._extents.placed(slots)) else None

    async def read_headers(self, keys: Sequence[Key], dest: HostBuffers, flow: Flow) -> dict[Key, bytes]:
        """Read the start of each block. A failure drops nothing, since only a whole block can be verified."""
        return await self._payloads.read_headers(keys, dest, flow)

    async def read_to_move(self, slots: list[int], dest: HostBuffers, flow: Flow) -> Faults:
        """Read blocks as they are stored, still packed and encrypted, from a segment that this process has locked."""
        if faults := await self._payloads.read(slots, dest, flow, as_stored=True):
            faults = await self._payloads.read_again(slots, dest, flow, faults, as_stored=True)
        self._drop_failed(slots, faults)
        return faults

    async def _drop_expired_elsewhere(self, slots: list[int]) -> None:
        """Drop the blocks that a process with a shorter time to live has erased, so they do not count as damaged."""
        extents, shortest_ns = self._extents, self._retention.rule_store.pages.shortest_cs * CENTISECOND_NS
        latest_ns = self._retention.ages.now_ns() - shortest_ns
        old = [slot for slot in slots if shortest_ns and extents.blocks.tags.born_ns[slot] <= latest_ns]
        for segment in extents.segments_of(old):
            await self._tailer.recheck(segment, MissCause.EXPIRED)

    async def _drop_or_restore(self, slots: list[int], faults: Faults) -> Faults:
        """Drop the blocks that failed. Return those for which an earlier copy has been indexed instead.

        A power cut can leave a record without its payload, and that record may hide another process's flushed copy.
        """
        extents = self._extents
        torn = having(extents.unchecked, [slots[p] for p, reason in faults.items() if reason is Reason.DAMAGED])
        copies = await self._tailer.stale_copies(torn) if torn else []
        self._drop_failed(slots, faults)
        self._tailer.restore(copies)
        fill(extents.unchecked, restored := having(extents.blocks.state, torn), 1)
        return {position: reason for position, reason in faults.items() if slots[position] in restored}

    def _drop_failed(self, slots: Sequence[int], faults: Faults) -> None:
        """Count and drop the blocks that failed. One that another process may just have erased is not damaged."""
        extents, blocks, rule_store = self._extents, self._extents.blocks, self._retention.rule_store
        is_purging = rule_store.has_changed or rule_store.rules.erased < rule_store.rules.epoch
        now_ns = self._retention.ages.now_ns()
        for position, reason in faults.items():
            if reason is Reason.DAMAGED and (is_purging or blocks.tags.until_ns[slots[position]] <= now_ns):
                extents.drop([slots[position]], MissCause.PURGED if is_purging else MissCause.EXPIRED)
                continue
            blocks.counters.damaged += reason is Reason.DAMAGED
            blocks.counters.io_errors += reason is Reason.IO_ERROR
            if reason is not Reason.MISS:
                extents.drop([slots[position]], MissCause.DAMAGED if reason is Reason.DAMAGED else MissCause.IO_ERROR)

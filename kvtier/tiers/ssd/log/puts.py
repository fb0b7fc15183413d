"""Writing newly put blocks: describing them, encrypting them, and sorting them into streams."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from kvtier.columns import pick
from kvtier.errors import Faults, Reason
from kvtier.keys import Origin
from kvtier.memory.buffers import HostBuffers
from kvtier.memory.staging import SHARES, Staging
from kvtier.runtime.link_queue import LinkQueue
from kvtier.tiers.ssd.format.records import SEAL_BYTES, Records, describe, nonce_start
from kvtier.tiers.ssd.index.extents import ExtentMap
from kvtier.tiers.ssd.log.payloads import WIDEST_BYTES, SsdPayloads
from kvtier.tiers.ssd.log.writer import AppendBatch, LogWriter
from kvtier.transfer.flow import Flow

if TYPE_CHECKING:
    from kvtier.tiers.cipher import Cipher

SortIntoStreams = Callable[[Origin, Sequence[bool]], dict[int, Sequence[int]]]
"""Given a batch's origin and which of its blocks have been reused, returns their positions by stream."""


class PutWriter:
    """Prepares each batch of a put for the log, and appends it."""

    def __init__(
        self,
        log: LogWriter,
        payloads: SsdPayloads,
        extents: ExtentMap,
        sort: SortIntoStreams,
        cipher: "Cipher | None",
    ) -> None:
        self._log, self._payloads, self._extents, self._sort, self._cipher = log, payloads, extents, sort, cipher
        self.ciphertext = Staging({"write": SHARES["write"]}) if cipher else None
        """The buffers that blocks are encrypted into, if the store is encrypted."""
        # Blocks that have room and are not written yet keep their segments locked, so their bytes are bounded.
        capacity_bytes, rate = extents.layout.capacity_bytes, payloads.writes.link.rate
        self._unwritten = LinkQueue.of(min(4 * WIDEST_BYTES, capacity_bytes // 8, rate or capacity_bytes))

    async def write(self, slots: list[int], source: HostBuffers, origin: Origin, flow: Flow) -> Faults:
        keys, blocks = origin.chain.keys[origin.first : origin.first + len(slots)], self._extents.blocks
        descriptions = describe(origin, source.sizes, pick(blocks.tags.born_ns, slots), pick(blocks.tags.ttl_cs, slots))
        batch = AppendBatch(slots, keys, descriptions, origin.epoch)
        if origin.chain.shard is not None:
            self._extents.join_chunks(slots, Records.described(descriptions))
        async with self._unwritten.turn(sum(source.sizes), flow):
            faults = await (self._append_encrypted if self._cipher else self._append)(batch, source, origin, flow)
        blocks.counters.io_errors += sum(reason is Reason.IO_ERROR for reason in faults.values())
        return faults

    async def _append_encrypted(self, batch: AppendBatch, source: HostBuffers, origin: Origin, flow: Flow) -> Faults:
        assert self._cipher is not None and self.ciphertext is not None
        if (staged := await self.ciphertext.take(source.sizes, flow, read=False)) is None:
            return dict.fromkeys(range(len(batch.slots)), Reason.FULL)
        try:
            dest, encrypt = staged.buffers, self._cipher.encrypt
            arguments = batch.keys, source.runs, dest.runs, list(map(nonce_start, batch.descriptions))
            seals = await self._payloads.compute(encrypt, *arguments, over=dest, flow=flow)
            sealed = [bare[:-SEAL_BYTES] + seal for bare, seal in zip(batch.descriptions, seals, strict=True)]
            return await self._append(batch._replace(descriptions=sealed), dest, origin, flow)
        finally:
            self.ciphertext.give(staged)

    async def _append(self, batch: AppendBatch, source: HostBuffers, origin: Origin, flow: Flow) -> Faults:
        by_stream = self._sort(origin, self._extents.blocks.policy.reused(batch.slots))
        if len(by_stream) == 1:
            return await self._log.append(next(iter(by_stream)), batch, source, flow)
        faults: Faults = {}
        try:
            for stream, positions in by_stream.items():
                failed = await self._log.append(stream, batch.pick(positions), source.pick(positions), flow)
                faults |= {positions[position]: reason for position, reason in failed.items()}
        except BaseException:
            self._extents.unplace(batch.slots)
            raise
        return faults

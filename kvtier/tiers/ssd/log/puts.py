"""Writing newly put blocks: describing them, encoding them, and sorting them into streams."""

from collections.abc import Callable, Sequence

from kvtier.columns import pick
from kvtier.errors import Faults, Reason
from kvtier.keys import Contents, Origin
from kvtier.memory.buffers import HostBuffers
from kvtier.memory.relay import StagingBuffers
from kvtier.runtime.link_queue import LinkQueue
from kvtier.tiers.codec.batches import stored_part
from kvtier.tiers.ssd.format.records import Records, describe, nonce_starts, with_encoding
from kvtier.tiers.ssd.index.extents import ExtentMap
from kvtier.tiers.ssd.log.payloads import WIDEST_BYTES, SsdPayloads
from kvtier.tiers.ssd.log.writer import AppendBatch, LogWriter
from kvtier.transfer.flow import Flow

SortIntoStreams = Callable[[Origin, Sequence[bool]], dict[int, Sequence[int]]]
"""Given a batch's origin and which of its blocks have been reused, returns their positions by stream."""


class PutWriter:
    """Prepares each batch of a put for the log, and appends it."""

    def __init__(self, log: LogWriter, payloads: SsdPayloads, extents: ExtentMap, sort: SortIntoStreams) -> None:
        self._log, self._codec, self._extents, self._sort = log, payloads.codec, extents, sort
        # Blocks that have room and are not written yet keep their segments locked, so their bytes are bounded.
        capacity_bytes, rate = extents.layout.capacity_bytes, payloads.writes.link.rate
        self._unwritten = LinkQueue.of(min(4 * WIDEST_BYTES, capacity_bytes // 8, rate or capacity_bytes))

    def changes(self, contents: Contents) -> bool:
        """Whether blocks would be stored in another form than their own, and so need staging."""
        return self._codec.key is not None or self._packs(contents)

    async def write(self, slots: list[int], source: HostBuffers, origin: Origin, flow: Flow) -> Faults:
        """Blocks in `StagingBuffers` are encoded there. Any others are written in place, as they are."""
        keys, blocks = origin.chain.keys[origin.first : origin.first + len(slots)], self._extents.blocks
        descriptions = describe(origin, source.sizes, pick(blocks.tags.born_ns, slots), pick(blocks.tags.ttl_cs, slots))
        batch, contents = AppendBatch(slots, keys, descriptions, origin.epoch), origin.chain.contents
        if origin.chain.shard is not None:
            self._extents.join_chunks(slots, Records.described(descriptions))
        if isinstance(source, StagingBuffers):
            raw_bytes = contents.header_bytes if self._packs(contents) else None
            checksums, savings, seals = await self._codec.encode(
                keys, source, raw_bytes, flow, nonce_starts(descriptions)
            )
            batch = batch._replace(descriptions=with_encoding(descriptions, savings, seals), checksums=checksums)
            source = stored_part(source, savings)
        else:
            assert self._codec.key is None, "the tier stages what has to be encrypted"
        async with self._unwritten.turn(sum(source.sizes), flow):
            faults = await self._append(batch, source, origin, flow)
        blocks.counters.io_errors += sum(reason is Reason.IO_ERROR for reason in faults.values())
        return faults

    def _packs(self, contents: Contents) -> bool:
        """While a store is in format 1, a release that cannot unpack may have it open."""
        return self._extents.layout.version > 1 and self._codec.packs(contents)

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

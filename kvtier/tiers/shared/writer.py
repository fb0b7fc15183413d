"""Storing a batch of blocks on the server.

- A block's pieces are stored before its head, so a head never leads to pieces that are not there yet.
- Each put of a block names its pieces uniquely, so two nodes that race cannot mix their bytes.
- The purge log is read again after the write, and what a purge has covered meanwhile is deleted.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from kvtier.errors import Faults, Reason
from kvtier.index.tags import CENTISECOND_NS, shorter_life
from kvtier.keys import Key, Origin
from kvtier.runtime import clock
from kvtier.runtime.clock import AgeClock
from kvtier.tiers.codec.passes import SEAL_BYTES
from kvtier.tiers.shared.finder import HeadFinder
from kvtier.tiers.shared.format import MAX_KEY_TTL_MS, SALT_PREFIX_BYTES, Head, KeyNames, short_digests
from kvtier.tiers.shared.lookup_cache import LookupCache, StoredHead
from kvtier.tiers.shared.payloads import Outgoing, SharedPayloads
from kvtier.tiers.shared.purge.filter import PurgeFilter
from kvtier.tiers.shared.purge.log import ServerLog
from kvtier.tiers.shared.valkey.replies import Command, Refusal, Unavailable
from kvtier.tiers.shared.valkey.server import Server
from kvtier.transfer.flow import Flow


class _Block(NamedTuple):
    """One block of a batch, with its position in the batch and what is stored for it."""

    position: int
    key: Key
    found: StoredHead
    pieces: list[bytes]
    ttl_ms: int


class SharedWriter:
    """Writes blocks to the server, and records their heads in the lookup cache."""

    def __init__(
        self,
        server: Server,
        names: KeyNames,
        log: ServerLog,
        purge_filter: PurgeFilter,
        cache: LookupCache,
        finder: HeadFinder,
        payloads: SharedPayloads,
        ages: AgeClock,
    ) -> None:
        self._server, self._names, self._log, self._filter, self._cache = server, names, log, purge_filter, cache
        self._finder, self._payloads, self._ages = finder, payloads, ages

    async def write(self, slots: list[int], outgoing: Outgoing, origin: Origin, flow: Flow) -> Faults:
        """Write blocks, after this process has applied every rule of the purge log. Raises `Unavailable`."""
        blocks = self._describe(slots, outgoing, origin)
        salt, epoch, entry_checksum = self._log.window.position
        bodies, ttls_ms = [outgoing.bodies[block.position] for block in blocks], [block.ttl_ms for block in blocks]
        refused = await self._payloads.send([block.pieces for block in blocks], bodies, ttls_ms, flow)
        refusals = {blocks[at].position: refusal for at, refusal in refused.items()}
        current = await self._publish([block for block in blocks if block.position not in refusals], refusals)
        # A purge during the write may have scanned the server before these keys were there.
        await self._log.follow()
        tags = self._cache.tags
        keys = origin.chain.keys[origin.first : origin.first + len(slots)]
        purged = set(self._filter.purged_in_fleet({keys[at]: head for at, (_, head) in current.items()}))
        kept = {at: found for at, found in current.items() if tags.scope[slots[at]] and keys[at] not in purged}
        self._cache.record_heads([slots[position] for position in kept], list(kept.values()))
        self._cache.counters.saved_bytes += sum(head.size_bytes - head.stored_bytes for _, head in kept.values())
        is_same_log = self._log.window.has(epoch, entry_checksum, salt)
        faults = dict.fromkeys(range(len(slots)), Reason.PURGED if is_same_log else Reason.IO_ERROR)
        for position, refusal in refusals.items():
            self._server.warn_once(refusal)
            faults[position] = Reason.FULL if refusal is Refusal.FULL else Reason.IO_ERROR
        with suppress(Unavailable):
            lost = [block for block in blocks if kept.get(block.position) is not block.found]
            heads = [self._names.head(block.key) for block in lost if current.get(block.position) is block.found]
            await self._server.unlink(heads + [name for block in lost for name in block.pieces])
        return {position: reason for position, reason in faults.items() if position not in kept}

    def _describe(self, slots: list[int], outgoing: Outgoing, origin: Origin) -> list[_Block]:
        """Build the heads, leaving out the blocks that were purged or have expired since their put."""
        tags, blocks, now_ns = self._cache.tags, [], self._ages.now_ns()
        ahead_ns, nonce = now_ns - clock.wall_ns(), int.from_bytes(os.urandom(8))
        salt, epoch, entry_checksum = self._log.window.position
        bodies, (checksums, savings, seals) = outgoing
        for position, (slot, body, checksum, saving) in enumerate(zip(slots, bodies, checksums, savings, strict=True)):
            born_ns, ttl_cs = tags.born_ns[slot], shorter_life(tags.ttl_cs[slot], self._cache.life_cs)
            left_ms = (born_ns + ttl_cs * CENTISECOND_NS - now_ns) // 10**6 if ttl_cs else MAX_KEY_TTL_MS
            if tags.scope[slot] and left_ms > 0:
                key, parent = origin.chain.keys[origin.first + position], origin.chain.parent(origin.first + position)
                scope, root = tags.scope_at(slot), tags.root_at(slot)
                label = short_digests(scope, root), epoch, entry_checksum, nonce
                seal = seals[position * SEAL_BYTES : (position + 1) * SEAL_BYTES]
                payload = self._cache.size[slot], checksum, max(born_ns - ahead_ns, 0), ttl_cs, parent, seal
                head = Head._make((*label, *payload, scope, root, tags.depth[slot], salt[:SALT_PREFIX_BYTES], saving))
                raw = head.encode(key)
                pieces = self._names.pieces(key, raw, len(body))
                blocks.append(_Block(position, key, (raw, head), pieces, min(left_ms, MAX_KEY_TTL_MS)))
        return blocks

    async def _publish(self, blocks: list[_Block], refusals: dict[int, Refusal]) -> dict[int, StoredHead]:
        """Set the heads, and return the one that each key has now. An earlier head wins if its block is complete."""
        current: dict[int, StoredHead] = {}
        if taken := await self._set_heads(blocks, current, refusals, "NX"):
            theirs = await self._finder.find([block.key for block in taken], whole=True)
            for block in taken:
                if (found := theirs.get(block.key)) and found[1].size_bytes == block.found[1].size_bytes:
                    # A SET that was resent after its connection closed finds its own head.
                    current[block.position] = block.found if found[0] == block.found[0] else found
            await self._set_heads([block for block in taken if block.position not in current], current, refusals)
        return current

    async def _set_heads(
        self, blocks: Sequence[_Block], current: dict[int, StoredHead], refusals: dict[int, Refusal], *options: str
    ) -> list[_Block]:
        """Set heads, and add those that were set to `current`. Return the blocks whose keys had a head already."""
        commands: list[Command] = [
            ("SET", self._names.head(b.key), b.found[0], "PX", b.ttl_ms, *options) for b in blocks
        ]
        replies = await self._server.call("write", lambda client: client.run_on_blocks(commands)) if blocks else []
        for block, reply in zip(blocks, replies, strict=True):
            if isinstance(reply, Refusal):
                refusals[block.position] = reply
            elif reply:
                current[block.position] = block.found
        return [block for block, reply in zip(blocks, replies, strict=True) if not reply]

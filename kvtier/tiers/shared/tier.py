"""The shared tier behind the `Tier` protocol: looking up, reading and writing blocks on a Valkey server or cluster.

- Every lookup and every write also reads the fleet's purge log, and new purges are applied before its result counts.
- No block is read unless the purge log was read in the last `_LOG_FRESH_S`.
- An outage of the server is a miss or a dropped write, and never an exception.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, Self

from kvtier.errors import Faults, Reason
from kvtier.index.history import MissCause
from kvtier.keys import Key, Origin, digest
from kvtier.memory.buffers import Buffers, HostBuffers, zero
from kvtier.memory.staging import SMALL_SHARES, Staging
from kvtier.policy.tiering import Traits
from kvtier.runtime import clock
from kvtier.runtime.link_queue import LinkQueue
from kvtier.runtime.workers import run_alone
from kvtier.settings import Settings
from kvtier.settings.url import Address, parse_url
from kvtier.stored_sizes import stored_sizes
from kvtier.tiers.admission import PutInfo
from kvtier.tiers.base import Links, Purpose, Tier
from kvtier.tiers.context import TierContext, life_cs
from kvtier.tiers.secret import Secret
from kvtier.tiers.shared.admission import BacklogAdmission
from kvtier.tiers.shared.catalog import ServerCatalog
from kvtier.tiers.shared.finder import KEYS_AT_ONCE, HeadFinder
from kvtier.tiers.shared.format import Head, KeyNames
from kvtier.tiers.shared.lookup_cache import LookupCache
from kvtier.tiers.shared.payloads import SharedPayloads
from kvtier.tiers.shared.purge.eraser import ServerEraser
from kvtier.tiers.shared.purge.filter import PurgeFilter
from kvtier.tiers.shared.purge.log import ServerLog
from kvtier.tiers.shared.purge_log import LocalTiers, SharedPurgeLog
from kvtier.tiers.shared.valkey.replies import Unavailable
from kvtier.tiers.shared.valkey.server import Server
from kvtier.tiers.shared.writer import SharedWriter
from kvtier.transfer.flow import Flow

_BATCH_BYTES, _BATCH_S = 8 << 20, 0.25
_UNSENT_BYTES = 64 << 20
_RETRY_EVERY_S = 2.0
_LOG_FRESH_S = 1.5  # a little longer than between two polls
_MAX_LOOKUPS = 3
_REFRESH_TIMEOUT_S = 0.1
_TRUST_S = {Purpose.FIND: 0.0, Purpose.GET: 1.0, Purpose.PUT: 10.0}
"""For how long an earlier answer of the server will do."""


class SharedTier(Tier):
    """Blocks on a Valkey server or cluster. The server decides what stays, so `blocks` only caches its answers."""

    name = "shared"
    traits = Traits(persistent=True, remote=True)
    fills_staging = True
    blocks: LookupCache
    purge_log: SharedPurgeLog

    def __init__(self, context: TierContext, address: Address, secret: Secret | None) -> None:
        settings, ages = context.settings, context.ages
        assert settings.shared is not None
        self._stack, self._purger = context.stack, context.purger
        self._tasks, self._released, self._timeout_s = context.tasks, context.released, settings.transfer.timeout
        self.staging = Staging(SMALL_SHARES)
        local = LocalTiers(context.stack, fleet_id(settings))
        self._names = KeyNames(settings.shared.prefix)
        self.blocks = LookupCache(ages, life_cs(settings))
        self.server = Server(address, settings.shared.timeout, self._load_log, context.on_service_change)
        self.log = ServerLog(self.server, self._names.log, secret, local, self.blocks.forget_all)
        purge_filter = PurgeFilter(self.log, local)
        self.eraser = ServerEraser(self.server, self._names, self.log, purge_filter)
        names_key = secret.derive(b"shared names", settings.shared.prefix.encode()) if secret else None
        self.catalog = ServerCatalog(self.server, self.log, self._names, names_key, context.names)
        payloads_key = secret.derive(b"shared payloads", settings.shared.prefix.encode()) if secret else None
        self._payloads = SharedPayloads(self.server, context, payloads_key)
        self._finder = HeadFinder(self.server, self._names, self.log, purge_filter, self.blocks)
        self._writer = SharedWriter(
            self.server, self._names, self.log, purge_filter, self.blocks, self._finder, self._payloads, ages
        )
        self.links = Links(self._payloads.reads, self._payloads.writes)
        self.purge_log = SharedPurgeLog(self.log, self.eraser, local, context)
        rate = settings.transfer.shared_read_rate
        self.batch_bytes = min(_BATCH_BYTES, int(rate * _BATCH_S)) if rate else _BATCH_BYTES
        self._unsent = LinkQueue.of(_UNSENT_BYTES)
        self._jobs: dict[str, asyncio.Task[None]] = {}
        self._retry_s = 0.0
        self._log_read_s = 0.0  # when the latest read of the purge log was sent whose rules have been applied

    @classmethod
    async def open(cls, context: TierContext) -> Self:
        tier = cls(context, *await run_alone(credentials, context.settings))
        try:
            await tier.server.open()
        except BaseException:
            await tier.close(idle=True)
            raise
        return tier

    @property
    def in_service(self) -> bool:
        return self.server.in_service

    async def start(self) -> None:
        """Apply the purges that this node has missed, and store its place in their log before any block is put."""
        await self._purger.apply()
        if (recording := self.purge_log.record_in_store()) is not None:
            await asyncio.wait([recording], timeout=self._timeout_s)
        await self.flush()

    async def flush(self) -> bool:
        """Only names can be left to write, and losing those is no failure."""
        if (recording := self.catalog.record()) is not None:
            waits: list[asyncio.Future[None]] = [recording, self.server.lag]
            await asyncio.wait(waits, timeout=self._timeout_s, return_when=asyncio.FIRST_COMPLETED)
        return True

    def accepts(self, source: Buffers) -> bool:
        """A write copies what it sends, so it lets go of the caller's memory even if the server hangs."""
        return isinstance(source, HostBuffers)

    def admission(self, put: PutInfo) -> BacklogAdmission:
        return BacklogAdmission(self, self.name, put, self.server, self._released)

    async def look_up(self, keys: Sequence[Key], purpose: Purpose, timeout_s: float | None, *, linked: bool) -> None:
        """A call that can do something without the answer does not wait for a server that lags.

        A put asks for keys that local tiers have too. It always reads the purge log, so that its blocks are not taken
        for older than a purge.
        """
        if not self.in_service:
            return
        stack, loop, is_put = self._stack, asyncio.get_running_loop(), purpose is Purpose.PUT
        deadline_s = None if timeout_s is None else loop.time() + timeout_s

        def left_s(max_s: float | None = None) -> float | None:
            return max_s if deadline_s is None else max(min(deadline_s - loop.time(), max_s or float("inf")), 0)

        # Another process on this node may have stored the blocks.
        if purpose is Purpose.GET and stack.roles.drives and stack.lacking_above(self, keys):
            done, _ = await asyncio.wait([self._tasks.spawn(stack.refresh())], timeout=left_s(_REFRESH_TIMEOUT_S))
            _raise_errors(*done)
        for _ in range(_MAX_LOOKUPS):  # a purge that comes with the answer changes what there is to ask
            lacking = keys if is_put else stack.lacking_above(self, keys)
            unsure = self.blocks.unsure(lacking, _TRUST_S[purpose]) if lacking else []
            can_go_on = len(stack.all) > 1 if is_put else len(lacking) < len(keys)
            if not (unsure or is_put) or not self.in_service:
                return
            if can_go_on and self.server.lag.done():
                self._poll_server()
                return
            removals = self._purger.removals
            # A get finds out by reading whether a block's pieces are there, so it asks only for heads.
            asking = self._tasks.spawn(
                self._ask(unsure, whole=purpose is not Purpose.GET, until_miss=linked and not is_put)
            )
            try:
                waits = [asking, self.server.lag] if can_go_on else [asking]
                await asyncio.wait(waits, timeout=left_s(), return_when=asyncio.FIRST_COMPLETED)
            finally:
                was_late = asking.cancel()
            _raise_errors(asking)
            if was_late or self._purger.removals == removals:
                return

    async def _ask(self, keys: Sequence[Key], *, whole: bool, until_miss: bool) -> None:
        """Find out which of these keys the fleet holds. A purge that arrives with an answer ends the lookup."""
        keys, removals = list(dict.fromkeys(keys)), self._purger.removals
        with suppress(Unavailable):
            for start in range(0, len(keys) or 1, KEYS_AT_ONCE):
                sent_s = clock.now_s()
                found = await self._finder.find(asked := keys[start : start + KEYS_AT_ONCE], whole=whole)
                await self._purger.apply()
                self._log_read_s = max(self._log_read_s, sent_s)
                if self._purger.removals != removals:
                    return
                self.blocks.learn(asked, found, whole=whole)
                if until_miss and len(found) < len(asked):
                    return

    async def write(self, slots: list[int], source: Buffers, origin: Origin, flow: Flow) -> Faults:
        assert isinstance(source, HostBuffers)
        keys = origin.chain.keys[origin.first : origin.first + len(slots)]
        async with self._unsent.turn(sum(source.sizes), flow):
            outgoing = await self._payloads.encode(keys, source, origin.chain.contents, flow)
            await self._purger.apply()  # so that what is left of the batch is younger than every rule in the log
            try:
                faults = await self._writer.write(slots, outgoing, origin, flow)
            except Unavailable:
                faults = dict.fromkeys(range(len(slots)), Reason.IO_ERROR)
        self.blocks.counters.io_errors += sum(reason is Reason.IO_ERROR for reason in faults.values())
        return faults

    async def read(self, slots: list[int], dest: Buffers, flow: Flow) -> Faults:
        assert isinstance(dest, HostBuffers)
        blocks = self.blocks
        keys, found = list(map(blocks.table.key, slots)), [blocks.heads[slot] for slot in slots]
        names = list(map(self._names.pieces, keys, found, stored_sizes(dest.sizes, list(map(Head.saving_in, found)))))
        try:
            # In a cluster, blocks may be readable while the log's primary hangs.
            if clock.now_s() - self._log_read_s > _LOG_FRESH_S:
                await self._read_log()
            faults = await self._payloads.fetch(keys, found, names, dest, flow)
        except Unavailable:
            faults = dict.fromkeys(range(len(slots)), Reason.MISS)
        else:
            faulty = [position for position in faults if blocks.tags.scope[slots[position]]]
            damaged = [position for position in faulty if faults[position] is Reason.DAMAGED]
            blocks.counters.damaged += len(damaged)
            self.remove([slots[position] for position in damaged], MissCause.DAMAGED)
            self.remove([slots[position] for position in faulty if faults[position] is Reason.MISS], MissCause.EVICTED)
            # A damaged block is deleted, since every put would otherwise take it for stored.
            with suppress(Unavailable):
                await self.server.unlink([name for at in damaged for name in (self._names.head(keys[at]), *names[at])])
        for position in faults:
            zero(dest.runs[position])
        return faults

    async def scrub(self) -> bool:
        for buffers in self._payloads.buffers:
            buffers.scrub()
        return True

    def tick(self) -> None:
        self._poll_server()
        self.purge_log.record_in_store()
        self.catalog.record()

    def _poll_server(self) -> None:
        """Read the purge log, which also shows whether a server that lagged still does."""
        for buffers in self._payloads.buffers:
            buffers.tick()
        if self.in_service:
            self._start("poll", self._poll)
            if self.eraser.has_pending and clock.now_s() >= self._retry_s:
                self._retry_s = clock.now_s() + _RETRY_EVERY_S
                self._start("retry", self.eraser.retry_pending)

    async def close(self, *, idle: bool) -> None:
        await self.server.close()
        for buffers in self._payloads.buffers:
            buffers.close()

    def stats(self) -> dict[str, Any]:
        server = self.server
        return {
            "capacity_bytes": None,
            "used_bytes": None,
            "servers": str(server.address),
            "cluster": server.client.is_cluster if server.client else None,
            "encrypted": self._payloads.codec.key is not None,
            "why_not_packed": self._payloads.codec.compression.why_not_packed,
            "in_service": server.in_service,
            "outages": server.outages,
            "primaries_down": len(server.primaries_down),
            "requests": server.requests,
            "failed_erasures": self.eraser.failures,
        }

    def _start(self, name: str, job: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if name not in self._jobs or self._jobs[name].done():
            self._jobs[name] = self.server.tasks.spawn(job())

    async def _load_log(self) -> None:
        await self.log.load()

    async def _poll(self) -> None:
        with suppress(Unavailable):
            await self._read_log()

    async def _read_log(self) -> None:
        sent_s = clock.now_s()
        await self.log.follow()
        await self._purger.apply()
        self._log_read_s = max(self._log_read_s, sent_s)


def _raise_errors(*tasks: asyncio.Task[Any]) -> None:
    for task in tasks:
        if task.done() and not task.cancelled():
            task.result()


def fleet_id(settings: Settings) -> bytes:
    """Return the name under which a store keeps its position in this fleet's purge log: by prefix, then servers."""
    assert settings.shared is not None
    address = parse_url(settings.shared.url.get_secret_value())
    servers = digest({"servers": str(address), "database": address.database})
    return digest({"prefix": settings.shared.prefix})[:4] + servers[:4]


def credentials(settings: Settings) -> tuple[Address, Secret | None]:
    """Return the address and the key. This blocks.

    Without a key of its own, the tier uses the SSD's, so the blocks of an encrypted store are never sent in the clear.
    """
    assert settings.shared is not None
    address = parse_url(settings.shared.url.get_secret_value())
    return address, Secret.find(settings.shared) or (Secret.find(settings.ssd) if settings.ssd else None)

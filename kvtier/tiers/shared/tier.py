"""The shared tier behind the Tier protocol: asking the fleet, and reading and writing its blocks."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, Protocol, Self

from kvtier.errors import Faults, Reason
from kvtier.index.history import MissCause
from kvtier.index.reservations import Reservations
from kvtier.keys import Key, Origin, digest
from kvtier.memory.buffers import Buffers, HostBuffers, zero
from kvtier.policy.purge.coverage import evict
from kvtier.runtime import clock
from kvtier.runtime.clock import AgeClock
from kvtier.runtime.link_queue import LinkQueue
from kvtier.runtime.workers import Workers, run_alone
from kvtier.settings import Settings
from kvtier.settings.url import Address, parse_url
from kvtier.tiers.base import life_cs
from kvtier.tiers.secret import Secret
from kvtier.tiers.shared.finder import KEYS_AT_ONCE, Finder
from kvtier.tiers.shared.format import Names
from kvtier.tiers.shared.lookup_cache import LookupCache
from kvtier.tiers.shared.payloads import SharedPayloads
from kvtier.tiers.shared.purge.eraser import ServerEraser
from kvtier.tiers.shared.purge.filter import Local, PurgeFilter
from kvtier.tiers.shared.purge.log import LocalState, ServerLog
from kvtier.tiers.shared.valkey.replies import Unavailable
from kvtier.tiers.shared.valkey.server import Server
from kvtier.tiers.shared.writer import Writer
from kvtier.transfer.flow import Flow

_BATCH_BYTES, _BATCH_S = 8 << 20, 0.25
_UNSENT_BYTES = 64 << 20
_SETTLE_EVERY_S = 2.0
_LOG_FRESH_S = 1.5  # a little longer than between two polls


class Purges(Protocol):
    """The engine's, which carries out what the log tells."""

    waves: int

    async def apply(self) -> None: ...


class Host(LocalState, Local, Protocol):
    """This process's other tiers."""


class SharedTier:
    name = "shared"
    durable = True
    reservations: Reservations | None = None

    def __init__(
        self,
        settings: Settings,
        address: Address,
        secret: Secret | None,
        cpu: Workers,
        ages: AgeClock,
        purges: Purges,
        host: Host,
    ) -> None:
        assert settings.shared is not None
        self._purges, self.fleet_id = purges, fleet_id(settings)
        self._names, self._cipher = Names(settings.shared.prefix), None
        if secret is not None:
            from kvtier.tiers.cipher import Cipher

            self._cipher = Cipher(secret.derive(b"shared payloads", settings.shared.prefix.encode()))
        self.blocks = LookupCache(ages, life_cs(settings))
        self.server = Server(address, settings.shared.timeout, lambda: self.log.load())
        self.log: ServerLog = ServerLog(self.server, self._names.log, secret, host, self.blocks.forget_all)
        screen = PurgeFilter(self.log, host)
        self.eraser = ServerEraser(self.server, self._names, self.log, screen)
        self._payloads = SharedPayloads(self.server, cpu, settings.transfer, self._cipher)
        self._finder = Finder(self.server, self._names, self.log, screen, self.blocks)
        self._writer = Writer(self._finder, self._payloads, ages)
        self.queues = {"shared_read": self._payloads.reads, "shared_write": self._payloads.writes}
        rate = settings.transfer.shared_read_rate
        self.batch_bytes = min(_BATCH_BYTES, int(rate * _BATCH_S)) if rate else _BATCH_BYTES
        self._unsent = LinkQueue.of(_UNSENT_BYTES)
        self._chores: dict[str, asyncio.Task[None]] = {}
        self._settle_s = 0.0
        self._log_read_s = 0.0  # when the latest read of the purge log that has been obeyed was sent

    @classmethod
    async def open(cls, settings: Settings, cpu: Workers, ages: AgeClock, purges: Purges, host: Host) -> Self:
        address, secret = await run_alone(credentials, settings)
        tier = cls(settings, address, secret, cpu, ages, purges, host)
        try:
            await tier.server.open()
        except BaseException:
            await tier.close(idle=True)
            raise
        return tier

    @property
    def in_service(self) -> bool:
        return self.server.in_service

    @property
    def losses(self) -> int:
        return sum(self.blocks.counters.dropped_writes.values())

    def memory(self, slots: list[int]) -> None:
        """The server's is not ours."""

    async def ask(self, keys: Sequence[Key], *, whole: bool, until_miss: bool) -> None:
        """Learn which of these keys the fleet holds, and of any purge, which ends the asking."""
        keys, waves = list(dict.fromkeys(keys)), self._purges.waves
        with suppress(Unavailable):
            for start in range(0, len(keys) or 1, KEYS_AT_ONCE):
                sent_s = clock.now_s()
                found = await self._finder.find(asked := keys[start : start + KEYS_AT_ONCE], whole=whole)
                await self._purges.apply()
                self._log_read_s = max(self._log_read_s, sent_s)
                if self._purges.waves != waves:
                    return
                self.blocks.learn(asked, found, whole=whole)
                if until_miss and len(found) < len(asked):
                    return

    async def write(self, slots: list[int], source: Buffers, origin: Origin, flow: Flow) -> Faults:
        assert isinstance(source, HostBuffers)
        keys = origin.chain.keys[origin.first : origin.first + len(slots)]
        async with self._unsent.turn(sum(source.sizes), flow):
            packed = await self._payloads.pack(keys, source, flow)
            await self._purges.apply()  # so that what is left of the batch is younger than every rule in the log
            try:
                faults = await self._writer.write(slots, packed, origin, flow)
            except Unavailable:
                faults = dict.fromkeys(range(len(slots)), Reason.IO_ERROR)
        self.blocks.counters.io_errors += sum(reason is Reason.IO_ERROR for reason in faults.values())
        return faults

    async def read(self, slots: list[int], dest: Buffers, flow: Flow) -> Faults:
        assert isinstance(dest, HostBuffers)
        blocks = self.blocks
        keys, found = list(map(blocks.table.key, slots)), [blocks.heads[slot] for slot in slots]
        names = list(map(self._names.pieces, keys, found, dest.sizes))
        try:
            if clock.now_s() - self._log_read_s > _LOG_FRESH_S:  # other primaries answer while the log's one hangs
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
            # Or every put would take it for stored.
            with suppress(Unavailable):
                await self.server.unlink([name for at in damaged for name in (self._names.head(keys[at]), *names[at])])
        for position in faults:
            zero(dest.runs[position])
        return faults

    def remove(self, slots: list[int], cause: MissCause) -> None:
        evict(self.blocks, slots, cause)

    async def scrub(self) -> bool:
        self._payloads.copies.scrub()
        return True

    def unchecked(self, slots: list[int]) -> list[int]:
        """A head is set only once its pieces are there."""
        return []

    async def refresh(self) -> bool:
        """A fleet's news is too much to follow. It is asked for keys."""
        return False

    async def flush(self) -> bool:
        """How durable a write is, is for the server's own settings to say."""
        return True

    def tick(self) -> None:
        """Call it every second or so, and to learn whether a server that lags still does."""
        self._payloads.copies.tick()
        if self.in_service:
            self._start("poll", self._poll)
            if self.eraser.has_arrears and clock.now_s() >= self._settle_s:
                self._settle_s = clock.now_s() + _SETTLE_EVERY_S
                self._start("settle", self.eraser.settle)

    async def close(self, *, idle: bool) -> None:
        await self.server.close()
        self._payloads.copies.close()

    def stats(self) -> dict[str, Any]:
        server = self.server
        return {
            "capacity_bytes": None,
            "used_bytes": None,
            "servers": str(server.address),
            "cluster": server.client.is_cluster if server.client else None,
            "encrypted": self._cipher is not None,
            "in_service": server.in_service,
            "outages": server.outages,
            "primaries_down": len(server.primaries_down),
            "requests": server.requests,
            "failed_erasures": self.eraser.failures,
        }

    def _start(self, name: str, chore: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if name not in self._chores or self._chores[name].done():
            self._chores[name] = self.server.tasks.spawn(chore())

    async def _poll(self) -> None:
        with suppress(Unavailable):
            await self._read_log()

    async def _read_log(self) -> None:
        sent_s = clock.now_s()
        await self.log.follow()
        await self._purges.apply()
        self._log_read_s = max(self._log_read_s, sent_s)


def fleet_id(settings: Settings) -> bytes:
    """Return the name under which a store keeps its position in this fleet's purge log: by prefix, then servers."""
    assert settings.shared is not None
    address = parse_url(settings.shared.url.get_secret_value())
    servers = digest({"servers": str(address), "database": address.database})
    return digest({"prefix": settings.shared.prefix})[:4] + servers[:4]


def credentials(settings: Settings) -> tuple[Address, Secret | None]:
    """This blocks. The SSD's key stands in, so that to encrypt a store never leaves its blocks readable here."""
    assert settings.shared is not None
    address = parse_url(settings.shared.url.get_secret_value())
    return address, Secret.find(settings.shared) or (Secret.find(settings.ssd) if settings.ssd else None)

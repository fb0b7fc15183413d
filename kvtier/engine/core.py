"""The engine's life: opening the tiers, running calls on them, flushing and closing."""

import asyncio
import logging
import os
from collections.abc import Collection, Coroutine, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from kvtier.devices.arena import Arena, Register
from kvtier.devices.workers import run_alone
from kvtier.engine.call import Call, Order, Outcome
from kvtier.engine.footprint import Footprint
from kvtier.engine.get import Get
from kvtier.engine.parts import Parts
from kvtier.engine.put import Hints, Put
from kvtier.errors import KVTierError, Reason
from kvtier.keys import Key
from kvtier.settings import Settings
from kvtier.tiers.base import Tier
from kvtier.tiers.host import HostTier
from kvtier.tiers.ssd.tier import SsdTier

_STOP_PATIENCE_S = 1.0

log = logging.getLogger("kvtier")


class Engine:
    """Belongs to the event loop that opens it. `check`, `lookup` and `stats` are for any thread."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.parts = Parts(settings)
        self.hbm_device: Any = None
        """The HBM tier's `torch.device`."""
        self._pid = os.getpid()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._opening: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._open = False
        self._calls: dict[Call, asyncio.Future[None]] = {}
        self._ssd: SsdTier | None = None
        self._unpinned: list[Arena] = []
        self._drops_flushed = 0

    def open(self, register: Register | None = None) -> Coroutine[Any, Any, None]:
        """`hbm.device = "cuda"` means the current device of the thread that calls this."""
        if self.settings.hbm is not None and self._opening is None:
            from kvtier.devices import gpu, pool

            self.hbm_device = pool.resolve_device(self.settings.hbm.device)
            if streams := gpu.gpu_for(self.hbm_device):
                register = streams.register
        return self._open_once(register)

    def check(self) -> None:
        if self._pid != os.getpid():
            raise KVTierError("This cache was made before a fork. Open one in each process.")
        if self._closing is not None:
            raise KVTierError("The cache is closed.")
        if not self._open:
            raise KVTierError("The cache is not open. Use it in `async with`, or `await cache.open()` first.")

    def lookup(self, keys: Sequence[Key]) -> int:
        self.check()
        return self.parts.held_until(keys)

    async def find(self, keys: Sequence[Key], timeout_s: float | None, first: int = 0) -> int:
        """Return the position of the first key, from `first` on, that is not held."""
        self._check_loop()
        if self.parts.held_until(keys, first) < len(keys):
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await self.parts.refresh()
        return self.parts.held_until(keys, first)

    async def put(self, order: Order, hints: Hints) -> Outcome:
        self._check_loop()
        return await self._run(Put(self.parts, order, hints), 0)

    async def get(self, order: Order, beyond: Reason | None = None) -> Outcome:
        """`beyond` is why the order's chain is shorter than the caller's was."""
        self._check_loop()
        return await self._run(Get(self.parts, order, beyond), order.first)

    def pin_for_gpu(self, register: Register) -> None:
        """Start registering host memory with a GPU's driver, once. Copies work meanwhile, more slowly."""
        self._check_loop()
        arenas, self._unpinned = self._unpinned, []
        if arenas:
            self.parts.tasks.spawn(_register(arenas, register))

    async def flush(self) -> bool:
        self._check_loop()
        return await self._flush()

    async def close(self) -> None:
        if self._pid != os.getpid() or (self._closing is not None and self._closing.done()):
            return
        self._bind()
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    def stats(self) -> dict[str, Any]:
        parts, ssd = self.parts, self._ssd
        links = parts.copier.stats() | {"staging": parts.staging.gate.stats()}
        return {
            "io": ssd.access.io if ssd else None,
            "tiers": {tier.name: _tier_stats(tier) for tier in parts.tiers},
            "put": asdict(parts.puts),
            "get": asdict(parts.gets),
            "links": links | (ssd.link_stats() if ssd else {}),
            "memory": asdict(Footprint.of(self.settings)),
        }

    def _bind(self) -> None:
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise KVTierError(
                "The cache belongs to the event loop that opened it. For other threads, use its Blocking twin."
            )

    def _check_loop(self) -> None:
        self.check()
        self._bind()

    async def _open_once(self, register: Register | None) -> None:
        if self._closing is not None:
            raise KVTierError("The cache is closed, and cannot be opened again. Make a new one.")
        self._bind()
        self._opening = self._opening or asyncio.create_task(self._open_tiers(register))
        try:
            await self._opening
        except BaseException:
            await self.close()
            raise

    async def _open_tiers(self, register: Register | None) -> None:
        settings, parts = self.settings, self.parts
        if settings.hbm is not None:
            from kvtier.tiers.hbm import HbmTier

            capacity_bytes = settings.hbm.capacity
            parts.tiers.append(await HbmTier.open(capacity_bytes, self.hbm_device, settings.eviction, parts.copier))
        if settings.host is not None:
            parts.tiers.append(host := await HostTier.open(settings.host, settings.eviction, parts.copier))
            self._unpinned.append(host.arena)
        if settings.ssd is not None:
            self._ssd = await SsdTier.open(settings, parts.copier.cpu)
            parts.tiers.append(self._ssd)
            self._unpinned.append(parts.staging.arena)
        if register is not None:
            arenas, self._unpinned = self._unpinned, []
            await _register(arenas, register)
        self._open = True
        log.info("Opened %s: %s.", ", ".join(tier.name for tier in parts.tiers), Footprint.of(settings))

    async def _run(self, call: Call, position: int) -> Outcome:
        self._calls[call] = asyncio.get_running_loop().create_future()
        try:
            return await call.run(position)
        finally:
            self._calls.pop(call).set_result(None)

    async def _flush(self) -> bool:
        if self._ssd is None:
            return await self._drain(self.parts.writing)
        if not await self._drain(self.parts.writing):
            return False
        drops, drops_before = self._ssd.blocks.counters.dropped_writes, self._drops_flushed
        syncing = self.parts.tasks.spawn(self._ssd.flush())
        if not await self._drain([syncing]) or syncing.cancelled():
            return False
        self._drops_flushed = max(drops, self._drops_flushed)
        return syncing.result() and drops == drops_before

    async def _drain(self, work: Collection[asyncio.Future[Any]]) -> bool:
        """Wait for work that is under way now, for as long as some of it ends in every `transfer.timeout`."""
        left = set(work)
        while left:
            done, left = await asyncio.wait(left, timeout=self.settings.transfer.timeout)
            if not done:
                return False
        return True

    async def _close(self) -> None:
        parts = self.parts
        if self._opening is not None and self._opening.cancel():
            await asyncio.wait([self._opening], timeout=_STOP_PATIENCE_S)
        try:
            if self._calls:
                await asyncio.wait(self._calls.values(), timeout=self.settings.transfer.timeout)
            for call in self._calls:
                call.expire(Reason.CLOSED)
            if self._open and not await self._flush():
                log.warning("The cache is closing, and some recent blocks did not reach the store.")
        finally:
            idle = await parts.tasks.stop(_STOP_PATIENCE_S)
            for tier in reversed(parts.tiers):
                await tier.close(idle=idle)
            parts.copier.close(wait=idle)
            if idle:
                await run_alone(parts.staging.arena.close)


async def _register(arenas: list[Arena], register: Register) -> None:
    for arena in arenas:
        await run_alone(arena.register, register)


def _tier_stats(tier: Tier) -> dict[str, Any]:
    blocks = tier.blocks
    return {
        "capacity_bytes": blocks.capacity_bytes,
        "used_bytes": blocks.used_bytes,
        "blocks": blocks.stored_count,
        "pins": blocks.pin_count,
        **asdict(blocks.counters),
        "eviction": blocks.policy.stats(),
        **tier.stats(),
    }

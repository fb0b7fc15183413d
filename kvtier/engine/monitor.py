"""The timers of an open cache: background work, the saturation of its links, and the host's memory."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any

from kvtier import machine
from kvtier.memory.copier import Copier
from kvtier.policy import pressure
from kvtier.runtime import clock
from kvtier.runtime.waiting import Tasks
from kvtier.runtime.workers import run_alone
from kvtier.settings import OverloadSettings
from kvtier.tiers.stack import TierStack, link_queues
from kvtier.transfer.overload import LEVELS, OverloadController, OverloadLevel

MEMORY_PERIOD_S = 5.0
TICK_PERIOD_S = 1.0

_SAMPLES_PER_PERIOD = 4
_MIN_SAMPLE_S, _MAX_SAMPLE_S = 0.01, 1.0

log = logging.getLogger("kvtier")


class Monitor:
    """Runs a cache's periodic checks. It uses timers, so a cache that is never closed leaves no task pending."""

    def __init__(
        self,
        overload: OverloadSettings,
        tiers: TierStack,
        copier: Copier,
        tasks: Tasks,
        ticks: Sequence[Callable[[], None]],
        on_overload: Callable[[OverloadLevel], None],
    ) -> None:
        """Each of `ticks` is called every second, before the tiers' own. `on_overload` gets each new level."""
        self._tiers, self._copier, self._tasks, self._ticks, self._on_overload = (
            tiers,
            copier,
            tasks,
            ticks,
            on_overload,
        )
        self._controller = OverloadController(
            overload.enter_share, overload.enter_after, overload.recover_share, overload.recover_after
        )
        period_s = min(overload.enter_after, overload.recover_after) / _SAMPLES_PER_PERIOD
        self._sample_s = min(max(period_s, _MIN_SAMPLE_S), _MAX_SAMPLE_S)
        self._sampled_s = clock.now_s()
        self._waited_s: dict[str, float] = {}
        self._readings: dict[str, float] = {}
        self._alarms: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}

    async def start(self) -> None:
        await self._check_memory()
        self._sampled_s = clock.now_s()
        self._check_links()
        self._tick()

    def stop(self) -> None:
        for timer in self._timers.values():
            timer.cancel()

    def stats(self) -> dict[str, Any]:
        return {
            "overload": {"level": self._controller.level, "steps": self._controller.steps.copy()},
            "memory_pressure": {"alarms": sorted(self._alarms), "readings": self._readings},
        }

    def _tick(self) -> None:
        self._timers["tick"] = asyncio.get_running_loop().call_later(TICK_PERIOD_S, self._tick)
        for tick in (*self._ticks, *(tier.tick for tier in self._tiers)):
            try:
                tick()
            except Exception:
                log.exception("Some upkeep failed. It will be tried again.")

    def _check_links(self) -> None:
        self._timers["links"] = asyncio.get_running_loop().call_later(self._sample_s, self._check_links)
        # Remote tiers are left out: to admit fewer requests would not help a slow server, and would cost local hits.
        queues = self._copier.queues | link_queues(self._tiers.roles.local)
        now_s = clock.now_s()
        waited_s = {name: queue.link.meter.waited_s(now_s) for name, queue in queues.items()}
        elapsed_s = now_s - self._sampled_s
        shares = {name: (waited_s[name] - before_s) / elapsed_s for name, before_s in self._waited_s.items()}
        self._sampled_s, self._waited_s = now_s, waited_s
        if shares and (change := self._controller.observe(max(shares.values()), elapsed_s)):
            level = LEVELS[self._controller.level]
            for queue in queues.values():
                queue.link.throttled = level.throttled
            self._on_overload(level)
            why = f"{max(shares, key=shares.__getitem__)} stays saturated" if change > 0 else "The links have recovered"
            log.warning("%s. Overload level %d: %s.", why, self._controller.level, level.description)

    async def _check_memory(self) -> None:
        self._readings = await run_alone(machine.memory_readings)
        before, self._alarms = self._alarms, pressure.alarms(self._readings, self._alarms)
        for name in sorted(self._alarms - before):
            words = pressure.ALARMS[name].words.format(self._readings[name])
            log.warning("Memory is short: %s. kvtier's tiers keep their size; consider a lower host.capacity.", words)
        if before and not self._alarms:
            log.warning("Memory is no longer short.")
        self._timers["memory"] = asyncio.get_running_loop().call_later(
            MEMORY_PERIOD_S, lambda: self._tasks.spawn(self._check_memory())
        )

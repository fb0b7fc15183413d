"""What an open cache keeps an eye on: saturated links, the host's memory, and what has to go."""

import asyncio
import logging
from typing import Any

from kvtier.engine.parts import Parts
from kvtier.engine.requests.manager import RequestManager
from kvtier.policy import pressure
from kvtier.runtime import clock, machine
from kvtier.runtime.workers import run_alone
from kvtier.transfer.overload import LEVELS, OverloadController

MEMORY_PERIOD_S = 5.0
UPKEEP_PERIOD_S = 1.0

_LOOKS_PER_PERIOD = 4
_LONGEST_LOOK_S, _SHORTEST_LOOK_S = 1.0, 0.01

log = logging.getLogger("kvtier")


class Monitor:
    """Timers, not tasks, so that a cache which is never closed leaves nothing pending."""

    def __init__(self, parts: Parts, requests: RequestManager) -> None:
        overload = parts.settings.overload
        self._parts, self._requests = parts, requests
        self._controller = OverloadController(
            overload.enter_share, overload.enter_after, overload.recover_share, overload.recover_after
        )
        period_s = min(overload.enter_after, overload.recover_after) / _LOOKS_PER_PERIOD
        self._look_s = min(max(period_s, _SHORTEST_LOOK_S), _LONGEST_LOOK_S)
        self._looked_s = clock.now_s()
        self._waited_s: dict[str, float] = {}
        self._readings: dict[str, float] = {}
        self._alarms: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}

    async def start(self) -> None:
        await self._look_at_memory()
        self._looked_s = clock.now_s()
        self._look_at_links()
        self._keep_up()

    def stop(self) -> None:
        for timer in self._timers.values():
            timer.cancel()

    def stats(self) -> dict[str, Any]:
        return {
            "overload": {"level": self._controller.level, "steps": self._controller.steps.copy()},
            "memory_pressure": {"alarms": sorted(self._alarms), "readings": self._readings},
        }

    def _keep_up(self) -> None:
        self._timers["upkeep"] = asyncio.get_running_loop().call_later(UPKEEP_PERIOD_S, self._keep_up)
        for tick in self._parts.chores:
            try:
                tick()
            except Exception:
                log.exception("Some upkeep failed. It will be tried again.")

    def _look_at_links(self) -> None:
        self._timers["links"] = asyncio.get_running_loop().call_later(self._look_s, self._look_at_links)
        # To admit fewer requests would not help a slow server, and would cost the local hits.
        queues = {name: queue for name, queue in self._parts.queues.items() if not name.startswith("shared")}
        now_s = clock.now_s()
        waited_s = {name: queue.link.meter.waited_s(now_s) for name, queue in queues.items()}
        elapsed_s = now_s - self._looked_s
        shares = {name: (waited_s[name] - before_s) / elapsed_s for name, before_s in self._waited_s.items()}
        self._looked_s, self._waited_s = now_s, waited_s
        if shares and (change := self._controller.observe(max(shares.values()), elapsed_s)):
            level = LEVELS[self._controller.level]
            for queue in queues.values():
                queue.link.lean = level.lean
            self._requests.hold_back(level)
            why = f"{max(shares, key=shares.__getitem__)} stays saturated" if change > 0 else "The links have recovered"
            log.warning("%s. Overload level %d: %s.", why, self._controller.level, level.description)

    async def _look_at_memory(self) -> None:
        self._readings = await run_alone(machine.memory_readings)
        before, self._alarms = self._alarms, pressure.alarms(self._readings, self._alarms)
        for name in sorted(self._alarms - before):
            words = pressure.ALARMS[name].words.format(self._readings[name])
            log.warning("Memory is short: %s. kvtier's tiers keep their size; consider a lower host.capacity.", words)
        if before and not self._alarms:
            log.warning("Memory is no longer short.")
        self._timers["memory"] = asyncio.get_running_loop().call_later(
            MEMORY_PERIOD_S, lambda: self._parts.tasks.spawn(self._look_at_memory())
        )

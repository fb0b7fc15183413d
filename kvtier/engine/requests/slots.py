"""Giving requests their slots. Long and short ones queue apart, so a short one never waits behind a long one.

Unless `long_context.slots` is set there is no limit, and every request has its slot at once.
"""

import asyncio
from typing import Any

from kvtier.engine.requests.context import Ready, Visit
from kvtier.errors import KVTierError, Overloaded
from kvtier.policy.slots import Slots
from kvtier.runtime import clock
from kvtier.settings import LongContextSettings
from kvtier.transfer.overload import Rung

_LEAST_SHORT_SLOTS = 4


class Admission:
    def __init__(self, settings: LongContextSettings) -> None:
        self._settings = settings
        self._long: Slots[Visit] = Slots(settings.slots)
        self._short: Slots[Visit] = Slots(None)
        self._names = {self._short: "short", self._long: "long"}
        self._totals = {slots: {"granted": 0, "timeouts": 0, "wait_s": 0.0} for slots in self._names}

    def ask(self, visit: Visit) -> None:
        """Join the back of the queue, giving up any slot that the request has."""
        self._vacate(visit)
        if visit.ready.done():
            visit.ready = Ready(asyncio.get_running_loop())
        visit.slots, visit.asked_s = self._long if visit.long else self._short, clock.now_s()
        visit.slots.ask(visit)
        self._grant(visit.slots)
        if not visit.ready.done() and visit.timeout_s is not None:
            visit.timer = asyncio.get_running_loop().call_later(visit.timeout_s, self._time_out, visit, visit.slots)

    def leave(self, visit: Visit, why: str) -> None:
        self._vacate(visit)
        if not visit.ready.done():
            visit.ready.set_exception(KVTierError(why))

    def hold_back(self, rung: Rung) -> None:
        if self._settings.slots is None:
            return
        self._long.limit = max(self._settings.slots // 2, 1) if rung.fewer_long else self._settings.slots
        halved = self._short.limit or max(len(self._short.holders) // 2, _LEAST_SHORT_SLOTS)
        self._short.limit = halved if rung.fewer_short else None
        for slots in self._names:
            self._grant(slots)

    def stats(self) -> dict[str, Any]:
        return {
            name: {"limit": slots.limit, "in_use": len(slots.holders), "queued": len(slots.queue)} | self._totals[slots]
            for slots, name in self._names.items()
        }

    def _vacate(self, visit: Visit) -> None:
        _stop_timer(visit)
        if (slots := visit.slots) is not None:
            visit.slots = None
            slots.leave(visit)
            self._grant(slots)

    def _grant(self, slots: Slots[Visit]) -> None:
        for visit in slots.next_batch():
            _stop_timer(visit)
            self._totals[slots]["granted"] += 1
            self._totals[slots]["wait_s"] += clock.now_s() - visit.asked_s
            visit.ready.set_result(None)

    def _time_out(self, visit: Visit, slots: Slots[Visit]) -> None:
        self._vacate(visit)
        self._totals[slots]["timeouts"] += 1
        if visit.prefetch is not None:
            visit.prefetch.cancel()
        advice = "Retry later, or raise long_context.slots or long_context.timeout."
        if slots.limit != self._settings.slots or not visit.long:
            advice = "The cache is admitting fewer requests, because a link is saturated. Retry later."
        visit.ready.set_exception(
            Overloaded(
                f"No slot for a {self._names[slots]} request came within {visit.timeout_s:g} s: "
                f"{len(slots.holders)} are in use, and {len(slots.queue)} more requests wait. {advice}"
            )
        )


def _stop_timer(visit: Visit) -> None:
    if visit.timer is not None:
        visit.timer.cancel()
        visit.timer = None

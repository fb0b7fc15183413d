"""Giving requests their slots. Long and short ones queue apart, so a short one never waits behind a long one.

Unless `long_context.slots` is set there is no limit, and every request has its slot at once.
"""

import asyncio
from typing import Any

from kvtier.engine.requests.context import Ready, RequestContext
from kvtier.errors import KVTierError, Overloaded
from kvtier.policy.slots import Slots
from kvtier.runtime import clock
from kvtier.settings import LongContextSettings
from kvtier.transfer.overload import OverloadLevel

_MIN_SHORT_SLOTS = 4


class RequestSlots:
    """The two queues for slots, with their timeouts and totals."""

    def __init__(self, settings: LongContextSettings) -> None:
        self._settings = settings
        self._long: Slots[RequestContext] = Slots(settings.slots)
        self._short: Slots[RequestContext] = Slots(None)
        self._names = {self._short: "short", self._long: "long"}
        self._totals = {slots: {"granted": 0, "timeouts": 0, "wait_s": 0.0} for slots in self._names}

    def ask(self, request: RequestContext) -> None:
        """Join the back of the queue, giving up any slot that the request has."""
        self._vacate(request)
        if request.ready.done():
            request.ready = Ready(asyncio.get_running_loop())
        request.slots, request.asked_s = self._long if request.long else self._short, clock.now_s()
        request.slots.ask(request)
        self._grant(request.slots)
        if not request.ready.done() and request.timeout_s is not None:
            request.timer = asyncio.get_running_loop().call_later(
                request.timeout_s, self._time_out, request, request.slots
            )

    def leave(self, request: RequestContext, why: str) -> None:
        self._vacate(request)
        if not request.ready.done():
            request.ready.set_exception(KVTierError(why))

    def hold_back(self, level: OverloadLevel) -> None:
        if self._settings.slots is None:
            return
        self._long.limit = max(self._settings.slots // 2, 1) if level.fewer_long else self._settings.slots
        halved = self._short.limit or max(len(self._short.holders) // 2, _MIN_SHORT_SLOTS)
        self._short.limit = halved if level.fewer_short else None
        for slots in self._names:
            self._grant(slots)

    def stats(self) -> dict[str, Any]:
        return {
            name: {"limit": slots.limit, "in_use": len(slots.holders), "queued": len(slots.queue)} | self._totals[slots]
            for slots, name in self._names.items()
        }

    def _vacate(self, request: RequestContext) -> None:
        _stop_timer(request)
        if (slots := request.slots) is not None:
            request.slots = None
            slots.leave(request)
            self._grant(slots)

    def _grant(self, slots: Slots[RequestContext]) -> None:
        for request in slots.next_batch():
            _stop_timer(request)
            self._totals[slots]["granted"] += 1
            self._totals[slots]["wait_s"] += clock.now_s() - request.asked_s
            request.ready.set_result(None)

    def _time_out(self, request: RequestContext, slots: Slots[RequestContext]) -> None:
        self._vacate(request)
        self._totals[slots]["timeouts"] += 1
        if request.prefetch is not None:
            request.prefetch.cancel()
        advice = "Retry later, or raise long_context.slots or long_context.timeout."
        if slots.limit != self._settings.slots or not request.long:
            advice = "The cache is admitting fewer requests, because a link is saturated. Retry later."
        request.ready.set_exception(
            Overloaded(
                f"No slot for a {self._names[slots]} request came within {request.timeout_s:g} s: "
                f"{len(slots.holders)} are in use, and {len(slots.queue)} more requests wait. {advice}"
            )
        )


def _stop_timer(request: RequestContext) -> None:
    if request.timer is not None:
        request.timer.cancel()
        request.timer = None

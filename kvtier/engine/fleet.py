"""When a call asks the fleet, and how long it waits for the answer."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvtier.engine.parts import Parts
from kvtier.keys import Key

_MAX_TRIES = 3
_REFRESH_TIMEOUT_S = 0.1


class Purpose(NamedTuple):
    sure_for_s: float
    """How long an earlier answer will do."""
    whole: bool
    """Whether to see that a block's pieces are there too. A get finds that out by reading them."""
    writes: bool
    """Then it asks for local keys too, and always hears of purges, or its blocks could be taken for older than one."""


FIND, GET, PUT = Purpose(0.0, True, False), Purpose(1.0, False, False), Purpose(10.0, True, True)


async def ask_fleet(
    parts: Parts, keys: Sequence[Key], purpose: Purpose, timeout_s: float | None, *, linked: bool = True
) -> None:
    """A call that can do something without the answer does not wait for a server that lags."""
    shared, loop = parts.shared, asyncio.get_running_loop()
    if shared is None or not shared.in_service:
        return
    deadline_s = None if timeout_s is None else loop.time() + timeout_s

    def left_s(max_s: float | None = None) -> float | None:
        return max_s if deadline_s is None else max(min(deadline_s - loop.time(), max_s or float("inf")), 0)

    if purpose is GET and parts.tier("ssd") and parts.not_local(keys):  # another process here may have stored them
        done, _ = await asyncio.wait([parts.tasks.spawn(parts.refresh())], timeout=left_s(_REFRESH_TIMEOUT_S))
        _raise_errors(*done)
    for _ in range(_MAX_TRIES):  # a purge that it hears of changes what there is to ask
        lacking = keys if purpose.writes else parts.not_local(keys)
        unsure = shared.blocks.unsure(lacking, purpose.sure_for_s) if lacking else []
        can_go_on = len(parts.tiers) > 1 if purpose.writes else len(lacking) < len(keys)
        if not (unsure or purpose.writes) or not shared.in_service:
            return
        if can_go_on and shared.server.lag.done():
            shared.tick()
            return
        waves = parts.purges.waves
        asking = parts.tasks.spawn(shared.ask(unsure, whole=purpose.whole, until_miss=linked and not purpose.writes))
        try:
            waits = [asking, shared.server.lag] if can_go_on else [asking]
            await asyncio.wait(waits, timeout=left_s(), return_when=asyncio.FIRST_COMPLETED)
        finally:
            was_late = asking.cancel()
        _raise_errors(asking)
        if was_late or parts.purges.waves == waves:
            return


def _raise_errors(*tasks: asyncio.Task[Any]) -> None:
    for task in tasks:
        if task.done() and not task.cancelled():
            task.result()

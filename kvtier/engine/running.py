"""The calls that are running, which a purge or a close has to stop."""

import asyncio
from collections.abc import Callable

from kvtier.engine.calls.args import Outcome
from kvtier.engine.calls.call import Call
from kvtier.errors import Reason
from kvtier.keys import Chain
from kvtier.metrics import CallCounters


class RunningCalls:
    """The gets and puts that callers are waiting for."""

    def __init__(self) -> None:
        self._ended: dict[Call, asyncio.Future[None]] = {}

    async def run(self, call: Call, position: int, counters: CallCounters) -> Outcome:
        self._ended[call] = asyncio.get_running_loop().create_future()
        try:
            return await call.run(position, counters)
        finally:
            self._ended.pop(call).set_result(None)

    def stop_purged(self, is_covered: Callable[[Chain], bool]) -> list[asyncio.Future[None]]:
        """Stop the calls that a purge covers. One that has not begun its walk comes after the purge, and goes on."""
        covered = [call for call in self._ended if call.epochs is not None and is_covered(call.chain)]
        for call in covered:
            call.stop(Reason.PURGED)
        return [self._ended[call] for call in covered]

    async def drain(self, timeout_s: float) -> None:
        """Wait for the calls to end, and then stop those that have not."""
        try:
            if self._ended:
                await asyncio.wait(self._ended.values(), timeout=timeout_s)
        finally:
            for call in self._ended:
                call.stop(Reason.CLOSED)

    def note_drive_abandoned(self) -> None:
        for call in self._ended:
            call.note_drive_abandoned()

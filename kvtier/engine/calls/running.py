"""The calls that are running, which a purge or a close has to stop."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from kvtier.engine.calls.args import Outcome
from kvtier.engine.calls.call import Call
from kvtier.engine.calls.layered import LayeredCopy
from kvtier.errors import Reason
from kvtier.keys import Chain
from kvtier.metrics import CallCounters


class RunningCall(Protocol):
    """What a purge or a close needs of a call. `Call` has the documentation."""

    chain: Chain

    @property
    def has_begun(self) -> bool: ...

    def stop(self, reason: Reason) -> None: ...

    def note_drive_abandoned(self) -> None: ...


class RunningCalls:
    """The gets and puts that callers are waiting for."""

    def __init__(self) -> None:
        self._ended: dict[RunningCall, asyncio.Future[None]] = {}
        self._series: set[asyncio.Future[None]] = set()
        self._copies: dict[LayeredCopy, Chain] = {}
        self.is_drained = False

    @contextmanager
    def series(self) -> Iterator[None]:
        """Surround several calls that a caller sees as one, so that a close waits for the later ones too."""
        self._series.add(ended := asyncio.get_running_loop().create_future())
        try:
            yield
        finally:
            self._series.remove(ended)
            ended.set_result(None)

    def add_copy(self, copy: LayeredCopy, chain: Chain) -> None:
        """Have purges and a close wait for the copy that a get leaves running."""
        self._copies[copy] = chain
        copy.ended.add_done_callback(lambda _: self._copies.pop(copy))

    async def run(self, call: Call, position: int, counters: CallCounters) -> Outcome:
        if self.is_drained:
            return Outcome([False] * (len(call.chain.keys) - call.first), Reason.CLOSED)
        self.enter(call)
        try:
            return await call.run(position, counters)
        finally:
            self.leave(call)

    def enter(self, call: RunningCall) -> None:
        self._ended[call] = asyncio.Future()

    def leave(self, call: RunningCall) -> None:
        self._ended.pop(call).set_result(None)

    def stop_purged(self, is_covered: Callable[[Chain], bool]) -> list[asyncio.Future[None]]:
        """Stop the calls that a purge covers. One that has not begun its walk comes after the purge, and goes on."""
        covered = [call for call in self._ended if call.has_begun and is_covered(call.chain)]
        for call in covered:
            call.stop(Reason.PURGED)
        copies = [copy for copy, chain in self._copies.items() if copy.is_settled and is_covered(chain)]
        for copy in copies:
            copy.hurry()
        return [self._ended[call] for call in covered] + [copy.ended for copy in copies]

    async def drain(self, timeout_s: float) -> None:
        """Wait for the calls to end, and then stop those that have not."""
        for copy in self._copies:
            copy.hurry()
        try:
            if ends := [*self._ended.values(), *self._series, *(copy.ended for copy in self._copies)]:
                await asyncio.wait(ends, timeout=timeout_s)
        finally:
            self.is_drained = True
            for call in self._ended:
                call.stop(Reason.CLOSED)

    def note_drive_abandoned(self) -> None:
        for call in self._ended:
            call.note_drive_abandoned()

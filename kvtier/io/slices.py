"""A batch of commands on its way through a link to a drive, each command a move of its own."""

import asyncio
import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import repeat

from kvtier.io.drive import Command
from kvtier.runtime import clock
from kvtier.runtime.link_queue import LinkQueue, Permit
from kvtier.runtime.waiting import UncancellableFuture, wait_uninterrupted
from kvtier.transfer.flow import Flow, Move

Issue = Callable[[list[Command], object], asyncio.Future[None]]


class Slices:
    """The commands of one batch, each issued when its link lets it.

    A completion starts the next commands from its own callback, so the drive never waits for bookkeeping.
    """

    def __init__(
        self,
        queue: LinkQueue,
        issue: Issue,
        commands: list[Command],
        keep: object,
        flow: Flow,
        windows: Iterable[float] = repeat(math.inf),
    ) -> None:
        """`windows` has each command's own bound on the bytes in flight."""
        self._queue, self._issue, self._commands, self._keep = queue, issue, commands, keep
        self._issued = self._running = 0
        self._error: BaseException | None = None
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._turns: list[Permit] = [
            Move(own.size_bytes, flow, self._start, window) for own, window in zip(commands, windows, strict=False)
        ]
        self._latest: asyncio.Future[None] | None = None  # of the commands that were issued last
        if len(commands) == 1 and queue.link.try_start(self._turns[0], clock.now_s()):
            self._start(1)
        else:
            queue.submit(self._turns)
        self._end_if_idle()

    async def wait(self) -> None:
        """Return when the drive is done with the memory. A cancel recalls the commands that it does not have yet.

        An unexpected exception from the drive recalls them too, and is raised here.
        """
        latest, is_all_issued = self._latest, self._issued == len(self._turns)
        if is_all_issued and self._running == 1 and isinstance(latest, UncancellableFuture) and not latest.done():
            await wait_uninterrupted(latest)  # this goes on right after `_finish`, and not a turn later
            return
        try:
            await self._ended
        except asyncio.CancelledError:
            # A new future stands in for a shield, which would cost every transfer one more turn of the loop.
            self._ended = asyncio.get_running_loop().create_future()
            unissued = self._recall()
            self._end_if_idle()
            await wait_uninterrupted(self._ended, cancelled=not unissued)
            if unissued:
                raise
        if self._error is not None:
            raise self._error

    def _recall(self) -> list[Permit]:
        unissued, self._turns = self._turns[self._issued :], self._turns[: self._issued]
        self._queue.leave(unissued)
        return unissued

    def _start(self, count: int) -> None:
        batch = slice(self._issued, self._issued + count)
        self._issued += count
        self._running += 1
        try:
            issued = self._issue(self._commands[batch], self._keep)
        except Exception as error:  # this may run in another call's callback, which must not get it
            issued = asyncio.get_running_loop().create_future()
            issued.set_exception(error)
        self._latest = issued
        issued.add_done_callback(partial(self._finish, self._turns[batch]))

    def _finish(self, turns: list[Permit], issued: asyncio.Future[None]) -> None:
        if not issued.cancelled() and (error := issued.exception()):
            self._error = error
            self._recall()
        self._queue.leave(turns)
        self._running -= 1
        self._end_if_idle()

    def _end_if_idle(self) -> None:
        if not self._running and self._issued >= len(self._turns) and not self._ended.done():
            self._turns = []  # they refer back to this, and the caller's memory must not wait for the collector
            self._ended.set_result(None)

"""A short get that is one read of one drive. It waits in the caller's own task, and spends no task or batches on it.

The drive gets the read first, and the bookkeeping is done while it works. Only a flawless read is reported from here.
After a fault the get starts over as a `Get`, which retries and finds the cause.
"""

import asyncio
from collections.abc import Callable

from kvtier.engine.calls.args import CallArgs
from kvtier.engine.calls.transfers import Transfers
from kvtier.engine.purges import Purges
from kvtier.errors import Reason
from kvtier.runtime.waiting import UncancellableFuture, log_task_failure


class ShortRead:
    """A read that a drive has been given. If its get leaves early, it keeps its buffers until the drive is done."""

    has_begun = True

    def __init__(
        self, transfers: Transfers, args: CallArgs, ended: asyncio.Future[None], release: Callable[[], None]
    ) -> None:
        """`release` gives back all that the read occupies, once it has `ended` and the get has left."""
        self.chain, self._timeout_s = args.chain, args.timeout_s
        self._transfers, self._ended, self._release = transfers, ended, release
        self._woken: asyncio.Future[None] = asyncio.Future()
        self._released: UncancellableFuture[None] = UncancellableFuture()
        self._reason: Reason | None = None
        self._timer: asyncio.TimerHandle | None = None
        transfers.tasks.awaited.add(self._released)  # so that a close does not free the buffers under the drive
        ended.add_done_callback(self._wake)

    async def wait(self, purges: Purges) -> Reason | None:
        """Wait for the read, and for the purges that are due by then. Return why the get was stopped, if it was."""
        self._transfers.deadlines.start(self, self._timeout_s)
        await self._woken
        if (ended := self._ended).done() and not ended.cancelled():
            ended.result()  # which raises an unexpected exception of the drive's
        while self._reason is None and purges.due:
            self._woken = asyncio.Future()
            applying = self._transfers.tasks.spawn(purges.apply())
            applying.add_done_callback(self._wake)
            await self._woken
            if applying.done() and not applying.cancelled():
                applying.result()
        return self._reason

    def leave(self) -> None:
        self._transfers.deadlines.forget(self)
        if self._timer is not None:
            self._timer.cancel()
        if self._ended.done():
            self._end()
        else:
            self._ended.add_done_callback(self._end)
            self._ended.add_done_callback(log_task_failure)

    def stop(self, reason: Reason) -> None:
        if self._reason is None or reason is Reason.PURGED:
            self._reason = reason
        self._wake()

    def when(self) -> float | None:
        return None if self._timer is None else self._timer.when()

    def reschedule(self, when_s: float) -> None:
        self._timer = self._woken.get_loop().call_at(when_s, self.stop, Reason.TIMEOUT)

    def note_drive_abandoned(self) -> None:
        """The drive never has the caller's memory."""

    def _wake(self, _: object = None) -> None:
        if not self._woken.done():
            self._woken.set_result(None)

    def _end(self, _: object = None) -> None:
        self._transfers.tasks.awaited.remove(self._released)
        self._released.set_result(None)
        self._release()
        self._transfers.released.pulse()

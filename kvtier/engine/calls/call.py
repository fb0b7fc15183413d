"""What a get and a put share: a deadline, a window of batches in flight, and the loan of the caller's memory.

A call walks its chain in the caller's own task. For each run of keys it asks `kvtier.policy.tiering` what to do, and
launches a `Batch`, which runs in a task of the cache's. These invariants hold:

- A cancel or the deadline stops the walk at once, and cancels the batches that have not landed.
- The call does not return while a batch uses the caller's memory.
- No batch is planned before the purges that are due have been applied, nor while an expired block is in a tier.
- An unexpected exception in a batch ends the call at once, and is raised to the caller.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from kvtier.engine.calls.args import CallArgs, Outcome
from kvtier.engine.calls.batch import Batch
from kvtier.engine.calls.pacing import BATCH_BLOCKS, FEW_BLOCKS, Pacing
from kvtier.engine.calls.transfers import Transfers
from kvtier.engine.expiry import Expiry
from kvtier.engine.purges import Purges
from kvtier.errors import KVTierError, Reason
from kvtier.index.block_index import fitting
from kvtier.keys import Key
from kvtier.memory.buffers import Buffers, HostBuffers
from kvtier.metrics import CallCounters
from kvtier.policy.tiering import TierRun, holders, shortened
from kvtier.runtime.turns import Budgeted
from kvtier.runtime.waiting import log_failure, wait_through_cancels
from kvtier.settings import Settings
from kvtier.tiers.base import Tier
from kvtier.tiers.stack import TierStack
from kvtier.transfer.flow import Flow

Runs = list[TierRun[Tier]]


class Call(ABC):
    """One get or put, from its start until it returns."""

    depth: ClassVar[int]
    """The pipeline's depth: the fewest batches that are kept in flight, so that their stages overlap."""
    delivers: ClassVar[bool] = False
    """Whether it hands out blocks. If so, a purge that comes meanwhile voids its result."""

    def __init__(
        self,
        settings: Settings,
        tiers: TierStack,
        transfers: Transfers,
        purges: Purges,
        expiry: Expiry,
        args: CallArgs,
        flow: Flow,
    ) -> None:
        self.settings, self.tiers, self.transfers = settings, tiers, transfers
        self.expiry, self._purges, self.flow = expiry, purges, flow
        self.chain, self.first, self.use, self.timeout_s = args.chain, args.first, args.use, args.timeout_s
        self.beyond, self._beyond_blocks = args.beyond, len(args.beyond_keys)
        self._buffers, self.zero_copy = args.buffers, args.zero_copy
        self.waits_when_busy = settings.transfer.when_busy == "wait"
        self.batches: list[Batch] = []
        self.epochs: Mapping[str, int] | None = None
        """The latest purge of each tier's log when the walk began. None until then."""
        self.is_void = False
        """Whether what it has delivered may have been purged meanwhile, and so does not count."""
        self._pacing = Pacing(settings, tiers.roles, transfers, args.buffers, is_get=self.delivers)
        self._batch_bytes = self._pacing.max_batch_bytes
        self._window: deque[Batch] = deque()
        self._window_bytes = 0
        self._shortfall: tuple[int, Reason] | None = None
        self._deadline = asyncio.Timeout(None)
        self._deadline_reason = Reason.TIMEOUT
        self._ended = False
        self._error: BaseException | None = None  # an unexpected one, from a batch
        self._loans = self._zero_copy_fallbacks = 0
        self._has_lent = self._left_with_drive = False
        self._returned: asyncio.Future[None] | None = None

    @abstractmethod
    async def look_up(self, timeout_s: float | None) -> None:
        """Ask the remote tiers for the call's keys."""

    @abstractmethod
    async def advance(self, position: int) -> int:
        """Deal with some keys from `position` on. Return how many, or 0 to be called again after a wait."""

    @abstractmethod
    def outcome(self, reached: int) -> Outcome:
        """Sum up, given the position at which the walk stopped."""

    async def run(self, position: int, counters: CallCounters) -> Outcome:
        """Walk the chain from `position` on."""
        purges, count = self._purges, len(self.chain.keys)
        try:
            async with self._deadline:
                self.transfers.deadlines.start(self._deadline, self.timeout_s)
                # The lookup comes first. A purge that it hears of then cannot stop a call that began after that purge.
                if self.tiers.roles.remote:
                    await self.look_up(self.timeout_s and self.timeout_s / 2)
                if purges.due:
                    await purges.apply()
                self.epochs = purges.epochs
                while position < count and not self._is_broken:
                    if self._window and self._pacing.is_full(len(self._window), self._window_bytes, self.depth):
                        await self.wait_for_own_batch()
                        continue
                    if count - position > FEW_BLOCKS and not (self._window and self._pacing.plans_at_once):
                        await self.transfers.turnstile.enter()
                        position += await Budgeted(self._step(position), self.transfers.budget)
                    else:
                        position += await self._step(position)
                    if self._window and position < count and not self._pacing.plans_at_once:
                        await asyncio.sleep(0)  # the batch gets going, and other calls get a turn
                while self._window and not (self._is_broken and self._window[0].first >= self.limit):
                    await self.wait_for_own_batch()
                if self.delivers and purges.due:
                    await purges.apply()  # a purge that covers this call ends it
        except TimeoutError:
            if not self._deadline.expired():  # the error is not from this call's deadline
                raise
            self.fall_short(position, self._deadline_reason)
            self.is_void = self.delivers and purges.due
        except asyncio.CancelledError:
            if self._error is not None:
                log_failure(self._error)
            raise
        finally:
            self.transfers.deadlines.forget(self._deadline)
            counters.zero_copy_fallbacks += self._zero_copy_fallbacks
            await self._end()
        if self._error is not None:
            raise self._error
        if self.delivers and (self.is_void or self._deadline_reason is Reason.PURGED):
            self.is_void, self._shortfall = True, (self.first, self._deadline_reason)
        outcome = self.outcome(position)
        outcome.count(counters, self._beyond_blocks)
        return outcome

    def stop(self, reason: Reason) -> None:
        """Bring the deadline forward to now."""
        if not self._deadline.expired() or reason is Reason.PURGED:
            self._deadline_reason = reason
        if not (self._ended or self._deadline.expired()):
            self._deadline.reschedule(asyncio.get_running_loop().time())

    @property
    def has_begun(self) -> bool:
        """Whether its walk has, so that a purge which covers it has to stop it."""
        return self.epochs is not None

    @property
    def limit(self) -> int:
        """The position of the first block that is known not to be done."""
        return self._shortfall[0] if self._shortfall else len(self.chain.keys)

    @property
    def reason(self) -> Reason | None:
        """Why the block at `limit` was not done."""
        return self._shortfall[1] if self._shortfall and self._shortfall[0] < len(self.chain.keys) else None

    def fall_short(self, position: int, reason: Reason) -> None:
        """Note that a block will not be done. In a chain, that ends the walk."""
        if self._shortfall is None or position < self._shortfall[0]:
            self._shortfall = position, reason

    def survey(self, position: int) -> Runs:
        """Return each tier's run of the keys that the next batch could take."""
        self._batch_bytes = self._pacing.max_batch_bytes
        runs = self.runs_of(self.chain.keys[position : position + self._batch_blocks(position)])
        fastest = (holders(runs) or runs)[0].tier
        if fastest.staging and (io_bytes := self._pacing.io_bytes(fastest)) < self._batch_bytes:
            self._batch_bytes = io_bytes
            return shortened(runs, self._batch_blocks(position))
        return runs

    def runs_of(self, keys: Sequence[Key]) -> Runs:
        """Return the runs of the tiers that may serve this call."""
        return self.tiers.survey(keys)

    def one_batch(self, sizes: Sequence[int]) -> int:
        """Return how many of these blocks one batch should move."""
        return max(fitting(sizes, self._batch_bytes), 1)

    def buffers(self, position: int, count: int) -> Buffers:
        """Return the caller's buffers for some blocks."""
        assert self._buffers is not None
        return self._buffers.cut(position - self.first, position - self.first + count)

    def planning(self, position: int, count: int) -> Batch:
        """Return a new batch, for a `with`. Whatever it has taken is released at the end, unless it was started."""
        return Batch(self.transfers, position, count)

    def launch(self, batch: Batch, size_bytes: int, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a batch that the call will wait for."""
        batch.size_bytes = size_bytes
        self.batches.append(batch)
        self._window.append(batch)
        self._window_bytes += size_bytes
        self._pacing.note_launched(size_bytes)
        return batch.start(work, self._abort)

    async def stage(self, batch: Batch, tier: Tier, sizes: Sequence[int], *, read: bool) -> bool:
        """Get staging buffers for a batch, waiting as far as `when_busy` allows. Return whether it has them."""
        while await batch.stage(tier, sizes, self.flow, read=read, wait=self.waits_when_busy) is None:
            if not await self.wait_for_own_batch():
                return False
        return True

    @property
    def may_wait(self) -> bool:
        """A call may always wait for its own batches."""
        return self.waits_when_busy or bool(self._window)

    async def wait_for_room(self, batch: Batch | None = None) -> bool:
        """Release a batch, and wait for some transfer to end. Return False at once if `when_busy` forbids that."""
        if not self.may_wait:
            return False
        if batch is not None:
            batch.release()
        if not await self.wait_for_own_batch():
            await self.transfers.released.wait()
        return True

    async def wait_for_own_batch(self) -> bool:
        """Wait until the oldest batch in flight has landed. Return False if there is none."""
        if not self._window:
            return False
        await self._window[0].landing()
        self._retire()
        return True

    def lend(self, buffers: Buffers) -> HostBuffers | None:
        """Return the caller's memory for a drive to use in place, if that was asked for and is possible."""
        if not self.zero_copy:
            return None
        lent = buffers.lend()
        self._zero_copy_fallbacks += lent is None
        self._has_lent |= lent is not None
        return lent

    def loan(self) -> AbstractContextManager[None]:
        """Surround any use of the caller's memory. The call does not return while a loan is out."""
        return _Loan(self)

    def begin_loan(self) -> Callable[[], None]:
        """Return what ends the loan."""
        if self._ended:
            raise asyncio.CancelledError
        self._loans += 1
        return self._end_loan

    def note_drive_abandoned(self) -> None:
        """Learn that a close has given up on the drive. It may use lent memory even after the loan has ended."""
        self._left_with_drive = self._has_lent and self._loans > 0

    async def _step(self, position: int) -> int:
        while self.expiry.due_ns():
            await self.expiry.sweep()
        return await self.advance(position)

    def _end_loan(self) -> None:
        self._loans -= 1
        if self._returned is not None and not self._loans:
            self._returned.set_result(None)

    def _abort(self, error: BaseException) -> None:
        """End the call now, and have it raise this."""
        if self._error is None and not self._ended:
            self._error = error
            self.stop(Reason.IO_ERROR)
        elif error is not self._error:
            log_failure(error)

    @property
    def _is_broken(self) -> bool:
        return self._shortfall is not None and self.chain.linked

    def _batch_blocks(self, position: int) -> int:
        at = position - self.first
        if at < 0:  # the keys before the caller's own have no buffers to measure
            return min(-at, BATCH_BLOCKS)
        return BATCH_BLOCKS if self._buffers is None else self.one_batch(self._buffers.sizes[at : at + BATCH_BLOCKS])

    def _retire(self) -> None:
        batch = self._window.popleft()
        self._window_bytes -= batch.size_bytes
        if batch.faults:
            position = min(batch.faults)
            self.fall_short(batch.first + position, batch.faults[position])

    async def _end(self) -> None:
        self._ended = True
        self._buffers = None  # write-backs keep the call alive, and must not keep the caller's memory
        self.transfers.released.pulse()
        while self._window:
            batch = self._window[0]
            if batch.faults is None and batch.task is not None:
                batch.fail(self._deadline_reason)
                batch.task.cancel()
            self._retire()
        if self._loans:
            self._returned = asyncio.get_running_loop().create_future()
            was_cancelled = await wait_through_cancels(self._returned)
            if self._left_with_drive:
                raise KVTierError(
                    "The cache was closed while a hung drive had this zero_copy call's buffers. "
                    "The drive may still use them, so do not reuse them."
                ) from self._error
            if was_cancelled:
                raise asyncio.CancelledError


class _Loan(AbstractContextManager[None]):
    """The context manager of `Call.loan`."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def __enter__(self) -> None:
        self._end = self._call.begin_loan()

    def __exit__(self, *exception: object) -> None:
        self._end()

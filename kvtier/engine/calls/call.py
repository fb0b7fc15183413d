"""What a put and a get share: a deadline, a window of steps, and the loan of the caller's memory."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from kvtier.engine.calls.batch import Batch
from kvtier.engine.calls.pacing import Pacing
from kvtier.engine.parts import Found, Parts
from kvtier.errors import KVTierError, Reason
from kvtier.index.block_index import STORED, fitting
from kvtier.index.tags import BlockTags, scope_of
from kvtier.keys import Chain, Key
from kvtier.memory.buffers import Buffers, HostBuffers
from kvtier.metrics import CallCounters
from kvtier.runtime.waiting import log_failure, wait_through_cancels
from kvtier.tiers.base import Tier
from kvtier.transfer.flow import Flow, Label

BATCH_BLOCKS = 256

_SHORT_CALL_BLOCKS = 32


@dataclass(slots=True)
class RequestUsage:
    """What the calls of one request share."""

    label: Label
    counted: int = 0
    """How many leading blocks eviction has been told of."""


@dataclass(frozen=True, slots=True)
class CallArgs:
    """What a caller asks for. `buffers` stand for the chain's keys from `first` on."""

    chain: Chain
    first: int
    buffers: Buffers | None
    """None when blocks move only between tiers."""
    timeout_s: float | None
    zero_copy: bool
    use: RequestUsage | None = None
    beyond: Reason | None = None
    """Why the chain is shorter than the caller's was, and by how much."""
    beyond_blocks: int = 0

    def without_buffers(self) -> "CallArgs":
        """Every call makes this copy, and `dataclasses.replace` would be a twentieth of a short one."""
        rest = self.timeout_s, self.zero_copy, self.use, self.beyond, self.beyond_blocks
        return CallArgs(self.chain, self.first, None, *rest)


@dataclass(slots=True)
class Outcome:
    each: list[bool]
    """For each of the order's buffers, whether it was taken or filled."""
    reason: Reason | None
    held: int = 0
    """For a put of a chain: how many keys are held, from the root on."""
    sources: list[tuple[str, int, int]] = field(default_factory=list)
    """For a get: the tier, first position and count of each run of blocks that was delivered."""


class Call(ABC):
    """Plans steps in the caller's own task, so that a cancel or the deadline stops the planning at once."""

    stages: ClassVar[int]
    """How many things a step does in turn. So many steps are always under way, to overlap them."""
    delivers: ClassVar[bool] = False

    def __init__(self, parts: Parts, args: CallArgs, flow: Flow, counters: CallCounters) -> None:
        self.parts, self.args, self.chain, self.flow = parts, args, args.chain, flow
        self.batches: list[Batch] = []
        self.scope = scope_of(args.chain)
        self.epoch: int | None = None
        """The latest purge when it began, which is after any that was due."""
        self.withheld = False
        """Whether what it has delivered may have been purged meanwhile, and so does not count."""
        self._counters = counters
        self._pace = Pacing(parts, args.buffers)
        self._batch_bytes = self._pace.widest_bytes
        self._window: deque[Batch] = deque()
        self._window_bytes = 0
        self._shortfall: tuple[int, Reason] | None = None
        self._deadline = asyncio.timeout(args.timeout_s)
        self._expiry = Reason.TIMEOUT
        self._ended = False
        self._error: BaseException | None = None  # an unexpected one, from a step
        self._full_from: dict[Tier, int] = {}  # the position at which a tier had no room for this chain
        self._loans = 0
        self._has_lent = self._left_with_drive = False
        self._returned: asyncio.Future[None] | None = None

    @abstractmethod
    async def ask_fleet(self, timeout_s: float | None) -> None:
        """This comes first, so that a purge which it hears of does not stop a call that began after it."""

    @abstractmethod
    async def advance(self, position: int) -> int:
        """Deal with some keys from `position` on. Return how many, which is 0 to be asked again."""

    @abstractmethod
    def outcome(self, reached: int) -> Outcome:
        """Sum up, given the position at which planning stopped."""

    async def run(self, position: int) -> Outcome:
        try:
            async with self._deadline:
                if self.parts.shared is not None:
                    await self.ask_fleet(self.args.timeout_s and self.args.timeout_s / 2)
                if self.parts.purges.due:
                    await self.parts.purges.apply()
                self.epoch = self.parts.purges.epoch
                while position < len(self.chain.keys) and not self._broken:
                    if self._pace.is_far_enough(len(self._window), self._window_bytes, self.stages):
                        await self.wait_for_own_batch()
                        continue
                    if len(self.chain.keys) - position > _SHORT_CALL_BLOCKS:
                        await self.parts.turnstile.enter()
                    while self.parts.expiry.due_ns():
                        await self.parts.expiry.sweep()
                    position += await self.advance(position)
                    if self._window and position < len(self.chain.keys):
                        await asyncio.sleep(0)  # the step gets going, and other calls get a turn
                while self._window and not (self._broken and self._window[0].first >= self.limit):
                    await self.wait_for_own_batch()
                if self.delivers and self.parts.purges.due:  # which ends this call, if it covers it
                    await self.parts.purges.apply()
        except TimeoutError:
            if not self._deadline.expired():  # it is some other part's
                raise
            self.fall_short(position, self._expiry)
            self.withheld = self.delivers and self.parts.purges.due
        except asyncio.CancelledError:
            if self._error is not None:
                log_failure(self._error)
            raise
        finally:
            await self._end()
        if self._error is not None:
            raise self._error
        if self.delivers and (self.withheld or self._expiry is Reason.PURGED):
            self.withheld, self._shortfall = True, (self.args.first, self._expiry)
        outcome = self.outcome(position)
        self._counters.calls += 1
        self._counters.asked_blocks += len(outcome.each) + self.args.beyond_blocks
        self._counters.blocks += sum(outcome.each)
        if outcome.reason is not None:
            self._counters.stopped[outcome.reason] += 1
        return outcome

    def expire(self, reason: Reason) -> None:
        """Bring the deadline forward to now."""
        if not self._deadline.expired() or reason is Reason.PURGED:
            self._expiry = reason
        if not (self._ended or self._deadline.expired()):
            self._deadline.reschedule(asyncio.get_running_loop().time())

    @property
    def reason(self) -> Reason | None:
        """Why the first block that was not done was not."""
        return self._shortfall[1] if self._shortfall and self._shortfall[0] < len(self.chain.keys) else None

    @property
    def limit(self) -> int:
        """The position of the first block that is known not to be done."""
        return self._shortfall[0] if self._shortfall else len(self.chain.keys)

    def fall_short(self, position: int, reason: Reason) -> None:
        """Note that a block will not be done. That ends a chain."""
        if self._shortfall is None or position < self._shortfall[0]:
            self._shortfall = position, reason

    def survey(self, position: int) -> list[Found]:
        """Describe the keys that the next step could take."""
        self._batch_bytes = self._pace.widest_bytes
        found = self.parts.survey(self.chain.keys[position : position + self._batch_blocks(position)])
        source = next((place for place in found if place.state == STORED), found[0]).tier
        if source.durable and (batch_bytes := self._pace.batch_bytes(source)) < self._batch_bytes:
            self._batch_bytes = batch_bytes
            count = self._batch_blocks(position)
            return [Found(tier, state, slots[:count]) for tier, state, slots in found]
        return found

    def one_batch(self, sizes: Sequence[int]) -> int:
        """Return how many of these blocks one step should move."""
        return max(fitting(sizes, self._batch_bytes), 1)

    def may_continue(self, tier: Tier, position: int, parent: Key, size_bytes: int) -> bool:
        """Whether a tier may get the blocks from `position` on, given how much of the chain before them it has."""
        if tier.durable or not tier.blocks.lacks(parent):
            return True
        # Once a chain has filled a tier, its later blocks would only push out its earlier ones.
        return position <= self._full_from.get(tier, position) and tier.blocks.takes_without_parent(
            parent, position, self.head_blocks(tier), size_bytes, self.scope
        )

    def head_blocks(self, tier: Tier) -> int:
        """Return how many of the chain's leading blocks a tier has."""
        return tier.blocks.held_until(self.chain.keys, 0)

    def allocate(
        self, tier: Tier, position: int, sizes: Sequence[int], parent: Key, block_tags: BlockTags, *, preempt: bool
    ) -> list[int]:
        """Make room in a tier for as many of these blocks as it will take. Return their slots."""
        keys, slots = self.chain.keys[position : position + len(sizes)], []
        if self.may_continue(tier, position, parent, sizes[0]):
            slots = tier.blocks.allocate(keys, sizes, parent, self.chain.linked, block_tags=block_tags, preempt=preempt)
        if slots:
            self._full_from.pop(tier, None)
        else:
            self._full_from.setdefault(tier, position)
        return slots

    def room_will_come(self, tier: Tier, position: int, size_bytes: int) -> bool:
        """Whether a tier that has just refused a block would take it once no transfer holds anything."""
        parent = self.chain.parent(position)
        return self.may_continue(tier, position, parent, size_bytes) and tier.blocks.has_room(
            parent, size_bytes, self.scope
        )

    def buffers(self, position: int, count: int) -> Buffers:
        at = position - self.args.first
        assert self.args.buffers is not None
        return self.args.buffers.cut(at, at + count)

    def lend(self, buffers: Buffers) -> HostBuffers | None:
        """Return the caller's memory for a drive to use in place, if that was asked for and can be."""
        if not self.args.zero_copy:
            return None
        lent = buffers.lend()
        self._counters.zero_copy_fallbacks += lent is None
        self._has_lent |= lent is not None
        return lent

    @contextmanager
    def planning(self, position: int, count: int) -> Iterator[Batch]:
        """Yield a step to fill with holds. They are released unless it is launched."""
        batch = Batch(self.parts, position, count)
        try:
            yield batch
        finally:
            if batch.task is None:
                batch.release()

    def launch(self, batch: Batch, size_bytes: int, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        batch.size_bytes, batch.on_error = size_bytes, self._abort
        self.batches.append(batch)
        self._window.append(batch)
        self._window_bytes += size_bytes
        return batch.start(work)

    async def stage(self, batch: Batch, tier: Tier, sizes: Sequence[int], *, read: bool) -> bool:
        """Get staging buffers for a step, waiting only as `when_busy` allows."""
        while await batch.stage(tier, sizes, self.flow, read=read, wait=self.patient) is None:
            if not await self.wait_for_own_batch():
                return False
        return True

    @property
    def patient(self) -> bool:
        return self.parts.settings.transfer.when_busy == "wait"

    @property
    def may_wait(self) -> bool:
        return self.patient or bool(self._window)

    async def wait_for_room(self, batch: Batch | None = None) -> bool:
        """Wait, holding nothing, for a transfer to end. Return False at once if `when_busy` forbids it."""
        if not self.may_wait:
            return False
        if batch is not None:
            batch.release()
        if not await self.wait_for_own_batch():
            await self.parts.released.wait()
        return True

    async def wait_for_own_batch(self) -> bool:
        """Wait until the oldest step has landed. Return False if there is none."""
        if not self._window:
            return False
        await self._window[0].landed
        self._retire()
        return True

    @contextmanager
    def loan(self) -> Iterator[None]:
        """Surround any use of the caller's memory. The call does not return while a loan is out."""
        give_back = self.borrow()
        try:
            yield
        finally:
            give_back()

    def borrow(self) -> Callable[[], None]:
        """Begin a loan, and return what ends it."""
        if self._ended:
            raise asyncio.CancelledError
        self._loans += 1
        return self._give_back

    def note_drive_abandoned(self) -> None:
        """Learn that a close no longer waits for the drive, so the end of a loan to it will prove nothing."""
        self._left_with_drive = self._has_lent and self._loans > 0

    def _abort(self, error: BaseException) -> None:
        """End the call now, and have it raise this."""
        if self._error is None and not self._ended:
            self._error = error
            self.expire(Reason.IO_ERROR)
        elif error is not self._error:
            log_failure(error)

    def _give_back(self) -> None:
        self._loans -= 1
        if self._returned is not None and not self._loans:
            self._returned.set_result(None)

    @property
    def _broken(self) -> bool:
        return self._shortfall is not None and self.chain.linked

    def _batch_blocks(self, position: int) -> int:
        at = position - self.args.first
        if at < 0:  # keys before the caller's own have no buffers to measure
            return min(-at, BATCH_BLOCKS)
        buffers = self.args.buffers
        return BATCH_BLOCKS if buffers is None else self.one_batch(buffers.sizes[at : at + BATCH_BLOCKS])

    def _retire(self) -> None:
        batch = self._window.popleft()
        self._window_bytes -= batch.size_bytes
        if batch.faults:
            position = min(batch.faults)
            self.fall_short(batch.first + position, batch.faults[position])

    async def _end(self) -> None:
        self._ended = True
        self.args = self.args.without_buffers()  # its steps may go on for long, and keep this call alive
        self.parts.released.pulse()
        while self._window:
            batch = self._window[0]
            if batch.faults is None and batch.task is not None:
                batch.fail(self._expiry)
                batch.task.cancel()
            self._retire()
        if self._loans:
            self._returned = asyncio.get_running_loop().create_future()
            was_cancelled = await wait_through_cancels(self._returned)
            if self._left_with_drive:
                raise KVTierError(
                    "The cache was closed while a hung drive had this zero_copy call's buffers. "
                    "The drive may still use them, so do not reuse them."
                )
            if was_cancelled:
                raise asyncio.CancelledError

"""The store's write budget: a ledger in the store's header, and this process's grant from it.

A process takes a *grant* of bytes from the ledger, and charges its writes to that grant in memory. Bytes are paid for
before they are written, so a kill can only waste budget, and never hide a write. An unused grant is handed back after
`GRANT_LIFE_S`.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial

from kvtier.index.block_index import fitting
from kvtier.io.drive import Command, Drive
from kvtier.memory.buffers import PAGE_BYTES, aligned, round_up
from kvtier.policy.admission import GRANT_LIFE_S, BudgetPromises, Spending, WriteBudget
from kvtier.runtime import clock
from kvtier.runtime.waiting import Tasks, wait_uninterrupted
from kvtier.settings.units import format_size
from kvtier.tiers.ssd.format.superblock import LEDGER_LOCK, LEDGER_OFFSETS, Superblock
from kvtier.tiers.ssd.sharing import marks
from kvtier.tiers.ssd.sharing.locks import Locks

_GRANTS_PER_BURST = 64
_MAX_GRANT_BYTES = 256 << 20
_RETRY_S, _POLL_S = 1.0, 0.002

log = logging.getLogger("kvtier")


class BudgetLedger:
    """One process's account with the write budget that all processes on the store share."""

    def __init__(self, budget: WriteBudget, drive: Drive, layout: Superblock, locks: Locks, tasks: Tasks) -> None:
        self.budget = budget
        self.failing = False
        """Whether the drive, and not the budget, is why the last grant was refused."""
        self._drive, self._layout, self._locks, self._tasks = drive, layout, locks, tasks
        self._spending = Spending()  # the ledger's contents when they were last read or written
        self._seen_s = -math.inf
        self._credit_bytes = 0  # what is left of the grant. Index pages are never refused, so they can make it negative
        self._promises = BudgetPromises(marks.LIFE_S)
        self._warned = self._closed = False
        self._timer: asyncio.TimerHandle | None = None
        self._drawing: asyncio.Task[bool] | None = None

    @property
    def unsettled(self) -> bool:
        return self._credit_bytes != 0

    def could_cover(self, size_bytes: int) -> bool:
        """Whether a full budget would be enough for a write of this size. Warns once if it would not."""
        fits = size_bytes + PAGE_BYTES <= self.budget.burst_bytes
        if not (fits or self._warned):
            self._warned = True
            log.warning(
                "A block, or ssd.min_prefix_tokens of them, takes %s, so it can never reach flash. "
                "Raise ssd.write_burst, which is %s, or ssd.write_budget_per_day.",
                *map(format_size, (size_bytes, self.budget.burst_bytes)),
            )
        return fits

    def covers(self, size_bytes: int) -> bool:
        return size_bytes <= self._credit_bytes and clock.now_s() - self._seen_s < GRANT_LIFE_S

    def affordable(self, sizes: Sequence[int]) -> int:
        """Return how many of these blocks the grant covers."""
        return fitting([round_up(size_bytes) for size_bytes in sizes], self._credit_bytes)

    def charge(self, size_bytes: int) -> None:
        self._credit_bytes -= size_bytes

    def set_aside(self, size_bytes: int) -> Callable[[], None]:
        """Reserve budget until a write is charged for its real size. Return the call that ends the reservation."""
        self.charge(size_bytes)
        return partial(self.charge, -size_bytes)

    def close(self) -> None:
        self._closed = True
        self._settle_later()

    def promise(self, size_bytes: int) -> None:
        """Note that the ranks are about to draw so much between them."""
        self._promises.add(size_bytes, self._spending, clock.now_s())

    def free_bytes(self) -> int:
        """Return what was left in the ledger when it was last read, with the refill since and less the promises."""
        owed_bytes = self._promises.owed_bytes(self._spending, clock.now_s())
        return self.budget.available_bytes(self._spending, clock.wall_ns()) - owed_bytes

    async def look(self) -> None:
        """Read the ledger. It needs no lock, since one of its two pages is always whole."""

        async def load() -> bool:
            try:
                await self._load()
                return True
            finally:
                self._drawing = None

        self._drawing = self._drawing or self._tasks.spawn(load())
        await _outcome(self._drawing)

    async def secure(self, needed_bytes: int, requested_bytes: int = 0, *, is_exact: bool = False) -> bool:
        """Make the grant cover `needed_bytes`, and `requested_bytes` if possible. Return False if it cannot.

        Unless it `is_exact`, a grant has more for later writes.
        """
        while not self.covers(needed_bytes):
            if self._tasks.was_stopped:
                return False
            if self._drawing is not None:
                await _outcome(self._drawing)
                continue
            if clock.now_s() - self._seen_s < _RETRY_S and self.available_bytes() < needed_bytes:
                return False
            usual_bytes = 0 if is_exact else min(self.budget.burst_bytes // _GRANTS_PER_BURST, _MAX_GRANT_BYTES)
            self._drawing = self._tasks.spawn(
                self.settle(needed_bytes, max(requested_bytes, needed_bytes) + usual_bytes)
            )
            if not await _outcome(self._drawing):
                return False
        return True

    async def settle(self, needed_bytes: int = 0, requested_bytes: int = 0) -> bool:
        """Hand back what is left of the grant, and take a new one. Return whether that covers what is needed."""
        try:
            while not self._locks.try_lock(LEDGER_LOCK):
                await asyncio.sleep(_POLL_S)
            try:
                return await self._settle(needed_bytes, requested_bytes)
            finally:
                self._locks.unlock(LEDGER_LOCK)
        finally:
            self._drawing = None

    def available_bytes(self) -> int:
        return max(self.budget.available_bytes(self._spending, clock.wall_ns()) + self._credit_bytes, 0)

    def stats(self) -> dict[str, int]:
        return self.budget._asdict() | {
            "available_bytes": min(self.available_bytes(), self.budget.burst_bytes),
            "spent_bytes": self._spending.total_bytes - self._credit_bytes,
        }

    async def open(self) -> None:
        await self._load()
        self._settle_later()

    async def _load(self) -> int:
        """Read the ledger, and return its sequence number. If both copies are damaged, the budget counts as spent."""
        pages = [aligned(PAGE_BYTES) for _ in LEDGER_OFFSETS]
        commands = [Command.over(offset, page) for offset, page in zip(LEDGER_OFFSETS, pages, strict=True)]
        await wait_uninterrupted(self._drive.read(commands, pages))
        self.failing = not all(command.complete for command in commands)
        intact = [found for page in pages if (found := self._layout.decode_ledger(bytes(page)))]
        untouched = not self.failing and not any(map(any, pages))
        lost = Spending(clock.wall_ns(), self.budget.burst_bytes, self._spending.total_bytes)
        sequence, self._spending = max(intact, default=(0, Spending() if untouched else lost))
        return sequence

    async def _settle(self, needed_bytes: int, requested_bytes: int) -> bool:
        sequence, now_ns = await self._load() + 1, clock.wall_ns()
        returned_bytes, self._credit_bytes = self._credit_bytes, 0
        # The budget has refilled since the grant, so handing it back would count it twice.
        if clock.now_s() - self._seen_s > 2 * GRANT_LIFE_S:
            returned_bytes = min(returned_bytes, 0)
        spending = self.budget.spend(self._spending, -returned_bytes, now_ns)
        grant_bytes = min(requested_bytes, self.budget.available_bytes(spending, now_ns) - PAGE_BYTES)
        if grant_bytes < needed_bytes:
            grant_bytes = 0
        # A refusal is not written, unless there is a balance to return, a clock to correct or no ledger yet.
        if grant_bytes or returned_bytes or now_ns < self._spending.at_ns or sequence == 1:
            self._spending = self.budget.spend(spending, grant_bytes + PAGE_BYTES, now_ns)
            page = aligned(PAGE_BYTES)
            page[:] = self._layout.encode_ledger(sequence, self._spending)
            command = Command.over(LEDGER_OFFSETS[sequence % 2], page)
            await wait_uninterrupted(self._drive.write([command], page))
            grant_bytes *= command.complete
            self.failing |= not command.complete
        self._credit_bytes += grant_bytes
        self._seen_s = clock.now_s()
        self._settle_later()
        return grant_bytes >= needed_bytes

    def _settle_later(self) -> None:
        """Hand back an unused grant before it lapses, and learn what the other processes have spent."""

        def settle() -> None:
            self._drawing = self._drawing or self._tasks.spawn(self.settle())

        if self._timer is not None:
            self._timer.cancel()
        self._timer = None if self._closed else asyncio.get_running_loop().call_later(GRANT_LIFE_S, settle)


async def _outcome(drawing: asyncio.Task[bool]) -> bool:
    """A drive that is closed while the cache goes on cancels its tasks, and that must not cancel a caller's put."""
    await asyncio.wait([drawing])
    return not drawing.cancelled() and drawing.result()

"""A hybrid model's get: a chain's rows, and beside them the one checkpoint at which the hit ends.

If either falls short, it tries the next lower position that the rows still reach. If none is left, the caller's state
is put back as it was at the get's start, so it never holds a state of another position than the one reported.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol

from kvtier.engine.calls.args import CallArgs, Outcome
from kvtier.engine.hybrid.lookup import SideLookup
from kvtier.errors import ENDS_A_CALL, Reason
from kvtier.memory.buffers import Buffers
from kvtier.policy.hits import SideKeys
from kvtier.runtime import clock
from kvtier.runtime.waiting import Tasks, log_failure, wait_through_cancels

Load = Callable[[CallArgs], Coroutine[Any, Any, Outcome]]


class CheckpointDest(Protocol):
    """Where a get's windows and states go."""

    @property
    def sides(self) -> Sequence[SideKeys]: ...

    def has_room(self, end: int) -> bool:
        """Whether the caller has given memory for the checkpoint at this position."""

    def buffers(self, end: int) -> Buffers:
        """Return the memory for that checkpoint, in the order of `SideLookup.checkpoint`."""

    async def keep_state(self) -> None:
        """Remember the caller's state, before anything is loaded over it."""

    async def put_state_back(self) -> None:
        """Undo what was loaded over the caller's state, if anything was."""


class Restore:
    """One such get."""

    def __init__(self, lookup: SideLookup, tasks: Tasks, dest: CheckpointDest) -> None:
        self._lookup, self._tasks, self._dest = lookup, tasks, dest
        self._began_s = clock.now_s()
        self._checkpoints: dict[int, CallArgs] = {}

    def with_room(self, ends: Sequence[int]) -> list[int]:
        """Return the rising `ends` up to the last one for which the caller has given memory."""
        return list(ends[: next((at for at in range(len(ends), 0, -1) if self._dest.has_room(ends[at - 1])), 0)])

    def checkpoint(self, args: CallArgs, end: int) -> CallArgs:
        """Return the arguments that load the checkpoint at `end`, in the time that the get has left."""
        if end not in self._checkpoints:
            chain = self._lookup.checkpoint(args.chain, self._dest.sides, end, args.first)
            self._checkpoints[end] = args.for_sides(chain, self._dest.buffers(end))
        return self._checkpoints[end].after(clock.now_s() - self._began_s)

    async def run(self, args: CallArgs, ends: Sequence[int], load: Load) -> Outcome:
        """`ends` are the positions whose checkpoints were held a moment ago. `load` runs an ordinary get."""
        ends, dest = self.with_room([end for end in ends if end <= len(args.chain.keys)]), self._dest
        rows, reason = Outcome([], None), None
        if ends:
            await dest.keep_state()
        while ends:
            end = ends.pop()
            if rows.each:
                checkpoint = await load(self.checkpoint(args, end))
            else:
                rows, checkpoint = await self._load_both(args, end, load)
            reached = args.first + sum(rows.each)
            if reached >= end and all(checkpoint.each):
                return _outcome(args, rows, end, reason)
            failures = [checkpoint.reason, *[rows.reason] * (reached < end)]
            reason = reason or failures[-1]
            if final := [failure for failure in failures if failure in ENDS_A_CALL]:
                reason = final[0]
                break
            ends = self.with_room(self._lookup.allowed([end for end in ends if end <= reached], dest.sides, args.first))
        await dest.put_state_back()
        return _outcome(args, rows, args.first, reason)

    async def _load_both(self, args: CallArgs, end: int, load: Load) -> tuple[Outcome, Outcome]:
        """Load the rows and the checkpoint side by side, so that the drive does not run dry between the two."""
        checkpoint = self.checkpoint(args, end)
        if not self._lookup.is_local(checkpoint.chain.keys):  # a drive takes a copy only once it has the rows
            return await load(args.up_to(end)), await load(self.checkpoint(args, end))
        beside = self._tasks.spawn(load(checkpoint), logged=False)
        try:
            rows = await load(args.up_to(end))
            await asyncio.wait([beside])
        except BaseException:
            beside.cancel()
            await wait_through_cancels(beside)  # until then it may write to the caller's memory
            if not beside.cancelled() and (error := beside.exception()):
                log_failure(error)
            raise
        return rows, Outcome([False], Reason.CLOSED) if beside.cancelled() else beside.result()


def _outcome(args: CallArgs, rows: Outcome, end: int, reason: Reason | None) -> Outcome:
    """Report only the rows before `end`, although more may have been loaded."""
    sources = [(tier, first, min(count, end - first)) for tier, first, count in rows.sources if first < end]
    each = [position < end for position in range(args.first, len(args.chain.keys))]
    return Outcome(each, reason or args.beyond or (None if all(each) else Reason.MISS), sources=sources)

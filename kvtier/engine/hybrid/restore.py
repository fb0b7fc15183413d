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
    """One such get. `load` runs an ordinary get."""

    def __init__(
        self,
        lookup: SideLookup,
        tasks: Tasks,
        load: Callable[[CallArgs], Coroutine[Any, Any, Outcome]],
        args: CallArgs,
        dest: CheckpointDest,
    ) -> None:
        self._lookup, self._tasks, self._load, self._args, self._dest = lookup, tasks, load, args, dest
        self._began_s = clock.now_s()

    async def run(self, ends: Sequence[int]) -> Outcome:
        """`ends` are the positions whose checkpoints were held a moment ago."""
        args, dest = self._args, self._dest
        ends = [end for end in ends if end <= len(args.chain.keys) and dest.has_room(end)]
        rows, reason = Outcome([], None), None
        if ends:
            await dest.keep_state()
        while ends:
            end = ends.pop()
            if rows.each:
                checkpoint = await self._load(self._checkpoint(end))
            else:
                rows, checkpoint = await self._load_both(args.up_to(end), self._checkpoint(end))
            reached = args.first + sum(rows.each)
            if reached >= end and all(checkpoint.each):
                return self._outcome(rows, end, reason)
            failures = [checkpoint.reason, *[rows.reason] * (reached < end)]
            reason = reason or failures[-1]
            if final := [failure for failure in failures if failure in ENDS_A_CALL]:
                reason = final[0]
                break
            ends = self._lookup.allowed([end for end in ends if end <= reached], dest.sides, args.first)
        await dest.put_state_back()
        return self._outcome(rows, args.first, reason)

    def _checkpoint(self, end: int) -> CallArgs:
        args = self._args.after(clock.now_s() - self._began_s)
        chain = self._lookup.checkpoint(args.chain, self._dest.sides, end, args.first)
        return args.for_sides(chain, self._dest.buffers(end))

    async def _load_both(self, rows: CallArgs, checkpoint: CallArgs) -> tuple[Outcome, Outcome]:
        """Load side by side, so that the drive does not run dry between the two."""
        if not self._lookup.is_local(checkpoint.chain.keys):  # a drive takes a copy only once it has the rows
            began_s, loaded = clock.now_s(), await self._load(rows)
            return loaded, await self._load(checkpoint.after(clock.now_s() - began_s))
        beside = self._tasks.spawn(self._load(checkpoint), logged=False)
        try:
            loaded = await self._load(rows)
            await asyncio.wait([beside])
        except BaseException:
            beside.cancel()
            await wait_through_cancels(beside)  # until then it may write to the caller's memory
            if not beside.cancelled() and (error := beside.exception()):
                log_failure(error)
            raise
        return loaded, Outcome([False], Reason.CLOSED) if beside.cancelled() else beside.result()

    def _outcome(self, rows: Outcome, end: int, reason: Reason | None) -> Outcome:
        args = self._args
        sources = [(tier, first, min(count, end - first)) for tier, first, count in rows.sources if first < end]
        each = [position < end for position in range(args.first, len(args.chain.keys))]
        return Outcome(each, reason or (args.beyond if all(each) else args.beyond or Reason.MISS), sources=sources)

"""What surrounds a get: the choice between loading and recomputing, the turns of long loads, and the statistics."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from kvtier.engine.calls.args import CallArgs, Outcome
from kvtier.engine.calls.get import Get
from kvtier.engine.calls.long_loads import LoadTurn, LongLoads
from kvtier.engine.calls.running import RunningCalls
from kvtier.engine.calls.short import ShortGets
from kvtier.engine.explain import Explainer
from kvtier.engine.hybrid.restore import Restore
from kvtier.engine.recompute import LoadEstimator
from kvtier.engine.stats import Statistics
from kvtier.keys import Key
from kvtier.metrics import CallCounters
from kvtier.runtime import clock
from kvtier.transfer.flow import Flow


class Loader:
    """Runs a cache's gets. A get that may be declined must have looked its chain up first."""

    def __init__(
        self,
        running: RunningCalls,
        short: ShortGets,
        long_loads: LongLoads,
        estimator: LoadEstimator,
        explainer: Explainer,
        statistics: Statistics,
        new_get: Callable[[CallArgs, Flow, LoadTurn | None], Get],
    ) -> None:
        self._running, self._short, self._long_loads, self._new_get = running, short, long_loads, new_get
        self._estimator, self._explainer, self._statistics = estimator, explainer, statistics

    async def get(self, args: CallArgs, flow: Flow, began_s: float) -> Outcome:
        try:
            outcome = await self.load(self._worth_loading(args, flow), flow, self._statistics.gets)
        finally:
            self._estimator.forget(flow)
        self._statistics.count_hits(outcome, clock.now_s() - began_s)
        if outcome.reason is not None:
            self._statistics.misses.count_get(args, outcome)
        return outcome

    async def restore(self, restore: Restore, args: CallArgs, ends: Sequence[int], flow: Flow) -> Outcome:
        """Run a hybrid model's get, which may end at `ends`. Its loads share one flow, and count as one call."""
        began_s, gets, counters, asked = clock.now_s(), self._statistics.gets, CallCounters(), args
        asked_blocks = max(len(args.chain.keys) - args.first, 0) + len(args.beyond_keys)
        try:
            if ends:
                checkpoint = restore.checkpoint(args, ends[-1])
                flow.size_bytes += sum(checkpoint.buffers.sizes if checkpoint.buffers else ())
                args = self._worth_loading(args.up_to(ends[-1]), flow, ends, checkpoint.chain.keys)
            with self._running.series():
                outcome = await restore.run(args, ends, partial(self.load, flow=flow, counters=counters))
        finally:
            self._estimator.forget(flow)
        outcome.count(gets, asked_blocks - len(outcome.each))
        gets.zero_copy_fallbacks += counters.zero_copy_fallbacks
        self._statistics.misses.count_get(asked, outcome, needs_checkpoint=True)
        self._statistics.count_hits(outcome, clock.now_s() - began_s)
        return outcome

    async def load(self, args: CallArgs, flow: Flow, counters: CallCounters) -> Outcome:
        """Run one get: the short way if it can, and otherwise as a `Get`, in its turn if it is a long request's."""
        if (short := self._short).owes_a_turn():
            with self._running.series():
                await asyncio.sleep(0)
        if (dest := args.buffers) is not None and (plan := short.plan(args, flow, dest)):
            began_s = clock.now_s()
            outcome = (
                await short.read(args, flow, plan, dest) if plan.needs_read else short.copy(args, flow, plan, dest)
            )
            if outcome is not None:
                outcome.count(counters, len(args.beyond_keys))
                self._explainer.note_get(args, outcome)
                return outcome
            args = args.after(clock.now_s() - began_s)
        turn = None
        if args.use is not None and args.use.label.length == "long" and self._long_loads.limit is not None:
            turn = LoadTurn(self._long_loads, args.chain, flow)
        try:
            outcome = await self._running.run(self._new_get(args, flow, turn), args.first, counters)
        finally:
            if turn is not None:
                turn.give_back()
        self._explainer.note_get(args, outcome)
        return outcome

    def _worth_loading(
        self, args: CallArgs, flow: Flow, ends: Sequence[int] | None = None, checkpoint: Sequence[Key] = ()
    ) -> CallArgs:
        """Return a get's arguments without the end of its chain, if that is quicker to recompute than to load."""
        if not (
            self._estimator.may_decline(args) and (declined := self._estimator.decline(args, flow, ends, checkpoint))
        ):
            return args
        self._explainer.note_declined(args.chain.keys[declined.stop], declined.load_s, declined.recompute_s)
        self._statistics.gets.declined_blocks += declined.blocks
        return declined.applied_to(args)

"""Short gets that one tier can serve whole, by one copy from memory or one read of a drive.

Such a get has the effects of a `Get` of one batch, at a fraction of its cost. Wherever that would queue, promote or
fall short, this leaves the get to a `Get`.
"""

from kvtier.engine.calls.args import CallArgs, Outcome
from kvtier.engine.calls.pacing import BATCH_BLOCKS
from kvtier.engine.calls.read import JoinableReads
from kvtier.engine.calls.running import RunningCalls
from kvtier.engine.calls.short_read import ShortRead
from kvtier.engine.calls.transfers import Transfers
from kvtier.engine.calls.uses import count_use
from kvtier.engine.expiry import Expiry
from kvtier.engine.purges import Purges
from kvtier.keys import Key
from kvtier.memory.buffers import Buffers, HostBuffers, copy
from kvtier.memory.relay import places_of
from kvtier.memory.staging import SHORT_READ_BYTES
from kvtier.policy.tiering import GetPlan, plan_get, survey
from kvtier.runtime.workers import stays_on_the_loop
from kvtier.tiers.base import Pin, Tier
from kvtier.tiers.stack import TierStack
from kvtier.transfer.flow import Flow

_TURN_BYTES = 2 << 20
_CALL_BYTES = 256 << 10  # a get's own work takes about as long as a copy of so many bytes


class ShortGets:
    """Serves a cache's short gets into host memory, in the caller's own task."""

    def __init__(
        self,
        tiers: TierStack,
        transfers: Transfers,
        purges: Purges,
        expiry: Expiry,
        running: RunningCalls,
        joinable: JoinableReads,
    ) -> None:
        self._tiers, self._transfers, self._purges, self._expiry = tiers, transfers, purges, expiry
        self._running, self._joinable = running, joinable
        self._link = transfers.copier.queues["host_copy"]
        self._spent_bytes = 0
        self._being_read: set[Key] = set()  # by the first key of each read

    def owes_a_turn(self) -> bool:
        """Whether the next get should first let other tasks run. A loop of copies would never do so otherwise."""
        if self._spent_bytes < _TURN_BYTES:
            return False
        self._spent_bytes = 0
        return True

    def plan(self, args: CallArgs, flow: Flow, dest: Buffers) -> GetPlan[Tier] | None:
        """Return None unless the get is short, and one tier has all its blocks."""
        if args.layered or dest.on_gpu or self._running.is_drained:
            return None
        size_bytes, count = sum(sizes := dest.sizes), len(sizes)
        if not 0 < count <= BATCH_BLOCKS or args.is_late:
            return None
        if flow.size_bytes > SHORT_READ_BYTES and not stays_on_the_loop(size_bytes, flow.size_bytes):
            return None
        plan = plan_get(survey(self._tiers.all, args.chain.keys[args.first :]))
        if plan is None or plan.promote_to or plan.backfill or len(set(plan.serving.slots)) < count:
            return None
        return None if self._purges.due or self._expiry.due_ns() else plan

    def copy(self, args: CallArgs, flow: Flow, plan: GetPlan[Tier], dest: Buffers) -> Outcome | None:
        """Serve a get from memory. Return None unless it is done."""
        source = plan.serving.tier.memory(plan.serving.slots)
        if not isinstance(source, HostBuffers) or source.sizes != dest.sizes:
            return None
        size_bytes = sum(source.sizes)
        if not stays_on_the_loop(size_bytes, flow.size_bytes) or not (turn := self._link.try_enter(size_bytes, flow)):
            return None
        try:
            count_use(self._tiers, args.chain, args.use, args.first, len(source.sizes), plan)
            copy(source, dest)  # what was looked up stays in place until the loop's next turn, so it needs no pin
        finally:
            self._link.leave([turn])
        self._spent_bytes += size_bytes + _CALL_BYTES
        return _served(args, plan.serving.tier, size_bytes)

    async def read(self, args: CallArgs, flow: Flow, plan: GetPlan[Tier], dest: Buffers) -> Outcome | None:
        """Serve a get from a drive. Return None unless it is done, or was stopped."""
        (tier, _, slots), key, sizes = plan.serving, args.chain.keys[args.first], dest.sizes
        # A `Get` lends the caller's memory, looks for other ranks' shards, takes turns, and shares a read with others.
        if args.zero_copy or args.chain.shard or flow.label.length == "long" or plan.is_remote:
            return None
        if key in self._being_read or slots[0] in self._joinable.get(tier, ()):
            return None
        if tier.blocks.sizes(slots) != sizes or (places := places_of(dest)) is None:
            return None
        if (staging := tier.staging) is None or (staged := staging.try_take(sizes, flow, read=True)) is None:
            return None
        issued, pin = None, None

        def release() -> None:
            self._being_read.discard(key)
            staging.give(staged)
            if pin is not None:
                pin.release()

        try:
            pin = Pin(tier, slots)
            if (issued := tier.issue_read(slots, staged.buffers, flow)) is None:
                return None
        finally:
            if issued is None:
                release()
        self._being_read.add(key)
        self._running.enter(read := ShortRead(self._transfers, args, issued.ended, release))
        try:
            count_use(self._tiers, args.chain, args.use, args.first, len(slots), plan)
            if (reason := await read.wait(self._purges)) is not None:
                return Outcome.nothing(args, reason)
            return _served(args, tier, sum(sizes)) if issued.copy_out(places) else None
        finally:
            self._running.leave(read)
            read.leave()


def _served(args: CallArgs, tier: Tier, size_bytes: int) -> Outcome:
    tier.blocks.counters.read_bytes += size_bytes
    count = len(args.chain.keys) - args.first
    return Outcome([True] * count, args.beyond, 0, [(tier.name, args.first, count)])

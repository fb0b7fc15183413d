"""Short gets that one tier in memory can serve whole. Nothing has to wait, so they need no batch, task or deadline.

Such a get does what a `Get` of one batch would, in the same order. Wherever that would wait, promote or fall short,
this changes nothing, and leaves the get to a `Get`.
"""

from kvtier.engine.calls.args import CallArgs, Outcome
from kvtier.engine.calls.pacing import BATCH_BLOCKS
from kvtier.engine.calls.uses import count_use
from kvtier.engine.expiry import Expiry
from kvtier.engine.purges import Purges
from kvtier.memory.buffers import HostBuffers, copy
from kvtier.memory.copier import Copier
from kvtier.policy.tiering import plan_get, survey
from kvtier.runtime.workers import stays_on_the_loop
from kvtier.tiers.stack import TierStack
from kvtier.transfer.flow import Flow

_TURN_BYTES = 2 << 20
_CALL_BYTES = 256 << 10  # a get's own work takes about as long as a copy of so many bytes


class ImmediateGets:
    """Serves a cache's short gets from host memory, in the caller's own task."""

    def __init__(self, tiers: TierStack, copier: Copier, purges: Purges, expiry: Expiry) -> None:
        self._tiers, self._purges, self._expiry = tiers, purges, expiry
        self._link = copier.queues["host_copy"]
        self._spent_bytes = 0

    def owes_a_turn(self) -> bool:
        """Whether the next get should first let other tasks run. A loop of these gets would never do so otherwise."""
        if self._spent_bytes < _TURN_BYTES:
            return False
        self._spent_bytes = 0
        return True

    def serve(self, args: CallArgs, flow: Flow) -> Outcome | None:
        """Return None unless the get is done."""
        tiers, dest, first = self._tiers, args.buffers, args.first
        if dest is None or not tiers.roles.memory or args.layered or dest.on_gpu:
            return None
        size_bytes, count = sum(sizes := dest.sizes), len(sizes)
        if not (0 < count <= BATCH_BLOCKS and stays_on_the_loop(size_bytes, flow.size_bytes)) or args.is_late:
            return None
        plan = plan_get(survey(tiers.all, args.chain.keys[first:]))
        if plan is None or plan.needs_read or plan.promote_to:
            return None
        tier, _, slots = plan.serving
        if len(set(slots)) < count or self._purges.due or self._expiry.due_ns():
            return None
        source = tier.memory(slots)
        if not isinstance(source, HostBuffers) or source.sizes != sizes:
            return None
        if (turn := self._link.try_enter(size_bytes, flow)) is None:
            return None
        try:
            count_use(tiers, args.chain, args.use, first, count, plan)
            copy(source, dest)  # what was looked up stays in place until the loop's next turn, so it needs no pin
        finally:
            self._link.leave([turn])
        tier.blocks.counters.read_bytes += size_bytes
        self._spent_bytes += size_bytes + _CALL_BYTES
        return Outcome([True] * count, args.beyond, 0, [(tier.name, first, count)])

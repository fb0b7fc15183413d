"""Carrying out the table of request states in `kvtier.policy.states`.

Each change of state takes the new reservations before it releases the old ones, so a block is never unprotected in
between. The old ones are released only after the GPU work that reads their pages.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from kvtier.engine.calls.args import CallArgs, PutHints
from kvtier.engine.calls.long_loads import LongLoads
from kvtier.engine.calls.put import Put
from kvtier.engine.calls.transfers import Transfers
from kvtier.engine.hybrid.lookup import SideLookup
from kvtier.engine.recording.journal import Journal
from kvtier.engine.requests.context import Fence, RequestContext, TierReservation, release
from kvtier.engine.requests.prefetch import Prefetcher
from kvtier.engine.requests.slots import RequestSlots
from kvtier.keys import Chain, Key
from kvtier.metrics import CallCounters
from kvtier.policy.checkpoints import last_fork, side_blocks
from kvtier.policy.hits import SideKeys
from kvtier.policy.states import OPEN_STATES, RULES, Event, Home, State, after
from kvtier.runtime.waiting import log_failure
from kvtier.settings import Settings
from kvtier.tiers.stack import TierStack
from kvtier.transfer.flow import Flow, Priority
from kvtier.transfer.overload import OverloadLevel

log = logging.getLogger("kvtier")


class RequestManager:
    """All of a cache's open requests. Its methods run on the event loop."""

    def __init__(
        self,
        settings: Settings,
        tiers: TierStack,
        transfers: Transfers,
        long_loads: LongLoads,
        prefetcher: Prefetcher,
        sides: SideLookup,
        new_put: Callable[[CallArgs, Flow, PutHints], Put],
        journal: Callable[[], Journal | None],
    ) -> None:
        self._chunk_tokens, self._timeout_s = settings.chunk_tokens, settings.transfer.timeout
        self._tiers, self._transfers, self._new_put, self._journal = tiers, transfers, new_put, journal
        self._slots, self._long_loads, self._prefetcher = RequestSlots(settings.long_context), long_loads, prefetcher
        self._sides = sides
        self._open: set[RequestContext] = set()
        self._states = {state.value: 0 for state in OPEN_STATES}

    def begin(self, request: RequestContext) -> None:
        # A request without its keys only takes a slot, for calls that are recorded by themselves.
        has_keys = len(request.chain.keys) == request.tokens // self._chunk_tokens
        if has_keys and (journal := self._journal()):
            request.line = journal.begin(request.chain.keys, request.tokens)
        self._open.add(request)
        self._states[request.state] += 1
        try:
            self._reserve(request)
            self._slots.ask(request)
            self._prefetcher.start(request)
        except Exception:  # the caller gets no request to close
            self.apply(request, Event.CLOSE)
            raise

    def apply(self, request: RequestContext, event: Event, fences: Sequence[Fence] = ()) -> None:
        """`fences` mark the end of the caller's work on the request's pages."""
        before, state = request.state, after(request.state, event)
        if event is Event.PREEMPT and before in OPEN_STATES:
            self._slots.ask(request)
        if state is before:
            return
        request.state, rule = state, RULES[state]
        for name, change in ((before, -1), (state, 1)):
            if name in self._states:
                self._states[name] += change
        if state not in OPEN_STATES:
            if request.line is not None and (journal := self._journal()):
                journal.end(request.line, request.chain.keys[: request.use.counted], request.tokens)
            request.line = None
            self._open.discard(request)
            self._slots.leave(request, "The request is closed.")
        if rule.reservations != RULES[before].reservations:
            earlier, request.reservations, request.has_pages = request.reservations, [], False
            try:
                self._reserve(request)
            finally:
                if state not in OPEN_STATES or not request.is_prefetching:
                    request.stop_prefetch()
                self._release(request, earlier, fences, demote=rule.home is Home.HOST)
        if state is State.WAITING:
            self._prefetcher.start(request)
        if rule.home is None:
            self.finish(request.chain)

    def abandon(self, request: RequestContext) -> None:
        """Close a request that its caller has dropped, unless somebody may still be reading its pages."""
        if request.has_pages and request.state in OPEN_STATES:
            log.warning("A request was dropped without close() after pages(). They stay pinned until the cache closes.")
            self._slots.leave(request, "The request is closed.")
        else:
            self.apply(request, Event.CLOSE)

    def grow(self, request: RequestContext, added: Sequence[Key], long: bool) -> None:
        """Add decoded blocks' keys. A request that has become long queues for a long slot."""
        if request.state in OPEN_STATES:
            request.keys += added
            request.reserve(self._tiers, added)
            if long and not request.long:
                request.use.label = request.use.label._replace(length="long")
                self._slots.ask(request)
            self.apply(request, Event.EXTEND)

    def shrink(self, request: RequestContext, keys: list[Key], chain: Chain, sides: Sequence[SideKeys]) -> None:
        """Go on with a chain that lacks the last keys. Their reservations last until the next change of state."""
        request.keys, request.chain, request.sides = keys, chain, sides
        request.use.counted = min(request.use.counted, len(keys))

    def finish(self, chain: Chain) -> None:
        """Make a conversation's own blocks the first to be evicted: those after the last point at which it branches."""
        indexes = self._tiers.indexes()
        own = chain.keys[last_fork(indexes, chain.keys) :]
        for blocks in indexes:
            slots = blocks.table.find_all(own)
            blocks.finish(slots + side_blocks(blocks, slots))

    def hold_back(self, level: OverloadLevel) -> None:
        self._slots.hold_back(level)
        self._long_loads.hold_back(level.fewer_long)
        self._prefetcher.hold_back(level.throttled)

    def close(self) -> None:
        requests = list(self._open)
        # Waiting requests leave first, so that none is given the slot of one that runs.
        for request in sorted(requests, key=lambda request: request.ready.done()):
            self._slots.leave(request, "The cache is closed.")
        for request in requests:
            self.apply(request, Event.CLOSE)

    def stats(self) -> dict[str, Any]:
        return {
            "states": self._states.copy(),
            "slots": self._slots.stats(),
            "long_loads": self._long_loads.stats(),
            "prefetch": self._prefetcher.stats(),
        }

    def _reserve(self, request: RequestContext) -> None:
        if request.state is State.WAITING:
            request.checkpoint = self._sides.last_checkpoint(request.chain.keys, request.sides)
        request.reserve_all(self._tiers)

    def _release(
        self, request: RequestContext, earlier: list[TierReservation], fences: Sequence[Fence], *, demote: bool
    ) -> None:
        """Release an earlier state's reservations, after the fences and after any copy from HBM to host RAM."""

        def finish(task: object = None) -> None:
            release(earlier)
            self._transfers.released.pulse()
            if request.releasing is task:
                request.releasing = None
            if request.releasing is None and request.state not in OPEN_STATES and not request.released.done():
                request.released.set_result(None)

        chain, in_hbm = request.chain, 0
        try:
            in_hbm = self._blocks_to_demote(chain) if demote else 0
        finally:
            if fences or in_hbm:
                work = self._wind_down(request.releasing, fences, replace(chain, keys=chain.keys[:in_hbm]), request)
                request.releasing = self._transfers.tasks.spawn(work)
                request.releasing.add_done_callback(finish)
            else:
                finish()

    def _blocks_to_demote(self, chain: Chain) -> int:
        """Return how many leading blocks HBM has, if host RAM lacks some of them, and else 0."""
        homes = self._tiers.roles.homes
        if len(homes) < len(Home):
            return 0
        in_hbm = homes[Home.HBM].blocks.held_until(chain.keys, 0)
        return in_hbm if homes[Home.HOST].blocks.held_until(chain.keys, 0) < in_hbm else 0

    async def _wind_down(
        self, earlier: asyncio.Task[None] | None, fences: Sequence[Fence], in_hbm: Chain, request: RequestContext
    ) -> None:
        """Copy to host RAM what only HBM has, and wait for the kernels that still read the pages."""
        args = CallArgs(in_hbm, len(in_hbm.keys), None, self._timeout_s, False)
        flow = Flow(Priority.BACKGROUND, 0, in_hbm.tenant, request.use.label)
        try:
            if in_hbm.keys:
                await self._new_put(args, flow, PutHints(ram_only=True)).run(0, CallCounters())
        except Exception as error:  # the pages must stay pinned for the kernels all the same
            log_failure(error)
        for fence in fences:
            await fence.passed()
        if earlier is not None:
            await asyncio.wait([earlier])

"""Carrying out the table of request states: claims, prefetch, demotion and the end of a conversation."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from kvtier.engine.calls.call import CallArgs
from kvtier.engine.calls.long_loads import LongLoads
from kvtier.engine.calls.promotion import Promotion
from kvtier.engine.calls.put import Put, PutHints
from kvtier.engine.fleet import FIND, ask_fleet
from kvtier.engine.parts import Parts
from kvtier.engine.recording.journal import Journal
from kvtier.engine.requests.context import Fence, RequestContext, release
from kvtier.engine.requests.slots import RequestSlots
from kvtier.index.block_index import fitting
from kvtier.index.reservations import Reservation, Reservations
from kvtier.keys import Chain, Key
from kvtier.metrics import CallCounters
from kvtier.policy.states import OPEN_STATES, RULES, Event, State, after
from kvtier.runtime.link_queue import LinkQueue
from kvtier.runtime.waiting import log_failure
from kvtier.tiers.base import Tier
from kvtier.transfer.flow import Flow, Priority
from kvtier.transfer.overload import OverloadLevel

_LEAN_PREFETCH = 4  # the prefetch share is divided by this under overload

log = logging.getLogger("kvtier")


class RequestManager:
    def __init__(self, parts: Parts, journal: Callable[[], Journal | None]) -> None:
        settings = parts.settings
        self._parts, self._journal = parts, journal
        self._admission = RequestSlots(settings.long_context)
        self.long_loads = LongLoads(parts)
        self._open: set[RequestContext] = set()
        self._states = {state.value: 0 for state in OPEN_STATES}
        self._prefetch_bytes = int(settings.transfer.prefetch_share * settings.host.capacity) if settings.host else 0
        self._prefetch_room = LinkQueue.of(self._prefetch_bytes)
        self._prefetches = CallCounters()

    def begin(self, request: RequestContext) -> None:
        # A long request with no keys only takes a slot, for calls that are noted elsewhere.
        whole = len(request.chain.keys) == request.tokens // self._parts.settings.chunk_tokens
        if whole and (journal := self._journal()):
            request.line = journal.begin(request.chain.keys, request.tokens)
        self._open.add(request)
        self._states[request.state] += 1
        try:
            self._reserve(request, request.chain.keys)
            self._admission.ask(request)
            self._start_prefetch(request)
        except Exception:  # the caller gets no request to close
            self.apply(request, Event.CLOSE)
            raise

    def apply(self, request: RequestContext, event: Event, fences: Sequence[Fence] = ()) -> None:
        """`fences` mark the end of the caller's work on the request's pages."""
        before, state = request.state, after(request.state, event)
        if event is Event.PREEMPT and before in OPEN_STATES:
            self._admission.ask(request)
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
            self._admission.leave(request, "The request is closed.")
        if rule.reservations != RULES[before].reservations:
            held, request.reservations, request.shown = request.reservations, [], False
            try:
                self._reserve(request, request.chain.keys)
            finally:
                if state not in OPEN_STATES or not request.prefetching:
                    self.stop_prefetch(request)
                self._let_go(request, held, fences, demote=rule.home == "host")
        if state is State.WAITING:
            self._start_prefetch(request)
        if rule.home is None:
            self.finish(request.chain)

    def abandon(self, request: RequestContext) -> None:
        """Nobody can close this request any more, but somebody may still be reading its pages."""
        if request.shown and request.state in OPEN_STATES:
            log.warning("A request was dropped without close() after pages(). They stay pinned until the cache closes.")
            self._admission.leave(request, "The request is closed.")
        else:
            self.apply(request, Event.CLOSE)

    def grow(self, request: RequestContext, added: Sequence[Key], long: bool) -> None:
        if request.state in OPEN_STATES:
            request.keys += added
            self._reserve(request, added)
            if long and not request.long:
                request.use.label = request.use.label._replace(length="long")
                self._admission.ask(request)
            self.apply(request, Event.EXTEND)

    def finish(self, chain: Chain) -> None:
        """Send a conversation's own blocks first: those after the last point at which another branches off."""
        found = [(tier.blocks, tier.blocks.table.find_all(chain.keys)) for tier in self._parts.tiers]
        forks = (at for blocks, slots in found for at, slot in enumerate(slots) if blocks.tree.has_sibling(slot))
        own = max(forks, default=0)
        for blocks, slots in found:
            blocks.finish(slots[own:])

    def stop_prefetch(self, request: RequestContext) -> None:
        if request.prefetch is not None:
            request.prefetch.cancel()
        request.prefetch, request.prefetching = None, False

    def hold_back(self, level: OverloadLevel) -> None:
        self._admission.hold_back(level)
        self.long_loads.hold_back(level.fewer_long)
        self._prefetch_room.link.window.widest_bytes = self._prefetch_bytes // (_LEAN_PREFETCH if level.lean else 1)
        self._prefetch_room.start_next()

    def close(self) -> None:
        requests = list(self._open)
        for request in sorted(requests, key=lambda request: request.ready.done()):  # so that no slot is passed on
            self._admission.leave(request, "The cache is closed.")
        for request in requests:
            self.apply(request, Event.CLOSE)

    def stats(self) -> dict[str, Any]:
        room = self._prefetch_room.link
        return {
            "states": self._states.copy(),
            "slots": self._admission.stats(),
            "long_loads": self.long_loads.stats(),
            "prefetch": {
                "capacity_bytes": room.window.widest_bytes,
                "used_bytes": room.in_flight_bytes,
                "blocks": self._prefetches.blocks,
            },
        }

    def _reserve(self, request: RequestContext, keys: Sequence[Key]) -> None:
        reservations = RULES[request.state].reservations
        for tier in self._parts.tiers:
            if keys and tier.reservations is not None and tier.name in reservations:
                request.reservations.append((tier.reservations, tier.reservations.take(keys, reservations[tier.name])))

    def _let_go(
        self,
        request: RequestContext,
        held: list[tuple[Reservations, Reservation]],
        fences: Sequence[Fence],
        *,
        demote: bool,
    ) -> None:
        def let_go(task: object = None) -> None:
            release(held)
            self._parts.released.pulse()
            if request.leaving is task:
                request.leaving = None
            if request.leaving is None and request.state not in OPEN_STATES and not request.released.done():
                request.released.set_result(None)

        chain, in_hbm = request.chain, 0
        try:
            in_hbm = self._to_demote(chain) if demote else 0
        finally:
            if fences or in_hbm:
                work = self._wind_down(request.leaving, fences, replace(chain, keys=chain.keys[:in_hbm]), request)
                request.leaving = self._parts.tasks.spawn(work)
                request.leaving.add_done_callback(let_go)
            else:
                let_go()

    def _to_demote(self, chain: Chain) -> int:
        """Return how many leading blocks HBM has, if host RAM lacks some of them, and else 0."""
        hbm, host = self._parts.tier("hbm"), self._parts.tier("host")
        if hbm is None or host is None:
            return 0
        in_hbm = hbm.blocks.held_until(chain.keys, 0)
        return in_hbm if host.blocks.held_until(chain.keys, 0) < in_hbm else 0

    async def _wind_down(
        self, earlier: asyncio.Task[None] | None, fences: Sequence[Fence], in_hbm: Chain, request: RequestContext
    ) -> None:
        """Copy to host RAM what only HBM has, and wait for kernels that still read the pages."""
        parts = self._parts
        args = CallArgs(in_hbm, len(in_hbm.keys), None, parts.settings.transfer.timeout, False)
        flow = Flow(Priority.BACKGROUND, 0, in_hbm.tenant, request.use.label)
        try:
            await Put(parts, args, flow, CallCounters(), PutHints(ram_only=True)).run(0)
        except Exception as error:  # the pages must stay pinned for the kernels all the same
            log_failure(error)
        for fence in fences:
            await fence.passed()
        if earlier is not None:
            await asyncio.wait([earlier])

    def _start_prefetch(self, request: RequestContext) -> None:
        host = self._parts.tier("host")
        self.stop_prefetch(request)
        if host and self._parts.tiers[-1].durable and self._prefetch_bytes:
            request.prefetch = self._parts.tasks.spawn(self._prefetch(request, host))

    async def _prefetch(self, request: RequestContext, host: Tier) -> None:
        """Its room stays taken until the request has had its blocks, or has gone."""
        parts, chain = self._parts, replace(request.chain, keys=request.keys.copy())
        if parts.held_until(chain.keys) < len(chain.keys):
            await parts.refresh()
            await ask_fleet(parts, chain.keys, FIND, parts.settings.transfer.timeout)
        first = host.blocks.held_until(chain.keys, 0)
        # Half at most, so that one long request cannot keep all others from being prefetched.
        costs = list(
            map(host.blocks.cost, parts.sizes(chain.keys, first, [tier for tier in parts.tiers if tier.durable]))
        )
        count = fitting(costs, self._prefetch_room.link.window.widest_bytes // 2)
        stop, size_bytes = first + count, sum(costs[:count])
        if not size_bytes or ((hbm := parts.tier("hbm")) and hbm.blocks.held_until(chain.keys, 0) >= stop):
            return
        flow = Flow(Priority.PREFETCH, size_bytes, chain.tenant, request.use.label)
        async with self._prefetch_room.turn(size_bytes, replace(flow)):
            request.prefetching = True
            held, request.reservations = request.reservations, []
            try:
                self._reserve(request, request.chain.keys)  # afresh, in case they gave way during the wait
            finally:
                release(held)
            args = CallArgs(replace(chain, keys=chain.keys[:stop]), first, None, None, False, use=request.use)
            await Promotion(parts, args, flow, self._prefetches, host).run(first)
            request.prefetching = False
            if request.state is State.WAITING:
                await asyncio.get_running_loop().create_future()

"""Carrying out the table of request states: claims, prefetch, demotion and the end of a conversation."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from kvtier.engine.calls.call import Order
from kvtier.engine.calls.long_loads import LongLoads
from kvtier.engine.calls.promotion import Lift
from kvtier.engine.calls.put import Hints, Put
from kvtier.engine.fleet import FIND, ask_fleet
from kvtier.engine.parts import Parts
from kvtier.engine.recording.journal import Journal
from kvtier.engine.requests.context import Fence, Visit, release
from kvtier.engine.requests.slots import Admission
from kvtier.index.block_index import fitting
from kvtier.index.reservations import Claim, Claims
from kvtier.keys import Chain, Key
from kvtier.metrics import CallCounters
from kvtier.policy.states import OPEN_STATES, RULES, Event, State, after
from kvtier.runtime.link_queue import Gate
from kvtier.runtime.waiting import log_failure
from kvtier.tiers.base import Tier
from kvtier.transfer.flow import Flow, Priority
from kvtier.transfer.overload import Rung

_LEAN_PREFETCH = 4  # the prefetch share is divided by this under overload

log = logging.getLogger("kvtier")


class Requests:
    def __init__(self, parts: Parts, journal: Callable[[], Journal | None]) -> None:
        settings = parts.settings
        self._parts, self._journal = parts, journal
        self._admission = Admission(settings.long_context)
        self.long_loads = LongLoads(parts)
        self._open: set[Visit] = set()
        self._states = {state.value: 0 for state in OPEN_STATES}
        self._prefetch_bytes = int(settings.transfer.prefetch_share * settings.host.capacity) if settings.host else 0
        self._prefetch_room = Gate.of(self._prefetch_bytes)
        self._prefetches = CallCounters()

    def begin(self, visit: Visit) -> None:
        # A long request with no keys only takes a slot, for calls that are noted elsewhere.
        whole = len(visit.chain.keys) == visit.tokens // self._parts.settings.chunk_tokens
        if whole and (journal := self._journal()):
            visit.line = journal.begin(visit.chain.keys, visit.tokens)
        self._open.add(visit)
        self._states[visit.state] += 1
        try:
            self._claim(visit, visit.chain.keys)
            self._admission.ask(visit)
            self._start_prefetch(visit)
        except Exception:  # the caller gets no request to close
            self.apply(visit, Event.CLOSE)
            raise

    def apply(self, visit: Visit, event: Event, fences: Sequence[Fence] = ()) -> None:
        """`fences` mark the end of the caller's work on the request's pages."""
        before, state = visit.state, after(visit.state, event)
        if event is Event.PREEMPT and before in OPEN_STATES:
            self._admission.ask(visit)
        if state is before:
            return
        visit.state, rule = state, RULES[state]
        for name, change in ((before, -1), (state, 1)):
            if name in self._states:
                self._states[name] += change
        if state not in OPEN_STATES:
            if visit.line is not None and (journal := self._journal()):
                journal.end(visit.line, visit.chain.keys[: visit.use.counted], visit.tokens)
            visit.line = None
            self._open.discard(visit)
            self._admission.leave(visit, "The request is closed.")
        if rule.grips != RULES[before].grips:
            held, visit.claims, visit.shown = visit.claims, [], False
            try:
                self._claim(visit, visit.chain.keys)
            finally:
                if state not in OPEN_STATES or not visit.prefetching:
                    self.stop_prefetch(visit)
                self._let_go(visit, held, fences, demote=rule.home == "host")
        if state is State.WAITING:
            self._start_prefetch(visit)
        if rule.home is None:
            self.finish(visit.chain)

    def abandon(self, visit: Visit) -> None:
        """Nobody can close this request any more, but somebody may still be reading its pages."""
        if visit.shown and visit.state in OPEN_STATES:
            log.warning("A request was dropped without close() after pages(). They stay pinned until the cache closes.")
            self._admission.leave(visit, "The request is closed.")
        else:
            self.apply(visit, Event.CLOSE)

    def grow(self, visit: Visit, added: Sequence[Key], long: bool) -> None:
        if visit.state in OPEN_STATES:
            visit.keys += added
            self._claim(visit, added)
            if long and not visit.long:
                visit.use.label = visit.use.label._replace(length="long")
                self._admission.ask(visit)
            self.apply(visit, Event.EXTEND)

    def finish(self, chain: Chain) -> None:
        """Send a conversation's own blocks first: those after the last point at which another branches off."""
        found = [(tier.blocks, tier.blocks.table.find_all(chain.keys)) for tier in self._parts.tiers]
        forks = (at for blocks, slots in found for at, slot in enumerate(slots) if blocks.tree.has_sibling(slot))
        own = max(forks, default=0)
        for blocks, slots in found:
            blocks.finish(slots[own:])

    def stop_prefetch(self, visit: Visit) -> None:
        if visit.prefetch is not None:
            visit.prefetch.cancel()
        visit.prefetch, visit.prefetching = None, False

    def hold_back(self, rung: Rung) -> None:
        self._admission.hold_back(rung)
        self.long_loads.hold_back(rung.fewer_long)
        self._prefetch_room.link.window.widest_bytes = self._prefetch_bytes // (_LEAN_PREFETCH if rung.lean else 1)
        self._prefetch_room.start_next()

    def close(self) -> None:
        visits = list(self._open)
        for visit in sorted(visits, key=lambda visit: visit.ready.done()):  # so that no slot is passed on
            self._admission.leave(visit, "The cache is closed.")
        for visit in visits:
            self.apply(visit, Event.CLOSE)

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

    def _claim(self, visit: Visit, keys: Sequence[Key]) -> None:
        grips = RULES[visit.state].grips
        for tier in self._parts.tiers:
            if keys and tier.claims is not None and tier.name in grips:
                visit.claims.append((tier.claims, tier.claims.take(keys, grips[tier.name])))

    def _let_go(self, visit: Visit, held: list[tuple[Claims, Claim]], fences: Sequence[Fence], *, demote: bool) -> None:
        def let_go(task: object = None) -> None:
            release(held)
            self._parts.released.pulse()
            if visit.leaving is task:
                visit.leaving = None
            if visit.leaving is None and visit.state not in OPEN_STATES and not visit.released.done():
                visit.released.set_result(None)

        chain, in_hbm = visit.chain, 0
        try:
            in_hbm = self._to_demote(chain) if demote else 0
        finally:
            if fences or in_hbm:
                work = self._wind_down(visit.leaving, fences, replace(chain, keys=chain.keys[:in_hbm]), visit)
                visit.leaving = self._parts.tasks.spawn(work)
                visit.leaving.add_done_callback(let_go)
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
        self, earlier: asyncio.Task[None] | None, fences: Sequence[Fence], in_hbm: Chain, visit: Visit
    ) -> None:
        """Copy to host RAM what only HBM has, and wait for kernels that still read the pages."""
        parts = self._parts
        order = Order(in_hbm, len(in_hbm.keys), None, parts.settings.transfer.timeout, False)
        flow = Flow(Priority.BACKGROUND, 0, in_hbm.tenant, visit.use.label)
        try:
            await Put(parts, order, flow, CallCounters(), Hints(ram_only=True)).run(0)
        except Exception as error:  # the pages must stay pinned for the kernels all the same
            log_failure(error)
        for fence in fences:
            await fence.passed()
        if earlier is not None:
            await asyncio.wait([earlier])

    def _start_prefetch(self, visit: Visit) -> None:
        host = self._parts.tier("host")
        self.stop_prefetch(visit)
        if host and self._parts.tiers[-1].durable and self._prefetch_bytes:
            visit.prefetch = self._parts.tasks.spawn(self._prefetch(visit, host))

    async def _prefetch(self, visit: Visit, host: Tier) -> None:
        """Its room stays taken until the request has had its blocks, or has gone."""
        parts, chain = self._parts, replace(visit.chain, keys=visit.keys.copy())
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
        flow = Flow(Priority.PREFETCH, size_bytes, chain.tenant, visit.use.label)
        async with self._prefetch_room.turn(size_bytes, replace(flow)):
            visit.prefetching = True
            held, visit.claims = visit.claims, []
            try:
                self._claim(visit, visit.chain.keys)  # afresh, in case they gave way during the wait
            finally:
                release(held)
            order = Order(replace(chain, keys=chain.keys[:stop]), first, None, None, False, use=visit.use)
            await Lift(parts, order, flow, self._prefetches, host).run(first)
            visit.prefetching = False
            if visit.state is State.WAITING:
                await asyncio.get_running_loop().create_future()

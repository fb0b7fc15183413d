"""Bringing a waiting request's blocks into host RAM before it runs."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kvtier.engine.calls.args import CallArgs
from kvtier.engine.calls.promotion import Promotion
from kvtier.engine.expiry import Expiry
from kvtier.engine.hybrid.lookup import SideLookup
from kvtier.engine.requests.context import RequestContext, release
from kvtier.index.block_index import fitting
from kvtier.metrics import CallCounters
from kvtier.policy.states import Home, State
from kvtier.runtime.link_queue import LinkQueue
from kvtier.runtime.waiting import Tasks
from kvtier.settings import Settings
from kvtier.tiers.base import Purpose, Tier
from kvtier.tiers.stack import TierStack, leading_sizes
from kvtier.transfer.flow import Flow, Priority

_THROTTLED_DIVISOR = 4  # of the prefetch share, under overload


class Prefetcher:
    """Runs prefetches within `transfer.prefetch_share` of the host tier.

    A prefetch keeps its part of that share until its request has had its blocks, or has gone.
    """

    def __init__(
        self,
        settings: Settings,
        tiers: TierStack,
        tasks: Tasks,
        expiry: Expiry,
        sides: SideLookup,
        new_promotion: Callable[..., Promotion],
    ) -> None:
        self._tiers, self._tasks, self._expiry, self._new_promotion = tiers, tasks, expiry, new_promotion
        self._sides, self._timeout_s = sides, settings.transfer.timeout
        self._share_bytes = 0
        if host := settings.host:
            processes = settings.worker.count if host.path else 1
            self._share_bytes = int(settings.transfer.prefetch_share * host.capacity) // processes
        self._share = LinkQueue.of(self._share_bytes)
        self._counters = CallCounters()

    def start(self, request: RequestContext) -> None:
        request.stop_prefetch()
        if self._share_bytes and self._tiers.below(host := self._tiers.roles.homes[Home.HOST]):
            request.prefetch = self._tasks.spawn(self._prefetch(request, host))

    def hold_back(self, is_throttled: bool) -> None:
        self._share.link.window.widest_bytes = self._share_bytes // (_THROTTLED_DIVISOR if is_throttled else 1)
        self._share.start_next()

    def stats(self) -> dict[str, Any]:
        link, blocks = self._share.link, self._counters.blocks
        return {"capacity_bytes": link.window.widest_bytes, "used_bytes": link.in_flight_bytes, "blocks": blocks}

    async def _prefetch(self, request: RequestContext, host: Tier) -> None:
        tiers, chain = self._tiers, replace(request.chain, keys=request.keys.copy())
        if tiers.held_until(chain.keys, 0, self._expiry.due_ns()) < len(chain.keys):
            await tiers.refresh()
            await tiers.look_up(chain.keys, Purpose.FIND, self._timeout_s, linked=True)
        # One request takes half of the share at most, so that a long one cannot keep all others from being prefetched.
        room_bytes, checkpoint, size_bytes = self._share.link.window.widest_bytes // 2, None, 0
        if request.sides:
            end = (await self._sides.find(chain.keys, request.sides, self._timeout_s)).last
            chain, checkpoint = replace(chain, keys=chain.keys[:end]), self._sides.checkpoint(chain, request.sides, end)
            request.checkpoint = checkpoint.keys
            size_bytes = sum(map(host.blocks.cost, self._sides.sizes_outside_memory(checkpoint.keys)))
            if not 0 < size_bytes <= room_bytes:
                checkpoint, size_bytes = None, 0
        first = host.blocks.held_until(chain.keys, 0)
        costs = list(map(host.blocks.cost, leading_sizes(tiers.below(host), chain.keys, first)))
        stop = first + fitting(costs, room_bytes - size_bytes)
        if any(home.blocks.held_until(chain.keys, 0) >= stop for home in tiers.roles.homes.values()):
            stop = first
        if not (size_bytes := size_bytes + sum(costs[: stop - first])):
            return
        flow = Flow(Priority.PREFETCH, size_bytes, chain.tenant, request.use.label)
        async with self._share.turn(size_bytes, replace(flow)):
            request.is_prefetching = True
            # The reservations are made afresh, since they may have been preempted during the wait.
            earlier, request.reservations = request.reservations, []
            try:
                request.reserve_all(tiers)
            finally:
                release(earlier)
            args = CallArgs(replace(chain, keys=chain.keys[:stop]), first, None, None, False, use=request.use)
            await self._new_promotion(args, flow, target=host).run(first, self._counters)
            if checkpoint is not None:
                args = CallArgs(checkpoint, 0, None, None, False)
                await self._new_promotion(args, flow, target=host).run(0, CallCounters())
            request.is_prefetching = False
            if request.state is State.WAITING:
                await asyncio.get_running_loop().create_future()  # keeps the share until `stop_prefetch`

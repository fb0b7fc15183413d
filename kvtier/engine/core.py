"""The engine: it puts the parts of a cache together, and runs the public classes' calls on them."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from kvtier.engine.calls.args import CallArgs, Outcome, PutHints, RequestUsage
from kvtier.engine.calls.get import Get
from kvtier.engine.calls.layered import LayerDest, LayeredCopy
from kvtier.engine.calls.long_loads import LoadTurn, LongLoads
from kvtier.engine.calls.prefixes import PrefixNotes
from kvtier.engine.calls.promotion import Promotion
from kvtier.engine.calls.put import Put
from kvtier.engine.calls.read import JoinableReads
from kvtier.engine.calls.running import RunningCalls
from kvtier.engine.calls.short import ShortGets
from kvtier.engine.calls.transfers import Transfers
from kvtier.engine.discard import discard
from kvtier.engine.events import BlockEvent
from kvtier.engine.expiry import Expiry
from kvtier.engine.explain import Explainer, Explanation
from kvtier.engine.flush import Flusher
from kvtier.engine.footprint import Footprint, check_ram
from kvtier.engine.gpus import CacheGpus
from kvtier.engine.hybrid.lookup import Reach, SideLookup
from kvtier.engine.hybrid.put import SidePut
from kvtier.engine.hybrid.restore import CheckpointDest, Restore
from kvtier.engine.hybrid.save import CheckpointSource, Saver
from kvtier.engine.lifecycle import STOP_TIMEOUT_S, CallOnLoop, Lifecycle
from kvtier.engine.listing import Listing, ListingFeed
from kvtier.engine.loader import Loader
from kvtier.engine.monitor import Monitor
from kvtier.engine.purges import Purges
from kvtier.engine.recompute import LoadEstimator
from kvtier.engine.recording.journal import Journal
from kvtier.engine.recording.recorder import Recorder
from kvtier.engine.requests.context import Ready
from kvtier.engine.requests.manager import RequestManager
from kvtier.engine.requests.prefetch import Prefetcher
from kvtier.engine.scrubber import Scrubber
from kvtier.engine.stats import Statistics
from kvtier.errors import Reason
from kvtier.keys import Chain, Key, SideChain
from kvtier.memory.copier import Copier
from kvtier.metrics import CallCounters, Kinds
from kvtier.policy.checkpoints import note_short_hit
from kvtier.policy.hits import SideKeys
from kvtier.policy.purge.coverage import targets_of
from kvtier.policy.purge.rules import Target
from kvtier.policy.states import Home
from kvtier.runtime import clock
from kvtier.runtime.waiting import Tasks
from kvtier.runtime.workers import run_alone
from kvtier.settings import Settings
from kvtier.tiers import registry
from kvtier.tiers.base import Purpose
from kvtier.tiers.catalog import ServedNames
from kvtier.tiers.context import TierContext, life_cs
from kvtier.tiers.stack import TierStack, leading_sizes
from kvtier.transfer.flow import Flow, Label, Priority

log = logging.getLogger("kvtier")


class Engine(Lifecycle):
    """One cache's tiers and all that works on them.

    It belongs to the event loop that opens it. Any thread may call `check`, `lookup`, `label` and `stats`.
    """

    def __init__(self, settings: Settings, block_bytes: int | None = None) -> None:
        """`block_bytes` is for a cache whose blocks all have one size."""
        super().__init__()
        self.settings, self._block_bytes = settings, block_bytes
        self._tasks, self._ages, self._copier = Tasks(), clock.AgeClock(), Copier(settings.transfer)
        self.tiers = tiers = TierStack()
        self._transfers, self._running = Transfers(self._tasks, self._copier), RunningCalls()
        scrubber = Scrubber(tiers, self._tasks)
        self.purges = Purges(tiers, self._tasks, scrubber, self._running.stop_purged)
        self.expiry = Expiry(tiers, self._tasks, self._ages, life_cs(settings))
        self.prefixes, reads = PrefixNotes(), JoinableReads()

        common = settings, tiers, self._transfers, self.purges, self.expiry
        self._new_put = partial(Put, *common, self.prefixes)
        self._new_get, self._new_promotion = partial(Get, *common, reads), partial(Promotion, *common, reads)

        self._new_side_put = partial(SidePut, *common, self.prefixes)
        self.sides = SideLookup(tiers, self.expiry, self.find)
        self._saver = Saver(tiers, self.sides, self._store, self._store_sides)

        long_loads = LongLoads(settings)
        prefetcher = Prefetcher(settings, tiers, self._tasks, self.expiry, self.sides, self._new_promotion)
        self.requests = RequestManager(
            settings, tiers, self._transfers, long_loads, prefetcher, self.sides, self._new_put, self._journal
        )
        ticks = self.purges.tick, self.expiry.tick, scrubber.tick
        self._monitor = Monitor(settings.overload, tiers, self._copier, self._tasks, ticks, self.requests.hold_back)
        self._flusher = Flusher(tiers, self._transfers, settings.transfer.timeout)
        self.statistics = Statistics(settings, tiers, self._copier)
        self._estimator = LoadEstimator(tiers, self._copier, settings.chunk_tokens)
        self._explainer = Explainer(tiers, settings.chunk_tokens)
        short = ShortGets(tiers, self._transfers, self.purges, self.expiry, self._running, reads)
        self._loader = Loader(
            self._running, short, long_loads, self._estimator, self._explainer, self.statistics, self._new_load
        )
        self._kinds, self.names = Kinds(), ServedNames()
        self.gpus = CacheGpus(settings, self._tasks)
        self._recorder: Recorder | None = None

    def open(self, call_on_loop: CallOnLoop | None = None, *, may_guess_gpu: bool = False) -> Coroutine[Any, Any, None]:
        """`call_on_loop` is for a cache that has a thread of its own. Only the caller's thread knows its GPU."""
        self.check_process()
        if self._opening is None:
            self.gpus.choose(may_guess=may_guess_gpu)
        return self._open_once(self._open_tiers, call_on_loop)

    def is_long(self, tokens: int) -> bool:
        return tokens > self.settings.long_context.threshold_tokens

    def label(self, tokens: int, kind: str = "") -> Label:
        return Label("long" if self.is_long(tokens) else "short", self._kinds.label(kind))

    def journal(self, use: RequestUsage | None = None) -> Journal | None:
        """Return where to record a call, if anywhere. A request's calls are recorded as one, by `RequestManager`."""
        if self._recorder is None or use is not None:
            return None
        self.check_loop()
        return self._journal()

    def lookup(self, keys: Sequence[Key]) -> int:
        self.check()
        return self._held_until(keys)

    async def find(self, keys: Sequence[Key], timeout_s: float | None, first: int = 0, *, linked: bool = True) -> int:
        """Return the position of the first key, from `first` on, that is not held, after asking other processes."""
        self.check_loop()
        if self.purges.due or self._held_until(keys, first) < len(keys) or self.tiers.roles.remote:
            try:
                async with asyncio.timeout(timeout_s) as deadline:
                    await self.purges.apply()
                    await self.tiers.refresh()
                    await self.tiers.look_up(keys[first:], Purpose.FIND, None, linked=linked)
            except TimeoutError:
                if not deadline.expired():
                    raise
            except asyncio.CancelledError:
                if not ((task := asyncio.current_task()) and task.cancelling()):
                    self.check()  # the caller was not cancelled: a close has cancelled the work that it waited for
                raise
            if self._tasks.was_stopped:
                self.check()
        return first if self.purges.due else self._held_until(keys, first)

    async def sizes(self, keys: Sequence[Key], timeout_s: float | None) -> list[int | None]:
        """Return the size of each key's block, or None if it is not held, after asking other processes."""
        await self.find(keys, timeout_s, linked=False)
        return [None] * len(keys) if self.purges.due else self.tiers.sizes(keys, self.expiry.due_ns())

    async def look_ahead(
        self, keys: Sequence[Key], timeout_s: float | None, first: int, sides: Sequence[SideKeys] = ()
    ) -> Reach:
        """Look up before a get, in part of the get's time, so that a hung drive leaves some for the other tiers."""
        reach = await self.sides.find(keys, sides, None if timeout_s is None else timeout_s / 4, first)
        note_short_hit(self.tiers.indexes(), keys, max(reach.last, first), reach.matched)
        return reach

    async def put(self, args: CallArgs, hints: PutHints) -> Outcome:
        self.check_loop()
        return self._refusal(args) or await self._store(args, hints)

    async def put_side(self, args: CallArgs, hints: PutHints, side: SideKeys) -> Outcome:
        """Put one side's blocks, for the positions of a chain from `first` on."""
        self.check_loop()
        if refusal := self._refusal(args):
            return refusal
        with self._running.series():
            return await self._saver.save_side(args, hints, side)

    async def save(self, args: CallArgs, hints: PutHints, source: CheckpointSource) -> Outcome:
        """Put a chain, and then its windows and states."""
        self.check_loop()
        if refusal := self._refusal(args):
            return refusal
        with self._running.series():
            return await self._saver.save(args, hints, source)

    async def persist(self, args: CallArgs, hints: PutHints, sides: Sequence[SideKeys]) -> None:
        """Copy the checkpoint at the end of an answer from memory to the slower tiers."""
        self.check_loop()
        with self._running.series():
            await self._saver.persist(args, hints, sides)

    async def get(self, args: CallArgs) -> Outcome:
        """Without buffers, the blocks are brought into the HBM tier."""
        self.check_loop()
        if refusal := self._refusal(args):
            return refusal
        began_s, flow = clock.now_s(), self._flow(args)
        if isinstance(args.chain, SideChain):
            return await self._loader.load(args, flow, CallCounters())
        if self._estimator.may_decline(args):
            await self.look_ahead(args.chain.keys, args.timeout_s, args.first)
            self.check()
            args = args.after(clock.now_s() - began_s)
        return await self._loader.get(args, flow, began_s)

    async def by_layer(
        self, args: CallArgs, dest: LayerDest, get: Callable[[CallArgs], Coroutine[Any, Any, Outcome]]
    ) -> tuple[Outcome, LayeredCopy]:
        """Run a get or a restore up to where its blocks are in memory. Return with their copy to `dest` running."""
        self.check_loop()
        began_s, removals, copy = clock.now_s(), self.purges.removals, LayeredCopy(self._transfers, dest, Ready(None))
        self._running.add_copy(copy, args.chain)
        if (use := args.use) is not None:
            use.copies.add(copy)
            copy.ended.add_done_callback(lambda _: use.copies.remove(copy))
        try:
            outcome = await get(replace(args, layered=copy))
            # A purge that came meanwhile may not be waiting for this get, which must then not return after it.
            left_s = args.after(clock.now_s() - began_s).timeout_s if self.purges.removals == removals else 0
            await copy.start(args.first + sum(outcome.each), self._flow(args), left_s)
        except BaseException:
            copy.end()
            raise
        return outcome, copy

    async def restore(self, args: CallArgs, reach: Reach, dest: CheckpointDest) -> Outcome:
        """Load a chain up to the last position of `reach` whose checkpoint arrives too."""
        self.check_loop()
        if refusal := self._refusal(args):
            return refusal
        restore = Restore(self.sides, self._tasks, dest)
        outcome = await self._loader.restore(restore, args, restore.with_room(reach.ends), self._flow(args))
        if loaded := sum(outcome.each):
            self._saver.note_hit(args.chain.keys[args.first + loaded - 1])
        return outcome

    def report_prefill(self, namespace: bytes, start: int, stop: int, seconds: float) -> None:
        self._estimator.report_prefill(namespace, start, stop, seconds)
        self.statistics.count_prefill(seconds)

    async def explain(self, chain: Chain, sides: Sequence[SideKeys] = ()) -> Explanation:
        if not self.settings.enabled:
            return Explanation(0, Reason.DISABLED.value, None, "The cache is turned off: enabled is false.")
        reach = await self.sides.find(chain.keys, sides, self.settings.transfer.timeout)
        if self.expiry.due_ns():
            await self.expiry.sweep()
        if missing := self.sides.missing(sides, reach.matched):
            return self._explainer.explain_checkpoint(missing[0], reach.matched, reach.last)
        return self._explainer.explain(chain.keys, self._held_until(chain.keys))

    def done(self, chain: Chain) -> None:
        self.check()
        self.on_loop(lambda: self.requests.finish(chain))

    async def discard(self, keys: Sequence[Key]) -> None:
        self.check_loop()
        await discard(self.tiers, keys)

    async def held(self, listing: Listing) -> list[BlockEvent]:
        """List a view's blocks, after asking other processes. It runs as a task of the cache's, which a close ends."""
        self.check_loop()

        async def list_held() -> list[BlockEvent]:
            await self.purges.apply()
            await self.tiers.refresh()
            while self.expiry.due_ns():
                await self.expiry.sweep()
            return await listing.held()

        try:
            return await self._tasks.spawn(list_held(), logged=False)
        except asyncio.CancelledError:
            if not ((task := asyncio.current_task()) and task.cancelling()):
                self.check()
            raise

    def follow(self, listing: Listing, callback: Callable[[BlockEvent], object]) -> ListingFeed:
        return ListingFeed(listing, self._tasks, callback)

    async def flush(self) -> bool:
        self.check_loop()
        return await self._flusher.flush()

    async def purge(self, targets: list[Target], timeout_s: float | None) -> None:
        self.check_loop()
        await self.purges.purge(targets, timeout_s)

    async def targets_of(self, chain: Chain, first: int) -> list[Target]:
        """Return the targets that cover a chain's key at `first`, and all that follow it in any chain."""
        await self.find(chain.keys, self.settings.transfer.timeout, linked=chain.linked)
        keys = set(chain.keys[first:])
        discarded = [place for tier in self.tiers for place in tier.discarded(keys)]
        return targets_of(chain, first, self.tiers.indexes(), discarded)

    def stats(self) -> dict[str, Any]:
        own = {"requests": self.requests.stats(), "memory": asdict(self._footprint())}
        return self.statistics.report() | own | self._monitor.stats()

    def _footprint(self) -> Footprint:
        return Footprint.of(self.settings, gpus=len(self.gpus.with_scratch))

    def _refusal(self, args: CallArgs) -> Outcome | None:
        """Return the outcome of a call that cannot begin."""
        if not self.settings.enabled:
            return Outcome.nothing(args, Reason.DISABLED)
        return None if args.gpu is None or self.gpus.use(args.gpu) else Outcome.nothing(args, Reason.FULL)

    def _held_until(self, keys: Sequence[Key], position: int = 0) -> int:
        return self.tiers.held_until(keys, position, self.expiry.due_ns())

    def _journal(self) -> Journal | None:
        return self._recorder.journal if self._recorder else None

    def _flow(self, args: CallArgs) -> Flow:
        chain = args.chain
        if args.buffers is None:
            in_place = self.tiers.roles.homes[Home.HBM].blocks.held_until(chain.keys, 0)
            size_bytes = sum(leading_sizes(self.tiers.all, chain.keys, in_place))
        else:
            size_bytes = sum(args.buffers.sizes)
        label = args.label or (args.use.label if args.use else self.label(chain.reach * self.settings.chunk_tokens))
        return Flow(Priority.WAITED, size_bytes, chain.tenant, label)

    def _store(self, args: CallArgs, hints: PutHints) -> Coroutine[Any, Any, Outcome]:
        return self._running.run(self._new_put(args, self._flow(args), hints), 0, self.statistics.puts)

    def _store_sides(self, args: CallArgs, hints: PutHints) -> Coroutine[Any, Any, Outcome]:
        """Side blocks are left out of the counts of calls, whose blocks stand for tokens."""
        return self._running.run(self._new_side_put(args, self._flow(args), hints), 0, CallCounters())

    def _new_load(self, args: CallArgs, flow: Flow, turn: LoadTurn | None) -> Get:
        if args.buffers is None:
            return self._new_promotion(args, flow, turn, target=self.tiers.roles.homes[Home.HBM])
        return self._new_get(args, flow, turn)

    async def _open_tiers(self) -> None:
        settings = self.settings
        check_ram(settings)
        if settings.trace is not None:
            self._recorder = await Recorder.open(settings.trace, settings.chunk_tokens, self.tiers, self._held_until)
        self.expiry.note_opening()
        context = TierContext(
            settings=settings,
            copier=self._copier,
            ages=self._ages,
            tasks=self._tasks,
            released=self._transfers.released,
            stack=self.tiers,
            purger=self.purges,
            namespaces=self.expiry.namespaces,
            names=self.names,
            on_service_change=self._transfers.cancel_stranded_write_backs,
            on_stuck=self._transfers.give_up_on,
            check_ram=partial(check_ram, settings),
            block_bytes=self._block_bytes,
            device=self.gpus.hbm_device,
            numa_node=await self.gpus.open(),
        )
        for tier_type in registry.configured(settings):
            self.tiers.append(tier := await tier_type.open(context))
            registry.check(self.tiers, settings)
            await tier.start()
        await self.gpus.pin_at_open([tier.arena for tier in self.tiers if tier.arena])
        await self._monitor.start()
        log.info("Opened %s: %s.", ", ".join(tier.name for tier in self.tiers), self._footprint())

    async def _drain(self) -> bool:
        self.requests.close()
        await self._running.drain(self.settings.transfer.timeout)
        return not self._has_opened or await self._flusher.last_flush()

    async def _release(self) -> None:
        self._monitor.stop()
        idle = await self._tasks.stop(STOP_TIMEOUT_S)
        self._running.note_drive_abandoned()
        async with AsyncExitStack() as stack:  # the last runs first, and each runs even if another raises
            stack.callback(self.gpus.close)
            if self._recorder is not None:
                stack.push_async_callback(self._recorder.close)
            for tier in self.tiers:
                if tier.staging and idle:
                    stack.push_async_callback(run_alone, tier.staging.arena.close)
            stack.callback(self._copier.close, wait=idle)
            for tier in self.tiers:
                stack.push_async_callback(tier.close, idle=idle)

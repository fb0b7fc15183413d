"""The engine's life: opening the tiers, running calls on them, and closing."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, TypeVar

from kvtier.engine import opening
from kvtier.engine.calls.call import Call, CallArgs, Outcome, RequestUsage
from kvtier.engine.calls.get import Get
from kvtier.engine.calls.long_loads import LoadTurn
from kvtier.engine.calls.promotion import Promotion
from kvtier.engine.calls.put import Put, PutHints
from kvtier.engine.fleet import FIND, ask_fleet
from kvtier.engine.flush import Flusher
from kvtier.engine.footprint import Footprint
from kvtier.engine.loads import Explanation, Loads
from kvtier.engine.monitor import Monitor
from kvtier.engine.parts import Parts
from kvtier.engine.reattach import Reattacher
from kvtier.engine.recording.journal import Journal
from kvtier.engine.recording.recorder import Recorder
from kvtier.engine.requests.manager import RequestManager
from kvtier.engine.stats import staging_stats, tier_stats
from kvtier.errors import KVTierError, Reason
from kvtier.keys import Chain, Key
from kvtier.memory.arena import Arena, Register
from kvtier.metrics import Kinds
from kvtier.policy.purge.coverage import targets_of
from kvtier.policy.purge.rules import Target
from kvtier.runtime import clock, forks
from kvtier.runtime.shutdown import ShutdownHook, start_task
from kvtier.runtime.waiting import running_loop
from kvtier.runtime.workers import run_alone
from kvtier.settings import Settings
from kvtier.transfer.flow import Flow, Label, Priority

if TYPE_CHECKING:
    from kvtier.tiers.hbm import HbmTier

T = TypeVar("T")

_STOP_TIMEOUT_S = 1.0

log = logging.getLogger("kvtier")


class Engine:
    """Belongs to the event loop that opens it. `check`, `lookup`, `label` and `stats` are for any thread."""

    def __init__(self, settings: Settings, block_bytes: int | None = None) -> None:
        """`block_bytes` is for a cache whose blocks all have one size."""
        self.settings = settings
        self.parts = Parts(settings)
        self.loads, self.requests = Loads(self.parts), RequestManager(self.parts, self._journal)
        self.hop: Callable[[Callable[[], Any]], Any] | None = None
        """How other threads run a function on the loop, for a cache that has a thread of its own."""
        self._watch = Monitor(self.parts, self.requests)
        self._kinds = Kinds()
        self._block_bytes = block_bytes
        self.hbm: HbmTier | None = None
        self.hbm_device: Any = None
        """The HBM tier's `torch.device`."""
        self._pid = os.getpid()
        self.loop: asyncio.AbstractEventLoop | None = None
        self._opening: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._drain_timeout: asyncio.Timeout | None = None
        self._open = False
        self._calls: dict[Call, asyncio.Future[None]] = {}
        self._recorder: Recorder | None = None
        self._unpinned: list[Arena] = []
        self._flusher, self._shutdown = Flusher(self.parts), ShutdownHook(self._close_at_exit)
        self.parts.purges.stop_calls = self._stop_calls
        self.parts.purges.reattach = Reattacher(self.parts).run

    def open(self, register: Register | None = None) -> Coroutine[Any, Any, None]:
        """`hbm.device = "cuda"` means the current device of the thread that calls this."""
        if self._pid != os.getpid():
            raise KVTierError(forks.REFUSAL)
        if self.settings.hbm is not None and self._opening is None:
            from kvtier.memory import gpu, hbm_pool

            self.hbm_device = hbm_pool.resolve_device(self.settings.hbm.device)
            if streams := gpu.gpu_for(self.hbm_device):
                register = streams.register
        return self._open_once(register)

    def check(self) -> None:
        if self._pid != os.getpid():
            raise KVTierError(forks.REFUSAL)
        if self._closing is not None:
            raise KVTierError("The cache is closed.")
        if not self._open:
            raise KVTierError("The cache is not open. Use it in `async with`, or `await cache.open()` first.")

    @property
    def is_open(self) -> bool:
        return self._open and self._closing is None and self._pid == os.getpid()

    def check_thread(self) -> None:
        self.check()
        if self.hop is None:
            self._bind()

    def on_loop(self, work: Callable[[], T]) -> T:
        if self.hop is not None:
            result: T = self.hop(work)
            return result
        self._bind()
        return work()

    def is_long(self, tokens: int) -> bool:
        return tokens > self.settings.long_context.threshold_tokens

    def label(self, tokens: int, kind: str = "") -> Label:
        return Label("long" if self.is_long(tokens) else "short", self._kinds.label(kind))

    def journal(self, use: RequestUsage | None = None) -> Journal | None:
        """Return where to note a call, if anywhere. The calls of a request are noted as one, by `RequestManager`."""
        if self._recorder is None or use is not None:
            return None
        self._check_loop()
        return self._journal()

    def lookup(self, keys: Sequence[Key]) -> int:
        self.check()
        return self.parts.held_until(keys)

    async def find(self, keys: Sequence[Key], timeout_s: float | None, first: int = 0, *, linked: bool = True) -> int:
        """Return the position of the first key, from `first` on, that is not held."""
        self._check_loop()
        parts = self.parts
        if parts.purges.due or parts.held_until(keys, first) < len(keys) or parts.shared is not None:
            try:
                async with asyncio.timeout(timeout_s) as deadline:
                    await parts.purges.apply()
                    await parts.refresh()
                    await ask_fleet(parts, keys[first:], FIND, None, linked=linked)
            except TimeoutError:
                if not deadline.expired():
                    raise
            except asyncio.CancelledError:
                if not ((task := asyncio.current_task()) and task.cancelling()):
                    self.check()  # a close has cancelled what this waited for, and not this caller
                raise
        return first if parts.purges.due else parts.held_until(keys, first)

    async def look_ahead(self, keys: Sequence[Key], timeout_s: float | None, first: int) -> int:
        """`find` before a get. A hung drive must leave it time for the other tiers."""
        return await self.find(keys, None if timeout_s is None else timeout_s / 4, first)

    async def put(self, args: CallArgs, hints: PutHints) -> Outcome:
        self._check_loop()
        return await self._run(Put(self.parts, args, self._flow(args), self.parts.puts, hints), 0)

    async def get(self, args: CallArgs) -> Outcome:
        """An order without buffers is for the HBM tier."""
        self._check_loop()
        parts, began_s, flow = self.parts, clock.now_s(), self._flow(args)
        if self.loads.is_choosy(args):
            await self.look_ahead(args.chain.keys, args.timeout_s, args.first)
            self.check()
            args = self.loads.trim(args, flow)
            if args.timeout_s is not None:
                args = replace(args, timeout_s=args.timeout_s - (clock.now_s() - began_s))
        long_loads, turn = self.requests.long_loads, None
        try:
            if args.buffers is None:
                call: Get = Promotion(parts, args, flow, parts.gets, parts.tiers[0])
            else:
                call = Get(parts, args, flow, parts.gets)
            if args.use is not None and args.use.label.length == "long" and long_loads.limit is not None:
                turn = call.turn = LoadTurn(long_loads, args.chain, flow)
            outcome = await self._run(call, args.first)
        finally:
            if turn is not None:
                turn.give_back()
            self.loads.forget(flow)
        self.loads.record(args, outcome, clock.now_s() - began_s)
        return outcome

    async def explain(self, chain: Chain) -> Explanation:
        await self.find(chain.keys, self.settings.transfer.timeout)
        if self.parts.expiry.due_ns():
            await self.parts.expiry.sweep()
        return self.loads.explain(chain)

    def done(self, chain: Chain) -> None:
        self.check()
        self.on_loop(lambda: self.requests.finish(chain))

    def pin_for_gpu(self, register: Register) -> None:
        """Start registering host memory with a GPU's driver, once. Copies work meanwhile, more slowly."""
        self._check_loop()
        arenas, self._unpinned = self._unpinned, []
        if arenas:
            self.parts.tasks.spawn(_register(arenas, register))

    async def flush(self) -> bool:
        self._check_loop()
        return await self._flusher.flush()

    async def purge(self, targets: list[Target], timeout_s: float | None) -> None:
        self._check_loop()
        await self.parts.purges.purge(targets, timeout_s)

    async def targets_of(self, chain: Chain, first: int) -> list[Target]:
        """Return the targets that cover a chain's key at `first`, and all that follow it in any chain."""
        await self.find(chain.keys, self.settings.transfer.timeout, linked=chain.linked)
        return targets_of(chain, first, [tier.blocks for tier in self.parts.tiers])

    async def close(self) -> None:
        if self._pid != os.getpid() or (self._closing is not None and self._closing.done()):
            return
        self._bind()
        self._closing = self._closing or start_task(self._close())
        await asyncio.shield(self._closing)

    def stats(self) -> dict[str, Any]:
        parts, ssd = self.parts, self.parts.ssd
        return {
            "io": ssd.access.io if ssd else None,
            "tiers": {tier.name: tier_stats(tier) for tier in parts.tiers},
            "put": asdict(parts.puts),
            "get": asdict(parts.gets),
            "latency": self.loads.stats(),
            "links": {name: queue.stats() for name, queue in parts.queues.copy().items()},
            "staging": staging_stats(list(parts.stagings.values())),
            "requests": self.requests.stats(),
            "memory": asdict(Footprint.of(self.settings)),
            **self._watch.stats(),
        }

    def _journal(self) -> Journal | None:
        return self._recorder.journal if self._recorder else None

    def _flow(self, args: CallArgs) -> Flow:
        chain = args.chain
        if args.buffers is None:
            hbm, *below = self.parts.tiers
            size_bytes = sum(self.parts.sizes(chain.keys, hbm.blocks.held_until(chain.keys, 0), below))
        else:
            size_bytes = sum(args.buffers.sizes)
        label = args.use.label if args.use else self.label(len(chain.keys) * self.settings.chunk_tokens)
        return Flow(Priority.WAITED, size_bytes, chain.tenant, label)

    def _stop_calls(self, is_covered: Callable[[Chain], bool]) -> list[asyncio.Future[None]]:
        covered = [call for call in self._calls if call.epoch is not None and is_covered(call.chain)]
        for call in covered:
            call.expire(Reason.PURGED)
        return [self._calls[call] for call in covered]

    def _bind(self) -> None:
        running = running_loop()
        self.loop = self.loop or running
        if self.loop is not running:
            raise KVTierError(
                "The cache belongs to the event loop that opened it. For other threads, use its Blocking twin."
            )

    def _check_loop(self) -> None:
        self.check()
        self._bind()

    async def _open_once(self, register: Register | None) -> None:
        if self._closing is not None:
            raise KVTierError("The cache is closed, and cannot be opened again. Make a new one.")
        self._bind()
        if self._opening is None:
            await self._shutdown.install()
            self._opening = start_task(self._open_tiers(register))
        try:
            await self._opening
        except BaseException:
            was_closed, task = self._closing is not None, asyncio.current_task()
            await self.close()
            if was_closed and task is not None and not task.cancelling():
                raise KVTierError("The cache was closed while it was opening.") from None
            raise

    async def _open_tiers(self, register: Register | None) -> None:
        settings, parts = self.settings, self.parts
        if settings.trace is not None:
            self._recorder = await Recorder.open(parts, settings.trace)
        self.hbm = await opening.open_ram(parts, self.hbm_device, self._block_bytes, self._unpinned)
        await opening.open_ssd(parts, self._unpinned)
        await opening.open_shared(parts, self._unpinned)
        if register is not None:
            arenas, self._unpinned = self._unpinned, []
            await _register(arenas, register)
        await self._watch.start()
        self._open = True
        log.info("Opened %s: %s.", ", ".join(tier.name for tier in parts.tiers), Footprint.of(settings))

    async def _run(self, call: Call, position: int) -> Outcome:
        self._calls[call] = asyncio.get_running_loop().create_future()
        try:
            return await call.run(position)
        finally:
            self._calls.pop(call).set_result(None)

    async def _close_at_exit(self, flush_s: float) -> None:
        """Close, and give up on calls and writes after `flush_s`, also in a close that has begun already."""

        def give_up() -> None:
            if self._drain_timeout is not None:
                self._drain_timeout.reschedule(0)

        timer = asyncio.get_running_loop().call_later(flush_s, give_up)
        try:
            await self.close()
        finally:
            timer.cancel()

    async def _drain(self) -> bool:
        """Let running calls end, and flush. Return whether every write reached the store."""
        try:
            if self._calls:
                await asyncio.wait(self._calls.values(), timeout=self.settings.transfer.timeout)
        finally:
            for call in self._calls:
                call.expire(Reason.CLOSED)
        return not self._open or await self._flusher.last_flush()

    async def _close(self) -> None:
        parts, flushed = self.parts, False
        if self._opening is not None and self._opening.cancel():
            await asyncio.wait([self._opening], timeout=_STOP_TIMEOUT_S)
        try:
            self.requests.close()
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as self._drain_timeout:
                    flushed = await self._drain()
            if not flushed:
                log.warning("The cache is closing, and some recent blocks did not reach the store.")
        finally:
            self._drain_timeout = None
            parts.chores.clear()
            idle = await parts.tasks.stop(_STOP_TIMEOUT_S)
            for call in self._calls:
                call.note_drive_abandoned()
            async with AsyncExitStack() as stack:  # last first, and each even if another raises
                stack.push_async_callback(self._shutdown.remove)
                if self._recorder is not None:
                    stack.push_async_callback(self._recorder.close)
                for staging in parts.stagings.values() if idle else ():
                    stack.push_async_callback(run_alone, staging.arena.close)
                stack.callback(parts.copier.close, wait=idle)
                for tier in parts.tiers:
                    stack.push_async_callback(tier.close, idle=idle)
                stack.callback(self._watch.stop)


async def _register(arenas: list[Arena], register: Register) -> None:
    for arena in arenas:
        await run_alone(arena.register, register)

"""What the requests of both caches have in common: the slot, preemption and closing.

A request's methods run on the caller's thread. Its state is a `RequestContext`, which only the cache's event loop
changes, so each change is sent there.
"""

import asyncio
import weakref
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar, cast

from kvtier.api.options import MAX_REPORTED, checked_seconds, put_hints
from kvtier.engine.calls.args import CallArgs, Outcome, RequestUsage
from kvtier.engine.core import Engine
from kvtier.engine.requests.context import Fence, Ready, RequestContext, RunningLoad
from kvtier.errors import KVTierError
from kvtier.keys import Chain, Key
from kvtier.limits import whole_number
from kvtier.metrics import MAX_KIND_CHARACTERS
from kvtier.policy.hits import SideKeys
from kvtier.policy.states import OPEN_STATES, RULES, Event, Home, State

if TYPE_CHECKING:
    from kvtier.tiers.hbm import HbmTier

T = TypeVar("T")


class BaseRequest:
    """An open request. `async with` waits for its slot, and closes it at the end.

    A request that is still open when it is garbage-collected is closed then.
    """

    def __init__(
        self,
        engine: Engine,
        chain: Chain,
        tokens: int,
        kind: str,
        prompt_id: int | None,
        timeout_s: float | None,
        sides_of: Callable[[Sequence[Key]], Sequence[SideKeys]] = lambda _: (),
    ) -> None:
        if not isinstance(kind, str) or len(kind) > MAX_KIND_CHARACTERS or not kind.isprintable():
            raise KVTierError(f"kind must be printable text of at most {MAX_KIND_CHARACTERS} characters.")
        keys = list(chain.keys)  # `RequestManager.grow` appends to this list, so calls must not be given it whole
        self._engine, self._chain, self._tokens = engine, replace(chain, keys=keys), tokens
        self._hints = put_hints("decode", prompt_id, len(chain.keys), prompt_blocks=len(chain.keys))
        self._ready_tokens = 0  # tokens that were loaded or reported as computed
        self._fence_makers: dict[object, Callable[[], Fence]] = {}
        engine.check()
        usage, loop = RequestUsage(engine.label(tokens, kind)), engine.loop
        self._context = context = RequestContext(self._chain, keys, timeout_s, usage, Ready(loop), Ready(loop), tokens)
        context.sides = sides_of(keys)
        engine.on_loop(partial(engine.requests.begin, context))
        self._abandon = weakref.finalize(self, _abandon, engine, context)
        self._abandon.atexit = False

    @property
    def state(self) -> str:
        """waiting, prefill, decode, idle or finished."""
        return self._context.state.value

    @property
    def ready(self) -> Ready:
        """Done when the request has its slot. Fails with `Overloaded` if none comes in time."""
        return self._context.ready

    def preempt(self) -> Ready:
        """Stop a load, give up the pins and the slot, and go to the back of the queue. Return the new `ready`."""
        self._check()
        self._interrupt(Event.PREEMPT)
        return self.ready

    def report_prefill(self, tokens: int, seconds: float) -> None:
        """Say how long it took to compute `tokens` more tokens. From then on a get may decline a slow load."""
        self._check()
        if (tokens := whole_number(tokens, "tokens")) > MAX_REPORTED:
            raise KVTierError(f"tokens must be at most {MAX_REPORTED}.")
        seconds = checked_seconds(seconds)
        if tokens:
            start = max(min(self._ready_tokens, self._tokens - tokens), 0)
            self._ready_tokens = start + tokens
            report = self._engine.report_prefill
            self._engine.on_loop(partial(report, self._chain.namespace, start, start + tokens, seconds))

    def close(self, *, done: bool = False) -> Ready:
        """Stop a load, and release everything. `done` says that the conversation is over too. Safe to repeat.

        The slot is free on return. The pins are released after the load's copy in flight and the GPU work that is
        queued now, and the result is done then.
        """
        if self._engine.is_open:
            self._interrupt(Event.DONE if done else Event.CLOSE)
        self._abandon.detach()
        return self._context.released

    async def __aenter__(self) -> Self:
        try:
            await self._run()
        except BaseException:
            self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def _check(self) -> None:
        self._engine.check_thread()
        if self._context.state not in OPEN_STATES:
            raise KVTierError("The request is closed.")

    def _hbm(self) -> "HbmTier":
        if (hbm := self._engine.tiers.roles.homes.get(Home.HBM)) is None:
            raise KVTierError("pages() shows blocks in the HBM tier, and there is none. Set hbm.capacity, or use get.")
        return cast("HbmTier", hbm)

    async def _load_pages(self, args: CallArgs) -> Outcome:
        """Bring blocks into the HBM tier. On return, every block that the outcome reports is there, and pinned."""
        hbm, context = self._hbm(), self._context
        while True:
            outcome = await self._engine.get(args)
            if RULES[context.state].home is not Home.HBM:
                no_pages()
            context.reserve_lost(self._engine.tiers, hbm)
            # A block may have expired or been discarded after the get had passed it.
            if hbm.blocks.held_until(args.chain.keys, 0) >= sum(outcome.each):
                context.has_pages = True
                return outcome

    def _pages_args(self, chain: Chain, timeout_s: float | None) -> CallArgs:
        """Return the engine's arguments for `pages`.

        The pages must stay pinned while kernels read them. So their release will wait for the current stream, and for
        whichever stream is current when the request is closed or preempted.
        """
        self._check()
        if self._engine.settings.enabled and (gpu := self._hbm().pool.gpu) is not None:
            stream = gpu.caller_fence(False).stream
            self._fence_makers |= {stream: partial(gpu.fence, stream), None: gpu.fence}
        return CallArgs(chain, 0, None, timeout_s, False, self._context.use)

    def _send(self, event: Event) -> None:
        self._engine.on_loop(partial(self._engine.requests.apply, self._context, event))

    def _interrupt(self, event: Event) -> None:
        """Stop the loads, and send an event. The pins outlast those loads, and the GPU work that is queued now."""
        engine, context, fences = self._engine, self._context, [make() for make in self._fence_makers.values()]
        engine.on_loop(lambda: engine.requests.apply(context, event, [*fences, *context.stop_loads()]))

    def _grow(self, added: list[Key], tokens: int) -> Ready:
        """Record new tokens. The event loop is told only of a new block, a change to long, or the end of prefill."""
        self._tokens, context, long = tokens, self._context, self._engine.is_long(tokens)
        context.tokens = tokens
        if added or long != context.long or context.state is State.PREFILL:
            self._engine.on_loop(partial(self._engine.requests.grow, context, added, long))
        return self.ready

    async def _run(self) -> None:
        while not self.ready:  # a preempt may come between the grant and this task's turn
            await self.ready
        self._check()
        self._send(Event.RUN)

    def _load(self, load: Callable[[], Coroutine[Any, Any, T]], stopped: Callable[[], T]) -> Coroutine[Any, Any, T]:
        """Run a get once the request has its slot. If a preempt or a close comes first, `stopped` gives the result."""
        return self._load_unless_stopped(self._context.stops, load, stopped)

    async def _load_unless_stopped(
        self, stops: int, load: Callable[[], Coroutine[Any, Any, T]], stopped: Callable[[], T]
    ) -> T:
        context, running = self._context, RunningLoad(asyncio.timeout(None))
        if context.stops != stops:
            return stopped()
        context.loads.add(running)
        try:
            async with running.deadline:
                await self._run()
                return await load()
        except TimeoutError:
            if not running.deadline.expired():
                raise
            return stopped()
        finally:
            context.loads.remove(running)
            running.ended.set()
            if context.state is not State.WAITING:
                context.stop_prefetch()

    async def _store(self, store: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run a put. Unlike a get, it does not wait for a slot, since its KV has been computed already."""
        if self.ready.done() and self.ready.exception() is None:
            self._send(Event.RUN)
        if self._context.use.copies:
            await self._wait_for_copies()
        return await store()

    async def _wait_for_copies(self) -> None:
        """Wait until the layers of its gets have all been copied."""
        for copy in list(self._context.use.copies):
            await copy.passed()


def no_pages() -> NoReturn:
    raise KVTierError("The request was preempted or closed while its pages were being loaded.")


def _abandon(engine: Engine, context: RequestContext) -> None:
    with suppress(RuntimeError):  # the loop has closed
        if engine.is_open and engine.loop is not None:
            engine.loop.call_soon_threadsafe(engine.requests.abandon, context)

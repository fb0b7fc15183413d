"""The calls of a pool's request. Each is checked on the serving loop's thread, and run later as a job."""

from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from kvtier.api.base_request import BaseRequest
from kvtier.api.pool.keys import GrowingKeys
from kvtier.api.results import Hit, Stored
from kvtier.engine.calls.args import CallArgs, PutHints
from kvtier.engine.core import Engine
from kvtier.errors import KVTierError, Overloaded, Reason
from kvtier.policy.states import Event

if TYPE_CHECKING:  # these import torch
    from kvtier.api.kv_calls import KVCalls
    from kvtier.tensors.parts import PartViews


class RequestCalls(BaseRequest):
    """The request that the cache knows. It hears of new tokens, a preemption and the end only in its jobs' turn."""

    def __init__(
        self,
        engine: Engine,
        calls: "KVCalls",
        keys: GrowingKeys,
        kind: str,
        prompt_id: int | None,
        timeout_s: float | None,
    ) -> None:
        self._calls, self._keys = calls, keys
        self._answer_chunks = 0  # where the latest checkpoint is that may be only in memory
        super().__init__(engine, keys.chain, keys.prompt_tokens, kind, prompt_id, timeout_s, calls.sides)

    def load(
        self, views: "PartViews", tokens: int, start: int, stop: int, timeout: float | None, after: Any, by_layer: bool
    ) -> Coroutine[Any, Any, Hit]:
        prompt = self._calls.request_prompt(tokens, self._keys.chain, self._context.use)
        get = self._calls.plan_get(prompt, views, start, stop, timeout, False, after, by_layer)
        no_hit = partial(self._calls.no_hit, None, start)
        stops = self._context.stops

        async def load() -> Hit:
            try:
                return await self._load_unless_stopped(stops, get, partial(no_hit, Reason.CANCELLED))
            except Overloaded:
                return no_hit(Reason.BUSY)
            except KVTierError:
                if self._engine.is_open:
                    raise
                return no_hit(Reason.CLOSED)

        return load()

    def stop_loads(self) -> None:
        self._engine.on_loop(self._context.stop_loads)

    def save(
        self,
        views: "PartViews",
        start: int,
        stop: int,
        windows_start: int,
        copy_states: Callable[["PartViews"], "PartViews"] | None,
    ) -> Coroutine[Any, Any, Stored]:
        """Store the chunks from `start` to `stop`, whose keys must be known.

        A checkpoint takes its windows from as far back as `windows_start`.
        """
        calls, hints, chunks = self._calls, self._hints, self._calls.chunks(stop)
        prompt = calls.request_prompt(max(stop, self._keys.prompt_tokens), self._keys.chain, self._context.use)
        span, views = calls.source(prompt, views, start, stop, None, False)
        span = replace(span, earlier_chunks=calls.chunks(start - windows_start))
        # This refuses a page that is named twice, which shows a table that is padded with a real page.
        views.check_pages(windows_start, stop, writable=True)
        if copy_states is not None:
            views = copy_states(views)
        # Only an answer's last checkpoint is worth its wear on flash, and `close_in_turn` sees to that one.
        if views.has_sides and stop > self._keys.prompt_tokens and self._engine.tiers.roles.memory:
            hints, self._answer_chunks = replace(hints, mid_prompt=True), chunks
        stream = calls.capture(views)

        async def save() -> Stored:
            if added := self._keys.keys[len(self._context.keys) : chunks]:
                self._grow(added, stop)
            return await self._store(lambda: calls.put(span, views, stream, hints))

        return save()

    async def finish_layers(self) -> None:
        await self._wait_for_copies()

    async def preempt_in_turn(self) -> None:
        self._send(Event.PREEMPT)

    def saves_at_close(self, *, done: bool) -> bool:
        """Whether the close has the answer's last checkpoint to write to flash."""
        return bool(self._answer_chunks) and not done

    async def close_in_turn(self, *, done: bool) -> None:
        try:
            if self.saves_at_close(done=done):
                chain = replace(self._chain, keys=self._chain.keys[: self._answer_chunks])
                args = CallArgs(chain, 0, None, self._engine.settings.transfer.timeout, False)
                await self._engine.persist(args, PutHints(prompt_id=self._hints.prompt_id), self._context.sides)
        finally:
            self.close(done=done)

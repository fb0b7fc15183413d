"""`Pool` and `BlockingPool`: a serving loop's paged pool, attached to a cache."""

import asyncio
import threading
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from kvtier.api.options import checked_flag, checked_seconds, checked_timeout_s, slot_timeout_s
from kvtier.api.pool.agreement import AllReduce
from kvtier.api.pool.calls import RequestCalls
from kvtier.api.pool.jobs import Jobs
from kvtier.api.pool.keys import GrowingKeys, HashKeys, TokenKeys
from kvtier.api.pool.request import PoolParts, PoolRequest
from kvtier.api.pool.tracker import Progress, Tracker
from kvtier.engine.core import Engine
from kvtier.errors import KVTierError
from kvtier.keys import Digest, Media, Tokens
from kvtier.limits import whole_number

if TYPE_CHECKING:
    from kvtier.api.kv_calls import KVCalls  # imports torch

_OTHER_RANKS_S = 0.001  # how long a poll waits for what has ended on this rank, but not yet on all


class CacheParts(NamedTuple):
    """What a pool uses of its cache."""

    engine: Engine
    calls: "KVCalls"
    jobs: Jobs
    cache: object


class PoolOptions(NamedTuple):
    """The options of `attach` that do not describe the tensors."""

    hash_tokens: int | None
    all_reduce: AllReduce | None
    state_copies: int
    by_layer: bool


class BasePool:
    """What the two pools have in common. One thread at a time may use a pool and its requests."""

    _woken: asyncio.Event | threading.Event

    def __init__(self, cache: CacheParts, pool: Any, axes: Any, page_tokens: Any, options: PoolOptions) -> None:
        from kvtier.tensors.attached import AttachedTensors  # these import torch
        from kvtier.tensors.state_copies import StateCopy

        (engine, calls, jobs, keep), (hash_tokens, all_reduce, state_copies, by_layer) = cache, options
        engine.check()
        tensors = AttachedTensors(calls.layout, pool, axes, page_tokens)
        self._hash_tokens = None if hash_tokens is None else whole_number(hash_tokens, "hash_tokens")
        if self._hash_tokens is not None and (not self._hash_tokens or calls.chunk_tokens % self._hash_tokens):
            raise KVTierError(
                f"hash_tokens is {hash_tokens}, which does not divide chunk_tokens, {calls.chunk_tokens}."
            )
        if not (all_reduce is None or callable(all_reduce)):
            raise KVTierError(f"all_reduce must be a function that takes a tensor, not {type(all_reduce).__name__}.")
        if not (state_copies := whole_number(state_copies, "state_copies")):
            raise KVTierError("state_copies must be 1 or more.")
        by_layer = checked_flag(by_layer, "by_layer")
        if tensors.gpu is not None and engine.settings.enabled:
            engine.gpus.prepare(tensors.gpu)
            engine.on_loop(partial(engine.gpus.use, tensors.gpu))
        count = state_copies if tensors.layout.states and engine.settings.enabled else 0
        self._tracker = Tracker(all_reduce, [StateCopy(tensors.layout, tensors.device) for _ in range(count)])
        self._parts = PoolParts(engine, calls, jobs, tensors, self._tracker, self._woken.set, keep, by_layer)

    def request(
        self,
        tokens: Tokens,
        *,
        owner: Any = None,
        length: int | None = None,
        tenant: str | None = None,
        adapter: Digest | None = None,
        media: Media | None = None,
        kind: str = "",
        prompt_id: int | None = None,
        timeout: float | None = None,
    ) -> PoolRequest:
        """Announce a request with this prompt, which starts its prefetch. Polls name it by `owner`, or by itself.

        In a pool with `hash_tokens`, `tokens` is the engine's block hashes, and `length` counts the prompt's tokens.
        """
        engine, calls = self._parts.engine, self._parts.calls
        keys: GrowingKeys
        if self._hash_tokens is None:
            if length is not None:
                raise KVTierError("length= goes with block hashes, and the pool was attached without hash_tokens=.")
            keys = TokenKeys(calls, tokens, tenant, adapter, media)
        elif media is not None:
            raise KVTierError("media= cannot go with block hashes, which must cover the media themselves.")
        elif length is None:
            raise KVTierError(
                "The pool was attached with hash_tokens=, so pass the prompt's number of tokens as length=."
            )
        else:
            keys = HashKeys(calls, tokens, self._hash_tokens, whole_number(length, "length"), tenant, adapter)
        own = RequestCalls(engine, calls, keys, kind, prompt_id, slot_timeout_s(engine.settings, timeout))
        return PoolRequest(self._parts, keys, own, owner)

    def wait_layer(self, layer: int) -> None:
        """In a pool with `by_layer`, call this before each layer of each step. Any thread may, beside the pool's own.

        It does what `Hit.wait_layer` does, for all the loads that polls have reported.
        """
        layer = whole_number(layer, "layer")
        for copy in self._tracker.arriving:
            if copy.needs_wait or not copy.copied.done():
                copy.wait(layer)

    def report_step(self, seconds: float) -> None:
        """Say how long the step took whose tokens `computed` has told of since the last poll.

        Its pieces of prompts get their share of the time. From then on a load that is slower than that is declined.
        """
        seconds, prefills, engine = checked_seconds(seconds), self._tracker.prefills, self._parts.engine
        if prefills:
            engine.check_thread()
            assert engine.loop is not None
            token_s = seconds / (sum(stop - start for start, stop in prefills) + len(self._parts.decoding))
            for start, stop in prefills:
                report = partial(
                    engine.report_prefill, self._parts.calls.namespace, start, stop, (stop - start) * token_s
                )
                engine.loop.call_soon_threadsafe(report)
            prefills.clear()

    def _wait_s(self, timeout: float) -> float | None:
        """Return how long a poll should wait for a job to end. A result of None means no limit."""
        if (timeout_s := checked_timeout_s(timeout)) == 0 or not self._tracker.is_busy:
            return 0
        if self._tracker.awaits_other_ranks:
            return min(timeout, _OTHER_RANKS_S)
        return 0 if self._tracker.has_news else timeout_s


class Pool(BasePool):
    """A pool that is attached to a `KVCache`. Use it on the cache's event loop."""

    _woken: asyncio.Event

    def __init__(self, *arguments: Any) -> None:
        self._woken = asyncio.Event()
        super().__init__(*arguments)

    async def poll(self, timeout: float = 0) -> Progress:
        """Report the loads that have ended and the pages that are free. Call it once a step, on every rank.

        If there is nothing to report yet, wait up to `timeout` for a load or a save to end, unless none is running.
        """
        self._woken.clear()
        if (wait_s := self._wait_s(timeout)) != 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._woken.wait()
        else:
            await asyncio.sleep(0)  # the transfers run on this loop, and the caller may await nothing else
        return self._tracker.collect()


class BlockingPool(BasePool):
    """A pool that is attached to a `BlockingKVCache`."""

    _woken: threading.Event

    def __init__(self, *arguments: Any) -> None:
        self._woken = threading.Event()
        super().__init__(*arguments)

    def poll(self, timeout: float = 0) -> Progress:
        """Do what `Pool.poll` does."""
        self._woken.clear()
        if (wait_s := self._wait_s(timeout)) != 0:
            self._woken.wait(wait_s)
        return self._tracker.collect()

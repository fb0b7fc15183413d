"""The secondary tier that vLLM calls.

vLLM calls it with its manager's lock held, and it only hands work to the cache's thread and collects the results. Only
the start, a drain and the shutdown wait. Whatever fails counts as a miss, since an exception would end the engine.
"""

import asyncio
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import numpy as np
from vllm.platforms import current_platform
from vllm.v1.kv_offload.base import LookupResult, Medium, OffloadPolicy
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager, SecondaryTierRequestContext

from kvtier import BlockCache, KVTierError
from kvtier.integrations.vllm import config, events
from kvtier.integrations.vllm.adapters import Adapters
from kvtier.integrations.vllm.backlog import Backlog
from kvtier.integrations.vllm.identity import ModelIdentity
from kvtier.integrations.vllm.loop_thread import LoopThread
from kvtier.integrations.vllm.metrics import MetricsWriter
from kvtier.integrations.vllm.notes import RowNotes
from kvtier.integrations.vllm.rows import GROUP_BYTES, Group, RequestRows, RowStore

T = TypeVar("T")

_FLUSH_PERIOD_S = 2.0
_FRESH_S = 2.0  # a lookup that is older when its request's turn comes is made again
_IDLE_STEP_S = 0.001
_HUNG_AFTER_S = 1.0  # beyond a get's own timeout

log = logging.getLogger("kvtier")


class EngineConfig(NamedTuple):
    """What a tier needs to know of its engine, and vLLM does not tell it."""

    vllm: Any
    kv_cache: Any


STARTING: ContextVar[EngineConfig] = ContextVar("the engine whose connector is being made")


@dataclass(slots=True)
class _OpenRequest:
    """A request as the scheduler's thread knows it."""

    rows: RequestRows
    is_identified: bool
    """Whether its block hashes cover the contents of its media."""
    policy: Any = OffloadPolicy.CHUNK_LEVEL
    answers: dict[bytes, Any] = field(default_factory=dict)
    """The `LookupResult` of each key that has been asked for."""
    lookups: list[Future[dict[bytes, Any]]] = field(default_factory=list)
    unasked: list[bytes] = field(default_factory=list)
    loads: set[int] = field(default_factory=set)
    """The ids of its loads that have no result yet. The cache's thread removes them."""
    asked_s: float | None = None
    """When all of its keys were looked up, or None if they have yet to be. It is infinite once vLLM has used that."""

    @property
    def is_cacheable(self) -> bool:
        return self.is_identified and not (self.rows.adapter and self.rows.adapter.is_mixed)


class KVTier(SecondaryTierManager):  # type: ignore[misc]
    """Flash and the shared tier of one engine, for all of its ranks."""

    medium = Medium.STORAGE

    def __init__(
        self,
        offloading_spec: Any,
        parent_ctx: Any,
        tier_type: str,
        settings: object = None,
        weights: object = None,
        **others: Any,
    ) -> None:
        if unknown := others.keys() - {"backpressure_detector", "access_mode"}:
            raise KVTierError(
                f"The tier's configuration has the key {min(unknown)!r}. kvtier's are settings and weights."
            )
        if not (weights is None or (isinstance(weights, str) and weights)):
            raise KVTierError(f"The tier's weights must be a name for the model's weights, not {weights!r}.")
        if (engine := STARTING.get(None)) is None:
            raise KVTierError("kvtier's tier needs kvtier's connector. Use the flags that `kvtier vllm-flags` prints.")
        rows = np.asarray(parent_ctx.kv_view).view(np.uint8)
        self._backlog = Backlog(len(rows))
        others["backpressure_detector"] = others.get("backpressure_detector") or self._backlog
        super().__init__(offloading_spec, parent_ctx, tier_type, **others)
        offloading, given = offloading_spec.config, config.read_settings(settings)
        device = f"{current_platform.device_type} {current_platform.get_device_capability()}"
        identity = ModelIdentity(engine.vllm, engine.kv_cache, offloading, device, weights)
        self._generation = b"" if identity.is_known else os.urandom(16)
        self.groups = groups = [_group(own, offloading.cache) for own in offloading.groups]
        chunk_tokens = min(groups, key=lambda group: group.span is not None).stride * offloading.cache.tokens_per_hash
        self.hash_tokens, parallel = offloading.cache.tokens_per_hash, offloading.parallel
        replica = parallel.data_parallel_index
        own = config.for_engine(given, replica, max(parallel.data_parallel_size, replica + 1), chunk_tokens)
        self._notes = notes = RowNotes(*engine, offloading) if events.are_on(engine.vllm) else None
        note_bytes = notes.size_bytes if notes else None
        cache = BlockCache(identity.namespace, own, dtype=identity.dtype, note_bytes=note_bytes, about=identity.about)
        self.store = RowStore(cache, groups, rows)
        self._requests: dict[str, _OpenRequest] = {}
        self._unasked: list[_OpenRequest] = []
        self.adapters = Adapters(lambda adapter: any(own.rows.adapter is adapter for own in self._requests.values()))
        self._jobs: set[Future[None]] = set()
        self._finished: deque[Any] = deque()
        self._logged: set[type] = set()
        self._has_unflushed = self._is_closed = False
        self.thread = LoopThread()
        try:
            self.thread.submit(self.store.cache.open()).result()
        except BaseException:
            self.thread.stop()
            raise
        self._flushing = self.thread.submit(self._flush_on_a_timer())
        labels = {"model_name": engine.vllm.model_config.served_model_name, "engine": replica}
        self._metrics = MetricsWriter(cache, engine.vllm.instance_id, labels)
        if notes is not None:
            events.FlashEvents(engine.vllm, cache, self.thread, notes, lambda: self._generation, self.adapters.by_path)

    # Called by kvtier's connector, without the manager's lock. Only the scheduler's thread reaches these requests.

    def announce(self, request: Any, cached_chunks: int, *, is_identified: bool) -> None:
        """Learn of a request before `on_new_request`. The faster tiers have its first `cached_chunks`."""
        adapter = request.lora_request and self.adapters.of(request.lora_request)
        prompt_hashes = request.num_prompt_tokens // self.hash_tokens
        rows = RequestRows(request.block_hashes, prompt_hashes, request.cache_salt or None, adapter)
        rows.adapter_name = request.lora_request and request.lora_request.lora_name
        rows.notes = partial(self._notes.of, request) if self._notes else None
        self._requests[request.request_id] = own = _OpenRequest(rows, is_identified)
        # vLLM offers only the chunks that it computes. Without those before them, they could not be stored.
        if own.is_cacheable and cached_chunks and not self._is_held(rows, cached_chunks):
            own.policy = OffloadPolicy.REQUEST_LEVEL
        self._ask_all(own)

    def is_looking_up(self, request_id: str) -> bool:
        """Whether a request should wait for a later step, since its lookup or its load has not ended.

        vLLM would find that out by itself, but by looking up each of the request's keys again in every step.
        """
        own = self._requests[request_id]
        if own.loads:
            return True
        if not own.lookups and (own.asked_s is None or time.monotonic() - own.asked_s > _FRESH_S):
            self._ask_all(own)
        own.asked_s = float("inf")
        return self._take_answers(own)

    def wait_briefly(self) -> None:
        """Wait until a lookup or a job ends, for a millisecond at most. It is for a step that computes nothing.

        An in-process engine takes such steps without a pause, and would keep the GIL from the cache's thread.
        """
        pending: list[Future[Any]] = [
            *self._jobs,
            *(lookup for own in self._requests.values() for lookup in own.lookups),
        ]
        wait([own for own in pending if not own.done()], _IDLE_STEP_S, FIRST_COMPLETED)

    def forget_weights(self) -> None:
        """Hit nothing that was stored until now. What is stored from now on hits only in this process."""
        self._generation = os.urandom(16)
        for own in self._requests.values():
            _forget_answers(own)

    # Called by vLLM.

    def on_new_request(self, req_context: Any) -> Any:
        if (own := self._requests.get(req_context.req_id)) is None:  # a peer's, which another tier serves
            return SecondaryTierRequestContext(receives_stores=False)
        return SecondaryTierRequestContext(policy=own.policy, receives_stores=own.is_cacheable)

    def on_request_finished(self, req_context: Any) -> None:
        self._requests.pop(req_context.req_id, None)

    def lookup(self, key: bytes, req_context: Any) -> Any:
        if (own := self._requests.get(req_context.req_id)) is None or not own.is_cacheable:
            return LookupResult.MISS
        if (answer := own.answers.get(key)) is not None:
            return answer
        if not self._take_answers(own):
            if key in own.answers:
                return own.answers[key]
            if not own.unasked:
                self._unasked.append(own)
            own.unasked.append(key)
        return LookupResult.RETRY

    def on_schedule_end(self, context: Any) -> None:
        while self._unasked:
            own = self._unasked.pop()
            keys, own.unasked = own.unasked, []
            self._ask(own, self.store.look_up_keys(own.rows, keys, self._generation), keys)
        for request_id in context.preempted_req_ids:
            if preempted := self._requests.get(request_id):
                _forget_answers(preempted)

    def submit_store(self, job: Any) -> None:
        if (own := self._requests[job.req_context.req_id]).is_cacheable:
            self._backlog.add(job.job_id, len(job.keys))
            self._start(self._store(job, own.rows, self._generation))
        else:
            self._finished.append((self._result(job, True, 0), None, ()))

    def submit_load(self, job: Any) -> None:
        if job.materialize():
            (own := self._requests[job.req_context.req_id]).loads.add(job.job_id)
            self._start(self._load(job, own, self._generation))
        else:  # vLLM's RAM tier has no room, which it knows already
            self._finished.append((JobResult(job.job_id, True), None, ()))

    def get_finished_jobs(self) -> list[Any]:
        results = []
        while self._finished:
            result, own, failed = self._finished.popleft()
            self._backlog.remove(result.job_id)
            if failed:  # or vLLM would load them again, without end
                own.answers.update(dict.fromkeys(failed, LookupResult.MISS))
            results.append(result)
        return results

    def drain_jobs(self) -> None:
        wait(list(self._jobs))

    def shutdown(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._flushing.cancel()
            self._metrics.stop()
            self.thread.submit(self.store.close()).result()
            self.thread.stop()

    def _is_held(self, rows: RequestRows, chunks: int) -> bool:
        try:
            return self.store.is_held(rows, rows.hashes[chunks * self.store.first_group.stride - 1], self._generation)
        except KVTierError:  # such as a salt that is too long for a tenant, which the lookup will log
            return True

    def _ask_all(self, own: _OpenRequest) -> None:
        own.answers, own.asked_s = {}, time.monotonic()
        if own.is_cacheable and own.rows.hashes:
            self._ask(own, self.store.look_up(own.rows, self._generation), [])

    def _ask(self, own: _OpenRequest, lookup: Coroutine[Any, Any, dict[bytes, bool]], keys: list[bytes]) -> None:
        """If the lookup fails, `keys` count as misses."""

        async def answers() -> dict[bytes, Any]:
            found = await self._or_else(lookup, lambda: dict.fromkeys(keys, False))
            return {key: LookupResult.HIT if is_held else LookupResult.MISS for key, is_held in found.items()}

        own.lookups.append(self.thread.submit(answers()))

    def _take_answers(self, own: _OpenRequest) -> bool:
        """Take in the lookups that have ended. Return whether any has not."""
        while own.lookups and own.lookups[0].done():
            own.answers = own.lookups.pop(0).result() | own.answers
        return bool(own.lookups)

    def _start(self, job: Coroutine[Any, Any, None]) -> None:
        self._jobs.add(running := self.thread.submit(job))
        running.add_done_callback(self._jobs.discard)

    # These run on the cache's thread.

    async def _store(self, job: Any, rows: RequestRows, generation: bytes) -> None:
        put = self.store.put(rows, list(job.keys), job.chunk_ids.astype(np.int64), generation)
        stored = await self._or_else(put, lambda: -1)
        self._has_unflushed = True
        # A row that admission refuses is no failure, and must not set off vLLM's backpressure.
        self._finished.append((self._result(job, stored >= 0, max(stored, 0)), None, ()))

    async def _load(self, job: Any, own: _OpenRequest, generation: bytes) -> None:
        keys = list(job.keys)
        get = self.store.get(own.rows, keys, job.chunk_ids.astype(np.int64), generation)
        getting = asyncio.ensure_future(self._or_else(get, lambda: [False] * len(keys)))
        await asyncio.wait([getting], timeout=self.store.longest_get_s + _HUNG_AFTER_S)
        if getting.done():
            result = self._result(job, all(each := getting.result()), sum(each))
            result.successful_keys = None if result.success else list(compress(keys, each))
            self._finished.append((result, own, [key for key, done in zip(keys, each, strict=True) if not done]))
            own.loads.discard(job.job_id)
            return
        # A hung drive has the rows. The request goes on without them, and vLLM reuses them once the drive lets go.
        result = self._result(job, False, 0)
        result.deferred_release = released = threading.Event()
        self._finished.append((result, own, keys))
        own.loads.discard(job.job_id)
        try:
            await getting
        finally:
            released.set()

    def _result(self, job: Any, success: bool, rows: int) -> Any:
        now_s, size_bytes = time.monotonic(), rows * self.block_size_bytes
        return JobResult(job.job_id, success, None, now_s - job.submit_time, size_bytes, now_s)

    async def _or_else(self, work: Coroutine[Any, Any, T], otherwise: Callable[[], T]) -> T:
        try:
            return await work
        except Exception as error:
            if type(error) not in self._logged:
                self._logged.add(type(error))
                log.exception("A call to the cache failed, and counts as a miss. More of the same are not logged.")
            return otherwise()

    async def _flush_on_a_timer(self) -> None:
        """vLLM never asks for a flush, and its engine is often killed rather than shut down."""
        while True:
            await asyncio.sleep(_FLUSH_PERIOD_S)
            if self._has_unflushed:
                self._has_unflushed = False
                await self._or_else(self.store.cache.flush(), lambda: False)


def _group(group: Any, cache: Any) -> Group:
    stride = group.tokens_per_block * cache.blocks_per_chunk // cache.tokens_per_hash
    return Group(group.group_id.to_bytes(GROUP_BYTES), stride, group.sliding_window_size_in_chunks)


def _forget_answers(own: _OpenRequest) -> None:
    own.answers, own.lookups, own.asked_s = {}, [], None

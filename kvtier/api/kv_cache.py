"""`KVCache`: the cache for callers who have tokens and torch tensors."""

from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any

from kvtier.api.base_cache import BaseCache, checked_settings
from kvtier.api.kv_request import Request
from kvtier.api.options import About, checked_about, put_hints, slot_timeout_s
from kvtier.api.pool.agreement import AllReduce
from kvtier.api.pool.jobs import Jobs
from kvtier.api.pool.pool import CacheParts, Pool, PoolOptions
from kvtier.api.results import Hit, Stored
from kvtier.api.subscriptions import announcing
from kvtier.engine.events import BlockEvent
from kvtier.engine.explain import Explanation
from kvtier.engine.hybrid.lookup import Reach
from kvtier.engine.lifecycle import CallOnLoop
from kvtier.errors import KVTierError
from kvtier.keys import TOKEN_BYTES, Chain, Digest, Media, Phase, Tokens
from kvtier.limits import whole_number
from kvtier.settings import Settings
from kvtier.tensors.layout import BlockLayout
from kvtier.tensors.paged import KV
from kvtier.tensors.spec import KVSpec, namespace_digest, parts_of, rank_group, spec_fields
from kvtier.token_keys import TokenHasher

if TYPE_CHECKING:
    from kvtier.api.kv_calls import HashedPrompt  # imports torch


class KVCache(BaseCache):
    """A cache of one model's KV, keyed by the tokens that it was computed from.

    GPU copies wait for the work that is queued on the caller's stream when `put` or `get` is called. Their
    `after=` names an event to wait for in its place, or with False nothing.
    `about` adds to what `kvtier store` shows of the spec, such as another name for its `model`. It is in no key.
    """

    def __init__(self, spec: KVSpec, settings: Settings | None = None, *, about: About = None) -> None:
        from kvtier.api.kv_calls import KVCalls  # imports torch, which `import kvtier` must not

        if not isinstance(spec, KVSpec):
            raise KVTierError(f"spec must be a kvtier.KVSpec, not {type(spec).__name__}.")
        settings = checked_settings(settings)
        self.spec, self._chunk_tokens = spec, settings.chunk_tokens
        layout = BlockLayout(parts_of(spec), self._chunk_tokens, is_named=bool(spec.parts))
        super().__init__(settings, None if layout.sides else layout.chunk_bytes)
        fields = spec_fields(spec, self._chunk_tokens)
        self._serve(namespace_digest(spec, self._chunk_tokens), fields, fields | checked_about(about))
        self._calls = KVCalls(self._engine, layout, self._namespace, rank_group(spec, self._chunk_tokens))
        self._jobs = Jobs(self._engine)
        self._engine.wait_for_queued_puts = self._jobs.wait_for_saves

    async def close(self) -> None:
        """Let running calls and the pools' saves end, flush, and release everything. Bounded, and safe to repeat."""
        try:
            await self._jobs.wait_for_saves(self.settings.transfer.timeout)
        finally:
            await super().close()
        await self._jobs.wait_after_close()

    async def flush(self) -> bool:
        """Wait until what was put, or computed in an attached pool, and then admitted survives a crash.

        Return False if some of it does not. `BaseCache.flush` has the causes.
        """
        have_ended = await self._jobs.wait_for_saves(self.settings.transfer.timeout)
        return await super().flush() and have_ended

    def _open(self, call_on_loop: CallOnLoop | None) -> Coroutine[Any, Any, None]:
        return self._engine.open(call_on_loop, may_guess_gpu=True)

    def lookup(
        self,
        tokens: Tokens,
        *,
        stop: int | None = None,
        tenant: str | None = None,
        adapter: Digest | None = None,
        media: Media | None = None,
    ) -> int:
        """Return how many leading tokens are cached, up to `stop`: a local hint, from any thread, without I/O."""
        span = self._calls.span(self._calls.prompt(tokens, tenant, adapter, media), None, 0, stop, None, False)
        return self._calls.held(span.chain.keys)

    async def find(
        self,
        tokens: Tokens,
        *,
        stop: int | None = None,
        tenant: str | None = None,
        adapter: Digest | None = None,
        media: Media | None = None,
        timeout: float | None = None,
    ) -> int:
        """Return the same as `lookup`, after learning what other processes have stored."""
        reach = await self._reach(self._calls.prompt(tokens, tenant, adapter, media), stop, timeout)
        return reach.last * self._chunk_tokens

    async def positions(
        self,
        tokens: Tokens,
        *,
        stop: int | None = None,
        tenant: str | None = None,
        adapter: Digest | None = None,
        media: Media | None = None,
        timeout: float | None = None,
    ) -> list[int]:
        """Return every position at which a hit could end, in rising order. `find` returns the last of them.

        With windows or states, a hit at one position implies none below it. So ranks must agree on one that all have.
        """
        reach = await self._reach(self._calls.prompt(tokens, tenant, adapter, media), stop, timeout)
        return [end * self._chunk_tokens for end in reach.ends]

    def put(
        self,
        tokens: Tokens,
        kv: KV,
        *,
        start: int = 0,
        stop: int | None = None,
        tenant: str | None = None,
        adapter: Digest | None = None,
        media: Media | None = None,
        phase: Phase = "prefill",
        prompt_id: int | None = None,
        timeout: float | None = None,
        zero_copy: bool = False,
        after: Any = None,
    ) -> Coroutine[Any, Any, Stored]:
        """Store the whole chunks that both `tokens` and `kv` cover. `kv` can be reused once this has been awaited.

        Chunks that end by `start` are not read from `kv`: they must be cached already. Only tokens before `stop` have
        KV. Give it whenever `kv` has a slot for a token that the model has not run on, such as the last one sampled.
        A state is that after `stop` tokens, or after all of them. None in its place says that there is none to store.
        """
        calls = self._calls
        span, view = calls.source(calls.prompt(tokens, tenant, adapter, media), kv, start, stop, timeout, zero_copy)
        return calls.put(
            span, view, calls.capture(view, after), put_hints(phase, prompt_id, span.start // self._chunk_tokens)
        )

    def get(
        self,
        tokens: Tokens,
        out: KV | None = None,
        *,
        start: int = 0,
        stop: int | None = None,
        tenant: str | None = None,
        adapter: Digest | None = None,
        media: Media | None = None,
        timeout: float | None = None,
        zero_copy: bool = False,
        after: Any = None,
        by_layer: bool = False,
    ) -> Coroutine[Any, Any, Hit]:
        """Load the longest prefix that is cached, up to `stop` and as far as `out` has room.

        The first `start` tokens of `out` are left alone. Of windows and states, only those at the hit's end are loaded.
        With `by_layer`, it returns once the hit's length is settled. Call the hit's `wait_layer` before each layer.
        """
        prompt = self._calls.prompt(tokens, tenant, adapter, media)
        return self._calls.plan_get(prompt, out, start, stop, timeout, zero_copy, after, by_layer)()

    def request(
        self,
        tokens: Tokens,
        *,
        tenant: str | None = None,
        adapter: Digest | None = None,
        media: Media | None = None,
        kind: str = "",
        prompt_id: int | None = None,
        timeout: float | None = None,
    ) -> Request:
        """Announce a request with this prompt. `timeout` is how long it may wait for a slot."""
        chain, seed = self._calls.chain(packed := self._calls.pack(tokens), tenant, adapter, media)
        hasher, timeout_s = TokenHasher(seed, packed, chain.keys), slot_timeout_s(self.settings, timeout)
        return Request(self._engine, self._calls, hasher, len(packed) // TOKEN_BYTES, chain, kind, prompt_id, timeout_s)

    def attach(
        self,
        pool: Any,
        *,
        axes: str | Mapping[str, str] | None = None,
        page_tokens: int | Mapping[str, int] | None = None,
        hash_tokens: int | None = None,
        all_reduce: AllReduce | None = None,
        state_copies: int = 4,
        by_layer: bool = False,
    ) -> Pool:
        """Attach a serving loop's paged pool. `pool`, `axes` and `page_tokens` are as in `Paged`, or map parts to such.

        With `hash_tokens`, requests bring a block hash for every so many tokens, in place of the tokens.
        With `all_reduce`, polls give the same results on all ranks. It takes the minimum of a tensor over them.
        A model with states takes memory for `state_copies` of them, which is how many can be saved at once.
        With `by_layer`, polls report a load before it is copied, and the model calls `wait_layer` before each layer.
        Unless the GPU was known at open, this waits once for the kernels that are running on it.
        """
        return Pool(
            self._parts(self), pool, axes, page_tokens, PoolOptions(hash_tokens, all_reduce, state_copies, by_layer)
        )

    def done(
        self, tokens: Tokens, *, tenant: str | None = None, adapter: Digest | None = None, media: Media | None = None
    ) -> None:
        """Say that this conversation is over, so that the blocks that no other shares are evicted first."""
        self._engine.done(self._chain(tokens, tenant, adapter, media))

    def subscribe(self, callback: Callable[[BlockEvent], object]) -> Callable[[], None]:
        """Do what `BlockCache.subscribe` does, for the chunks of the prompts that calls pass from now on.

        An event's keys are kvtier's own, and each of its notes is a JSON object with that chunk's `tokens`.
        """
        return self._calls.subscriptions.add((self._namespace, None), callback)

    async def explain(
        self, tokens: Tokens, *, tenant: str | None = None, adapter: Digest | None = None, media: Media | None = None
    ) -> Explanation:
        """Say why a get of these tokens stops where it does."""
        chain = self._chain(tokens, tenant, adapter, media)
        return await self._engine.explain(chain, self._calls.sides(chain.keys))

    async def purge(
        self,
        *,
        tenant: str | None = None,
        prefix: Tokens | None = None,
        start: int = 0,
        everything: bool = False,
        prefix_tenant: str | None = None,
        adapter: Digest | None = None,
        media: Media | None = None,
        timeout: float | None = None,
    ) -> None:
        """Remove a tenant's blocks in every namespace, all that begin with `prefix`'s first chunk, or this namespace.

        With `start`, only the chunk that has that token is removed, with all that follow it in any chain.
        Once this returns, no process on the store serves them again, after a crash either, and their bytes are erased.
        """
        chain = None if prefix is None else self._chain(prefix, prefix_tenant, adapter, media)
        start = whole_number(start, "start")
        options = {"prefix_tenant": prefix_tenant, "adapter": adapter, "media": media, "start": start or None}
        await self._purge(tenant, chain, start // self._chunk_tokens, everything, timeout, **options)

    def _parts(self, owner: object) -> CacheParts:
        return CacheParts(self._engine, self._calls, self._jobs, owner)

    async def _reach(self, prompt: "HashedPrompt", stop: int | None, timeout: float | None) -> Reach:
        span = self._calls.span(prompt, None, 0, stop, timeout, False)
        with announcing(self._engine, span.chain):
            return await self._engine.sides.find(span.chain.keys, self._calls.sides(span.chain.keys), span.timeout_s)

    def _chain(self, tokens: Tokens, tenant: str | None, adapter: Digest | None, media: Media | None) -> Chain:
        return self._calls.prompt(tokens, tenant, adapter, media).chain

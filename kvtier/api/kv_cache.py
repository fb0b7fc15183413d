"""`KVCache`: the cache for callers who have tokens and torch tensors."""

from collections.abc import Coroutine
from typing import Any

from kvtier.api.base_cache import BaseCache
from kvtier.api.kv_request import Request
from kvtier.api.options import put_hints, slot_timeout_s
from kvtier.api.results import Hit, Stored
from kvtier.engine.explain import Explanation
from kvtier.engine.lifecycle import CallOnLoop
from kvtier.errors import KVTierError
from kvtier.keys import Chain, Digest, Media, Phase, Tokens, chain_seed
from kvtier.limits import MAX_BLOCK_BYTES, whole_number
from kvtier.settings import Settings
from kvtier.settings.units import format_size
from kvtier.tensors.paged import KV
from kvtier.tensors.spec import KVSpec, namespace_digest


class KVCache(BaseCache):
    """A cache of one model's KV, keyed by the tokens that it was computed from.

    GPU copies wait for the work that is queued on the caller's stream when `put` or `get` is called.
    """

    def __init__(self, spec: KVSpec, settings: Settings | None = None) -> None:
        from kvtier.api.kv_calls import KVCalls  # imports torch, which `import kvtier` must not

        if not isinstance(spec, KVSpec):
            raise KVTierError(f"spec must be a kvtier.KVSpec, not {type(spec).__name__}.")
        super().__init__(settings, spec.bytes_per_token)
        self.spec = spec
        self._chunk_tokens = self.settings.chunk_tokens
        self._serve(namespace_digest(spec, self._chunk_tokens))
        self._calls = KVCalls(self._engine, spec, self._namespace)
        if (chunk_bytes := spec.bytes_per_token * self._chunk_tokens) > MAX_BLOCK_BYTES:
            raise KVTierError(
                f"A chunk would take {format_size(chunk_bytes)}, more than the limit of 1 GiB. Lower chunk_tokens."
            )

    def _open(self, call_on_loop: CallOnLoop | None) -> Coroutine[Any, Any, None]:
        from kvtier.tensors.capture import current_register

        return self._engine.open(current_register(), call_on_loop)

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
        return self._engine.lookup(span.chain.keys) * self._chunk_tokens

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
        span = self._calls.span(self._calls.prompt(tokens, tenant, adapter, media), None, 0, stop, timeout, False)
        return await self._engine.find(span.chain.keys, span.timeout_s) * self._chunk_tokens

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
    ) -> Coroutine[Any, Any, Stored]:
        """Store the whole chunks that both `tokens` and `kv` cover. `kv` can be reused once this has been awaited.

        Chunks that end by `start` are not read from `kv`: they must be cached already. Only tokens before `stop` have
        KV. Give it whenever `kv` has a slot for a token that the model has not run on, such as the last one sampled.
        """
        calls = self._calls
        span, view = calls.source(calls.prompt(tokens, tenant, adapter, media), kv, start, stop, timeout, zero_copy)
        return calls.put(span, view, calls.capture(view), put_hints(phase, prompt_id, span.start // self._chunk_tokens))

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
    ) -> Coroutine[Any, Any, Hit]:
        """Load the longest prefix that is cached, up to `stop` and as far as `out` has room.

        The first `start` tokens of `out` are left alone.
        """
        prompt = self._calls.prompt(tokens, tenant, adapter, media)
        return self._calls.plan_get(prompt, out, start, stop, timeout, zero_copy)()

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
        chain = self._calls.chain(packed := self._calls.pack(tokens), tenant, adapter, media)
        seed = chain_seed(self._namespace, chain.tenant, adapter, media)
        return Request(
            self._engine, self._calls, packed, seed, chain, kind, prompt_id, slot_timeout_s(self.settings, timeout)
        )

    def done(
        self, tokens: Tokens, *, tenant: str | None = None, adapter: Digest | None = None, media: Media | None = None
    ) -> None:
        """Say that this conversation is over, so that the blocks that no other shares are evicted first."""
        self._engine.done(self._chain(tokens, tenant, adapter, media))

    async def explain(
        self, tokens: Tokens, *, tenant: str | None = None, adapter: Digest | None = None, media: Media | None = None
    ) -> Explanation:
        """Say why a get of these tokens stops where it does."""
        return await self._engine.explain(self._chain(tokens, tenant, adapter, media))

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

    def _chain(self, tokens: Tokens, tenant: str | None, adapter: Digest | None, media: Media | None) -> Chain:
        return self._calls.prompt(tokens, tenant, adapter, media).chain

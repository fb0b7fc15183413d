"""`KVCache`: a model's KV under its tokens."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from kvtier.api.base_cache import BaseCache, hints
from kvtier.api.kv_request import Request
from kvtier.api.results import Digest, Hit, Media, Prompt, Stored, TokenSpan
from kvtier.engine.calls.call import CallArgs, Outcome
from kvtier.engine.calls.prefixes import MIN_NOTED_BLOCKS
from kvtier.engine.calls.put import PutHints
from kvtier.engine.loads import Explanation
from kvtier.errors import KVTierError, Reason
from kvtier.keys import TOKEN_BYTES, Chain, LazyKeys, Phase, Tokens, chain_seed, pack_tokens, tenant_digest, token_keys
from kvtier.limits import MAX_BLOCK_BYTES, check_token_count, length, whole_number
from kvtier.settings import Settings
from kvtier.settings.units import format_size
from kvtier.tensors.paged import KV
from kvtier.tensors.spec import KVSpec, namespace_digest

if TYPE_CHECKING:
    from kvtier.tensors.capture import Place
    from kvtier.tensors.views import KVView


class KVCache(BaseCache):
    """GPU work is ordered after what the caller's stream holds when `put` or `get` is called."""

    def __init__(self, spec: KVSpec, settings: Settings | None = None) -> None:
        from kvtier.tensors import capture, views

        if not isinstance(spec, KVSpec):
            raise KVTierError(f"spec must be a kvtier.KVSpec, not {type(spec).__name__}.")
        super().__init__(settings, spec.bytes_per_token)
        self.spec = spec
        self._capture, self._views = capture, views
        self._chunk_tokens = self.settings.chunk_tokens
        self._serve(namespace_digest(spec, self._chunk_tokens))
        if (chunk_bytes := spec.bytes_per_token * self._chunk_tokens) > MAX_BLOCK_BYTES:
            raise KVTierError(
                f"A chunk would take {format_size(chunk_bytes)}, more than the limit of 1 GiB. Lower chunk_tokens."
            )

    def open(self) -> Coroutine[Any, Any, None]:
        return self._engine.open(self._capture.current_register())

    def lookup(
        self,
        tokens: Tokens,
        *,
        stop: int | None = None,
        tenant: str | None = None,
        adapter: Digest | None = None,
        media: Media | None = None,
    ) -> int:
        """Return how many leading tokens are held, up to `stop`: a local hint, from any thread, without I/O."""
        chain = self._span(self._prompt(tokens, tenant, adapter, media), None, 0, stop, None, False).chain
        return self._engine.lookup(chain.keys) * self._chunk_tokens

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
        span = self._span(self._prompt(tokens, tenant, adapter, media), None, 0, stop, timeout, False)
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

        Chunks that end by `start` are not read from `kv`: they must be held already. Only tokens before `stop` have
        KV. Give it whenever `kv` has a slot for a token that the model has not run on, such as the last one sampled.
        """
        span, view = self._source(self._prompt(tokens, tenant, adapter, media), kv, start, stop, timeout, zero_copy)
        return self._put(span, view, self._place(view), hints(phase, prompt_id, span.start // self._chunk_tokens))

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
        """Load the longest prefix that is held, up to `stop` and as far as `out` has room.

        The first `start` tokens of `out` are left alone.
        """
        return self._plan_get(self._prompt(tokens, tenant, adapter, media), out, start, stop, timeout, zero_copy)()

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
        chain = self._chain(packed := self._pack(tokens), tenant, adapter, media)
        seed = chain_seed(self._namespace, chain.tenant, adapter, media)
        return Request(self, packed, seed, chain, kind, prompt_id, self._slot_timeout_s(timeout))

    def done(
        self, tokens: Tokens, *, tenant: str | None = None, adapter: Digest | None = None, media: Media | None = None
    ) -> None:
        """Say that this conversation is over, so that the blocks which it shares with no other leave first."""
        self._engine.done(self._chain(self._pack(tokens), tenant, adapter, media))

    async def explain(
        self, tokens: Tokens, *, tenant: str | None = None, adapter: Digest | None = None, media: Media | None = None
    ) -> Explanation:
        """Say why a get of these tokens stops where it does."""
        return await self._engine.explain(self._chain(self._pack(tokens), tenant, adapter, media))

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

        With `start`, the chunk that has that token goes, with all that follow it in any chain. Those before it stay.
        Once this returns, no process on the store serves them again, after a crash either, and their bytes are erased.
        """
        chain = None if prefix is None else self._chain(self._pack(prefix), prefix_tenant, adapter, media)
        start = whole_number(start, "start")
        options = {"prefix_tenant": prefix_tenant, "adapter": adapter, "media": media, "start": start or None}
        await self._purge(tenant, chain, start // self._chunk_tokens, everything, timeout, **options)

    def _source(
        self, prompt: Prompt, kv: KV, start: int, stop: int | None, timeout: float | None, zero_copy: bool
    ) -> tuple[TokenSpan, "KVView"]:
        self._engine.check()
        view = self._views.view_of(kv, self.spec, "kv", writable=False)
        span = self._span(prompt, view, start, stop, timeout, zero_copy, is_put=True)
        span = replace(span, start=min(span.start - span.start % self._chunk_tokens, self._end(span)))
        view.check_pages(span.start, self._end(span), writable=False)
        return span, view

    def _plan_get(
        self, prompt: Prompt, out: KV | None, start: int, stop: int | None, timeout: float | None, zero_copy: bool
    ) -> Callable[[], Coroutine[Any, Any, Hit]]:
        self._engine.check()
        view = None if out is None else self._views.view_of(out, self.spec, "out", writable=True)
        span = self._span(prompt, view, start, stop, timeout, zero_copy)
        if view is None:
            return partial(self._get_new, span, self._place(None))
        view.check_pages(span.start, self._end(span), writable=True)
        return partial(self._get, span, out, view, self._place(view))

    def _pack(self, tokens: Tokens, before: int = 0) -> memoryview:
        check_token_count(before + length(tokens), self._chunk_tokens)
        return pack_tokens(tokens)

    def _chain(self, packed: memoryview, tenant: str | None, adapter: Digest | None, media: Media | None) -> Chain:
        owner = tenant_digest(tenant)
        seed = chain_seed(self._namespace, owner, adapter, media)
        return Chain(token_keys(seed, packed, self._chunk_tokens), self._namespace, owner)

    def _prompt(self, tokens: Tokens, tenant: str | None, adapter: Digest | None, media: Media | None) -> Prompt:
        packed = self._pack(tokens)
        return Prompt(len(packed) // TOKEN_BYTES, self._chain(packed, tenant, adapter, media))

    def _span(
        self,
        prompt: Prompt,
        view: "KVView | None",
        start: int,
        stop: int | None,
        timeout: float | None,
        zero_copy: bool,
        *,
        is_put: bool = False,
    ) -> TokenSpan:
        start = whole_number(start, "start")
        count = given = prompt.tokens
        if view is not None:
            count = min(given, view.tokens)
        if start > count:
            room = "" if view is None else f", and the KV has room for {view.tokens}"
            raise KVTierError(f"start is {start}, but there are {given} tokens{room}.")
        if stop is not None:
            count = min(count, whole_number(stop, "stop"))
            if start > count:
                raise KVTierError(f"start is {start}, which is after stop, {stop}. Both count from the first token.")
        keys, chunks = prompt.chain.keys, count // self._chunk_tokens
        is_append = is_put and start >= MIN_NOTED_BLOCKS * self._chunk_tokens
        chain = replace(prompt.chain, keys=LazyKeys.leading(keys, chunks) if is_append else keys[:chunks])
        too_short = bool(given and not chain.keys)
        return TokenSpan(chain, start, self._timeout_s(timeout), zero_copy, too_short, prompt.use, prompt)

    def _end(self, span: TokenSpan) -> int:
        return len(span.chain.keys) * self._chunk_tokens

    def _place(self, view: "KVView | None") -> "Place":
        return self._capture.Place.now(view.device if view else None, self._engine.hbm_device)

    def _args(self, span: TokenSpan, view: "KVView", place: "Place") -> CallArgs:
        if place.streams is not None:
            self._engine.pin_for_gpu(place.streams.register)
        chunks = place.chunks(view, self.spec, self._chunk_tokens, span.start, self._end(span))
        beyond = Reason.MISS if span.beyond_blocks else None
        return CallArgs(
            span.chain, chunks.first, chunks, span.timeout_s, span.zero_copy, span.use, beyond, span.beyond_blocks
        )

    async def _put(self, span: TokenSpan, view: "KVView", place: "Place", hints: PutHints) -> Stored:
        if journal := self._engine.journal(span.use):
            first = span.start // self._chunk_tokens
            journal.put(span.prompt.chain, span.prompt.tokens, first, len(span.chain.keys), hints.decode_from)
        outcome = await self._engine.put(self._args(span, view, place), hints)
        return Stored(outcome.held * self._chunk_tokens, Reason.PARTIAL_CHUNK if span.too_short else outcome.reason)

    async def _get(self, span: TokenSpan, out: KV, view: "KVView", place: "Place") -> Hit:
        if journal := self._engine.journal(span.use):
            journal.get(span.prompt.chain, span.prompt.tokens, span.start // self._chunk_tokens, len(span.chain.keys))
        hit = self._hit(span, await self._engine.get(self._args(span, view, place)))
        return replace(hit, kv=self._views.leading(out, self.spec, hit.tokens))

    def _hit(self, span: TokenSpan, outcome: Outcome) -> Hit:
        by_tier: Counter[str] = Counter()
        for tier, first, count in outcome.sources:
            by_tier[tier] += (first + count) * self._chunk_tokens - max(first * self._chunk_tokens, span.start)
        reason = Reason.PARTIAL_CHUNK if span.too_short else outcome.reason
        return Hit(span.start + by_tier.total(), None, dict(by_tier), reason)

    async def _get_new(self, span: TokenSpan, place: "Place") -> Hit:
        """Allocate for what is held, not for all that was asked."""
        clock = asyncio.get_running_loop().time
        began_s, keys = clock(), span.chain.keys
        held = await self._engine.look_ahead(keys, span.timeout_s, span.start // self._chunk_tokens)
        out, place = place.allocate(self.spec, max(held * self._chunk_tokens, span.start), span.start)
        left_s = None if span.timeout_s is None else span.timeout_s - (clock() - began_s)
        span = replace(
            span, chain=replace(span.chain, keys=keys[:held]), timeout_s=left_s, beyond_blocks=len(keys) - held
        )
        view = self._views.view_of(out, self.spec, "out", writable=False)
        return await self._get(span, out, view, place)

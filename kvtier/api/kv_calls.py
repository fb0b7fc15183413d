"""Turning tokens and tensors into the engine's keys and buffers, for a `KVCache` and its requests.

Checking and hashing happen on the caller's thread, before anything is awaited. That is also where the caller's GPU
stream is captured. Only the coroutines run on the cache's event loop. Importing this module imports torch.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kvtier.api.options import call_timeout_s
from kvtier.api.results import Hit, Stored
from kvtier.engine.calls.args import CallArgs, Outcome, PutHints, RequestUsage
from kvtier.engine.calls.prefixes import MIN_NOTED_BLOCKS
from kvtier.engine.core import Engine
from kvtier.errors import KVTierError, Reason
from kvtier.keys import (
    TOKEN_BYTES,
    Chain,
    Digest,
    Key,
    LazyKeys,
    Media,
    Tokens,
    chain_seed,
    pack_tokens,
    tenant_digest,
    token_keys,
)
from kvtier.limits import check_token_count, length, whole_number
from kvtier.tensors import views
from kvtier.tensors.capture import CallerStream, as_pages
from kvtier.tensors.paged import KV, Paged
from kvtier.tensors.spec import KVSpec
from kvtier.tensors.views import KVView
from kvtier.tiers.hbm import HbmTier


@dataclass(frozen=True, slots=True)
class HashedPrompt:
    """All the tokens that a caller gave: their count, and the keys of their whole chunks."""

    tokens: int
    chain: Chain
    usage: RequestUsage | None = None
    """Set when the prompt is an open request's."""


@dataclass(frozen=True, slots=True)
class TokenSpan:
    """The part of a prompt that one call covers: from token `start` to the end of the last chunk of `chain`."""

    chain: Chain
    start: int
    timeout_s: float | None
    zero_copy: bool
    too_short: bool
    """Whether the caller gave some tokens, but less than a whole chunk."""
    prompt: HashedPrompt
    beyond_blocks: int = 0
    """How many chunks were cut off the end of `chain` because they are known to miss."""


class KVCalls:
    """The puts and gets of one model's KV on an engine."""

    def __init__(self, engine: Engine, spec: KVSpec, namespace: bytes) -> None:
        self._engine, self._spec, self._namespace = engine, spec, namespace
        self._chunk_tokens = engine.settings.chunk_tokens

    def source(
        self, prompt: HashedPrompt, kv: KV, start: int, stop: int | None, timeout: float | None, zero_copy: bool
    ) -> tuple[TokenSpan, KVView]:
        """Check a put's arguments. Return the whole chunks that it covers, and a view of the caller's tensors."""
        self._engine.check()
        view = views.view_of(kv, self._spec, "kv", writable=False)
        span = self.span(prompt, view, start, stop, timeout, zero_copy, is_put=True)
        span = replace(span, start=min(span.start - span.start % self._chunk_tokens, self._end(span)))
        view.check_pages(span.start, self._end(span), writable=False)
        return span, view

    def plan_get(
        self, prompt: HashedPrompt, out: KV | None, start: int, stop: int | None, timeout: float | None, zero_copy: bool
    ) -> Callable[[], Coroutine[Any, Any, Hit]]:
        """Check a get's arguments and capture the caller's stream. Return a function that starts the get."""
        self._engine.check()
        view = None if out is None else views.view_of(out, self._spec, "out", writable=True)
        span = self.span(prompt, view, start, stop, timeout, zero_copy)
        if view is None:
            return partial(self._get_new, span, self.capture(None))
        view.check_pages(span.start, self._end(span), writable=True)
        return partial(self._get, span, out, view, self.capture(view))

    def pack(self, tokens: Tokens, before: int = 0) -> memoryview:
        check_token_count(before + length(tokens), self._chunk_tokens)
        return pack_tokens(tokens)

    def chain(self, packed: memoryview, tenant: str | None, adapter: Digest | None, media: Media | None) -> Chain:
        owner = tenant_digest(tenant)
        seed = chain_seed(self._namespace, owner, adapter, media)
        return Chain(token_keys(seed, packed, self._chunk_tokens), self._namespace, owner)

    def prompt(self, tokens: Tokens, tenant: str | None, adapter: Digest | None, media: Media | None) -> HashedPrompt:
        packed = self.pack(tokens)
        return HashedPrompt(len(packed) // TOKEN_BYTES, self.chain(packed, tenant, adapter, media))

    def request_prompt(self, tokens: int, chain: Chain, usage: RequestUsage) -> HashedPrompt:
        return HashedPrompt(tokens, chain, usage)

    def pages(self, hbm: HbmTier, keys: Sequence[Key]) -> Paged:
        return as_pages(hbm, keys, self._spec, self._chunk_tokens)

    def span(
        self,
        prompt: HashedPrompt,
        view: KVView | None,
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
        return TokenSpan(chain, start, call_timeout_s(self._engine.settings, timeout), zero_copy, too_short, prompt)

    def _end(self, span: TokenSpan) -> int:
        return len(span.chain.keys) * self._chunk_tokens

    def capture(self, view: KVView | None) -> CallerStream:
        return CallerStream.now(view.device if view else None, self._engine.hbm_device)

    def _args(self, span: TokenSpan, view: KVView, stream: CallerStream) -> CallArgs:
        if stream.streams is not None:
            self._engine.pin_for_gpu(stream.streams.register)
        chunks = stream.chunks(view, self._spec, self._chunk_tokens, span.start, self._end(span))
        beyond = Reason.MISS if span.beyond_blocks else None
        return CallArgs(
            span.chain,
            chunks.first,
            chunks,
            span.timeout_s,
            span.zero_copy,
            span.prompt.usage,
            beyond,
            span.beyond_blocks,
        )

    async def put(self, span: TokenSpan, view: KVView, stream: CallerStream, hints: PutHints) -> Stored:
        if journal := self._engine.journal(span.prompt.usage):
            first = span.start // self._chunk_tokens
            journal.put(span.prompt.chain, span.prompt.tokens, first, len(span.chain.keys), hints.decode_from)
        outcome = await self._engine.put(self._args(span, view, stream), hints)
        return Stored(outcome.held * self._chunk_tokens, Reason.PARTIAL_CHUNK if span.too_short else outcome.reason)

    async def _get(self, span: TokenSpan, out: KV, view: KVView, stream: CallerStream) -> Hit:
        if journal := self._engine.journal(span.prompt.usage):
            journal.get(span.prompt.chain, span.prompt.tokens, span.start // self._chunk_tokens, len(span.chain.keys))
        hit = self.hit(span, await self._engine.get(self._args(span, view, stream)))
        return replace(hit, kv=views.leading(out, self._spec, hit.tokens))

    def hit(self, span: TokenSpan, outcome: Outcome) -> Hit:
        by_tier: Counter[str] = Counter()
        for tier, first, count in outcome.sources:
            by_tier[tier] += (first + count) * self._chunk_tokens - max(first * self._chunk_tokens, span.start)
        reason = Reason.PARTIAL_CHUNK if span.too_short else outcome.reason
        return Hit(span.start + by_tier.total(), None, dict(by_tier), reason)

    async def _get_new(self, span: TokenSpan, stream: CallerStream) -> Hit:
        """Get into a new tensor, which has room only for the tokens that are cached."""
        clock = asyncio.get_running_loop().time
        began_s, keys = clock(), span.chain.keys
        held = await self._engine.look_ahead(keys, span.timeout_s, span.start // self._chunk_tokens)
        out, stream = stream.allocate(self._spec, max(held * self._chunk_tokens, span.start), span.start)
        left_s = None if span.timeout_s is None else span.timeout_s - (clock() - began_s)
        span = replace(
            span, chain=replace(span.chain, keys=keys[:held]), timeout_s=left_s, beyond_blocks=len(keys) - held
        )
        view = views.view_of(out, self._spec, "out", writable=False)
        return await self._get(span, out, view, stream)

"""Turning tokens and tensors into the engine's keys and buffers, for a `KVCache` and its requests.

Checking and hashing happen on the caller's thread, before anything is awaited. That is also where the caller's GPU
stream is captured. Only the coroutines run on the cache's event loop. Importing this module imports torch.
"""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kvtier.api.chunk_notes import ChunkNotes
from kvtier.api.options import call_timeout_s, checked_flag
from kvtier.api.results import Hit, Stored
from kvtier.api.subscriptions import NamedChain, Subscriptions, announcing
from kvtier.chunk_ids import ChainedIds, RankGroup
from kvtier.engine.calls.args import CallArgs, Outcome, PutHints, RequestUsage
from kvtier.engine.calls.prefixes import MIN_NOTED_BLOCKS
from kvtier.engine.core import Engine
from kvtier.engine.hybrid.lookup import Reach
from kvtier.errors import KVTierError, Reason
from kvtier.keys import (
    TOKEN_BYTES,
    Chain,
    Contents,
    Digest,
    Key,
    LazyKeys,
    Media,
    Shard,
    Tokens,
    pack_tokens,
    tenant_digest,
)
from kvtier.limits import check_token_count, length, whole_number
from kvtier.policy.compression import PACKED_DTYPE
from kvtier.policy.hits import SideKeys
from kvtier.tensors.capture import CallerStream, as_pages
from kvtier.tensors.layers import RowLayers
from kvtier.tensors.layout import BlockLayout
from kvtier.tensors.paged import KV
from kvtier.tensors.parts import PartViews, allocate, leading
from kvtier.tensors.sides import SideDest, SideSource, check_end, check_room, sides_along
from kvtier.tiers.hbm import HbmTier
from kvtier.token_keys import ChainSeed


@dataclass(slots=True)
class HashedPrompt:
    """All the tokens that a caller gave: their count, and the keys of their whole chunks."""

    tokens: int
    chain: Chain
    usage: RequestUsage | None = None
    """Set when the prompt is an open request's."""


@dataclass(slots=True)
class TokenSpan:
    """The part of a prompt that one call covers: from token `start` to the end of the last chunk of `chain`."""

    chain: Chain
    start: int
    timeout_s: float | None
    zero_copy: bool
    too_short: bool
    """Whether the caller gave some tokens, but less than a whole chunk."""
    prompt: HashedPrompt
    beyond_keys: Sequence[Key] = ()
    """The chunks that were cut off the end of `chain` because they are known to miss."""
    by_layer: bool = False
    earlier_chunks: int = 0
    """For a put: how many chunks before `start` have had their rows stored, but not their windows."""


class KVCalls:
    """The puts and gets of one model's KV on an engine."""

    def __init__(self, engine: Engine, layout: BlockLayout, namespace: bytes, ranks: RankGroup | None) -> None:
        self._engine, self.layout, self.namespace, self.ranks = engine, layout, namespace, ranks
        self.chunk_tokens = layout.chunk_tokens
        self.subscriptions = Subscriptions(engine)
        dtypes = [part.dtype for part in layout.parts]
        self.contents = Contents(PACKED_DTYPE if PACKED_DTYPE in dtypes else dtypes[0])

    def source(
        self, prompt: HashedPrompt, kv: KV, start: int, stop: int | None, timeout: float | None, zero_copy: bool
    ) -> tuple[TokenSpan, PartViews]:
        """Check a put's arguments. Return the whole chunks that it covers, and a view of the caller's tensors."""
        self._engine.check()
        view = PartViews.of(kv, self.layout, "kv", writable=False)
        span = self.span(prompt, view, start, stop, timeout, zero_copy, is_put=True)
        span.start = min(span.start - span.start % self.chunk_tokens, self._end(span))
        if self.layout.sides:
            check_end(view, prompt.tokens if stop is None else whole_number(stop, "stop"), self._end(span))
        view.check_pages(span.start, self._end(span), writable=False)
        return span, view

    def plan_get(
        self,
        prompt: HashedPrompt,
        out: KV | None,
        start: int,
        stop: int | None,
        timeout: float | None,
        zero_copy: bool,
        after: Any,
        by_layer: bool,
    ) -> Callable[[], Coroutine[Any, Any, Hit]]:
        """Check a get's arguments and capture the caller's stream. Return a function that starts the get."""
        self._engine.check()
        view = None if out is None else PartViews.of(out, self.layout, "out", writable=True)
        span = self.span(prompt, view, start, stop, timeout, zero_copy)
        if checked_flag(by_layer, "by_layer") and self.layout.rows:
            span.by_layer = True
        if view is not None:
            view.check_pages(span.start, self._end(span), writable=True)
            check_room(view, self._end(span))
        if view is None or self.layout.sides:
            return partial(self._look_and_get, span, out, view, self.capture(view, after))
        return partial(self._get, span, out, view, self.capture(view, after))

    def sides(self, keys: Sequence[Key]) -> list[SideKeys]:
        return sides_along(self.layout.sides, keys)

    def chunks(self, tokens: int) -> int:
        return tokens // self.chunk_tokens

    def held(self, keys: Sequence[Key], *, in_memory: bool = False) -> int:
        """Return how many tokens of these chunks could be restored, as far as this process knows."""
        self._engine.check()
        return self._engine.sides.held(keys, self.sides(keys), in_memory=in_memory) * self.chunk_tokens

    def no_hit(self, out: KV | None, start: int, reason: Reason) -> Hit:
        return Hit(start, None if out is None else leading(out, self.layout, start), {}, reason, start)

    def pack(self, tokens: Tokens, before: int = 0) -> memoryview:
        check_token_count(before + length(tokens), self.chunk_tokens)
        return pack_tokens(tokens)

    def prompt(self, tokens: Tokens, tenant: str | None, adapter: Digest | None, media: Media | None) -> HashedPrompt:
        packed = self.pack(tokens)
        return HashedPrompt(len(packed) // TOKEN_BYTES, self.chain(packed, tenant, adapter, media)[0])

    def chain(
        self, packed: memoryview, tenant: str | None, adapter: Digest | None, media: Media | None
    ) -> tuple[Chain, ChainSeed]:
        """Return a prompt's chain, and its seed. To a subscriber, the chunks' keys are also their names."""
        owner = tenant_digest(tenant)
        seed = ChainSeed.of(self.namespace, owner, adapter, media, self.chunk_tokens)
        keys, shard, tag = seed.keys(packed), None, self.tag(adapter)
        if self.ranks is not None:
            common = ChainSeed.of(self.ranks.name, owner, adapter, media, self.chunk_tokens)
            shard = Shard(self.ranks.size, ChainedIds(common, packed))
        if not (feeds := self.subscriptions.feeds.get((self.namespace, None))):
            return Chain(keys, tag, owner, shard=shard, contents=self.contents), seed
        notes = ChunkNotes(packed, self.chunk_tokens, adapter, media)
        named = partial(NamedChain, names=keys[:], tenant_name=tenant, feeds=feeds, note=notes)
        return named(keys, tag, owner, shard=shard, contents=self.contents), seed

    def tag(self, adapter: Digest | None) -> bytes:
        """Return the namespace tag for the blocks of an adapter that has been checked."""
        return self._engine.names.tag(self.namespace, adapter)

    def request_prompt(self, tokens: int, chain: Chain, usage: RequestUsage) -> HashedPrompt:
        return HashedPrompt(tokens, chain, usage)

    def check_no_state(self, kv: KV) -> None:
        for part in self.layout.parts if isinstance(kv, Mapping) else ():
            if part.state and kv.get(part.name) is not None:
                raise KVTierError(
                    f"The request cannot tell after how many tokens kv[{part.name!r}] is the state. Pass that as stop=."
                )

    def check_in_place(self) -> None:
        """Raise unless `pages` can show this model's KV."""
        if others := [part.name for part in self.layout.parts if not part.is_rows]:
            raise KVTierError(f"pages() shows only rows, and the part {others[0]!r} is a window or a state. Use get.")

    def pages(self, hbm: HbmTier | None, keys: Sequence[Key]) -> KV:
        return as_pages(hbm, keys, self.layout)

    def span(
        self,
        prompt: HashedPrompt,
        view: PartViews | None,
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
        keys, chunks = prompt.chain.keys, count // self.chunk_tokens
        is_append = is_put and start >= MIN_NOTED_BLOCKS * self.chunk_tokens
        chain = prompt.chain
        if prompt.usage is not None or chunks < len(keys):  # a request's keys go on growing
            chain = replace(chain, keys=LazyKeys.leading(keys, chunks) if is_append else keys[:chunks])
        too_short = bool(given and not chain.keys)
        return TokenSpan(chain, start, call_timeout_s(self._engine.settings, timeout), zero_copy, too_short, prompt)

    def _end(self, span: TokenSpan) -> int:
        return len(span.chain.keys) * self.chunk_tokens

    def capture(self, view: PartViews | None, after: Any = None) -> CallerStream:
        return CallerStream.now(view.device if view else None, self._engine.gpus.hbm_device, after)

    def _args(self, span: TokenSpan, view: PartViews, stream: CallerStream) -> CallArgs:
        beyond = Reason.MISS if span.beyond_keys else None
        return CallArgs(
            span.chain,
            span.start // self.chunk_tokens,
            view.chunks(stream, span.start, self._end(span)),
            span.timeout_s,
            span.zero_copy,
            span.prompt.usage,
            beyond,
            span.beyond_keys,
            gpu=stream.gpu,
        )

    async def put(self, span: TokenSpan, view: PartViews, stream: CallerStream, hints: PutHints) -> Stored:
        if journal := self._engine.journal(span.prompt.usage):
            first = span.start // self.chunk_tokens
            journal.put(span.prompt.chain, span.prompt.tokens, first, len(span.chain.keys), hints.decode_from)
        args = self._args(span, view, stream)
        with announcing(self._engine, args.chain, args.first, is_put=True):
            if self.layout.sides:
                source = SideSource(view, stream, span.prompt.chain.keys, len(span.chain.keys), span.earlier_chunks)
                outcome = await self._engine.save(args, hints, source)
            else:
                outcome = await self._engine.put(args, hints)
        return Stored(outcome.held * self.chunk_tokens, Reason.PARTIAL_CHUNK if span.too_short else outcome.reason)

    async def _get(
        self, span: TokenSpan, out: KV, view: PartViews, stream: CallerStream, reach: Reach | None = None
    ) -> Hit:
        if journal := self._engine.journal(span.prompt.usage):
            journal.get(span.prompt.chain, span.prompt.tokens, span.start // self.chunk_tokens, len(span.chain.keys))
        args, layered, matched = self._args(span, view, stream), None, 0
        get: Callable[[CallArgs], Coroutine[Any, Any, Outcome]] = self._engine.get
        if reach is not None and self.layout.sides:
            get = partial(self._engine.restore, reach=reach, dest=SideDest(view, stream, span.chain.keys, span.start))
            matched = reach.matched * self.chunk_tokens
        with announcing(self._engine, args.chain, args.first):
            if span.by_layer:
                rows = RowLayers(view.chunks_by_part(stream, span.start, self._end(span)))
                outcome, layered = await self._engine.by_layer(args, rows, get)
            else:
                outcome = await get(args)
        hit = self.hit(span, outcome)
        kv = leading(out, self.layout, hit.tokens)
        return Hit(hit.tokens, kv, hit.by_tier, hit.reason, max(matched, hit.tokens), layered)

    def hit(self, span: TokenSpan, outcome: Outcome) -> Hit:
        by_tier: dict[str, int] = {}
        for tier, first, count in outcome.sources:
            tokens = (first + count) * self.chunk_tokens - max(first * self.chunk_tokens, span.start)
            by_tier[tier] = by_tier.get(tier, 0) + tokens
        reason = Reason.PARTIAL_CHUNK if span.too_short else outcome.reason
        tokens = span.start + sum(by_tier.values())
        return Hit(tokens, None, by_tier, reason, tokens)

    async def _look_and_get(self, span: TokenSpan, out: KV | None, view: PartViews | None, stream: CallerStream) -> Hit:
        """Find out where the hit ends, and then get it. Without `out`, make tensors that have room for only that."""
        clock = asyncio.get_running_loop().time
        began_s, keys, first = clock(), span.chain.keys, span.start // self.chunk_tokens
        reach = await self._engine.look_ahead(keys, span.timeout_s, first, self.sides(keys))
        held = max(reach.last, first)
        if view is None:
            out = allocate(self.layout, stream, max(held * self.chunk_tokens, span.start), span.start)
            if out is None:
                return Hit(
                    span.start, allocate(self.layout, stream, span.start, span.start), {}, Reason.FULL, span.start
                )
            view, stream = PartViews.of(out, self.layout, "out", writable=False), stream.again()
        left_s = None if span.timeout_s is None else span.timeout_s - (clock() - began_s)
        span = replace(span, chain=replace(span.chain, keys=keys[:held]), timeout_s=left_s, beyond_keys=keys[held:])
        return await self._get(span, out, view, stream, reach)

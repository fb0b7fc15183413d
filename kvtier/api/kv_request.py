"""`Request`: one request's tokens, from its arrival to its end."""

from collections.abc import Coroutine
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from kvtier.api.base_request import BaseRequest, no_pages
from kvtier.api.chunk_notes import ChunkNotes
from kvtier.api.results import Hit, Stored
from kvtier.api.subscriptions import NamedChain, announcing
from kvtier.chunk_ids import extend_ids, retracted, trim_ids
from kvtier.engine.core import Engine
from kvtier.engine.requests.context import Ready
from kvtier.errors import KVTierError, Reason
from kvtier.keys import TOKEN_BYTES, Chain, Tokens
from kvtier.limits import whole_number
from kvtier.tensors.paged import KV
from kvtier.token_keys import TokenHasher

if TYPE_CHECKING:
    from kvtier.api.kv_calls import HashedPrompt, KVCalls  # imports torch


class Request(BaseRequest):
    """A request on a `KVCache`, made by its `request`. It tracks which of its tokens have KV so far."""

    def __init__(
        self,
        engine: Engine,
        calls: "KVCalls",
        hasher: TokenHasher,
        tokens: int,
        chain: Chain,
        kind: str,
        prompt_id: int | None,
        timeout_s: float | None,
    ) -> None:
        self._calls, self._hasher = calls, hasher
        self._prompt_tokens = tokens
        self._has_output = False  # `extend` has added tokens
        self._in_prefill = False  # the caller is known to have KV only as far as it has loaded or reported
        self._was_preempted = False  # there was a preempt, and no get, report or extend since
        super().__init__(engine, chain, tokens, kind, prompt_id, timeout_s, calls.sides)

    def get(
        self,
        out: KV | None = None,
        *,
        start: int = 0,
        stop: int | None = None,
        timeout: float | None = None,
        zero_copy: bool = False,
        after: Any = None,
        by_layer: bool = False,
    ) -> Coroutine[Any, Any, Hit]:
        """Wait for the slot, then do what `KVCache.get` does for the request's tokens."""
        self._check()
        get = self._calls.plan_get(self._prompt(), out, start, stop, timeout, zero_copy, after, by_layer)

        async def load() -> Hit:
            return self._note_hit(await get())

        return self._load(load, partial(self._calls.no_hit, out, start, Reason.CANCELLED))

    def put(
        self,
        kv: KV,
        *,
        start: int = 0,
        stop: int | None = None,
        timeout: float | None = None,
        zero_copy: bool = False,
        after: Any = None,
    ) -> Coroutine[Any, Any, Stored]:
        """Do what `KVCache.put` does. Chunks with tokens that `extend` added count as decode blocks.

        Without `stop`, it leaves out the last token that `extend` added, which has no KV yet, and the rest of a
        prefill that `report_prefill` or a resumed request's `get` has shown to be under way. In both cases a put
        with a state needs `stop`.
        """
        self._check()
        calls = self._calls
        if stop is None:
            stop = max(self._computed_tokens(), whole_number(start, "start"))
            if self._has_output or stop < self._tokens:  # then this is only a lower bound, and a state needs more
                calls.check_no_state(kv)
        span, view = calls.source(self._prompt(), kv, start, stop, timeout, zero_copy)
        stream = calls.capture(view, after)
        return self._store(lambda: calls.put(span, view, stream, self._hints))

    def pages(self, *, stop: int | None = None, timeout: float | None = None) -> Coroutine[Any, Any, Hit]:
        """Bring the prefix into the HBM tier, and return it in place: the hit's `kv` is a `Paged` over the tier.

        The pages are for reading, and stay valid until `preempt` or `close`.
        """
        calls = self._calls
        calls.check_in_place()
        span = calls.span(self._prompt(), None, 0, stop, timeout, False)
        args = self._pages_args(span.chain, span.timeout_s)

        async def load() -> Hit:
            if not self._engine.settings.enabled:
                return Hit(0, calls.pages(None, []), {}, Reason.DISABLED)
            with announcing(self._engine, args.chain):
                hit = calls.hit(span, await self._load_pages(args))
            keys = args.chain.keys[: hit.tokens // self._engine.settings.chunk_tokens]
            return self._note_hit(replace(hit, kv=calls.pages(self._hbm(), keys)))

        return self._load(load, no_pages)

    def extend(self, tokens: Tokens) -> Ready:
        """Add newly sampled tokens. Return `ready`, a new one if the request is now long and must queue again."""
        self._check()
        if packed := self._calls.pack(tokens, self._tokens):
            self._has_output, self._in_prefill, self._was_preempted = True, False, False
            self._ready_tokens = max(self._tokens - 1, 0)  # where a prefill of these tokens would begin
        added, chain = self._hasher.extend(packed), self._chain
        extend_ids(chain, packed)
        if isinstance(chain, NamedChain) and isinstance(chain.note, ChunkNotes):
            chain.names.extend(added)
            chain.note.packed += packed
        return self._grow(added, self._tokens + len(packed) // TOKEN_BYTES)

    def retract(self, tokens: int) -> None:
        """Take back the last so many tokens that `extend` added, such as draft tokens that were rejected."""
        self._check()
        if (tokens := whole_number(tokens, "tokens")) > (added := self._tokens - self._prompt_tokens):
            raise KVTierError(f"retract cannot take back {tokens} tokens, since extend has added only {added}.")
        self._hasher.retract(tokens)
        self._tokens = self._context.tokens = left = self._tokens - tokens
        self._ready_tokens, chain = min(self._ready_tokens, max(left - 1, 0)), self._chain
        if isinstance(chain, NamedChain) and isinstance(chain.note, ChunkNotes) and tokens:
            chain = replace(chain, names=chain.names[: self._calls.chunks(left)], note=chain.note.up_to(left))
        if self._calls.chunks(left) < len(chain.keys):  # running calls share the old lists, so those stay as they are
            keys = list(chain.keys[: self._calls.chunks(left)])
            chain = replace(chain, keys=keys, shard=retracted(chain.shard, left))
            self._engine.on_loop(
                partial(self._engine.requests.shrink, self._context, keys, chain, self._calls.sides(keys))
            )
        else:
            trim_ids(chain, left)
        self._chain = chain

    def report_prefill(self, tokens: int, seconds: float) -> None:
        """Say how long it took to compute `tokens` more tokens. From then on a get may decline a slow load."""
        if whole_number(tokens, "tokens") and self._was_preempted:  # with no get, the prefill began at token 0
            self._ready_tokens, self._was_preempted = 0, False
        super().report_prefill(tokens, seconds)
        self._in_prefill |= bool(tokens)

    def preempt(self) -> Ready:
        """Stop a load, give up the pins and the slot, and go to the back of the queue. Return the new `ready`."""
        self._was_preempted = True
        return super().preempt()

    def _computed_tokens(self) -> int:
        """Return how many leading tokens have KV, as far as the caller's other calls show."""
        limit = self._tokens - 1 if self._has_output else self._tokens
        return min(self._ready_tokens, limit) if self._in_prefill else limit

    def _prompt(self) -> "HashedPrompt":
        return self._calls.request_prompt(self._tokens, self._chain, self._context.use)

    def _note_hit(self, hit: Hit) -> Hit:
        self._ready_tokens, self._was_preempted = hit.tokens, False
        if self._has_output:  # a request that resumes after a preempt must compute again all that did not hit
            self._in_prefill = True
        return hit

"""SGLang's pages on kvtier's engine. Each call is one hop to the cache's loop, and ends by its deadline."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

from kvtier.api.base_request import BaseRequest
from kvtier.api.blocking import BlockingBlockCache
from kvtier.engine.calls.args import CallArgs, PutHints
from kvtier.errors import Overloaded
from kvtier.keys import NO_KEY, Chain, block_keys, tenant_digest
from kvtier.memory.buffers import Buffers
from kvtier.settings import Settings

_MAX_LOOKUP_S = 1.0  # SGLang may look up on its scheduler's thread


@dataclass(frozen=True, slots=True)
class PageSpan:
    """Some pages of one pool."""

    scope: bytes
    names: Sequence[str]
    buffers: Buffers | None = None
    prefix: Sequence[str] = ()
    linked: bool = True
    """False for a pool that has pages only at some places along a prefix."""
    is_kv: bool = True
    """False for a hybrid model's other pools, which a trace leaves out."""


class PageCache(BlockingBlockCache):
    """Keys do not depend on the tenant, as they do in a BlockCache: SGLang salts them, and names none on a read."""

    def __init__(self, namespace: bytes, settings: Settings) -> None:
        super().__init__(f"sglang {namespace.hex()}", settings)
        self._engine, self._timeout_s = self._inner._engine, settings.transfer.timeout

    def look_up(
        self, first: PageSpan, others: Sequence[PageSpan] = (), prefix: Sequence[str] = ()
    ) -> tuple[int, list[list[bool]]]:
        """Return how many of the first span's leading pages are held, and which of as many of each other's.

        For a trace this is the request, since SGLang asks for no page that it will miss. `prefix` comes before it.
        """
        engine, timeout_s = self._engine, min(self._timeout_s, _MAX_LOOKUP_S)
        chains = [self._chain(span).keys for span in (first, *others)]

        async def look() -> tuple[int, list[list[bool]]]:
            if journal := engine.journal():
                whole = self._chain(replace(first, prefix=prefix))
                journal.get(whole, len(whole.keys) * self.settings.chunk_tokens, len(prefix), len(whole.keys))
            count = await engine.find(chains[0], timeout_s)
            if count and others:
                await engine.find([key for keys in chains[1:] for key in keys[:count]], timeout_s, linked=False)
            return count, [[bool(engine.lookup((key,))) for key in keys[:count]] for keys in chains[1:]]

        return self._runner.run(look())

    def count_misses(self, pages: int) -> None:
        """Count pages that a lookup did not find as asked for. SGLang reads only what was found, which always hits."""

        async def count() -> None:
            self._engine.statistics.gets.asked_blocks += pages

        if pages:
            self._runner.run(count())

    def load(self, spans: Sequence[PageSpan], prefix_tokens: int) -> list[list[bool]]:
        """`prefix_tokens` is the length of the whole prefix. A long one takes a slot."""
        engine = self._engine
        orders = [
            CallArgs(self._chain(span), len(span.prefix) * span.linked, span.buffers, self._timeout_s, False)
            for span in spans
        ]

        async def load() -> list[list[bool]]:
            async with AsyncExitStack() as stack:
                use = None
                if engine.is_long(prefix_tokens):
                    timeout_s = self.settings.long_context.timeout
                    request = BaseRequest(engine, replace(orders[0].chain, keys=[]), prefix_tokens, "", None, timeout_s)
                    use = (await stack.enter_async_context(request))._context.use
                return [(await engine.get(replace(order, use=use and replace(use)))).each for order in orders]

        try:
            return self._runner.run(load())
        except Overloaded:
            return [[False] * len(span.names) for span in spans]

    def store(
        self, spans: Sequence[PageSpan], *, tenant: str | None, decode_from: int | None, admit: bool
    ) -> list[list[bool]]:
        """`decode_from` counts from the last page back. Unless the prefix is long enough to `admit`, flash waits."""
        chains = [self._chain(span, tenant) for span in spans]

        async def store() -> list[list[bool]]:
            taken = []
            for span, whole in zip(spans, chains, strict=True):
                if span.is_kv and (journal := self._engine.journal()):
                    stop = len(whole.keys)
                    decoded = None if decode_from is None else stop - decode_from
                    journal.put(whole, stop * self.settings.chunk_tokens, len(span.prefix), stop, decoded)
                chain = await self._held_part(whole, len(span.names))
                first = len(chain.keys) - len(span.names)
                decoded = None if decode_from is None else max(len(chain.keys) - decode_from, 0)
                hints = PutHints(decoded, more=admit, ram_only=not (admit or span.linked))
                order = CallArgs(chain, first, span.buffers, self._timeout_s, False)
                taken.append((await self._engine.put(order, hints)).each)
            return taken

        return self._runner.run(store())

    async def _held_part(self, chain: Chain, own: int) -> Chain:
        """Start a chain after the last page of its prefix that is not held.

        After a clear or an attach, SGLang never offers the head again. It looks up from where its own copy ends,
        so what follows is still of use.
        """
        start = first = len(chain.keys) - own
        if await self._engine.find(chain.keys[:first], min(self._timeout_s, _MAX_LOOKUP_S)) == first:
            return chain
        while start and self._engine.lookup(chain.keys[start - 1 : start]):
            start -= 1
        return replace(chain, keys=chain.keys[start:])

    def _chain(self, span: PageSpan, tenant: str | None = None) -> Chain:
        names = list(map(str.encode, (*span.prefix, *span.names) if span.linked else span.names))
        return Chain(block_keys(span.scope, NO_KEY, names), self._inner._namespace, tenant_digest(tenant), span.linked)

"""`BlockCache`: blocks of bytes under an engine's own keys."""

import copy
from collections import Counter
from collections.abc import Coroutine, Iterable, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

from kvtier.api.base_cache import BaseCache, hints
from kvtier.api.base_request import BaseRequest
from kvtier.api.caller_buffers import Block, describe
from kvtier.engine.calls.call import CallArgs
from kvtier.engine.calls.prefixes import MIN_NOTED_BLOCKS
from kvtier.engine.calls.put import PutHints
from kvtier.engine.loads import Explanation
from kvtier.engine.requests.context import Ready
from kvtier.errors import KVTierError, Reason
from kvtier.keys import Chain, Key, LazyKeys, Phase, block_keys, digest, lazy_block_keys, tenant_digest
from kvtier.limits import check_key_count, check_name, length, whole_number
from kvtier.settings import Settings


@dataclass(frozen=True, slots=True)
class StoredBlocks:
    blocks: int
    """How many of the batch's blocks are held now. In a chain, they are the leading ones."""
    reason: Reason | None
    """Why not all, or None."""
    each: list[bool] = field(repr=False)


@dataclass(frozen=True, slots=True)
class BlockHit:
    blocks: int
    """How many buffers were filled. In a chain, they are the leading ones."""
    by_tier: dict[str, int]
    reason: Reason | None
    """Why not all, or None."""
    each: list[bool] = field(repr=False)


class BlockCache(BaseCache):
    """A cache for engines that hash for themselves. The namespace must name all that their keys leave out."""

    def __init__(self, namespace: str, settings: Settings | None = None) -> None:
        named = namespace_digest(namespace)
        self._is_view = False
        super().__init__(settings)
        self._serve(named)

    def namespace(self, name: str) -> "BlockCache":
        """Return a view of the same tiers under another namespace. Closing a view does nothing."""
        view = copy.copy(self)
        view._is_view = True
        view._serve(namespace_digest(name))
        return view

    async def close(self) -> None:
        if not self._is_view:
            await super().close()

    def lookup(self, keys: Sequence[bytes], *, tenant: str | None = None) -> int:
        """Return how many leading keys are held: a local hint, from any thread, without I/O."""
        return self._engine.lookup(self._keys(keys, tenant_digest(tenant)))

    async def find(self, keys: Sequence[bytes], *, tenant: str | None = None, timeout: float | None = None) -> int:
        """Return the same as `lookup`, after learning what other processes have stored."""
        return await self._engine.find(self._keys(keys, tenant_digest(tenant)), self._timeout_s(timeout))

    def put(
        self,
        keys: Sequence[bytes],
        buffers: Sequence[Block],
        *,
        tenant: str | None = None,
        prefix: Sequence[bytes] = (),
        more: bool = False,
        chained: bool = True,
        phase: Phase = "prefill",
        prompt_id: int | None = None,
        timeout: float | None = None,
        zero_copy: bool = False,
    ) -> Coroutine[Any, Any, StoredBlocks]:
        """Store a block for each key, in prefix order. The buffers can be reused once this has been awaited.

        `prefix` gives the keys before this batch, and `more` says that the chain goes on after it.
        """
        self._engine.check()
        owner = tenant_digest(tenant)
        check_key_count(length(prefix) + length(keys))
        whole, first = self._behind(prefix, keys, owner, chained)
        source = describe(buffers, len(whole) - first, writable=False)
        args = CallArgs(
            Chain(whole, self._namespace, owner, chained), first, source, self._timeout_s(timeout), zero_copy
        )
        return self._put(args, hints(phase, prompt_id, first, more=more))

    def get(
        self,
        keys: Sequence[bytes],
        buffers: Sequence[Block],
        *,
        tenant: str | None = None,
        chained: bool = True,
        timeout: float | None = None,
        zero_copy: bool = False,
    ) -> Coroutine[Any, Any, BlockHit]:
        """Fill each key's buffer, which has the size of its block, up to the first key that is not held."""
        self._engine.check()
        chain = self._chain(keys, tenant, linked=chained)
        dest = describe(buffers, len(chain.keys), writable=True)
        return self._get(CallArgs(chain, 0, dest, self._timeout_s(timeout), zero_copy))

    def request(
        self,
        keys: Sequence[bytes],
        *,
        tenant: str | None = None,
        kind: str = "",
        prompt_id: int | None = None,
        timeout: float | None = None,
    ) -> "BlockRequest":
        """Announce a request for this chain. `timeout` is how long it may wait for a slot."""
        chain = self._chain(keys, tenant)
        _check_distinct(chain.keys)
        return BlockRequest(self, chain, kind, prompt_id, self._slot_timeout_s(timeout))

    def done(self, keys: Sequence[bytes], *, tenant: str | None = None) -> None:
        """Say that this conversation is over, so that the blocks which it shares with no other leave first."""
        self._engine.done(self._chain(keys, tenant))

    async def explain(self, keys: Sequence[bytes], *, tenant: str | None = None) -> Explanation:
        """Say why a get of this chain stops where it does."""
        return await self._engine.explain(self._chain(keys, tenant))

    async def purge(
        self,
        *,
        tenant: str | None = None,
        prefix: Sequence[bytes] | None = None,
        start: int = 0,
        everything: bool = False,
        prefix_tenant: str | None = None,
        chained: bool = True,
        timeout: float | None = None,
    ) -> None:
        """Remove a tenant's blocks in every namespace, all chains that begin as `prefix` does, or this namespace.

        With `start`, so many of the prefix's keys are spared, and the next goes with all that follow it in any chain.
        Once this returns, no process on the store serves them again, after a crash either, and their bytes are erased.
        """
        chain = None if prefix is None else self._chain(prefix, prefix_tenant, linked=chained)
        first = whole_number(start, "start")
        await self._purge(tenant, chain, first, everything, timeout, prefix_tenant=prefix_tenant, start=first or None)

    def _chain(self, names: Iterable[bytes], tenant: str | None, *, linked: bool = True) -> Chain:
        owner = tenant_digest(tenant)
        return Chain(self._keys(names, owner), self._namespace, owner, linked)

    def _behind(
        self, prefix: Sequence[bytes], names: Sequence[bytes], owner: bytes, chained: bool
    ) -> tuple[list[Key] | LazyKeys, int]:
        """Return the keys of a prefix and a batch, and where the batch begins.

        A long prefix that an earlier put has checked is not hashed again. A key that is held may repeat one of it.
        """
        parts, own = self._engine.parts, None
        if chained and isinstance(prefix, list | tuple) and (first := len(prefix)) >= MIN_NOTED_BLOCKS:
            own = self._keys(names, owner, first)
            root, last = self._keys([prefix[0], prefix[-1]], owner)
            if parts.prefixes.knows(root, last, first) and not parts.holds_any(own):
                _check_distinct(own)
                return lazy_block_keys(self._namespace, owner, prefix, own), first
        before = self._keys(prefix, owner)
        whole = before + (self._keys(names, owner, len(before)) if own is None else own)
        if before and not chained:
            raise KVTierError("prefix= belongs to a chain, so it cannot go with chained=False.")
        if chained:
            _check_distinct(whole)
        return whole, len(before)

    async def _put(self, args: CallArgs, hints: PutHints) -> StoredBlocks:
        if journal := self._engine.journal(args.use):
            stop = len(args.chain.keys)
            journal.put(args.chain, stop * self.settings.chunk_tokens, args.first, stop, hints.decode_from)
        outcome = await self._engine.put(args, hints)
        return StoredBlocks(sum(outcome.each), outcome.reason, outcome.each)

    async def _get(self, args: CallArgs) -> BlockHit:
        if journal := self._engine.journal(args.use):
            stop = len(args.chain.keys)
            journal.get(args.chain, stop * self.settings.chunk_tokens, args.first, stop)
        outcome = await self._engine.get(args)
        by_tier: Counter[str] = Counter()
        for tier, _, count in outcome.sources:
            by_tier[tier] += count
        each = outcome.each + [False] * (len(args.chain.keys) - args.first - len(outcome.each))
        return BlockHit(by_tier.total(), dict(by_tier), outcome.reason, each)

    def _keys(self, names: Iterable[bytes], tenant: bytes, before: int = 0) -> list[Key]:
        return block_keys(self._namespace, tenant, names, before)


class BlockRequest(BaseRequest):
    """One request's chain, from its arrival to its end. Each block stands for `chunk_tokens` tokens."""

    def __init__(
        self, cache: BlockCache, chain: Chain, kind: str, prompt_id: int | None, timeout_s: float | None
    ) -> None:
        super().__init__(
            cache._engine, chain, len(chain.keys) * cache.settings.chunk_tokens, kind, prompt_id, timeout_s
        )
        self._cache = cache
        self._distinct = set(chain.keys)

    def get(
        self, buffers: Sequence[Block], *, start: int = 0, timeout: float | None = None, zero_copy: bool = False
    ) -> Coroutine[Any, Any, BlockHit]:
        """Wait for the slot, then fill the buffers, which stand for the blocks from `start` on."""
        args = self._args(buffers, start, timeout, zero_copy, writable=True)
        return self._load(lambda: self._get(args))

    def put(
        self, buffers: Sequence[Block], *, start: int = 0, timeout: float | None = None, zero_copy: bool = False
    ) -> Coroutine[Any, Any, StoredBlocks]:
        """Store the blocks from `start` on. Those that `extend` added count as decode blocks."""
        args = self._args(buffers, start, timeout, zero_copy, writable=False)
        return self._store(lambda: self._cache._put(args, self._hints))

    def pages(self, *, timeout: float | None = None) -> Coroutine[Any, Any, list[list[Any]]]:
        """Bring the prefix into the HBM tier, and return each block in place, as the byte tensors that make it up.

        They are for reading, and stay valid until `preempt` or `close`.
        """
        args = self._in_place(replace(self._chain, keys=self._chain.keys[:]), self._cache._timeout_s(timeout))

        async def load() -> list[list[Any]]:
            hit = await self._get(args)
            return self._pinned().pieces(args.chain.keys[: hit.blocks])

        return self._load(load)

    def extend(self, keys: Sequence[bytes]) -> Ready:
        """Add the keys of newly decoded blocks. Return `ready`, which starts again if the request has become long."""
        self._check()
        added = self._cache._keys(keys, self._chain.tenant, len(self._chain.keys))
        _check_distinct(added, self._distinct)
        self._distinct.update(added)
        return self._grow(added, len(self._distinct) * self._cache.settings.chunk_tokens)

    def _args(
        self, buffers: Sequence[Block], start: int, timeout: float | None, zero_copy: bool, *, writable: bool
    ) -> CallArgs:
        self._check()
        start = whole_number(start, "start")
        stop = start + length(buffers)
        is_append = not writable and start >= MIN_NOTED_BLOCKS
        keys = LazyKeys.leading(self._chain.keys, stop) if is_append else self._chain.keys[:stop]
        if start > len(keys):
            raise KVTierError(f"start is {start}, but the request has {len(keys)} keys.")
        blocks = describe(buffers, len(keys) - start, writable=writable)
        timeout_s = self._cache._timeout_s(timeout)
        return CallArgs(replace(self._chain, keys=keys), start, blocks, timeout_s, zero_copy, self._context.use)

    async def _get(self, args: CallArgs) -> BlockHit:
        hit = await self._cache._get(args)
        self._reached = (args.first + hit.blocks) * self._cache.settings.chunk_tokens
        return hit


def _check_distinct(keys: Sequence[Key], earlier: Set[Key] = frozenset()) -> None:
    if len(set(keys)) < len(keys) or (earlier and not earlier.isdisjoint(keys)):
        raise KVTierError("A key appears twice in one chain. Each must stand for its whole prefix.")


def namespace_digest(name: str) -> bytes:
    if not isinstance(name, str) or not name:
        raise KVTierError(f"A namespace must be a str that is not empty, not {name!r}.")
    check_name("The namespace", name)
    return digest({"namespace": name})

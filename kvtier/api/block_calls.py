"""Turning a caller's keys into the engine's, and running puts and gets, for a `BlockCache` and its requests.

In the API a caller's own keys are *names*, to tell them from the 16-byte keys that they are hashed to. Checking and
hashing happen on the caller's thread. Only the coroutines run on the cache's event loop.
"""

from collections import Counter
from collections.abc import Iterable, Sequence, Set

from kvtier.api.results import BlockHit, StoredBlocks
from kvtier.engine.calls.args import CallArgs, PutHints
from kvtier.engine.calls.prefixes import MIN_NOTED_BLOCKS
from kvtier.engine.core import Engine
from kvtier.errors import KVTierError
from kvtier.keys import Chain, Key, LazyKeys, block_keys, lazy_block_keys


class BlockCalls:
    """The puts and gets of one namespace on an engine."""

    def __init__(self, engine: Engine, namespace: bytes) -> None:
        self._engine, self._namespace = engine, namespace
        self._chunk_tokens = engine.settings.chunk_tokens

    def keys(self, names: Iterable[bytes], owner: bytes, before: int = 0) -> list[Key]:
        return block_keys(self._namespace, owner, names, before)

    def chain(self, names: Iterable[bytes], owner: bytes, *, linked: bool = True) -> Chain:
        return Chain(self.keys(names, owner), self._namespace, owner, linked)

    def keys_behind(
        self, prefix: Sequence[bytes], names: Sequence[bytes], owner: bytes, chained: bool
    ) -> tuple[list[Key] | LazyKeys, int]:
        """Return the keys of a prefix and a batch, and where the batch begins.

        A long prefix that an earlier put has checked is not hashed again, unless a key of the batch is cached already.
        Such a key might repeat a key of the prefix, which only hashing all of the prefix can show.
        """
        engine, own = self._engine, None
        if chained and isinstance(prefix, list | tuple) and (first := len(prefix)) >= MIN_NOTED_BLOCKS:
            own = self.keys(names, owner, first)
            root, last = self.keys([prefix[0], prefix[-1]], owner)
            if engine.prefixes.knows(root, last, first) and not engine.tiers.holds_any(own):
                check_distinct(own)
                return lazy_block_keys(self._namespace, owner, prefix, own), first
        before = self.keys(prefix, owner)
        whole = before + (self.keys(names, owner, len(before)) if own is None else own)
        if before and not chained:
            raise KVTierError("prefix= belongs to a chain, so it cannot go with chained=False.")
        if chained:
            check_distinct(whole)
        return whole, len(before)

    async def put(self, args: CallArgs, hints: PutHints) -> StoredBlocks:
        if journal := self._engine.journal(args.use):
            stop = len(args.chain.keys)
            journal.put(args.chain, stop * self._chunk_tokens, args.first, stop, hints.decode_from)
        outcome = await self._engine.put(args, hints)
        return StoredBlocks(sum(outcome.each), outcome.reason, outcome.each)

    async def get(self, args: CallArgs) -> BlockHit:
        if journal := self._engine.journal(args.use):
            stop = len(args.chain.keys)
            journal.get(args.chain, stop * self._chunk_tokens, args.first, stop)
        outcome = await self._engine.get(args)
        by_tier: Counter[str] = Counter()
        for tier, _, count in outcome.sources:
            by_tier[tier] += count
        each = outcome.each + [False] * (len(args.chain.keys) - args.first - len(outcome.each))
        return BlockHit(by_tier.total(), dict(by_tier), outcome.reason, each)


def check_distinct(keys: Sequence[Key], earlier: Set[Key] = frozenset()) -> None:
    if len(set(keys)) < len(keys) or (earlier and not earlier.isdisjoint(keys)):
        raise KVTierError("A key appears twice in one chain. Each must stand for its whole prefix.")

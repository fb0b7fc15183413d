"""`BlockCache`: blocks of bytes under an engine's own keys."""

import copy
from collections import Counter
from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvtier.engine.buffers import Block, describe
from kvtier.engine.cache import Cache, hints
from kvtier.engine.call import Order
from kvtier.engine.put import Hints
from kvtier.errors import KVTierError, Reason
from kvtier.keys import Chain, Key, Phase, block_keys, digest, tenant_digest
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


class BlockCache(Cache):
    """A cache for engines that hash for themselves. The namespace must name all that their keys leave out."""

    def __init__(self, namespace: str, settings: Settings | None = None) -> None:
        self._namespace = _namespace_digest(namespace)
        self._is_view = False
        super().__init__(settings)

    def namespace(self, name: str) -> "BlockCache":
        """Return a view of the same tiers under another namespace. Closing a view does nothing."""
        view = copy.copy(self)
        view._namespace, view._is_view = _namespace_digest(name), True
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
        before, own = self._keys(prefix, owner), self._keys(keys, owner)
        chain = Chain(before + own, self._namespace, owner, linked=chained)
        if before and not chained:
            raise KVTierError("prefix= belongs to a chain, so it cannot go with chained=False.")
        if chained and len(set(chain.keys)) < len(chain.keys):
            raise KVTierError("A key appears twice in one chain. Each must stand for its whole prefix.")
        source = describe(buffers, len(own), writable=False)
        order = Order(chain, len(before), source, self._timeout_s(timeout), zero_copy)
        return self._put(order, hints(phase, prompt_id, more=more))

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
        owner = tenant_digest(tenant)
        chain = Chain(self._keys(keys, owner), self._namespace, owner, linked=chained)
        dest = describe(buffers, len(chain.keys), writable=True)
        return self._get(Order(chain, 0, dest, self._timeout_s(timeout), zero_copy))

    async def _put(self, order: Order, hints: Hints) -> StoredBlocks:
        outcome = await self._engine.put(order, hints)
        return StoredBlocks(sum(outcome.each), outcome.reason, outcome.each)

    async def _get(self, order: Order) -> BlockHit:
        outcome = await self._engine.get(order)
        by_tier: Counter[str] = Counter()
        for tier, _, count in outcome.sources:
            by_tier[tier] += count
        return BlockHit(by_tier.total(), dict(by_tier), outcome.reason, outcome.each)

    def _keys(self, names: Iterable[bytes], tenant: bytes) -> list[Key]:
        return block_keys(self._namespace, tenant, names)


def _namespace_digest(name: str) -> bytes:
    if not isinstance(name, str) or not name:
        raise KVTierError(f"A namespace must be a str that is not empty, not {name!r}.")
    return digest({"namespace": name})

"""`BlockCache`: the cache for engines that compute their own keys, and store bytes under them."""

import copy
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any

from kvtier.api.base_cache import BaseCache
from kvtier.api.block_calls import BlockCalls, check_distinct
from kvtier.api.block_request import BlockRequest
from kvtier.api.caller_buffers import Block, describe
from kvtier.api.options import call_timeout_s, put_hints, slot_timeout_s
from kvtier.api.results import BlockHit, StoredBlocks
from kvtier.engine.calls.args import CallArgs
from kvtier.engine.explain import Explanation
from kvtier.errors import KVTierError
from kvtier.keys import Chain, Phase, digest, tenant_digest
from kvtier.limits import check_key_count, check_name, length, whole_number
from kvtier.settings import Settings


class BlockCache(BaseCache):
    """A cache of bytes under the caller's own keys. The namespace must name everything that those keys leave out."""

    def __init__(self, namespace: str, settings: Settings | None = None) -> None:
        named = namespace_digest(namespace)
        self._is_view = False
        super().__init__(settings)
        self._serve(named)
        self._calls = BlockCalls(self._engine, named)

    def namespace(self, name: str) -> "BlockCache":
        """Return a view of the same tiers under another namespace. Closing a view does nothing."""
        view = copy.copy(self)
        view._is_view = True
        view._serve(namespace_digest(name))
        view._calls = BlockCalls(self._engine, view._namespace)
        return view

    async def close(self) -> None:
        if not self._is_view:
            await super().close()

    def lookup(self, keys: Sequence[bytes], *, tenant: str | None = None) -> int:
        """Return how many leading keys are cached: a local hint, from any thread, without I/O."""
        return self._engine.lookup(self._calls.keys(keys, tenant_digest(tenant)))

    async def find(self, keys: Sequence[bytes], *, tenant: str | None = None, timeout: float | None = None) -> int:
        """Return the same as `lookup`, after learning what other processes have stored."""
        return await self._engine.find(
            self._calls.keys(keys, tenant_digest(tenant)), call_timeout_s(self.settings, timeout)
        )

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
        whole, first = self._calls.keys_behind(prefix, keys, owner, chained)
        source = describe(buffers, len(whole) - first, writable=False)
        args = CallArgs(
            Chain(whole, self._namespace, owner, chained),
            first,
            source,
            call_timeout_s(self.settings, timeout),
            zero_copy,
        )
        return self._calls.put(args, put_hints(phase, prompt_id, first, more=more))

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
        """Fill each key's buffer, which has the size of its block, up to the first key that is not cached."""
        self._engine.check()
        chain = self._chain(keys, tenant, linked=chained)
        dest = describe(buffers, len(chain.keys), writable=True)
        return self._calls.get(CallArgs(chain, 0, dest, call_timeout_s(self.settings, timeout), zero_copy))

    def request(
        self,
        keys: Sequence[bytes],
        *,
        tenant: str | None = None,
        kind: str = "",
        prompt_id: int | None = None,
        timeout: float | None = None,
    ) -> BlockRequest:
        """Announce a request for this chain. `timeout` is how long it may wait for a slot."""
        chain = self._chain(keys, tenant)
        check_distinct(chain.keys)
        return BlockRequest(self._engine, self._calls, chain, kind, prompt_id, slot_timeout_s(self.settings, timeout))

    def done(self, keys: Sequence[bytes], *, tenant: str | None = None) -> None:
        """Say that this conversation is over, so that the blocks that no other shares are evicted first."""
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

        With `start`, only the prefix's block at that position is removed, with all that follow it in any chain.
        Once this returns, no process on the store serves them again, after a crash either, and their bytes are erased.
        """
        chain = None if prefix is None else self._chain(prefix, prefix_tenant, linked=chained)
        first = whole_number(start, "start")
        await self._purge(tenant, chain, first, everything, timeout, prefix_tenant=prefix_tenant, start=first or None)

    def _chain(self, names: Iterable[bytes], tenant: str | None, *, linked: bool = True) -> Chain:
        return self._calls.chain(names, tenant_digest(tenant), linked=linked)


def namespace_digest(name: str) -> bytes:
    if not isinstance(name, str) or not name:
        raise KVTierError(f"A namespace must be a str that is not empty, not {name!r}.")
    check_name("The namespace", name)
    return digest({"namespace": name})

"""`BlockCache`: the cache for engines that compute their own keys, and store bytes under them."""

import copy
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from kvtier.api.base_cache import BaseCache
from kvtier.api.block_calls import BlockCalls, check_distinct
from kvtier.api.block_request import BlockRequest
from kvtier.api.caller_buffers import Blocks, describe
from kvtier.api.notes import checked_note_bytes
from kvtier.api.options import About, call_timeout_s, checked_about, checked_dtype, put_hints, slot_timeout_s
from kvtier.api.results import BlockHit, StoredBlocks
from kvtier.api.subscriptions import Subscriptions, announcing, announcing_side
from kvtier.chunk_ids import RankGroup
from kvtier.engine.calls.args import CallArgs
from kvtier.engine.events import BlockEvent
from kvtier.engine.explain import Explanation
from kvtier.errors import KVTierError
from kvtier.keys import KEY_BYTES, Phase, checked_names, digest, tenant_digest
from kvtier.limits import MAX_KEYS, MAX_PARTS, check_key_count, check_name, whole_number
from kvtier.settings import Settings


class BlockCache(BaseCache):
    """A cache of bytes under the caller's own keys. The namespace must name everything that those keys leave out.

    With `note_bytes`, each block is stored with its key and a note of up to that size, so that `held` can list it.
    Buffers may be on a GPU. Their copies then wait for the caller's stream, or for `after=`, as a `KVCache`'s do.
    `about` is what `kvtier store` shows of the namespace, such as its `model` and `revision`. It is in no key.
    `dtype` says what the bytes are. Blocks of bfloat16 are packed on flash and in the shared tier.
    """

    def __init__(
        self,
        namespace: str,
        settings: Settings | None = None,
        *,
        dtype: object = None,
        note_bytes: int | None = None,
        about: About = None,
    ) -> None:
        named = namespace_digest(namespace)
        self._is_view, self._dtype = False, checked_dtype(dtype)
        super().__init__(settings)
        self.note_bytes = checked_note_bytes(note_bytes, self.settings)
        fields = checked_about(about)
        self._serve(named, fields if "model" in fields else {"namespace": namespace, **fields})
        self._subscriptions = Subscriptions(self._engine)
        self._calls = BlockCalls(self._engine, self._subscriptions, (named, None), self.note_bytes, self._dtype)

    def namespace(self, name: str, *, dtype: object = None) -> "BlockCache":
        """Return a view of the same tiers under another namespace, and perhaps dtype. Closing a view does nothing."""
        view = self._view(named := namespace_digest(name), None, dtype)
        view._serve(named, {"namespace": name})
        return view

    def scoped(self, scope: bytes, *, shard_of: bytes | None = None, dtype: object = None) -> "BlockCache":
        """Return a view of this namespace whose keys are hashed with `scope`, in place of the namespace and the tenant.

        In the view, `tenant=` only says whose blocks a put stores, for purges and quotas. So the caller's keys must
        keep tenants apart, and `scope` must cover the namespace. Make it with `kvtier.digest`.

        Ranks that each store a shard of the same keys give the same digest as `shard_of`. A store then admits and
        evicts their blocks together.
        """
        if not isinstance(scope, bytes) or len(scope) != KEY_BYTES:
            raise KVTierError(f"scope must be {KEY_BYTES} bytes. Make it with kvtier.digest.")
        if shard_of is None:
            return self._view(self._namespace, scope, dtype)
        if not isinstance(shard_of, bytes) or len(shard_of) != KEY_BYTES:
            raise KVTierError(
                f"shard_of must be {KEY_BYTES} bytes, the same on every rank. Make it with kvtier.digest."
            )
        return self._view(self._namespace, scope, dtype, RankGroup(shard_of, self.settings.worker.count))

    async def close(self) -> None:
        if not self._is_view:
            await super().close()

    def lookup(self, keys: Sequence[bytes], *, tenant: str | None = None) -> int:
        """Return how many leading keys are cached: a local hint, from any thread, without I/O."""
        return self._engine.lookup(self._calls.keys(keys, tenant_digest(tenant)))

    async def find(self, keys: Sequence[bytes], *, tenant: str | None = None, timeout: float | None = None) -> int:
        """Return the same as `lookup`, after learning what other processes have stored."""
        with announcing(self._engine, chain := self._calls.chain(keys, tenant)):
            return await self._engine.find(chain.keys, call_timeout_s(self.settings, timeout))

    async def positions(
        self,
        keys: Sequence[bytes],
        *,
        parts: Mapping[str, int] | Mapping[bytes, int] | None = None,
        tenant: str | None = None,
        timeout: float | None = None,
    ) -> list[int]:
        """Return every number of leading keys that could be restored, in rising order, after asking as `find` does.

        `parts` has the span of each window and state: how many of its blocks before a position a hit there needs.
        """
        if not isinstance(parts, Mapping | None) or len(parts or ()) > MAX_PARTS:
            raise KVTierError(f"parts must map up to {MAX_PARTS} parts to their spans, such as {{'state': 1}}.")
        chain = self._calls.chain(keys := checked_names(keys), tenant)
        by_part = {part: self._calls.side(part, span, chain, keys) for part, span in (parts or {}).items()}
        with ExitStack() as naming:
            for part, side in by_part.items():
                naming.enter_context(announcing_side(self._engine, chain, part, side))
            naming.enter_context(announcing(self._engine, chain))
            sides = sorted(by_part.values(), key=lambda side: side.span)
            return list((await self._engine.sides.find(chain.keys, sides, call_timeout_s(self.settings, timeout))).ends)

    async def sizes(
        self,
        keys: Sequence[bytes],
        *,
        part: str | bytes | None = None,
        tenant: str | None = None,
        timeout: float | None = None,
    ) -> list[int | None]:
        """Return the size of each key's block, or None if it is not cached. Like `find`, but each key is on its own."""
        if part is not None:
            chain = self._calls.chain(keys := checked_names(keys), tenant)
            with announcing_side(self._engine, chain, part, side := self._calls.side(part, 1, chain, keys)):
                return await self._calls.sizes(side.at(range(len(keys))), call_timeout_s(self.settings, timeout))
        with announcing(self._engine, chain := self._calls.chain(keys, tenant, linked=False)):
            return await self._calls.sizes(chain.keys, call_timeout_s(self.settings, timeout))

    def report_lookup(
        self, keys: Sequence[bytes], hit_blocks: int, *, tenant: str | None = None, prefix: Sequence[bytes] = ()
    ) -> None:
        """Say that a prompt was looked up, and that only its first `hit_blocks` keys will be asked for by gets.

        The other keys count as misses in `stats()`, and the prompt is recorded as a request. Give the gets that follow
        `record=False`, or each is recorded as a request too.
        """
        self._engine.check_thread()
        tenant_digest(tenant)  # only to check it: without a recording, nothing else would
        prefix = checked_names(prefix)
        keys = checked_names(keys, len(prefix))
        if (missed := len(keys) - whole_number(hit_blocks, "hit_blocks")) < 0:
            raise KVTierError(f"hit_blocks is {hit_blocks}, but there are only {len(keys)} keys.")
        self._calls.report_lookup(prefix, keys, missed, tenant)

    def put(
        self,
        keys: Sequence[bytes],
        buffers: Blocks,
        *,
        part: str | bytes | None = None,
        span: int | None = None,
        notes: Sequence[bytes] | None = None,
        tenant: str | None = None,
        adapter: str | None = None,
        prefix: Sequence[bytes] = (),
        allow_gap: bool = False,
        more: bool = False,
        prompt_blocks: int = 0,
        chained: bool = True,
        phase: Phase = "prefill",
        decode_from: int | None = None,
        prompt_id: int | None = None,
        timeout: float | None = None,
        zero_copy: bool = False,
        record: bool = True,
        after: Any = None,
    ) -> Coroutine[Any, Any, StoredBlocks]:
        """Store a block for each key, in prefix order. The buffers can be reused once this has been awaited.

        `prefix` gives the keys before this batch. They must be cached, unless `allow_gap` is set. `more` says that the
        chain goes on after the batch, and `prompt_blocks` how long the whole prompt is: admission goes by those.
        `decode_from` is the index in `keys` of the first block with decoded tokens.

        With `part`, the blocks are a window's or a state's, and each hangs off its key's own block. Give the part's
        `span` too, so that the older ones along `prefix` are the first to leave.

        `notes` has a note for each key, which `held` and events show. They need a cache with `note_bytes`.

        `adapter` names the adapter that computed the blocks, for `kvtier store`. The keys must cover it themselves.
        """
        if part is not None:
            prefix, keys = _part_names(prefix, keys, chained)
        elif span is not None:
            raise KVTierError("span= only goes with part=.")
        elif self.note_bytes is not None:  # an iterator can be read only once
            prefix, keys = checked_names(prefix), checked_names(keys)
        args = self._args(keys, buffers, tenant, prefix, chained, timeout, zero_copy, after, writable=False)
        if adapter is not None:
            args = replace(args, chain=self._calls.with_adapter(args.chain, adapter))
        whole = _prompt_blocks(prompt_blocks)
        hints = put_hints(phase, prompt_id, args.first, more=more, prompt_blocks=whole, decode_from=decode_from)
        if (hints.decode_from or 0) > len(args.chain.keys):
            raise KVTierError(f"decode_from is {decode_from}, which is beyond the batch. Count from keys[0].")
        if part is not None:
            side = self._calls.side(part, MAX_KEYS if span is None else span, args.chain, prefix, keys)
            args, headers = self._calls.with_notes(args, prefix, keys, tenant, notes, (part, side))
            return self._calls.put_side(args, replace(hints, allow_gap=allow_gap), part, side, headers)
        args, headers = self._calls.with_notes(args, prefix, keys, tenant, notes)
        return self._calls.put(args, hints, headers, record=record, allow_gap=allow_gap)

    def get(
        self,
        keys: Sequence[bytes],
        buffers: Blocks,
        *,
        part: str | bytes | None = None,
        tenant: str | None = None,
        prefix: Sequence[bytes] = (),
        prompt_blocks: int = 0,
        chained: bool = True,
        timeout: float | None = None,
        zero_copy: bool = False,
        record: bool = True,
        after: Any = None,
    ) -> Coroutine[Any, Any, BlockHit]:
        """Fill each key's buffer, which has the size of its block, up to the first key that is not cached.

        `prefix` gives the keys before this batch, which need not be cached. If `prompt_blocks` says that the whole
        prompt is long, the get waits for a slot as a request does, and may raise `Overloaded`. With `part`, it loads
        that window's or state's blocks, each by itself.
        """
        if part is not None:
            prefix, keys = _part_names(prefix, keys, chained)
        args = self._args(keys, buffers, tenant, prefix, chained, timeout, zero_copy, after, writable=True)
        args = self._calls.with_room_for_headers(args)
        if part is not None:
            side = self._calls.side(part, 1, args.chain, prefix, keys)
            return self._calls.get_side(args, part, side, _prompt_blocks(prompt_blocks))
        return self._calls.get(args, record=record, prompt_blocks=_prompt_blocks(prompt_blocks))

    def request(
        self,
        keys: Sequence[bytes],
        *,
        tenant: str | None = None,
        adapter: str | None = None,
        kind: str = "",
        prompt_id: int | None = None,
        timeout: float | None = None,
    ) -> BlockRequest:
        """Announce a request for this chain. `timeout` is how long it may wait for a slot. `adapter` is as in `put`."""
        chain = self._calls.chain(keys := checked_names(keys), tenant)
        check_distinct(chain.keys)
        chain = chain if adapter is None else self._calls.with_adapter(chain, adapter)
        timeout_s = slot_timeout_s(self.settings, timeout)
        return BlockRequest(self._engine, self._calls, chain, keys, tenant, kind, prompt_id, timeout_s)

    def done(self, keys: Sequence[bytes], *, tenant: str | None = None) -> None:
        """Say that this conversation is over, so that the blocks that no other shares are evicted first."""
        self._engine.done(self._calls.chain(keys, tenant))

    async def discard(self, keys: Sequence[bytes], *, tenant: str | None = None) -> None:
        """Evict these blocks and all that follow them from this process's tiers, with no I/O.

        This is no purge: it erases nothing, other processes keep the blocks, and a restart may find them on flash.
        """
        await self._engine.discard(self._calls.keys(keys, tenant_digest(tenant)))

    def subscribe(self, callback: Callable[[BlockEvent], object]) -> Callable[[], None]:
        """Call `callback` when blocks of this view are stored in a local tier or removed from one.

        It runs on the cache's event loop, so it must be quick. Without `note_bytes`, a block is first announced after
        a call has named it. With it, all that is held already is announced too. Return what ends the subscription.
        """
        return self._subscriptions.add(self._calls.view, callback, self._calls.listing)

    async def held(self) -> list[BlockEvent]:
        """List this view's blocks in each local tier, parents first, as the events that would announce them."""
        if self._calls.listing is None:
            raise KVTierError("held() needs a BlockCache made with note_bytes=. Others keep only hashes of your keys.")
        return await self._engine.held(self._calls.listing)

    async def explain(self, keys: Sequence[bytes], *, tenant: str | None = None) -> Explanation:
        """Say why a get of this chain stops where it does."""
        return await self._engine.explain(self._calls.chain(keys, tenant))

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
        chain = None if prefix is None else self._calls.chain(prefix, prefix_tenant, linked=chained)
        first = whole_number(start, "start")
        await self._purge(tenant, chain, first, everything, timeout, prefix_tenant=prefix_tenant, start=first or None)

    def _view(
        self, namespace: bytes, scope: bytes | None, dtype: object, ranks: RankGroup | None = None
    ) -> "BlockCache":
        view = copy.copy(self)
        view._is_view, view._dtype = True, checked_dtype(dtype) or self._dtype
        view._calls = BlockCalls(
            self._engine, self._subscriptions, (namespace, scope), self.note_bytes, view._dtype, ranks
        )
        return view

    def _args(
        self,
        names: Sequence[bytes],
        buffers: Blocks,
        tenant: str | None,
        prefix: Sequence[bytes],
        chained: bool,
        timeout: float | None,
        zero_copy: bool,
        after: Any,
        *,
        writable: bool,
    ) -> CallArgs:
        self._engine.check()
        chain, first = self._calls.chain_behind(prefix, names, tenant, chained, is_put=not writable)
        blocks, gpu = describe(buffers, len(chain.keys) - first, self._engine.gpus.hbm_device, after, writable=writable)
        return CallArgs(chain, first, blocks, call_timeout_s(self._settings, timeout), zero_copy, gpu=gpu)


def _part_names(prefix: Sequence[bytes], keys: Sequence[bytes], chained: bool) -> tuple[list[bytes], list[bytes]]:
    if not chained:
        raise KVTierError("A part's blocks hang off a chain, so part= cannot go with chained=False.")
    return (prefix := checked_names(prefix)), checked_names(keys, len(prefix))


def _prompt_blocks(value: int) -> int:
    if type(value) is int and 0 <= value <= MAX_KEYS:
        return value
    check_key_count(count := whole_number(value, "prompt_blocks"))
    return count


def namespace_digest(name: str) -> bytes:
    if not isinstance(name, str) or not name:
        raise KVTierError(f"A namespace must be a str that is not empty, not {name!r}.")
    check_name("The namespace", name)
    return digest({"namespace": name})

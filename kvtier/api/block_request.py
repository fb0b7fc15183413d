"""`BlockRequest`: one request's chain of blocks, from its arrival to its end."""

from collections.abc import Coroutine, Sequence
from dataclasses import replace
from typing import Any

from kvtier.api.base_request import BaseRequest, no_pages
from kvtier.api.block_calls import BlockCalls, check_distinct
from kvtier.api.caller_buffers import Blocks, describe
from kvtier.api.options import call_timeout_s
from kvtier.api.results import BlockHit, StoredBlocks
from kvtier.api.subscriptions import NamedChain, announcing
from kvtier.chunk_ids import NamedIds
from kvtier.engine.calls.args import CallArgs
from kvtier.engine.calls.prefixes import MIN_NOTED_BLOCKS
from kvtier.engine.core import Engine
from kvtier.engine.requests.context import Ready
from kvtier.errors import KVTierError, Reason
from kvtier.keys import Chain, LazyKeys, checked_names
from kvtier.limits import length, whole_number


class BlockRequest(BaseRequest):
    """A request on a `BlockCache`, made by its `request`. Each block stands for `chunk_tokens` tokens."""

    def __init__(
        self,
        engine: Engine,
        calls: BlockCalls,
        chain: Chain,
        names: list[bytes],
        tenant: str | None,
        kind: str,
        prompt_id: int | None,
        timeout_s: float | None,
    ) -> None:
        self._calls, self._chunk_tokens = calls, engine.settings.chunk_tokens
        super().__init__(engine, chain, len(chain.keys) * self._chunk_tokens, kind, prompt_id, timeout_s)
        self._distinct = set(chain.keys)
        self._names, self._tenant = names[:] if calls.listing else [], tenant  # for the blocks' headers
        self._announce()

    def get(
        self,
        buffers: Blocks,
        *,
        start: int = 0,
        timeout: float | None = None,
        zero_copy: bool = False,
        after: Any = None,
    ) -> Coroutine[Any, Any, BlockHit]:
        """Wait for the slot, then fill the buffers, which stand for the blocks from `start` on."""
        args = self._calls.with_room_for_headers(self._args(buffers, start, timeout, zero_copy, after, writable=True))
        each = [False] * (len(args.chain.keys) - args.first)
        return self._load(lambda: self._get(args), lambda: BlockHit(0, {}, Reason.CANCELLED, each))

    def put(
        self,
        buffers: Blocks,
        *,
        start: int = 0,
        notes: Sequence[bytes] | None = None,
        timeout: float | None = None,
        zero_copy: bool = False,
        after: Any = None,
    ) -> Coroutine[Any, Any, StoredBlocks]:
        """Store the blocks from `start` on. Blocks whose keys `extend` added count as decode blocks."""
        args = self._args(buffers, start, timeout, zero_copy, after, writable=False)
        before, names = self._names[max(args.first - 1, 0) : args.first], self._names[args.first : len(args.chain.keys)]
        args, headers = self._calls.with_notes(args, before, names, self._tenant, notes)
        return self._store(lambda: self._calls.put(args, self._hints, headers))

    def pages(self, *, timeout: float | None = None) -> Coroutine[Any, Any, list[list[Any]]]:
        """Bring the prefix into the HBM tier, and return each block in place, as the byte tensors that make it up.

        The tensors are for reading, and stay valid until `preempt` or `close`.
        """
        chain = replace(self._chain, keys=self._chain.keys[:])
        args = self._pages_args(chain, call_timeout_s(self._engine.settings, timeout))

        async def load() -> list[list[Any]]:
            if not self._engine.settings.enabled:
                return []
            with announcing(self._engine, chain):
                count = sum((await self._load_pages(args)).each)
            self._ready_tokens = count * self._chunk_tokens
            return self._hbm().pieces(chain.keys[:count])

        return self._load(load, no_pages)

    def extend(self, keys: Sequence[bytes]) -> Ready:
        """Add the keys of newly decoded blocks. Return `ready`, a new one if the request is now long."""
        self._check()
        chain = self._chain
        added = self._calls.keys(names := checked_names(keys, len(chain.keys)), chain.tenant)
        check_distinct(added, self._distinct)
        self._distinct.update(added)
        if isinstance(chain, NamedChain):
            chain.names.extend(names)
        if chain.shard is not None and isinstance(chain.shard.id_at, NamedIds):
            chain.shard.id_at.names += names
        if self._calls.listing:
            self._names += names
        return self._grow(added, len(self._distinct) * self._chunk_tokens)

    def close(self, *, done: bool = False) -> Ready:
        """Stop a load, and release everything. `done` says that the conversation is over too. Safe to repeat."""
        if self._engine.is_open:
            self._announce()  # a prefetch may have brought blocks that no call has named yet
        return super().close(done=done)

    def _announce(self) -> None:
        if isinstance(self._chain, NamedChain):
            self._engine.on_loop(self._chain.announce)

    def _args(
        self, buffers: Blocks, start: int, timeout: float | None, zero_copy: bool, after: Any, *, writable: bool
    ) -> CallArgs:
        self._check()
        start = whole_number(start, "start")
        stop = start + length(buffers)
        is_append = not writable and start >= MIN_NOTED_BLOCKS
        keys = LazyKeys.leading(self._chain.keys, stop) if is_append else self._chain.keys[:stop]
        if start > len(keys):
            raise KVTierError(f"start is {start}, but the request has {len(keys)} keys.")
        blocks, gpu = describe(buffers, len(keys) - start, self._engine.gpus.hbm_device, after, writable=writable)
        timeout_s = call_timeout_s(self._engine.settings, timeout)
        return CallArgs(
            replace(self._chain, keys=keys), start, blocks, timeout_s, zero_copy, self._context.use, gpu=gpu
        )

    async def _get(self, args: CallArgs) -> BlockHit:
        hit = await self._calls.get(args)
        self._ready_tokens = (args.first + hit.blocks) * self._chunk_tokens
        return hit

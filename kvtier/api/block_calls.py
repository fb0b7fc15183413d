"""Turning a caller's keys into the engine's, and running puts and gets, for a `BlockCache` and its requests.

In the API a caller's own keys are *names*, to tell them from the 16-byte keys that they are hashed to. Checking and
hashing happen on the caller's thread. Only the coroutines run on the cache's event loop.
"""

from collections.abc import Iterable, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

from kvtier.api.base_request import BaseRequest
from kvtier.api.notes import PutHeaders, checked_notes, with_headers
from kvtier.api.options import slot_timeout_s
from kvtier.api.results import BlockHit, StoredBlocks
from kvtier.api.subscriptions import NamedChain, PartName, Subscriptions, ViewId, announcing, announcing_side
from kvtier.chunk_ids import NamedIds, RankGroup
from kvtier.engine.block_headers import Description, HeaderFormat
from kvtier.engine.calls.args import CallArgs, Outcome, PutHints, RequestUsage
from kvtier.engine.calls.prefixes import MIN_NOTED_BLOCKS
from kvtier.engine.core import Engine
from kvtier.engine.listing import Listing
from kvtier.errors import KVTierError
from kvtier.keys import (
    KEY_BYTES,
    NO_KEY,
    Chain,
    Contents,
    Key,
    LazyKeys,
    Shard,
    block_keys,
    checked_names,
    digest,
    lazy_block_keys,
    side_keys,
    tenant_digest,
)
from kvtier.limits import check_key_count, check_name, length, whole_number
from kvtier.policy.hits import SideKeys
from kvtier.runtime import clock


class BlockCalls:
    """The calls of one view of an engine. With a `scope`, names are hashed with it, not with namespace and tenant."""

    def __init__(
        self,
        engine: Engine,
        subscriptions: Subscriptions,
        view: ViewId,
        note_bytes: int | None,
        dtype: str | None,
        ranks: RankGroup | None = None,
    ) -> None:
        self._engine, self._subscriptions, self.view, self._ranks = engine, subscriptions, view, ranks
        self._namespace, self._scope = view
        self._chunk_tokens = engine.settings.chunk_tokens
        self._hash_scope = self._scope or self._namespace
        self.listing: Listing | None = None
        """Set if the view's blocks have headers."""
        if note_bytes is not None:
            self.listing = Listing(engine.tiers, self._namespace, HeaderFormat(note_bytes, self._hash_scope))
            self._hash_scope = self.listing.headers.scope
        self._contents = Contents(dtype, self.listing.headers.size_bytes if self.listing else 0)

    def keys(self, names: Iterable[bytes], owner: bytes, before: int = 0) -> list[Key]:
        return block_keys(*self._hashed_with(owner), names, before)

    def chain(self, names: Sequence[bytes], tenant: str | None, *, linked: bool = True) -> Chain:
        return self.chain_behind((), names, tenant, linked, is_put=False)[0]

    def chain_behind(
        self, prefix: Sequence[bytes], names: Sequence[bytes], tenant: str | None, linked: bool, *, is_put: bool
    ) -> tuple[Chain, int]:
        """Return the chain of a prefix and a batch, and where the batch begins in it."""
        owner = tenant_digest(tenant)
        if has_prefix := type(prefix) is not tuple or prefix:
            check_key_count(length(prefix) + length(names))
        if (feeds := self._subscriptions.feeds.get(self.view)) or self._ranks:  # an iterator can be read only once
            prefix, names = checked_names(prefix), checked_names(names)
        if has_prefix or is_put:
            keys, first = self._keys_behind(prefix, names, owner, distinct=is_put and linked)
        else:
            keys, first = self.keys(names, owner), 0
        if first and not linked:
            raise KVTierError("prefix= belongs to a chain, so it cannot go with chained=False.")
        shard = Shard(self._ranks.size, NamedIds(self._ranks, [*prefix, *names])) if self._ranks else None
        if feeds:
            named = partial(NamedChain, names=[*prefix, *names], tenant_name=tenant, feeds=feeds)
            return named(keys, self._namespace, owner, linked, shard=shard, contents=self._contents), first
        return Chain(keys, self._namespace, owner, linked, shard=shard, contents=self._contents), first

    def with_adapter(self, chain: Chain, adapter: object) -> Chain:
        """Return a chain whose blocks are tagged as an adapter's. Its keys stay as they are."""
        if not isinstance(adapter, str):
            raise KVTierError(f"adapter must be a str or None, not {type(adapter).__name__}.")
        check_name("adapter", adapter)
        return replace(chain, namespace=self._engine.names.tag(self._namespace, adapter))

    def side(self, part: object, span: object, chain: Chain, *names: Sequence[bytes]) -> SideKeys:
        """Return a part's side blocks along a chain, which was made of `names`, one list after the other."""
        if (span := whole_number(span, f"The span of the part {part!r:.60}")) < 1:
            raise KVTierError(f"The span of the part {part!r:.60} must be 1 or more. A state's is 1.")
        if isinstance(part, str) and part:
            check_name("The part", part)
            return SideKeys(span, partial(side_keys, digest({"part": part}), chain.keys))
        if not (isinstance(part, bytes) and len(part) == KEY_BYTES and self._scope):
            raise KVTierError(f"A part must be a str that is not empty, or in a scoped view a scope, not {part!r:.60}.")
        whole = [name for own in names for name in own]
        scope = self.listing.headers.mixed_into(part) if self.listing else part
        return SideKeys(span, lambda positions: block_keys(scope, NO_KEY, [whole[at] for at in positions]))

    def with_notes(
        self,
        args: CallArgs,
        before: Sequence[bytes],
        names: Sequence[bytes],
        tenant: str | None,
        notes: object,
        part: tuple[PartName, SideKeys] | None = None,
    ) -> tuple[CallArgs, PutHeaders | None]:
        """Give a put's blocks their headers, if the view has such. `before` ends with the name before the batch."""
        if self.listing is None:
            if notes is not None:
                raise KVTierError("notes= needs a BlockCache that was made with note_bytes=.")
            return args, None
        chain, part_name = args.chain, part[0] if part else None
        parents = [before[-1] if before else None, *names] if chain.linked else [None] * len(names)
        each = zip(names, parents, checked_notes(notes, len(names)), strict=False)
        said = [Description(name, parent, tenant, part_name, note).pack() for name, parent, note in each]
        keys = part[1].at(range(args.first, len(chain.keys))) if part else chain.keys[args.first :]
        headers = PutHeaders(keys, said)
        return with_headers(args, self.listing.headers, headers), headers

    def with_room_for_headers(self, args: CallArgs) -> CallArgs:
        return args if self.listing is None else with_headers(args, self.listing.headers)

    async def sizes(self, keys: Sequence[Key], timeout_s: float | None) -> list[int | None]:
        sizes = await self._engine.sizes(keys, timeout_s)
        return [own and own - self.listing.headers.size_bytes for own in sizes] if self.listing else sizes

    async def put_side(
        self, args: CallArgs, hints: PutHints, part: PartName, side: SideKeys, headers: PutHeaders | None
    ) -> StoredBlocks:
        if hints.decode_from is not None:
            hints = replace(hints, decode_from=hints.decode_from - args.first)
        with announcing_side(self._engine, args.chain, part, side, args.first), self._offering(headers):
            outcome = await self._engine.put_side(args, hints, side)
        return StoredBlocks(sum(outcome.each), outcome.reason, outcome.each)

    async def get_side(self, args: CallArgs, part: PartName, side: SideKeys, prompt_blocks: int) -> BlockHit:
        self._engine.check_loop()
        chain = self._engine.sides.attach(args.chain, [(side, range(args.first, len(args.chain.keys)))])
        with announcing_side(self._engine, args.chain, part, side, args.first):
            return await self.get(replace(args, chain=chain, first=0), record=False, prompt_blocks=prompt_blocks)

    async def put(
        self,
        args: CallArgs,
        hints: PutHints,
        headers: PutHeaders | None,
        *,
        record: bool = True,
        allow_gap: bool = False,
    ) -> StoredBlocks:
        if record and (journal := self._engine.journal(args.use)):
            stop = len(args.chain.keys)
            journal.put(args.chain, stop * self._chunk_tokens, args.first, stop, hints.decode_from)
        with announcing(self._engine, args.chain, args.first, is_put=True), self._offering(headers):
            if allow_gap and args.first:
                args, hints = await self._after_gap(args, hints)
            outcome = await self._engine.put(args, hints)
        return StoredBlocks(sum(outcome.each), outcome.reason, outcome.each)

    async def get(self, args: CallArgs, *, record: bool = True, prompt_blocks: int = 0) -> BlockHit:
        """A get that is part of a long prompt runs as a request of that length would: in a slot, and labelled long."""
        engine, prompt_tokens = self._engine, prompt_blocks * self._chunk_tokens
        if record and engine.settings.trace:
            self._record_get(args.chain, args.first, args.use)
        is_long = prompt_tokens and engine.is_long(prompt_tokens)
        with announcing(engine, args.chain, args.first):
            outcome = await (self._get_in_slot(args, prompt_tokens) if is_long else engine.get(args))
        each = outcome.each + [False] * (len(args.chain.keys) - args.first - len(outcome.each))
        return BlockHit(sum(each), outcome.by_tier(), outcome.reason, each)

    def report_lookup(self, prefix: Sequence[bytes], names: Sequence[bytes], missed: int, tenant: str | None) -> None:
        """Count a lookup's misses, and record its prompt. With neither to do, skip the trip to the event loop."""
        engine = self._engine
        chain = self.chain_behind(prefix, names, tenant, True, is_put=False)[0] if engine.settings.trace else None
        missed_keys = self.keys(names[len(names) - missed :], tenant_digest(tenant))

        def report() -> None:
            engine.statistics.gets.asked_blocks += missed
            engine.statistics.misses.count(missed_keys)
            if chain is not None:
                self._record_get(chain, len(chain.keys) - len(names), None)

        if missed or chain is not None:
            engine.on_loop(report)

    def _keys_behind(
        self, prefix: Sequence[bytes], names: Sequence[bytes], owner: bytes, *, distinct: bool
    ) -> tuple[list[Key] | LazyKeys, int]:
        """Return the keys of a prefix and a batch, and the prefix's length. A put's chain must be `distinct`.

        A put does not hash again a long prefix that an earlier put has checked, unless a key of its batch is cached
        already. Such a key might repeat a key of the prefix, which only hashing all of the prefix can show.
        """
        engine, own = self._engine, None
        if distinct and isinstance(prefix, list | tuple) and (first := len(prefix)) >= MIN_NOTED_BLOCKS:
            own = self.keys(names, owner, first)
            root, last = self.keys([prefix[0], prefix[-1]], owner)
            if engine.prefixes.knows(root, last, first) and not engine.tiers.holds_any(own):
                check_distinct(own)
                return lazy_block_keys(*self._hashed_with(owner), prefix, own), first
        before = [] if isinstance(prefix, tuple) and not prefix else self.keys(prefix, owner)
        whole = before + (self.keys(names, owner, len(before)) if own is None else own)
        if distinct:
            check_distinct(whole)
        return whole, len(before)

    def _hashed_with(self, owner: bytes) -> tuple[bytes, bytes]:
        return self._hash_scope, owner if self._scope is None else NO_KEY

    def _offering(self, headers: PutHeaders | None) -> AbstractContextManager[None]:
        if headers is None or not (feeds := self._subscriptions.listing_feeds.get(self.view)):
            return nullcontext()
        self._engine.check_loop()
        return headers.offered_to(feeds)

    def _record_get(self, chain: Chain, first: int, usage: RequestUsage | None) -> None:
        if journal := self._engine.journal(usage):
            journal.get(chain, len(chain.keys) * self._chunk_tokens, first, len(chain.keys))

    async def _get_in_slot(self, args: CallArgs, prompt_tokens: int) -> Outcome:
        """Run a get as part of a request that has the prompt's length and no keys, and so only takes a slot."""
        engine, no_keys = self._engine, replace(args.chain, keys=[])
        timeout_s = slot_timeout_s(engine.settings, None)
        async with BaseRequest(engine, no_keys, prompt_tokens, "", None, timeout_s) as request:
            return await engine.get(replace(args, use=request._context.use))

    async def _after_gap(self, args: CallArgs, hints: PutHints) -> tuple[CallArgs, PutHints]:
        """Make a put's chain begin after the last block of its prefix that is not cached, if there is one."""
        began_s, keys, start = clock.now_s(), args.chain.keys, 0
        if (await self._engine.look_ahead(keys[: args.first], args.timeout_s, 0)).matched < args.first:
            start = args.first
            while start and self._engine.lookup(keys[start - 1 : start]):
                start -= 1
            chain = replace(args.chain, keys=keys[start:], gap=(keys[0], start) if start else None)
            args = replace(args, chain=chain, first=args.first - start)
        if start and hints.decode_from is not None:
            hints = replace(hints, decode_from=hints.decode_from - start)
        return args.after(clock.now_s() - began_s), hints


def check_distinct(keys: Sequence[Key], earlier: Set[Key] = frozenset()) -> None:
    if len(set(keys)) < len(keys) or (earlier and not earlier.isdisjoint(keys)):
        raise KVTierError("A key appears twice in one chain. Each must stand for its whole prefix.")

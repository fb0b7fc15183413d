"""The keys of a pool's request, from the serving loop's own list of its tokens or of its block hashes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kvtier.api.chunk_notes import ChunkNotes
from kvtier.api.subscriptions import NamedChain
from kvtier.chunk_ids import HASH_BYTES, ChainedIds, extend_ids, packed_hashes
from kvtier.errors import KVTierError
from kvtier.keys import TOKEN_BYTES, Chain, Digest, Key, Media, Shard, Tokens, checked_names, digest, tenant_digest
from kvtier.limits import check_token_count, length
from kvtier.token_keys import ChainSeed, TokenHasher, keys_of_hashes

if TYPE_CHECKING:
    from kvtier.api.kv_calls import KVCalls  # imports torch

_COMPARED = 16  # of the last items that are known, to catch a list that is not the request's


class GrowingKeys(ABC):
    """A chain that the serving loop's thread extends. Each of the loop's *items* stands for `item_tokens` tokens."""

    chain: Chain
    prompt_tokens: int

    def __init__(self, keys: list[Key], items: Any, known: int, item_tokens: int) -> None:
        self.keys, self._known, self._item_tokens = keys, known, item_tokens
        self._last = _plain(items[max(known - _COMPARED, 0) : known])

    def check(self, items: Any, stop: int) -> None:
        """Raise unless these are the request's items, up to token `stop` at least."""
        if (given := length(items) * self._item_tokens) < stop:
            raise KVTierError(f"{stop} tokens are computed, but tokens has only {given}. Pass all, from the first on.")
        first = self._known - len(self._last)
        if stop > self._known * self._item_tokens and _plain(items[first : self._known]) != self._last:
            raise KVTierError("tokens differs from what the request has had so far. Pass its prompt, then its output.")

    def extend(self, items: Any, stop: int) -> list[Key]:
        """Take in checked items up to a chunk's edge. Return the new keys."""
        if (known := stop // self._item_tokens) <= self._known:
            return []
        self.keys += (added := self._hash(items[self._known : known]))
        self._known, self._last = known, _plain(items[max(known - _COMPARED, 0) : known])
        return added

    @abstractmethod
    def _hash(self, items: Any) -> list[Key]: ...


class TokenKeys(GrowingKeys):
    """The same keys as a `KVCache`'s other calls make."""

    def __init__(
        self, calls: "KVCalls", tokens: Tokens, tenant: str | None, adapter: Digest | None, media: Media | None
    ) -> None:
        self._calls = calls
        self.chain, seed = calls.chain(packed := calls.pack(tokens), tenant, adapter, media)
        self.prompt_tokens, self._hasher = len(packed) // TOKEN_BYTES, TokenHasher(seed, packed, self.chain.keys)
        assert isinstance(self.chain.keys, list)
        super().__init__(self.chain.keys, tokens, self.prompt_tokens, 1)

    def _hash(self, items: Tokens) -> list[Key]:
        added = self._hasher.extend(packed := self._calls.pack(items, self._known))
        extend_ids(self.chain, packed)
        if isinstance(self.chain, NamedChain) and isinstance(self.chain.note, ChunkNotes):
            self.chain.names.extend(added)
            self.chain.note.packed += packed
        return added


class HashKeys(GrowingKeys):
    """Keys that are made of an engine's block hashes. No prompt of tokens has the same."""

    def __init__(
        self,
        calls: "KVCalls",
        hashes: Sequence[bytes],
        hash_tokens: int,
        prompt_tokens: int,
        tenant: str | None,
        adapter: Digest | None,
    ) -> None:
        check_token_count(prompt_tokens, calls.chunk_tokens)
        self.prompt_tokens, self._per_chunk = prompt_tokens, calls.chunk_tokens // hash_tokens
        hashes, known = checked_names(hashes), calls.chunks(prompt_tokens) * self._per_chunk
        if len(hashes) < known:
            raise KVTierError(f"A prompt of {prompt_tokens} tokens needs {known} hashes, but there are {len(hashes)}.")
        seed = ChainSeed.of(calls.namespace, owner := tenant_digest(tenant), adapter, None, calls.chunk_tokens)
        self._seed = digest({"seed": seed.first, "hash_tokens": hash_tokens})
        keys = keys_of_hashes(self._seed, hashes[:known], self._per_chunk)
        shard = None
        if calls.ranks is not None:
            common = ChainSeed.of(calls.ranks.name, owner, adapter, None, self._per_chunk)
            shard = Shard(calls.ranks.size, ChainedIds(common, packed_hashes(hashes[:known]), HASH_BYTES))
        self.chain = Chain(keys, calls.namespace, owner, shard=shard)
        super().__init__(keys, hashes, known, hash_tokens)

    def _hash(self, items: Sequence[bytes]) -> list[Key]:
        hashes = checked_names(items)
        if self.chain.shard is not None:
            extend_ids(self.chain, packed_hashes(hashes))
        return keys_of_hashes(self.keys[-1] if self.keys else self._seed, hashes, self._per_chunk)


def _plain(items: Any) -> list[Any]:
    return items.tolist() if hasattr(items, "tolist") else list(items)

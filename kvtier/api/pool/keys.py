"""The keys of a pool's request, from the serving loop's own list of its tokens or of its block hashes."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import MutableSequence, Sequence
from typing import TYPE_CHECKING, Any

from kvtier.api.chunk_notes import ChunkNotes
from kvtier.api.subscriptions import NamedChain
from kvtier.chunk_ids import HASH_BYTES, ChainedIds, extend_ids, packed_hashes
from kvtier.errors import KVTierError
from kvtier.keys import (
    TOKEN_BYTES,
    Chain,
    Digest,
    Key,
    Media,
    Shard,
    Tokens,
    checked_names,
    digest,
    pack_tokens,
    tenant_digest,
)
from kvtier.limits import check_token_count, length
from kvtier.token_keys import ChainSeed, TokenHasher, keys_of_hashes

if TYPE_CHECKING:
    from kvtier.api.kv_calls import KVCalls  # imports torch

_COMPARED_AGAIN = 16  # of the items that have been compared already, to catch another request's list


class GrowingKeys(ABC):
    """A chain that the serving loop's thread extends. Each of the loop's *items* stands for `item_tokens` tokens."""

    chain: Chain
    prompt_tokens: int

    def __init__(self, keys: list[Key], known: MutableSequence[Any], item_tokens: int) -> None:
        self.keys, self._known, self._item_tokens = keys, known, item_tokens
        self._compared = 0  # the leading items that the loop has shown again since it began to compute

    def check(self, items: Any, stop: int) -> None:
        """Raise unless these are the request's items, up to token `stop` at least."""
        if (given := length(items) * self._item_tokens) < stop:
            raise KVTierError(f"{stop} tokens are computed, but tokens has only {given}. Pass all, from the first on.")
        # The keys come from the known items, so KV of any others would be stored as theirs.
        end = min(stop // self._item_tokens, len(self._known))
        first = max(min(self._compared, end) - _COMPARED_AGAIN, 0)
        if self._read(items[first:end]) != self._known[first:end]:
            raise KVTierError(
                "tokens differs from what the request has had so far. Pass its prompt, then its output. "
                "To change either, release the request and make a new one."
            )

    def extend(self, items: Any, stop: int) -> None:
        """Take in checked items up to a chunk's edge."""
        if (end := stop // self._item_tokens) > len(self._known):
            self.keys += self._hash(added := self._read(items[len(self._known) : end]))
            self._known += added
        self._compared = end

    def compare_anew(self) -> None:
        """The loop will compute its items again."""
        self._compared = 0

    @abstractmethod
    def _read(self, items: Any) -> MutableSequence[Any]:
        """Check some of the loop's items, and return them in the form in which they are kept."""

    @abstractmethod
    def _hash(self, added: Any) -> list[Key]:
        """Return the keys of the chunks that these kept items complete."""


class TokenKeys(GrowingKeys):
    """The same keys as a `KVCache`'s other calls make."""

    def __init__(
        self, calls: "KVCalls", tokens: Tokens, tenant: str | None, adapter: Digest | None, media: Media | None
    ) -> None:
        self._chunk_tokens = calls.chunk_tokens
        self.chain, seed = calls.chain(packed := calls.pack(tokens), tenant, adapter, media)
        self.prompt_tokens, self._hasher = len(packed) // TOKEN_BYTES, TokenHasher(seed, packed, self.chain.keys)
        assert isinstance(self.chain.keys, list)
        super().__init__(self.chain.keys, array("I", bytes(packed)), 1)

    def _read(self, items: Tokens) -> "array[int]":
        return array("I", bytes(pack_tokens(items)))

    def _hash(self, added: "array[int]") -> list[Key]:
        check_token_count(len(self._known) + len(added), self._chunk_tokens)
        keys = self._hasher.extend(packed := memoryview(added.tobytes()))
        extend_ids(self.chain, packed)
        if isinstance(self.chain, NamedChain) and isinstance(self.chain.note, ChunkNotes):
            self.chain.names.extend(keys)
            self.chain.note.packed += packed
        return keys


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
        self.chain = Chain(keys, calls.tag(adapter), owner, shard=shard, contents=calls.contents)
        super().__init__(keys, hashes[:known], hash_tokens)

    def _read(self, items: Sequence[bytes]) -> list[bytes]:
        return checked_names(items)

    def _hash(self, added: Sequence[bytes]) -> list[Key]:
        if self.chain.shard is not None:
            extend_ids(self.chain, packed_hashes(added))
        return keys_of_hashes(self.keys[-1] if self.keys else self._seed, added, self._per_chunk)

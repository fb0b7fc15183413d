"""The ids by which a store knows that blocks of different ranks are shards of one chunk.

Ranks have different keys for a chunk, and the same id. An id only decides what is admitted and evicted together, so it
need not be a cryptographic hash: two chunks that share one by chance may cost a hit, and never a wrong byte.
"""

import copy
from collections.abc import Iterable
from dataclasses import dataclass

from xxhash import xxh3_64_digest, xxh3_64_intdigest

from kvtier.keys import TOKEN_BYTES, Chain, Shard
from kvtier.token_keys import ChainSeed

HASH_BYTES = 8


@dataclass(frozen=True, slots=True)
class RankGroup:
    """The ranks that each hold a shard of the same chunks."""

    name: bytes
    """A digest that all of them have, and nobody else."""
    size: int


class ChainedIds:
    """The ids of a prompt's chunks. Each covers all that comes before it, and is computed when it is first asked."""

    def __init__(self, seed: ChainSeed, packed: bytes | memoryview, item_bytes: int = TOKEN_BYTES) -> None:
        """`packed` has `seed.chunk_tokens` items for each chunk."""
        self.packed = bytearray(packed)
        """A request adds its output."""
        self._media, self._step = seed.media, seed.chunk_tokens * item_bytes
        self._ids = [xxh3_64_intdigest(seed.first)]

    def up_to(self, size_bytes: int) -> "ChainedIds":
        ids = copy.copy(self)
        ids.packed, ids._ids = self.packed[:size_bytes], self._ids[: size_bytes // self._step + 1]
        return ids

    def __call__(self, position: int) -> int:
        ids, step = self._ids, self._step
        for chunk in range(len(ids) - 1, position + 1):
            own = self.packed[chunk * step : (chunk + 1) * step] + self._media.get(chunk, b"")
            ids.append(xxh3_64_intdigest(own, ids[-1]))
        return ids[position + 1]


class NamedIds:
    """The ids of blocks whose callers' keys are the same on all ranks."""

    def __init__(self, group: RankGroup, names: list[bytes]) -> None:
        self.names, self._seed = names, xxh3_64_intdigest(group.name)

    def __call__(self, position: int) -> int:
        return xxh3_64_intdigest(self.names[position], self._seed)


def packed_hashes(hashes: Iterable[bytes]) -> bytes:
    """Return an engine's block hashes as items of `HASH_BYTES`."""
    return b"".join(map(xxh3_64_digest, hashes))


def extend_ids(chain: Chain, packed: bytes | memoryview) -> None:
    """Follow a request's chain as it grows by these tokens or hashes."""
    if chain.shard is not None and isinstance(chain.shard.id_at, ChainedIds):
        chain.shard.id_at.packed += packed


def trim_ids(chain: Chain, tokens: int) -> None:
    """Follow a request's chain back to so many tokens, if that costs it no whole chunk."""
    if chain.shard is not None and isinstance(chain.shard.id_at, ChainedIds):
        del chain.shard.id_at.packed[tokens * TOKEN_BYTES :]


def retracted(shard: Shard | None, tokens: int) -> Shard | None:
    """Return a copy of a request's shard for only so many of its tokens."""
    if shard is None or not isinstance(shard.id_at, ChainedIds):
        return shard
    return Shard(shard.ranks, shard.id_at.up_to(tokens * TOKEN_BYTES))


def beside(chain: Chain, positions: list[int], spans: list[int]) -> Shard | None:
    """Return the shard of side blocks. Those of one position and one span are only ever needed together."""
    if chain.shard is None:
        return None
    return Shard(chain.shard.ranks, lambda at: xxh3_64_intdigest(b"%d" % spans[at], chain.chunk_id(positions[at])))

"""How a prompt's tokens, adapter and media become a chain of keys.

Stores outlive releases, so nothing here may change what it returns. docs/format.md has the recipe.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Self

from kvtier.errors import KVTierError
from kvtier.keys import KEY_BYTES, TOKEN_BYTES, Digest, Key, chained_keys, digest
from kvtier.limits import MAX_MEDIA, check_name, whole_number

_CHUNK_TAG = b"kvtier chunk"
_HASHES_TAG = b"kvtier hashes"


@dataclass(frozen=True, slots=True)
class ChainSeed:
    """All that goes into a chain's keys besides its tokens."""

    first: bytes
    """The seed of the first chunk's hash."""
    media: Mapping[int, bytes]
    """A digest of the media that begin in each chunk. The hash starts anew there, so earlier keys do not change."""
    chunk_tokens: int

    @classmethod
    def of(cls, namespace: bytes, tenant: bytes, adapter: object, media: object, chunk_tokens: int) -> Self:
        """`media` is one digest, a list of them, or a mapping from token positions to them."""
        items = () if media is None else media if isinstance(media, list | tuple | Mapping) else (media,)
        if len(items) > MAX_MEDIA:
            raise KVTierError(f"media has more digests than the limit of {MAX_MEDIA:,}. Pass one digest of them all.")
        fields: dict[str, Digest] = {"namespace": namespace, "tenant": tenant}
        if adapter is not None:
            fields["adapter"] = _checked("adapter", adapter)
        by_chunk: dict[int, dict[str, Digest]] = {}
        if isinstance(items, Mapping):
            for given, item in items.items():
                position = whole_number(given, "A position in media")
                by_chunk.setdefault(position // chunk_tokens, {})[str(position)] = _checked(f"media[{position}]", item)
        else:
            fields |= {f"media[{at}]": _checked(f"media[{at}]", item) for at, item in enumerate(items)}
        return cls(digest(fields), {chunk: digest(by_chunk[chunk]) for chunk in sorted(by_chunk)}, chunk_tokens)

    def keys(self, packed: memoryview) -> list[Key]:
        """Chain the whole chunks of `packed`: each key covers the seed, and every token and medium up to its end."""
        step, keys, seed = self.chunk_tokens * TOKEN_BYTES, list[Key](), self.first
        for chunk in self.media:
            if chunk >= len(packed) // step:
                break
            keys += chained_keys(_CHUNK_TAG + seed, packed[len(keys) * step : chunk * step], step)
            seed = self.after(keys[-1] if keys else seed, chunk)
        return keys + chained_keys(_CHUNK_TAG + seed, packed[len(keys) * step :], step)

    def after(self, before: bytes, chunk: int) -> bytes:
        """Return the seed for a chunk with media, given the key before it, or the first seed."""
        return digest({"before": before, "media": self.media[chunk]})


class TokenHasher:
    """The hash state of a growing chain. It continues `ChainSeed.keys`, hashing only new tokens."""

    def __init__(self, seed: ChainSeed, packed: memoryview, keys: Sequence[Key]) -> None:
        """`keys` are those of the chain's first tokens, `packed`."""
        self._seed, self._chunk_bytes, self._first_chunk = seed, seed.chunk_tokens * TOKEN_BYTES, len(keys)
        last = max((chunk for chunk in seed.media if chunk <= len(keys)), default=0)
        before, edge = keys[last - 1] if last else seed.first, len(keys) * self._chunk_bytes
        state = sha256(_CHUNK_TAG + (seed.after(before, last) if last in seed.media else before))
        state.update(packed[last * self._chunk_bytes : edge])
        # From the edge after the first tokens' last whole chunk on: the tokens, and the state at each chunk's edge.
        self._tail, self._states = bytearray(packed[edge:]), [state]

    def extend(self, packed: memoryview) -> list[Key]:
        """Return the keys of the chunks that these tokens complete."""
        self._tail += packed
        keys, step = [], self._chunk_bytes
        for end in range(len(self._states) * step, len(self._tail) + 1, step):
            state, chunk = self._states[-1].copy(), self._first_chunk + len(self._states)
            state.update(self._tail[end - step : end])
            keys.append(key := state.digest()[:KEY_BYTES])
            self._states.append(
                sha256(_CHUNK_TAG + self._seed.after(key, chunk)) if chunk in self._seed.media else state
            )
        return keys

    def retract(self, tokens: int) -> None:
        """Forget the last tokens that `extend` added."""
        del self._tail[len(self._tail) - tokens * TOKEN_BYTES :]
        del self._states[len(self._tail) // self._chunk_bytes + 1 :]


def keys_of_hashes(before: bytes, hashes: Sequence[bytes], per_chunk: int) -> list[Key]:
    """Chain an engine's own block hashes, so many to a chunk. `before` is the key before them, or the first seed."""
    keys = []
    for end in range(per_chunk, len(hashes) + 1, per_chunk):
        framed = b"".join(len(own).to_bytes(2, "little") + own for own in hashes[end - per_chunk : end])
        keys.append(before := sha256(_HASHES_TAG + before + framed).digest()[:KEY_BYTES])
    return keys


def _checked(name: str, value: object) -> Digest:
    if not isinstance(value, str | bytes):
        raise KVTierError(f"{name} must be a digest, as str or bytes, not {type(value).__name__}.")
    check_name(name, value)
    return value

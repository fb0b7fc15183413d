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
        self._seed, self._chunk_bytes = seed, seed.chunk_tokens * TOKEN_BYTES
        self._chunks, self._partial_bytes = divmod(len(packed), self._chunk_bytes)
        last = max((chunk for chunk in seed.media if chunk <= self._chunks), default=0)
        before = keys[last - 1] if last else seed.first
        self._state = sha256(_CHUNK_TAG + (seed.after(before, last) if last in seed.media else before))
        self._state.update(packed[last * self._chunk_bytes :])

    def extend(self, packed: memoryview) -> list[Key]:
        """Return the keys of the chunks that these tokens complete."""
        keys, start = [], 0
        for end in range(self._chunk_bytes - self._partial_bytes, len(packed) + 1, self._chunk_bytes):
            self._state.update(packed[start:end])
            keys.append(self._state.digest()[:KEY_BYTES])
            start, self._chunks = end, self._chunks + 1
            if self._chunks in self._seed.media:
                self._state = sha256(_CHUNK_TAG + self._seed.after(keys[-1], self._chunks))
        self._state.update(packed[start:])
        self._partial_bytes = (self._partial_bytes + len(packed)) % self._chunk_bytes
        return keys


def _checked(name: str, value: object) -> Digest:
    if not isinstance(value, str | bytes):
        raise KVTierError(f"{name} must be a digest, as str or bytes, not {type(value).__name__}.")
    check_name(name, value)
    return value

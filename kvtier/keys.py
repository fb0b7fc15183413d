"""Identity: how namespaces, tenants and blocks become 128-bit keys.

Stores outlive releases, so nothing here may change what it returns. docs/format.md has the recipe.
"""

import logging
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from itertools import islice
from operator import xor
from typing import Any, Literal, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from kvtier.errors import KVTierError
from kvtier.limits import MAX_KEY_BYTES, MAX_KEYS, MAX_TOKENS, check_key_count, check_name, length
from kvtier.native import borrow, with_c_version, with_c_version_if

Key = bytes
KEY_BYTES = 16
NO_KEY = bytes(KEY_BYTES)
TOKEN_BYTES = 4
MAX_TOKEN_ID = 2**32 - 1

Phase = Literal["prefill", "decode"]
Tokens = Any
"""Token ids: a list, a numpy array or a tensor. `Any`, because naming a tensor would import torch."""
Digest = str | bytes
Media = Digest | Sequence[Digest] | Mapping[int, Digest]
"""Digests that count for a whole prompt, or each under the position of its medium's first token."""

SIDE_BLOCK = 1 << 31
"""Set in the depth of a block that hangs off a chain and does not continue it."""

_PAGE_KEYS = 8
_LENGTH = struct.Struct("<Q")
_HAS_SHA256 = borrow("use_sha256", "_hashlib", "SHA256_Init", "SHA256_Update", "SHA256_Final")


class LazyKeys(Sequence[Key]):
    """A long chain's keys, hashed or copied only when they are read. A put that extends a chain reads few of them."""

    __slots__ = ("_count", "_fetch")

    def __init__(self, count: int, fetch: Callable[[int, int], list[Key]]) -> None:
        """`fetch(start, stop)` returns those keys, and the same ones every time."""
        self._count, self._fetch = count, fetch

    @classmethod
    def leading(cls, keys: Sequence[Key], count: int) -> "LazyKeys":
        """Return a lazy `keys[:count]`. `keys` may grow afterwards, but not change."""
        return cls(min(count, len(keys)), lambda start, stop: list(keys[start:stop]))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Key]:
        return iter(self[:])

    @overload
    def __getitem__(self, index: int) -> Key: ...

    @overload
    def __getitem__(self, index: slice) -> list[Key]: ...

    def __getitem__(self, index: int | slice) -> Key | list[Key]:
        chosen = range(self._count)[index]
        if isinstance(chosen, int):
            return self._fetch(chosen, chosen + 1)[0]
        return self._fetch(chosen.start, chosen.stop) if chosen.step == 1 else [self[at] for at in chosen]


class Shard(NamedTuple):
    """Says that a chain's blocks are one rank's shards of chunks, of which other ranks have the rest."""

    ranks: int
    """How many have a shard of each chunk, at most."""
    id_at: Callable[[int], int]
    """Returns the id of the chunk at a position. `kvtier.chunk_ids` makes those."""


class Contents(NamedTuple):
    """What is known of the bytes of a chain's blocks. It decides only whether they are packed."""

    dtype: str | None = None
    header_bytes: int = 0
    """The whole pages at the start of each block that are also read on their own."""


@dataclass(frozen=True, slots=True)
class Chain:
    """The keys of one call, from the root on, with the digests of their namespace and tenant."""

    keys: list[Key] | LazyKeys
    namespace: bytes
    tenant: bytes
    linked: bool = True
    """False when the keys are independent, and each is its own root."""
    gap: tuple[Key, int] | None = None
    """For keys that begin behind blocks which are not cached: the root of the whole chain, and the depth of `keys[0]`.

    The first key then has no parent, so that every tier takes it.
    """
    shard: Shard | None = None
    contents: Contents = Contents()  # noqa: RUF009 - it is immutable

    @property
    def reach(self) -> int:
        """How many blocks long a prompt these keys show."""
        return len(self.keys)

    def parent(self, position: int) -> Key:
        return self.keys[position - 1] if self.linked and position else NO_KEY

    def root(self, position: int) -> Key:
        return self.gap[0] if self.gap else self.keys[0 if self.linked else position]

    def depth(self, position: int) -> int:
        """Return how many blocks come before this one in its whole chain."""
        return position + (self.gap[1] if self.gap else 0) if self.linked else 0

    def chunk_id(self, position: int) -> int:
        assert self.shard is not None
        return self.shard.id_at(position + (self.gap[1] if self.gap else 0))

    def places(self, first: int, count: int) -> tuple[bytes, Sequence[int]]:
        """Return some blocks' roots, one after the other, and their depths."""
        if not self.linked:
            return b"".join(self.keys[first : first + count]), [0] * count
        return self.root(0) * count, range(self.depth(first), self.depth(first + count))


@dataclass(frozen=True, slots=True, kw_only=True)
class SideChain(Chain):
    """The keys of side blocks. They are independent of each other, and each hangs off a block of a chain."""

    linked: bool = False
    parents: Sequence[Key]
    roots: Sequence[Key]
    depths: Sequence[int]
    spare: bool = False
    """Whether they are put for positions at which no hit is expected."""

    @property
    def reach(self) -> int:
        return max(self.depths, default=0) & ~SIDE_BLOCK

    def parent(self, position: int) -> Key:
        return self.parents[position]

    def root(self, position: int) -> Key:
        return self.roots[position]

    def depth(self, position: int) -> int:
        return self.depths[position]

    def places(self, first: int, count: int) -> tuple[bytes, Sequence[int]]:
        return b"".join(self.roots[first : first + count]), self.depths[first : first + count]


@dataclass(frozen=True, slots=True)
class Origin:
    """A batch's position in its chain, and the caller's hints for its placement."""

    chain: Chain
    first: int
    phase: Phase = "prefill"
    prompt_id: int | None = None
    epoch: int = 0
    """The number of the latest purge that had been applied when the call began."""


def digest(fields: Mapping[str, str | bytes | int | None]) -> bytes:
    """Hash named fields to 16 bytes, in a way that no release changes. A field that is None counts as absent.

    Each field is hashed with its type and length, so text cannot move between fields unnoticed.
    """
    try:
        named = sorted([(name.encode(), value) for name, value in fields.items()])
    except (AttributeError, UnicodeEncodeError):
        raise KVTierError("fields must be a mapping whose names are text, such as {'model': 'my-model'}.") from None
    state = sha256()
    for name, value in named:
        if value is None:
            continue
        if isinstance(value, bytes):
            tagged = b"b" + value
        elif isinstance(value, str):
            tagged = b"s" + value.encode("utf-8", "surrogatepass")
        elif isinstance(value, int | np.integer):
            tagged = b"i%d" % value
        else:
            given = type(value).__name__
            raise KVTierError(f"The field {name.decode()!r} must be a str, bytes, an int or None, not {given}.")
        for part in (name, tagged):
            state.update(_LENGTH.pack(len(part)) + part)
    return state.digest()[:KEY_BYTES]


def tenant_digest(tenant: str | None) -> bytes:
    if tenant is None:
        return NO_KEY
    if not isinstance(tenant, str):
        raise KVTierError(f"tenant must be a str or None, not {type(tenant).__name__}.")
    check_name("tenant", tenant)
    return digest({"tenant": tenant})


def block_keys(namespace: bytes, tenant: bytes, names: Iterable[bytes], before: int = 0) -> list[Key]:
    """Hash a caller's own keys with a namespace and a tenant. `before` earlier keys count towards the chain's limit."""
    return scoped_keys(b"kvtier block" + namespace + tenant, checked_names(names, before))


def checked_names(names: Iterable[bytes], before: int = 0) -> list[bytes]:
    """Return a caller's own keys as a list of bytes, which is `names` itself if it is one already."""
    check_key_count(before + length(names))
    # Lists of bytes are the hot path. Other keys are checked as they come, since an iterator may be endless.
    if type(names) is list and not [1 for name in names if type(name) is not bytes or len(name) > MAX_KEY_BYTES]:
        return names
    with suppress(TypeError):
        checked = list(map(_checked_key, islice(names, MAX_KEYS + 1)))
        check_key_count(before + len(checked))
        return checked
    raise KVTierError("keys must be a list of bytes objects. Encode text keys first, with key.encode().")


def lazy_block_keys(namespace: bytes, tenant: bytes, prefix: Sequence[bytes], own: list[Key]) -> LazyKeys:
    """Return `block_keys` of a prefix, followed by `own`. Each key of the prefix is hashed when it is first read."""
    names, pages = list(prefix), dict[int, list[Key]]()

    def fetch(start: int, stop: int) -> list[Key]:
        keys, end = [], min(stop, len(names))
        for first in range(start - start % _PAGE_KEYS, end, _PAGE_KEYS):
            if first not in pages:
                pages[first] = block_keys(namespace, tenant, names[first : first + _PAGE_KEYS])
            keys += pages[first][max(start - first, 0) : end - first]
        return keys + own[max(start - len(names), 0) : max(stop - len(names), 0)]

    return LazyKeys(len(names) + len(own), fetch)


def side_keys(name: bytes, keys: Sequence[Key], positions: Sequence[int]) -> list[Key]:
    """Return the keys of the side blocks of one kind that hang off a chain at some positions."""
    return scoped_keys(b"kvtier side" + name, [keys[position] for position in positions])


@with_c_version_if(_HAS_SHA256)
def scoped_keys(scope: bytes, names: Iterable[bytes], /) -> list[Key]:
    return [sha256(scope + name).digest()[:KEY_BYTES] for name in names]


@with_c_version_if(_HAS_SHA256)
def chained_keys(scope: bytes, packed: memoryview, step: int, /) -> list[Key]:
    state, keys = sha256(scope), []
    for end in range(step, len(packed) + 1, step):
        state.update(packed[end - step : end])
        keys.append(state.digest()[:KEY_BYTES])
    return keys


def fold_keys(keys: Sequence[Key]) -> list[int]:
    """Return the XOR of each key's halves."""
    halves = struct.unpack(f"<{2 * len(keys)}Q", b"".join(keys))
    return list(map(xor, halves[::2], halves[1::2]))


def pack_tokens(tokens: Tokens) -> memoryview:
    """Return token ids as little-endian 32-bit words."""
    if isinstance(tokens, list | tuple):
        with suppress(TypeError, OverflowError):
            if not (tokens and isinstance(tokens[0], bool)):  # booleans are a mask that was passed by mistake
                return memoryview(pack_list(tokens))
        raise _bad_token(tokens)
    ids = as_integers(tokens, "tokens")
    if ids.size and (ids.min() < 0 or ids.max() > MAX_TOKEN_ID):
        raise _bad_token(ids.tolist())
    return np.ascontiguousarray(ids, "<u4").view(np.uint8).data


def as_integers(values: Any, name: str) -> NDArray[np.integer[Any]]:
    """Read a list, an array or a tensor as a flat array of integers."""
    if length(values) > MAX_TOKENS:  # a range or a broadcast array takes no memory until it is read
        raise KVTierError(f"{name} has more entries than the limit of {MAX_TOKENS:,}. Pass those of one prompt.")
    if getattr(values, "is_cuda", False):
        _warn_of_stall()
    try:
        found = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise KVTierError(f"{name} must be a flat list, array or tensor of integers: {error}") from None
    if found.ndim != 1:
        given = f"shape {list(found.shape)}" if found.ndim else type(values).__name__
        raise KVTierError(f"{name} must be a flat list, array or tensor of integers, not {given}.")
    if not found.size:
        return found.astype(np.int64)
    if found.dtype.kind not in "iu":
        raise KVTierError(f"{name} must be integers, not {found.dtype.name} values.")
    return found


@cache
def _warn_of_stall() -> None:
    logging.getLogger("kvtier").warning(
        "Tokens or a block table are on a GPU. To read them, a call waits for all the work on the current stream, "
        "with no deadline. Pass a copy that is on the CPU."
    )


@with_c_version
def pack_list(tokens: Sequence[Any], /) -> bytes:
    # `array` checks and packs a list several times faster than numpy does.
    return np.frombuffer(array("I", tokens), np.uint32).astype("<u4", copy=False).tobytes()


def _checked_key(name: Any) -> bytes:
    if type(name) is bytes and len(name) <= MAX_KEY_BYTES:
        return name
    # Other buffers may hold pointers, which would stand for another key once they are reused.
    if not isinstance(name, bytes | bytearray | memoryview):
        raise TypeError
    if (size_bytes := memoryview(name).nbytes) > MAX_KEY_BYTES:
        raise KVTierError(f"A key has {size_bytes:,} bytes, more than the limit of {MAX_KEY_BYTES:,}. Hash it first.")
    return bytes(name)


def _bad_token(tokens: Sequence[Any]) -> KVTierError:
    for position, token in enumerate(tokens):
        if isinstance(token, bool) or not isinstance(token, int | np.integer):
            return KVTierError(f"tokens must be integers, but tokens[{position}] is a {type(token).__name__}.")
        if not 0 <= token <= MAX_TOKEN_ID:
            problem = "negative" if token < 0 else f"above the largest token id, {MAX_TOKEN_ID}"
            return KVTierError(f"tokens[{position}] is {token}, which is {problem}.")
    return KVTierError("tokens changed while they were being read.")

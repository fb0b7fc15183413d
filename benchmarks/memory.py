"""The one arena of huge pages that every contender reads from and writes to."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from benchmarks import checks, harness
from benchmarks.plan import Plan
from kvtier.settings.units import MIB

HALF_BYTES = 512 * MIB  # io_uring registers at most 1 GiB as one buffer, and LMCache registers its arena whole
_MIN_HALF_BYTES = 32 * MIB


def keys_of(name: str, count: int) -> list[bytes]:
    return [hashlib.sha256(f"{name}/{position}".encode()).digest() for position in range(count)]


@dataclass(frozen=True)
class Chain:
    """The blocks of one call, and where each lies in the arena."""

    name: str
    block_bytes: int
    offsets: Sequence[int]
    given_keys: list[bytes] | None = None
    """By default they are made from the name."""
    prefix: Sequence[bytes] = ()
    """The keys that a put of these blocks goes behind."""

    @property
    def keys(self) -> list[bytes]:
        return self.given_keys or keys_of(self.name, len(self.offsets))

    @property
    def size_bytes(self) -> int:
        return len(self.offsets) * self.block_bytes


def in_calls(name: str, block_bytes: int, offsets: Sequence[int], per_call: int) -> list[Chain]:
    return [Chain(f"{name} {at}", block_bytes, offsets[at : at + per_call]) for at in range(0, len(offsets), per_call)]


class Arena:
    """The first half is what is put: random bytes, unless a suite fills it with others. Gets land in the second."""

    def __init__(self, half_bytes: int) -> None:
        self.half_bytes = half_bytes
        self.array = harness.huge_pages(2 * half_bytes, seed=0)
        self.source, self.dest = self.array[:half_bytes], self.array[half_bytes:]
        self.address = self.array.ctypes.data

    def slots(self, block_bytes: int, *, dest: bool = False, seed: int | None = None) -> list[int]:
        """Return the offset of each block that fits in one half: in order, or shuffled from a seed."""
        first = self.half_bytes if dest else self.half_bytes % block_bytes  # so that both halves are one row of slots
        offsets = [first + slot * block_bytes for slot in range(self.half_bytes // block_bytes)]
        if seed is not None:
            random.Random(seed).shuffle(offsets)
        return offsets

    def landing(self, chain: Chain) -> Chain:
        """Return the chain with each block in the same slot of the second half."""
        shift = self.half_bytes - self.half_bytes % chain.block_bytes
        return replace(chain, offsets=[offset + shift for offset in chain.offsets])

    def blocks(self, chain: Chain) -> list[np.ndarray]:
        return [self.array[offset : offset + chain.block_bytes] for offset in chain.offsets]

    def batch(self, chain: Chain) -> tuple[list[bytes], list[np.ndarray]]:
        """Return the arguments of a `BlockCache`'s put or get."""
        return chain.keys, self.blocks(chain)

    def wipe(self, chain: Chain) -> None:
        for block in self.blocks(chain):
            block[:] = 0

    def verify(self, put: Chain, got: Chain) -> None:
        checks.require(min(got.offsets) >= self.half_bytes, "a get was answered with the put's own memory")
        for expected, found in zip(self.blocks(put), self.blocks(got), strict=True):
            checks.same(expected, found)


def half_bytes(plan: Plan) -> int:
    return plan.scaled(HALF_BYTES // _MIN_HALF_BYTES) * _MIN_HALF_BYTES


def arena_for(plan: Plan) -> Arena:
    return _arena(half_bytes(plan))


_arena = cache(Arena)

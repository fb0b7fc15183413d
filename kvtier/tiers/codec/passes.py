"""One pass over a batch, between its own bytes and their stored form. With the C module, that is one job.

A batch's *room* is memory of its blocks' own sizes. A packed block lies at the start of its room.
"""

from collections.abc import Sequence
from time import thread_time_ns
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64

from kvtier.keys import KEY_BYTES, Key
from kvtier.memory.buffers import MEMORY, Runs, copy_runs, leading_runs
from kvtier.memory.relay import WHOLE, Gate, Places
from kvtier.native import borrow, with_c_job_if
from kvtier.stored_sizes import stored_bytes
from kvtier.tiers import packing
from kvtier.tiers.checksums import HAS_XXH3

NONCE_BYTES, SEAL_BYTES = 12, 28
FAILED, IN_ROOM, DELIVERED = range(3)

_AES = "EVP_aes_256_gcm", "EVP_CIPHER_CTX_new", "EVP_CIPHER_CTX_free", "EVP_CIPHER_CTX_ctrl"
_STEPS = "EVP_CipherInit_ex", "EVP_CipherUpdate", "EVP_CipherFinal_ex", "SHA256_Init", "SHA256_Update", "SHA256_Final"
HAS_AES = borrow("use_aes", "_hashlib", *_AES, *_STEPS)


class Secrets(NamedTuple):
    """What encrypts a batch. A block's *seal* is its nonce and then its tag."""

    key: bytes
    names: bytes
    """The blocks' keys, one after the other."""
    seals: bytearray

    def of(self, position: int) -> tuple[bytes, Key, memoryview]:
        name = self.names[position * KEY_BYTES : (position + 1) * KEY_BYTES]
        return self.key, name, memoryview(self.seals)[position * SEAL_BYTES : (position + 1) * SEAL_BYTES]


class Onward(NamedTuple):
    """Where verified blocks go from their room, up to the first that fails."""

    places: Places
    keeps: bool
    """Whether their room must have them too."""
    before: Gate
    own: Gate


@with_c_job_if(HAS_XXH3)
def encode_blocks(
    source: Places | None,
    room: Places,
    sizes: Sequence[int],
    seeds: Sequence[int],
    raw_bytes: int | None,
    secrets: Secrets | None,
    /,
) -> list[int]:
    """Put the stored form of each block in its room. Without a `source`, the block is in its room already.

    Blocks are packed if `raw_bytes`, the size of their headers, is given. The seals have their nonces, and get their
    tags. A block's seed is its folded key, so that one block cannot pass for another.

    Return the checksums, then the savings, and then the nanoseconds of CPU that packing took. If OpenSSL fails, the C
    version returns nothing.
    """
    checksums, savings, packing_ns = [], [], 0
    for position, (runs, size_bytes, seed) in enumerate(zip(_each(room), sizes, seeds, strict=True)):
        if source is not None:
            copy_runs(_each(source[position : position + 1]), [runs])
        saving = 0
        if raw_bytes is not None:
            began_ns = thread_time_ns()
            packed, saving = packing.pack(_bytes_at(runs), raw_bytes)
            if saving:
                _put(packed, runs := leading_runs(runs, stored_bytes(size_bytes, saving)))
            packing_ns += thread_time_ns() - began_ns
        if secrets is not None:
            from kvtier.tiers.codec.cipher import encrypt

            encrypt(*secrets.of(position), runs)
        checksums.append(_checksum(runs, seed))
        savings.append(saving)
    return [*checksums, *savings, packing_ns]


@with_c_job_if(HAS_XXH3)
def decode_blocks(
    source: Places | None,
    room: Places,
    sizes: Sequence[int],
    seeds: Sequence[int],
    checksums: Sequence[int],
    savings: Sequence[int],
    secrets: Secrets | None,
    onward: Onward | None,
    /,
) -> list[int]:
    """Verify each block, and restore it. Its stored bytes are at `source`, or else in its room.

    An encrypted block is verified by its tag, which covers all that its checksum does. A block is delivered only once
    the gate `before` says WHOLE, for which the C version waits while it says CHECKING.

    Return whether each has FAILED, is IN_ROOM or is DELIVERED, and then the nanoseconds of CPU that unpacking took.
    """
    results, unpacking_ns = [], 0
    delivers = onward is not None and onward.before[0] == WHOLE
    for position, (runs, size_bytes, saving) in enumerate(zip(_each(room), sizes, savings, strict=True)):
        stored = leading_runs(runs, stored_bytes(size_bytes, saving))
        if source is not None:
            copy_runs(_each(source[position : position + 1]), [stored])
        if secrets is None:
            is_intact = _checksum(stored, seeds[position]) == checksums[position]
        else:
            from kvtier.tiers.codec.cipher import decrypt

            is_intact = decrypt(*secrets.of(position), stored)
        if is_intact and saving:
            began_ns = thread_time_ns()
            if (plain := packing.unpack(_bytes_at(stored), size_bytes)) is None:
                is_intact = False
            else:
                _put(plain, runs)
            unpacking_ns += thread_time_ns() - began_ns
        if (delivers := delivers and is_intact) and onward is not None:
            copy_runs([runs], _each(onward.places[position : position + 1]))
        results.append(DELIVERED if delivers else IN_ROOM if is_intact else FAILED)
    if onward is not None:
        onward.own[0] = WHOLE * delivers
    return [*results, unpacking_ns]


def _each(places: Places) -> Sequence[Runs]:
    return places.tolist() if isinstance(places, np.ndarray) else places


def _checksum(runs: Runs, seed: int) -> int:
    state = xxh3_64(seed=seed)
    for address, length in runs:
        state.update(MEMORY[address : address + length])
    return state.intdigest()


def _bytes_at(runs: Runs) -> bytes:
    return b"".join(MEMORY[address : address + length] for address, length in runs)


def _put(data: packing.Bytes, runs: Runs) -> None:
    array = np.frombuffer(data, np.uint8)
    copy_runs([[(array.ctypes.data, array.size)]], [runs])

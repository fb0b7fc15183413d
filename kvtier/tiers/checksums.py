"""XXH3 over batches of payloads and of records."""

from collections.abc import Sequence

from xxhash import xxh3_64, xxh3_64_intdigest

from kvtier.memory.buffers import MEMORY, Runs
from kvtier.native import borrow, with_c_job_if, with_c_version_if

CHECKSUM_BYTES = 8

_XXH3 = "64bits_withSeed", "createState", "64bits_reset_withSeed", "64bits_update", "64bits_digest", "freeState"
HAS_XXH3 = borrow("use_xxh3", "xxhash._xxhash", *(f"XXH3_{name}" for name in _XXH3))


@with_c_job_if(HAS_XXH3)
def payload_checksums(seeds: Sequence[int], blocks: Sequence[Runs], /) -> list[int]:
    """A block's seed is its folded key, so that one block cannot pass for another."""
    checksums = []
    for seed, runs in zip(seeds, blocks, strict=True):
        if len(runs) == 1:
            address, length = runs[0]
            checksums.append(xxh3_64_intdigest(MEMORY[address : address + length], seed))
        else:
            state = xxh3_64(seed=seed)
            for address, length in runs:
                state.update(MEMORY[address : address + length])
            checksums.append(state.intdigest())
    return checksums


@with_c_version_if(HAS_XXH3)
def intact_rows(rows: bytes, row_bytes: int, seed: int, /) -> list[int]:
    """Return the positions of the rows that end with the checksum of the rest."""
    return [
        position
        for position, end in enumerate(range(row_bytes, len(rows) + 1, row_bytes))
        if xxh3_64_intdigest(rows[end - row_bytes : end - CHECKSUM_BYTES], seed)
        == int.from_bytes(rows[end - CHECKSUM_BYTES : end], "little")
    ]

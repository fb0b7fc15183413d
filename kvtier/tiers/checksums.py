"""XXH3 over records, and whether the C module has it."""

from xxhash import xxh3_64_intdigest

from kvtier.native import borrow, with_c_version_if

CHECKSUM_BYTES = 8

_XXH3 = "64bits_withSeed", "createState", "64bits_reset_withSeed", "64bits_update", "64bits_digest", "freeState"
HAS_XXH3 = borrow("use_xxh3", "xxhash._xxhash", *(f"XXH3_{name}" for name in _XXH3))


@with_c_version_if(HAS_XXH3)
def intact_rows(rows: bytes, row_bytes: int, seed: int, /) -> list[int]:
    """Return the positions of the rows that end with the checksum of the rest."""
    return [
        position
        for position, end in enumerate(range(row_bytes, len(rows) + 1, row_bytes))
        if xxh3_64_intdigest(rows[end - row_bytes : end - CHECKSUM_BYTES], seed)
        == int.from_bytes(rows[end - CHECKSUM_BYTES : end], "little")
    ]

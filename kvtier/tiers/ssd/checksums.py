"""XXH3 over batches of payloads and of records."""

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from types import ModuleType

from xxhash import xxh3_64, xxh3_64_intdigest

from kvtier import native
from kvtier.devices.memory import MEMORY, Runs

CHECKSUM_BYTES = 8

_XXH3 = "64bits_withSeed", "createState", "64bits_reset_withSeed", "64bits_update", "64bits_digest", "freeState"


def _share_xxh3(module: ModuleType) -> bool:
    """Give the C module the functions of libxxhash that the xxhash package has loaded, if it shows them."""
    with suppress(ImportError, OSError, AttributeError):
        library = ctypes.CDLL(import_module("xxhash._xxhash").__file__)
        # Those that dispatch pick the CPU's widest vectors.
        found = [getattr(library, f"XXH3_{name}_dispatch", None) or getattr(library, f"XXH3_{name}") for name in _XXH3]
        module.use_xxh3(*(ctypes.cast(function, ctypes.c_void_p).value for function in found))
        return True
    return False


def _twinned(function: native.F) -> native.F:
    return native.twinned(function) if native.MODULE and _share_xxh3(native.MODULE) else function


@_twinned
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


@_twinned
def intact_rows(rows: bytes, row_bytes: int, seed: int, /) -> list[int]:
    """Return the positions of the rows that end with the checksum of the rest."""
    return [
        position
        for position, end in enumerate(range(row_bytes, len(rows) + 1, row_bytes))
        if xxh3_64_intdigest(rows[end - row_bytes : end - CHECKSUM_BYTES], seed)
        == int.from_bytes(rows[end - CHECKSUM_BYTES : end], "little")
    ]

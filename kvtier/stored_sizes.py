"""How much room a packed block takes.

A block's *saving* is how many 128ths of its pages the packing has saved, and 0 if it is stored raw. So six bits beside
its own size tell its stored size.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

PAGE_BYTES = 4096
MAX_SAVING = 63

_PARTS = 128


def stored_bytes(size_bytes: int, saving: int) -> int:
    """A packed block is whole pages."""
    if not saving:
        return size_bytes
    pages = -(-size_bytes // PAGE_BYTES)
    return (pages - pages * saving // _PARTS) * PAGE_BYTES


def saving_for(size_bytes: int, packed_bytes: int) -> int:
    """Return the lowest saving that gives the fewest pages which hold so many bytes, or 0 if it would save no page."""
    pages = -(-size_bytes // PAGE_BYTES)
    spare_pages = max(pages + -packed_bytes // PAGE_BYTES, 0)
    most = min(((spare_pages + 1) * _PARTS - 1) // pages, MAX_SAVING)
    return -(-(pages * most // _PARTS) * _PARTS // pages)


def stored_sizes(sizes: Sequence[int], savings: Sequence[int]) -> list[int]:
    """Do `stored_bytes` for a batch, whose blocks are mostly alike."""
    pairs = list(zip(sizes, savings, strict=True))
    return list(map({pair: stored_bytes(*pair) for pair in set(pairs)}.__getitem__, pairs))


def stored_column(sizes: NDArray[Any], savings: NDArray[Any]) -> NDArray[np.int64]:
    """Do `stored_bytes` for arrays."""
    own = sizes.astype(np.int64)
    pages = -(-own // PAGE_BYTES)
    return np.where(savings, (pages - pages * savings // _PARTS) * PAGE_BYTES, own)


def is_possible(size_bytes: int, saving: int) -> bool:
    """A packed block is smaller than it would be raw. Anything else is a damaged or forged description."""
    return not saving or (saving <= MAX_SAVING and stored_bytes(size_bytes, saving) < size_bytes)

"""`Paged`: one sequence's KV in a pool of pages that the caller owns."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

AXES = ("layer", "kv", "page", "token", "head", "dim")

KV = Any
"""A dense tensor, a list with a tensor or a (keys, values) pair for each layer, or a `Paged`.

For a spec with `parts`, a mapping from each part's name to one of those.
"""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Paged:
    """One sequence's KV in a pool of pages.

    Token `t` lies in page `block_table[t // page_tokens]`. Entries of -1 at the end of the table are ignored.

    `pool` is a tensor, or lists of tensors. `axes` names its axes in order, beginning with the lists.
    An axis of size 1, such as MLA's `kv` and `head`, may be left out. So may `page`, for a pool that is
    one row of token slots: `page_tokens` then says how many make a page.

    For a window, any entry of the table may be -1. For a state, the pool is [layer, page, *shape] and the table
    names one page.
    """

    pool: Any
    block_table: Any
    _: KW_ONLY
    axes: str = " ".join(AXES)
    page_tokens: int | None = None

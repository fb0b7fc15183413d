"""The in-memory form of a trace, which every tool replays.

Requests are in order of arrival. Each is a list of block numbers, and a number stands for the block's whole prefix, so
two requests share a number only if they agree up to the end of that block. Numbers count up from 1 in order of first
use. A partial block at the end of a prompt has no number.
"""

from array import array
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from kvtier.columns import Numbers
from kvtier.keys import KEY_BYTES, Key
from kvtier.settings.units import format_duration
from kvtier.tools.traces.ids import pack, prefix_hashes

_MAX_PAUSE_SHARE = 0.25
"""A single pause that takes more of the trace's duration than this gets a warning."""


@dataclass(frozen=True, slots=True)
class Trace:
    """A sequence of requests, stored as columns with one entry for each request."""

    name: str
    block_tokens: int
    arrival_s: NDArray[np.float64]
    """Seconds since the first request."""
    input_tokens: Numbers
    output_tokens: Numbers
    starts: Numbers
    """Offsets into `blocks`: request `n` has `blocks[starts[n]:starts[n + 1]]`."""
    blocks: NDArray[np.uint32]

    def __len__(self) -> int:
        return len(self.arrival_s)

    @property
    def unique_blocks(self) -> int:
        return int(self.blocks.max(initial=0))

    @property
    def duration_s(self) -> float:
        return float(self.arrival_s[-1])

    @property
    def lengths(self) -> Numbers:
        """The number of blocks in each request."""
        return np.diff(self.starts)

    def requests(self) -> Iterator[NDArray[np.uint32]]:
        """Yield each request's block numbers."""
        return (self.blocks[start:stop] for start, stop in pairwise(self.starts.tolist()))

    def chains(self) -> Iterator[list[Key]]:
        """Yield each request's cache keys."""
        return map(keys_of, self.requests())

    def token_share(self, blocks: Numbers) -> float:
        """Return the sum of these block counts as a share of the trace's input tokens."""
        return int(blocks.sum()) * self.block_tokens / max(int(self.input_tokens.sum()), 1)

    def notes(self) -> list[str]:
        """Return a warning if one long pause distorts the trace's rate, as when two recordings share a file."""
        pause_s, span_s = float(np.diff(self.arrival_s).max(initial=0)), self.duration_s
        if pause_s <= _MAX_PAUSE_SHARE * span_s:
            return []
        return [
            f"One pause takes {format_duration(pause_s)} of the trace's {format_duration(span_s)}. Rates are averaged "
            "over it, which understates wear and what hardware saves. Cut the trace there, unless the pause is usual."
        ]

    def reusable(self) -> Numbers:
        """Return how many of each request's blocks an earlier request had: the hits of an unlimited cache."""
        newest = np.maximum.accumulate(np.concatenate(([0], self.blocks)))
        return self.lengths - np.diff(newest[self.starts])


def keys_of(numbers: NDArray[np.uint32]) -> list[Key]:
    """Turn block numbers into cache keys."""
    halves = np.zeros((len(numbers), 2), "<u8")
    halves[:, 0] = numbers
    keys: list[Key] = halves.view(f"V{KEY_BYTES}").ravel().tolist()
    return keys


class TraceBuilder:
    """Collects requests in any order, and builds a `Trace` from them.

    Requests with the same arrival time keep the order in which they were added. The builder holds 8 bytes for each
    block, and tells prefixes apart by a 64-bit hash.
    """

    def __init__(self) -> None:
        self._arrival_s, self._tokens, self._lengths, self._ids = array("d"), array("q"), array("q"), array("q")

    def __len__(self) -> int:
        return len(self._arrival_s)

    def add(self, arrival_s: float, input_tokens: int, output_tokens: int, ids: Iterable[Hashable]) -> None:
        """Add a request. `ids` has an id for each whole block, which need not depend on the blocks before it."""
        self._ids += (packed := pack(ids))
        self._arrival_s.append(arrival_s)
        self._tokens.extend((input_tokens, output_tokens))
        self._lengths.append(len(packed))

    def build(self, name: str, block_tokens: int) -> Trace:
        arrival_s, lengths = np.array(self._arrival_s), np.array(self._lengths)
        order = np.argsort(arrival_s, kind="stable")
        starts = np.concatenate(([0], np.cumsum(lengths[order])))
        id_starts = (np.cumsum(lengths) - lengths)[order]
        blocks = by_first_use(prefix_hashes(self._ids, id_starts, starts))
        input_tokens, output_tokens = np.array(self._tokens).reshape(-1, 2)[order].T
        arrival_s = arrival_s[order]
        return Trace(name, block_tokens, arrival_s - arrival_s[:1], input_tokens, output_tokens, starts, blocks)


def by_first_use(names: NDArray[np.uint32] | NDArray[np.uint64]) -> NDArray[np.uint32]:
    """Number the distinct names from 1, in the order in which they first appear. `names` is sorted in place."""
    order = np.argsort(names, kind="stable")
    names.sort()
    is_new = np.ones(len(names), bool)
    np.not_equal(names[1:], names[:-1], out=is_new[1:])
    del names  # `np.unique` would hold several more arrays of this size
    is_first = np.empty_like(is_new)
    is_first[order] = is_new
    numbers = np.cumsum(is_first, dtype=np.uint32)  # correct so far only at each name's first use
    of_name = np.concatenate((np.zeros(1, np.uint32), numbers[order][is_new]))
    numbers[order] = of_name[np.cumsum(is_new, dtype=np.uint32)]
    return numbers

"""Load or recompute: how much of a prefix is worth fetching."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import starmap
from typing import NamedTuple

_KEEP = 0.9  # the weight of earlier reports, at each new one
_MARGIN = 1.2  # a tie goes to loading, which leaves the GPU to others


class Prefill:
    """One model's reported prefill speed. Attention makes later tokens slower, so it is kept by doublings of depth."""

    def __init__(self) -> None:
        self._reports: dict[int, tuple[float, float]] = {}  # tokens and seconds

    def report(self, start: int, stop: int, seconds: float) -> None:
        depth = _depth(start, stop)
        known_tokens, known_s = self._reports.get(depth, (0.0, 0.0))
        self._reports[depth] = _KEEP * known_tokens + stop - start, _KEEP * known_s + seconds

    def estimate_s(self, start: int, stop: int) -> float:
        """Beyond the nearest report, assume the worst: that cost grows in proportion to depth."""
        depth = _depth(start, stop)
        nearest = min(self._reports, key=lambda known: (abs(known - depth), -known))
        tokens, seconds = self._reports[nearest]
        return (stop - start) * seconds / tokens * (1 << max(depth - nearest, 0))


class Stretch(NamedTuple):
    """Neighbouring blocks that one tier would serve, up to position `stop`."""

    stop: int
    size_bytes: int
    links: Sequence[str]


class Verdict(NamedTuple):
    """How much of a prefix to load."""

    stop: int
    """The position up to which to load."""
    load_s: float
    """What the blocks after `stop` would cost to load, and below to recompute."""
    recompute_s: float


def worth_loading(
    first: int,
    stretches: Iterable[Stretch],
    prefill: Prefill,
    chunk_tokens: int,
    estimate_s: Callable[[str, int], float],
    ends: Sequence[int] | None = None,
    checkpoint: Iterable[Stretch] = (),
) -> Verdict:
    """Choose the prefix that saves most time. Links work side by side, so the slowest sets the time of a load.

    A hybrid model's hit can stop only at the rising `ends`, and loads a `checkpoint` too, wherever it stops.
    """
    link_bytes: defaultdict[str, int] = defaultdict(int)
    for _, size_bytes, links in checkpoint:
        for link in links:
            link_bytes[link] += size_bytes
    best = Verdict(first, 0.0, 0.0)
    total = Verdict(first, max(starmap(estimate_s, link_bytes.items()), default=0.0), 0.0)
    for (stop, size_bytes, links), may_stop in _cut_at(first, stretches, ends):
        for link in links:
            link_bytes[link] += size_bytes
        load_s = max(total.load_s, *(estimate_s(link, link_bytes[link]) for link in links))
        recompute_s = total.recompute_s + prefill.estimate_s(total.stop * chunk_tokens, stop * chunk_tokens)
        total = Verdict(stop, load_s, recompute_s)
        if may_stop and _saving_s(total) >= _saving_s(best):
            best = total
    return Verdict(best.stop, total.load_s - best.load_s, total.recompute_s - best.recompute_s)


def _cut_at(start: int, stretches: Iterable[Stretch], ends: Sequence[int] | None) -> Iterator[tuple[Stretch, bool]]:
    """Cut each stretch at the last of `ends` within it. Yield the pieces, and whether a hit may stop after each."""
    for stretch in stretches:
        stop, size_bytes, links = stretch
        end = stop if ends is None else ends[at - 1] if (at := bisect_right(ends, stop)) else start
        if start < end < stop:
            head_bytes = size_bytes * (end - start) // (stop - start)
            yield Stretch(end, head_bytes, links), True
            stretch = Stretch(stop, size_bytes - head_bytes, links)
        yield stretch, end == stop
        start = stop


def _saving_s(verdict: Verdict) -> float:
    return _MARGIN * verdict.recompute_s - verdict.load_s


def _depth(start: int, stop: int) -> int:
    return max((start + stop) // 2, 512).bit_length()

"""Which segment of the log to write next, and which to empty for later."""

from collections.abc import Iterable
from typing import NamedTuple

WANTED_SHARE = 0.8
"""How much of the log the eviction policy may want. The slack is what makes segments cheap to reclaim."""

SPARE_SEGMENTS = 3
"""With fewer segments than this free of wanted blocks, reclaim starts in the background."""

_WORTH_REWRITING = 0.9


class SegmentFacts(NamedTuple):
    """Sorts into the order of reclaim: the least to save first, and of those the oldest."""

    wanted_bytes: int
    lease: int
    number: int


def reclaim_order(segments: Iterable[SegmentFacts]) -> list[SegmentFacts]:
    return sorted(segments)


def may_take_spare(spares: int, *, for_reclaim: bool) -> bool:
    """The last spare segment is reclaim's: without it there would be nowhere to move wanted blocks."""
    return spares > (0 if for_reclaim else 1)


def worth_rewriting(segment: SegmentFacts, segment_bytes: int) -> bool:
    """Whether moving a segment's wanted blocks away frees enough to be worth the wear."""
    return 0 < segment.wanted_bytes <= _WORTH_REWRITING * segment_bytes

"""Which segment of the SSD log to write next, and which to empty for later. The real log and the simulator both ask.

A block is *live* while the eviction policy keeps it. A segment without live blocks is a *spare*: a writer may lease it
and write over it. *Reclaim* makes a spare by rewriting a segment's live blocks elsewhere. A writer that needs a segment
tries, in this order:

1. To lease a spare (`plan_lease`). If few are left, reclaim starts in the background.
2. To have reclaim empty a segment (`next_to_reclaim`), up to `MAX_RECLAIMS` times.
3. To share another writer's open segment, or to evict the live blocks of a segment (`should_evict`, `victims`).

Arguments named `in_order` are the segments that nobody is using, sorted by `SegmentFacts.rank`.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from kvtier.columns import having
from kvtier.index.block_index import BlockIndex

MIN_SEGMENTS = 8
MAX_RECLAIMS = 16
"""How many emptied segments a writer lets other writers take before it shares a segment or evicts."""

# Slack is the part of the log, in segments, that live blocks may not fill.
_MIN_SLACK_SHARE, _MAX_SLACK_SHARE = 0.1, 0.2
_USUAL_SLACK = 13  # spare and open segments come out of the slack, however few segments the store has
_MIN_SLACK = 4  # with less, even blocks that are evicted in the order of their writing would be rewritten
_MIN_SPARES, _MAX_SPARES, _SEGMENTS_PER_SPARE = 2, 3, 16  # with one spare, reclaim would only start once a writer waits
_MAX_KEPT_SHARE = 0.9  # rewriting a segment that is fuller than this frees too little to be worth the wear
_MIN_OPEN_SHARE = 0.2  # with less of the log unwritten in open segments, the log is simply full


class SegmentFacts(NamedTuple):
    """What the choice of a segment depends on."""

    live_bytes: int
    room_bytes: int
    """What a writer can still append to the segment."""
    lease: int
    """Grows with the time at which the segment was last leased."""
    number: int

    @property
    def kept_bytes(self) -> int:
        """The bytes that reclaiming the segment would not free. Unwritten room counts, since it is free already."""
        return self.live_bytes and self.live_bytes + self.room_bytes

    @property
    def rank(self) -> tuple[int, ...]:
        """The sort key that puts the cheapest segment to reclaim first, and of equally cheap ones the oldest."""
        return self.kept_bytes, self.lease, self.number


class LeasePlan(NamedTuple):
    """What a writer that needs a new segment should do."""

    spare: int | None
    """The segment to lease, or None if the writer may have none."""
    start_reclaim: bool


def live_capacity_bytes(segments: int, segment_bytes: int) -> int:
    """Return how much of the log live blocks may fill. The rest is slack, which makes segments cheap to reclaim."""
    slack = max(min(_USUAL_SLACK, _MAX_SLACK_SHARE * segments), _MIN_SLACK_SHARE * segments, _MIN_SLACK)
    return int((segments - slack) * segment_bytes)


def reclaim_order(segments: Iterable[SegmentFacts]) -> list[SegmentFacts]:
    return sorted(segments, key=lambda facts: facts.rank)


def spares(in_order: Iterable[SegmentFacts]) -> Iterator[int]:
    return (facts.number for facts in takewhile(lambda facts: not facts.live_bytes, in_order))


def plan_lease(in_order: Iterable[SegmentFacts], segments: int, *, for_reclaim: bool) -> LeasePlan:
    """Choose a spare in a log of so many `segments`. Only reclaim gets the last one: it needs room to rewrite into."""
    few = min(max(segments // _SEGMENTS_PER_SPARE, _MIN_SPARES), _MAX_SPARES)
    free = list(islice(spares(in_order), few + 1))
    reserved = 0 if for_reclaim else 1
    return LeasePlan(free[0] if len(free) > reserved else None, len(free) <= few and not for_reclaim)


def next_to_reclaim(in_order: Iterable[SegmentFacts], segment_bytes: int) -> int | None:
    """Return the segment whose live blocks to rewrite, or None if even the cheapest is not worth the wear."""
    facts = next((facts for facts in in_order if facts.live_bytes), None)
    return facts.number if facts and facts.kept_bytes <= _MAX_KEPT_SHARE * segment_bytes else None


def should_evict(open_room_bytes: Iterable[int], log_bytes: int) -> bool:
    """Whether a writer that can get no spare should evict, given the room in each segment that it could share."""
    return sum(open_room_bytes) < _MIN_OPEN_SHARE * log_bytes


def victims(
    in_order: Iterable[SegmentFacts], blocks: BlockIndex, residents: Callable[[int], list[int]]
) -> Iterator[tuple[int, int]]:
    """Yield the segments whose blocks may be evicted, cheapest first, each with how many live blocks that loses.

    A block's descendants are lost with it. A segment is left out if any of the lost blocks is pinned.
    """
    for facts in in_order:
        lost = (own := residents(facts.number)) + blocks.tree.descendants(own, bool)
        if not any(map(blocks.pinned, lost)):
            yield facts.number, len(having(blocks.live, lost))


def stranded(blocks: BlockIndex, gone: list[int], *, even_live: bool) -> list[int]:
    """Return the descendants to drop with the blocks that are `gone`, since no lookup could reach them any more."""
    return blocks.tree.descendants(gone, lambda s: not blocks.pinned(s) and (even_live or not blocks.live[s]))

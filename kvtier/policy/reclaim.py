"""Which segment of the log to write next, and which to empty for later."""

from collections.abc import Iterable
from itertools import islice, takewhile
from typing import NamedTuple

from kvtier.columns import having
from kvtier.index.block_index import BlockIndex

MIN_SEGMENTS = 8
MAX_CLEANINGS = 16
"""How many segments a writer sees emptied, and still gets none, before it takes turns or evicts."""

_MIN_SLACK_SHARE, _MAX_SLACK_SHARE = 0.1, 0.2
_USUAL_SLACK = 13  # spare and open segments come out of it, however few the store has
_MIN_SLACK = 4  # with fewer, even blocks that leave in the order in which they came would be rewritten
_MIN_SPARES, _MAX_SPARES, _SEGMENTS_PER_SPARE = 2, 3, 16  # with one, reclaim would only start once a writer waits
_WORTH_REWRITING, _WORTH_TAKING_TURNS = 0.9, 0.2


class SegmentFacts(NamedTuple):
    live_bytes: int
    room_bytes: int
    """What a stream can still append."""
    lease: int
    number: int

    @property
    def kept_bytes(self) -> int:
        """What reclaim would not gain. A segment that is only half written is not half dead."""
        return self.live_bytes and self.live_bytes + self.room_bytes

    @property
    def rank(self) -> tuple[int, ...]:
        """The least to save first, and of those the oldest."""
        return self.kept_bytes, self.lease, self.number


def live_capacity_bytes(segments: int, segment_bytes: int) -> int:
    """How much of the log the eviction policy may want. The slack is what makes segments cheap to reclaim."""
    slack = max(min(_USUAL_SLACK, _MAX_SLACK_SHARE * segments), _MIN_SLACK_SHARE * segments, _MIN_SLACK)
    return int((segments - slack) * segment_bytes)


def spare_target(segments: int) -> int:
    """With no more segments than this free of wanted blocks, reclaim starts in the background."""
    return min(max(segments // _SEGMENTS_PER_SPARE, _MIN_SPARES), _MAX_SPARES)


def reclaim_order(segments: Iterable[SegmentFacts]) -> list[SegmentFacts]:
    return sorted(segments, key=lambda facts: facts.rank)


def spares(in_order: Iterable[SegmentFacts], target: int) -> list[int]:
    """Return the first few segments that can be written over without losing a wanted block."""
    return [facts.number for facts in islice(takewhile(lambda facts: not facts.live_bytes, in_order), target + 1)]


def next_to_clean(in_order: Iterable[SegmentFacts], segment_bytes: int) -> int | None:
    facts = next((facts for facts in in_order if facts.live_bytes), None)
    return facts.number if facts and worth_rewriting(facts, segment_bytes) else None


def may_take_spare(spares: int, *, for_reclaim: bool) -> bool:
    """The last spare segment is reclaim's: without it there would be nowhere to move wanted blocks."""
    return spares > (0 if for_reclaim else 1)


def worth_rewriting(segment: SegmentFacts, segment_bytes: int) -> bool:
    """Whether moving a segment's wanted blocks away frees enough to be worth the wear."""
    return 0 < segment.kept_bytes <= _WORTH_REWRITING * segment_bytes


def worth_taking_turns(open_room_bytes: int, log_bytes: int) -> bool:
    """Whether a writer with no spare segment should wait for another's. If the log is just full, it evicts."""
    return open_room_bytes >= _WORTH_TAKING_TURNS * log_bytes


def casualties(blocks: BlockIndex, residents: list[int]) -> int | None:
    """Return how many wanted blocks go if these are written over, or None if that strands one that is being moved."""
    doomed = residents + blocks.tree.descendants(residents, bool)
    return None if any(map(blocks.pinned, doomed)) else len(having(blocks.live, doomed))


def stranded(blocks: BlockIndex, gone: list[int], *, even_live: bool) -> list[int]:
    """Return the blocks that go with these, since nothing would lead to them any more."""
    return blocks.tree.descendants(gone, lambda s: not blocks.pinned(s) and (even_live or not blocks.live[s]))

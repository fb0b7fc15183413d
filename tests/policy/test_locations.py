"""Live bytes by segment, and what is lost with a segment. Segment `n` lies from 100 * (n + 1) on."""

from types import SimpleNamespace

import pytest

from kvtier.eviction import POLICIES
from kvtier.keys import NO_KEY
from kvtier.policy.aging import LogBlockIndex
from kvtier.policy.locations import BlockLocations, SegmentUsage
from kvtier.policy.reclaim import SegmentFacts, stranded, victims


class Locations(BlockLocations):
    keeps_evicted = True

    def __init__(self, geometry, segments, policy):
        super().__init__(geometry, segments, LogBlockIndex(400, 800, policy, self))

    def cost(self, size_bytes):
        return size_bytes


@pytest.fixture
def log():
    """A prefix of three blocks: the first in segment 0, the second across 0 and 1, and the third in 2."""
    geometry = SimpleNamespace(header_bytes=100, stride_bytes=100, segment_bytes=100)
    log = Locations(geometry, [SegmentUsage(number) for number in range(8)], POLICIES["lru"])
    log.slots = log.blocks.allocate([name * 16 for name in (b"a", b"b", b"c")], [80, 30, 10], NO_KEY, True)
    log.locate(log.slots, [[(100, 80)], [(180, 20), (200, 10)], [(300, 10)]])
    log.blocks.commit(log.slots)
    log.blocks.unpin(log.slots)
    return log


@pytest.mark.parametrize(
    ("change", "live_bytes"),
    [
        pytest.param(lambda log: None, [110, 30, 10, 0], id="placed"),
        pytest.param(lambda log: log.locate(log.slots[1:2], [[(400, 30)]]), [80, 0, 10, 30], id="moved"),
        pytest.param(lambda log: log.unplace(log.slots[:2]), [0, 0, 10, 0], id="unplaced"),
        pytest.param(lambda log: log.blocks.drop(log.slots[1:]), [80, 0, 0, 0], id="dropped"),
    ],
)
def test_a_live_block_counts_in_full_in_each_of_its_segments(log, change, live_bytes):
    change(log)
    assert [segment.live_bytes for segment in log.segments[:4]] == live_bytes


@pytest.mark.parametrize(
    ("pinned", "expected"),
    [([], [(0, 3), (1, 2), (2, 1)]), ([0], [(1, 2), (2, 1)]), ([1], [(2, 1)]), ([2], [])],
)
def test_a_victim_takes_its_descendants_along_and_never_a_pinned_block(log, pinned, expected):
    log.blocks.pin([log.slots[position] for position in pinned])
    in_order = [SegmentFacts(1, 0, 1, number) for number in range(3)]
    assert list(victims(in_order, log.blocks, log.by_segment(log.slots).get)) == expected


@pytest.mark.parametrize(("even_live", "count"), [(True, 2), (False, 0)])
def test_live_descendants_are_stranded_only_on_request(log, even_live, count):
    assert len(stranded(log.blocks, log.slots[:1], even_live=even_live)) == count


@pytest.mark.parametrize(("number", "positions"), [(0, [0, 1]), (1, [1]), (2, [2]), (3, [])])
def test_a_block_is_within_each_segment_that_it_has_an_extent_in(log, number, positions):
    assert log.within(number, log.slots) == [log.slots[position] for position in positions]

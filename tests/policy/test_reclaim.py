"""Which segment to lease, reclaim or evict, as tables. Segments have 100 bytes."""

import pytest

from kvtier.policy.reclaim import SegmentFacts, next_to_reclaim, plan_lease, reclaim_order, should_evict

FILLING, HALF_DEAD, NEARLY_FULL = SegmentFacts(10, 90, 1, 0), SegmentFacts(50, 0, 2, 1), SegmentFacts(91, 0, 5, 4)
DEAD, DEAD_AND_OLDER = SegmentFacts(0, 0, 4, 2), SegmentFacts(0, 90, 3, 3)


def test_the_cheapest_segment_comes_first_and_one_that_is_still_being_filled_last():
    assert reclaim_order([FILLING, HALF_DEAD, DEAD, DEAD_AND_OLDER]) == [DEAD_AND_OLDER, DEAD, HALF_DEAD, FILLING]


@pytest.mark.parametrize(
    ("spares", "segments", "for_reclaim", "plan"),
    [
        (0, 8, False, (None, True)),
        (1, 8, False, (None, True)),
        (2, 8, False, (10, True)),
        (3, 8, False, (10, False)),
        (3, 64, False, (10, True)),
        (4, 4000, False, (10, False)),
        (0, 8, True, (None, False)),
        (1, 8, True, (10, False)),
    ],
)
def test_the_last_spare_is_left_to_reclaim_which_starts_when_few_are_left(spares, segments, for_reclaim, plan):
    in_order = [*(SegmentFacts(0, 0, 1, 10 + number) for number in range(spares)), HALF_DEAD]
    assert plan_lease(in_order, segments, for_reclaim=for_reclaim) == plan


@pytest.mark.parametrize(
    ("in_order", "number"),
    [
        ([], None),
        ([DEAD], None),
        ([DEAD, HALF_DEAD, NEARLY_FULL], HALF_DEAD.number),
        ([SegmentFacts(90, 0, 1, 7)], 7),
        ([NEARLY_FULL], None),
        ([FILLING], None),
    ],
)
def test_a_segment_is_reclaimed_only_if_that_frees_a_tenth_of_it(in_order, number):
    assert next_to_reclaim(in_order, 100) == number


@pytest.mark.parametrize(("open_room", "evicts"), [([], True), ([100, 99], True), ([100, 60, 40], False)])
def test_a_writer_evicts_unless_a_fifth_of_the_log_is_room_in_open_segments(open_room, evicts):
    assert should_evict(open_room, 1000) == evicts

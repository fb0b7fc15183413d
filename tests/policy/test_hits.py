from hypothesis import given
from hypothesis import strategies as st

from kvtier.policy.hits import SideKeys, hit_ends, needed

POSITIONS = st.sets(st.integers(0, 11))


@given(POSITIONS, st.lists(st.tuples(st.integers(1, 14), POSITIONS), max_size=3), st.integers(0, 6))
def test_a_hit_needs_each_sides_blocks_just_before_it(last_blocks, sides, first):
    ends = sorted(position + 1 for position in last_blocks if position >= first)
    keyed = [SideKeys(span, lambda positions, held=held: [at in held for at in positions]) for span, held in sides]
    wanted = [end for end in ends if all(set(range(max(end - span, first), end)) <= held for span, held in sides)]
    assert hit_ends(ends, keyed, list, first) == wanted


def test_only_the_blocks_that_some_hit_needs_are_asked_for():
    assert needed([2, 3, 9], 3) == [0, 1, 2, 6, 7, 8]
    assert needed([2, 3, 9], 3, first=1) == [1, 2, 6, 7, 8]

import random

import pytest

from kvtier.tools.gate import intervals


@pytest.mark.parametrize(
    ("confidence", "freedom", "t"), [(0.95, 1, 12.706), (0.95, 5, 2.571), (0.99, 2, 9.925), (0.95, 1000, 1.962)]
)
def test_quantiles_are_those_of_the_tables(confidence, freedom, t):
    assert intervals.t_quantile(confidence, freedom) == pytest.approx(t, abs=0.002)


@pytest.mark.parametrize(("compare", "shared"), [(intervals.paired_ratio, 1.0), (intervals.ratio, 0.0)])
def test_intervals_cover_the_truth_as_often_as_they_claim(compare, shared):
    chance, covered = random.Random(0), 0
    for _ in range(500):
        both = [chance.lognormvariate(0, shared) for _ in range(5)]
        after, before = ([x * k * chance.lognormvariate(0, sd) for x in both] for k, sd in ((0.7, 0.3), (1, 0.1)))
        found = compare(after, before, 0.9)
        covered += found.low <= 0.7 <= found.high
    assert 0.86 <= covered / 500 <= 0.94


def test_one_round_or_an_empty_one_gives_no_interval():
    assert intervals.paired_ratio([1], [2], 0.95) is None
    assert intervals.paired_ratio([1, 1], [2, 0], 0.95) is None
    assert intervals.ratio([0, 1], [2, 2], 0.95) is None

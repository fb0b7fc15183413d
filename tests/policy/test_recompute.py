import pytest

from kvtier.policy.recompute import Prefill, Stretch, worth_loading

QUICK_THEN_SLOW = [Stretch(4, 4, ["ram"]), Stretch(8, 4000, ["network"])]


@pytest.mark.parametrize(
    ("ends", "checkpoint_bytes", "stop"), [(None, 0, 4), ([3, 8], 0, 3), ([6, 8], 0, 0), ([3, 8], 1000, 0)]
)
def test_a_load_stops_only_where_a_hit_can_and_pays_for_the_checkpoint(ends, checkpoint_bytes, stop):
    (prefill := Prefill()).report(0, 8, 800.0)
    checkpoint = [Stretch(1, checkpoint_bytes, ["network"])]
    assert worth_loading(0, QUICK_THEN_SLOW, prefill, 1, lambda _, size: size, ends, checkpoint).stop == stop

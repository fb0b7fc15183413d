from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from kvtier.policy.purge.rules import Kind, Rules, Target
from kvtier.policy.striping import DriveLoad, Striper

MIB = 1 << 20


def shares(loads, batches, sizes):
    striper, sent = Striper(), Counter()
    for _ in range(batches):
        stripes = striper.stripes(sizes, loads)
        assert [at for _, own in stripes for at in range(own.start, own.stop)] == list(range(len(sizes)))
        sent.update({drive: sum(sum(sizes[own]) for to, own in stripes if to == drive) for drive in loads})
    return +sent


def test_one_batch_goes_to_all_drives_alike():
    assert shares(dict.fromkeys("abcd", DriveLoad(1 << 40, 0)), 1, [MIB] * 16) == dict.fromkeys("abcd", 4 * MIB)


@given(st.lists(st.integers(1, 8), min_size=1, max_size=5), st.lists(st.integers(1, 4 * MIB), min_size=1, max_size=20))
def test_drives_get_bytes_in_proportion_to_their_capacities(weights, sizes):
    sent = shares({drive: DriveLoad(weight << 40, 0) for drive, weight in enumerate(weights)}, 50, sizes)
    for drive, weight in enumerate(weights):
        assert abs(sent[drive] - 50 * sum(sizes) * weight / sum(weights)) <= 2 * sum(sizes)


def test_a_full_or_stalled_drive_is_passed_over_unless_all_are():
    full, stalled, free = DriveLoad(100 * MIB, 110 * MIB), DriveLoad(1 << 40, 0, True), DriveLoad(1 << 40, 0)
    assert shares({"full": full, "stalled": stalled, "free": free}, 4, [MIB] * 4).keys() == {"free"}
    assert shares({"full": full, "fuller": DriveLoad(100 * MIB, 150 * MIB)}, 4, [MIB] * 4).keys() == {"full"}
    assert shares({"one": stalled, "other": stalled}, 4, [MIB] * 4).keys() == {"one", "other"}


@given(st.lists(st.tuples(st.sets(st.integers(0, 2), min_size=1), st.integers(0, 7), st.integers(1, 50)), max_size=25))
def test_drives_that_meet_end_with_every_purge_that_any_has_had(history):
    """Each step is a purge on the drives that are present, which first catch up."""
    drives, must_be_void = [Rules()] * 3, [{} for _ in range(3)]  # by target, the epoch below which blocks are purged

    def meet(present):
        for _ in range(2):
            for at in present:
                drives[at] = drives[at].caught_up([drives[other] for other in present if other != at], 4)
        for at in present:
            others = [drives[other] for other in present if other != at]
            assert not drives[at].lacking(others) and not any(own.floor_ns > drives[at].latest_ns for own in others)

    for step, (present, tenant, skew) in enumerate(history):
        meet(present := sorted(present))
        target = Target(Kind.TENANT, bytes([tenant + 1]) * 16)
        for at in present:
            must_be_void[at][target] = drives[at].epoch + 1
        drives[present[0]] = drives[present[0]].with_rules([target], 4, 100 * step + skew)
        meet(present)
        for rules, purged in zip(drives, must_be_void, strict=True):
            assert all(max(rules.numbers.get(target, 0), rules.floor) >= epoch for target, epoch in purged.items())

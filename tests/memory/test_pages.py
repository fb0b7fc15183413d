from hypothesis import given
from hypothesis import strategies as st

from kvtier.memory.buffers import round_up
from kvtier.memory.pages import Pages


@given(st.lists(st.tuples(st.integers(1, 200), st.integers(0, 100)), min_size=10))
def test_mixed_sizes_never_overlap_or_fragment(requests):
    pages, taken = Pages(1600, 640, 16), []
    for size, victim in requests:
        while sum(round_up(length, 16) for runs in taken for _, length in runs) + size > 640:
            pages.give(taken.pop(victim % len(taken)))
        taken.append(pages.take(size))
        assert sum(length for _, length in taken[-1]) == size
        used = [at for runs in taken for start, length in runs for at in range(start, start + length, 16)]
        assert len(used) == len(set(used))
        assert set(used) <= set(range(1600, 2240, 16))
    for runs in taken:
        pages.give(runs)
    assert pages.take(640) == [(1600, 640)]


async def test_a_scrub_leaves_the_region_in_one_piece():
    cleared = []
    pages = Pages(4096, 64 << 20, 4096, cleared.extend)
    pages.give(pages.take(64 << 20))
    await pages.scrub()
    assert (
        len(cleared) > 1
        and pages.take(16 << 20) == [(4096, 16 << 20)]
        and pages._clean == [(4096 + (16 << 20), 48 << 20)]
    )

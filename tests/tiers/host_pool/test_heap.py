"""The pool's page allocator, against a model."""

import mmap
import random

import pytest

from kvtier.tiers.host_pool.heap import Heap
from kvtier.tiers.host_pool.tables import PoolShape, PoolTables
from tests.support.host_pools import check_pages

PAGE, PAGES = 4096, 120


def new_heap():
    shape = PoolShape.of(PAGES * PAGE)
    heap = Heap(tables := PoolTables(shape, mmap.mmap(-1, shape.tables_bytes)))
    heap.start()
    return heap, tables


@pytest.mark.parametrize("seed", range(6))
def test_every_page_has_one_owner_and_all_free_pages_can_be_used(seed):
    (heap, tables), rng, blocks = new_heap(), random.Random(seed), {}
    for _ in range(300):
        free, step = PAGES - sum(-(-size // PAGE) for size in blocks.values()), rng.random()
        sizes = [rng.randint(1, 9 * PAGE) for _ in range(rng.randint(1, 6))]
        sizes = sizes[:1] * len(sizes) if step < 0.3 else sizes
        if step < 0.6 and sum(-(-size // PAGE) for size in sizes) <= free:
            blocks |= dict(zip(heap.take(sizes), sizes, strict=True))
        elif step < 0.9:
            heap.give(gone := rng.sample(list(blocks), min(len(blocks), 3)))
            blocks = {first: size for first, size in blocks.items() if first not in gone}
        elif step < 0.97:
            heap.next_to_clear(rng.randint(1, 5))
        else:
            heap.rebuild(blocks)
        check_pages(tables, blocks)
        runs = heap.runs(list(blocks), list(blocks.values()), 0)
        assert [sum(length for _, length in own) for own in runs] == list(blocks.values())


def test_the_check_notices_a_page_that_is_lost_or_has_two_owners():
    heap, tables = new_heap()
    firsts = heap.take([PAGE] * 3)
    for wrong in firsts[1:], firsts + firsts[:1]:
        with pytest.raises(AssertionError):
            check_pages(tables, wrong)


@pytest.mark.parametrize("capacity", [PAGE, 1 << 20, (1 << 30) + PAGE, 1 << 36, 1 << 40])
def test_the_room_runs_out_before_the_entries_and_the_index_is_small(capacity):
    shape = PoolShape.of(capacity)
    assert capacity // shape.min_cost_bytes <= shape.entries
    assert shape.tables_bytes < 0.017 * capacity + (18 << 20)

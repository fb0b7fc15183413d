import pytest

from kvtier.policy.extents import BatchPacker


@pytest.mark.parametrize(
    ("sizes", "rooms", "blocks", "partial"),
    [
        pytest.param([4, 2], [(10, 20, 9)], [((10, 4),), ((14, 2),)], (), id="room to spare"),
        pytest.param([4, 6, 1], [(10, 20, 9)], [((10, 4),), ((14, 6),)], (), id="ends with a block"),
        pytest.param([4, 8], [(10, 20, 9)], [((10, 4),)], ((14, 6),), id="ends in a block"),
        pytest.param(
            [8, 4, 1], [(10, 20, 9), (40, 50, 9)], [((10, 8),), ((18, 2), (40, 2)), ((42, 1),)], (), id="spans"
        ),
        pytest.param([25], [(10, 20, 9), (40, 50, 9), (0, 9, 9)], [((10, 10), (40, 10), (0, 5))], (), id="spans three"),
        pytest.param([1, 1, 1], [(10, 20, 2), (40, 50, 2)], [((10, 1),), ((11, 1),), ((40, 1),)], (), id="few records"),
    ],
)
def test_a_batch_is_cut_over_the_room_that_it_is_given(sizes, rooms, blocks, partial):
    packer = BatchPacker(sizes)
    filled = [packer.fill(*room) for room in rooms]
    assert (packer.blocks, packer.partial, packer.is_done) == (blocks, partial, len(blocks) == len(sizes))
    extents = [extent for block in (*blocks, partial) for extent in block]
    assert sum(count for count, _ in filled) == len(extents) and filled[-1][1] == sum(extents[-1])

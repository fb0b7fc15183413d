import pytest

from kvtier.stored_sizes import MAX_SAVING, PAGE_BYTES, saving_for, stored_bytes


@pytest.mark.parametrize("size_bytes", [1, 4096, 4097, 16 << 10, 192 << 10, (2 << 20) + 2, 1 << 30])
def test_a_saving_gives_the_fewest_pages_that_hold_the_packed_bytes(size_bytes):
    for packed_bytes in {max(size_bytes * percent // 100, 1) for percent in range(30, 120)}:
        saves = [own for own in range(1, MAX_SAVING + 1) if packed_bytes <= stored_bytes(size_bytes, own) < size_bytes]
        best = min(saves, key=lambda own: stored_bytes(size_bytes, own), default=0)
        assert saving_for(size_bytes, packed_bytes) == best


def test_a_raw_block_has_its_own_size_and_a_packed_one_whole_pages():
    assert (stored_bytes(5000, 0), stored_bytes(16 << 10, 32)) == (5000, 3 * PAGE_BYTES)

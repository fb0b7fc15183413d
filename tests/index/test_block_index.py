import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtier.eviction import POLICIES
from kvtier.index.block_index import STORED
from kvtier.keys import NO_KEY
from tests.support.index import key, new_index, put

PATHS = st.lists(st.integers(0, 2), min_size=1, max_size=6)


def chain(path):
    return [key(tuple(path[: depth + 1])) for depth in range(len(path))]


def stranded(blocks, paths):
    held = [[blocks.state[blocks.table.find(k)] == STORED for k in chain(path)] for path in paths]
    return any(flags != sorted(flags, reverse=True) for flags in held)


@pytest.mark.parametrize("eviction", POLICIES)
@given(st.lists(st.tuples(st.sampled_from(["put", "put", "get", "pin", "unpin"]), PATHS), min_size=20, max_size=80))
def test_no_victim_strands_a_block_and_no_pinned_block_leaves(eviction, calls):
    blocks, pinned = new_index(20, eviction), []
    for call, path in calls:
        keys = chain(path)
        if call == "put":
            put(blocks, keys, [1 + branch for branch in path])
        elif call == "get":
            blocks.touch(blocks.stored(keys))
        elif call == "pin":
            pinned.append(blocks.stored(keys)[-1:])
            blocks.pin(pinned[-1])
        elif pinned:
            blocks.unpin(pinned.pop(0))
        assert not stranded(blocks, [path for _, path in calls])
        assert all(blocks.state[slot] == STORED for slots in pinned for slot in slots)
        assert blocks.used_bytes == sum(s for s, state in zip(blocks.size, blocks.state, strict=True) if state) <= 20
    for slots in pinned:
        blocks.unpin(slots)
    assert put(blocks, [key("all of it")], [20]) == 1


def test_control_without_the_tree_a_block_is_stranded():
    blocks = new_index(3, "lru")
    for name in [*chain([0, 0, 0]), key("other")]:
        put(blocks, [name], [1])
    assert stranded(blocks, [[0, 0, 0]])


@pytest.mark.parametrize("eviction", POLICIES)
def test_the_index_does_not_grow_under_churn(eviction):
    blocks = new_index(50, eviction)
    for number in range(3000):
        keys = [key((number, depth)) for depth in range(5)]
        put(blocks, keys, [1] * 5)
        blocks.touch(blocks.stored(keys[: number % 6]))
    assert blocks.stored_count == 50
    assert len(blocks.table) <= (250 if eviction == "learned" else 350 if eviction == "auto" else 100)


def test_callers_keys_cannot_tie_the_tree_in_a_loop():
    blocks, (a, b) = new_index(2, "arc"), chain([0, 0])
    put(blocks, [a, b], [1, 1])
    blocks.drop(blocks.stored([a]))
    put(blocks, [b, a], [1, 1])
    assert blocks.has_room(NO_KEY, 2)
    assert put(blocks, [key("other")], [2]) == 1

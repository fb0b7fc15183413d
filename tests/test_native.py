"""Each C version does what its Python does, and refuses what would take it outside its arrays."""

import random
from array import array
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from kvtier import columns, keys, native
from kvtier.api import caller_buffers
from kvtier.eviction.queues import OUT, Queues
from kvtier.index.table import KeyTable
from kvtier.index.tree import Tree
from kvtier.io import drive
from kvtier.memory import buffers, pages, pieces
from kvtier.runtime import libc
from kvtier.tiers import checksums
from kvtier.tiers.codec import passes
from kvtier.tiers.ssd.format import records
from tests.support.index import key, new_index, put

pytestmark = pytest.mark.skipif(native.MODULE is None, reason="the C module is not built")

CLASSES = KeyTable, Tree, Queues
MODULES = columns, libc, keys, drive, buffers, pages, pieces, caller_buffers, checksums, records, passes


def c_versions_of(owner):
    return {name: value for name, value in vars(owner).items() if has_c_version(value)}


def has_c_version(function):
    if isinstance(function, partial):
        return hasattr(function, "__wrapped__")
    return getattr(function, "__code__", None) in (Tree.attach.__code__, buffers.copy_runs.__code__)


def both(function, *arguments):
    result = function(*arguments)
    assert result == function.__wrapped__(*arguments)
    return result


@contextmanager
def python_methods():
    with ExitStack() as stack:
        for owner in CLASSES:
            for name, c_version in c_versions_of(owner).items():
                stack.enter_context(patch.object(owner, name, c_version.__wrapped__))
        yield


def test_every_function_of_the_module_is_in_use():
    used = {
        c_version.__qualname__.replace(".", "_")
        for owner in CLASSES + MODULES
        for c_version in c_versions_of(owner).values()
    }
    used |= {"use_xxh3", "use_aes", "use_sha256", "perform", "open_line", "post", "serve", "collect", "stop"}
    used |= {"packing_kernels", "pack_runs", "unpack_runs"}
    assert used == {name for name in dir(native.MODULE) if not name.startswith("__")}


def churn(seed, eviction):
    """Return every array of a tier, after chains have come, been used, pinned, finished and dropped."""
    choose, blocks, pinned = random.Random(seed), new_index(4000, eviction), []
    blocks._space.keeps_evicted = seed % 2
    for _ in range(250):
        path = [choose.randrange(2 + 3 * depth) for depth in range(3)]
        chain = [key((path[: 1 + at // 16], at)) for at in range(choose.randrange(1, 90))]
        held = blocks.stored(chain)
        action = choose.choice(["put"] * 5 + ["touch", "touch", "pin", "finish", "drop"])
        if action == "put":
            put(blocks, chain, [1 + name[0] % 5 for name in chain])
        elif action == "pin":
            blocks.pin(held)
            pinned.append(held)
            if len(pinned) > 3:
                blocks.unpin(pinned.pop(0))
        elif action == "drop":
            blocks.drop(held[len(held) // 2 :])
        else:
            getattr(blocks, action)(held)
    parts = blocks, blocks.table, blocks.tree, blocks.policy._queues
    assert blocks.counters.evictions["capacity"]
    return [value.tolist() for part in parts for value in vars(part).values() if isinstance(value, array)]


@pytest.mark.parametrize("eviction", ["arc", "lru"])
@pytest.mark.parametrize("seed", range(4))
def test_a_tier_ends_with_the_same_arrays(seed, eviction):
    with python_methods():
        expected = churn(seed, eviction)
    assert churn(seed, eviction) == expected != churn(seed + 1, eviction)


@given(st.lists(st.tuples(st.integers(8, 19), st.sampled_from([0, *range(8, 20)])), unique_by=lambda pair: pair[0]))
def test_links_that_would_close_a_loop_are_left_out_alike(links):
    trees = Tree(), Tree()
    for tree, attach in zip(trees, (Tree.attach, Tree.attach.__wrapped__), strict=True):
        tree.grow(12)
        attach(tree, [slot for slot, _ in links], [parent for _, parent in links])
    assert vars(trees[0]) == vars(trees[1])


@given(st.sampled_from("BIQ"), st.lists(st.integers(0, 9), max_size=30), st.integers(0, 100))
def test_columns_agree(typecode, slots, value):
    found = []
    for version in (lambda function: function, lambda function: function.__wrapped__):
        column = array(typecode, [0, 1] * 5)
        readers = columns.pick, columns.extremes, columns.having, columns.lacking
        seen = [version(function)(column, slots) for function in readers]
        seen += [version(columns.bump)(column, slots, change) for change in (1, -1)]
        version(columns.fill)(column, slots[::2], value)
        version(columns.scatter)(column, slots[::3], range(len(slots[::3])))
        found.append((seen, column))
    assert found[0] == found[1]


def scattered(choose, start, sizes):
    """Blocks of these sizes as runs from `start` on, some of them neighbours."""
    blocks = []
    for size in sizes:
        cuts = sorted({0, size, *(choose.randrange(size) for _ in range(choose.randrange(3)))})
        blocks.append([])
        for length in np.diff(cuts).tolist():
            start += choose.choice([0, 0, 7])
            blocks[-1].append((start, length))
            start += length
    return blocks


@given(st.integers(), st.lists(st.sampled_from([1, 100, 240, 241, 5000, 600_000]), max_size=6))
def test_runs_are_merged_cut_and_copied_alike(seed, sizes):
    choose, room = random.Random(seed), sum(sizes) + 200
    source, first, second = np.frombuffer(bytearray(choose.randbytes(room)), np.uint8), *np.zeros((2, room), np.uint8)
    blocks, shape = scattered(choose, source.ctypes.data, sizes), choose.random()
    both(buffers.merge, blocks)
    both(buffers.on_whole_pages, blocks, choose.choice([1, 2, 8]))
    both(drive.cut_commands, scattered(choose, 4096, sizes), blocks, choose.choice([3000, 1 << 20]), 3)
    for dest, copy in ((first, buffers.copy_runs), (second, buffers.copy_runs.__wrapped__)):
        copy(blocks, scattered(random.Random(shape), dest.ctypes.data, sizes))
    assert np.array_equal(first, second)


@pytest.mark.parametrize("gather", [True, False])
def test_pieces_are_copied_alike(gather):
    results = []
    for copy in (pieces.copy_vectors, pieces.copy_vectors.__wrapped__):
        small, large = np.random.default_rng(0).integers(0, 256, (2, 24, 50), np.uint8)
        starts = small.ctypes.data + 50 * np.random.default_rng(1).permutation(24)
        vectors = np.stack([starts, np.full(24, 50)], -1).reshape(4, -1, 2)
        copy(vectors, [[(large.ctypes.data + 300 * block, 300)] for block in range(4)], gather)
        assert sorted(map(bytes, small)) == sorted(map(bytes, large))
        results.append(small.tobytes() + large.tobytes())
    assert results[0] == results[1]


@given(st.binary(max_size=200), st.lists(st.binary(max_size=200), max_size=4), st.integers(1, 70))
def test_keys_are_hashed_alike(scope, names, step):
    both(keys.scoped_keys, scope, [*names, bytearray(scope)])
    both(keys.chained_keys, scope, memoryview(b"".join(names)), step)


@given(st.integers(), st.integers(0, 5), st.booleans())
def test_records_are_encoded_alike(seed, count, linked):
    choose = random.Random(seed)
    names, sizes = [choose.randbytes(16) for _ in range(count)], [choose.getrandbits(30) for _ in range(count)]
    first = choose.randbytes(92) + choose.randbytes(3) + b"\0" + choose.randbytes(37)  # room for the depth to grow
    entries = [
        (description, choose.getrandbits(64), (4096 * (2 + size), 4096 * size), size // 2, choose.getrandbits(32))
        for description, size in zip(both(records.describe_blocks, first, names, sizes, linked), sizes, strict=True)
    ]
    both(records.encode_extents, entries, choose.randbytes(13), 8192, choose.getrandbits(64))


def test_wide_columns_and_padding_agree():
    for unwrap in (lambda c_version: c_version), (lambda c_version: c_version.__wrapped__):
        items, pages = bytearray(12), buffers.aligned(3 * 4096)
        unwrap(columns.scatter_bytes)(items, 3, [2, 0], b"abcdefghi")
        assert (items, unwrap(columns.pick_bytes)(items, 3, [0, 2])) == (b"def\0\0\0abc\0\0\0", b"defabc")
        pages[:], start = b"x" * len(pages), buffers.address_of(pages)
        unwrap(buffers.zero_padding)([[(start, 4096), (start + 4096, 5)]])
        assert bytes(pages) == b"x" * 4101 + bytes(4091) + b"x" * 4096
    for call in (lambda: columns.pick_bytes(items, 3, [4])), (lambda: columns.scatter_bytes(items, 3, [0, 1], b"abc")):
        with pytest.raises((IndexError, ValueError)):
            call()


def test_rows_buffers_and_tokens_are_read_alike():
    rows = [body + xxh3_64_intdigest(body, 5).to_bytes(8, "little") for body in (b"one", b"two", b"six")]
    assert both(checksums.intact_rows, rows[0] + rows[1].upper() + rows[2] + b"!", 11, 5) == [0, 2]
    square = np.zeros((4, 4), np.int16)
    assert both(caller_buffers.plain_runs, (square, square[1]), True)[1] == [32, 8]
    assert both(caller_buffers.plain_runs, (square, square.T), True) is None
    assert both(caller_buffers.plain_runs, (np.frombuffer(b"fixed", np.uint8),), True) is None
    assert both(keys.pack_list, [0, np.int64(7), 2**32 - 1]) == both(keys.pack_list, (0, 7, 2**32 - 1))


@pytest.mark.parametrize(
    "call",
    [
        lambda: columns.pick(columns.column("I"), [8]),
        lambda: columns.fill(columns.column("B"), [1], 256),
        lambda: columns.bump(columns.column("I"), [1], -1),
        lambda: columns.scatter(columns.column("Q"), [1, 2], [1]),
        lambda: columns.having(columns.column("I"), [-1]),
        lambda: Tree().attach([8], [0]),
        lambda: Queues().push([99], OUT, None),
        lambda: Queues().push([], b"\x09" * 8, None),
        lambda: KeyTable(print).find_all([b"short"]),
        lambda: KeyTable(print).remove([3]),
        lambda: buffers.copy_runs([[(4096, 2)]], [[(8192, 1)]]),
        lambda: records.describe_blocks(bytes(129), [], [1], True),
        lambda: records.encode_extents([(b"short", 0, (0, 0), 0, 0)], bytes(13), 0, 0),
        lambda: keys.chained_keys(b"", memoryview(b"1234"), 0),
        lambda: keys.pack_list([2**32]),
    ],
)
def test_a_mistake_is_an_exception(call):
    with pytest.raises((IndexError, OverflowError, ValueError)):
        call()


@pytest.mark.parametrize(("size_bytes", "offset"), [(0, 0), (4, 1), (8, 3), (4, 99)])
def test_a_cached_read_is_filled_up_with_zeros(tmp_path, size_bytes, offset):
    (path := tmp_path / "file").write_bytes(b"abcdef")
    with path.open("rb") as file:
        found = both(libc.read_cached, file.fileno(), size_bytes, offset)
    assert found == b"abcdef"[offset : offset + size_bytes].ljust(size_bytes, b"\0")
    assert both(libc.read_cached, -1, size_bytes, offset) == bytes(size_bytes)


@given(st.integers(0, 2**47), st.integers(1, 2**30), st.integers(0, 40), st.integers(1, 2**30))
def test_evenly_spaced_blocks(start, stride_bytes, count, size_bytes):
    assert len(both(pages.evenly_spaced, start, stride_bytes, count, size_bytes)) == count


def test_folded_keys_and_runs_of_every_length():
    index, names = new_index(1 << 20, "lru"), [key(number) for number in range(40)]
    table, states = index.table, index.state
    slots = table.intern(names)
    assert both(KeyTable._folded, table, slots) == keys.fold_keys(names)
    for stop in range(1, 41):
        states[slots[stop - 1]] = 2
        assert both(KeyTable.alike, table, names, 0, states) == slots[:stop]

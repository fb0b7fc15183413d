"""Blocks that are given as arrays of addresses and lengths."""

import inspect
import mmap

import numpy as np
import pytest

from kvtier import KVTierError, Regions
from kvtier.memory import pieces
from kvtier.memory.arena import Arena
from tests.support.blocks import BLOCK, chain, get, open_cache, payloads, ssd_cache


@pytest.mark.parametrize("way", ["fastest", "kernel", "loop"])
@pytest.mark.parametrize(("blocks", "each", "length"), [(3, 2, 4096), (40, 60, 100), (2, 1500, 8)])
def test_scattered_pieces_are_gathered_and_scattered_in_order(monkeypatch, way, blocks, each, length):
    if way != "fastest":
        monkeypatch.setattr(pieces, "copy_vectors", inspect.unwrap(pieces.copy_vectors))
    if way == "loop":
        monkeypatch.setattr(pieces, "copy_in_kernel", lambda *_: False)
    random = np.random.default_rng(0)
    memory = random.integers(0, 256, (2 * blocks * each, length), np.uint8)
    rows, staged = random.permutation(len(memory)).reshape(2, -1), Arena(1 << 20).take([each * length] * blocks)
    expected = memory.copy()
    expected[rows[1]] = memory[rows[0]]
    source, dest = (Regions(memory.ctypes.data + own.reshape(blocks, -1) * length, length)._pieces for own in rows)
    source.copy_to(staged)
    dest.copy_from(staged)
    assert np.array_equal(memory, expected)


async def test_empty_pieces_are_skipped_and_a_request_takes_regions_too():
    keys = chain("a", 2)
    memory = np.frombuffer(b"".join(payloads(keys)), np.uint8)
    start = memory.ctypes.data
    addresses = [[0, start, start + 10, 0], [start + BLOCK, 0, 0, start + BLOCK + 7]]
    regions = Regions(addresses, [[0, 10, BLOCK - 10, 0], [7, 0, 0, BLOCK - 7]], keep=memory)
    assert (len(regions), regions.sizes) == (2, [BLOCK, BLOCK])
    async with open_cache() as cache, cache.request(keys) as request:
        assert (await request.put(regions)).blocks == (await get(cache, keys)).blocks == 2
        assert (await cache.put([], Regions([], []))).blocks == 0
        with pytest.raises(KVTierError, match="3 keys but 2 buffers"):
            await cache.get(chain("a", 3), regions)


@pytest.mark.parametrize(("offset", "fallbacks"), [(0, 0), (8, 1)])
async def test_the_drive_uses_whole_pages_in_place(store, offset, fallbacks):
    keys, memory = chain("a", 3), np.frombuffer(mmap.mmap(-1, 4 * BLOCK), np.uint8)[offset : offset + 3 * BLOCK]
    async with ssd_cache(store) as cache:
        await cache.put(keys, payloads(keys))
        regions = Regions(memory.ctypes.data + BLOCK * np.arange(3), BLOCK, keep=memory)
        assert (await cache.get(keys, regions, zero_copy=True)).blocks == 3
        assert cache.stats()["get"]["zero_copy_fallbacks"] == fallbacks
    assert memory.tobytes() == b"".join(payloads(keys))


@pytest.mark.parametrize(
    ("addresses", "lengths", "cause"),
    [
        (4096, 8, r"shape \[blocks\] or"),
        ([[[4096]]], 8, r"shape \[blocks\] or"),
        ([[4096, 8192], [4096]], 8, "as many pieces"),
        ([4096.0], 8, "addresses must be integers"),
        ([2**64], 8, "addresses must be integers"),
        ([4096], None, "lengths must be integers"),
        ([4096], [True], "lengths must be integers"),
        ([4096, 8192], [8, 8, 8], r"lengths has the shape \[3\]"),
        ([4096, 0], 8, "Piece 0 of block 1 has the address 0"),
        ([[4096, -8]], 8, "Piece 1 of block 0 has the address -8"),
        ([2**63], 8, "has the address"),
        ([[4096, 8192]], [[16, -8]], "Piece 1 of block 0 has the length -8"),
        ([[4096] * 4], 2**62, "has the length"),
        ([4096, 8192], [8, 0], "Block 1 has 0 bytes"),
        ([[4096, 8192]], 2**30, "from 1 byte to 1 GiB"),
        (np.broadcast_to(4096, 2**40), 8, "more keys than the limit"),
        (np.broadcast_to(4096, (1, 2**40)), 8, "more pieces than the limit"),
    ],
)
def test_bad_regions_are_refused_with_the_cause(addresses, lengths, cause):
    with pytest.raises(KVTierError, match=cause):
        Regions(addresses, lengths)

"""Windows and states in a `BlockCache`: blocks that hang off those of a chain."""

import pytest

import kvtier
from kvtier import KVTierError
from tests.support.blocks import MIB, chain, empties, on_disk, open_cache, payloads, put, ssd_cache, tier

A = chain("a", 6)
SIZE = 5000


def contents(part, keys):
    return payloads([part.encode() + key for key in keys], SIZE)


async def put_part(cache, part, start, stop, **options):
    return await cache.put(A[start:stop], contents(part, A[start:stop]), part=part, prefix=A[:start], **options)


async def test_a_hit_needs_the_window_and_the_state_before_it(store):
    async with ssd_cache(store) as cache:
        await put(cache, A)
        assert (await put_part(cache, "window", 1, 6)).blocks == 5
        for at in (1, 3, 5):
            await put_part(cache, "state", at, at + 1)
    async with ssd_cache(store, host={"capacity": MIB}) as cache:
        assert await cache.positions(A) == [1, 2, 3, 4, 5, 6]
        assert await cache.positions(A, parts={"state": 1}) == [2, 4, 6]
        assert await cache.positions(A, parts={"window": 3, "state": 1}) == [4, 6]
        assert await cache.positions(A, parts={"state": 1}, tenant="other") == []
        assert await cache.sizes(A[:2], part="state") == [None, SIZE]
        for served in ("ssd", "host"):
            hit = await cache.get(A[:3], buffers := empties(3, SIZE), part="window")
            assert (hit.each, hit.by_tier) == ([False, True, True], {served: 2})
            assert buffers[1:] == contents("window", A[1:3])


async def test_a_part_needs_its_parent_unless_a_gap_is_allowed(store):
    async with ssd_cache(store) as cache:
        await put(cache, A[:2])
        stored = await put_part(cache, "window", 1, 3)
        assert (stored.each, stored.reason) == ([True, False], "missing_prefix")
        assert (await put_part(cache, "window", 2, 3, allow_gap=True)).each == [True]
        await put(cache, A)
        assert await cache.flush()
        assert await cache.positions(A, parts={"window": 2}) == [3]


@pytest.mark.parametrize("start", [0, 2])
async def test_a_purge_reaches_a_part_that_was_put_early_and_without_its_prefix(store, start):
    async with ssd_cache(store) as cache:
        await cache.put(A[4:5], contents("state", A[4:5]), part="state", allow_gap=True)
        await put(cache, A)
    async with ssd_cache(store) as cache:
        await cache.purge(prefix=A[:3], start=start)
        assert await cache.sizes(A[4:5], part="state") == [None]
    assert not on_disk(store, [b"state" + A[4]])


async def test_a_part_goes_with_the_block_that_it_hangs_off():
    async with open_cache(host={"capacity": MIB}) as cache:
        await put(cache, A)
        await put_part(cache, "window", 0, 6)
        await cache.discard(A[4:5])
        assert await cache.sizes(A, part="window") == [SIZE] * 4 + [None] * 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"part": ""}, "A part must be a str"),
        ({"part": kvtier.digest({"a": 1})}, "in a scoped view"),
        ({"part": "state", "span": 0}, "span of the part 'state' must be 1 or more"),
        ({"part": "state", "chained": False}, "chained=False"),
        ({"span": 1}, "only goes with part="),
    ],
)
async def test_a_bad_part_is_refused_by_name(options, cause):
    async with open_cache(host={"capacity": MIB}) as cache:
        with pytest.raises(KVTierError, match=cause):
            await put(cache, A, **options)
        with pytest.raises(KVTierError, match="parts must map"):
            await cache.positions(A, parts=["state"])
        assert tier(cache, "host")["blocks"] == 0

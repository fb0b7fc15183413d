import json

import pytest

from tests.support.blocks import (
    BLOCK,
    MIB,
    chain,
    empties,
    get,
    open_cache,
    page_aligned,
    prefilled,
    put,
    ssd_cache,
    tier,
)


def three_tiers(store, hbm_blocks=4, host_blocks=8, **ssd):
    return open_cache(
        hbm={"capacity": hbm_blocks * BLOCK, "device": "cpu"},
        host={"capacity": host_blocks * BLOCK},
        ssd={"path": store, "capacity": 16 * MIB, **ssd},
    )


async def test_a_prefix_is_demoted_by_other_traffic_and_promoted_by_a_hit(store):
    keys = chain("a", 4)
    async with three_tiers(store) as cache:
        await put(cache, keys)
        assert (await get(cache, keys)).by_tier == {"hbm": 4}
        for other, lower in ((chain("b", 4), "host"), (chain("c", 8), "ssd")):
            await put(cache, other)
            await cache.flush()
            assert (await get(cache, keys)).by_tier == {lower: 4}
            assert (await get(cache, keys)).by_tier == {"hbm": 4}


async def test_a_long_prefix_has_its_head_in_the_fastest_tier(store):
    async with three_tiers(store) as cache:
        assert (await put(cache, chain("a", 20))).blocks == 20
        assert (await get(cache, chain("a", 20))).by_tier == {"hbm": 4, "host": 4, "ssd": 12}


async def test_hbm_reaches_the_ssd_without_a_host_tier(store):
    async with ssd_cache(store, hbm={"capacity": MIB, "device": "cpu"}) as cache:
        await put(cache, chain("a", 10), 5001)
    async with ssd_cache(store, hbm={"capacity": MIB, "device": "cpu"}) as cache:
        assert (await get(cache, chain("a", 10), 5001)).by_tier == {"ssd": 10}
        assert (await get(cache, chain("a", 10), 5001)).by_tier == {"hbm": 10}


async def test_a_zero_copy_get_does_not_promote(store):
    keys = chain("a", 4)
    async with ssd_cache(store) as cache:
        await put(cache, keys)
    async with three_tiers(store) as cache:
        assert (await cache.get(keys, page_aligned(empties(4)), zero_copy=True)).by_tier == {"ssd": 4}
        assert tier(cache, "host")["blocks"] == 0


async def test_a_short_prefix_stays_off_flash_until_it_grows(store):
    keys = chain("a", 4)
    async with three_tiers(store, min_prefix_tokens=4 * 256) as cache:
        await put(cache, keys[:3])
        assert await cache.flush()
        assert tier(cache, "ssd")["blocks"] == 0
        await put(cache, keys[3:], prefix=keys[:3])
    async with open_cache(ssd={"path": store, "min_prefix_tokens": 4 * 256}) as cache:
        assert (await get(cache, keys)).blocks == 4
        assert (await put(cache, chain("b", 3))).reason == "not_admitted"
        assert (await put(cache, chain("b", 3), more=True)).blocks == 3


async def test_a_key_that_only_flash_holds_is_not_shadowed_by_other_bytes(store):
    keys = chain("a", 2)
    async with ssd_cache(store) as cache:
        await put(cache, keys)
    async with three_tiers(store) as cache:
        assert (await cache.put(keys, empties(2))).blocks == 2
        assert (await get(cache, keys)).blocks == 2


@pytest.mark.parametrize(("eviction", "survivors"), [("arc", 4), ("lru", 0)])
async def test_arc_keeps_a_reused_prefix_through_a_scan(eviction, survivors):
    async with open_cache(host={"capacity": 12 * BLOCK}, eviction=eviction) as cache:
        await put(cache, chain("hot", 4))
        await get(cache, chain("hot", 4))
        for number in range(20):
            await put(cache, chain(number, 4))
        assert cache.lookup(chain("hot", 4)) == survivors


async def test_one_request_counts_once_for_each_block():
    keys = chain("a", 4)
    async with open_cache(host={"capacity": MIB}) as cache:
        await put(cache, keys[:2])
        await put(cache, keys)
        cache.lookup(keys)
        await cache.find(keys)
        assert tier(cache, "host")["eviction"]["t2_bytes"] == 0
        await get(cache, keys[:3])
        await put(cache, keys)
        assert tier(cache, "host")["eviction"]["t2_bytes"] == 3 * BLOCK
        assert tier(cache, "host")["hits"] == 3


@pytest.mark.parametrize("eviction", ["arc", "lru"])
async def test_putting_a_held_key_again_does_not_make_it_younger(eviction):
    async with open_cache(host={"capacity": 2 * BLOCK}, eviction=eviction) as cache:
        for key in (b"old", b"new", b"old", b"newest"):
            await put(cache, [key])
        assert [cache.lookup([key]) for key in (b"old", b"new")] == [0, 1]


@pytest.mark.parametrize("eviction", ["arc", "lru"])
async def test_a_prefix_loses_its_tail_first(eviction):
    keys = chain("a", 8)
    async with open_cache(host={"capacity": 8 * BLOCK}, eviction=eviction) as cache:
        for first in range(8):  # so that the head is the oldest
            await put(cache, keys[first : first + 1], prefix=keys[:first])
        await put(cache, chain("b", 3))
        assert (await get(cache, keys, chained=False)).each == [True] * 5 + [False] * 3


async def test_stats_are_json_and_count_what_happened(store):
    async with three_tiers(store) as cache:
        await put(cache, chain("a", 3))
        await get(cache, chain("a", 5))
    stats = json.loads(json.dumps(cache.stats()))
    assert (stats["put"]["blocks"], stats["get"]["blocks"], stats["get"]["stopped"]["miss"]) == (3, 3, 1)
    assert [stats["tiers"][name]["written_bytes"] for name in ("hbm", "host", "ssd")] == [3 * BLOCK] * 3


def ram_and_flash(store, name, blocks):
    return ssd_cache(store, **{name: {"capacity": blocks * BLOCK, **({"device": "cpu"} if name == "hbm" else {})}})


@pytest.mark.parametrize("ram", ["host", "hbm"])
@pytest.mark.parametrize("head", [2, 20])
@pytest.mark.parametrize("given", ["whole", "behind a prefix"])
async def test_a_head_that_only_flash_holds_does_not_keep_a_put_out_of_ram(store, ram, head, given):
    keys = chain("a", head + 4)
    await prefilled(store, 16 * MIB, [keys[:head]])
    async with ram_and_flash(store, ram, 8) as cache:
        await (put(cache, keys) if given == "whole" else put(cache, keys[head:], prefix=keys[:head]))
        assert (await get(cache, keys[head:])).by_tier == {ram: 4}
        assert (tier(cache, ram)["dropped_writes"]["full"], tier(cache, "ssd")["read_bytes"]) == (0, 0)
        assert (await get(cache, keys)).blocks == len(keys)


@pytest.mark.parametrize("ram", ["host", "hbm"])
async def test_a_get_from_the_middle_of_a_chain_promotes_without_reading_the_head(store, ram):
    keys = chain("a", 24)
    await prefilled(store, 16 * MIB, [keys])
    async with ram_and_flash(store, ram, 8) as cache:
        assert [(await get(cache, keys[20:])).by_tier for _ in range(2)] == [{"ssd": 4}, {ram: 4}]
        assert tier(cache, "ssd")["read_bytes"] == 4 * BLOCK
        await put(cache, chain("b", 8))
        assert (await get(cache, chain("b", 8))).by_tier == {ram: 8}


async def test_a_chain_that_has_filled_ram_keeps_its_head_there_as_it_grows(store):
    keys = chain("a", 12)
    async with ram_and_flash(store, "host", 4) as cache:
        for at in range(len(keys)):
            assert (await put(cache, keys[at : at + 1], prefix=keys[:at])).blocks == 1
            await cache.flush()
        assert (await get(cache, keys[:4])).by_tier == {"host": 4}


async def test_a_waiting_requests_reservation_of_blocks_without_their_head_gives_way(store):
    keys = chain("a", 8)
    await prefilled(store, 16 * MIB, [keys])
    async with ssd_cache(store, host={"capacity": 4 * BLOCK}, transfer={"prefetch_share": 0}) as cache:
        await get(cache, keys[4:])
        waiting = cache.request(keys)
        await put(cache, chain("b", 4))
        assert (await get(cache, chain("b", 4))).by_tier == {"host": 4}
        waiting.close()

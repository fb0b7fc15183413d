import asyncio
import random

import pytest

from tests.support.blocks import BLOCK, KIB, MIB, chain, get, open_cache, put, settled, ssd_cache, tier


async def test_a_reused_prefix_outlives_many_wraps_of_the_log(store):
    hot = chain("hot", 8)
    async with ssd_cache(store, 8 * MIB) as cache:
        await put(cache, hot)
        await get(cache, hot)
        for number in range(300):
            assert (await put(cache, chain(number, 8))).blocks == 8
        assert (await get(cache, hot)).blocks == 8
        assert cache.lookup(chain(5, 8)) == 0
    async with ssd_cache(store, None) as cache:
        assert (await get(cache, hot)).blocks == (await get(cache, chain(299, 8))).blocks == 8


async def test_reclaim_moves_live_blocks_out_of_a_segment(store):
    async with ssd_cache(store, 8 * MIB) as cache:
        for number in range(1200):
            await put(cache, chain(number, 1))
            if number % 6 == 0 and number < 600:  # so that every segment keeps a block that is wanted
                await get(cache, chain(number, 1))
        assert 0 < tier(cache, "ssd")["rewritten_bytes"] < tier(cache, "ssd")["written_bytes"]
    async with ssd_cache(store, None) as cache:
        assert [(await get(cache, chain(number, 1))).blocks for number in range(0, 600, 6)] == [1] * 100


async def test_a_stream_of_new_blocks_is_never_rewritten(store):
    async with ssd_cache(store, 8 * MIB) as cache:
        for number in range(200):
            await put(cache, chain(number, 8))
        assert tier(cache, "ssd")["rewritten_bytes"] == 0


async def test_a_block_may_span_many_segments(store):
    async with ssd_cache(store, 8 * MIB) as cache:
        for number in range(12):
            assert (await put(cache, chain(number, 1), 2 * MIB + 1)).blocks == 1
    async with ssd_cache(store, None) as cache:
        assert (await get(cache, chain(11, 1), 2 * MIB + 1)).blocks == 1


async def test_reopening_costs_no_space(store):
    for number in range(40):
        async with ssd_cache(store, MIB) as cache:
            await put(cache, chain(number, 1))
    async with ssd_cache(store, None) as cache:
        assert sum(cache.lookup(chain(number, 1)) for number in range(40)) == 40


@pytest.mark.parametrize("placement", ["lifetime", "none", "phase", "prompt", "worker"])
async def test_under_churn_no_block_is_stranded_or_wrong(store, placement):
    chains = {}

    async def client(cache, choose):
        for _ in range(80):
            family = int(choose.paretovariate(0.4))
            size = (700, BLOCK, 50 * KIB + 1)[family % 3]
            keys = chain(family, choose.randint(1, 10))
            chains[family] = chain(family, 10), size
            await get(cache, keys, size)
            await put(cache, keys, size, phase=choose.choice(["prefill", "decode"]))

    async with open_cache(ssd={"path": store, "capacity": 4 * MIB, "placement": placement}) as cache:
        await asyncio.gather(*(client(cache, random.Random(seed)) for seed in range(4)))
        await settled(cache)
        assert tier(cache, "ssd")["written_bytes"] > 8 * MIB
        for keys, _ in chains.values():
            held = [cache.lookup([key]) for key in keys]
            assert held == sorted(held, reverse=True)
        assert tier(cache, "ssd")["damaged"] == 0
        before = {family: cache.lookup(keys) for family, (keys, _) in chains.items()}
    async with ssd_cache(store, None) as cache:
        for family, (keys, size) in chains.items():
            assert (await get(cache, keys, size)).blocks >= before[family]


@pytest.mark.parametrize(("placement", "segments"), [("none", 1), ("phase", 2), ("prompt", 3)])
async def test_each_stream_fills_a_segment_of_its_own(store, monkeypatch, placement, segments):
    monkeypatch.setattr("kvtier.tiers.ssd.log.streams.IDLE_S", 3600)
    async with open_cache(ssd={"path": store, "capacity": 16 * MIB, "placement": placement}) as cache:
        for number, phase in enumerate(["prefill", "decode", "prefill"]):
            await put(cache, chain(number, 1), phase=phase, prompt_id=number)
        assert tier(cache, "ssd")["leased_segments"] == segments


async def test_the_idle_timer_never_takes_a_segment_from_a_writer_who_waits_for_it(store, monkeypatch):
    monkeypatch.setattr("kvtier.tiers.ssd.log.streams.IDLE_S", 0)
    async with ssd_cache(store, 8 * MIB) as cache:
        assert [(await put(cache, chain(number, 8))).blocks for number in range(5)] == [8] * 5

"""Load or recompute, and asking why a prefix missed."""

import asyncio

import pytest

from kvtier.index import history
from kvtier.policy.recompute import Prefill
from tests.support.blocks import BLOCK, MIB, chain, empties, get, open_cache, payload, prefilled, put, ssd_cache, tier
from tests.support.fake_time import on_fake_time

KEYS, PROBE = chain("a", 64), chain("probe", 64)  # 1 MiB and 16,384 tokens each


async def report(cache, seconds):
    async with cache.request(chain("computed", 64)) as request:
        request.report_prefill(64 * 256, seconds)


@pytest.mark.parametrize(
    ("recompute_s", "declined"), [(None, False), (5.0, False), (0.2, True)], ids=["no-reports", "slow-gpu", "fast-gpu"]
)
@on_fake_time
async def test_a_get_declines_what_is_slower_to_load_and_says_why(fake, store, recompute_s, declined):
    await prefilled(store, 16 * MIB, [KEYS, PROBE])
    async with ssd_cache(store, None, host={"capacity": 4 * MIB}) as cache:
        await get(cache, KEYS[:16])
        fake.drive.bytes_per_s = MIB
        await asyncio.sleep(60)
        await get(cache, PROBE)
        if recompute_s:
            await report(cache, recompute_s)
        hit, why = await get(cache, KEYS), await cache.explain(KEYS)
        if declined:
            assert (hit.by_tier, hit.reason, len(hit.each)) == ({"host": 16}, "slower_than_recompute", 64)
            assert (why.tokens, why.cause, why.tier) == (16 * 256, "declined", "ssd")
            assert "would have taken 0.75 s, and recomputing 0.15 s" in why.detail
            assert cache.stats()["get"]["declined_blocks"] == 48
        else:
            assert (hit.blocks, why.cause) == (64, None)


@on_fake_time
async def test_a_queue_can_tip_the_choice_and_another_models_reports_cannot(fake, store):
    rivals = [chain(number, 256) for number in range(3)]
    await prefilled(store, 64 * MIB, [KEYS, *rivals])
    async with ssd_cache(store, None, transfer={"ssd_read_rate": "1MiB/s", "timeout": "1h"}) as cache:
        await report(cache.namespace("a faster model"), 0.001)
        assert (await get(cache, KEYS)).blocks == 64
        running = asyncio.gather(*(get(cache, keys) for keys in rivals))
        await asyncio.sleep(0.1)
        await report(cache, 2.0)
        assert (await get(cache, KEYS)).reason == "slower_than_recompute"
        await running
        assert (await get(cache, KEYS)).blocks == 64
        assert (await cache.explain(KEYS)).cause is None


@on_fake_time
async def test_a_drive_that_was_slow_is_tried_again(fake, store):
    await prefilled(store, 16 * MIB, [KEYS])
    async with ssd_cache(store, None) as cache:
        await report(cache, 0.2)
        fake.drive.bytes_per_s = MIB
        assert [(await get(cache, KEYS)).blocks for _ in range(2)] == [64, 0]
        fake.drive.bytes_per_s = 1000 * MIB
        await asyncio.sleep(31)
        assert [(await get(cache, KEYS)).blocks for _ in range(2)] == [64, 64]


def test_reports_of_short_prompts_do_not_make_deep_tokens_look_cheap():
    prefill = Prefill()
    prefill.report(0, 1000, 0.1)
    assert prefill.estimate_s(0, 500) == pytest.approx(0.05)
    assert prefill.estimate_s(100_000, 101_000) > 5
    prefill.report(100_000, 101_000, 1.0)
    assert prefill.estimate_s(100_000, 101_000) == pytest.approx(1.0)


async def why(cache, keys):
    found = await cache.explain(keys)
    return found.tokens // 256, found.cause, found.tier


async def test_it_tells_never_stored_from_evicted():
    async with open_cache(hbm={"capacity": 4 * BLOCK, "device": "cpu"}, host={"capacity": 8 * BLOCK}) as cache:
        await put(cache, KEYS[:4])
        assert await why(cache, KEYS) == (4, "never_stored", None)
        assert await why(cache, KEYS[:4]) == (4, None, None)
        await put(cache, PROBE[:6])
        await cache.flush()
        assert await why(cache, KEYS) == (2, "evicted", "host")
        assert str(await cache.explain(KEYS)) == (
            "The chunk at token 512 was evicted from hbm to make room, and was evicted from host to make room."
        )
        cache.done(PROBE[:6])
        await put(cache, KEYS[:4])
        assert "conversation was over" in (await cache.explain(PROBE)).detail


async def test_it_tells_what_flash_did_not_admit_what_it_overwrote_and_what_was_damaged(store):
    async with ssd_cache(store, 4 * MIB, ssd={"min_prefix_tokens": 1024}, host={"capacity": 4 * BLOCK}) as cache:
        await put(cache, KEYS[:3])
        for number in range(100):
            await put(cache, chain(number, 4))
        await cache.flush()
        assert await why(cache, KEYS) == (0, "not_admitted", "ssd")
        assert "ssd.min_prefix_tokens" in (await cache.explain(KEYS)).detail
        assert await why(cache, chain(0, 4)) == (0, "evicted", "ssd")
        with (store / "kvtier.store").open("r+b") as file:
            file.seek(file.read().index(payload(chain(95, 4)[2])) + 5000)
            file.write(b"damage")
        assert (await get(cache, chain(95, 4))).reason == "damaged"
        assert await why(cache, chain(95, 4)) == (2, "damaged", "ssd")


@on_fake_time
async def test_it_tells_of_a_deadline(fake, store):
    await prefilled(store, 16 * MIB, [KEYS])
    async with ssd_cache(store, None, transfer={"ssd_read_rate": "1MiB/s"}) as cache:
        hit = await cache.get(KEYS, empties(64), timeout=0.6)
        assert await why(cache, KEYS) == (hit.blocks, "timeout", "ssd")


async def test_history_is_bounded_and_says_when_it_has_forgotten(monkeypatch):
    monkeypatch.setattr(history, "_MAX_ENTRIES", 10)
    async with open_cache(host={"capacity": 4 * BLOCK}) as cache:
        for number in range(6):
            await put(cache, chain(number, 4))
        assert [(await why(cache, chain(number, 4)))[1] for number in (1, 3, 4)] == [
            "never_stored",
            "evicted",
            "evicted",
        ]
        assert "long ago" in (await cache.explain(chain(1, 4))).detail
        assert tier(cache, "host")["evictions"]["capacity"] == 20


@pytest.mark.parametrize(("names", "loaded"), [("abcdef", 3), ("aaaaaa", 6)], ids=["rivals", "shared"])
@on_fake_time
async def test_gets_that_start_together_know_of_each_other(fake, store, names, loaded):
    await prefilled(store, 16 * MIB, [chain(name, 64) for name in names])
    async with ssd_cache(store, None, transfer={"ssd_read_rate": "1MiB/s"}) as cache:
        await report(cache, 3.0)
        hits = await asyncio.gather(*(get(cache, chain(name, 64)) for name in names))
        assert [hit.blocks for hit in hits] == [64] * loaded + [0] * (6 - loaded)


@on_fake_time
async def test_another_tenants_many_loads_count_as_one_rival(fake, store):
    await prefilled(store, 16 * MIB, [chain(number, 64) for number in range(6)])
    async with ssd_cache(store, None, transfer={"ssd_read_rate": "1MiB/s"}) as cache:
        await put(cache, KEYS, tenant="quiet")
        running = asyncio.gather(*(get(cache, chain(number, 64)) for number in range(6)))
        await asyncio.sleep(0.1)
        await report(cache, 2.5)
        assert (await get(cache, KEYS, tenant="quiet")).blocks == 64
        await running


@on_fake_time
async def test_weighing_a_load_does_not_let_a_hung_drive_cost_hits_in_ram(fake, store):
    async with ssd_cache(store, host={"capacity": MIB}) as cache:
        await put(cache, KEYS[:4])
        await report(cache, 100)
        await prefilled(store, None, [PROBE])
        fake.drive.hung = True
        assert (await get(cache, KEYS)).by_tier == {"host": 4}
        fake.drive.release()

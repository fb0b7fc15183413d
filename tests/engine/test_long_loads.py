"""By default no request waits or is refused. Only long loads take turns."""

import asyncio

import pytest

from tests.support.blocks import BLOCK, MIB, chain, empties, held_resources, open_cache, prefilled, put, ssd_cache
from tests.support.fake_time import on_fake_time

LONG = [chain(number, 64) for number in range(6)]  # a second each at this rate
SLOW = {"chunk_tokens": 1, "long_context": {"threshold_tokens": 16}, "transfer": {"ssd_read_rate": 64 * BLOCK}}


async def load(fake, cache, keys, **options):
    async with cache.request(keys) as request:
        return await fake.timed(request.get(empties(len(keys)), **options))


@on_fake_time
async def test_by_default_any_number_of_long_requests_decode_at_once(fake):
    async with open_cache(host={"capacity": MIB}) as cache:
        requests = [cache.request(chain(number, 160)) for number in range(8)]
        assert all(request.ready and request.extend([b"decoded"]) for request in requests)


@on_fake_time
async def test_long_loads_run_two_at_a_time_and_short_ones_do_not_wait_for_them(fake, store):
    await prefilled(store, 32 * MIB, [*LONG, short := chain("short", 2)])
    async with ssd_cache(store, None, **SLOW) as cache:
        loads = asyncio.gather(*(load(fake, cache, keys) for keys in LONG))
        await asyncio.sleep(0.5)
        assert cache.stats()["requests"]["long_loads"] == {"limit": 2, "running": 2, "queued": 4}
        for keys in (short, short + chain("never stored", 64)):
            hit, took_s = await load(fake, cache, keys)
            assert (hit.blocks, took_s < 0.3) == (2, True)
        hits, times_s = zip(*await loads, strict=True)
        assert [hit.blocks for hit in hits] == [64] * 6
        assert sorted(times_s) == pytest.approx([2, 2, 4, 4, 6, 6], abs=0.4)
        assert not held_resources(cache)


@on_fake_time
async def test_a_load_that_gets_no_turn_ends_by_its_deadline_and_a_hit_in_ram_needs_none(fake, store):
    await prefilled(store, 32 * MIB, LONG)
    async with ssd_cache(
        store, None, host={"capacity": 16 * MIB}, **SLOW | {"transfer": {"prefetch_share": 0}}
    ) as cache:
        await put(cache, in_ram := chain("in RAM", 64))
        await cache.flush()
        fake.drive.hung = True
        stuck = asyncio.gather(*(load(fake, cache, keys, timeout=3) for keys in LONG[:2]))
        await asyncio.sleep(0.1)
        hit, took_s = await load(fake, cache, LONG[2], timeout=1)
        assert (hit.reason, took_s) == ("timeout", pytest.approx(1))
        assert (await load(fake, cache, in_ram, timeout=0.1))[0].by_tier == {"host": 64}
        await stuck
        fake.drive.release()
        assert cache.stats()["requests"]["long_loads"] == {"limit": 2, "running": 0, "queued": 0}


@on_fake_time
async def test_by_default_no_overload_level_holds_a_request_back(fake, store):
    await prefilled(store, 32 * MIB, LONG)
    async with ssd_cache(store, None, overload={"enter_after": 1, "recover_after": 1}, **SLOW) as cache:
        loads = asyncio.gather(*(load(fake, cache, keys) for keys in LONG))
        await asyncio.sleep(4.8)
        assert (cache.stats()["overload"]["level"], cache.stats()["requests"]["long_loads"]["limit"]) == (3, 1)
        requests = [cache.request(chain(("new", number), 1 + number)) for number in range(40)]
        assert all(request.ready for request in requests)
        assert [hit.blocks for hit, _ in await loads] == [64] * 6
        await asyncio.sleep(5)
        assert cache.stats()["requests"]["long_loads"]["limit"] == 2

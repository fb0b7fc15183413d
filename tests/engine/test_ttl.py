import asyncio

import pytest

from kvtier.runtime import clock
from tests.support.blocks import MIB, chain, get, on_disk, open_cache, put, ssd_cache, tier
from tests.support.fake_time import on_fake_time

A = chain("a", 4)
HOST = {"capacity": MIB}
TTL = {"ttl": "100s"}


async def held(cache):
    return (await get(cache, A)).blocks


async def leave_blocks(store, **ssd):
    async with ssd_cache(store, ssd=ssd) as cache:
        await put(cache, A)


def reboot(monkeypatch):
    monkeypatch.setattr(clock, "boot_id", lambda: b"another boot id.")


@pytest.mark.parametrize("host", [None, HOST])
@on_fake_time
async def test_no_tier_serves_a_block_past_its_life_however_it_is_used(fake, store, host):
    async with ssd_cache(store, ssd=TTL, host=host) as cache:
        await put(cache, A)
        for _ in range(9):
            await asyncio.sleep(10)
            assert (await put(cache, A)).blocks == await held(cache) == 4
        fake.now_s += 10.001  # no timer has had a turn
        assert cache.lookup(A) == await held(cache) == 0
        assert (await cache.explain(A)).cause == "expired"
        assert tier(cache, "ssd")["evictions"]["expired"] == 4
        assert (await put(cache, A)).blocks == await held(cache) == 4


@pytest.mark.parametrize("name", ["host", "hbm"])
@on_fake_time
async def test_a_ram_tier_has_a_ttl_of_its_own(fake, name):
    async with open_cache(**{name: HOST | TTL | ({"device": "cpu"} if name == "hbm" else {})}) as cache:
        await put(cache, A)
        await asyncio.sleep(90)
        assert await held(cache) == 4
        await asyncio.sleep(10)
        assert tier(cache, name)["used_bytes"] == await held(cache) == 0


@on_fake_time
async def test_a_copy_leaves_ram_at_its_ttl_and_the_block_stays_below(fake, store):
    async with ssd_cache(store, host=HOST | TTL) as cache:
        await put(cache, A)
        await asyncio.sleep(101)
        assert [(await get(cache, A)).by_tier for _ in range(2)] == [{"ssd": 4}, {"host": 4}]


@pytest.mark.parametrize(("writer", "reader", "expected"), [(TTL, TTL, 0), (TTL, {}, 0), ({}, TTL, 0), ({}, {}, 4)])
@on_fake_time
async def test_after_a_restart_the_shorter_of_the_writers_and_the_readers_ttl_holds(
    fake, store, writer, reader, expected
):
    await leave_blocks(store, **writer)
    for wait_s, blocks in ((90, 4), (11, expected)):
        await asyncio.sleep(wait_s)
        async with ssd_cache(store, ssd=reader) as cache:
            assert await held(cache) == blocks


@pytest.mark.parametrize("step_s", [-50, -86400])
@pytest.mark.parametrize("then", ["running", "restart", "reboot"])
@on_fake_time
async def test_a_clock_that_steps_back_lengthens_no_life(fake, store, monkeypatch, then, step_s):
    async with ssd_cache(store, ssd=TTL) as cache:
        await put(cache, A)
        await asyncio.sleep(60)
        fake.wall_offset_s += step_s
        await asyncio.sleep(30)
        assert await held(cache) == 4
        if then == "running":
            await asyncio.sleep(11)
            assert await held(cache) == 0
    if then == "reboot":
        reboot(monkeypatch)
    await asyncio.sleep(11)
    async with ssd_cache(store, ssd=TTL) as cache:
        assert await held(cache) == 0


@on_fake_time
async def test_a_clock_that_went_back_while_the_machine_was_off_ends_every_life(fake, store, monkeypatch):
    await leave_blocks(store, **TTL)
    reboot(monkeypatch)
    fake.wall_offset_s -= 3600
    async with ssd_cache(store, ssd=TTL) as cache:
        assert await held(cache) == 0
        await put(cache, A)
    async with ssd_cache(store, ssd=TTL) as cache:
        assert await held(cache) == 4


@on_fake_time
async def test_reclaim_moves_a_block_and_does_not_renew_it(fake, store):
    async with ssd_cache(store, 2 * MIB, ssd=TTL) as cache:
        for count in range(1, 5):  # each between blocks that will leave
            await put(cache, A[:count])
            await put(cache, chain(f"filler {count}", 3))
        await asyncio.sleep(50)
        for number in range(120):
            await put(cache, chain(number, 3))
            await get(cache, chain(number // 8 * 4, 1))
            assert await held(cache) == 4
        assert tier(cache, "ssd")["rewritten_bytes"]
    await asyncio.sleep(51)
    async with ssd_cache(store, None) as cache:
        assert (await held(cache), (await get(cache, chain(119, 3))).blocks) == (0, 3)


@pytest.mark.parametrize("erase", ["deallocate", "overwrite"])
@pytest.mark.parametrize("by", ["its writer", "a process without a ttl"])
@on_fake_time
async def test_an_idle_process_erases_expired_bytes_within_two_rounds(fake, store, by, erase):
    young = chain("young", 2)
    async with ssd_cache(store, ssd={"erase": erase}) as other, ssd_cache(store, ssd=TTL | {"erase": erase}) as writer:
        await put(writer, A)
        await asyncio.sleep(60)
        await put(writer, young)
        await (other if by == "its writer" else writer).close()
        await asyncio.sleep(35)
        assert on_disk(store, A) == 4
        await asyncio.sleep(25)
        assert (on_disk(store, A), on_disk(store, young)) == (0, 2)


@on_fake_time
async def test_what_expired_while_the_store_was_closed_is_erased_when_it_opens(fake, store):
    await leave_blocks(store, **TTL)
    await asyncio.sleep(1000)
    assert on_disk(store, A) == 4
    async with ssd_cache(store):
        await asyncio.sleep(1)
        assert on_disk(store, A) == 0

"""A flush is False only if something that a put reported as stored did not land."""

import asyncio
import itertools

import pytest

from kvtier.runtime.workers import Workers
from tests.support.blocks import MIB, chain, put, settled, ssd_cache, tier
from tests.support.fake_time import on_fake_time


@pytest.mark.parametrize("how", ["cancel", "timeout"])
@pytest.mark.parametrize("ram", [{}, {"host": {"capacity": 16 * MIB}}], ids=["flash", "host"])
@on_fake_time
async def test_a_put_that_is_cut_short_fails_no_flush_and_loses_no_other_puts_blocks(
    fake, tmpfs, monkeypatch, how, ram
):
    async with ssd_cache(tmpfs, 64 * MIB, **ram) as cache:
        monkeypatch.setattr(Workers, "_enqueue", lambda _, job: asyncio.get_running_loop().call_later(0.002, job))
        for number in itertools.count():
            keys, after_s = chain(number, 4), 0.0011 * number
            first = asyncio.create_task(put(cache, keys, MIB, timeout=after_s if how == "timeout" else None))
            asyncio.get_running_loop().call_later(after_s, first.cancel if how == "cancel" else int)
            await asyncio.sleep(0)
            assert (await put(cache, keys, MIB)).blocks == 4
            await asyncio.wait([first])
            assert await cache.flush()
            assert tier(cache, "ssd")["blocks"] == 4 * (number + 1)
            await settled(cache)
            if not first.cancelled() and first.result().reason is None:
                break
    assert number > 1


async def test_blocks_that_a_put_says_it_did_not_store_fail_no_flush(tmpfs):
    async with ssd_cache(tmpfs, MIB) as cache:
        stored = await put(cache, chain("longer than the store", 100))
        assert stored.reason == "full" and tier(cache, "ssd")["dropped_writes"]["full"] == 100 - stored.blocks
        assert await cache.flush()


async def test_control_blocks_that_only_ram_took_fail_one_flush(tmpfs):
    async with ssd_cache(tmpfs, MIB, host={"capacity": 4 * MIB}) as cache:
        assert (await put(cache, chain("longer than the store", 100))).blocks == 100
        assert [await cache.flush(), await cache.flush()] == [False, True]

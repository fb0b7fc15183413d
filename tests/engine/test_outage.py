import asyncio
import errno

import pytest

from kvtier.io import health
from tests.support.blocks import MIB, chain, get, prefilled, put, ssd_cache, tier
from tests.support.drives import Faults
from tests.support.fake_time import on_fake_time

OLD, NEW = chain("old", 12), chain("new", 4)
SETTINGS = {"host": {"capacity": MIB}, "transfer": {"timeout": 2}}


def service(cache):
    return tier(cache, "ssd")["in_service"], tier(cache, "ssd")["outages"]


@on_fake_time
async def test_a_drive_that_hangs_is_taken_out_and_put_back_with_its_blocks(fake, store):
    await prefilled(store, 16 * MIB, [OLD])
    async with ssd_cache(store, **SETTINGS) as cache:
        fake.drive.hung = True
        assert (await get(cache, OLD)).reason == "timeout"
        await asyncio.sleep(1)
        assert service(cache) == (False, 1)

        began_s = fake.now_s
        assert cache.lookup(OLD) == (await get(cache, OLD)).blocks == 0
        assert (await cache.explain(OLD)).cause == "out_of_service"
        for number in range(40):  # several times what RAM holds
            assert (await put(cache, chain(number, 4))).blocks == (await get(cache, chain(number, 4))).blocks == 4
        assert not await cache.flush()
        assert fake.now_s == pytest.approx(began_s, abs=0.01)
        assert tier(cache, "ssd")["dropped_writes"]["out_of_service"] == 160

        await asyncio.sleep(300)
        assert service(cache) == (False, 1)
        fake.drive.release()
        await asyncio.sleep(31)
        assert service(cache) == (True, 1)
        assert (await get(cache, OLD)).blocks == 12


@pytest.mark.parametrize("kind", ["read", "write", "sync"])
@on_fake_time
async def test_a_drive_that_keeps_failing_is_left_alone_but_for_probes(fake, store, monkeypatch, kind):
    await prefilled(store, 16 * MIB, [chain(number, 1) for number in range(health.MAX_FAILURES)] + [OLD])
    faults = Faults(monkeypatch)
    async with ssd_cache(store, **SETTINGS) as cache:
        faults.errno = {kind: errno.EIO}
        for number in range(health.MAX_FAILURES):
            await get(cache, chain(number, 1))
            await put(cache, chain(f"more {number}", 1))
            await cache.flush()
        assert service(cache) == (False, 1)
        faults.issued.clear()
        for _ in range(100):
            assert (await put(cache, NEW)).blocks == (await get(cache, NEW)).blocks == 4
            await asyncio.sleep(1)
        assert 0 < sum(own == kind for own, _ in faults.issued) < 10

        faults.errno = {}
        await asyncio.sleep(31)
        await cache.flush()
        await put(cache, NEW)
        assert await cache.flush()
    async with ssd_cache(store) as cache:
        assert ((await get(cache, OLD)).blocks, (await get(cache, NEW)).blocks) == (12, 4)


@on_fake_time
async def test_a_full_drive_and_a_slow_one_stay_in_service(fake, store, monkeypatch):
    faults = Faults(monkeypatch)
    async with ssd_cache(store, **SETTINGS) as cache:
        fake.drive.bytes_per_s = MIB
        await put(cache, OLD)
        assert await cache.flush()
        faults.errno = {"write": errno.ENOSPC}
        for number in range(3 * health.MAX_FAILURES):
            await put(cache, chain(number, 1))
            assert not await cache.flush()
        assert service(cache) == (True, 0)
        assert (await get(cache, OLD)).blocks == 12


@on_fake_time
async def test_a_drive_that_missed_a_purge_takes_blocks_as_soon_as_it_is_back(fake, store, monkeypatch):
    faults = Faults(monkeypatch)
    async with ssd_cache(store, 16 * MIB, **SETTINGS) as cache, ssd_cache(store, 16 * MIB) as other:
        faults.errno = {"sync": errno.EIO}
        for _ in range(health.MAX_FAILURES):
            await cache.flush()
        assert service(cache) == (False, 1)
        faults.errno = {}
        await other.purge(tenant="acme")
        await asyncio.sleep(0.5)
        await get(cache, OLD)  # which cannot read the new rule
        while not service(cache)[0]:
            await asyncio.sleep(0.01)
        await cache.flush()
        await put(cache, NEW)
        assert await cache.flush()

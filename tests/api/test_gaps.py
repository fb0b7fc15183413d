"""Blocks that are put behind a gap belong to their whole chain for purges, and hang under no block."""

import asyncio

import pytest

from kvtier.tiers.ssd.admin.verify import verify_store
from tests.support.blocks import BLOCK, MIB, chain, get, on_disk, open_cache, put, ssd_cache, tier, until
from tests.support.drives import Faults
from tests.tiers.shared.fleet import node

KEYS, OTHER = chain("a", 8), chain("b", 4)
HOST = {"capacity": MIB}
PURGES = pytest.mark.parametrize(("start", "left"), [(0, 0), (1, 0), (3, 0), (5, 2)])


async def put_behind_gap(cache):
    assert (await put(cache, KEYS[3:6], prefix=KEYS[:3], allow_gap=True)).blocks == 3
    assert (await put(cache, KEYS[6:], prefix=KEYS[:6], allow_gap=True)).blocks == 2


@PURGES
@pytest.mark.parametrize("purger", ["the same process", "another process", "after a restart"])
async def test_a_purge_of_the_prefix_reaches_them(store, purger, start, left):
    async with ssd_cache(store, host=HOST) as cache, ssd_cache(store) as other:
        await put_behind_gap(cache)
        await cache.flush()
        if purger != "after a restart":
            await (other if purger == "another process" else cache).purge(prefix=KEYS[: start + 1], start=start)
            assert await cache.find(KEYS[3:]) == tier(cache, "host")["blocks"] == left
    async with ssd_cache(store) as cache:
        if purger == "after a restart":
            await cache.purge(prefix=KEYS[: start + 1], start=start)
        assert (await get(cache, KEYS[3:])).blocks == on_disk(store, KEYS) == left


@PURGES
@pytest.mark.valkey
async def test_a_purge_by_another_node_deletes_them_from_the_server(valkey, start, left):
    async with node(valkey) as cache:
        await put_behind_gap(cache)
        await cache.flush()
    async with node(valkey) as cache:
        await cache.purge(prefix=KEYS[: start + 1], start=start)
        assert (await get(cache, KEYS[3:])).blocks == len(valkey.heads()) == left


@pytest.mark.parametrize("start", [0, 1, 5])
async def test_a_purge_stops_a_put_that_is_writing_them(store, monkeypatch, start):
    faults = Faults(monkeypatch)
    async with ssd_cache(store) as cache:
        await put(cache, OTHER)
        faults.hung = {"write"}
        putting = asyncio.create_task(put(cache, KEYS[3:], prefix=KEYS[:3], allow_gap=True))
        await until(lambda: faults.waiting)
        faults.hung = set()
        purging = asyncio.create_task(cache.purge(prefix=KEYS[: start + 1], start=start))
        assert (await putting).reason == "purged"
        faults.release()
        await purging
        assert on_disk(store, KEYS[5:]) == 0


async def test_reclaim_keeps_them_and_the_store_verifies(store):
    async with ssd_cache(store, 2 * MIB) as cache:
        await put_behind_gap(cache)
        for number in range(6 * MIB // BLOCK):
            await put(cache, chain(number, 1))
            assert (await get(cache, KEYS[3:])).blocks == 5
    assert (await asyncio.to_thread(verify_store, store))["ok"]
    async with ssd_cache(store, 2 * MIB) as cache:
        assert (await get(cache, KEYS[3:])).blocks == 5
        await cache.purge(prefix=KEYS[:1])
        assert on_disk(store, KEYS) == 0


async def test_events_and_discards_agree_that_the_first_has_no_parent():
    async with open_cache() as cache:
        cache.subscribe((events := []).append)
        await put(cache, KEYS[3:], prefix=KEYS[:3], allow_gap=True)
        await put(cache, KEYS[:3])
        await asyncio.sleep(0)
        assert [(event.parent, event.keys) for event in events] == [(None, KEYS[3:]), (None, KEYS[:3])]
        await cache.discard(KEYS[:1])
        assert cache.lookup(KEYS[3:]) == 5


async def test_events_and_discards_agree_on_a_copy_that_has_its_parent(store):
    async with ssd_cache(store, ssd={"admit_decode": False}, host=HOST) as cache:
        cache.subscribe((events := []).append)
        await put(cache, KEYS[3:], prefix=KEYS[:3], allow_gap=True, phase="decode")
        await put(cache, KEYS[:3])
        await cache.flush()
        await put(cache, KEYS)
        await cache.flush()
        assert (events[-1].tier, events[-1].parent, events[-1].keys) == ("ssd", KEYS[2], KEYS[3:])
        await cache.discard(KEYS[:1])
        assert await cache.sizes(KEYS) == [None] * 8

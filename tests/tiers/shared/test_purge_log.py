"""The fleet's purge log: what a purge takes from the server, and what happens when the log is lost or grows long."""

import asyncio

import pytest

from kvtier.tiers.shared.purge import log, window
from tests.engine.test_purge_scope import CHAT, FORK, ONE, OTHER, SIBLING, counts
from tests.support.blocks import chain, get, on_disk, open_tier, ssd_cache, tier, until
from tests.support.valkey import Cluster, Proxy, Valkey
from tests.tiers.shared.fleet import in_service, node, publish, shared_by
from tests.tiers.shared.test_retention import KEYS, OTHERS, on_server

pytestmark = pytest.mark.valkey


async def test_a_purge_spares_a_tenant_whose_digest_starts_alike(valkey):
    await publish(valkey, KEYS, tenant=ONE)
    await publish(valkey, OTHERS, tenant=OTHER)
    async with node(valkey) as cache:
        await cache.purge(tenant=ONE)
        assert await counts(cache, KEYS, tenant=ONE) + await counts(cache, OTHERS, tenant=OTHER) == [0, 8]
    assert (on_server(valkey, KEYS), on_server(valkey, OTHERS)) == (0, 8)


async def test_a_purge_from_a_start_takes_one_conversation_from_the_server_and_every_node(valkey, store):
    async with node(valkey, store) as other, node(valkey) as purger:
        for keys in FORK, SIBLING:
            await shared_by(other, keys)
        await purger.purge(prefix=CHAT[:3], start=2)
        assert (on_server(valkey, FORK[2:]), on_server(valkey, SIBLING)) == (0, 5)
        await until(lambda: not on_disk(store, FORK[2:]))
        assert (await get(other, SIBLING)).by_tier == {"host": 5}
    async with node(valkey) as fresh:
        assert await counts(fresh, SIBLING[3:], FORK, SIBLING) == [2, 2, 5]


async def test_a_branch_that_comes_back_to_the_server_is_not_served_behind_a_new_first_block(valkey):
    await publish(valkey, FORK)
    saved = [part for name in valkey.heads() + valkey.pieces() for part in (name, valkey("GET", name))]
    async with node(valkey) as cache:
        await cache.purge(prefix=CHAT, start=2)
        valkey("MSET", *saved)
        await shared_by(cache, FORK[:3])
    async with node(valkey) as fresh:
        assert await counts(fresh, FORK) == [3]


@pytest.mark.parametrize("is_running", [True, False])
async def test_what_was_purged_from_a_store_alone_is_not_fetched_back(valkey, store, is_running):
    async with node(valkey, store) as cache:
        await shared_by(cache, KEYS, tenant="acme")
        await publish(valkey, OTHERS)
        if not is_running:
            await cache.close()
        async with ssd_cache(store, None) as alone:
            await alone.purge(tenant="acme")
        async with cache if is_running else node(valkey, store) as user:
            assert await counts(user, KEYS, tenant="acme") + await counts(user, OTHERS) == [0, 8]
    async with node(valkey) as elsewhere:
        assert await counts(elsewhere, KEYS, tenant="acme") == [8]


@pytest.mark.parametrize("keeps_its_log", [True, False])
async def test_a_node_that_was_off_serves_nothing_old_if_a_purge_may_have_been_lost(tmp_path, store, keeps_its_log):
    with Valkey(tmp_path / "valkey", appendonly="yes" if keeps_its_log else "no", appendfsync="always") as valkey:
        async with node(valkey, store) as off:
            await shared_by(off, KEYS, tenant="acme")
            await shared_by(off, OTHERS)
        async with node(valkey) as purger:
            await purger.purge(tenant="acme")
        valkey.kill()
        valkey.start()
        async with node(valkey, store) as back:
            assert (back.lookup(KEYS, tenant="acme"), back.lookup(OTHERS)) == (0, 8 * keeps_its_log)
            await until(lambda: not on_disk(store, KEYS))
            await shared_by(back, later := chain("later", 2))
        async with node(valkey, store) as again:
            assert (await get(again, later)).by_tier == {"ssd": 2}


async def test_nor_does_one_that_was_cut_off_while_it_ran(valkey):
    async with node(valkey, shared={"timeout": 0.3}) as cache:
        await shared_by(cache, KEYS)
        with valkey.hung():
            await in_service(cache, False)
            assert (await get(cache, KEYS)).by_tier == {"host": 8}
            valkey.kill()
        valkey.start()
        await in_service(cache)
        assert (await get(cache, KEYS)).blocks == 0


async def test_an_outage_or_a_restart_that_a_node_saw_costs_it_no_local_hit(valkey):
    async with node(valkey, shared={"timeout": 0.3}) as cache:
        await shared_by(cache, KEYS)
        with valkey.hung():
            await in_service(cache, False)
        await in_service(cache)
        valkey.kill()
        await cache.find(OTHERS)
        valkey.start()
        await in_service(cache)
        assert (await get(cache, KEYS)).by_tier == {"host": 8}


async def test_a_log_that_was_restored_once_is_restored_again(valkey, store):
    async with node(valkey, store) as off:
        await shared_by(off, KEYS, tenant="acme")
        await shared_by(off, OTHERS)
    async with node(valkey) as on:
        await on.purge(tenant="acme")
        for _ in range(2):
            valkey("FLUSHALL")
            await on.find(KEYS)
    async with node(valkey, store) as back:
        assert (back.lookup(KEYS, tenant="acme"), back.lookup(OTHERS)) == (0, 8)


@pytest.fixture
def short_log(monkeypatch):
    monkeypatch.setattr(window, "ENTRIES", 16)
    monkeypatch.setattr(log, "KEPT_ENTRIES", 64)
    monkeypatch.setattr(log, "KEPT_S", 0)


async def purge_many(cache, rounds, *followers):
    for number in range(rounds):
        await cache.purge(prefix=chain(("many", number), 10), chained=False)
        for tailer in followers:
            await tailer.find([b"absent"])


@pytest.mark.parametrize("is_cluster", [False, True])
async def test_neither_the_server_nor_a_node_keeps_every_purge_ever_made(tmp_path, short_log, is_cluster):
    with Cluster(tmp_path, replicas=False) if is_cluster else Valkey(tmp_path) as valkey:
        await publish(valkey, OTHERS)
        async with node(valkey) as purger, node(valkey) as other:
            await shared_by(other, KEYS)
            await purge_many(purger, 20, other)
            assert (await get(other, KEYS)).by_tier == {"host": 8}
            await purger.purge(prefix=KEYS)
            await until(lambda: not other.lookup(KEYS))
        async with node(valkey) as fresh:
            assert await counts(fresh, KEYS, OTHERS) == [0, 8]
            assert all(len(open_tier(cache, "shared").log.window.entries) < 64 for cache in (fresh, purger, other))
        if not is_cluster:
            assert valkey("LLEN", "kvtier:purges") <= 128


@pytest.mark.parametrize(("rounds", "kept"), [(4, 8), (20, 0)])
async def test_a_node_that_was_off_reads_back_as_far_as_the_server_keeps_the_log(
    valkey, store, short_log, rounds, kept
):
    async with node(valkey, store) as off:
        await shared_by(off, KEYS, tenant="acme")
        await shared_by(off, OTHERS)
    async with node(valkey) as purger:
        await purger.purge(tenant="acme")
        await purge_many(purger, rounds)
    async with node(valkey, store) as back:
        assert (back.lookup(KEYS, tenant="acme"), back.lookup(OTHERS)) == (0, kept)


async def test_a_purge_of_more_targets_than_a_node_keeps_deletes_them_all(valkey, short_log):
    async with node(valkey) as cache:
        await shared_by(cache, KEYS, chained=False)
        await cache.purge(prefix=KEYS + chain("many", 1200), chained=False)
    assert not valkey.pieces() and not valkey.heads()


async def test_purges_that_come_together_share_their_requests(valkey):
    async with node(valkey) as cache:
        await shared_by(cache, KEYS, tenant="199")
        before = tier(cache, "shared")["requests"]
        await asyncio.gather(*(cache.purge(tenant=str(number)) for number in range(200)))
        assert tier(cache, "shared")["requests"] - before < 40 and on_server(valkey, KEYS) == 0


async def test_a_process_that_hears_of_a_purge_late_spares_what_its_sibling_has_put_since(valkey, store):
    async with node(valkey, store) as quick, node(valkey, store) as late, node(valkey) as purger:
        late._engine._monitor.stop()  # so it reads the log only for a call
        await shared_by(late, OTHERS, tenant="acme")
        await purger.purge(tenant="acme")
        await shared_by(quick, KEYS, tenant="acme")
        assert await counts(late, OTHERS, KEYS, tenant="acme") == [0, 8]
    async with ssd_cache(store, None) as alone:
        assert await counts(alone, OTHERS, KEYS, tenant="acme") == [0, 8]


@pytest.mark.parametrize("is_told", [True, False])
async def test_a_purge_of_many_keys_keeps_a_node_from_fetching_no_others(valkey, store, monkeypatch, is_told):
    monkeypatch.setattr("kvtier.tiers.shared.purge_log._ANNOUNCE_TIMEOUT_S", 0)  # as with a slow server
    many = chain("many", 500)
    for keys in KEYS, many[:1]:
        await publish(valkey, keys)
    async with node(valkey, store) if is_told else ssd_cache(store, "32MiB") as purger:
        await purger.purge(prefix=many, chained=False)
    async with node(valkey, store) as cache:
        assert await counts(cache, KEYS, many[:1]) == [8, 0]


async def test_a_branch_that_was_purged_from_a_store_alone_is_not_fetched_from_its_middle(valkey, store):
    for keys in FORK, SIBLING:
        await publish(valkey, keys)
    async with ssd_cache(store, "32MiB") as alone:
        await alone.purge(prefix=CHAT, start=2)
    async with node(valkey, store) as cache:
        assert await counts(cache, FORK[4:], FORK, SIBLING) == [0, 2, 5]


@pytest.mark.parametrize("is_lost", [True, False])
async def test_a_store_knows_its_fleet_under_another_spelling_of_the_url(valkey, store, is_lost):
    async with node(valkey, store) as cache:
        await shared_by(cache, KEYS)
    if is_lost:
        valkey("FLUSHALL")
    async with Proxy(valkey) as proxy, node(proxy, store) as cache:
        assert cache.lookup(KEYS) == (0 if is_lost else 8)

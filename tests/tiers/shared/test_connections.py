"""Connections that close, nodes that announce no address, and clusters that have lost a primary."""

import asyncio
from types import SimpleNamespace

import pytest

from kvtier import KVTierError
from kvtier.tiers.shared import tier as shared_tier
from tests.support.blocks import KIB, chain, get, open_tier, put, settled, tier, until
from tests.support.valkey import Cluster, Proxy, wait_for
from tests.tiers.shared.fleet import in_service, node, publish, shared_by
from tests.tiers.shared.test_access import doctor

pytestmark = pytest.mark.valkey

KEYS, LATER = chain("a", 40), chain("b", 40)
LOG = "kvtier:purges"


@pytest.fixture
def primaries(tmp_path):
    """Not on 127.0.0.1, which a client that is given no host would try."""
    with Cluster(tmp_path, replicas=False, host="127.0.0.2", cluster_require_full_coverage="no") as started:
        yield started


async def hits(cache, keys, **options):
    return (await get(cache, keys, KIB, chained=False, **options)).blocks


async def primaries_down(cache, count):
    await until(lambda: tier(cache, "shared")["primaries_down"] == count)


def without_the_log(cluster):
    return [primary for primary in cluster.primaries if primary is not cluster.owner(LOG)]


async def test_idle_connections_that_a_cluster_closes_cost_nothing(primaries):
    def close_connections():
        for primary in primaries.nodes:
            primary("CLIENT", "KILL", "TYPE", "normal")

    async with node(primaries, host=0) as cache:
        await shared_by(cache, KEYS, KIB)
        for pause_s in 0, 0.05:  # before the loop has seen them close, and after
            close_connections()
            await asyncio.sleep(pause_s)
            assert await hits(cache, KEYS) == 40
            close_connections()
            await asyncio.sleep(pause_s)
            await shared_by(cache, chain(pause_s, 40), KIB)
        close_connections()
        await cache.purge(everything=True)
        assert tier(cache, "shared")["outages"] == 0


@pytest.mark.parametrize("command", [b"\r\nNX\r\n", b"RPUSHX", b"UNLINK"])
async def test_a_command_that_runs_twice_because_its_reply_was_lost_does_no_harm(valkey, command):
    async with Proxy(valkey) as proxy, node(proxy) as cache, node(valkey, host=0) as other:
        proxy.cut_after = command
        await shared_by(cache, KEYS, KIB, tenant="kept")
        await shared_by(cache, LATER, KIB, tenant="purged")
        await cache.purge(tenant="purged")
        assert proxy.cut_after is None and tier(cache, "shared")["outages"] == 0
        assert [await hits(other, KEYS, tenant="kept"), len(valkey.heads()), len(valkey.pieces())] == [40] * 3


async def test_nodes_that_announce_no_host_or_an_unknown_one_are_found_and_followed(primaries):
    for kind in "unknown-endpoint", "hostname":  # the second is "?", since none is set
        primaries.configure("cluster-preferred-endpoint-type", kind)
        async with node(primaries, host=0) as cache:
            await shared_by(cache, KEYS, KIB)
            source, target = without_the_log(primaries)
            moved, half_moved = source.pieces()[0], source.pieces()[-1]
            primaries.move(source("CLUSTER", "KEYSLOT", moved), source, target)
            slot = source("CLUSTER", "KEYSLOT", half_moved)
            target("CLUSTER", "SETSLOT", slot, "IMPORTING", source("CLUSTER", "MYID"))
            source("CLUSTER", "SETSLOT", slot, "MIGRATING", target("CLUSTER", "MYID"))
            source("MIGRATE", primaries.host, target.port, half_moved, 0, 5000)
            assert await hits(cache, KEYS) == 40
            await cache.purge(everything=True)
            assert tier(cache, "shared")["outages"] == 0 and not target.pieces()
            primaries.move(slot, source, target)


async def test_nodes_that_announce_host_names_are_found(tmp_path):
    names = {"cluster_preferred_endpoint_type": "hostname", "cluster_announce_hostname": "localhost"}
    with Cluster(tmp_path, replicas=False, **names) as cluster:
        await publish(cluster, KEYS, KIB)
        async with node(cluster) as cache:
            assert await hits(cache, KEYS) == 40


async def test_a_dead_primary_costs_only_its_own_slots_and_comes_back(primaries, caplog, tmp_path):
    await publish(primaries, KEYS, KIB)
    dead, alive = without_the_log(primaries)
    lost = len(dead.heads())
    async with node(primaries, host=0) as cache:
        dead.kill()
        assert await hits(cache, KEYS) == 40 - lost and f"{dead.port} is down" in caplog.text
        await asyncio.to_thread(wait_for, lambda: b"fail " in alive("CLUSTER", "NODES"))
        status, found = (await asyncio.to_thread(doctor, tmp_path, url=alive.url))["shared"]
        assert status == "warn" and f"{dead.port} are misses" in found
        async with node(primaries) as late:
            before = len(alive.heads())
            assert (await put(late, LATER, KIB)).blocks == 40 and not await late.flush()
            assert len(alive.heads()) > before and 0 < await hits(cache, LATER) < 40
            with pytest.raises(KVTierError, match=r"may still be on the server.*primary"):
                await late.purge(everything=True)
            assert not alive.pieces()
        dead.start()
        await primaries_down(cache, 0)
        await asyncio.to_thread(wait_for, primaries.is_whole)
        await primaries_down(cache, 0)
        await cache.flush()
        await shared_by(cache, chain("c", 40), KIB)
        assert tier(cache, "shared")["outages"] == 0
        await settled(cache)


async def test_a_hung_primary_is_waited_for_once_and_a_purge_erases_it_later(primaries):
    await publish(primaries, KEYS, KIB)
    hung, _ = without_the_log(primaries)
    lost = len(hung.heads())
    async with node(primaries, host=0, shared={"timeout": 1}) as cache:
        with hung.hung():
            assert await hits(cache, KEYS, timeout=60) == 40 - lost
            open_tier(cache, "shared").server._timeout_s = 600  # so that a second wait would miss the deadline
            assert await hits(cache, KEYS, timeout=10) == 40 - lost
            with pytest.raises(KVTierError, match="may still be on the server"):
                await cache.purge(everything=True)
        await primaries_down(cache, 0)
        assert await hits(cache, KEYS) == 0
        await until(lambda: not hung.pieces())
        assert tier(cache, "shared")["outages"] == 0


async def test_no_block_is_fetched_while_the_purge_log_cannot_be_read(primaries, monkeypatch):
    await publish(primaries, KEYS, KIB)
    log_primary, readable = primaries.owner(LOG), []
    async with node(primaries, host=0) as cache:
        for key in KEYS:  # the keeper's own blocks would hang a get by themselves
            log_primary("CONFIG", "RESETSTAT")
            assert await cache.find([key]) == 1
            readable += [key] * ("cmdstat_get" not in log_primary.info("INFO", "commandstats"))
        assert await hits(cache, readable) == len(readable) > 0
        monkeypatch.setattr(shared_tier, "_LOG_FRESH_S", 0)
        with log_primary.hung():
            assert await hits(cache, readable, timeout=0.3) == 0
        log_primary.kill()
        await in_service(cache, False)
        assert await hits(cache, KEYS) == 0


async def test_a_cluster_that_needs_every_slot_is_out_of_service_until_it_has_them(primaries):
    primaries.configure("cluster-require-full-coverage", "yes")
    async with node(primaries, host=0) as cache:
        await shared_by(cache, KEYS, KIB)
        with without_the_log(primaries)[0].hung():
            await in_service(cache, False)
        await asyncio.to_thread(wait_for, primaries.is_whole)
        await in_service(cache)
        await primaries_down(cache, 0)
        assert await hits(cache, KEYS) == 40


async def test_the_failover_of_a_primary_without_the_purge_log_is_no_outage(tmp_path):
    with Cluster(tmp_path, cluster_require_full_coverage="no") as cluster:
        dead = cluster.nodes[1]
        async with node(SimpleNamespace(url=dead.url), host=0) as cache:
            await shared_by(cache, KEYS, KIB)
            assert dead is not cluster.owner(LOG)
            dead("PUBLISH", "replicated", 1)
            assert dead("WAIT", 1, 9000) == 1
            dead.kill()
            assert 0 < await hits(cache, KEYS) < 40
            await primaries_down(cache, 0)
            assert await hits(cache, KEYS) == 40
            await cache.purge(everything=True)
            assert tier(cache, "shared")["outages"] == 0

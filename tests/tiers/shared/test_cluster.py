"""Three primaries with a replica each."""

import asyncio
import random
from contextlib import asynccontextmanager
from itertools import count

import pytest

from tests.support.blocks import KIB, chain, get, put, settled, tier
from tests.support.valkey import Cluster, wait_for
from tests.tiers.shared.fleet import in_service, node, shared_by

pytestmark = pytest.mark.valkey

SIZE = 600 * KIB  # three pieces
KEPT = [chain(f"kept {number}", 8) for number in range(4)]
LIMIT_S = 20  # for a call with a deadline of 5 s


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as started:
        yield started


@asynccontextmanager
async def under_load(writer, reader):
    """Every get checks its bytes, and every call must end. Yield a list of the blocks that gets have hit."""
    hits, recent, choose, running = [], list(KEPT), random.Random(1), True

    async def write():
        for number in count():
            await asyncio.wait_for(put(writer, keys := chain(number, 2), SIZE, timeout=5), LIMIT_S)
            recent[len(KEPT) :] = [*recent[len(KEPT) :][-3:], keys]
            await asyncio.sleep(0.1)
            if not running:
                return

    async def read():
        while running:
            hits.append((await asyncio.wait_for(get(reader, choose.choice(recent), SIZE, timeout=5), LIMIT_S)).blocks)
            await asyncio.sleep(0.01)

    async with asyncio.TaskGroup() as load:
        for work in write(), read(), read():
            load.create_task(work)
        yield hits
        running = False


async def all_kept_hit(cache):
    async with asyncio.timeout(60):
        while [(await get(cache, keys, SIZE)).blocks for keys in KEPT] != [8] * len(KEPT):
            await asyncio.sleep(0.05)


async def test_a_killed_primary_and_moving_slots_give_no_wrong_byte_and_no_hang(cluster):
    async with node(cluster, shared={"timeout": 3}) as writer, node(cluster, host=0, shared={"timeout": 3}) as reader:
        for keys in KEPT:
            await shared_by(writer, keys, SIZE)
        assert tier(reader, "shared")["cluster"] and all(primary.heads() for primary in cluster.primaries)
        for primary in cluster.primaries:
            primary("PUBLISH", "replicated", 1)
            assert primary("WAIT", 1, 9000) == 1
        source, target = cluster.primaries[:2]
        slots = [source("CLUSTER", "KEYSLOT", name) for name in source.heads()]
        async with under_load(writer, reader) as hits:
            for slot in slots:
                await asyncio.to_thread(cluster.move, slot, source, target)
            await all_kept_hit(reader)
            assert sum(hits) and "errorstat_MOVED" in source.info("INFO", "errorstats")

            cluster.owner("kvtier:purges").kill()
            await in_service(reader, False)
            await asyncio.to_thread(wait_for, cluster.is_whole, 60)
            await all_kept_hit(reader)
        await in_service(writer)
        await writer.flush()
        await shared_by(writer, later := chain("later", 8), SIZE)
        assert (await get(reader, later, SIZE)).blocks == 8
        await asyncio.gather(settled(writer), settled(reader))
        assert not tier(reader, "shared")["damaged"]

        await reader.purge(everything=True)
        assert not any(primary.pieces() for primary in cluster.primaries)


async def test_a_cluster_is_found_though_its_first_seed_is_down_and_half_moved_slots_are_purged(cluster):
    cluster.url = f"valkey://127.0.0.1:{cluster.nodes[-1].port},127.0.0.1:{cluster.nodes[0].port}"
    cluster.nodes[-1].kill()
    async with node(cluster, host=0) as cache:
        await shared_by(cache, KEPT[0], SIZE)
        source = max(cluster.primaries, key=lambda primary: len(primary.heads()))
        target = next(primary for primary in cluster.primaries if primary is not source)
        slot = source("CLUSTER", "KEYSLOT", name := source.pieces()[0])
        target("CLUSTER", "SETSLOT", slot, "IMPORTING", source("CLUSTER", "MYID"))
        source("CLUSTER", "SETSLOT", slot, "MIGRATING", target("CLUSTER", "MYID"))
        source("MIGRATE", "127.0.0.1", target.port, name, 0, 5000)
        await asyncio.gather(*(cache.find(chain(number, 30)) for number in range(8)))  # several connections to each
        assert (await get(cache, KEPT[0], SIZE)).blocks == 8
        await cache.purge(everything=True)
        assert not any(primary.pieces() for primary in cluster.primaries)


async def test_a_graceful_failover_is_followed_in_a_few_round_trips(cluster):
    keys = chain("many", 300)
    async with node(cluster, host=0) as cache:
        await shared_by(cache, keys, KIB)
        old, new = cluster.nodes[0], cluster.nodes[3]
        new("CLUSTER", "FAILOVER")
        await asyncio.to_thread(wait_for, lambda: old("ROLE")[0] == b"slave" and cluster.is_whole())
        assert await cache.find(keys[:20]) == 20
        old.kill()
        assert await cache.find(keys) == 300
        await cache.purge(everything=True)
        assert tier(cache, "shared")["outages"] == 0 and not new.pieces()

"""What the planner assumes of Valkey, against a real server."""

import time
from statistics import fmean

import pytest
from pytest import approx

import kvtier
from kvtier.settings.units import KIB, MIB
from kvtier.tools.plan.valkey import DEFAULT_MAXCLIENTS, WHOLE_SHARE, stored_bytes
from tests.support.blocks import chain

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("block_bytes", [16 * KIB, 256 * KIB, 10 * MIB])
async def test_a_block_takes_the_memory_that_is_planned(valkey, block_bytes):
    keys, before = chain("planned", 128 * MIB // block_bytes), int(valkey.info("INFO")["used_memory"])
    async with kvtier.BlockCache("planned", kvtier.Settings(shared={"url": valkey.url, "timeout": "10s"})) as cache:
        assert (await cache.put(keys, [bytes(block_bytes)] * len(keys), timeout=60)).blocks == len(keys)
        await cache.flush()
    added = int(valkey.info("INFO")["used_memory"]) - before
    assert added / len(keys) == approx(stored_bytes(block_bytes), rel=0.01)
    assert int(valkey.info("INFO")["maxclients"]) == DEFAULT_MAXCLIENTS


@pytest.mark.parametrize(("samples", "expected"), [(5, WHOLE_SHARE), (10, 0.85)])
def test_a_full_server_keeps_the_planned_share_of_its_keys_in_whole_prefixes(valkey, samples, expected):
    """Small values stand for pieces. The server's clock counts seconds, so a key must stay for many."""
    valkey("CONFIG", "SET", "maxmemory", "20mb", "maxmemory-policy", "volatile-lru", "maxmemory-samples", samples)
    prefixes = [range(start, start + 1000) for start in range(0, 180_000, 1000)]
    began_s, shares = time.monotonic(), []
    for count, prefix in enumerate(prefixes, 1):
        pipeline = valkey.client.pipeline(transaction=False)
        for key in prefix:
            pipeline.set(key, bytes(200), ex=600)
        pipeline.execute()
        if count > 100 and count % 4 == 0:  # it is full. Eviction is random, so one look says little.
            whole = [keys for keys in prefixes[count - 100 : count] if valkey("EXISTS", *keys) == len(keys)]
            shares.append(sum(map(len, whole)) / valkey("DBSIZE"))
        time.sleep(max(0, began_s + 0.2 * count - time.monotonic()))
    assert fmean(shares) == approx(expected, abs=0.07)

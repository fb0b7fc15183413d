"""What one node puts, another hits."""

import ast
import asyncio

import pytest
import torch

import kvtier
from kvtier.integrations.prometheus import Collector
from kvtier.tiers.shared import lookup_cache
from kvtier.tiers.shared.format import PIECE_BYTES
from tests.support import manual, processes
from tests.support.blocks import (
    BLOCK,
    KIB,
    MIB,
    chain,
    empties,
    get,
    page_aligned,
    payloads,
    put,
    settled,
    ssd_cache,
    tier,
    until,
)
from tests.support.valkey import Valkey
from tests.tiers.shared.fleet import node, publish, shared_by

pytestmark = pytest.mark.valkey

KEYS = chain("a", 20)


async def test_another_process_hits_and_promotes_to_each_local_tier(valkey, tmp_path):
    code = """
        ssd = {"path": sys.argv[2], "capacity": "16MiB"}
        settings = kvtier.Settings(host={"capacity": "8MiB"}, ssd=ssd, shared={"url": sys.argv[1]})
        with kvtier.BlockingBlockCache("test", settings) as cache:
            cache.put(chain("a", 20), payloads(chain("a", 20)))
    """
    processes.run(code, valkey.url, tmp_path / "theirs")
    async with node(valkey, tmp_path / "ours") as cache:
        assert (cache.lookup(KEYS), await cache.find(KEYS), cache.lookup(KEYS)) == (0, 20, 20)
        assert [(await get(cache, KEYS)).by_tier for _ in range(2)] == [{"shared": 20}, {"host": 20}]
    async with ssd_cache(tmp_path / "ours", 32 * MIB) as cache:
        assert (await get(cache, KEYS)).by_tier == {"ssd": 20}


async def test_without_ram_a_hit_goes_to_flash_and_a_put_to_both(valkey, store):
    await publish(valkey, KEYS[:10], tenant="acme")
    async with node(valkey, store, host=0) as cache, node(valkey) as other:
        assert (await get(cache, KEYS, tenant="acme")).by_tier == {"shared": 10}
        await shared_by(cache, KEYS, tenant="acme")
        assert (await get(cache, KEYS, tenant="acme")).by_tier == {"ssd": 20}
        assert (await get(other, KEYS, tenant="acme")).by_tier == {"shared": 20}
        await settled(cache)


async def test_flash_admits_a_promotion_as_it_would_a_put(valkey, store):
    await publish(valkey, KEYS)
    async with node(valkey, store, host=0, chunk_tokens=1, ssd={"min_prefix_tokens": 10}) as cache:
        for keys, promoted in (KEYS[:9], 0), (KEYS, 20):
            assert (await get(cache, keys)).by_tier == {"shared": len(keys)}
            await cache.flush()
            assert tier(cache, "ssd")["blocks"] == promoted


async def test_a_get_from_the_middle_of_a_chain_writes_no_false_record(valkey, store):
    await publish(valkey, KEYS)
    async with node(valkey, store, host=0) as cache:
        assert (await get(cache, KEYS[5:])).by_tier == {"shared": 15}
        await cache.flush()
        assert tier(cache, "ssd")["blocks"] == 0


async def test_tensors_cross_nodes_and_another_model_misses(valkey):
    settings = kvtier.Settings(chunk_tokens=16, host={"capacity": "8MiB"}, shared={"url": valkey.url})
    shape = {"revision": "1", "layers": 2, "kv_heads": 2, "head_dim": 8, "dtype": "float32"}
    tokens, kv = list(range(64)), torch.randn(2, 2, 64, 2, 8)
    async with kvtier.KVCache(kvtier.KVSpec(model="one", **shape), settings) as cache:
        await cache.put(tokens, kv)
    async with kvtier.KVCache(kvtier.KVSpec(model="two", **shape), settings) as cache:
        assert (await cache.get(tokens)).tokens == 0
    async with kvtier.KVCache(kvtier.KVSpec(model="one", **shape), settings) as cache:
        hit = await cache.get(tokens)
    assert hit.by_tier == {"shared": 64} and torch.equal(hit.kv, kv)


async def test_namespaces_tenants_and_prefixes_are_apart(valkey):
    await publish(valkey, KEYS, tenant="acme")
    async with node(valkey) as cache, node(valkey, shared={"prefix": "other"}) as stranger:
        found = [cache.find(KEYS), cache.namespace("b").find(KEYS, tenant="acme"), stranger.find(KEYS, tenant="acme")]
        assert await asyncio.gather(*found, cache.find(KEYS, tenant="acme")) == [0, 0, 0, 20]


async def test_a_prefix_takes_a_few_requests_and_a_local_hit_none(valkey):
    await publish(valkey, keys := chain("a", 1000), KIB)
    async with node(valkey) as cache:
        before = int(valkey.info("INFO", "stats")["total_commands_processed"])
        assert (await get(cache, keys, KIB)).by_tier == {"shared": 1000}
        assert int(valkey.info("INFO", "stats")["total_commands_processed"]) - before < 30
        requests = tier(cache, "shared")["requests"]
        for _ in range(20):
            assert (await get(cache, keys, KIB)).by_tier == {"host": 1000} and await cache.find(keys) == 1000
        assert tier(cache, "shared")["requests"] - requests < 20  # the purge log is read every second


async def test_a_large_block_is_split(valkey):
    await publish(valkey, KEYS[:2], 3 * MIB + 1)
    assert max(valkey("STRLEN", name) for name in valkey.pieces()) == PIECE_BYTES
    async with node(valkey) as cache:
        assert (await get(cache, KEYS[:2], 3 * MIB + 1)).blocks == 2


async def test_what_the_fleet_has_is_not_sent_again_and_is_kept_locally(valkey):
    await publish(valkey, KEYS[:15])
    async with node(valkey) as cache:
        await shared_by(cache, KEYS)
        assert cache.stats()["links"]["shared_write"]["moved_bytes"] == 5 * BLOCK
        assert (await get(cache, KEYS)).by_tier == {"host": 20}


async def test_a_chain_goes_on_from_a_prefix_that_only_the_fleet_has(valkey, store):
    await publish(valkey, KEYS[:10])
    async with node(valkey, store) as cache:
        assert (await put(cache, KEYS[15:], prefix=KEYS[:15])).reason == "missing_prefix"
        await shared_by(cache, KEYS[10:], prefix=KEYS[:10])
        assert (await get(cache, KEYS)).by_tier == {"shared": 10, "host": 10}


async def test_a_put_shares_ancestors_that_only_flash_has(valkey, store):
    async with ssd_cache(store, 32 * MIB) as cache:
        await put(cache, KEYS[:10])
    async with node(valkey, store) as cache, node(valkey) as other:
        await shared_by(cache, KEYS[10:], prefix=KEYS[:10])
        assert (await get(other, KEYS)).blocks == 20


async def test_a_flood_through_a_small_host_tier_loses_nothing(valkey):
    chains = [chain(number, 8) for number in range(40)]
    async with node(valkey, host=512 * KIB) as cache, node(valkey, host=0) as other:
        assert [(await put(cache, keys)).blocks for keys in chains] == [8] * 40
        await shared_by(cache, longer := chain("longer than the host tier", 100))
        assert [(await get(other, keys)).blocks for keys in (*chains, longer)] == [8] * 40 + [100]


async def test_nodes_that_race_leave_one_whole_put_and_no_stray_piece(valkey):
    size, versions = 600 * KIB, [bytes([number]) * 600 * KIB for number in range(4)]
    caches = [node(valkey, host=0) for _ in versions]
    await asyncio.gather(*(cache.open() for cache in caches))
    stored = await asyncio.gather(*(c.put(KEYS[:4], [own] * 4) for c, own in zip(caches, versions, strict=True)))
    assert [each.blocks for each in stored] == [4] * 4 and len(valkey.pieces()) == 4 * 3
    assert sum(cache.stats()["links"]["shared_write"]["moved_bytes"] for cache in caches) > 4 * size, "no race"
    seen = []
    for cache in caches:
        seen.append(buffers := [bytearray(size) for _ in range(4)])
        assert (await cache.get(KEYS[:4], buffers)).blocks == 4
        await cache.close()
    assert all(buffers == seen[0] for buffers in seen) and all(buffer in versions for buffer in seen[0])


@pytest.mark.parametrize("admission", [{"min_prefix_tokens": 11}, {"admit_decode": False}])
async def test_admission_keeps_blocks_local_until_a_longer_prompt_has_them(valkey, admission):
    async with node(valkey, shared=admission, chunk_tokens=1) as cache:
        await shared_by(cache, KEYS[:10], phase="decode")
        assert not valkey.heads() and sum(tier(cache, "shared")["declined_writes"].values()) == 10
        await shared_by(cache, KEYS[10:], prefix=KEYS[:10])
        assert len(valkey.heads()) == 20


async def test_a_request_is_prefetched_from_the_fleet(valkey):
    await publish(valkey, KEYS)
    async with node(valkey) as cache:
        request = cache.request(KEYS)
        await until(lambda: tier(cache, "host")["blocks"] == 20)
        buffers = [bytearray(BLOCK) for _ in KEYS]
        assert (await request.get(buffers)).by_tier == {"host": 20}
        assert buffers == payloads(KEYS)
        request.close()
        await settled(cache)


async def test_a_rate_holds_the_link_back(valkey):
    await publish(valkey, keys := chain("a", 100))
    async with node(valkey, transfer={"shared_read_rate": "64KiB/s"}) as cache:
        hit = await get(cache, keys, timeout=4)
        assert hit.reason == "timeout" and cache.stats()["links"]["shared_read"]["moved_bytes"] < 40 * BLOCK


async def test_the_directory_is_bounded_and_forgets_nothing_that_the_fleet_has(valkey, monkeypatch):
    monkeypatch.setattr(lookup_cache, "ENTRIES", 30)
    chains = [chain(number, 10) for number in range(8)]
    async with node(valkey, host=0) as cache:
        for keys in chains:
            await shared_by(cache, keys)
        assert [(await get(cache, keys)).blocks for keys in chains] == [10] * 8
        assert tier(cache, "shared")["blocks"] == 30


async def test_a_cancel_at_any_await_gives_everything_back(valkey, store):
    async with node(valkey, store, host=MIB) as cache, node(valkey) as other:
        for turns in range(40):
            await shared_by(other, theirs := chain(f"theirs {turns}", 4))
            calls = [asyncio.create_task(call) for call in (get(cache, theirs), put(cache, chain(turns, 4)))]
            for _ in range(turns):
                await asyncio.sleep(0)
            for call in calls:
                call.cancel()
            await asyncio.wait(calls)
            await settled(cache)
            assert (await get(cache, theirs)).blocks == 4
        assert tier(cache, "shared")["outages"] == 0


async def test_its_metrics_are_exported(valkey):
    await publish(valkey, KEYS)
    async with node(valkey) as cache:
        await get(cache, KEYS)
        samples = {(s.name, *s.labels.values()): s.value for f in Collector(cache).collect() for s in f.samples}
    assert samples["kvtier_hit_blocks_total", "shared"] == 20 and samples["kvtier_shared_in_service",] == 1
    assert samples["kvtier_latency_seconds_count", "shared"] == 1
    assert ("kvtier_tier_capacity_bytes", "shared") not in samples


async def test_a_redis_server_works_too(tmp_path):
    with Valkey(tmp_path, "redis-server") as redis:
        redis.url = f"redis://127.0.0.1:{redis.port}/3"
        await publish(redis, KEYS)
        async with node(redis) as cache:
            assert (await get(cache, KEYS)).by_tier == {"shared": 20}
            assert "db3" in redis.info("INFO", "keyspace")
            await cache.purge(everything=True)
            assert await cache.find(KEYS) == 0


async def test_the_manuals_example_runs(valkey):
    (block,) = (block for block in manual.blocks("python") if block.page == "docs/shared.md")
    code = block.code.replace("valkey://127.0.0.1:6379", valkey.url)
    assert code != block.code
    await eval(compile(code, str(block), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})
    assert len(valkey.heads()) == 1


async def test_a_zero_copy_get_from_the_server_is_copied_to_flash_too(valkey, store):
    await publish(valkey, keys := chain("lent", 3))
    async with node(valkey, store, host=0) as cache:
        for served in ("shared", "ssd"):
            hit = await cache.get(keys, buffers := page_aligned(empties(3)), zero_copy=True)
            assert (hit.by_tier, list(map(bytes, buffers))) == ({served: 3}, payloads(keys))
            assert await cache.flush()

"""Several caches on one pool of RAM. Two caches in one process share it exactly as two processes do."""

import asyncio
import random
from collections import Counter
from contextlib import AsyncExitStack

import pytest

import kvtier
from kvtier.runtime import clock
from tests.support import hybrids, tensors
from tests.support.blocks import BLOCK, KIB, MIB, Replica, chain, get, open_tier, put, settled, tier, until
from tests.support.fake_time import on_fake_time
from tests.support.host_pools import audit, in_pool, pool_cache

A, B = chain("a", 8), chain("b", 8)
FITTING = MIB // BLOCK


async def counts(cache, *chains, **options):
    return [(await get(cache, keys, **options)).blocks for keys in chains]


async def fill(cache, name, blocks=FITTING, **options):
    for number in range(blocks // 8):
        assert (await put(cache, chain((name, number), 8), **options)).blocks == 8


async def test_what_one_puts_the_others_get_at_once_and_after_all_have_closed(tmpfs):
    async with pool_cache(tmpfs) as one, pool_cache(tmpfs) as other:
        await put(one, A)
        assert (await get(other, A)).by_tier == {"host": 8}
        await put(other, B)
        assert await one.find(B) == 8
        await until(lambda: tier(one, "host")["processes"] == 2)
    async with pool_cache(tmpfs) as later:
        assert later.lookup(A) == 8 and await counts(later, A, B) == [8, 8]
        assert tier(later, "host")["used_bytes"] == 16 * BLOCK


async def test_a_block_that_all_put_at_once_is_written_once(tmpfs):
    async with AsyncExitStack() as stack:
        caches = [await stack.enter_async_context(pool_cache(tmpfs, 8 * MIB)) for _ in range(4)]
        results = await asyncio.gather(*(put(cache, A, 256 * KIB) for cache in caches))
        assert [result.blocks for result in results] == [8] * 4
        assert sum(tier(cache, "host")["writes"] for cache in caches) == 8


@pytest.mark.parametrize("eviction", ["arc", "lru", "learned", "auto"])
async def test_a_hit_in_one_cache_counts_for_eviction_in_all(tmpfs, eviction):
    async with pool_cache(tmpfs, eviction=eviction) as reader, pool_cache(tmpfs, eviction=eviction) as writer:
        await put(writer, A), await put(writer, B)
        for turn in range(12):
            assert await counts(reader, A) == [8]
            await fill(writer, turn, FITTING // 4)
        assert await counts(reader, A, B) == [8, 0]
        assert (await reader.explain(B)).cause == "evicted"


@pytest.mark.parametrize("are_shards", [True, False])
@on_fake_time
async def test_ranks_keep_and_lose_the_shards_of_a_chunk_together(fake, tmpfs, are_shards):
    """Shards wait for each other only so long, and so a busy machine must not count."""
    rng, turns, lengths = random.Random(0), Counter(), []
    async with AsyncExitStack() as stack:
        caches = [await stack.enter_async_context(pool_cache(tmpfs, worker={"count": 3})) for _ in range(3)]
        shard_of = kvtier.digest({"pool": "kv"}) if are_shards else None
        ranks = [cache.scoped(kvtier.digest({"rank": n}), shard_of=shard_of) for n, cache in enumerate(caches)]
        for step in range(60):
            turns[chat := step // 4 + rng.randrange(5)] += 1
            keys, hits = chain(chat, 2 + 2 * turns[chat]), []
            for rank in rng.sample(ranks, 3):  # each is through with its put before the next one's get
                hits.append((await get(rank, keys)).blocks)
                await put(rank, keys)
            lengths.append(hits)
        await settled(caches[0])
        await asyncio.sleep(0)
        audit(caches[0])
    assert sum(map(min, lengths)) > 50 and all(min(own) == max(own) for own in lengths) == are_shards


async def test_a_restart_keeps_the_order_and_which_blocks_were_reused(tmpfs):
    async with pool_cache(tmpfs) as cache:
        await put(cache, A), await get(cache, A), await put(cache, B)
        await fill(cache, "later", FITTING - 16)
    async with pool_cache(tmpfs) as cache:
        await fill(cache, "one more", 8)
        assert [cache.lookup(keys) for keys in (A, B, chain(("later", 0), 8))] == [8, 0, 8]
        await fill(cache, "burst", 2 * FITTING)
        assert await counts(cache, A) == [8]


async def test_a_block_that_is_being_read_keeps_its_bytes_whatever_the_others_do(tmpfs):
    async with pool_cache(tmpfs) as reader, pool_cache(tmpfs) as writer:
        await put(writer, A)
        copier, may_copy = reader._engine._copier, asyncio.Event()
        copy = copier.copy

        async def late(*arguments):
            await may_copy.wait()
            await copy(*arguments)

        copier.copy = late
        reader._engine._loader._short.plan = lambda *_: None  # so that the short get waits, as a long one does
        getting = asyncio.create_task(get(reader, A))
        await until(lambda: tier(reader, "host")["pins"])
        await fill(writer, "evicting", 2 * FITTING)
        assert writer.lookup(A) == 8
        await writer.discard(A)
        await fill(writer, "reusing", 2 * FITTING)
        may_copy.set()
        assert (await getting).blocks == 8
        assert await counts(reader, A) == [0]
        audit(writer), audit(reader)


async def test_a_block_that_went_after_the_last_news_is_a_miss(tmpfs, monkeypatch):
    async with pool_cache(tmpfs) as reader, pool_cache(tmpfs) as writer:
        await put(reader, A)
        monkeypatch.setattr(open_tier(reader, "host").blocks, "follow", lambda: False)
        await asyncio.sleep(0)
        await fill(writer, "evicting", 2 * FITTING)
        assert reader.lookup(A) == 8 and await counts(reader, A) == [0]


async def test_a_requests_blocks_outlast_the_others_puts_but_never_block_them(tmpfs):
    async with pool_cache(tmpfs) as waiting, pool_cache(tmpfs) as writer:
        await put(writer, A)
        async with waiting.request(A):
            await asyncio.sleep(0)
            await fill(writer, "evicting", 2 * FITTING)
            assert writer.lookup(A) == 8
            assert (await put(writer, chain("all", FITTING), timeout=5)).blocks == FITTING
        await settled(waiting)


async def test_a_cache_that_has_missed_much_catches_up(tmpfs):
    async with pool_cache(tmpfs) as idle, pool_cache(tmpfs) as busy:
        await put(idle, A)
        open_tier(idle, "host")._poll = lambda: None
        await fill(busy, "many", 20 * FITTING)
        await put(busy, B)
        assert await counts(idle, A, B) == [0, 8]
        audit(idle)


async def test_a_subscriber_hears_of_the_others_blocks(tmpfs):
    async with pool_cache(tmpfs) as one, pool_cache(tmpfs) as other:
        one.subscribe(replica := Replica())
        await put(one, A)
        await until(lambda: replica.keys("host") == set(A))
        await fill(other, "evicting", 2 * FITTING)
        await until(lambda: not replica.keys("host"))


async def test_a_quota_counts_all_the_caches_blocks(tmpfs):
    quota = {"tenant_share": 0.25}
    async with pool_cache(tmpfs, quota=quota) as one, pool_cache(tmpfs, quota=quota) as other:
        await put(one, A, tenant="quiet")
        for turn in range(8):
            await fill((one, other)[turn % 2], turn, 16, tenant="loud")
        assert await counts(other, A, tenant="quiet") == [8]
        assert tier(other, "host")["used_bytes"] == 8 * BLOCK + MIB // 4


@pytest.mark.parametrize("step_s", [0, -3600])
@on_fake_time
async def test_a_time_to_live_holds_for_every_cache_and_across_restarts(fake, tmpfs, monkeypatch, step_s):
    async with pool_cache(tmpfs, host={"ttl": "10s"}) as cache:
        await put(cache, A)
    wall_ns = clock.wall_ns
    monkeypatch.setattr(clock, "wall_ns", lambda: wall_ns() + step_s * 10**9)
    await asyncio.sleep(5)
    async with pool_cache(tmpfs) as cache:
        assert await counts(cache, A) == [8]
    await asyncio.sleep(6)
    async with pool_cache(tmpfs) as cache:
        assert cache.lookup(A) == 0 and await counts(cache, A) == [0]


@pytest.mark.parametrize("is_open", [False, True])
async def test_a_caches_time_to_live_applies_to_its_own_namespace_whoever_put_the_blocks(
    tmpfs, store, monkeypatch, is_open
):
    ssd, wall_ns = {"path": store, "capacity": 16 * MIB}, clock.wall_ns
    strict = pool_cache(tmpfs, ssd=ssd | {"ttl": "1h"}, hbm={"capacity": MIB, "device": "cpu"})
    async with AsyncExitStack() as stack:
        if is_open:
            await stack.enter_async_context(strict)
        for namespace in ("test", "later", "other"):
            async with pool_cache(tmpfs, namespace=namespace, ssd=ssd) as cache:
                await put(cache, A), await put(cache, B)
        if not is_open:
            await stack.enter_async_context(strict)
        assert (await get(strict, A)).by_tier == {"host": 8}
        later = strict.namespace("later")
        assert await counts(later, A) == [8]
        monkeypatch.setattr(clock, "wall_ns", lambda: wall_ns() + 7200 * 10**9)
        assert await counts(strict, A, B) + await counts(later, A, B) == [0] * 4
        async with pool_cache(tmpfs, namespace="other", ssd=ssd) as cache:
            assert (await get(cache, A)).by_tier == {"host": 8}


@on_fake_time
async def test_expired_bytes_are_erased_within_a_minute_or_by_the_next_to_open(fake, tmpfs):
    async with pool_cache(tmpfs, host={"ttl": "10s"}) as cache:
        for keys in (A, B):
            await put(cache, keys)
            await asyncio.sleep(72)
            assert not in_pool(tmpfs, keys)
        await put(cache, A)
    await asyncio.sleep(11)
    assert in_pool(tmpfs, A) == 8
    async with pool_cache(tmpfs):
        await asyncio.sleep(0.1)
        assert not in_pool(tmpfs, A)


async def test_the_processes_of_a_pool_have_one_share_for_prefetch_between_them(tmpfs, store):
    async with pool_cache(tmpfs, ssd={"path": store, "capacity": 16 * MIB}, worker={"count": 4}) as cache:
        assert cache.stats()["requests"]["prefetch"]["capacity_bytes"] == MIB // 4 // 4


async def test_a_block_that_expired_before_a_cache_heard_of_it_is_a_miss(tmpfs, monkeypatch):
    async with pool_cache(tmpfs) as reader, pool_cache(tmpfs, host={"ttl": "1h"}) as writer:
        open_tier(reader, "host")._polling.cancel()  # as if a model had blocked its loop
        await put(writer, A)
        wall_ns = clock.wall_ns
        monkeypatch.setattr(clock, "wall_ns", lambda: wall_ns() + 7200 * 10**9)
        assert await counts(reader, A) == [0]


async def test_a_hybrid_models_checkpoints_are_shared(tmpfs):
    model, tokens = hybrids.hybrid(hybrids.FULL, hybrids.SSM, hybrids.LONG), hybrids.prompt("a", 8)
    host = {"path": tmpfs, "capacity": MIB}
    async with tensors.open_cache(model, host=host) as one, tensors.open_cache(model, host=host) as other:
        for turn in range(60):
            writer, reader = (one, other) if turn % 3 else (other, one)
            await hybrids.save(writer, tokens := hybrids.prompt(str(turn), 4, tokens[: turn % 4 * tensors.CHUNK]))
            assert (await hybrids.restore(reader, tokens)).tokens == len(tokens)
        assert tier(one, "host")["evictions"]["capacity"]
        await settled(one), await settled(other)
        audit(one), audit(other)


@pytest.mark.parametrize(("seed", "eviction"), [*enumerate(["arc", "lru", "learned", "auto"])])
async def test_random_calls_from_three_caches_give_right_bytes_and_leak_nothing(tmpfs, seed, eviction):
    rng = random.Random(seed)

    async def client(cache):
        for _ in range(120):
            tenant, family, step = rng.choice("xyz"), rng.randrange(12), rng.random()
            keys = chain(family, rng.randint(1, 6)) + chain((family, rng.randrange(3)), rng.randrange(6))
            size = 1000 + 5000 * family
            if step < 0.45:
                await put(cache, keys, size, tenant=tenant)
            elif step < 0.85:
                await get(cache, keys, size, tenant=tenant)
            elif step < 0.92:
                async with cache.request(keys, tenant=tenant):
                    await asyncio.sleep(0.001)
            elif step < 0.97:
                await cache.discard(keys[1:2], tenant=tenant)
            else:
                await cache.purge(tenant=tenant)

    async with AsyncExitStack() as stack:
        settings = {"worker": {"count": 3}, "eviction": eviction, "quota": {"tenant_share": 1 - 0.5 * (seed == 1)}}
        caches = [await stack.enter_async_context(pool_cache(tmpfs, **settings)) for _ in range(3)]
        shard_of = kvtier.digest({"pool": "kv"})
        ranks = [cache.scoped(kvtier.digest({"rank": n}), shard_of=shard_of) for n, cache in enumerate(caches)]
        await asyncio.gather(*map(client, caches + ranks))
        for cache in caches:
            await cache.find(A), await settled(cache)
        await asyncio.sleep(0.01)
        for cache in caches:
            audit(cache)
        assert all(tier(cache, "host")["hits"] for cache in caches)
        for tenant in "xyz":
            await caches[0].purge(tenant=tenant)
        assert not in_pool(tmpfs, [key for family in range(12) for key in chain(family, 6)])

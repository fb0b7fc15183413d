"""A purge, a quota or an expiry touches only what it names, however many tenants, rules or processes there are."""

import asyncio

import pytest
import torch

import kvtier
from kvtier.index import tags
from kvtier.keys import tenant_digest
from kvtier.tiers.ssd.sharing import rule_store
from tests.support import processes
from tests.support.blocks import KIB, MIB, chain, get, on_disk, open_cache, put, ssd_cache, tier, until
from tests.support.drives import Faults, is_index
from tests.support.fake_time import on_fake_time

A = chain("a", 4)
HOST = {"capacity": 2 * MIB}
ONE, OTHER = "user-39390", "user-60723"
COLLIDING = {"namespace": (57594, 61839), "prefix": (56914, 65674)}
SYSTEM = chain("system", 2)
CHAT, FORK, SIBLING = SYSTEM + chain("chat", 3), SYSTEM + chain("chat", 2) + chain("fork", 2), SYSTEM + chain("sib", 3)


def tiers_of(names, store):
    settings = {"host": HOST, "hbm": HOST | {"device": "cpu"}, "ssd": {"path": store, "capacity": 8 * MIB}}
    return {name: settings[name] for name in names.split()}


async def counts(cache, *chains, **options):
    return [(await get(cache, keys, **options)).blocks for keys in chains]


def test_the_two_tenants_agree_in_their_first_32_bits():
    assert tenant_digest(ONE)[:4] == tenant_digest(OTHER)[:4]


@pytest.mark.parametrize("tiers", ["host", "ssd", "hbm host ssd"])
async def test_a_purge_spares_a_tenant_whose_digest_starts_alike(store, tiers):
    async with open_cache(**tiers_of(tiers, store)) as cache:
        for tenant in ONE, OTHER:
            await put(cache, A, tenant=tenant)
        await cache.flush()
        await cache.purge(tenant=ONE)
        assert await counts(cache, A, tenant=ONE) + await counts(cache, A, tenant=OTHER) == [0, 4]
    if "ssd" in tiers:
        async with ssd_cache(store, None) as cache:
            assert await counts(cache, A, tenant=ONE) + await counts(cache, A, tenant=OTHER) == [0, 4]


@pytest.mark.parametrize("what", ["namespace", "prefix"])
async def test_so_it_does_a_namespace_or_a_prefix(store, what):
    async with ssd_cache(store, host=HOST) as cache:

        def place(number):
            return (cache.namespace(str(number)), [b"key"]) if what == "namespace" else (cache, [b"%d" % number])

        def first_bytes(view, keys):
            return (view._namespace if what == "namespace" else view._calls.chain(keys, None).keys[0])[:4]

        one, other = map(place, COLLIDING[what])
        assert first_bytes(*one) == first_bytes(*other)
        for view, keys in one, other:
            await put(view, keys)
        await cache.flush()
        await one[0].purge(**{"everything": True} if what == "namespace" else {"prefix": one[1]})
        assert [(await get(view, keys)).blocks for view, keys in (one, other)] == [0, 1]


async def test_tenants_whose_digests_start_alike_have_their_own_quotas():
    async with open_cache(host=HOST, quota={"tenant_share": 0.25}) as cache:
        await put(cache, A, tenant=OTHER)
        for number in range(64):
            await put(cache, chain(number, 1), tenant=ONE)
        assert cache.lookup(A, tenant=OTHER) == 4


async def test_tenants_that_have_left_take_no_memory_and_lend_their_numbers_to_nobodys_blocks(monkeypatch):
    monkeypatch.setattr(tags, "_MIN_SCOPES_TO_COLLECT", 8)
    async with open_cache(host={"capacity": 64 * KIB}) as cache:
        async with cache.request([b"stays"], tenant="stays") as request:
            await request.put([b"block"])
            for number in range(3000):
                await cache.put([b"key"], [b"block"], tenant=str(number))
        assert len(cache._engine.tiers.all[0].blocks.tags.scopes.by_number) < 200
        await cache.purge(tenant="2999")
        assert [cache.lookup([b"key"], tenant=name) for name in ("2998", "2999")] == [1, 0]
        assert cache.lookup([b"stays"], tenant="stays") == 1


@pytest.mark.parametrize("tiers", ["host", "ssd", "hbm host ssd"])
async def test_a_purge_from_a_start_takes_one_conversation_with_its_forks(store, tiers):
    async with open_cache(**tiers_of(tiers, store)) as cache:
        for keys in CHAT, FORK, SIBLING:
            await put(cache, keys)
        await cache.flush()
        await cache.purge(prefix=CHAT[:3], start=2)
        assert await counts(cache, CHAT, FORK, SIBLING) == [2, 2, 5]
        await put(cache, CHAT[:3])
        assert await counts(cache, CHAT, FORK) == [3, 3]
    if "ssd" in tiers:
        assert (on_disk(store, CHAT[3:] + FORK[4:]), on_disk(store, SIBLING)) == (0, 5)
        async with ssd_cache(store, None) as cache:
            assert await counts(cache, CHAT, FORK, SIBLING) == [3, 3, 5]


async def test_it_reaches_a_fork_that_only_another_process_has_in_ram(store):
    short = {"min_prefix_tokens": 1 << 20}
    async with ssd_cache(store) as purger, ssd_cache(store, host=HOST, ssd=short) as other:
        for keys in FORK, SIBLING:
            await put(other, keys)
        await purger.purge(prefix=CHAT, start=2)
        assert await counts(other, FORK, SIBLING) == [2, 5]


async def test_it_holds_and_spares_the_siblings_if_it_is_killed_before_erasing(store):
    async with ssd_cache(store, 2 * MIB) as cache:
        for count in range(1, 7):  # over several segments
            for keys in SIBLING, FORK:
                await put(cache, keys[:count])
    killed = f"""
        from kvtier.tiers.ssd.erase.scheduler import EraseScheduler
        EraseScheduler.erase_purged = lambda _: os._exit(0)
        with kvtier.BlockingBlockCache('test', kvtier.Settings(ssd={{'path': sys.argv[1]}})) as cache:
            cache.purge(prefix={CHAT}, start=2)
    """
    await asyncio.to_thread(processes.run, killed, store)
    async with ssd_cache(store, None) as cache:
        assert await counts(cache, FORK, SIBLING, FORK[3:]) == [2, 5, 0]
        await until(lambda: not on_disk(store, FORK[2:]))
        assert on_disk(store, SIBLING) == 5


async def test_it_erases_what_follows_a_block_that_the_store_has_lost(store):
    async with ssd_cache(store) as cache:
        await put(cache, FORK)
    raw = (file := store / "kvtier.store").read_bytes()
    async with ssd_cache(store, None) as cache:
        at = raw.index(cache._calls.chain(FORK, None).keys[3])
    file.write_bytes(raw[:at] + bytes(16) + raw[at + 16 :])
    async with ssd_cache(store, None) as cache:
        await cache.purge(prefix=CHAT[:3], start=2)
    assert (on_disk(store, FORK[2:]), on_disk(store, SYSTEM)) == (0, 2)


@pytest.mark.parametrize("chained", [True, False])
async def test_writes_that_are_under_way_beside_purged_ones_still_land(store, monkeypatch, chained):
    faults, kept = Faults(monkeypatch), SIBLING if chained else CHAT[:2] + CHAT[3:]
    async with ssd_cache(store, host=HOST) as writer, ssd_cache(store) as purger:
        faults.hung, faults.only = {"write"}, is_index
        for keys in (CHAT, SIBLING) if chained else (CHAT,):
            await put(writer, keys, chained=chained)
        await until(lambda: faults.waiting)
        faults.hung = set()
        purging = asyncio.create_task(purger.purge(prefix=CHAT[:3], start=2, chained=chained))
        await until(lambda: purger._engine.purges.epochs["ssd"])
        faults.release()
        await purging
        assert await writer.flush()
    async with ssd_cache(store, None) as cache:
        assert (await counts(cache, kept, chained=chained), on_disk(store, CHAT[2:3])) == ([len(kept)], 0)


async def test_start_counts_tokens_and_takes_the_chunk_that_has_it():
    spec = kvtier.KVSpec(model="m", layers=1, kv_heads=1, head_dim=4, dtype="float32")
    chats = [[*range(10), *[number] * 14] for number in (100, 101)]
    async with kvtier.KVCache(spec, kvtier.Settings(chunk_tokens=4, host=HOST)) as cache:
        for chat in chats:
            await cache.put(chat, torch.ones(spec.shape(24)))
        await cache.purge(prefix=chats[0], start=10)
        assert [cache.lookup(chat) for chat in chats] == [8, 24]
        for options, cause in (
            ({"prefix": chats[1], "start": 24}, "beyond the last"),
            ({"prefix": chats[1], "start": -1}, "whole number"),
            ({"tenant": "acme", "start": 1}, "only goes with prefix"),
        ):
            with pytest.raises(kvtier.KVTierError, match=cause):
                await cache.purge(**options)


async def test_a_purge_of_many_keys_leaves_another_process_all_its_other_blocks(store):
    many, in_ram = chain("many", 1500), chain("in RAM", 1)
    async with ssd_cache(store) as purger, ssd_cache(store, host=HOST, ssd={"min_prefix_tokens": 512}) as other:
        for keys in A, in_ram, many[:1], many[-1:]:
            await put(other, keys)
        assert await other.flush()
        await purger.purge(prefix=many, chained=False)
        assert await counts(other, A, in_ram, many[:1], many[-1:]) == [4, 1, 0, 0]


def test_a_process_that_misses_some_rules_keeps_all_that_the_store_still_has(store, monkeypatch):
    async def stall():
        async with ssd_cache(store, host=HOST) as cache:
            for keys in A, many[:1], many[-1:]:
                await put(cache, keys)
            assert await cache.flush()
            with kvtier.BlockingBlockCache("test", kvtier.Settings(ssd={"path": store})) as purger:
                purger.purge(prefix=many, chained=False)
            assert (await get(cache, A)).by_tier == {"host": 4}
            assert await counts(cache, many[:1], many[-1:]) == [0, 0]
            assert (tier(cache, "ssd")["blocks"], tier(cache, "ssd")["damaged"]) == (4, 0)

    many = chain("many", 600)
    monkeypatch.setattr(rule_store, "_READERS_TIMEOUT_S", 0.01)
    asyncio.run(stall())


@pytest.mark.parametrize("namespace", ["test", "another model"])
@on_fake_time
async def test_a_ttl_erases_nothing_that_another_running_process_serves(fake, store, namespace):
    async with ssd_cache(store) as cache:
        await put(cache, A)
        await cache.flush()
        async with open_cache(namespace, ssd={"path": store, "ttl": "10s"}) as brief:
            await asyncio.sleep(30)
            assert await counts(brief, A) + await counts(cache, A) == [0, 4]
            await cache.close()
            await asyncio.sleep(5)
            assert on_disk(store, A) == (0 if namespace == "test" else 4)


@on_fake_time
async def test_a_ttl_does_not_turn_another_models_blocks_into_free_room(fake, store):
    async with ssd_cache(store, 2 * MIB) as cache:
        await put(cache, A)
    async with open_cache("another model", ssd={"path": store, "ttl": "10s"}) as brief:
        for number in range(60):  # the log wraps
            await put(brief, chain(number, 4))
            await asyncio.sleep(5)
    async with ssd_cache(store, None) as cache:
        assert await counts(cache, A) == [4]


@on_fake_time
async def test_a_ttl_covers_a_namespace_from_when_a_view_of_it_is_made(fake, store):
    async with open_cache("other", ssd={"path": store, "capacity": 2 * MIB}) as cache:
        await put(cache, A)
    async with open_cache("third", ssd={"path": store}) as bystander, ssd_cache(store, None, ssd={"ttl": 10}) as brief:
        await asyncio.sleep(30)
        assert on_disk(store, A) == 4
        assert await counts(brief.namespace("other"), A) == [0]
        await asyncio.sleep(5)
        assert on_disk(store, A) == 0
        assert await counts(bystander.namespace("other"), A) == [0]
        assert tier(bystander, "ssd")["damaged"] == 0

"""Purges and a pool of RAM, which has several users and outlives them."""

import asyncio
import json
import shutil

import pytest

from kvtier import KVTierError
from kvtier.engine.calls.promotion import Promotion
from kvtier.keys import tenant_digest
from kvtier.policy.purge.coverage import present
from kvtier.policy.purge.rules import EVERYTHING
from kvtier.tiers.base import Pin
from kvtier.tiers.host_pool import purge_log, rules
from tests.cli.commands import store_command
from tests.support.blocks import MIB, chain, get, open_cache, open_tier, put, ssd_cache, until
from tests.support.host_pools import in_pool, pool_cache

A, B = chain("a", 4), chain("b", 4)
HBM = {"capacity": MIB, "device": "cpu"}


@pytest.fixture(
    params=[
        "",
        "ssd",
        pytest.param("shared", marks=pytest.mark.valkey),
        pytest.param("ssd+shared", marks=pytest.mark.valkey),
    ]
)
def below(request, store):
    """The tiers under the pool."""
    tiers = {"ssd": {"path": store, "capacity": 16 * MIB}} if "ssd" in request.param else {}
    return tiers | ({"shared": {"url": request.getfixturevalue("valkey").url}} if "shared" in request.param else {})


async def both(cache):
    await put(cache, A, tenant="gone")
    await put(cache, B, tenant="kept")
    assert await cache.flush()


async def sources(cache):
    return [(await get(cache, keys, tenant=tenant)).by_tier for keys, tenant in ((A, "gone"), (B, "kept"))]


def delay(owner, name, may_go):
    """Have a method wait for an event. Return one that is set when it is called."""
    method, is_called = getattr(owner, name), asyncio.Event()

    async def delayed(*arguments):
        is_called.set()
        await may_go.wait()
        return await method(*arguments)

    setattr(owner, name, delayed)
    return is_called


async def test_a_purge_reaches_every_cache_and_its_own_memory_and_erases_the_bytes(tmpfs, below):
    async with pool_cache(tmpfs, **below) as one, pool_cache(tmpfs, hbm=HBM, **below) as other:
        await both(other)
        await until(lambda: in_pool(tmpfs, A + B) == 8)
        await one.purge(tenant="gone")
        assert await other.find(A, tenant="gone") == 0
        assert await sources(other) == [{}, {"hbm": 4}] and await sources(one) == [{}, {"host": 4}]
        assert (in_pool(tmpfs, A), in_pool(tmpfs, B)) == (0, 4)
        scopes = open_tier(one, "host")._file.tables.scopes.tobytes()
        assert tenant_digest("gone") not in scopes and tenant_digest("kept") in scopes


async def test_a_cache_that_hears_late_spares_what_was_put_after_the_purge(tmpfs, below):
    async with pool_cache(tmpfs, **below) as one, pool_cache(tmpfs, **below) as late:
        await both(late)
        late._engine.purges.tick = lambda: None
        await one.purge(tenant="gone")
        await put(one, A, tenant="gone")
        assert await sources(late) == await sources(one) == [{"host": 4}] * 2
    async with pool_cache(tmpfs, **below) as restarted:
        assert await sources(restarted) == [{"host": 4}] * 2


async def test_a_purge_while_nobody_has_the_pool_open_holds(tmpfs, below):
    async with pool_cache(tmpfs, **below) as cache:
        await both(cache)
    async with open_cache(**below) as elsewhere:
        await elsewhere.purge(tenant="gone")
    async with pool_cache(tmpfs, **below) as cache:
        assert await cache.find(A, tenant="gone") == (0 if below else 4)
        assert await sources(cache) == [{} if below else {"host": 4}, {"host": 4}]
        await until(lambda: in_pool(tmpfs, A) == (0 if below else 4))


@pytest.mark.parametrize("loss", ["forgotten", "replaced", "absent"])
async def test_a_pool_that_cannot_tell_what_was_purged_is_emptied(tmpfs, store, loss):
    ssd = {"path": store, "capacity": None if loss == "absent" else 16 * MIB, "required": loss != "absent"}
    async with pool_cache(tmpfs, ssd=ssd | {"capacity": 16 * MIB}) as cache:
        await both(cache)
    async with ssd_cache(store) as elsewhere:
        await elsewhere.purge(tenant="gone")
        if loss == "forgotten":
            await elsewhere.purge(prefix=chain("many", 250), chained=False)
    if loss != "forgotten":
        shutil.rmtree(store)
    async with pool_cache(tmpfs, ssd=ssd) as cache:
        assert await sources(cache) == [{}, {"ssd": 4} if loss == "forgotten" else {}]
        await both(cache) if loss != "absent" else None
    if loss != "absent":
        async with pool_cache(tmpfs, ssd=ssd) as cache:
            assert await sources(cache) == [{"host": 4}] * 2


@pytest.mark.valkey
async def test_so_is_one_whose_server_has_lost_its_log(tmpfs, valkey):
    async with pool_cache(tmpfs, shared={"url": valkey.url}) as cache:
        await both(cache)
    valkey("FLUSHALL")
    async with pool_cache(tmpfs, shared={"url": valkey.url}) as cache:
        assert await sources(cache) == [{}, {}]


async def test_a_put_that_began_before_a_purge_adds_nothing_after_it(tmpfs):
    async with pool_cache(tmpfs, 8 * MIB) as one, pool_cache(tmpfs, 8 * MIB) as other:
        keys, purged = chain("long", 2000), asyncio.Event()
        other._engine.purges.tick = lambda: None
        turnstile, turns = other._engine._transfers.turnstile, iter([False, True])
        enter = turnstile.enter
        turnstile.enter = lambda: purged.wait() if next(turns, False) else enter()
        putting = asyncio.create_task(put(other, keys, 4096, chained=False, tenant="gone", timeout=0.3))
        await until(lambda: one.lookup(keys[:1], tenant="gone"))
        await one.purge(tenant="gone")
        purged.set()
        await putting
        assert not any(await one.sizes(keys, tenant="gone"))


async def test_a_prefetch_revives_nothing_before_its_cache_has_read_the_stores_rules(tmpfs, store, monkeypatch):
    ssd = {"path": store, "capacity": 16 * MIB}
    async with ssd_cache(store) as cache:
        await both(cache)
    async with pool_cache(tmpfs, ssd=ssd) as one, pool_cache(tmpfs, ssd=ssd) as late:
        may_hear, may_erase = asyncio.Event(), asyncio.Event()
        hearing = delay(open_tier(late, "ssd").purge_log, "catch_up", may_hear)
        erasing = delay(open_tier(one, "ssd").purge_log, "_erase", may_erase)
        monkeypatch.setattr(Promotion, "advance", Promotion.advance)
        prefetching = delay(Promotion, "advance", hearing)
        request = late.request(A, tenant="gone")
        await prefetching.wait()
        purging = asyncio.create_task(one.purge(tenant="gone"))
        await erasing.wait(), await one.find(A)
        await hearing.wait(), await asyncio.sleep(0.05)
        may_hear.set(), may_erase.set()
        await purging, await request.close()
        assert await sources(late) == [{}, {"ssd": 4}] and await sources(one) == [{}, {"host": 4}]
        assert not in_pool(tmpfs, A)


@pytest.mark.valkey
async def test_a_get_revives_nothing_before_its_cache_has_read_the_servers_rules(tmpfs, valkey):
    shared = {"url": valkey.url}
    async with open_cache(shared=shared) as cache:
        await both(cache)
    async with pool_cache(tmpfs, shared=shared) as one, pool_cache(tmpfs, shared=shared) as late:
        open_tier(late, "shared")._poll_server = lambda: None
        erasing = delay(open_tier(one, "shared").eraser, "erase", may_erase := asyncio.Event())
        assert await late.find(A, tenant="gone") == 4
        purging = asyncio.create_task(one.purge(tenant="gone"))
        await erasing.wait()
        await one.find(A)
        await get(late, A, tenant="gone")
        may_erase.set()
        await purging
        assert await sources(one) == [{}, {"shared": 4}] and await sources(late) == [{}, {"host": 4}]


async def test_a_block_in_use_is_purged_even_if_its_removal_was_never_announced(tmpfs):
    async with pool_cache(tmpfs) as reader, pool_cache(tmpfs) as stopped:
        await both(reader)
        host = open_tier(reader, "host")
        pin = Pin(host, host.blocks.held(list(map(host.blocks.table.key, present(host.blocks).nonzero()[0].tolist()))))
        await stopped.find(A)
        open_tier(stopped, "host")._seat.announce = lambda _: None
        await stopped.discard(A, tenant="gone")
        async with pool_cache(tmpfs) as new:
            await new.purge(tenant="gone")
            assert await sources(reader) == [{}, {"host": 4}]
        pin.release()


async def test_a_purge_whose_maker_died_is_finished_by_the_next_to_open(tmpfs, monkeypatch):
    async with pool_cache(tmpfs) as cache:
        await both(cache)
        with monkeypatch.context() as dying:
            dying.setattr(purge_log.PoolPurgeLog, "covered", lambda *_: [])
            dying.setattr(rules.RuleTable, "note_applied", lambda table, _: table.unapplied.clear())
            await cache.purge(tenant="gone")
        assert in_pool(tmpfs, A) == 4
    async with pool_cache(tmpfs) as cache:
        assert await sources(cache) == [{}, {"host": 4}]


async def test_a_cache_that_misses_rules_drops_only_its_own_memory(tmpfs, monkeypatch):
    monkeypatch.setattr(rules, "RULES", 16)
    monkeypatch.setattr(purge_log, "_TARGETS_AT_ONCE", 4)
    async with pool_cache(tmpfs) as one, pool_cache(tmpfs, hbm=HBM) as late:
        await both(late)
        late._engine.purges.tick = lambda: None
        await one.purge(tenant="gone")
        await one.purge(prefix=chain("many", 40), chained=False)
        assert await sources(late) == [{}, {"host": 4}]


async def test_a_cache_whose_pool_was_replaced_serves_nothing_from_ram(tmpfs, caplog, monkeypatch):
    monkeypatch.setattr("kvtier.tiers.host_pool.file.CHECK_PATH_S", 0.2)  # far longer than an open and a purge take
    async with pool_cache(tmpfs / "pool") as old:
        await both(old)
        shutil.rmtree(tmpfs / "pool")
        open_tier(old, "host")._file._checked_s = 0  # so that it looks now, and finds no other pool
        assert await sources(old) == [{"host": 4}] * 2
        async with pool_cache(tmpfs / "pool") as new:
            await new.purge(tenant="gone")
        assert await sources(old) == [{}, {}] and "was replaced" in caplog.text
        assert not open_tier(old, "host").in_service
        with pytest.raises(KVTierError, match="could not be recorded in the pool"):
            await old.purge(tenant="gone")


async def test_the_command_purges_a_pool_that_nobody_has_open_and_makes_none(tmpfs, tmp_path):
    (file := tmp_path / "kv.json").write_text(json.dumps({"host": {"path": str(tmpfs), "capacity": "2MiB"}}))
    assert "no pool of RAM that exists" in (await store_command("purge", "--settings", file, "--tenant=gone")).stderr
    async with pool_cache(tmpfs) as cache:
        await both(cache)
    assert "is a host pool" in (await store_command("purge", tmpfs, "--tenant=gone")).stderr
    assert "check the spelling" in (await store_command("purge", "--settings", file, "--tenant=goen")).stdout
    assert "No adapter is named" in (await store_command("purge", "--settings", file, "--adapter=none")).stderr
    purged = await store_command("purge", "--settings", file, "--tenant=gone")
    assert purged.stdout == f"Purged 4 of the blocks in the pool at {tmpfs}.\n"
    assert (in_pool(tmpfs, A), in_pool(tmpfs, B)) == (0, 4)


async def test_no_purge_begins_to_be_applied_while_the_tiers_are_being_closed(tmpfs, store, monkeypatch):
    async with pool_cache(tmpfs, ssd={"path": store, "capacity": 4 * MIB}) as cache:
        purges, ssd, started = cache._engine.purges, open_tier(cache, "ssd"), []
        close = ssd.close

        async def close_with_news(*, idle):
            purges.queue([EVERYTHING])
            purges.tick()  # as the pool's timer would
            await asyncio.wait([asyncio.ensure_future(purges.apply())])
            started.append(not purges.due)
            await close(idle=idle)

        monkeypatch.setattr(ssd, "close", close_with_news)
    assert started == [False]

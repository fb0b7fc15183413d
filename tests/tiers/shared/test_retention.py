"""Purges and the time to live, across nodes."""

import asyncio
import json

import pytest
from click.testing import CliRunner

import kvtier
from kvtier.cli import main
from kvtier.runtime import clock
from kvtier.tiers.shared.format import MAX_KEY_TTL_MS
from kvtier.tiers.shared.payloads import SharedPayloads
from kvtier.tiers.shared.purge.entries import PurgeEntry
from kvtier.tiers.shared.purge.eraser import ServerEraser
from tests.support.blocks import MIB, chain, get, on_disk, payload, put, ssd_cache, tier, until
from tests.tiers.shared.fleet import in_service, node, publish, shared_by

pytestmark = pytest.mark.valkey

KEYS, OTHERS = chain("a", 8), chain("b", 8)
PURGES = {
    "tenant": {"tenant": "acme"},
    "prefix": {"prefix": KEYS[:2], "prefix_tenant": "acme"},
    "everything": {"everything": True},
}


def on_server(server, keys):
    return sum(server.holds(payload(key, 64)) for key in keys)


@pytest.mark.parametrize("kind", PURGES)
async def test_a_purge_reaches_the_server_and_every_tier_of_an_idle_node(valkey, store, kind):
    async with node(valkey) as purger, node(valkey, store) as other:
        await shared_by(other, KEYS, tenant="acme")
        await shared_by(bystander := other.namespace("another"), OTHERS)
        assert (on_server(valkey, KEYS), on_disk(store, KEYS)) == (8, 8)
        await purger.purge(**PURGES[kind])
        assert (on_server(valkey, KEYS), on_server(valkey, OTHERS), len(valkey.heads())) == (0, 8, 8)
        await until(lambda: not other.lookup(KEYS, tenant="acme") and not on_disk(store, KEYS))
        assert (await get(bystander, OTHERS)).by_tier == {"host": 8} and on_disk(store, OTHERS) == 8


@pytest.mark.parametrize("with_a_store", [False, True])
async def test_the_command_purges_a_fleet_from_outside(valkey, store, tmp_path, with_a_store):
    settings = {"shared": {"url": valkey.url}} | ({"ssd": {"path": str(store)}} if with_a_store else {})
    (file := tmp_path / "kv.json").write_text(json.dumps(settings))
    async with node(valkey, store) as cache:
        await shared_by(cache, KEYS, tenant="acme")
        await shared_by(cache, OTHERS)
        arguments = ["store", "purge", "--settings", str(file), "--tenant", "acme", "--json"]
        done = await asyncio.to_thread(CliRunner().invoke, main, arguments)
        assert json.loads(done.stdout)["purged_blocks"] == 8 * with_a_store
        assert (on_server(valkey, KEYS), on_server(valkey, OTHERS)) == (0, 8)
        await until(lambda: not cache.lookup(KEYS, tenant="acme") and not on_disk(store, KEYS))


async def test_any_node_can_put_the_same_keys_again_at_once(valkey, tmp_path):
    async with node(valkey, tmp_path / "1") as one, node(valkey, tmp_path / "2") as two:
        await shared_by(one, KEYS)
        for purger, writer in (one, two), (two, two), (two, one):
            await purger.purge(everything=True)
            await shared_by(writer, KEYS)
            assert (await get(purger, KEYS)).blocks == 8 and on_server(valkey, KEYS) == 8


async def test_a_process_on_the_purgers_store_does_not_purge_again_when_it_hears(valkey, store):
    async with node(valkey, store) as purger, node(valkey, store) as sibling:
        await purger.purge(everything=True)
        await shared_by(purger, KEYS)
        await sibling.find(OTHERS)
        assert (await get(sibling, KEYS)).by_tier == {"ssd": 8}
        assert (await get(purger, KEYS)).by_tier == {"host": 8}


async def test_a_node_that_was_off_purges_its_store_once(valkey, store):
    async with node(valkey, store) as cache:
        await shared_by(cache, KEYS, tenant="acme")
        await shared_by(cache, OTHERS)
    async with node(valkey) as purger:
        await purger.purge(tenant="acme")
    async with ssd_cache(store, 32 * MIB) as alone:
        assert alone.lookup(KEYS, tenant="acme") == 8
    async with node(valkey, store) as cache:
        assert (cache.lookup(KEYS, tenant="acme"), cache.lookup(OTHERS)) == (0, 8)
        await until(lambda: not on_disk(store, KEYS))
        await shared_by(cache, KEYS, tenant="acme")
    async with node(valkey, store) as cache:
        assert (await get(cache, KEYS, tenant="acme")).by_tier == {"ssd": 8}


async def test_a_write_that_a_purge_overtakes_leaves_nothing(valkey, monkeypatch):
    send, sending, purged = SharedPayloads.send, asyncio.Event(), asyncio.Event()

    async def late(*arguments):
        sending.set()
        await purged.wait()
        return await send(*arguments)

    monkeypatch.setattr(SharedPayloads, "send", late)
    async with node(valkey) as writer, node(valkey) as purger:
        await put(writer, KEYS)
        await sending.wait()
        await purger.purge(everything=True)
        purged.set()
        await writer.flush()
        assert await purger.find(KEYS) == 0 and not valkey.pieces()


async def test_purged_blocks_that_come_back_to_the_server_are_not_served(valkey):
    await publish(valkey, KEYS)
    saved = [part for name in valkey.heads() + valkey.pieces() for part in (name, valkey("GET", name))]
    async with node(valkey) as cache:
        assert await cache.find(KEYS) == 8
        await cache.purge(everything=True)
        valkey("MSET", *saved)
        assert (await get(cache, KEYS)).blocks == 0
    valkey("DEL", "kvtier:purges")
    async with node(valkey) as cache:
        assert (await get(cache, KEYS)).blocks == 0 and on_server(valkey, KEYS) == 8


async def test_pieces_without_a_head_are_erased_too(valkey):
    await publish(valkey, KEYS, tenant="acme")
    valkey("DEL", *valkey.heads())
    async with node(valkey) as cache:
        await cache.purge(tenant="acme")
    assert not valkey.pieces()


async def test_a_purge_that_the_server_misses_raises_holds_here_and_is_sent_later(valkey):
    async with node(valkey, shared={"timeout": 0.5}) as cache:
        await shared_by(cache, KEYS)
        with valkey.hung():
            await in_service(cache, False)
            with pytest.raises(kvtier.KVTierError, match="could not be told of the purge"):
                await cache.purge(everything=True)
        await in_service(cache)
        assert (await get(cache, KEYS)).blocks == 0
        await until(lambda: not valkey.pieces())


async def test_a_purge_that_an_old_snapshot_undoes_is_made_again(valkey):
    async with node(valkey) as cache:
        await shared_by(cache, KEYS)
        await shared_by(cache, OTHERS)
        valkey("SAVE")
        await cache.purge(prefix=KEYS)
        valkey.kill()
        await in_service(cache, False)
        valkey.start()
        assert on_server(valkey, KEYS) == 8
        await in_service(cache)
        assert (await get(cache, KEYS)).blocks == 0
        await until(lambda: len(valkey.pieces()) == 8)
    async with node(valkey) as fresh:
        assert [await fresh.find(keys) for keys in (KEYS, OTHERS)] == [0, 8]


async def test_a_purge_that_times_out_on_a_hung_server_has_purged_this_node(valkey, store):
    async with node(valkey, store, shared={"timeout": 600}) as cache:
        await shared_by(cache, KEYS)
        with valkey.hung():
            with pytest.raises(kvtier.KVTierError, match="not over in time"):
                await cache.purge(everything=True, timeout=0.5)
            await until(lambda: not cache.lookup(KEYS) and not on_disk(store, KEYS))
        await until(lambda: not valkey.pieces())


async def test_purges_outlive_an_empty_restart_once_and_spare_what_was_put_since(valkey, tmp_path):
    async with node(valkey, tmp_path / "off") as off:
        await shared_by(off, KEYS, tenant="acme")
        await shared_by(off, OTHERS)
    async with node(valkey, tmp_path / "on") as one, node(valkey) as two:
        await one.purge(tenant="acme")
        await shared_by(one, OTHERS, tenant="acme")
        await two.find(KEYS)
        valkey("FLUSHALL")
        for cache in one, two:
            await cache.find(KEYS)
        assert len(list(filter(None, map(PurgeEntry.decode, valkey("LRANGE", "kvtier:purges", 0, -1))))) == 1
        assert (await get(one, OTHERS, tenant="acme")).by_tier == {"host": 8}
    async with node(valkey, tmp_path / "off") as off:
        assert (off.lookup(KEYS, tenant="acme"), off.lookup(OTHERS)) == (0, 8)


async def test_a_sweep_spares_a_put_that_comes_after_its_rule(valkey, monkeypatch):
    erase = ServerEraser.erase
    async with node(valkey) as purger, node(valkey) as writer:

        async def after_a_put(*arguments):
            await shared_by(writer, KEYS)
            return await erase(*arguments)

        await shared_by(purger, KEYS)
        monkeypatch.setattr(ServerEraser, "erase", after_a_put)
        await purger.purge(everything=True)
        assert (await get(purger, KEYS)).by_tier == {"shared": 8} and len(valkey.pieces()) == 8


async def test_a_long_purge_log_is_read_in_pages(valkey):
    keys = chain("independent", 2500)
    async with node(valkey) as cache, node(valkey) as other:
        await shared_by(other, keys[-1:], chained=False)
        await cache.purge(prefix=keys, chained=False)
        await until(lambda: not other.lookup(keys[-1:]))
        await shared_by(cache, KEYS)
    async with node(valkey) as fresh:
        assert await fresh.find(KEYS) == 8


@pytest.mark.parametrize(("writers", "readers"), [("1h", None), (None, "1h"), ("1h", "2h")])
async def test_a_promoted_copy_is_as_old_as_its_put(valkey, store, monkeypatch, writers, readers):
    def after(minutes):
        monkeypatch.setattr(clock, "wall_ns", lambda: wall_ns() + minutes * 60 * 10**9)

    wall_ns = clock.wall_ns
    await publish(valkey, KEYS, shared={"ttl": writers})
    after(50)
    async with node(valkey, store, shared={"ttl": readers}) as cache:
        assert (await get(cache, KEYS)).by_tier == {"shared": 8}
        await shared_by(cache, KEYS)
        after(61)
        assert (await get(cache, KEYS)).blocks == 0
        assert tier(cache, "host")["evictions"]["expired"] == tier(cache, "ssd")["evictions"]["expired"] == 8


async def test_the_server_expires_every_key_but_the_log(valkey, store):
    async with node(valkey, store, ssd={"ttl": "1h"}, shared={"ttl": "2h"}) as cache:
        await shared_by(cache, KEYS)
    assert all(3_500_000 < valkey("PTTL", name) <= 3_600_000 for name in valkey.heads() + valkey.pieces())
    await publish(valkey, OTHERS)
    stays_ms = [valkey("PTTL", name) for name in valkey.heads() + valkey.pieces()]
    assert min(stays_ms) > 0 and 3_600_000 < max(stays_ms) <= MAX_KEY_TTL_MS and valkey("PTTL", "kvtier:purges") == -1


async def test_a_store_whose_users_have_no_ttl_erases_a_copy_that_came_with_one(valkey, store, monkeypatch):
    wall_ns = clock.wall_ns
    await publish(valkey, KEYS, shared={"ttl": "1h"})
    async with node(valkey, store) as cache:
        assert (await get(cache, KEYS)).blocks == 8 and await cache.flush() and on_disk(store, KEYS) == 8
        monkeypatch.setattr(clock, "wall_ns", lambda: wall_ns() + 3601 * 10**9)
        await until(lambda: not on_disk(store, KEYS))


async def test_a_purge_that_the_server_never_hears_of_still_holds_for_the_purgers_store(valkey, store):
    async with node(valkey, store, shared={"timeout": 0.3}) as cache:
        await shared_by(cache, KEYS)
        with valkey.hung():
            await in_service(cache, False)
            with pytest.raises(kvtier.KVTierError, match="could not be told"):
                await cache.purge(everything=True)
            await cache.close()
    async with node(valkey, store) as cache:
        assert ((await get(cache, KEYS)).blocks, on_server(valkey, KEYS)) == (0, 8)

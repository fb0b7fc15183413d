"""A server that is damaged, full, slow, restarted or gone."""

import asyncio
from types import SimpleNamespace

import pytest

from kvtier.tiers.shared.payloads import SharedPayloads
from tests.support.blocks import KIB, MIB, chain, get, open_tier, put, settled, tier, until
from tests.support.valkey import Proxy, Valkey
from tests.tiers.shared.fleet import in_service, node, publish, shared_by

pytestmark = pytest.mark.valkey

KEYS, OTHERS = chain("a", 8), chain("b", 8)
SIZE = 300 * KIB  # two pieces
QUICK = {"timeout": 0.5}


def swap(server, one, other):
    first, second = server("GET", one), server("GET", other)
    server("MSET", one, second, other, first)


DAMAGE = {
    "a flipped bit": lambda server: server("BITFIELD", server.pieces()[0], "INCRBY", "u1", 999, 1),
    "a short piece": lambda server: server("SET", server.pieces()[0], "short"),
    "swapped pieces": lambda server: swap(server, *server.pieces()[0:3:2]),
    "an evicted piece": lambda server: server("DEL", server.pieces()[1]),
    "a flipped bit in a head": lambda server: server("BITFIELD", server.heads()[0], "INCRBY", "u1", 400, 1),
    "swapped heads": lambda server: swap(server, *server.heads()[:2]),
    "a head of another type": lambda server: server("DEL", name := server.heads()[0]) and server("SADD", name, 1),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_damage_is_a_miss_and_a_put_mends_it(valkey, damage):
    await publish(valkey, KEYS, SIZE)
    DAMAGE[damage](valkey)
    async with node(valkey) as cache, node(valkey) as other:
        hit = await get(cache, KEYS, SIZE)
        in_a_payload = "head" not in damage and "evicted" not in damage
        assert hit.blocks < 8 and hit.reason == ("damaged" if in_a_payload else "miss")
        assert bool(tier(cache, "shared")["damaged"]) == in_a_payload
        await shared_by(cache, KEYS, SIZE)
        assert (await get(other, KEYS, SIZE)).blocks == 8


async def test_find_does_not_count_a_block_that_has_lost_a_piece(valkey):
    await publish(valkey, KEYS[:1], SIZE)
    async with node(valkey) as cache:
        assert await cache.find(KEYS) == 1
        valkey("DEL", valkey.pieces()[1])
        assert await cache.find(KEYS) == 0


async def test_a_full_server_that_evicts_keeps_the_latest_blocks_and_the_purge_log(tmp_path):
    with Valkey(tmp_path, maxmemory="24mb", maxmemory_policy="volatile-lru") as server:
        async with node(server, host=0) as cache, node(server, host=0) as other:
            opening = server("LINDEX", "kvtier:purges", 0)
            for number in range(30):
                await put(cache, chain(number, 8), SIZE)
            hits = [(await get(other, chain(number, 8), SIZE, chained=False)).blocks for number in range(30)]
        assert 0 < sum(hits) < 100 and server("LINDEX", "kvtier:purges", 0) == opening


async def test_a_full_server_that_does_not_evict_drops_writes_and_takes_a_purge(tmp_path, caplog):
    with Valkey(tmp_path) as server:
        async with node(server) as cache, node(server) as other:
            await shared_by(cache, KEYS, SIZE)
            server("CONFIG", "SET", "maxmemory", int(server.info("INFO", "memory")["used_memory"]) - MIB)
            assert (await put(cache, OTHERS, SIZE)).blocks == 8 and not await cache.flush()
            assert tier(cache, "shared")["dropped_writes"]["full"] and "volatile-lru" in caplog.text
            assert [(await get(other, keys, SIZE)).blocks for keys in (KEYS, OTHERS)] == [8, 0]
            await cache.purge(prefix=KEYS)
            assert not server.pieces() and tier(cache, "shared")["outages"] == 0


async def test_a_hung_server_gives_misses_by_the_deadline_and_holds_up_nothing_local(valkey, store):
    await publish(valkey, OTHERS)
    async with node(valkey, store, shared={"timeout": 600}) as cache:
        await shared_by(cache, KEYS)
        assert await cache.find(OTHERS) == 8
        with valkey.hung():
            async with asyncio.timeout(20):
                assert (await get(cache, KEYS, timeout=600)).by_tier == {"host": 8}
                assert (await get(cache, OTHERS, timeout=0.2)).blocks == 0
                assert await cache.find(chain("c", 2), timeout=0.2) == 0
                assert (await get(cache, KEYS + chain("c", 2), timeout=2)).by_tier == {"host": 8}
                assert (await put(cache, chain("d", 8), timeout=2)).blocks == 8
                await until(lambda: tier(cache, "ssd")["blocks"] == 16)
        await settled(cache)


async def test_a_hung_server_is_taken_out_and_put_back(valkey, caplog):
    await publish(valkey, OTHERS)
    async with node(valkey, host=MIB, shared=QUICK) as cache:
        with valkey.hung():
            for number in range(40):  # five times the host tier, which must not stay pinned
                assert (await put(cache, chain(number, 8))).blocks == 8
            await in_service(cache, False)
            await settled(cache)
            assert (await get(cache, OTHERS, timeout=600)).reason == "miss"
            assert (await cache.explain(OTHERS)).cause == "out_of_service" and not await cache.flush()
        await in_service(cache)
        assert (await get(cache, OTHERS)).blocks == 8 and "back in service" in caplog.text
        assert cache.stats()["overload"]["level"] == 0


async def test_a_slow_server_is_not_waited_for_by_calls_that_can_go_on(valkey):
    await publish(valkey, KEYS + OTHERS)
    async with Proxy(valkey) as proxy, node(proxy, host=MIB, shared={"timeout": 3}) as cache:
        await get(cache, KEYS)
        proxy.delay_s = 0.8
        await until(lambda: open_tier(cache, "shared").server.is_slow)
        assert (await get(cache, KEYS + OTHERS)).by_tier == {"host": 8}
        for number in range(20):
            assert (await put(cache, chain(number, 8))).blocks == 8
        assert tier(cache, "shared")["dropped_writes"]["busy"]
        proxy.delay_s = 0
        await until(lambda: tier(cache, "shared")["in_service"] and not open_tier(cache, "shared").server.lag.done())
        assert (await get(cache, KEYS + OTHERS)).blocks == 16
        await settled(cache)


async def test_questions_whose_callers_have_left_are_not_sent(valkey):
    async with node(valkey) as cache:
        before = tier(cache, "shared")["requests"]
        with valkey.hung():
            await asyncio.gather(*(cache.find(chain(number, 1), timeout=0.3) for number in range(200)))
        assert await cache.find(KEYS) == 0 and tier(cache, "shared")["requests"] - before < 50


async def test_a_primary_that_becomes_a_replica_is_left_for_the_new_one(valkey, tmp_path, caplog):
    with Valkey(tmp_path / "successor") as successor:
        async with Proxy(valkey) as proxy, node(proxy) as cache:
            await shared_by(cache, KEYS)
            valkey("REPLICAOF", "127.0.0.1", successor.port)
            await put(cache, OTHERS)
            await in_service(cache, False)
            proxy.port = successor.port
            await in_service(cache)
            await cache.flush()
            await shared_by(cache, OTHERS)
            assert len(successor.heads()) == 8 and "replica" in caplog.text


async def test_a_write_under_a_log_that_is_lost_fails_its_flush(valkey, monkeypatch):
    send = SharedPayloads.send
    monkeypatch.setattr(SharedPayloads, "send", lambda *arguments: valkey("DEL", "kvtier:purges") and send(*arguments))
    async with node(valkey) as cache:
        await put(cache, KEYS)
        assert not await cache.flush() and sorted(valkey("KEYS", "*")) == [b"kvtier:names", b"kvtier:purges"]


async def test_a_restarted_server_is_filled_again(valkey):
    async with node(valkey) as cache, node(valkey) as other:
        await shared_by(cache, KEYS)
        valkey.kill()
        assert (await get(other, KEYS)).blocks == 0 and (await get(cache, KEYS)).by_tier == {"host": 8}
        await in_service(cache, False)
        valkey.start()
        await asyncio.gather(in_service(cache), in_service(other))
        await shared_by(cache, KEYS)
        assert (await get(other, KEYS)).by_tier == {"shared": 8}


async def test_a_cache_opens_while_the_server_is_down(valkey, caplog):
    valkey.kill()
    async with node(valkey) as cache:
        assert f"127.0.0.1:{valkey.port} is out of service" in caplog.text
        assert (await put(cache, KEYS)).blocks == 8
        valkey.start()
        await in_service(cache)
        await put(cache, KEYS)
        await until(lambda: len(valkey.heads()) == 8)


async def test_a_server_that_dies_under_transfers_gives_no_wrong_byte(valkey):
    await publish(valkey, KEYS, MIB)
    async with node(valkey, host=0) as cache:
        calls = asyncio.gather(get(cache, KEYS, MIB), put(cache, OTHERS, MIB))
        while not cache.stats()["links"]["shared_read"]["in_flight_bytes"]:
            await asyncio.sleep(0)
        valkey.kill()
        hit, stored = await calls
        assert hit.blocks < 8 and stored.blocks < 8 and not tier(cache, "shared")["damaged"]
        await settled(cache)


async def test_close_is_bounded_with_a_hung_server(valkey):
    cache = node(valkey, shared={"timeout": 1})
    await cache.open()
    with valkey.hung():
        await put(cache, KEYS, MIB)
        await asyncio.wait_for(cache.close(), 20)
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_something_that_is_no_valkey_is_out_of_service():
    async def babble(reader, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(babble, "127.0.0.1", 0) as other:
        url = f"valkey://127.0.0.1:{other.sockets[0].getsockname()[1]}"
        async with node(SimpleNamespace(url=url)) as cache:
            assert not tier(cache, "shared")["in_service"] and (await put(cache, KEYS)).blocks == 8

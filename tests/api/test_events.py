"""A subscriber hears, in its own keys, of exactly what each local tier holds."""

import asyncio
import itertools
import random
import shutil
import threading
from collections import Counter

import pytest

import kvtier
from kvtier import BlockEvent
from kvtier.index.block_index import STORED
from tests.support.blocks import (
    BLOCK,
    KIB,
    MIB,
    Replica,
    chain,
    empties,
    get,
    open_cache,
    payloads,
    put,
    settled,
    ssd_cache,
    tier,
    until,
)
from tests.support.fake_time import on_fake_time

A, B = chain("a", 4), chain("b", 4)
HOST = {"capacity": MIB}


async def heard(events):
    """Return the events since the last call, once those that are due have come."""
    await asyncio.sleep(0)
    taken, events[:] = events[:], []
    return taken


async def test_events_have_the_callers_keys_in_chain_order_with_parent_tenant_and_sizes():
    async with open_cache() as cache:
        cache.subscribe((events := []).append)
        await put(cache, A, tenant="acme")
        assert await heard(events) == [BlockEvent("stored", "host", A, None, "acme", [BLOCK] * 4)]
        await cache.put(iter(B[:2]), [b"x", b"yz"], prefix=A[:2], tenant="acme")
        assert await heard(events) == [BlockEvent("stored", "host", B[:2], A[1], "acme", [1, 2])]
        await put(cache, A, tenant="acme")
        await get(cache, A, tenant="acme")
        assert await heard(events) == []
        await cache.discard(A[2:3], tenant="acme")
        assert await heard(events) == [BlockEvent("removed", "host", A[2:], A[1], "acme", [BLOCK] * 2)]
        await put(cache, B[:2], chained=False)
        assert [(event.keys, event.parent) for event in await heard(events)] == [(B[:1], None), (B[1:2], None)]


@pytest.mark.parametrize("call", ["find", "sizes", "get", "request"])
async def test_blocks_from_before_a_restart_are_announced_when_a_call_names_them(store, call):
    async with ssd_cache(store) as cache:
        await put(cache, A)
    async with ssd_cache(store) as cache:
        cache.subscribe((events := []).append)
        assert cache.lookup(A) == 4 and await heard(events) == []
        if call == "request":
            cache.request(A + B).close()
        else:
            await (get(cache, A + B) if call == "get" else getattr(cache, call)(A + B))
        assert await heard(events) == [BlockEvent("stored", "ssd", A, None, None, [BLOCK] * 4)]


async def test_a_read_from_the_middle_of_a_chain_does_not_hide_a_parent_that_is_known(store):
    async with ssd_cache(store) as cache:
        await put(cache, A)
        cache.subscribe((events := []).append)
        await get(cache, A[:2])
        await heard(events)
        await cache.sizes([A[3], A[2]])
        assert [(event.keys, event.parent) for event in await heard(events)] == [(A[2:], A[1])]


async def test_a_requests_prefetch_and_decode_blocks_are_announced(store):
    async with ssd_cache(store) as cache:
        await put(cache, A)
    async with ssd_cache(store, host=HOST) as cache:
        cache.subscribe(replica := Replica())
        request = cache.request(A)
        await until(lambda: replica.keys("host") == set(A))
        await request.extend(B[:1])
        await request.put(payloads(B[:1]), start=4)
        await until(lambda: replica.keys("ssd") == {*A, B[0]})
        assert replica.parents[None, B[0]] == A[3]
        request.close()


async def test_each_view_has_its_own_subscribers_and_each_of_those_its_own_history():
    async with open_cache() as cache:
        scoped, first, second, other = cache.scoped(kvtier.digest({})), [], [], []
        end = cache.subscribe(first.append)
        scoped.subscribe(other.append)
        await put(cache.namespace("test"), A)
        await put(cache.namespace("other"), B)
        cache.subscribe(second.append)
        await cache.discard(A)
        assert [event.kind for event in await heard(first)] == ["stored", "removed"] and not second and not other
        await put(cache, A)
        end()
        end()
        await put(scoped, B, tenant="acme")
        assert [[event.keys for event in await heard(events)] for events in (first, second, other)] == [[], [A], [B]]
    end()


async def test_a_callback_that_raises_is_logged_and_harms_nothing(caplog):
    def broken(event):
        calls.append(event)
        raise ValueError("mine")

    async with open_cache() as cache:
        calls = []
        cache.subscribe(broken)
        cache.subscribe(replica := Replica())
        for keys in A, B:
            assert (await put(cache, keys)).blocks == (await get(cache, keys)).blocks == 4
        await asyncio.sleep(0)
        assert (len(calls), replica.keys("host")) == (2, {*A, *B})
    assert caplog.text.count("ValueError: mine") == 1
    caplog.clear()


@pytest.mark.parametrize("callback", [None, heard])
async def test_a_callback_must_be_a_plain_function(callback):
    async with open_cache() as cache:
        with pytest.raises(kvtier.KVTierError, match="plain function"):
            cache.subscribe(callback)


def test_a_blocking_cache_calls_back_on_its_own_thread():
    threads = []
    with kvtier.BlockingBlockCache("test") as cache:
        end = cache.subscribe(lambda event: threads.append(threading.current_thread().name))
        cache.put(A, payloads(A))
        cache.flush()
        end()
        cache.discard(A)
        cache.flush()
    assert threads == ["kvtier-loop"]


async def test_events_follow_a_store_that_is_replaced(store):
    async with ssd_cache(store, host=HOST) as cache:
        cache.subscribe(replica := Replica())
        await put(cache, A)
        await until(lambda: replica.keys("ssd") == set(A))
        shutil.rmtree(store)
        async with ssd_cache(store) as other:
            await put(other, B)
        async with asyncio.timeout(20):
            while await cache.find(B) < 4:
                await asyncio.sleep(0.05)
        await put(cache, A[:2])
        await until(lambda: (replica.keys("host"), replica.keys("ssd")) == (set(A[:2]), {*A[:2], *B}))
        await cache.discard(B)
        await until(lambda: replica.keys("ssd") == set(A[:2]))


class Story:
    """Random calls on a few chains that share their heads, several at a time."""

    def __init__(self, cache, store, chance):
        self.cache, self.store, self.chance = cache, store, chance
        self.chains = [chain(f"head {n % 2}", 3) + chain(n, 9) for n in range(8)]
        self.tenants = None, "acme"

    async def one_call(self):
        cache, chance = self.cache, self.chance
        keys, tenant = chance.choice(self.chains)[: chance.randint(1, 12)], chance.choice(self.tenants)
        at, size = chance.randrange(len(keys)), 16 * KIB
        match chance.choices(["put", "append", "get", "request", "discard", "purge", "done"], [8, 3, 5, 2, 2, 0.5, 1])[
            0
        ]:
            case "put":
                await put(cache, keys, size, tenant=tenant)
            case "append":
                await put(cache, keys[at:], size, prefix=keys[:at], tenant=tenant)
            case "get":
                await get(cache, keys, size, tenant=tenant)
            case "request":
                async with cache.request(keys, tenant=tenant) as request:
                    await (request.pages() if at % 2 else request.get(empties(len(keys), size)))
                    await asyncio.sleep(chance.random() / 100)
            case "discard":
                await cache.discard(keys[at : at + 1], tenant=tenant)
            case "purge":
                await cache.purge(prefix=keys, start=at, prefix_tenant=tenant)
            case "done":
                cache.done(keys, tenant=tenant)

    async def one_round(self, number):
        calls = [asyncio.create_task(self.one_call()) for _ in range(4)]
        for _ in range(self.chance.randrange(12)):
            await asyncio.sleep(0)
        self.chance.choice(calls).cancel()
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            assert not isinstance(outcome, Exception), outcome
        await self.cache.flush()
        if number % 40 in (25, 35):
            await asyncio.sleep(45)  # the time to live is 60 s
        elif number % 10 == 9:
            await self.damage()

    async def damage(self):
        """Spoil one block of each chain on the drive, and read the chains."""
        with (self.store / "kvtier.store").open("r+b") as file:
            raw = file.read()
            for keys in self.chains:
                if (at := raw.rfind(payloads([self.chance.choice(keys[3:6])], 64)[0])) >= 0:
                    file.seek(at)
                    file.write(bytes(64))
        for keys, tenant in itertools.product(self.chains, self.tenants):
            await get(self.cache, keys, tenant=tenant)

    def held(self):
        """Return what the indexes hold, as a `Replica` has it."""
        found, names = {}, [name for keys in self.chains for name in keys]
        for each in self.cache._engine.tiers:
            for tenant in self.tenants:
                slots = each.blocks.table.find_all(self.cache._calls.chain(names, tenant).keys)
                stored = {
                    name: slot for name, slot in zip(names, slots, strict=True) if each.blocks.state[slot] == STORED
                }
                found |= {(each.name, tenant, name): each.blocks.size[slot] for name, slot in stored.items()}
        return found


@pytest.mark.parametrize("seed", range(4))
@on_fake_time
async def test_replaying_the_events_gives_what_each_tier_holds(fake, tmpfs, caplog, seed):
    memory = {"hbm": {"capacity": 256 * KIB, "device": "cpu"}, "host": {"capacity": 384 * KIB}}
    async with ssd_cache(tmpfs, 2 * MIB, ssd={"ttl": 60}, **memory) as cache:
        cache.subscribe(replica := Replica())
        story, totals = Story(cache, tmpfs, random.Random(seed)), Counter()
        (feed,) = cache._subscriptions.feeds[cache._namespace, None]
        for number in range(120):
            if number == 100:
                totals["damaged"] = tier(cache, "ssd")["damaged"]
                shutil.rmtree(tmpfs)
                async with ssd_cache(tmpfs, 2 * MIB):
                    await asyncio.sleep(3)
            await story.one_round(number)
            await settled(cache)
            while feed._changed:
                await asyncio.sleep(0)
            assert replica.blocks == story.held() and not replica.errors
            assert len(feed._blocks) == len({(tenant, name) for _, tenant, name in replica.blocks})
        for found in cache.stats()["tiers"].values():
            totals.update(found["evictions"])
        assert all(totals[cause] for cause in ("capacity", "expired", "discarded", "damaged")) and replica.keys("ssd")
    parents = {keys[at]: keys[at - 1] if at else None for keys in story.chains for at in range(len(keys))}
    assert all(parents[name] == parent for (_, name), parent in replica.parents.items())
    caplog.clear()  # damage and the new store are logged


async def test_an_unsubscribe_that_is_refused_on_another_thread_changes_nothing():
    async with open_cache() as cache:
        unsubscribe = cache.subscribe((events := []).append)
        with pytest.raises(kvtier.KVTierError):
            await asyncio.to_thread(unsubscribe)
        await put(cache, chain("a", 2))
        await asyncio.sleep(0)
        unsubscribe()
        assert len(events) == 1 and not cache._engine.tiers.listeners


def test_a_subscriber_that_waits_for_a_blocking_cache_is_told_why_it_cannot(caplog):
    with kvtier.BlockingBlockCache("test") as cache:
        cache.subscribe(lambda event: cache.find(event.keys))
        cache.put([b"key"], [b"block"])
        cache.flush()
    assert "A subscriber or a future's callback runs on the cache's own thread" in caplog.text
    caplog.clear()


async def test_a_parts_blocks_are_announced_under_their_keys_and_its_name(store):
    def state(kind):
        return BlockEvent(kind, "ssd", A[3:], A[2], None, [BLOCK], "state")

    async with ssd_cache(store) as cache:
        await put(cache, A)
        cache.subscribe((events := []).append)
        await put(cache, A[3:], part="state", span=1, prefix=A[:3])
        assert await heard(events) == [state("stored")]
    async with ssd_cache(store) as cache:
        cache.subscribe(events.append)
        await cache.positions(A, parts={"state": 1})
        assert await heard(events) == [BlockEvent("stored", "ssd", A, None, None, [BLOCK] * 4), state("stored")]
        await cache.discard(A[3:])
        assert state("removed") in await heard(events)

"""A cache with `note_bytes` lists what it holds in the caller's own keys, whoever put it and whenever."""

import asyncio
import os
import random
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import kvtier
from kvtier import BlockEvent
from kvtier.cli import main
from tests.support.blocks import (
    BLOCK,
    MIB,
    Replica,
    chain,
    empties,
    get,
    open_cache,
    open_tier,
    page_aligned,
    payloads,
    put,
    ssd_cache,
    tier,
    until,
)

A, B = chain("a", 4), chain("b", 4)
HEADER = 4096


def noted_cache(path, capacity=16 * MIB, note_bytes=100, ssd=None, kind=kvtier.BlockCache, **settings):
    store = {"path": path, "capacity": capacity, **(ssd or {})}
    return kind("test", kvtier.Settings(ssd=store, **settings), note_bytes=note_bytes)


def notes(keys):
    return [b"the prompt of " + key for key in keys]


async def put_noted(cache, keys, size=BLOCK, **options):
    return await put(cache, keys, size, notes=notes(keys), **options)


def stored(keys, parent=None, tenant=None, part=None, tier="ssd"):
    return BlockEvent("stored", tier, keys, parent, tenant, [BLOCK] * len(keys), part, notes(keys))


async def held_keys(cache, name="ssd"):
    return {key for event in await cache.held() if event.tier == name for key in event.keys}


class Router(Replica):
    """A replica that also checks notes, and minds which blocks come before their parents."""

    def __init__(self):
        super().__init__()
        self.orphans = set()
        """The blocks that came without their parents, which a router ignores."""

    def __call__(self, event):
        blocks, parent = (
            {(event.tier, event.tenant, key) for key in event.keys},
            (event.tier, event.tenant, event.parent),
        )
        self.orphans -= blocks
        if event.kind == "stored" and event.parent and (parent not in self.blocks or parent in self.orphans):
            self.orphans |= blocks
        if event.notes != notes(event.keys):
            self.errors.append(event)
        super().__call__(event)


@pytest.mark.parametrize("is_encrypted", [False, True])
async def test_after_a_restart_blocks_are_listed_with_keys_parents_tenants_parts_and_notes(
    store, tmp_path, is_encrypted
):
    (key_file := tmp_path / "key").write_text(os.urandom(32).hex())
    key_file.chmod(0o600)
    ssd = {"key_file": key_file} if is_encrypted else {}
    async with noted_cache(store, ssd=ssd) as cache:
        await put_noted(cache, A, tenant="acme")
        await put_noted(cache, A[-1:], tenant="acme", prefix=A[:-1], part="state", span=1)
        await put_noted(cache.namespace("other"), B)
    assert (b"the prompt of a/1" in (store / "kvtier.store").read_bytes()) != is_encrypted
    async with noted_cache(store, ssd=ssd) as cache:
        expected = [stored(A, None, "acme"), stored(A[-1:], A[-2], "acme", "state")]
        assert await cache.held() == expected
        assert await cache.namespace("other").held() == [stored(B)]
        cache.subscribe((events := []).append)
        await until(lambda: len(events) >= 2)
        assert events == expected
        assert (await get(cache, A, tenant="acme")).blocks == 4
        assert (await get(cache, A[-1:], tenant="acme", part="state")).blocks == 1
        assert await cache.sizes([A[0], B[0]], tenant="acme") == [BLOCK, None]


async def test_a_scoped_view_lists_only_its_own_blocks(store):
    one, other, part = (kvtier.digest({"pool": name}) for name in ("one", "other", "part"))
    async with noted_cache(store) as cache:
        await put_noted(cache.scoped(one), A)
        await put_noted(cache.scoped(one), A[:1], part=part)
        await put_noted(cache.scoped(other), B)
        assert await cache.scoped(one).held() == [stored(A), stored(A[:1], part=part)]
        assert await cache.held() == []
    async with ssd_cache(store) as cache:
        assert await cache.scoped(one).sizes(A[:1], part=part) == [None]


async def test_blocks_with_another_header_or_none_are_neither_hit_nor_listed(store):
    async with ssd_cache(store) as cache:
        await put(cache, A)
    async with noted_cache(store, note_bytes=5000) as cache:
        await put_noted(cache, B)
    async with noted_cache(store) as cache:
        assert (await cache.held(), await cache.find(A), await cache.find(B)) == ([], 0, 0)
        await cache.purge(everything=True)
        assert tier(cache, "ssd")["blocks"] == 0


async def test_zero_copy_regions_and_requests_carry_notes(store):
    pool, back = page_aligned([b"".join(payloads(A)), bytes(4 * BLOCK)])

    def regions(memory):
        return kvtier.Regions(np.frombuffer(memory, np.uint8).ctypes.data + np.arange(4) * BLOCK, BLOCK, keep=memory)

    async with noted_cache(store) as cache:
        await cache.put(A, regions(pool), notes=notes(A), zero_copy=True)
        await cache.get(A, regions(back), zero_copy=True)
        assert back[:] == pool[:]
        assert cache.stats()["get"]["zero_copy_fallbacks"] == cache.stats()["put"]["zero_copy_fallbacks"] == 0
        async with cache.request(B[:2]) as request:
            await request.put(payloads(B[:2]), notes=notes(B[:2]))
            request.extend(B[2:])
            await request.put(payloads(B[2:]), start=2, notes=notes(B[2:]))
            assert (await request.get(buffers := empties(4))).blocks == 4 and buffers == payloads(B)
        assert sorted(await cache.held(), key=lambda event: event.keys) == [stored(A), stored(B)]


async def test_a_purge_erases_notes_and_is_announced(store):
    async with noted_cache(store) as cache:
        cache.subscribe(router := Router())
        await put_noted(cache, A)
        await until(lambda: router.keys("ssd") == set(A))
        await cache.purge(prefix=A, start=2)
        await until(lambda: router.keys("ssd") == set(A[:2]))
    raw = (store / "kvtier.store").read_bytes()
    assert [note in raw for note in notes(A)] == [True, True, False, False]
    arguments = ["store", "purge", str(store), "--namespace", "test", "--prefix", A[0].hex(), "--note-bytes", "100"]
    assert (await asyncio.to_thread(CliRunner().invoke, main, arguments)).exit_code == 0
    assert b"the prompt of" not in (store / "kvtier.store").read_bytes()


async def test_expiry_and_damage_are_announced_and_a_damaged_header_is_never_listed(store):
    async with noted_cache(store) as cache:
        await put_noted(cache, A + B, chained=False)
    raw = (store / "kvtier.store").read_bytes()
    with (store / "kvtier.store").open("r+b") as file:
        for at in raw.index(notes(A)[0]), raw.index(notes(B)[0]) + HEADER:
            os.pwrite(file.fileno(), b"damage", at)
    async with noted_cache(store) as cache:
        cache.subscribe(router := Router())
        await until(lambda: router.keys("ssd") == {*A[1:], *B})
        assert (await get(cache, [A[0], B[0]], chained=False)).blocks == 0
        await until(lambda: router.keys("ssd") == {*A[1:], *B[1:]})
    async with noted_cache(store / "short", ssd={"ttl": "1s"}) as cache:
        cache.subscribe(router := Router())
        await put_noted(cache, A)
        await until(lambda: router.keys("ssd") == set(A))
        await until(lambda: not router.keys("ssd"))


async def test_an_idle_subscriber_hears_what_another_cache_on_the_store_puts(store, monkeypatch):
    monkeypatch.setattr("kvtier.engine.listing._REFRESH_S", 0.05)
    async with noted_cache(store) as idle, noted_cache(store) as busy:
        idle.subscribe(router := Router())
        await put_noted(busy, A)
        await busy.flush()
        await until(lambda: router.keys("ssd") == set(A))


async def test_a_put_behind_old_blocks_that_are_yet_to_be_announced_comes_after_them(store):
    chains = [chain(number, 100) for number in range(8)]
    async with noted_cache(store) as cache:
        for keys in chains:
            await put_noted(cache, keys[:-1], 1)
    async with noted_cache(store) as cache:
        cache.subscribe(router := Router())
        await asyncio.gather(*(put_noted(cache, keys[-1:], 1, prefix=keys[:-1]) for keys in chains))
        await until(lambda: len(router.keys("ssd")) == 800)
        assert not router.orphans


async def test_blocks_that_were_announced_without_their_parent_are_announced_again_after_it(store):
    async with noted_cache(store) as cache:
        await put_noted(cache, A)
    with (store / "kvtier.store").open("r+b") as file:
        os.pwrite(file.fileno(), b"damage", file.read().index(notes(A)[1]))
    async with noted_cache(store) as cache:
        cache.subscribe(router := Router())
        await until(lambda: router.keys("ssd") == {A[0], *A[2:]})
        assert len(router.orphans) == 2
        assert (await get(cache, A)).blocks == 1
        await put_noted(cache, A)
        await until(lambda: router.keys("ssd") == set(A) and not router.orphans)


async def test_a_subscription_outlasts_a_failed_read_and_a_removed_store(store, monkeypatch, caplog):
    monkeypatch.setattr("kvtier.engine.listing._REFRESH_S", 0.05)
    async with noted_cache(store) as cache:
        await put_noted(cache, A)
        with monkeypatch.context() as patch:
            patch.setattr(open_tier(cache, "ssd"), "read_headers", None)
            cache.subscribe(router := Router())
            await until(lambda: "could not be listed" in caplog.text)
        await until(lambda: router.keys("ssd") == set(A))
        caplog.clear()
        shutil.rmtree(store)
        async with noted_cache(store) as other:
            await put_noted(other, B)
        await until(lambda: router.keys("ssd") == set(B))


async def test_own_puts_are_announced_without_a_read(store):
    async with noted_cache(store, host={"capacity": MIB}) as cache:
        reads = []
        open_tier(cache, "ssd").read_headers = reads.append
        cache.subscribe(router := Router())
        await put_noted(cache, A)
        await until(lambda: router.keys("ssd") == router.keys("host") == set(A))
        assert not reads and await held_keys(cache.namespace("other"), "host") == set()


async def test_replaying_the_events_gives_what_each_tier_holds_through_evictions_and_restarts(store):
    rng, chains = random.Random(1), [chain(number, 12) for number in range(80)]

    async def client(cache):
        for _ in range(40):
            keys = rng.choice(chains)[: rng.randint(1, 12)]
            await rng.choice([put_noted, put_noted, get])(cache, keys, 3 * BLOCK)

    for _ in range(2):
        async with noted_cache(store, host={"capacity": MIB}) as cache:
            cache.subscribe(router := Router())
            await asyncio.gather(*(client(cache) for _ in range(4)))
            await cache.flush()
            for name in "host", "ssd":
                held = await held_keys(cache, name)
                await until(lambda name=name, held=held: router.keys(name) == held)
                assert len(held) == open_tier(cache, name).blocks.stored_count > 0
            for name, _, key in router.orphans:
                assert (
                    parent := (name, None, router.parents[None, key])
                ) not in router.blocks or parent in router.orphans
            assert tier(cache, "ssd")["evictions"]["capacity"]
            (feed,) = cache._subscriptions.listing_feeds[cache._namespace, None]
            await until(lambda: not feed._offered)  # noqa: B023


def test_a_blocking_cache_lists_too(store):
    with noted_cache(store, kind=kvtier.BlockingBlockCache) as cache:
        cache.put(A, payloads(A), notes=notes(A))
        assert cache.held() == [stored(A)]


async def test_misuse_names_its_cause(store):
    async with noted_cache(store) as cache, open_cache() as plain:
        for call, cause in [
            (lambda: put(cache, A, notes=notes(A)[1:]), "4 keys but 3 notes"),
            (lambda: put(cache, A, notes=["text"] * 4), "list of bytes"),
            (lambda: put(cache, A, notes=[bytes(HEADER)] * 4), "Raise note_bytes"),
            (lambda: put(plain, A, notes=notes(A)), "made with note_bytes"),
            (plain.held, "made with note_bytes"),
        ]:
            with pytest.raises(kvtier.KVTierError, match=cause):
                await call()
        assert await cache.held() == []
    for note_bytes, settings in (-1, {}), (2 * MIB, {}), (0, {"hbm": {"capacity": MIB, "device": "cpu"}}):
        with pytest.raises(kvtier.KVTierError, match="note_bytes"):
            noted_cache(store, note_bytes=note_bytes, **settings)


@pytest.mark.valkey
async def test_notes_travel_through_the_shared_tier_and_are_announced_where_they_land(valkey, tmp_path):
    shared = {"url": valkey.url, "timeout": 20}
    async with noted_cache(tmp_path / "theirs", shared=shared) as cache:
        await put_noted(cache, A)
    async with noted_cache(tmp_path / "ours", shared=shared, host={"capacity": MIB}) as cache:
        cache.subscribe(router := Router())
        assert (await get(cache, A)).by_tier == {"shared": 4}
        await until(lambda: router.keys("host") == router.keys("ssd") == set(A))

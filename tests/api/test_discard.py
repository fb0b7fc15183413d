"""A discard evicts blocks and all under them, at any moment, and hides nothing from a later purge."""

import asyncio

import pytest
import torch

import kvtier
from kvtier.engine import discard
from kvtier.index.history import MissCause
from tests.engine.test_purge_holds import in_ram
from tests.support.blocks import (
    BLOCK,
    KIB,
    MIB,
    chain,
    check,
    empties,
    get,
    on_disk,
    open_cache,
    open_tier,
    payloads,
    put,
    settled,
    ssd_cache,
    tier,
    until,
)
from tests.support.drives import Faults, is_index
from tests.tiers.shared.fleet import node, publish

A, B = chain("a", 4), chain("b", 4)
HOST = {"capacity": MIB}
HBM = HOST | {"device": "cpu"}


def contents(pages):
    return [b"".join(bytes(piece.numpy()) for piece in pieces) for pieces in pages]


async def test_it_takes_every_branch_under_a_block_does_no_io_and_is_counted_and_explained(store, monkeypatch):
    faults = Faults(monkeypatch)
    async with ssd_cache(store, host=HOST) as cache:
        for keys, tenant in (A, None), (A[:2] + B, None), (A, "acme"):
            await put(cache, keys, tenant=tenant)
        await cache.flush()
        faults.issued.clear()
        await cache.discard([A[1], A[3], A[1], b"never stored"])
        assert not faults.issued
        assert await cache.sizes(A + B) == [BLOCK] + [None] * 7 and cache.lookup(A, tenant="acme") == 4
        assert [tier(cache, name)["evictions"]["discarded"] for name in ("host", "ssd")] == [7, 7]
        assert (found := await cache.explain(A)).cause == "discarded" and "discarded from ssd" in str(found)


async def test_a_tail_in_ram_goes_with_an_ancestor_that_is_only_on_flash(store):
    keys = chain("a", 8)
    async with ssd_cache(store) as cache:
        await put(cache, keys[:4])
    async with ssd_cache(store, ssd={"admit_decode": False}, host=HOST) as cache:
        await put(cache, keys[4:], prefix=keys[:4], phase="decode")
        assert (tier(cache, "host")["blocks"], tier(cache, "ssd")["blocks"]) == (4, 4)
        await cache.discard(keys[1:2])
        assert (tier(cache, "host")["blocks"], tier(cache, "ssd")["blocks"]) == (0, 1)


async def test_a_large_discard_lets_other_calls_run_and_never_leaves_a_hole(monkeypatch):
    monkeypatch.setattr(discard, "_SLICE", 3)
    keys, seen = chain("a", 20), set()
    async with open_cache() as cache:
        await put(cache, keys)
        discarding = asyncio.create_task(cache.discard(keys[:1]))
        while not discarding.done():
            assert tier(cache, "host")["blocks"] == cache.lookup(keys)
            seen.add(cache.lookup(keys))
            await asyncio.sleep(0)
        assert len(seen) > 5 and tier(cache, "host")["blocks"] == 0


async def test_other_processes_keep_the_blocks_and_a_restart_may_bring_them_back(store):
    async with ssd_cache(store) as cache, ssd_cache(store) as other:
        await put(cache, A)
        await cache.flush()
        await cache.discard(A)
        await put(other, B)
        await other.flush()
        assert (await cache.find(A), await cache.find(B), (await get(other, A)).blocks) == (0, 4, 4)
    async with ssd_cache(store) as cache:
        assert (await get(cache, A)).blocks == 4


@pytest.mark.parametrize("moment", ["idle", "write-back", "pages"])
@pytest.mark.parametrize(
    "purge", [{"tenant": "acme"}, {"prefix": A, "prefix_tenant": "acme"}], ids=["tenant", "prefix"]
)
async def test_a_later_purge_erases_the_bytes_on_the_drive_and_in_ram(store, monkeypatch, moment, purge):
    monkeypatch.setattr("torch.empty", torch.zeros)  # or the pool might have an earlier test's blocks
    faults = Faults(monkeypatch)
    async with ssd_cache(store, host=HOST, hbm=HBM) as cache:
        await put(cache, B)
        await cache.flush()
        faults.hung = {"write"} if moment == "write-back" else set()
        await put(cache, A, tenant="acme")
        await (until(lambda: faults.waiting) if moment == "write-back" else cache.flush())
        async with cache.request(A if moment == "pages" else [], tenant="acme") as request:
            await request.pages()
            await cache.discard(A[:1], tenant="acme")
        faults.release()
        await cache.flush()
        await settled(cache)
        assert (on_disk(store, A), in_ram(cache, A), await cache.find(A, tenant="acme")) == (4, 4, 0)
        await cache.purge(**purge)
        assert (on_disk(store, A), in_ram(cache, A), (await get(cache, B)).blocks) == (0, 0, 4)
    async with ssd_cache(store) as cache:
        assert await cache.find(A, tenant="acme") == 0


@pytest.mark.parametrize("during_write_back", [False, True])
async def test_a_block_can_be_put_again_with_other_bytes_and_those_survive_a_restart(
    store, monkeypatch, during_write_back
):
    faults = Faults(monkeypatch)
    async with ssd_cache(store, host=HOST) as cache:
        await put(cache, B)
        await cache.flush()
        faults.hung = {"write"} if during_write_back else set()
        await cache.put(A, empties(4, 8 * KIB))
        await (until(lambda: faults.waiting) if during_write_back else cache.flush())
        await cache.discard(A)
        assert (await put(cache, A)).blocks == 4
        faults.release()
        assert await cache.flush() and (await get(cache, A)).blocks == 4
        await settled(cache)
    async with ssd_cache(store) as cache:
        assert (await get(cache, A)).blocks == 4


async def test_a_get_that_is_reading_gives_right_bytes_or_a_miss_and_promotes_nothing(store, monkeypatch):
    faults = Faults(monkeypatch)
    async with ssd_cache(store) as cache:
        await put(cache, A)
    async with ssd_cache(store, host=HOST) as cache:
        faults.hung, faults.only, buffers = {"read"}, lambda commands: not is_index(commands), empties(4)
        getting = asyncio.create_task(cache.get(A, buffers))
        await until(lambda: faults.waiting)
        await cache.discard(A[2:3])
        faults.release()
        check(A, buffers, hit := await getting)
        await settled(cache)
        assert hit.blocks >= 2 and await cache.sizes(A) == [BLOCK, BLOCK, None, None]


async def test_pages_stay_right_until_their_request_closes():
    async with open_cache(hbm={"capacity": 12 * BLOCK, "device": "cpu"}) as cache:
        await put(cache, A)
        async with cache.request(A) as request:
            pages = await request.pages()
            await cache.discard(A[1:2])
            assert (cache.lookup(A), len(await request.pages())) == (1, 1)
            await put(cache, A)
            again = await request.pages()
            for number in range(8):
                await put(cache, chain(number, 8))
            assert contents(pages) == contents(again) == payloads(A)
        await settled(cache)
        assert (await put(cache, chain("all of it", 12))).blocks == 12


def test_a_blocking_cache_has_both_forms():
    with kvtier.BlockingBlockCache("test") as cache:
        cache.put(A, payloads(A))
        cache.discard(A[3:])
        cache.submit_discard(A[2:]).result()
        assert cache.sizes(A) == cache.submit_sizes(A).result() == [BLOCK, BLOCK, None, None]


@pytest.mark.valkey
@pytest.mark.parametrize("encrypted", [False, True])
@pytest.mark.parametrize("moment", ["discarded while written", "expired while written", "discarded while read"])
async def test_a_write_back_from_flash_outlives_the_removal_of_its_source(
    valkey, store, monkeypatch, moment, encrypted
):
    faults = Faults(monkeypatch)
    if encrypted:
        pytest.importorskip("cryptography")
        monkeypatch.setenv("KVTIER_SSD_KEY", "ab" * 32)
    async with ssd_cache(store, 32 * MIB) as cache:
        await put(cache, A if moment.endswith("read") else B)
    async with node(valkey, store, host=0) as cache:
        await get(cache, A)
        await put(cache, B)
        await cache.flush()
        faults.hung, faults.only = {"read", "write"}, lambda commands: not is_index(commands)
        putting, ssd = asyncio.create_task(put(cache, A)), open_tier(cache, "ssd")
        while not ssd.blocks.pin_count:
            await asyncio.sleep(0)
        if moment.endswith("written"):
            await until(lambda: faults.waiting)
        if moment.startswith("discarded"):
            await cache.discard(A[:1])
        else:  # as a sweep does, which removes blocks a little before their time
            ssd.remove(ssd.blocks.table.find_all(cache._calls.chain(A, None).keys), MissCause.EXPIRED)
        faults.release()
        await putting
        assert await cache.flush() and tier(cache, "ssd")["damaged"] == 0
        assert (await get(cache, A)).by_tier == {"shared": 4}


async def test_blocks_that_are_discarded_right_after_their_put_stay_missing_and_take_no_room(store):
    async with ssd_cache(store, 2 * MIB, host=HOST) as cache:
        await put(cache, B)
        for number in range(2 * MIB // BLOCK):
            await put(cache, keys := chain(number, 4))
            await cache.discard(keys[:1])
            assert await cache.flush() and await cache.sizes(keys) == [None] * 4
        await until(lambda: tier(cache, "ssd")["blocks"] == 4)
        assert tier(cache, "ssd")["damaged"] == 0
    async with ssd_cache(store, 2 * MIB) as cache:
        assert (await get(cache, B)).blocks == 4


@pytest.mark.valkey
async def test_a_put_that_goes_on_behind_a_discarded_block_does_not_fail_the_flush(valkey, store):
    keys = chain("long", 1200)
    await publish(valkey, keys, 4 * KIB)
    async with node(valkey, store) as cache:
        putting = asyncio.create_task(put(cache, keys, 4 * KIB))
        while not tier(cache, "ssd")["pending_bytes"]:
            await asyncio.sleep(0)
        await cache.discard(keys[:1])
        await putting
        assert await cache.flush() and tier(cache, "ssd")["dropped_writes"]["full"] == 0


@pytest.mark.parametrize("moment", ["idle", "write-back", "after write-back", "put again elsewhere"])
@pytest.mark.parametrize(("options", "left"), [({}, 0), ({"chained": False}, 0), ({"start": 1}, 2)], ids=str)
async def test_a_purge_that_names_only_discarded_keys_still_finds_their_chain(
    store, monkeypatch, moment, options, left
):
    faults = Faults(monkeypatch)
    async with ssd_cache(store, host=HOST) as cache:
        await put(cache, B)
        await cache.flush()
        faults.hung = {"write"} if "write-back" in moment else set()
        await put(cache, A)
        await (until(lambda: faults.waiting) if faults.hung else cache.flush())
        await cache.discard(A[1:2])
        if moment == "put again elsewhere":
            await put(cache, A[1:])
            await cache.flush()
            await cache.discard(A[1:2])
        if moment == "after write-back":
            faults.release()
            await cache.flush()
        asyncio.get_running_loop().call_later(0.05, faults.release)
        await cache.purge(prefix=A[1:], **options)
        await cache.flush()
        assert (on_disk(store, A), on_disk(store, B)) == (left, 4)
    async with ssd_cache(store) as cache:
        assert await cache.sizes(A) == [BLOCK] * left + [None] * (4 - left)


async def test_a_purge_of_one_branch_spares_a_discarded_one_that_another_process_serves(store):
    async with ssd_cache(store) as cache, ssd_cache(store) as other:
        await put(cache, A)
        await put(cache, fork := A[:2] + chain("spans segments", 60))
        await cache.flush()
        await cache.discard(fork[2:3])
        await cache.purge(prefix=A, start=2)
        assert (on_disk(store, A), (await get(other, fork)).blocks) == (2, 62)


async def test_a_discarded_block_is_forgotten_once_it_is_erased_or_written_over(store):
    async with ssd_cache(store, 2 * MIB) as cache:
        await put(cache, A)
        await cache.discard(A[2:])
        await cache.purge(prefix=A, start=2)
        await cache.purge(prefix=A[2:])
        assert cache.lookup(A) == 2
        for number in range(2 * MIB // BLOCK):
            await put(cache, keys := chain(number, 4))
            await cache.discard(keys)
        segments = open_tier(cache, "ssd").store.extents.segments
        assert sum(len(segment.discarded) for segment in segments) <= 2 * MIB // BLOCK

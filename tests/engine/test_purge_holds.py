"""A purge or a flush that reports success holds: in RAM, and when the store's files are removed."""

import asyncio
import errno
import shutil
import time

import pytest
import torch

import kvtier
from kvtier.memory.buffers import MEMORY
from tests.support.blocks import (
    KIB,
    MIB,
    chain,
    get,
    on_disk,
    open_cache,
    open_tier,
    payload,
    put,
    ssd_cache,
    tier,
    until,
)
from tests.support.drives import Faults
from tests.support.fake_time import on_fake_time

A, B = chain("a", 4), chain("b", 4)
HOST = {"capacity": MIB}


@pytest.fixture(autouse=True)
def _fresh_pools(monkeypatch):
    """Or torch might give the HBM tier memory that has an earlier test's blocks in it."""
    monkeypatch.setattr("torch.empty", torch.zeros)


def in_ram(cache, keys, offset=0):
    """Return how many of these blocks have some of their payload in the cache's host tier, HBM tier or staging."""
    arenas = [each.arena for each in cache._engine.tiers]
    images = [bytes(MEMORY[a.address : a.address + min(a.pages.capacity_bytes, MIB)]) for a in arenas if a]
    if hbm := open_tier(cache, "hbm"):
        images.append(hbm.pool.tensor.numpy().tobytes())
    return sum(any(payload(key)[offset : offset + 64] in image for image in images) for key in keys)


@pytest.mark.parametrize("tiers", ["host", "hbm", "ssd", "hbm host ssd"])
async def test_purged_bytes_are_gone_from_ram_and_the_others_stay(store, tiers):
    settings = {"host": HOST, "hbm": HOST | {"device": "cpu"}, "ssd": {"path": store, "capacity": 8 * MIB}}
    async with open_cache(**{name: settings[name] for name in tiers.split()}) as cache:
        await put(cache, B)
        await put(cache, A, tenant="acme")
        await cache.flush()
        assert in_ram(cache, A) == 4
        await cache.purge(tenant="acme")
        assert (in_ram(cache, A), (await get(cache, B)).blocks) == (0, 4)


async def test_so_are_those_of_a_block_that_was_evicted_before_the_purge():
    async with open_cache(host={"capacity": 64 * KIB}) as cache:
        await put(cache, A, tenant="acme")
        for number in range(13):  # each takes a page, and fills only the start of it
            await put(cache, chain(number, 1), 100)
        assert cache.lookup(A, tenant="acme") == 0
        await cache.purge(tenant="acme")
        assert [in_ram(cache, A, offset) for offset in range(1000, 16 * KIB, 4 * KIB)] == [0] * 4


async def test_another_process_clears_its_ram_and_a_pinned_block_goes_when_it_is_let_go(store):
    async with ssd_cache(store, hbm=HOST | {"device": "cpu"}) as cache, ssd_cache(store) as purger:
        await put(cache, A)
        await put(cache, B)
        async with cache.request(A) as request:
            await request.pages()
            await purger.purge(everything=True)
            await until(lambda: not in_ram(cache, B))
            assert in_ram(cache, A) == 4
        await until(lambda: not in_ram(cache, A))


def remove_board(store):
    next(store.glob("*.board")).unlink()


def move_away(store):
    store.rename(store.with_name("moved"))


@pytest.mark.parametrize("lose", [remove_board, shutil.rmtree, move_away])
async def test_a_purge_reaches_a_cache_whose_files_were_removed(store, lose):
    async with ssd_cache(store, host=HOST) as cache:
        await put(cache, A, tenant="acme")
        assert await cache.flush()
        lose(store)
        async with ssd_cache(store) as purger:
            for _ in range(2):
                await purger.purge(tenant="acme")
                assert (await get(cache, A, tenant="acme")).blocks == 0
                await put(cache, A, tenant="acme")
            await cache.flush()  # which tells of any loss
            await put(cache, B)
            assert await cache.flush() and (await get(purger, B)).blocks == 4


async def test_the_put_that_finds_a_new_store_is_subject_to_its_admission(store):
    async with ssd_cache(store, host=HOST, ssd={"min_prefix_tokens": 100 * 256}) as cache:
        shutil.rmtree(store)
        with kvtier.BlockingBlockCache("test", cache.settings):  # the loop stands still, so only the put can notice
            time.sleep(0.05)
        assert (await put(cache, A)).blocks == 4
        await cache.flush()
        assert tier(cache, "ssd")["in_service"] and tier(cache, "ssd")["blocks"] == 0


async def test_and_one_over_whose_store_a_backup_was_copied(store, tmp_path):
    async with ssd_cache(store, host=HOST) as cache:
        shutil.copytree(store, tmp_path / "backup")
        await cache.purge(tenant="acme")
        await put(cache, A, tenant="acme")
        assert await cache.flush()
        shutil.copytree(tmp_path / "backup", store, dirs_exist_ok=True)
        async with ssd_cache(store) as purger:
            await purger.purge(tenant="acme")
        assert (await get(cache, A, tenant="acme")).blocks == 0


async def test_a_purge_by_the_cache_whose_board_was_removed_reaches_the_others(store):
    async with ssd_cache(store) as purger:
        remove_board(store)
        async with ssd_cache(store, host=HOST) as other:
            await put(other, A)
            assert await other.flush()
            await purger.purge(everything=True)
            assert (await get(other, A)).blocks == on_disk(store, A) == 0


async def test_a_writer_on_a_new_board_keeps_what_one_on_the_removed_board_has_flushed(store, monkeypatch):
    await (old := ssd_cache(store)).open()
    monkeypatch.setattr(
        open_tier(old, "ssd").store.paths, "has_changed", lambda now=False: False
    )  # it is slow to notice
    remove_board(store)
    async with ssd_cache(store, ssd={"placement": "none"}) as new:
        await put(old, A, MIB)
        assert await old.flush()
        await old.close()
        await put(new, B, MIB)
    async with ssd_cache(store) as reader:
        assert [(await get(reader, keys, MIB)).blocks for keys in (A, B)] == [4, 4]


async def test_without_its_store_a_cache_goes_on_in_ram_and_neither_flush_nor_purge_succeeds(store):
    async with ssd_cache(store, host=HOST) as cache:
        await put(cache, A)
        shutil.rmtree(store)
        assert not await cache.flush()
        await until(lambda: not tier(cache, "ssd")["in_service"])
        assert (await put(cache, B)).blocks == (await get(cache, B)).blocks == 4
        assert not await cache.flush()
        with pytest.raises(kvtier.KVTierError, match="files are gone"):
            await cache.purge(everything=True)
        assert (await get(cache, B)).blocks == 0 and not store.exists()


async def test_a_cache_that_cannot_open_the_new_store_keeps_nothing(store, tmp_path, caplog):
    (key_file := tmp_path / "key").write_text("ab" * 32)
    async with ssd_cache(store, host=HOST) as cache:
        shutil.rmtree(store)
        async with ssd_cache(store, ssd={"key_file": key_file}) as purger:
            await put(cache, A)
            await purger.purge(everything=True)
            await asyncio.sleep(0.02)
            assert (await get(cache, A)).blocks == 0
    assert "is encrypted" in caplog.text


async def test_a_copy_of_the_rules_is_written_only_while_the_other_is_durable(store, monkeypatch):
    faults = Faults(monkeypatch)
    async with ssd_cache(store) as cache:
        faults.only = lambda _: any(kind == "write" for kind, _ in faults.issued)  # so the sync after a write fails
        faults.errno["sync"] = errno.EIO
        faults.issued.clear()
        with pytest.raises(kvtier.KVTierError, match="could not be recorded"):
            await cache.purge(tenant="one")
        faults.errno.clear()
        faults.issued.clear()
        await cache.purge(tenant="other")
        assert next(kind for kind, _ in faults.issued if kind != "read") == "sync"


def tear(store, key, nth=0):
    raw, at = (store / "kvtier.store").read_bytes(), -1
    for _ in range(nth + 1):
        at = raw.index(payload(key), at + 1)
    with (store / "kvtier.store").open("r+b") as file:
        file.seek(at)
        file.write(bytes(4096))


@pytest.mark.parametrize("host", [None, HOST])
@pytest.mark.parametrize("chained", [True, False])
async def test_a_put_writes_a_block_whose_record_has_no_payload(store, host, chained):
    async with ssd_cache(store) as cache:
        await put(cache, A, chained=chained)
    tear(store, A[1])
    async with ssd_cache(store, host=host) as cache:
        assert (await put(cache, A, chained=chained)).blocks == 4 and await cache.flush()
        assert tier(cache, "ssd")["writes"] == 1
        commands = tier(cache, "ssd")["commands"]
        await put(cache, A, chained=chained)
        assert tier(cache, "ssd")["commands"] == commands  # each block is read back only once
    async with ssd_cache(store) as cache:
        assert (await get(cache, A, chained=chained)).blocks == 4


async def test_so_it_does_after_the_records_have_been_read_again(store):
    async with ssd_cache(store) as cache:
        await put(cache, A)
    tear(store, A[1])
    async with ssd_cache(store) as cache:
        opened = open_tier(cache, "ssd").store
        for segment in opened.extents.segments:
            segment.unread = 0  # as a gap among its records leaves it
        await opened.tailer.catch_up(range(len(opened.extents.segments)))
        assert (await put(cache, A)).blocks == 4 and await cache.flush()
    async with ssd_cache(store) as cache:
        assert (await get(cache, A)).blocks == 4


@pytest.mark.parametrize("torn", [0, 1])
async def test_a_torn_copy_does_not_hide_another_processs_flushed_one(store, monkeypatch, torn):
    async with ssd_cache(store) as one, ssd_cache(store) as other:
        monkeypatch.setattr(
            "kvtier.tiers.ssd.index.board_view.BoardView.changes", lambda *_: {}
        )  # neither hears of the other
        monkeypatch.setattr("kvtier.tiers.ssd.index.board_view.BoardView.is_current", lambda *_: True)
        for cache in one, other:
            await put(cache, A[:1])
            assert await cache.flush()
    monkeypatch.undo()
    tear(store, A[0], torn)
    async with ssd_cache(store) as cache:
        assert (await get(cache, A[:1])).blocks == 1


@on_fake_time
async def test_a_block_that_expired_while_pinned_is_cleared_by_a_later_purge(fake):
    async with open_cache(hbm=HOST | {"device": "cpu", "ttl": 10}) as cache:
        await put(cache, A, tenant="acme")
        async with cache.request(A, tenant="acme"):
            await asyncio.sleep(12)
        assert (tier(cache, "hbm")["evictions"]["expired"], in_ram(cache, A)) == (4, 4)
        await cache.purge(tenant="acme")
        assert in_ram(cache, A) == 0


@pytest.mark.parametrize("removal", ["purge", "expiry"])
@on_fake_time
async def test_pages_of_blocks_that_were_removed_and_put_again_during_their_request_are_pinned(fake, removal):
    async with (
        open_cache(hbm={"capacity": 192 * KIB, "device": "cpu", "ttl": 10}) as cache,
        cache.request(A) as request,
    ):
        await put(cache, A)
        await (cache.purge(everything=True) if removal == "purge" else asyncio.sleep(12))
        await put(cache, A)
        pages = await request.pages()
        for number in range(8):
            await put(cache, chain(number, 8))
        assert [torch.cat(pieces).numpy().tobytes() for pieces in pages] == [payload(key) for key in A]

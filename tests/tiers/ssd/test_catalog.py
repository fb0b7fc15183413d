"""A drive's catalog of names, and what the log says of other specs."""

import asyncio
import io
import logging
import os
from functools import reduce

import pytest

import kvtier
from kvtier.index.digests import adapter_tag
from kvtier.policy.catalog import Catalog, CatalogEntry, nearest_spec
from kvtier.tiers.catalog import decode_catalog, encode_catalog
from kvtier.tiers.ssd.format.superblock import CATALOG_LOCK, CATALOG_OFFSETS
from kvtier.tiers.ssd.sharing import catalog_store, locks
from tests.cli.commands import store_command, store_json
from tests.frozen.reader import Store
from tests.support.blocks import BLOCK, KIB, MIB, chain, get, open_cache, open_tier, put, ssd_cache, tier, until

KEYS = chain("a", 2)


def named(name, store):
    return open_cache(name, ssd={"path": store, "capacity": 4 * MIB})


def recorded(store):
    return [fields["namespace"] for *_, fields in Store(store).catalog()[1]]


async def shown(store):
    return [own["model"] for own in (await store_json("inspect", store))["namespaces"]]


def overwrite(store, offset, content):
    with (store / "kvtier.store").open("r+b") as file:
        os.pwrite(file.fileno(), content, offset)


async def test_damage_to_the_catalog_costs_only_names(store):
    async with named("first", store) as cache:
        await put(cache, KEYS, adapter="sql")
    for offsets, names in zip(CATALOG_OFFSETS, ["first", None], strict=True):
        overwrite(store, offsets[0] + 20, b"damage")
        assert await shown(store) == [names]
        assert "catalog of names is damaged" in (await store_command("verify", store)).stdout
    assert "catalog of names is damaged" in (await store_command("purge", store, "--model=first")).stderr
    async with named("first", store) as cache:
        assert (await get(cache, KEYS)).blocks == 2
    assert await shown(store) == ["first"] and (await store_json("verify", store))["ok"]
    assert (await store_json("purge", store, "--adapter=sql"))["purged_blocks"] == 2  # its id is enough


@pytest.mark.parametrize("damaged", [None, 0, 1])
async def test_one_copy_is_durable_and_whole_whenever_the_other_is_written(store, monkeypatch, damaged):
    async with named("first", store) as cache:
        if damaged is not None:
            overwrite(store, CATALOG_OFFSETS[damaged][0], b"damage")
        drive, steps = open_tier(cache, "ssd").store.drive, []
        write, sync = drive.write, drive.sync
        monkeypatch.setattr(
            drive, "write", lambda commands, keep: steps.append(commands[0].offset) or write(commands, keep)
        )
        monkeypatch.setattr(drive, "sync", lambda: steps.append("sync") or sync())
        cache.namespace("second")
        await cache.flush()
        first = 1 if damaged is None else damaged
        assert steps[:4] == ["sync", CATALOG_OFFSETS[first][0], "sync", CATALOG_OFFSETS[1 - first][0]]


async def test_caches_that_open_at_once_all_get_their_names_in_and_a_resize_keeps_them(store):
    names = [f"rank {rank}" for rank in range(4)]
    caches = [named(name, store) for name in names]
    await asyncio.gather(*(cache.open() for cache in caches))
    await asyncio.gather(*(cache.close() for cache in caches))
    for capacity in "8MiB", "1MiB":
        await store_json("resize", store, "--capacity", capacity)
        assert sorted(recorded(store)) == names


async def test_a_stopped_process_that_has_the_lock_delays_only_the_names(store, monkeypatch):
    monkeypatch.setattr(catalog_store, "_LOCK_TIMEOUT_S", 0.01)
    monkeypatch.setattr(catalog_store, "_RETRY_S", 0)
    async with named("first", store) as cache:
        with io.FileIO(store / "kvtier.store", "r+") as file:
            assert locks.try_lock(file, CATALOG_LOCK)
            await put(cache.namespace("second"), KEYS)
            assert await cache.flush() and recorded(store) == ["first"]
        open_tier(cache, "ssd").tick()
        await until(lambda: recorded(store) == ["first", "second"])


async def test_a_full_catalog_drops_the_names_that_have_no_blocks_and_no_process(store):
    async with named("stored", store) as cache:
        await put(cache, KEYS, adapter="sql")
    async with named("running", store):
        for _ in range(2):
            async with named("passing", store) as cache:
                names = [os.urandom(100).hex() for _ in range(40)]
                for name in names:
                    cache.namespace(name)
    assert {"stored", "running", *names} < set(recorded(store)) and len(recorded(store)) < 80
    assert (await store_json("inspect", store))["namespaces"][0]["adapters"][0]["name"] == "sql"


def test_a_namespace_loses_all_its_names_or_none_and_one_that_is_too_large_pushes_out_no_other():
    one, two, huge = (bytes([number]) * 16 for number in range(1, 4))
    entries = [CatalogEntry(own, {"model": str(at)}, at) for at, own in enumerate([one, two, one, *[huge] * 3])]
    catalog = Catalog(tuple(entries), {"sql": 0})
    kept = catalog.cut_to_fit(lambda own: len(own.entries) <= 2, [adapter_tag(two, "sql"), huge], lambda _: False)
    assert kept == Catalog((entries[1],), {"sql": 0})


def test_processes_that_describe_one_namespace_differently_settle_on_one_catalog():
    each = [Catalog((CatalogEntry(bytes(16), {"model": "m", "pid": pid}, pid),)) for pid in range(6)]
    whole = reduce(Catalog.merged, each)
    assert [entry.fields["pid"] for entry in whole.entries] == [2, 3, 4, 5]
    assert all(whole.merged(own) == whole and not own.beyond(whole) for own in each)


@pytest.mark.parametrize("raw", [b"", b"x" * 99, encode_catalog(Catalog((CatalogEntry(b"short", {}, 0),)), None)])
def test_bytes_that_are_no_catalog_are_ignored(raw):
    assert decode_catalog(raw, None) is None


async def test_an_adapters_blocks_count_for_their_namespaces_quota_and_time_to_live(store):
    async with open_cache(host={"capacity": 8 * BLOCK}, quota={"namespace_share": 0.5}) as cache:
        for adapter in "abc":
            await put(cache, chain(adapter, 4), adapter=adapter)
        assert tier(cache, "host")["blocks"] == 4
    async with ssd_cache(store, MIB) as cache:
        await put(cache, KEYS, 4 * KIB, adapter="sql")
    async with ssd_cache(store, MIB, ssd={"ttl": "1h"}) as cache:
        assert sum(map(bool, open_tier(cache, "ssd").blocks.tags.ttl_cs)) == len(KEYS)


async def test_the_log_names_the_field_in_which_a_stored_spec_differs(store, caplog):
    from tests.support import tensors  # which needs torch

    ssd, first = {"path": store, "capacity": 4 * MIB}, tensors.spec(tp_size=2)
    async with tensors.open_cache(first, ssd=ssd) as cache:
        await cache.put(list(range(16)), tensors.random_kv(first, 16))
    caplog.set_level(logging.INFO, "kvtier")
    for changes, settings, level, said in [
        ({}, {}, None, ""),
        ({"revision": "b"}, {}, "WARNING", "revision is 'a' there and 'b' here."),
        ({}, {"chunk_tokens": 32}, "WARNING", "chunk_tokens is 16 there and 32 here."),
        ({"tp_rank": 1}, {}, "INFO", "tp_rank is 0 there and 1 here."),
    ]:
        caplog.clear()
        async with tensors.open_cache(tensors.spec(tp_size=2, **changes), ssd=ssd, **settings):
            found = [
                (own.levelname, own.message.partition("differs: ")[2]) for own in caplog.records if "spec" in own.msg
            ]
        assert found == [(level, said)] * bool(level)


def test_the_nearest_spec_is_a_siblings_then_the_same_models_then_one_that_differs_only_by_name():
    def entry(number, **changes):
        return CatalogEntry(bytes([number]), {"model": "m", "pp_rank": 0, "layers": 4, "dtype": "x"} | changes, 0)

    stored = [entry(1, pp_rank=1, layers=3), entry(2, dtype="y"), entry(3, model="n"), entry(4, model="n", layers=9)]
    found = [(near := nearest_spec(entry(0), stored[at:])) and near[1:] for at in range(4)]
    assert found == [(["pp_rank", "layers"], True), (["dtype"], False), (["model"], True), None]


@pytest.mark.parametrize("about", ["model", {1: "a"}, {"a\n": "a"}, {"model": 1.5}, {"size": 1 << 64}])
def test_an_about_that_is_not_names_and_values_is_refused(about):
    with pytest.raises(kvtier.KVTierError, match="about"):
        kvtier.BlockCache("test", about=about)

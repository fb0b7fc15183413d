"""Packed blocks in a store and on a server: the same bytes come back, and only the stored ones count."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import kvtier
from kvtier.cli import main
from kvtier.policy.compression import CpuRate
from kvtier.tiers import packing
from tests.support.bfloat16 import kv_like
from tests.support.blocks import KIB, MIB, chain, empties, open_tier, page_aligned, payloads, settled, tier

SIZE = 64 * KIB
KEYS = chain("a", 6)


@pytest.fixture
def store(tmpfs):
    return tmpfs / "store"


def packing_cache(store, capacity=8 * MIB, *, ssd=None, dtype="bfloat16", note_bytes=None, **settings):
    if store:
        settings["ssd"] = {"path": store, "capacity": capacity} | (ssd or {})
    settings = kvtier.Settings(**{"compression": "on"} | settings)
    return kvtier.BlockCache("test", settings, dtype=dtype, note_bytes=note_bytes)


def blocks_of(keys, size=SIZE):
    return [kv_like(key, size) for key in keys]


async def hits(cache, keys, size=SIZE, **options):
    buffers = page_aligned(empties(len(keys), size)) if options.get("zero_copy") else empties(len(keys), size)
    hit = await cache.get(keys, buffers, **options)
    assert list(map(bytes, buffers)) == blocks_of(keys[: hit.blocks], size) + [bytes(size)] * (len(keys) - hit.blocks)
    return hit.blocks


@pytest.mark.parametrize("way", ["staged", "zero_copy", "host", "encrypted", "drives"])
@pytest.mark.parametrize("size", [16 * KIB, 200_001])
async def test_packed_blocks_come_back_in_any_process_whatever_its_setting(store, monkeypatch, way, size):
    if way == "encrypted":
        monkeypatch.setenv("KVTIER_SSD_KEY", "ab" * 32)
    path = [store.with_name("one"), store] if way == "drives" else store
    settings, options = {"host": {"capacity": "8MiB"}} if way == "host" else {}, {"zero_copy": way == "zero_copy"}
    async with packing_cache(path, 24 * MIB, **settings) as cache:
        source = page_aligned(blocks_of(KEYS, size))
        assert (await cache.put(KEYS, source, **options)).blocks == 6 and await cache.flush()
        stats = tier(cache, "ssd")
        assert stats["written_bytes"] == 6 * size and stats["used_bytes"] == 6 * size - stats["saved_bytes"]
        assert stats["used_bytes"] <= 0.82 * 6 * size and list(map(bytes, source)) == blocks_of(KEYS, size)
        assert await hits(cache, KEYS, size, **options) == 6
    async with packing_cache(path, 24 * MIB, dtype=None, compression="off", **settings) as cache:
        assert tier(cache, "ssd")["used_bytes"] == stats["used_bytes"] and await cache.sizes(KEYS) == [size] * 6
        assert [await hits(cache, KEYS, size, **options) for _ in range(2)] == [6, 6]
        await settled(cache)


@pytest.mark.parametrize(
    ("compression", "dtype", "why_not"),
    [
        ("auto", "bf16", None if packing.VECTORS else "the C module is missing, or has no vector code for this CPU"),
        ("auto", None, "the dtype is not known"),
        ("auto", "float16", "the dtype is float16"),
        ("auto", np.float16, "the dtype is float16"),
        ("on", None, None),
        ("on", "fp8_e4m3", "the dtype is float8_e4m3fn"),
        (" Off", "bfloat16", "compression is off"),
        (True, "bfloat16", None),
        (False, "bfloat16", "compression is off"),
        ("True", None, None),
        ("false", "bfloat16", "compression is off"),
    ],
)
async def test_the_setting_and_the_dtype_decide(store, compression, dtype, why_not):
    async with packing_cache(store, compression=compression, dtype=dtype) as cache:
        await cache.put(KEYS, blocks_of(KEYS))
        assert (tier(cache, "ssd")["saved_bytes"] > 0) == (why_not is None)
        assert tier(cache, "ssd")["why_not_packed"] == why_not


async def test_a_view_has_its_caches_dtype_unless_it_is_given_one(store):
    async with packing_cache(store) as cache:
        views = [cache.namespace("a", dtype="uint8"), cache.scoped(bytes(16), dtype="int8"), cache.namespace("b")]
        for view in views:
            assert not tier(cache, "ssd")["saved_bytes"]
            await view.put(KEYS, blocks_of(KEYS))
        assert tier(cache, "ssd")["saved_bytes"]
    with pytest.raises(kvtier.KVTierError, match=r"dtype must be one of bfloat16, .* not 'bfloat'"):
        kvtier.BlockCache("test", dtype="bfloat")


async def test_a_block_that_does_not_shrink_is_stored_raw_beside_those_that_do(store):
    mixed = [*blocks_of(KEYS[:2]), *payloads(KEYS[2:4], SIZE), *blocks_of(KEYS[4:])]
    async with packing_cache(store) as cache:
        await cache.put(KEYS, mixed)
        blocks = open_tier(cache, "ssd").blocks
        assert sorted(size < SIZE for size in blocks.stored_sizes(range(8, 14))) == [False] * 2 + [True] * 4
        assert (await cache.get(KEYS, buffers := empties(6, SIZE))).blocks == 6 and buffers == mixed


async def test_the_cpu_is_measured_even_if_some_blocks_stay_raw(store, monkeypatch):
    noted = []
    monkeypatch.setattr(CpuRate, "note", lambda rate, size_bytes, cpu_s, now_s: noted.append(size_bytes))
    async with packing_cache(store, 64 * MIB) as cache:
        await cache.put(KEYS, [*blocks_of(KEYS[:4]), *payloads(KEYS[4:], SIZE)])
        await cache.get(KEYS, empties(6, SIZE))
    assert noted == [6 * SIZE, 4 * SIZE]


@pytest.mark.parametrize(("eviction", "share"), [("arc", 1), ("lru", 0.7), ("learned", 1), ("auto", 1)])
async def test_capacity_and_quotas_count_stored_bytes_also_after_reclaim(tmpfs, eviction, share):
    live = {}
    for compression in ("on", "off"):
        settings = {"compression": compression, "eviction": eviction, "quota": {"namespace_share": share}}
        async with packing_cache(tmpfs / compression, 2 * MIB, **settings) as cache:
            for name in range(60):  # each of the first few segments has a block that stays in use
                await cache.put(keys := chain(name, 3), blocks_of(keys, 16 * KIB))
                if name % 4 == 0:
                    assert [await hits(cache, chain(hot, 1), 16 * KIB) for hot in range(min(name, 12))].count(0) == 0
            blocks = open_tier(cache, "ssd").blocks
            slots = [slot for slot, is_live in enumerate(blocks.live) if is_live]
            assert blocks.used_bytes == sum(blocks.stored_sizes(slots)) <= share * blocks.capacity_bytes
            assert tier(cache, "ssd")["drives"][0]["used_bytes"] == blocks.used_bytes and not blocks.counters.damaged
            if eviction == "arc":
                assert blocks.policy.stats()["t1_bytes"] + blocks.policy.stats()["t2_bytes"] == blocks.used_bytes
            assert tier(cache, "ssd")["rewritten_bytes"] > 0 or eviction in ("lru", "learned")  # which let those go
            live[compression] = len(slots)
    assert live["on"] >= 1.2 * live["off"]


async def test_the_write_budget_counts_stored_bytes(tmpfs):
    stored, keys = {}, chain("a", 60)
    for compression in ("on", "off"):
        budget = {"write_budget_per_day": "20MiB", "write_burst": "2MiB"}
        async with packing_cache(tmpfs / compression, 16 * MIB, ssd=budget, compression=compression) as cache:
            stored[compression] = sum([(await cache.put([key], blocks_of([key]))).blocks for key in keys])
            assert tier(cache, "ssd")["flash_bytes"] <= 2 * MIB + 16 * KIB
    assert 1.15 * stored["off"] <= stored["on"] < 60


async def test_headers_of_packed_blocks_are_listed_after_a_restart(store):
    async with packing_cache(store, note_bytes=100) as cache:
        await cache.put(KEYS, blocks_of(KEYS), notes=KEYS)
        assert tier(cache, "ssd")["saved_bytes"] > 0
    async with packing_cache(store, note_bytes=100) as cache:
        held = [(key, note) for event in await cache.held() for key, note in zip(event.keys, event.notes, strict=True)]
        assert held == list(zip(KEYS, KEYS, strict=True)) and await hits(cache, KEYS) == 6


def test_the_store_commands_verify_count_and_resize_packed_blocks(store):
    def run(*arguments):
        result = CliRunner().invoke(main, ["store", *arguments, str(store), "--json"])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    settings, keys = kvtier.Settings(ssd={"path": store, "capacity": 8 * MIB}, compression="on"), chain("a", 30)
    with kvtier.BlockingBlockCache("test", settings, dtype="bfloat16") as cache:
        cache.put(keys, blocks_of(keys))
        used_bytes = tier(cache, "ssd")["used_bytes"]
    assert run("verify")["checked_bytes"] == used_bytes == run("inspect")["namespaces"][0]["size_bytes"]
    for capacity in ("64MiB", "3MiB"):
        run("resize", "--capacity", capacity)
        with kvtier.BlockingBlockCache("test", kvtier.Settings(ssd={"path": store})) as cache:
            assert cache.get(keys, buffers := empties(30, SIZE)).blocks == 30 and buffers == blocks_of(keys)


@pytest.mark.valkey
@pytest.mark.parametrize("key", [None, "ab" * 32])
@pytest.mark.parametrize("size", [16 * KIB, 1200 * KIB + 1])
async def test_the_shared_tier_packs_too_and_a_drive_takes_what_it_serves(valkey, store, monkeypatch, key, size):
    if key:
        monkeypatch.setenv("KVTIER_SHARED_KEY", key)
    shared = {"url": valkey.url, "timeout": 20}
    async with packing_cache(None, shared=shared) as cache:
        assert (await cache.put(KEYS, blocks_of(KEYS, size))).blocks == 6
        assert tier(cache, "shared")["saved_bytes"] >= 0.18 * 6 * size
        assert cache.stats()["links"]["shared_write"]["moved_bytes"] == 6 * size - tier(cache, "shared")["saved_bytes"]
    async with packing_cache(None, shared=shared, compression="off") as cache:
        assert await cache.find(KEYS) == 6 and await hits(cache, KEYS, size) == 6
    async with packing_cache(store, 24 * MIB, shared=shared) as cache:
        assert await hits(cache, KEYS, size) == 6 and await cache.flush() and tier(cache, "ssd")["saved_bytes"] > 0
    async with packing_cache(store, 24 * MIB) as cache:
        assert await hits(cache, KEYS, size) == 6


async def test_the_reason_for_not_packing_is_that_of_the_latest_put_on_any_drive(tmp_path):
    async with packing_cache([tmp_path / "a", tmp_path / "b"], 32 * MIB) as cache:
        assert tier(cache, "ssd")["why_not_packed"] == "nothing has been put"
        for number, dtype in enumerate(["bfloat16", "float16", "float16", "bfloat16", "bfloat16", "float16"]):
            await cache.namespace(str(number), dtype=dtype).put(KEYS[:1], blocks_of(KEYS[:1]))
            assert (tier(cache, "ssd")["why_not_packed"] is None) == (dtype == "bfloat16")
